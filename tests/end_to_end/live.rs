//! A running job follows its policy file.

use std::fs;

use serde_json::Value;

use crate::counters::with_cupti;
use crate::support::{JOB, LIBRARY, Running, Sandbox, eventually};

/// A job that goes on for as long as the test does.
fn start(sandbox: &Sandbox, settings: &str, job: &str) -> Running {
    let mut command = sandbox.preloaded(JOB, &format!("policy=policy dir=run log=info {settings}"));
    let running = sandbox.start(command.args(job.split_whitespace()).args(["say:ready", "paced:1000000"]));
    running.wait_for("ready");
    running
}

fn report_with(sandbox: &Sandbox, ranges: usize) -> Value {
    let report = || sandbox.rangeshim("report run --format json");
    let is_whole = |range: &&Value| range["closed"] == true && range["counters"]["missing"][0].is_null();
    let has_them = || report().json()["ranges"].as_array().unwrap().iter().filter(is_whole).count() == ranges;
    eventually(has_them, || report().out);
    report().succeeded().json()
}

#[test]
fn a_job_is_armed_again_and_again_for_markers_and_for_counters_on_other_ranks() {
    let sandbox = with_cupti();
    let running = start(&sandbox, "", "");
    running.wait_for("until that file is written");
    for ranges in 1..=2 {
        sandbox.rangeshim("policy set policy --select allreduce").succeeded();
        assert_eq!(report_with(&sandbox, ranges)["ranges"][ranges - 1]["rank"], 0);
    }
    for ranges in 3..=4 {
        sandbox.rangeshim("policy set policy --select allreduce --ranks 1 --metrics dram --cupti lib64").succeeded();
        let range = report_with(&sandbox, ranges)["ranges"][ranges - 1].clone();
        assert!(range["rank"] == 1 && range["metrics"][3]["value"] == 100, "{range}");
    }
    assert!(
        report_with(&sandbox, 4)["ranges"][2]["notes"].to_string().contains("it was measured for an earlier policy")
    );
    assert_eq!(sandbox.journals("run")[1].ranges.len(), 1);
}

#[test]
fn ranks_that_notice_at_different_moments_pick_the_same_collective() {
    for (job, ranks) in [("-n 3 bare 1/sleep:250 init", 3), ("-n 1 -g 2 -t", 2)] {
        let sandbox = Sandbox::new();
        let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
        std::os::unix::fs::symlink("nfs", sandbox.path("run"))
            .and_then(|()| fs::create_dir(sandbox.path("nfs")))
            .unwrap();
        sandbox.rangeshim("policy set policy --select send").succeeded();
        let running = start(&sandbox, &format!("LD_PRELOAD={LIBRARY}:{}", nfs.display()), job);
        sandbox.rangeshim("policy set policy --select allreduce,skip=2 --ranks all").succeeded();
        let report = report_with(&sandbox, ranks);
        assert!(
            (0..ranks).all(|rank| report["ranges"][rank]["sequence"] == report["ranges"][0]["sequence"]),
            "{report}"
        );
        drop(running);
        sandbox.journals("nfs").iter().for_each(|it| fs::remove_file(it.origin.original.as_ref().unwrap()).unwrap());
    }
}

#[test]
fn clearing_releases_the_counters_and_ends_a_span_and_a_damaged_file_changes_nothing() {
    let sandbox = with_cupti();
    sandbox.rangeshim("policy set policy --select allreduce,every=999999 --metrics dram --cupti lib64").succeeded();
    let running = start(&sandbox, "", "");
    let traced = |text: &str| eventually(|| sandbox.trace(0).iter().any(|line| line == text), || text.into());
    traced("stop gpu=0");
    fs::write(sandbox.path("policy"), "RSHIMPOL").unwrap();
    running.wait_for("The policy stays as it was");
    assert!(!sandbox.trace(0).contains(&"cupti disable".into()));
    sandbox.rangeshim("policy clear policy").succeeded();
    traced("cupti disable");
    let said = || sandbox.rangeshim("report run").err;
    eventually(|| said().contains("has 1 of its 4 passes: the policy was replaced"), said);

    sandbox.rangeshim("policy set policy --select allreduce,span=999999").succeeded();
    eventually(|| sandbox.rangeshim("status run").out.contains("Inside a range"), || "the span".into());
    sandbox.rangeshim("policy clear policy").succeeded();
    running.wait_for("ends before its last selected call, because the policy was replaced");
    eventually(|| !sandbox.rangeshim("status run").out.contains("Inside a range"), || "its end".into());
}

#[test]
fn a_policy_begins_in_a_job_that_has_no_more_collectives_and_one_that_chooses_nobody_is_named() {
    let sandbox = Sandbox::new();
    let script = "reduce say:ready ".to_owned() + &"( 0/send:1:1 1/recv:1:0 ) sleep:50 ".repeat(1500);
    let running = sandbox.start(sandbox.preloaded(JOB, "policy=policy dir=run").args(script.split_whitespace()));
    running.wait_for("ready");
    sandbox.rangeshim("policy set policy --select send+recv --ranks all").succeeded();
    report_with(&sandbox, 2);
    sandbox.rangeshim("policy set policy --select send --ranks 9").succeeded();
    let said = || sandbox.rangeshim("report run").err;
    eventually(|| said().contains("the latest policy has chosen none of the job's ranks"), said);
}

