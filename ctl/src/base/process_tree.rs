//! The processes that we started, and no others.
//!
//! Launchers put their workers in new sessions, so a process group does not hold a job. As a child
//! subreaper we stay the ancestor of every process of it, even of one whose parent has died.

use std::collections::HashMap;

use anyhow::{Context, Result};
use procfs::process::{Process, Stat};
use rustix::process::{self, Pid, Signal};

use super::secrets;

pub struct ProcessTree {
    /// Children that we had before the job, such as the `tee` of `2> >(tee log)`, and their start times.
    inherited: Vec<(i32, u64)>,
}

/// A process of the job.
pub struct JobProcess(Stat);

impl ProcessTree {
    /// Call this before the job is started.
    pub fn new() -> Result<ProcessTree> {
        process::set_child_subreaper(Some(process::getpid())).context("could not become the job's subreaper")?;
        let children = by_parent().remove(&process::getpid().as_raw_pid()).unwrap_or_default();
        Ok(ProcessTree { inherited: children.iter().map(|child| (child.pid, child.starttime)).collect() })
    }

    /// The processes of the job that are alive, parents first.
    pub fn members(&self) -> Vec<JobProcess> {
        let mut children = by_parent();
        let mut found = children.remove(&process::getpid().as_raw_pid()).unwrap_or_default();
        found.retain(|child| !self.inherited.contains(&(child.pid, child.starttime)));
        let mut next = 0;
        while let Some(parent) = found.get(next) {
            found.extend(children.remove(&parent.pid).unwrap_or_default());
            next += 1;
        }
        found.into_iter().filter(is_running).map(JobProcess).collect()
    }

    pub fn signal_all(&self, signal: Signal) {
        self.members().iter().for_each(|member| member.signal(signal));
    }
}

/// A process whose first thread has ended reads as a zombie while the others live.
fn is_running(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}

/// A line for each process below `root`, indented by its depth, with what it waits on.
pub fn describe(root: u32) -> Vec<String> {
    let (mut children, mut lines) = (by_parent(), Vec::new());
    let mut below = |pid: i32, depth: usize| {
        children.remove(&pid).unwrap_or_default().into_iter().rev().map(move |stat| (stat, depth))
    };
    let mut pending: Vec<_> = below(root as i32, 0).collect();
    while let Some((stat, depth)) = pending.pop() {
        let process = Process::new(stat.pid).ok();
        let words = process.as_ref().and_then(|process| process.cmdline().ok()).filter(|words| !words.is_empty());
        let command: String = words
            .map_or(stat.comm.clone(), |words| String::from_utf8_lossy(&secrets::mask(&words).join(&b' ')).into_owned())
            .replace('\n', " ")
            .chars()
            .take(120)
            .collect();
        let waits = waits_on(stat.state, &process.and_then(|process| process.wchan().ok()).unwrap_or_default());
        lines.push(format!("{}{} {command} ({waits})", "  ".repeat(depth), stat.pid));
        pending.extend(below(stat.pid, depth + 1));
    }
    lines
}

/// From a process's state, and the kernel function in which its first thread sleeps.
fn waits_on(state: char, function: &str) -> String {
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
        _ if function.len() > 1 => format!("waits in {function}"),
        _ => "waits".into(),
    }
}

fn by_parent() -> HashMap<i32, Vec<Stat>> {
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

    /// Whether a terminal's Ctrl-C, which goes to our process group, reaches it.
    pub fn shares_our_group(&self) -> bool {
        // In a container the group's leader may be out of sight, which makes its id 0. rustix panics at that.
        // SAFETY: `getpgrp` has no preconditions.
        self.0.pgrp == unsafe { libc::getpgrp() }
    }

    pub fn bytes_written(&self) -> Option<u64> {
        Process::new(self.0.pid).and_then(|process| process.io()).ok().map(|io| io.wchar)
    }

    /// Whether it has a handler for `signal`.
    pub fn handles(&self, signal: Signal) -> bool {
        self.0.sigcatch >> (signal.as_raw() - 1) & 1 != 0
    }

    /// Does nothing if its pid has since gone to another process.
    pub fn signal(&self, signal: Signal) {
        let same =
            Process::new(self.0.pid).and_then(|now| now.stat()).is_ok_and(|now| now.starttime == self.0.starttime);
        if let Some(pid) = Pid::from_raw(self.0.pid).filter(|_| same) {
            _ = process::kill_process(pid, signal);
        }
    }
}
