//! Hangs in NCCL calls that launch nothing, calls that NCCL refuses, and waits that only look like hangs.

use serde_json::{Value, json};

use crate::stalls::{ended_for, verdicts_at_the_end_of};
use crate::support::{JOB, Sandbox, eventually};

/// The verdicts on a job whose NCCL waits in its teardown as the real one does, and the text of the first.
fn with_strict_teardown(job: &str) -> (Value, String) {
    let sandbox = Sandbox::new();
    let verdicts = verdicts_at_the_end_of(&sandbox, &format!("-- env STANDIN_STRICT_TEARDOWN=1 JOB {job}"));
    (verdicts, sandbox.rangeshim("status").out)
}

fn runs_to_its_end(flags: &str, job: &str) {
    let sandbox = Sandbox::new();
    sandbox.rangeshim(&format!("run {flags} -- JOB {job}")).succeeded().said_nothing();
    assert_eq!(sandbox.rangeshim("status --format json").json()["verdicts"], json!([]), "{job}");
}

#[test]
fn a_rank_that_keeps_a_graph_hangs_in_the_teardown_and_is_told_why() {
    let start = "-n 3 capture allreduce endcapture replay sync 0/dropgraph 2/dropgraph";
    for (mode, ending, function) in
        [("", "destroy", "Destroy"), ("", "finalize destroy", "Finalize"), ("-b", "finalize destroy", "Finalize")]
    {
        let (verdicts, text) = with_strict_teardown(&format!("{mode} {start} {ending}"));
        assert_eq!(verdicts, json!([["stuck", [1], [0, 2]]]), "{mode} {ending}");
        assert!(
            text.contains(&format!(
                "Stuck: rank 1 is inside ncclComm{function} (ranks 0-2). NCCL waits there until every CUDA graph"
            )),
            "{text}"
        );
    }
}

#[test]
fn ranks_in_a_teardown_are_victims_of_one_that_has_a_barrier_too_many() {
    assert_eq!(with_strict_teardown("-n 3 allreduce*4 0/allreduce destroy").0, json!([["cycle", [0], [1, 2]]]));
    assert_eq!(with_strict_teardown("allreduce*4 0/allreduce destroy").0, json!([["cycle", [0, 1], []]]));
}

#[test]
fn a_rank_that_skips_a_call_which_needs_all_members_is_named() {
    assert_eq!(ended_for("-n 3 window 0/window 2/window allreduce"), json!([["cycle", [1], [0, 2]]]));
    assert_eq!(ended_for("-n 3 1/await:never ( window )"), json!([["missing", [1], [0, 2]]]));
    assert_eq!(ended_for("-n 3 2/await:never suspend"), json!([["missing", [2], [0, 1]]]));
    assert_eq!(ended_for("-b -n 3 suspend 0/await:never resume"), json!([["missing", [0], [1, 2]]]));
}

#[test]
fn a_rank_that_never_joins_is_named_however_the_communicator_is_made() {
    for (mode, making) in [("-b", "init"), ("-b", "split:2"), ("", "( init )"), ("", "( split:2 )"), ("", "grow")] {
        let job = format!("{mode} -n 3 allreduce sync 1/await:never {making}");
        assert_eq!(ended_for(&job), json!([["joining", [1], [0, 2]]]), "{job}");
    }
    assert_eq!(ended_for("-b -n 3 bare 2/await:never init"), json!([["joining", [2], [0, 1]]]));
}

#[test]
fn ranks_that_leave_a_split_early_are_not_missing_from_it() {
    for job in ["-n 3 split:2 meet allreduce", "-n 3 split:2 allreduce sync", "-b -n 3 split:2 allreduce sync"] {
        let sandbox = Sandbox::new();
        let slow_split = sandbox.compile("slow_split.c", "slow_split.so", &[]);
        let mut run = sandbox.rangeshim_command(&format!("run --stall-timeout 1s -- JOB {job}"));
        sandbox.finish(run.env("LD_PRELOAD", slow_split)).succeeded().said_nothing();
    }
}

#[test]
fn a_rank_that_skips_a_later_split_is_named() {
    for mode in ["", "-b"] {
        let job = format!("{mode} -n 3 split:2 1/await:never split:3");
        assert_eq!(ended_for(&job), json!([["joining", [1], [0, 2]]]), "{job}");
    }
}

