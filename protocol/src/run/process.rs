//! Identifies a process across machines, and asks Linux on this machine whether the process still runs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// `/proc` gives a process's start time in hundredths of a second, on every architecture that CUDA runs on.
const TICKS_A_SECOND: u64 = 100;

/// Tells one process from all others, also from a later one that gets the same pid.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub host: String,
    /// The [`Machine::id`] of the process's machine. Files of format 1 have only the host name.
    pub machine: Option<u64>,
    pub pid: u32,
    /// An uptime of the machine at which the process was known to exist. A process with the same pid that started later
    /// is a different one.
    pub existed_at_ns: Option<u64>,
}

/// The machine on which this code runs. A container with process ids of its own counts as another machine.
pub struct Machine {
    pub host: String,
    /// An id that is equal for processes that have one uptime clock and see the same process ids. It is never 0.
    pub id: u64,
}

impl Machine {
    /// Identifies this machine by its boot id and this process's pid namespace.
    pub fn this() -> Machine {
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let boot = u128::from_str_radix(&read("/proc/sys/kernel/random/boot_id").replace('-', ""), 16).unwrap_or(0);
        let pid_namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        // Journals record the host's name with each `/` replaced, since that name is also used in file names. Do the
        // same here, so that the two compare equal.
        let host = read("/proc/sys/kernel/hostname").replace('/', "_");
        // The id's lowest bit is always set, because journals store 0 for an unknown machine. The shift keeps the pid
        // namespace's number clear of that bit.
        Machine { host, id: (boot as u64 ^ pid_namespace << 1) | 1 }
    }

    /// Whether `process` belongs to this machine and pid namespace, so that its pid is valid here. The host name is
    /// only a fallback, since containers can share one without sharing process ids.
    pub fn has(&self, process: &ProcessId) -> bool {
        process.machine.map_or(process.host == self.host, |machine| machine == self.id)
    }

    /// Whether `process` is still running. Only its own machine can tell, so elsewhere the answer is `None`.
    pub fn is_running(&self, process: &ProcessId) -> Option<bool> {
        if !self.has(process) {
            return None;
        }
        // Pids are reused. `existed_at` is an uptime at which the wanted process was alive, so a process with that pid
        // which started later is another one. If no such time is known, any process with the pid counts.
        let existed_at = process.existed_at_ns.map_or(Duration::MAX, Duration::from_nanos);
        // The process that now has this pid is the wanted one if it started no later than `existed_at`, when the wanted
        // one was known to be alive. Both uptimes are cut to whole seconds, and one second more is allowed for
        // rounding.
        Some(start_time(process.pid).is_some_and(|start| start.as_secs() <= existed_at.as_secs().saturating_add(1)))
    }

    /// Whether some process runs here under `pid`.
    pub fn runs(&self, pid: u32) -> bool {
        start_time(pid).is_some()
    }

    /// The time since this machine booted.
    pub fn uptime(&self) -> Option<Duration> {
        let seconds = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
        Duration::try_from_secs_f64(seconds).ok()
    }
}

/// The uptime at which the running process `pid` started.
fn start_time(pid: u32) -> Option<Duration> {
    // proc_pid_stat(5) numbers the fields from 1. The second is the program's name in brackets, and may hold anything.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
    // `fields` begins after the program's name, and so with field 3.
    let field = |number: usize| fields.get(number - 3).copied();
    let state = field(3)?;
    let threads: u64 = field(20)?.parse().ok()?;
    let start_ticks: u64 = field(22)?.parse().ok()?;
    // A process whose first thread has ended reads as a zombie while its other threads live.
    let has_ended = state == "Z" && threads <= 1;
    (!has_ended).then(|| Duration::from_secs(start_ticks / TICKS_A_SECOND))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_counts_only_on_its_own_machine_and_only_until_it_is_given_to_another_process() {
        let here = Machine::this();
        let existed_at_ns = here.uptime().map(|now| now.as_nanos() as u64);
        let own = ProcessId { host: "renamed".into(), machine: Some(here.id), pid: std::process::id(), existed_at_ns };
        let in_a_container = ProcessId { host: here.host.clone(), machine: Some(here.id ^ 2), ..own.clone() };
        let before_this_one = ProcessId { existed_at_ns: Some(0), ..own.clone() };
        let without_a_process = ProcessId { pid: u32::MAX, ..own.clone() };
        let answers = [own, in_a_container, before_this_one, without_a_process].map(|it| here.is_running(&it));
        assert_eq!(answers, [Some(true), None, Some(false), Some(false)]);
    }
}
