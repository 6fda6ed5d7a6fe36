//! `status`, and the stall guard.

use std::fs;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{CUDA, JOB, NCCL, RANGESHIM, REPOSITORY, Sandbox, eventually, fixture};

/// The status of a job that hangs at the end of `script` or before, once it has a verdict.
fn status_of(sandbox: &Sandbox, ranks: usize, script: &str) -> String {
    let _running =
        sandbox.start(&mut sandbox.rangeshim_command(&format!("run -- JOB -n {ranks} {script} await:never")));
    let status = || sandbox.rangeshim("status").out;
    eventually(|| status().contains("Waiting:"), status);
    status()
}

/// The kind, culprits and victims of each verdict that the guard has saved, after it has ended this job.
pub fn ended_for(job: &str) -> Value {
    ended_with("", job)
}

/// The same, for a command with further `flags`.
pub fn ended_with(flags: &str, job: &str) -> Value {
    verdicts_at_the_end_of(&Sandbox::new(), &format!("{flags} -- JOB {job} sync await:never"))
}

/// The same, for the `arguments` that follow `rangeshim run` and its timeout.
pub fn verdicts_at_the_end_of(sandbox: &Sandbox, arguments: &str) -> Value {
    let done = sandbox.rangeshim(&format!("run --stall-timeout 2s {arguments}"));
    assert_eq!(done.code, 124, "{arguments}: {}", done.err);
    let status = sandbox.rangeshim("status --format json").succeeded().json();
    assert_eq!(status["saved"], true);
    status["verdicts"].as_array().unwrap().iter().map(|it| json!([it["kind"], it["culprits"], it["waiting"]])).collect()
}

fn shell(sandbox: &Sandbox, flags: &str, script: &str) -> crate::support::Done {
    sandbox.finish(sandbox.rangeshim_command(&format!("{flags} -- sh -c")).arg(script.replace("JOB", JOB)))
}