#[test]
fn run_starts_a_job_whose_policy_file_is_written_only_later() {
    let sandbox = Sandbox::new();
    let running =
        sandbox.start(&mut sandbox.rangeshim_command("run --out run --policy later -- JOB say:ready paced:100000"));
    running.wait_for("there is no policy in later yet");
    running.wait_for("ready");
    sandbox.rangeshim("policy set later --select allreduce").succeeded();
    report_with(&sandbox, 1);
    running.signal(rustix::process::Signal::INT);
    running.wait();
}

#[test]
fn no_rank_speaks_of_an_empty_policy_file_and_one_of_a_missing_one() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("empty"), "").unwrap();
    sandbox.job("policy=empty", "-n 4 allreduce").said_nothing();
    sandbox.job("policy=empty dir=run", "-n 4 allreduce sleep:700").said_nothing();
    let running = sandbox.start(sandbox.preloaded(JOB, "policy=missing dir=run").args(["-n", "4", "await:stop"]));
    running.wait_for("until that file is written");
    std::fs::write(sandbox.path("stop"), "").unwrap();
    running.wait().succeeded().said_once("until that file is written");
}

#[test]
fn a_policy_that_has_begun_in_a_pause_counts_the_very_next_collectives() {
    let sandbox = Sandbox::new();
    let script = "reduce say:ready await:go allgather*2";
    let running = sandbox.start(sandbox.preloaded(JOB, "policy=policy dir=run").args(script.split_whitespace()));
    running.wait_for("ready");
    sandbox.rangeshim("policy set policy --select allgather,count=all --ranks all").succeeded();
    let have_begun = || sandbox.journals("run").iter().all(|it| it.request.ordinal == 1 && !it.waiting);
    eventually(have_begun, || "the policy to begin".into());
    fs::write(sandbox.path("go"), "").unwrap();
    let done = running.wait().succeeded();
    assert!(sandbox.journals("run").iter().all(|journal| journal.ranges.len() == 2), "{}", done.err);
}

#[test]
fn timing_counts_no_send_and_no_exchange_before_the_agreed_start() {
    let sandbox = Sandbox::new();
    let step = "reduce ( send:1:0 recv:1:0 send:1:1 recv:1:1 ) sync sleep:30 ";
    let script = format!("reduce say:ready {}", step.repeat(3000));
    let running = sandbox.start(sandbox.preloaded(JOB, "policy=policy dir=run").args(script.split_whitespace()));
    running.wait_for("ready");

    // The test is first to name the start, and names one that the job never reaches.
    sandbox.rangeshim("policy set draft --time --select send,count=all --select alltoallv,count=all").succeeded();
    let serial = rangeshim_protocol::policy_file::read(&sandbox.path("draft")).unwrap().serial;
    let comm = sandbox.journals("run")[0].comms[0].id;
    fs::create_dir(sandbox.path("run/starts")).unwrap();
    fs::write(sandbox.path(&format!("run/starts/{serial:x}-{comm:x}")), "1000000").unwrap();
    fs::rename(sandbox.path("draft"), sandbox.path("policy")).unwrap();

    let journal = || sandbox.journals("run").remove(0);
    eventually(|| journal().request.serial == serial, || "the new policy".into());
    let calls_then = journal().logged_calls;
    eventually(|| journal().logged_calls > calls_then + 20, || "more calls".into());
    assert_eq!(Vec::from_iter(journal().selectors.iter().map(|selector| selector.matches)), [0, 0]);
}

#[test]
fn a_report_says_when_nothing_was_requested_and_how_to_ask() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("empty"), "").unwrap();
    let start = |flags: &str| {
        let running =
            sandbox.start(&mut sandbox.rangeshim_command(&format!("run {flags} -- JOB say:ready await:stop")));
        running.wait_for("ready");
        running
    };
    let jobs = [start("--out plain"), start("--out run --policy empty")];
    let report = |run: &str| sandbox.rangeshim(&format!("report {run}")).succeeded().out;
    for (run, advice) in [("plain", "started without --policy"), ("run", "/empty --explain`")] {
        let out = report(run);
        assert!(out.contains("no measurement has been requested") && out.contains(advice), "{out}");
        assert!(out.contains("`rangeshim status /") && !out.contains("again soon"), "{out}");
    }
    sandbox.rangeshim("policy set empty --select send").succeeded().said_nothing();
    assert!(report("run").contains("again soon"));
    fs::write(sandbox.path("stop"), "").unwrap();
    for job in jobs {
        assert!(!job.wait().succeeded().err.contains("there is no policy"));
    }
}

#[test]
fn a_new_policy_file_is_announced_and_its_settings_are_shown_with_units() {
    let sandbox = Sandbox::new();
    let set = |flags: &str| sandbox.rangeshim(&format!("policy set job.polcy {flags}")).succeeded();
    let shown = || sandbox.rangeshim("policy show job.polcy").out;
    set("--explain").said_once("created job.polcy").said_once("`rangeshim run --policy job.polcy -- JOB`");
    assert!(shown().contains("explain 3 traced steps\n"), "{}", shown());
    set("--time --select count=all").said_nothing();
    assert!(shown().contains("time    yes\n"), "{}", shown());
}
