//! `status`, and the stall guard.

use std::fs;

use crate::support::{JOB, Sandbox, eventually};

/// The status of a job whose ranks have all got to the end of `script`, and hang there.
fn status_of(sandbox: &Sandbox, ranks: usize, script: &str) -> String {
    let running =
        sandbox.start(&mut sandbox.rangeshim_command(&format!("run -- JOB -n {ranks} {script} say:there await:never")));
    eventually(|| running.printed().matches("there").count() == ranks, || running.printed());
    sandbox.rangeshim("status").succeeded().out
}

#[test]
fn equal_ranks_fold_and_the_one_behind_is_named_also_after_a_kill() {
    let sandbox = Sandbox::new();
    let live = status_of(&sandbox, 4, "allreduce:256*3 0/allreduce:256 1/allreduce:256 3/allreduce:256");
    insta::assert_snapshot!(live, @r"
    ranks 0-1,3 (running): allreduce 1KiB float32 comm=0 #3
    rank 2 (running): allreduce 1KiB float32 comm=0 #2

    Behind on comm=0: rank 2 made 3 of the 4 collective calls of ranks 0-1,3, up to allreduce 1KiB float32 comm=0 #3.
    ");
    let expected = live.replace("running", "killed, or left without `exit`");
    eventually(|| sandbox.rangeshim("status").out == expected, || sandbox.rangeshim("status").out);
}

#[test]
fn the_earliest_mismatch_is_named_although_ranks_number_the_communicator_differently() {
    let sandbox = Sandbox::new();
    let script = "1/alone split:1 0/use:1 1/use:2 allreduce 0/allreduce:2 1/allreduce:4 0/reduce 1/gather";
    let shown = status_of(&sandbox, 2, script);
    let expected = "Mismatch at collective #1: rank 0 called allreduce 8B float32 comm=1, and rank 1 called allreduce 16B float32 comm=2.";
    assert_eq!(shown.lines().last(), Some(expected));
}

#[test]
fn a_quiet_communicator_keeps_its_latest_call_and_a_damaged_journal_hides_no_other() {
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", "init gather use:1 reduce*1100");
    fs::write(sandbox.path("run/cut.journal"), "RSHIMJNL").unwrap();
    let status = sandbox.rangeshim("status run --format json").succeeded().json();
    let latest = ["gather 8B float32 peer=0 comm=0 #0", "reduce 4B float32 peer=0 comm=1 #1099"];
    assert_eq!(status["ranks"], serde_json::json!([{"ranks": "0-1", "state": "exited", "latest": latest}]));
    assert!(
        status["unreadable"][0].as_str().unwrap().contains("cut off") && status["findings"] == serde_json::json!([])
    );
}

#[test]
fn a_rank_that_skips_a_collective_ends_the_job_with_its_name() {
    for (command, code) in [("run", 124), ("ncu --ncu FAKE --select send --ranks all", 1)] {
        let sandbox = Sandbox::new();
        let done = sandbox
            .rangeshim(&format!("{command} --out run --stall-timeout 2s -- JOB reduce 0/gather sync await:never"));
        let done = done.said_once("Behind on comm=0: rank 1 made 1 of the 2 collective calls of rank 0, up to gather");
        assert_eq!(done.code, code);
        let journals = sandbox.journals(if code == 1 { "run/rank-0" } else { "run" });
        assert!(
            journals.len() == 2
                && journals.iter().all(|journal| !fs::exists(format!("/proc/{}", journal.origin.pid)).unwrap())
        );
    }
}

#[test]
fn a_child_that_is_stuck_before_nccl_is_shown_with_what_it_waits_on() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.rangeshim_command("ncu --ncu FAKE --select send --stall-timeout 1s -- bash -c");
    let done = sandbox.finish(command.arg("trap '' INT TERM; sleep 987; true")).failed_with("the job stalled for 1s");
    let line =
        done.err.lines().find(|line| line.contains(" sleep 987 (waits")).unwrap_or_else(|| panic!("{}", done.err));
    assert!(done.err.contains("No process has reached NCCL") && line.starts_with("    "));
    assert!(!fs::exists(format!("/proc/{}", line.split_whitespace().next().unwrap())).unwrap());
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let done = Sandbox::new().rangeshim("run --stall-timeout 2s -- JOB -n 3 bare 1/await:never init");
    done.said_once("Making a communicator: ranks 0,2.").said_once("Not seen in NCCL: rank 1.");
}

#[test]
fn an_idle_job_and_one_that_writes_a_checkpoint_are_no_stall() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --stall-timeout 1s -- JOB reduce sleep:3000 reduce").succeeded().said_nothing();
    let saving = format!("(timeout 3 cat /dev/zero >/dev/null; touch saved) & {JOB} 0/await:saved reduce");
    sandbox.finish(sandbox.rangeshim_command("run --stall-timeout 1s -- sh -c").arg(saving)).succeeded().said_nothing();
}

#[test]
fn the_result_of_a_rank_that_had_its_turn_is_kept() {
    let sandbox = Sandbox::new();
    let script = format!("[ $RANGESHIM_RANKS = 0 ] && exec {JOB} reduce || exec sleep 100");
    let mut command =
        sandbox.rangeshim_command("ncu --ncu FAKE --select reduce --ranks 0,1 --stall-timeout 2s -- sh -c");
    let done = sandbox.finish(command.arg(script)).failed_with("in the turn of rank 1");
    assert!(done.out.contains("rank-0/profile.ncu-rep"));
}