#[test]
fn equal_ranks_fold_and_the_one_behind_is_named_also_after_a_kill() {
    let sandbox = Sandbox::new();
    let live = status_of(&sandbox, 4, "allreduce:256*3 2/await:never allreduce:256");
    insta::assert_snapshot!(live, @r"
    Missing: rank 2 is running outside NCCL, and never came to allreduce 1KiB float32 comm=0 #3 (ranks 0-3). Rank 0 waits in that call.
      Waiting: ranks 0-1,3.

    The latest call that each rank has enqueued, on each communicator:
    ranks 0-1,3 (running): allreduce 1KiB float32 comm=0 #3
    rank 2 (running): allreduce 1KiB float32 comm=0 #2
    ");
    let expected = live
        .replace("is running outside NCCL", "stayed outside NCCL until the job ended")
        .replace("running", "killed, or left without `exit`");
    eventually(|| sandbox.rangeshim("status").out == expected, || sandbox.rangeshim("status").out);
}

#[test]
fn the_status_of_a_later_run_points_to_an_earlier_one_that_is_still_running() {
    let sandbox = Sandbox::new();
    let running = sandbox.start(&mut sandbox.rangeshim_command("run -- JOB 0/say:started await:never"));
    running.wait_for("started");
    sandbox.rangeshim("run -- JOB reduce").succeeded();
    let done = sandbox.rangeshim("status").succeeded().said_once("An earlier one is still running");
    assert!(done.out.starts_with("No rank is known to be waiting"), "{}", done.out);
}

#[test]
fn the_earliest_mismatch_is_named_although_ranks_number_the_communicator_differently() {
    let script =
        "1/alone split:1 0/use:1 1/use:2 2/use:1 allreduce 0/allreduce:2 1/allreduce:4 2/allreduce:2 0/reduce 1/gather";
    let expected = "Mismatch at collective #1 (ranks 0-2): rank 1 called allreduce 16B float32 comm=2, and ranks 0,2 called allreduce 8B float32 comm=1. The odd one out is rank 1.";
    assert_eq!(status_of(&Sandbox::new(), 3, script).lines().next(), Some(expected));
}

#[test]
fn transfers_that_cannot_end_are_told_apart() {
    assert_eq!(ended_for("0/send:8:1 1/send:8:0 sync"), json!([["cycle", [0, 1], []]]));
    assert_eq!(ended_for("0/send:8:1"), json!([["missing", [1], [0]]]));
    assert_eq!(ended_for("0/send:8:1 1/recv:9:0"), json!([["mismatch", [0, 1], []]]));
}

#[test]
fn a_fault_among_crossed_groups_and_a_pipeline_has_one_culprit() {
    let step = "use:1 allgather:8 use:0 0/send:4:1 1/recv:4:0 2/send:4:3 3/recv:4:2 allreduce:64 sync ";
    for (fault, kind, culprit) in [
        ("2/await:never", "missing", 2),
        ("use:1 1/allreduce:100", "mismatch", 1),
        ("3/allreduce:64", "cycle", 3),
        ("0/split:2", "cycle", 0),
    ] {
        let victims = Vec::from_iter((0..4).filter(|rank| *rank != culprit));
        let job = format!("-n 4 split:2 {} {fault} {step}", step.repeat(4));
        assert_eq!(ended_for(&job), json!([[kind, [culprit], victims]]), "{fault}");
    }
}

#[test]
fn level_ranks_whose_gpus_never_finish_are_stuck_unless_they_go_on_launching() {
    assert_eq!(ended_for("reduce busy:100000 reduce"), json!([["stuck", [], [0, 1]]]));
    let computing = format!("run --stall-timeout 1s -- JOB reduce busy:3000 {}", "kernel sleep:100 ".repeat(30));
    Sandbox::new().rangeshim(&computing).succeeded().said_nothing();
}

#[test]
fn a_job_in_which_some_rank_goes_on_launching_kernels_is_not_ended() {
    let evaluation = format!("reduce sync {} reduce sync", "0/kernel 0/sleep:100 ".repeat(40));
    for script in [evaluation, format!("reduce sync {} reduce", "busy:1500 sync ".repeat(3))] {
        Sandbox::new().rangeshim(&format!("run --stall-timeout 2s -- JOB {script}")).succeeded().said_nothing();
    }
}

#[test]
fn a_kernel_that_is_launched_between_two_looks_of_the_guard_is_progress() {
    // The guard looks every 1.5 s, and a rank shows for 1 s that it has launched.
    let script = format!("reduce sync {} reduce sync", "0/kernel 0/sleep:6000 ".repeat(3));
    Sandbox::new().rangeshim(&format!("run --stall-timeout 15s -- JOB {script}")).succeeded().said_nothing();
}

#[test]
fn ranks_that_wait_in_or_just_after_the_making_of_a_communicator_are_not_blamed() {
    assert_eq!(ended_for("-n 4 cut:1:4 use:1 2/recv:8:0"), json!([["missing", [0], [2]]]));
    assert_eq!(ended_for("-g 2 allreduce sync 3/await:never split:2"), json!([["joining", [2, 3], [0, 1]]]));
    assert_eq!(ended_for("-n 4 reduce sync 3/exit:0 2/await:never shrink:3"), json!([["joining", [2], [0, 1]]]));
}

#[test]
fn a_frozen_rank_is_named_and_one_that_was_shrunk_away_is_not() {
    for (script, then, verdict) in [
        ("paced:9000", "sleep 1; kill -STOP $!;", "Missing: rank 2 is stopped or frozen"),
        ("reduce sync 2/kill shrink:2 use:1 reduce busy:100000 reduce sync", "", "Stuck: ranks 0-1"),
    ] {
        let rank = fixture("rank");
        let job = format!("for r in 0 1 2; do RANK=$r {} JOB 3 {script} & done; {then} wait", rank.display());
        shell(&Sandbox::new(), "run --stall-timeout 2s", &job).said_once(verdict);
    }
}

#[test]
fn a_helper_job_that_has_come_and_gone_replaces_no_world_that_hangs() {
    let script = "JOB -n 3 reduce sync 2/exit:0 reduce sync & sleep 1; JOB reduce; wait";
    shell(&Sandbox::new(), "run --stall-timeout 2s", script).said_once("[world 0] Missing: rank 2 exited first");
}

#[test]
fn asking_about_streams_spares_a_capture_and_a_context_that_has_ended() {
    let script = "reduce sync capture reduce sleep:700 endcapture replay sync destroy reset sleep:1500";
    Sandbox::new().rangeshim(&format!("run -- JOB {script}")).succeeded().said_nothing();
}

#[test]
fn an_earlier_attempt_or_the_lack_of_journals_ends_no_job() {
    for script in [
        "JOB -n 4 reduce*9 sync 3/kill reduce sync; JOB reduce sleep:3000",
        "JOB 0/reduce sleep:3000 1/reduce & sleep 0.5; rm -f $RANGESHIM_DIR/*.journal; wait",
        "JOB 0/await:gone 0/sleep:4000 allreduce sync & until [ $(ls $RANGESHIM_DIR/*.journal | wc -l) = 2 ]; do sleep 0.1; done; \
         rm $(ls $RANGESHIM_DIR/*.journal | head -1); touch gone; wait",
        "touch $RANGESHIM_DIR/stray.diagnosis; JOB 0/sleep:1200 allreduce sync",
        "sleep 3",
    ] {
        let done = shell(&Sandbox::new(), "run --stall-timeout 2s", script).succeeded();
        assert!(!done.err.contains("progressed"), "{}", done.err);
    }
}

#[test]
fn a_second_group_of_workers_hides_nothing_of_the_first() {
    let sandbox = Sandbox::new();
    let script = "JOB reduce 1/await:never reduce sync & sleep 0.5; JOB gather await:never";
    assert_eq!(shell(&sandbox, "run --stall-timeout 2s", script).code, 124);
    let status = sandbox.rangeshim("status --format json").json();
    assert_eq!(status["worlds"], json!([{"ranks": "0-1", "replaced": false}, {"ranks": "0-1", "replaced": false}]));
    assert_eq!(json!([status["verdicts"][0]["world"], status["verdicts"][0]["culprits"]]), json!([0, [1]]));
    let report = sandbox.rangeshim("report --format json").json();
    assert_eq!(Vec::from_iter(report["ranks"].as_array().unwrap().iter().map(|it| it["world"].clone())), [0, 1, 0, 1]);
}

#[test]
fn list_has_each_group_of_workers_and_no_earlier_attempt() {
    let script =
        "JOB -n 3 scatter*9; JOB gather:9*9 await:second & sleep 0.5; JOB reduce*9 sleep:500; touch second; wait";
    let listing = shell(&Sandbox::new(), "list --format json", script).succeeded().json();
    let rows =
        listing["collectives"].as_array().unwrap().iter().map(|row| json!([row["op"], row["world"], row["ranks"]]));
    assert_eq!(Value::from_iter(rows), json!([["gather", 1, [0, 1]], ["reduce", 2, [0, 1]]]));
}

/// The shell line of one rank of `hangs.py`.
fn hanging_rank(sandbox: &Sandbox, python: &str, rank: u32) -> String {
    let meeting = sandbox.path("").file_name().unwrap().to_owned();
    format!("RANK={rank} {python} {} {CUDA} {NCCL} {}", fixture("hangs.py").display(), meeting.display())
}

#[track_caller]
fn assert_has_the_culprits_line(status: &Value) {
    let stacks = status["stacks"].as_array().unwrap().iter().map(|it| json!([it["ranks"], it["frames"][0]]));
    let script = fixture("hangs.py");
    let [culprit, victim] =
        [("load_batch", 14), ("<module>", 25)].map(|(name, line)| format!("{name} ({}:{line})", script.display()));
    assert_eq!(Value::from_iter(stacks), json!([[[1], culprit], [[0], victim]]));
}

#[test]
#[ignore = "needs Python"]
fn the_guard_takes_the_culprits_python_stack_before_it_ends_the_job() {
    for python in std::env::var("KNOWN_PYTHONS").expect("ci/outside sets it").split(':') {
        let sandbox = Sandbox::new();
        let script = [0, 1].map(|rank| hanging_rank(&sandbox, python, rank)).join(" & ");
        shell(&sandbox, "run --stall-timeout 1s", &script).said_once("load_batch (");
        assert_has_the_culprits_line(&sandbox.rangeshim("status --format json").json());
    }
}

#[test]
#[ignore = "needs Python, and namespaces"]
fn the_guard_that_finds_a_hang_lets_another_nodes_guard_read_its_culprit() {
    let sandbox = Sandbox::new();
    let node = |rank: u32, timeout: &str| {
        // Processes that see other process ids are on another node, for all that rangeshim can tell.
        let apart = "unshare --map-root-user --uts --pid --fork --kill-child --mount-proc sh -c";
        let line = format!("hostname node{rank}; {RANGESHIM} run --out run --stall-timeout {timeout} -- sh -c \"$0\"");
        sandbox.start(sandbox.line(apart).args([line, hanging_rank(&sandbox, "/usr/bin/python3", rank)]))
    };
    // The second would find nothing by itself before the test gives up.
    let codes = [node(0, "6s"), node(1, "10m")].map(|node| node.wait().code);
    assert_eq!(codes, [124, 124]);
    assert_has_the_culprits_line(&sandbox.rangeshim("status run --format json").json());
}

#[test]
fn without_permission_to_read_a_culprit_status_says_how_to_get_it() {
    const CAP_SYS_PTRACE: libc::c_ulong = 19;
    let sandbox = Sandbox::new();
    let _running = sandbox.start(&mut sandbox.rangeshim_command("run -- JOB 1/private 0/reduce await:never"));
    let status = || {
        let mut command = sandbox.rangeshim_command("status");
        // SAFETY: `prctl` may be called between `fork` and `exec`. It fails for a user who lacks the right anyway.
        unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE))) };
        sandbox.finish(&mut command).out
    };
    eventually(|| status().contains("No stack of rank 1: no permission to read the process; run this as root"), status);
}

