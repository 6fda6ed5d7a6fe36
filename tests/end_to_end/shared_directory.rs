//! Many tasks with one run directory: what they read and write there, and that none harms another.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rangeshim_protocol::journal::{self, Calls, Journal};
use rustix::process::Signal;

use crate::support::{JOB, LIBRARY, RANGESHIM, Running, Sandbox, eventually};

const TASKS: u32 = 4;
/// Processes that see other process ids are on another node, for all that rangeshim can tell.
const APART: &str = "unshare --map-root-user --pid --fork --kill-child --mount-proc";

/// The command of one task of a Slurm step, whose job is one rank of the stand-in job.
fn task(sandbox: &Sandbox, number: u32, flags: &str, script: &str) -> Command {
    let meeting = sandbox.path("").file_name().unwrap().display().to_string();
    let mut command = sandbox.rangeshim_command(&format!("run --out run {flags} -- sh -c"));
    command.arg(script.replace("JOB", &format!("{JOB} -n {TASKS} -m {meeting}")));
    command.envs([("SLURM_JOB_ID", 7), ("SLURM_STEP_ID", 0)].map(|(name, value)| (name, value.to_string())));
    let place = [("SLURM_PROCID", number), ("SLURM_NTASKS", TASKS), ("SLURM_STEP_NUM_TASKS", TASKS)];
    command.envs(place.map(|(name, value)| (name, value.to_string())));
    command
}

fn start_tasks(sandbox: &Sandbox, flags: &str, script: &str) -> Vec<Running> {
    (0..TASKS).map(|number| sandbox.start(&mut task(sandbox, number, flags, script))).collect()
}

#[test]
fn one_guard_reads_the_journals_for_all_tasks() {
    let sandbox = Sandbox::new();
    let watcher = sandbox.compile("watches_the_command.c", "watcher.so", &[]);
    let start = |number| {
        sandbox.start(task(&sandbox, number, "--stall-timeout 10s", "JOB paced:100000").env("LD_PRELOAD", &watcher))
    };
    let _running = Vec::from_iter((0..TASKS).map(start));
    let opens =
        || Vec::from_iter(fs::read_to_string(sandbox.path("readers")).unwrap_or_default().lines().map(String::from));
    eventually(|| opens().len() >= 2 * TASKS as usize, || "several looks".into());
    assert_eq!(BTreeSet::from_iter(opens()).len(), 1);
}

#[test]
fn every_task_ends_a_hung_job_also_when_the_one_that_watched_is_lost() {
    let sandbox = Sandbox::new();
    let script = "JOB allreduce say:ready await:go 3/await:never allreduce sync";
    let first = sandbox.start(&mut task(&sandbox, 0, "--stall-timeout 3s", script));
    eventually(|| sandbox.path("run/guards").read_dir().is_ok_and(|mut it| it.next().is_some()), || "a lease".into());
    first.signal(Signal::STOP);
    let others = Vec::from_iter(
        (1..TASKS).map(|number| sandbox.start(&mut task(&sandbox, number, "--stall-timeout 3s", script))),
    );
    fs::write(sandbox.path("go"), "").unwrap();
    for other in others {
        assert_eq!(other.wait().said_once("Missing: rank 3").code, 124);
    }
}

#[test]
fn a_checkpoint_that_any_task_writes_is_no_stall() {
    for writer in [0, TASKS - 1] {
        let sandbox = Sandbox::new();
        let saving = format!("[ $SLURM_PROCID = {writer} ] && (timeout 5 cat /dev/zero >/dev/null; touch saved) &");
        let running =
            start_tasks(&sandbox, "--stall-timeout 2s", &format!("{saving} JOB {writer}/await:saved allreduce sync"));
        running.into_iter().for_each(|task| _ = task.wait().succeeded().said_nothing());
    }
}

#[test]
fn the_time_between_copies_of_a_large_jobs_journals_is_no_stall() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    let mut command = sandbox
        .rangeshim_command("list --stall-timeout 1s --out nfs -- env RANK=0 WORLD_SIZE=4000 JOB -e -n 1 paced:400");
    let done = sandbox.finish(command.env("LD_PRELOAD", nfs)).succeeded();
    assert!(!done.err.contains("progressed"), "{}", done.err);
}

#[test]
#[ignore = "needs namespaces"]
fn a_rank_that_is_killed_away_from_the_guard_that_watches_is_diagnosed_by_its_own() {
    let sandbox = Sandbox::new();
    let start = |number: u32| {
        let script = "JOB allreduce sync await:go 3/kill allreduce sync; sleep 100";
        let task = task(&sandbox, number, "--stall-timeout 4s", script);
        let mut command = sandbox.line(if number == 3 { APART } else { "env --" });
        command.envs(task.get_envs().filter_map(|(name, value)| Some((name, value?))));
        sandbox.start(command.arg(task.get_program()).args(task.get_args()))
    };
    let first = start(0);
    eventually(|| sandbox.path("run/guards").read_dir().is_ok_and(|mut it| it.next().is_some()), || "a lease".into());
    let [_second, _third, last] = [1, 2, 3].map(start);
    fs::write(sandbox.path("go"), "").unwrap();
    last.wait().said_once("rank 3 died first");
    first.wait();
    assert!(sandbox.rangeshim("status run").out.contains("rank 3 died first"));
}

#[test]
fn a_copy_has_all_calls_of_a_long_journal_only_where_a_command_reads_them() {
    for (settings, capacity) in [("explain=3", Journal::DEFAULT_CALLS), ("sites=1", 1 << 15)] {
        let sandbox = Sandbox::new();
        let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
        let settings = format!("{settings} calls=32768 dir=nfs rank=1 LD_PRELOAD={LIBRARY}:{}", nfs.display());
        let running = sandbox.start(sandbox.preloaded(JOB, &settings).args(["-n", "1", "growing:5000", "await:go"]));
        eventually(|| sandbox.journals("nfs").iter().any(|it| it.logged_calls == 5000), || "a copy".into());
        let file = journal::files_in(&sandbox.path("nfs")).unwrap().remove(0);
        let numbers = || {
            Vec::from_iter(journal::read_with(&file, Calls::After(0)).unwrap().recent.iter().map(|call| call.number))
        };
        assert_eq!(file.metadata().unwrap().len(), Journal::bytes_for(capacity) as u64);
        assert_eq!(numbers(), Vec::from_iter(5001 - capacity.min(5000) as u64..=5000));
        fs::write(sandbox.path("go"), "").unwrap();
        running.wait().succeeded();
        assert_eq!(numbers().len(), 5000);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_command_takes_the_journal_of_a_rank_in_another_pid_namespace_only_once_that_has_ended() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    let line = |before: &str, job: &str| {
        let mut command = sandbox.line(&format!("{before} {RANGESHIM} run --out nfs -- {job}"));
        command.env("LD_PRELOAD", &nfs);
        command
    };
    let running = sandbox.start(&mut line("env", &format!("{APART} JOB -n 1 allreduce say:ready await:go kill")));
    running.wait_for("ready");
    let original = sandbox.journals("nfs").remove(0).origin.original.unwrap();
    sandbox.finish(&mut line(APART, "true")).succeeded();
    assert!(original.exists() && !sandbox.path("nfs-2").exists());
    running.signal(Signal::INT);
    running.wait();
    assert!(!original.exists());
}
