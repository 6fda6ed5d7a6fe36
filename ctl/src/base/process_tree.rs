//! Finds and signals the processes that we started, and no others.
//!
//! Launchers such as `torchrun` put their workers in new sessions, so no one process group holds a whole job. As a
//! child subreaper we stay the ancestor of every process of the job, even of one whose parent has died.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use procfs::process::{Process, Stat};
use rustix::process::{self, Pid, Signal};

use super::secrets;

/// How many characters of a process's command line [`describe`] shows.
const LONGEST_COMMAND_SHOWN: usize = 120;

/// The processes of our job: all descendants of this process, apart from the children that this process had before it
/// started the job, and their descendants.
pub struct ProcessTree {
    /// The children that this process had before it started a job, such as the `tee` of `2> >(tee log)`.
    inherited: Vec<ProcessKey>,
}

/// Identifies a process. The pid alone does not, because the kernel reuses pids.
#[derive(PartialEq)]
struct ProcessKey {
    pid: i32,
    start_time: u64,
}

impl ProcessKey {
    fn of(stat: &Stat) -> ProcessKey {
        ProcessKey { pid: stat.pid, start_time: stat.starttime }
    }
}

/// One process of the job, as `/proc` showed it when the job's processes were listed.
pub struct JobProcess(Stat);

impl ProcessTree {
    /// Makes this process a child subreaper, and notes the children that it has already. Call it before starting a job.
    pub fn new() -> Result<ProcessTree> {
        process::set_child_subreaper(Some(process::getpid())).context("could not become the job's subreaper")?;
        let children = processes_by_parent().remove(&process::getpid().as_raw_pid()).unwrap_or_default();
        Ok(ProcessTree { inherited: children.iter().map(ProcessKey::of).collect() })
    }

    /// Returns the processes of the job that are alive, with each parent before its children.
    pub fn members(&self) -> Vec<JobProcess> {
        let mut children_of = processes_by_parent();
        let mut found = children_of.remove(&process::getpid().as_raw_pid()).unwrap_or_default();
        // `inherited` lists the children that we had before we started the job, such as the `tee` of `2> >(tee log)`.
        found.retain(|child| !self.inherited.contains(&ProcessKey::of(child)));
        with_descendants(found, children_of).into_iter().filter(is_running).map(JobProcess).collect()
    }

    pub fn signal_all(&self, signal: Signal) {
        self.members().iter().for_each(|member| member.signal(signal));
    }
}