#[test]
fn calls_that_manage_communicators_and_end_leave_no_verdict() {
    for mode in ["", "-b"] {
        let job = "window ( window ) suspend resume ( init ) split:1 allreduce sync sleep:4000 finalize destroy";
        runs_to_its_end("--stall-timeout 1s", &format!("{mode} {job}"));
    }
}

#[test]
fn a_job_that_exits_right_after_a_long_wait_for_a_peer_leaves_no_verdict() {
    runs_to_its_end("", "allreduce sync 1/sleep:4000 allreduce sync");
    runs_to_its_end("", "-b allreduce sync 1/sleep:4000 window");
}

#[test]
fn a_rank_stops_polling_as_soon_as_nccl_says_that_the_work_is_done() {
    let sandbox = Sandbox::new();
    let line = "run --out run -- JOB -b allreduce sync 1/await:join window meet say:registered await:end";
    let running = sandbox.start(&mut sandbox.rangeshim_command(line));
    let pauses = || Vec::from_iter(sandbox.journals("run").iter().filter_map(|journal| journal.pulse.pause));
    let is_polling = || pauses().iter().any(|pause| pause.is_polling && pause.length.as_secs() >= 1);
    eventually(is_polling, || running.printed());
    std::fs::write(sandbox.path("join"), "").unwrap();
    running.wait_for("registered");
    assert!(!is_polling(), "{:?}", pauses());
    std::fs::write(sandbox.path("end"), "").unwrap();
    running.wait().succeeded();
}

#[test]
fn a_job_that_does_not_wait_for_its_non_blocking_communicator_is_not_ended() {
    runs_to_its_end("--stall-timeout 1s", "allreduce sync 1/sleep:3000 begininit sleep:3000 0/sleep:3000");
    // Here a watchdog thread polls the communicator all the while.
    runs_to_its_end("--stall-timeout 1s", "-b bare 1/sleep:3000 begininit 0/sleep:4000 1/sleep:1000");
}

#[test]
fn a_job_is_not_ended_while_one_rank_does_its_last_work_and_the_others_wait_to_shut_down() {
    let line = "run --stall-timeout 1s -- env STANDIN_STRICT_TEARDOWN=1 JOB allreduce sync 0/sleep:6000 destroy";
    Sandbox::new().rangeshim(line).succeeded().said_nothing();
}

#[test]
fn a_call_that_launched_nothing_does_not_hide_the_culprit() {
    for withdrawn in [
        "1/refused",
        "1/refused*3",
        "1/( 1/allreduce:64 1/send:4:0 1/simulate",
        "1/( 1/allreduce:64 1/refused 1/)fails",
        "capture 1/refused 1/( 1/gather 1/simulate allreduce endcapture replay",
    ] {
        let job = format!("-n 3 allreduce sync {withdrawn} allreduce:8*3 1/send:8:0 0/recv:8:1 sync");
        runs_to_its_end("", &job);
        assert_eq!(ended_for(&format!("{job} 2/await:never allreduce")), json!([["missing", [2], [0, 1]]]), "{job}");
    }
}

#[test]
fn a_gpu_that_works_through_its_queue_is_not_stuck_until_it_stops() {
    for queued in ["busy:400 allreduce ".repeat(16), "busy:400*16".into(), "busy:20*320".into()] {
        runs_to_its_end("--stall-timeout 2s", &format!("allreduce sync {queued} sync"));
    }
    runs_to_its_end("--stall-timeout 2s", "capture busy:400 allreduce endcapture replay*16 sync");
    assert_eq!(ended_for("reduce busy:400*4 busy:100000 reduce reduce"), json!([["stuck", [], [0, 1]]]));
}

#[test]
fn a_hung_world_is_reported_while_another_works_and_the_job_is_ended_only_once_that_stops_too() {
    let sandbox = Sandbox::new();
    let paced = "allreduce sync sleep:50 finish:done ".repeat(1500);
    let script = format!("{JOB} -n 3 reduce 1/await:never reduce sync & sleep 0.5; {JOB} {paced} await:never");
    let mut running = sandbox.start(sandbox.rangeshim_command("run --stall-timeout 2s -- sh -c").arg(script));
    running.wait_for("the job is left running");
    eventually(|| running.printed().contains("] Missing: rank 1 is running outside NCCL"), || running.printed());
    assert!(!running.has_ended());
    std::fs::write(sandbox.path("done"), "").unwrap();
    assert_eq!(running.wait().said_once("part of the job has been stalled").code, 124);
}