#[test]
fn a_rank_that_is_behind_on_its_257th_communicator_is_named() {
    assert_eq!(ended_for("split:1*256 use:256 reduce 0/reduce"), json!([["missing", [1], [0]]]));
}

#[test]
fn a_job_with_a_static_nccl_is_not_ended() {
    let sandbox = Sandbox::new();
    sandbox.compile("../../ctl/standin/job.c", "static", &[&format!("{REPOSITORY}/ctl/standin/nccl.c"), CUDA, "-lrt"]);
    for flags in ["", "--select kernel=gemm"] {
        let done = sandbox.rangeshim(&format!("run --stall-timeout 1s {flags} -- ./static paced:200")).succeeded();
        assert!(!done.err.contains("progressed"), "{}", done.err);
    }
}

#[test]
fn a_quiet_communicator_keeps_its_latest_call_and_a_damaged_journal_hides_no_other() {
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", "init gather use:1 reduce*1100");
    fs::write(sandbox.path("run/cut.journal"), "RSHIMJNL").unwrap();
    let status = sandbox.rangeshim("status run --format json").succeeded().json();
    let latest = ["gather 8B float32 peer=0 comm=0 #0", "reduce 4B float32 peer=0 comm=1 #1099"];
    assert_eq!(status["ranks"], json!([{"ranks": "0-1", "state": "exited", "latest": latest, "world": 0}]));
    assert!(status["unreadable"][0].as_str().unwrap().contains("cut off") && status["findings"] == json!([]));
}