/// Returns the processes `found`, and then all that descend from them, with each parent before its children.
fn with_descendants(mut found: Vec<Stat>, mut children_of: HashMap<i32, Vec<Stat>>) -> Vec<Stat> {
    // A breadth-first walk, in which `found` is also the queue.
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children_of.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// The pid and the short name of each live descendant of the process `root`.
pub fn descendants(root: u32) -> Vec<(u32, String)> {
    let mut children_of = processes_by_parent();
    let children = children_of.remove(&(root as i32)).unwrap_or_default();
    let all = with_descendants(children, children_of).into_iter();
    all.filter(is_running).map(|stat| (stat.pid as u32, stat.comm)).collect()
}

pub fn program_of(pid: u32) -> Option<PathBuf> {
    Process::new(pid as i32).and_then(|process| process.exe()).ok()
}

/// The value that the environment variable `name` had when the process `pid` started its program.
pub fn variable_of(pid: u32, name: &str) -> Option<String> {
    let mut variables = Process::new(pid as i32).and_then(|process| process.environ()).ok()?;
    variables.remove(OsStr::new(name))?.into_string().ok()
}

/// Whether a process is alive. A process whose main thread has ended shows as a zombie in `/proc` even while its other
/// threads run, so its threads are counted too.
fn is_running(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}

/// Returns a line for each descendant of the process `root`, indented by its depth:
///
/// ```text
/// 4100 torchrun --nproc-per-node 2 train.py (waits for a timer)
///   4107 python train.py (is running)
///   4108 python train.py (waits for a lock or another thread)
/// ```
pub fn describe(root: u32) -> Vec<String> {
    let mut children_of = processes_by_parent();
    // This returns the children of `pid` in reverse, because they go on a stack and must be popped in their original
    // order.
    let mut take_children = |pid: i32, depth: usize| {
        children_of.remove(&pid).unwrap_or_default().into_iter().rev().map(move |stat| (stat, depth))
    };
    let mut lines = Vec::new();
    let mut pending: Vec<_> = take_children(root as i32, 0).collect();
    while let Some((stat, depth)) = pending.pop() {
        lines.push("  ".repeat(depth) + &describe_process(&stat));
        pending.extend(take_children(stat.pid, depth + 1));
    }
    lines
}

/// Describes one process by its pid, the start of its command line with secrets masked, and what it waits for.
fn describe_process(stat: &Stat) -> String {
    let process = Process::new(stat.pid).ok();
    let words = process.as_ref().and_then(|process| process.cmdline().ok()).unwrap_or_default();
    let command_line = match words.is_empty() {
        true => stat.comm.clone(),
        false => String::from_utf8_lossy(&secrets::mask(&words).join(&b' ')).into_owned(),
    };
    let shown: String = command_line.replace('\n', " ").chars().take(LONGEST_COMMAND_SHOWN).collect();
    let sleeps_in = process.and_then(|process| process.wchan().ok()).unwrap_or_default();
    format!("{} {shown} ({})", stat.pid, describe_wait(stat.state, &sleeps_in))
}

/// Says what a process is doing or waiting for. `state` is its state letter in `/proc`, and `function` is the Linux
/// kernel function in which its main thread sleeps.
fn describe_wait(state: char, function: &str) -> String {
    /// Parts of the names of Linux kernel functions, each with what a thread that sleeps there waits for.
    const KNOWN: [(&str, &str); 10] = [
        ("futex", "a lock or another thread"),
        ("do_wait", "a child"),
        ("nanosleep", "a timer"),
        ("pipe", "a pipe"),
        ("partner", "the other end of a FIFO"),
        ("poll", "a socket, a pipe or a timer"),
        ("select", "a socket, a pipe or a timer"),
        ("accept", "a connection"),
        ("sk_wait", "a socket"),
        ("flock", "a file lock"),
    ];
    match (state, KNOWN.iter().find(|(part, _)| function.contains(part))) {
        ('R', _) => "is running".into(),
        ('T' | 't', _) => "is stopped".into(),
        ('Z', _) => "has ended".into(),
        ('D', _) => "waits for a disk or a driver".into(),
        (_, Some((_, what))) => format!("waits for {what}"),
        // `/proc/PID/wchan` holds `0` if Linux cannot or will not name the function in which the process sleeps.
        _ if function.len() > 1 => format!("waits in {function}"),
        _ => "waits".into(),
    }
}

/// Reads every process on this machine from `/proc`, and groups them by their parent's pid.
fn processes_by_parent() -> HashMap<i32, Vec<Stat>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for stat in procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    children
}

impl JobProcess {
    pub fn pid(&self) -> i32 {
        self.0.pid
    }

    /// Whether this process of the job is in our process group, and so gets a Ctrl-C from the terminal as we do.
    pub fn shares_our_group(&self) -> bool {
        // In a container the process group's leader may be outside our PID namespace, which makes the group's id 0.
        // rustix's `getpgrp` panics at that, so libc's is used.
        // SAFETY: `getpgrp` has no preconditions.
        self.0.pgrp == unsafe { libc::getpgrp() }
    }

    pub fn bytes_written(&self) -> Option<u64> {
        Process::new(self.0.pid).and_then(|process| process.io()).ok().map(|io| io.wchar)
    }

    /// Whether this process has installed a handler for `signal`.
    pub fn handles(&self, signal: Signal) -> bool {
        let signal_bit = 1 << (signal.as_raw() - 1);
        self.0.sigcatch & signal_bit != 0
    }

    /// Sends `signal` to this process of the job. Does nothing if the process has exited, even if its pid has been
    /// reused.
    pub fn signal(&self, signal: Signal) {
        let current = Process::new(self.0.pid).and_then(|process| process.stat());
        let is_same_process = current.is_ok_and(|current| current.starttime == self.0.starttime);
        if is_same_process && let Some(pid) = Pid::from_raw(self.0.pid) {
            _ = process::kill_process(pid, signal);
        }
    }
}
