//! Signals reach the job, and Ctrl-C leaves none of its processes behind and touches no other.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal};

use crate::support::{JOB, RANGESHIM, Running, Sandbox, eventually};

/// A launcher whose worker has its own session, as torchrun's do, and ignores polite signals.
const STUBBORN: &str = "setsid sh -c 'trap \"\" INT TERM; echo $$ > worker; echo ready; exec sleep 100' & wait";

fn start(sandbox: &Sandbox, arguments: &str, script: &str) -> Running {
    let running = sandbox.start(sandbox.rangeshim_command(arguments).args(["--", "bash", "-c", script]));
    running.wait_for("ready");
    running
}

fn pid_in(sandbox: &Sandbox, file: &str) -> i32 {
    fs::read_to_string(sandbox.path(file)).unwrap().trim().parse().unwrap()
}

fn is_alive(pid: i32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

#[test]
fn an_interrupt_leaves_no_process_of_the_job() {
    for command in ["run", "ncu --ncu FAKE --select send"] {
        let sandbox = Sandbox::new();
        let running = start(&sandbox, command, STUBBORN);
        running.signal(Signal::INT);
        assert_eq!(running.wait().code, 130);
        assert!(!is_alive(pid_in(&sandbox, "worker")));
    }
}

#[test]
fn ncu_leaves_no_process_when_it_ends_by_itself_and_run_leaves_a_daemon_alone() {
    let (sandbox, daemon) = (Sandbox::new(), "setsid sleep 100 >/dev/null 2>&1 & echo $! > worker; echo ready");
    start(&sandbox, "ncu --ncu FAKE --select send", daemon).wait();
    assert!(!is_alive(pid_in(&sandbox, "worker")));
    start(&sandbox, "run", daemon).wait().succeeded();
    rustix::process::kill_process(Pid::from_raw(pid_in(&sandbox, "worker")).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn run_forwards_signals_and_lets_the_job_end_in_its_own_way() {
    let sandbox = Sandbox::new();
    let script =
        "trap 'echo checkpoint' USR1; trap 'echo saved; exit 5' TERM; echo ready; while sleep 0.01; do :; done";
    let running = start(&sandbox, "run", script);
    running.signal(Signal::USR1);
    running.wait_for("checkpoint");
    running.signal(Signal::TERM);
    let done = running.wait();
    assert_eq!((done.code, done.out.as_str()), (5, "ready\ncheckpoint\nsaved\n"));
}

#[test]
fn a_worker_that_outlives_its_shell_gets_one_signal_and_time_to_save() {
    let sandbox = Sandbox::new();
    let worker = "trap 'echo saving; until [ -e go ]; do sleep 0.01; done; echo saved; exit' TERM; echo ready; while :; do sleep 0.01; done";
    let running = start(&sandbox, "run", &format!("bash -c \"{worker}\"; true"));
    running.signal(Signal::TERM);
    running.wait_for("for the rest of the job to end");
    fs::write(sandbox.path("go"), "").unwrap();
    assert_eq!(running.wait().out, "ready\nsaving\nsaved\n");
}

/// `timeout` moves to a process group of its own, which the terminal's signal does not reach.
#[test]
fn ctrl_c_at_a_terminal_ends_the_job_and_the_script_around_us() {
    let sandbox = Sandbox::new();
    let terminal = sandbox.compile("terminal.c", "terminal", &["-lutil"]);
    for job in ["", "timeout 100"] {
        let script = format!("$0 run -- {job} sh -c 'echo $$ > worker; echo ready; exec sleep 100'; echo went on");
        let done = sandbox.finish(sandbox.command(&terminal).args(["bash", "-c", &script, RANGESHIM]));
        assert!(done.code == 130 && !done.out.contains("went on") && !is_alive(pid_in(&sandbox, "worker")), "{done:?}");
    }
}

#[test]
fn a_job_that_ignores_an_interrupt_is_killed_only_by_a_second() {
    let sandbox = Sandbox::new();
    let running = start(&sandbox, "run", "trap '' INT; echo $$ > worker; echo ready; exec sleep 100");
    running.signal(Signal::INT);
    running.wait_for("press Ctrl-C again");
    assert!(is_alive(pid_in(&sandbox, "worker")));
    running.signal(Signal::INT);
    assert_eq!(running.wait().code, 137);
}

#[test]
fn a_child_that_we_did_not_start_is_left_alone() {
    let sandbox = Sandbox::new();
    let script = "sleep 100 & echo $! > bystander; exec \"$0\" run -- sh -c 'echo ready; exec sleep 100'";
    let running = sandbox.start(sandbox.command("bash").args(["-c", script, RANGESHIM]));
    running.wait_for("ready");
    running.signal(Signal::TERM);
    assert_eq!(running.wait().code, 143);
    let bystander = pid_in(&sandbox, "bystander");
    assert!(fs::read_to_string(format!("/proc/{bystander}/stat")).unwrap().contains(") S "));
    rustix::process::kill_process(Pid::from_raw(bystander).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn a_signal_that_nohup_ignores_stays_ignored_in_the_job() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("nohup");
    command.args([RANGESHIM, "run", "--", "sh", "-c", "kill -HUP $$ $PPID; echo survived"]);
    assert_eq!(sandbox.finish(&mut command).succeeded().out, "survived\n");
}

#[test]
fn a_signal_reaches_the_job_while_its_result_is_being_printed() {
    let sandbox = crate::counters::with_cupti();
    let watcher = sandbox.compile("watches_the_command.c", "watcher.so", &[]);
    let script = format!("trap 'touch go' USR1; {JOB} paced:50 await:go & wait; wait");
    let mut command = sandbox.rangeshim_command("counters --select allreduce --metrics dram --cupti lib64 -- bash -c");
    let running = sandbox.start(command.arg(script).env("LD_PRELOAD", watcher).env("HOLD_OUTPUT", "1"));
    eventually(|| sandbox.path("printing").exists(), || running.printed());
    running.signal(Signal::USR1);
    assert!(running.wait().succeeded().out.contains("allreduce"));
}
