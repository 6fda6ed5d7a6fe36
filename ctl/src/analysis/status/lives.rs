//! Whether the process that wrote a journal is alive.

use std::collections::HashMap;
use std::time::Duration;

use procfs::{Current, Uptime};
use rangeshim_protocol::journal::{self, Liveness, Pulse, Snapshot};

use crate::analysis::hangs::member::Life;
use crate::base::awake::AwakeInstant;
use crate::base::process_tree;
use crate::rundir;

/// Several times as long as a journal on a network file system goes without a copy.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// Asks the kernel about processes of this machine, and goes by the pulse for the others.
pub struct Lives {
    host: String,
    machine: u64,
    /// For one who keeps watch, by a journal's machine, process and first beat.
    beats: Option<HashMap<(u64, u32, u64), Beat>>,
}

/// A journal's latest beat, and when that was last seen to change.
type Beat = (u64, Option<AwakeInstant>);

impl Lives {
    /// For a single look, at which a copy's date is all that tells whether it is kept up.
    pub fn at_a_glance() -> Lives {
        Lives { host: rundir::host(), machine: journal::machine(), beats: None }
    }

    /// For one who calls [`Lives::watch`] again and again, and so needs no other node's clock.
    pub fn watched() -> Lives {
        Lives { beats: Some(HashMap::new()), ..Lives::at_a_glance() }
    }

    pub fn watch(&mut self, journal: &Snapshot) {
        let Some((beats, pulse)) = self.beats.as_mut().zip(journal.pulse) else { return };
        let known = beats.entry((pulse.machine, journal.origin.pid, pulse.first_ns)).or_insert((pulse.latest_ns, None));
        if known.0 != pulse.latest_ns {
            *known = (pulse.latest_ns, Some(AwakeInstant::now()));
        }
    }

    pub fn is_here(&self, journal: &Snapshot) -> bool {
        journal.pulse.map_or(journal.origin.host == self.host, |pulse| pulse.machine == self.machine)
    }

    /// See [`journal::machine`]. It is 0 for another host's journal of format 1, which does not say.
    pub fn machine_of(&self, journal: &Snapshot) -> u64 {
        if self.is_here(journal) { self.machine } else { journal.pulse.map_or(0, |pulse| pulse.machine) }
    }

    pub fn of(&self, journal: &Snapshot) -> Life {
        let (pid, alive_or) = (journal.origin.pid, |is_alive, other| if is_alive { Life::Alive } else { other });
        match (journal.liveness, journal.pulse, &self.beats) {
            (Liveness::Exited, ..) => Life::Exited,
            (Liveness::Current, Some(pulse), _) if self.is_here(journal) && has_stopped(pulse) => {
                if process_tree::has_lived_since(pid, pulse.first_ns) {
                    Life::Frozen
                } else {
                    Life::Killed
                }
            }
            (_, pulse, _) if self.is_here(journal) => {
                alive_or(process_tree::has_lived_since(pid, pulse.map_or(u64::MAX, |it| it.first_ns)), Life::Killed)
            }
            (_, Some(pulse), Some(beats)) => {
                let changed = beats.get(&(pulse.machine, pid, pulse.first_ns)).and_then(|(_, changed)| *changed);
                alive_or(changed.is_some_and(|when| when.elapsed() < LONGEST_SILENCE), Life::Unknown)
            }
            _ => alive_or(!journal.is_stale(journal::now()), Life::Unknown),
        }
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
                let pulse = Some(Pulse { machine: journal::machine() ^ 2, latest_ns, ..Pulse::default() });
                Snapshot { liveness: Liveness::Copied(copied), pulse, ..Snapshot::default() }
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