#[test]
fn a_rank_that_skips_a_collective_ends_the_job_with_its_name() {
    for (command, code) in [("run", 124), ("ncu --ncu FAKE --select send --ranks all", 1)] {
        let sandbox = Sandbox::new();
        let done = sandbox
            .rangeshim(&format!("{command} --out run --stall-timeout 2s -- JOB reduce 0/gather sync await:never"));
        let done = done.said_once("Missing: rank 1 is running outside NCCL, and never came to gather");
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
    done.said_once("Joining: rank 1 never reached NCCL").said_once("Waiting: ranks 0,2.");
}

#[test]
fn an_idle_job_and_one_that_writes_a_checkpoint_are_no_stall() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --stall-timeout 1s -- JOB reduce sleep:3000 reduce").succeeded().said_nothing();
    let saving = format!("(timeout 3 cat /dev/zero >/dev/null; touch saved) & {JOB} 0/await:saved reduce");
    sandbox.finish(sandbox.rangeshim_command("run --stall-timeout 1s -- sh -c").arg(saving)).succeeded().said_nothing();
}

#[test]
fn the_time_for_which_a_job_and_its_guard_are_suspended_is_no_stall() {
    let sandbox = Sandbox::new();
    let line = "run --stall-timeout 5s -- JOB allreduce sync 1/await:go allreduce sync";
    let running = sandbox.start(&mut sandbox.rangeshim_command(line));
    let status = || sandbox.rangeshim("status").out;
    eventually(|| status().contains("allreduce"), status);
    std::thread::sleep(Duration::from_secs(1));
    for (signal, seconds) in [(Signal::STOP, 6), (Signal::CONT, 1)] {
        running.signal_group(signal);
        std::thread::sleep(Duration::from_secs(seconds));
    }
    fs::write(sandbox.path("go"), "").unwrap();
    running.wait().succeeded().said_nothing();
}

#[test]
fn the_result_of_a_rank_that_had_its_turn_is_kept() {
    let sandbox = Sandbox::new();
    let script = format!("[ $RANGESHIM_RANKS = 0 ] && exec {JOB} reduce || exec sleep 100");
    let mut command =
        sandbox.rangeshim_command("ncu --ncu FAKE --select reduce --ranks 0,1 --stall-timeout 2s -- sh -c");
    let done = sandbox.finish(command.arg(script)).failed_with("while ncu profiled rank 1");
    assert!(done.out.contains("rank-0/profile.ncu-rep"));
}
