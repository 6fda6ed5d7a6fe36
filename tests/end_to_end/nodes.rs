//! Several `rangeshim` processes around one job: as its nodes, and as tasks that are its ranks.

use std::fs;

use rustix::process::Signal;

use crate::support::{Done, Running, Sandbox};

const ENDLESS: &str = "reduce*2 say:ready await:never";

/// Starts the same line on `count` nodes, each with one rank.
fn nodes(sandbox: &Sandbox, count: usize, variables: &[(&str, &str)], line: &str, script: &str) -> Vec<Running> {
    let line = format!("{line} --out run --nodes {count} -- RANK JOB {count} {script}");
    let start = |rank: usize| {
        sandbox.start(sandbox.rangeshim_command(&line).env("RANK", rank.to_string()).envs(variables.iter().copied()))
    };
    (0..count).map(start).collect()
}

/// Starts the same line as three tasks of one Slurm step.
pub fn tasks(sandbox: &Sandbox, variables: &[(&str, &str)], line: &str, script: &str) -> Vec<Running> {
    let step = [("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "3")];
    let start = |task: &str| {
        let mut command = sandbox.rangeshim_command(&format!("{line} -- RANK JOB 3 {script}"));
        sandbox.start(command.envs(step).env("SLURM_PROCID", task).envs(variables.iter().copied()))
    };
    ["0", "1", "2"].map(start).into()
}

pub fn ended(all: Vec<Running>) -> Vec<Done> {
    all.into_iter().map(Running::wait).collect()
}

#[test]
fn nodes_without_the_chosen_rank_launch_again_for_each_pass_and_each_turn() {
    for (flag, script) in [("", ENDLESS), ("--to-end", "reduce*2")] {
        let sandbox = Sandbox::new();
        let line = format!("ncu --ncu FAKE --format json --select reduce,skip=1 --ranks 1-2 {flag}");
        for done in ended(nodes(&sandbox, 3, &[("FAKE_PASSES", "3")], &line, script)) {
            let ranges = done.succeeded().json()["ranges"].clone();
            assert_eq!([0, 1].map(|at| ranges[at]["rank"].clone()), [1, 2]);
            assert!([0, 1].iter().all(|at| ranges[at]["passes"] == 3 && ranges[at]["metrics"][0]["value"] == 100));
        }
        assert_eq!([0, 1, 2].map(|rank| sandbox.launches(rank)), [6; 3]);
        sandbox.assert_no_rank_is_left("run/rank-2");
    }
}

#[test]
fn nodes_agree_on_a_selector_and_on_what_to_drop_from_a_preset_over_a_network_file_system() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &["-DEVERYWHERE"]);
    let variables = [("FAKE_REFUSES", "nvltx__bytes.sum"), ("LD_PRELOAD", nfs.to_str().unwrap())];
    let line = "ncu --ncu FAKE --format json --ranks 1 --metrics nvlink";
    for done in ended(nodes(&sandbox, 2, &variables, line, &"gather reduce:64 ".repeat(4))) {
        let report = done.succeeded().json();
        assert_eq!(report["ranges"][0]["label"], "reduce 256B float32 peer=0 comm=0 #2 rank=1");
        assert!(report["warnings"].to_string().contains("nvltx__bytes.sum"));
    }
    assert_eq!([0, 1].map(|rank| sandbox.launches(rank)), [3; 2]);
    assert!(sandbox.journals("run/rank-1").iter().all(|journal| journal.origin.original.is_some()));
}

#[test]
fn if_a_node_dies_or_is_interrupted_the_others_say_so_and_stop() {
    for (signal, said) in [(Signal::KILL, "has died"), (Signal::TERM, "has stopped: it was interrupted")] {
        let sandbox = Sandbox::new();
        let mut all = nodes(&sandbox, 2, &[], "ncu --ncu FAKE --select send", ENDLESS);
        all.iter().for_each(|node| node.wait_for("ready"));
        all[1].signal(signal);
        all.remove(0).wait().failed_with(said);
        let survivor = sandbox.journals("run/rank-0").remove(0);
        assert!(!fs::exists(format!("/proc/{}", survivor.origin.pid)).unwrap());
        all[0].kill_group();
    }
}

