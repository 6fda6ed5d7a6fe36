//! The one test of whether the process that wrote a journal is alive.
//!
//! | The journal | On its own machine | Elsewhere, as on a login node |
//! |---|---|---|
//! | was closed by `exit` | exited | exited |
//! | was fetched from its node after the process had ended | killed | killed |
//! | is the one that the hooks write | Linux tells | alive while its heartbeat is fresh, and then unknown |
//! | is a copy on a network file system | Linux tells | alive while the copy is fresh, and then unknown |
//!
//! A stale journal never proves a death, since a run directory may have been copied while its job ran.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::journal::{self, Liveness, Pulse, Snapshot};
use super::process::Machine;

/// A rank writes the time in its journal 40 times a second, and counts as stopped after this long without doing so.
/// Even a busy machine does not delay the writing thread for this long.
const LONGEST_GAP_IN_A_PULSE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Life {
    Alive,
    /// The process exists, but has stopped writing heartbeats in its journal, as under a debugger or after `SIGSTOP`.
    Frozen,
    /// The process is gone, and did not leave through `exit`.
    Killed,
    Exited,
    /// The process ran on another machine, and its journal is no longer brought up to date.
    Unknown,
}

impl Life {
    /// Tells whether the process that wrote `journal` is alive, as far as can be seen from the machine `here`.
    pub fn of(journal: &Snapshot, here: &Machine) -> Life {
        if journal.liveness == Liveness::Exited {
            return Life::Exited;
        }
        // A running process writes a heartbeat in its journal many times a second, so missing heartbeats show that it
        // is stopped, as under a debugger. That can be seen only in the file that the process itself writes, and not in
        // a periodic copy. Nor can it be seen in a journal of format 1, which has no heartbeat, and is recognised by
        // its lack of a machine id.
        let has_live_heartbeat = journal.liveness == Liveness::Current && journal.machine.is_some();
        match here.is_running(&journal.process()) {
            Some(false) => Life::Killed,
            Some(true) if has_live_heartbeat && !beats_by_uptime(journal.pulse, here) => Life::Frozen,
            Some(true) => Life::Alive,
            // The process belongs to another machine or pid namespace.
            None => Life::of_one_elsewhere(journal, here),
        }
    }

    /// Tells from `journal` alone whether its process is alive. This is for a process on another machine or in another
    /// pid namespace, whose pid cannot be looked up from `here`. A journal that is no longer updated gives `Unknown`,
    /// since that does not prove that the process has ended.
    fn of_one_elsewhere(journal: &Snapshot, here: &Machine) -> Life {
        let is_heard_from = match journal.liveness {
            // We are reading a copy of the journal, which its process refreshes periodically in the run directory. So a
            // recent copy shows that the process is alive.
            Liveness::Copied(_) => !journal.is_stale(journal::now()),
            // The process wrote its journal to a node-local file, `origin.original`. What we are reading is that file
            // itself, and not a periodic copy of it. It is moved to the run directory only after the process has ended,
            // and the caller has ruled out a normal exit, so the process was killed.
            _ if journal.origin.original.is_some() => return Life::Killed,
            // We are reading the very file that the process writes, so a recent heartbeat (`pulse`) in it shows that
            // the process is alive. The heartbeat is an uptime, which we can compare with our own if the process is in
            // a container on this host. For another machine, it must be converted to a time of day.
            _ => beats_by_uptime(journal.pulse, here) || beats_by_date(journal),
        };
        if is_heard_from { Life::Alive } else { Life::Unknown }
    }

    /// Whether the process is known to be gone.
    pub fn has_ended(self) -> bool {
        matches!(self, Life::Killed | Life::Exited)
    }

    /// Whether the process is known to exist, so that it may still write results.
    pub fn is_running(self) -> bool {
        matches!(self, Life::Alive | Life::Frozen)
    }
}

fn beats_by_uptime(pulse: Pulse, here: &Machine) -> bool {
    here.uptime().is_none_or(|now| now.abs_diff(Duration::from_nanos(pulse.latest_ns)) <= LONGEST_GAP_IN_A_PULSE)
}

/// Whether the journal's last heartbeat is recent by the time of day, to which this converts it from an uptime.
fn beats_by_date(journal: &Snapshot) -> bool {
    let lifetime_ns = journal.pulse.latest_ns.saturating_sub(journal.pulse.first_ns);
    let latest_beat = journal.origin.started.saturating_add(lifetime_ns);
    Duration::from_nanos(journal::now().abs_diff(latest_beat)) <= LONGEST_GAP_IN_A_PULSE
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE_NS: u64 = 60_000_000_000;

    /// The journal of another machine's process, which began ten minutes ago and whose pulse beat for `minutes`.
    fn elsewhere(liveness: Liveness, minutes: u64) -> Snapshot {
        let first_ns = u64::MAX / 2;
        let latest_ns = first_ns + minutes * MINUTE_NS;
        let pulse = Pulse { first_ns, latest_ns, ..Pulse::default() };
        let mut journal = Snapshot { liveness, pulse, machine: Some(Machine::this().id ^ 2), ..Snapshot::default() };
        journal.origin.started = journal::now() - 10 * MINUTE_NS;
        journal
    }

    #[test]
    fn a_process_elsewhere_is_alive_only_while_it_is_heard_from() {
        let here = Machine::this();
        let life = |liveness, minutes| Life::of(&elsewhere(liveness, minutes), &here);
        assert_eq!([life(Liveness::Current, 10), life(Liveness::Current, 9)], [Life::Alive, Life::Unknown]);
        let copies = [0, 2].map(|age| life(Liveness::Copied(journal::now() - age * MINUTE_NS), 1));
        assert_eq!(copies, [Life::Alive, Life::Unknown]);
    }

    #[test]
    fn a_journal_that_was_fetched_from_its_node_is_that_of_a_killed_process() {
        let mut journal = elsewhere(Liveness::Current, 10);
        journal.origin.original = Some("/dev/shm/rangeshim-a.journal".into());
        assert_eq!(Life::of(&journal, &Machine::this()), Life::Killed);
    }
}
