//! Whether the process that wrote a journal is alive.

use std::collections::HashMap;
use std::time::Duration;

use procfs::{Current, Uptime};
use rangeshim_protocol::journal::{self, Liveness, Pulse, Snapshot};
use rangeshim_protocol::process::Machine;
use serde::{Deserialize, Serialize};

use crate::analysis::hangs::member::{Life, Member};
use crate::base::awake::AwakeInstant;
use crate::base::process_tree;
use crate::rundir;

/// How long a pulse elsewhere may seem to stand still, on top of the time that its journal goes without a copy.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// Asks the kernel about processes of this machine, and has one of three ways to judge the others.
pub struct Lives {
    host: String,
    machine: u64,
    elsewhere: Elsewhere,
}

enum Elsewhere {
    ByDateOfCopy,
    ByPulse(HashMap<ProcessKey, Beat>),
    /// All are alive but these.
    AsTold(HashMap<ProcessKey, Life>),
}

/// Tells a process from all others of a run.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct ProcessKey {
    machine: u64,
    pid: u32,
    first_beat_ns: u64,
}

impl ProcessKey {
    fn of(journal: &Snapshot) -> Option<ProcessKey> {
        let pulse = journal.pulse;
        Some(ProcessKey { machine: journal.machine?, pid: journal.origin.pid, first_beat_ns: pulse.first_ns })
    }
}

/// A journal's latest beat, and when that was last seen to change.
type Beat = (u64, Option<AwakeInstant>);

/// A process that is not known to be alive, though its journal does not say that it has exited.
#[derive(Serialize, Deserialize)]
pub struct Silent {
    process: ProcessKey,
    life: Life,
}

impl Silent {
    pub fn of(&Member { ref journal, life }: &Member) -> Option<Silent> {
        let process = ProcessKey::of(journal).filter(|_| !matches!(life, Life::Alive | Life::Exited))?;
        Some(Silent { process, life })
    }
}

impl Lives {
    fn new(elsewhere: Elsewhere) -> Lives {
        Lives { host: rundir::host(), machine: Machine::this().id, elsewhere }
    }

    /// For a single look, at which a copy's date is all that tells whether it is kept up.
    pub fn at_a_glance() -> Lives {
        Lives::new(Elsewhere::ByDateOfCopy)
    }

    /// For one who calls [`Lives::watch`] again and again, and so needs no other node's clock.
    pub fn watched() -> Lives {
        Lives::new(Elsewhere::ByPulse(HashMap::new()))
    }

    /// For one who has been told, by a guard that kept watch, which processes are `silent`.
    pub fn as_told(silent: Vec<Silent>) -> Lives {
        Lives::new(Elsewhere::AsTold(silent.into_iter().map(|it| (it.process, it.life)).collect()))
    }

    pub fn watch(&mut self, journal: &Snapshot) {
        let Elsewhere::ByPulse(beats) = &mut self.elsewhere else { return };
        let Some(process) = ProcessKey::of(journal) else { return };
        let pulse = journal.pulse;
        let known = beats.entry(process).or_insert((pulse.latest_ns, None));
        if known.0 != pulse.latest_ns {
            *known = (pulse.latest_ns, Some(AwakeInstant::now()));
        }
    }

    pub fn is_here(&self, journal: &Snapshot) -> bool {
        journal.machine.map_or(journal.origin.host == self.host, |machine| machine == self.machine)
    }

    /// See [`Machine::id`]. It is 0 for another host's journal of format 1, which does not say.
    pub fn machine_of(&self, journal: &Snapshot) -> u64 {
        if self.is_here(journal) { self.machine } else { journal.machine.unwrap_or(0) }
    }

    pub fn of(&self, journal: &Snapshot) -> Life {
        let pid = journal.origin.pid;
        match (journal.liveness, journal.machine.map(|_| journal.pulse)) {
            (Liveness::Exited, _) => Life::Exited,
            _ if !self.is_here(journal) => self.of_one_elsewhere(journal),
            (_, pulse) if !process_tree::has_lived_since(pid, pulse.map_or(u64::MAX, |it| it.first_ns)) => Life::Killed,
            (Liveness::Current, Some(pulse)) if has_stopped(pulse) => Life::Frozen,
            _ => Life::Alive,
        }
    }

    fn of_one_elsewhere(&self, journal: &Snapshot) -> Life {
        let is_alive = match (&self.elsewhere, ProcessKey::of(journal)) {
            (Elsewhere::AsTold(silent), Some(process)) => return *silent.get(&process).unwrap_or(&Life::Alive),
            (Elsewhere::ByPulse(beats), Some(process)) => {
                let changed = beats.get(&process).and_then(|(_, changed)| *changed);
                changed.is_some_and(|when| when.elapsed() < LONGEST_SILENCE + journal.longest_lag())
            }
            _ => !journal.is_stale(journal::now()),
        };
        if is_alive { Life::Alive } else { Life::Unknown }
    }

    /// As `status` says it.
    pub fn state(&self, journal: &Snapshot, life: Life) -> &'static str {
        match life {
            Life::Exited => "exited",
            Life::Frozen => "stopped or frozen",
            Life::Killed => "killed, or left without `exit`",
            Life::Unknown => "unknown: its journal is a stale copy",
            Life::Alive if journal.liveness == Liveness::Current && !self.is_here(journal) => "on another node",
            Life::Alive => "running",
        }
    }
}

/// For the pulse of a process on this machine, which has just been read.
fn has_stopped(pulse: Pulse) -> bool {
    const LONGEST_GAP: Duration = Duration::from_secs(3);
    Uptime::current().is_ok_and(|now| now.uptime_duration() > Duration::from_nanos(pulse.latest_ns) + LONGEST_GAP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_who_keeps_watch_goes_by_another_nodes_pulse_and_not_by_its_clock() {
        for copied in [1, u64::MAX] {
            let at = |latest_ns| {
                let pulse = Pulse { latest_ns, ..Pulse::default() };
                Snapshot {
                    liveness: Liveness::Copied(copied),
                    pulse,
                    machine: Some(Machine::this().id ^ 2),
                    ..Snapshot::default()
                }
            };
            let mut lives = Lives::watched();
            let seen = [5, 5, 6].map(|latest_ns| {
                lives.watch(&at(latest_ns));
                lives.of(&at(latest_ns))
            });
            assert_eq!(seen, [Life::Unknown, Life::Unknown, Life::Alive]);
        }
    }
}