#[test]
fn a_node_on_another_host_is_lost_when_its_file_stops_changing() {
    let sandbox = Sandbox::new();
    let here = sandbox.start(&mut sandbox.rangeshim_command("list --out run --nodes 2 -- JOB await:never"));
    here.wait_for("waiting until all 2 nodes have joined");
    fs::write(sandbox.path("run/tasks/other.json"), r#"{"host": "~other", "pid": 5}"#).unwrap();
    here.wait().failed_with("~other (pid 5) has shown no sign of life");
}

#[test]
fn a_job_that_fails_on_one_node_is_ended_on_the_others() {
    let done = ended(nodes(&Sandbox::new(), 2, &[], "ncu --ncu FAKE --select reduce", "1/exit:3 reduce sync"));
    assert!(done[0].err.contains("the job has failed under"), "{}", done[0].err);
    done.into_iter().for_each(|done| _ = done.failed_with("ncu: The application returned an error code (3)"));
}

#[test]
fn a_node_that_never_joins_is_missed() {
    let done = Sandbox::new().rangeshim("ncu --ncu FAKE --select send --out run --nodes 3 --stall-timeout 1s -- JOB");
    done.failed_with("2 of the 2 other nodes or tasks had still not joined");
}

#[test]
fn of_tasks_that_are_ranks_only_the_chosen_one_is_under_ncu_and_the_others_wait_for_its_result() {
    let sandbox = Sandbox::new();
    let mut all = tasks(&sandbox, &[("FAKE_SAVING", "1")], "ncu --ncu FAKE --select reduce --ranks 1", "reduce");
    let chosen = all.remove(1);
    for other in all {
        assert_eq!(other.wait().succeeded().out, "");
        assert!(chosen.printed().contains("slurm-7.0/rank-1/profile.ncu-rep"), "{}", chosen.printed());
    }
    chosen.wait().succeeded();
    assert_eq!(fs::read_to_string(sandbox.path("ncu-launches.txt")).unwrap().lines().count(), 1);
}

#[test]
fn what_needs_another_launch_is_refused_to_every_task() {
    for (flags, why, launches) in [
        ("", "--select is needed here", 0),
        ("--select reduce --ranks 0,1", "takes a launch for each rank", 0),
        ("--select reduce --ranks 3", "no rank 3 among 3 tasks", 0),
        ("--select reduce --metrics basic", "take several passes", 0),
        ("--select reduce --metrics lts__t_bytes.sum", "needs another pass", 1),
    ] {
        let sandbox = Sandbox::new();
        for done in ended(tasks(&sandbox, &[("FAKE_PASSES", "2")], &format!("ncu --ncu FAKE {flags}"), ENDLESS)) {
            done.failed_with(why).said_once("with --nodes");
        }
        assert_eq!(sandbox.launches(0), launches);
    }
}

#[test]
fn one_task_lists_the_calls_of_all() {
    let done = ended(tasks(&Sandbox::new(), &[], "list --format json --settle 0.2s", "reduce*100000"));
    let [first, second, third] = <[Done; 3]>::try_from(done).unwrap().map(Done::succeeded);
    assert_eq!(first.json()["collectives"][0]["ranks"], serde_json::json!([0, 1, 2]));
    assert_eq!(second.out + &third.out, "");
}

#[test]
fn a_node_that_is_refused_stops_the_others_whichever_comes_first_and_a_mended_line_is_not_stopped() {
    let line = |ncu: &str| format!("ncu --ncu {ncu} --select reduce --out run --nodes 2 -- JOB {ENDLESS}");
    let sandbox = Sandbox::new();
    let waiting = sandbox.start(&mut sandbox.rangeshim_command(&line("FAKE")));
    waiting.wait_for("waiting until all 2 nodes");
    sandbox.rangeshim(&line("/bin/true")).failed_with("is not Nsight Compute");
    waiting.wait().failed_with("has stopped: /bin/true is not Nsight Compute");

    let sandbox = Sandbox::new();
    sandbox
        .finish(sandbox.rangeshim_command(&line("FAKE")).env("RANGESHIM_WAIT", "soon"))
        .failed_with("RANGESHIM_WAIT");
    sandbox.rangeshim(&line("FAKE")).failed_with("has stopped: RANGESHIM_WAIT");

    for (wrong, why) in [(line("/bin/true"), "is not Nsight Compute"), (line("FAKE").replace("JOB", "typo"), "typo")] {
        let sandbox = Sandbox::new();
        sandbox.rangeshim(&wrong).failed_with(why);
        ended(nodes(&sandbox, 2, &[], "ncu --ncu FAKE --select reduce", ENDLESS))
            .into_iter()
            .for_each(|done| _ = done.succeeded());
    }
}
