//! Whether the process that wrote a journal is alive.
//!
//! [`Life::of`] answers that from one look at the journal. For a process on another machine, a command can know more:
//! that the run's commands have all ended, that the pulse has moved since an earlier look, or what a stall guard has seen.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rangeshim_analysis::job::{Rank, RankRecord};
use rangeshim_protocol::journal::{self, Calls, Liveness, Pulse, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

use super::task::Task;
use crate::base::awake::AwakeInstant;

/// How long a pulse elsewhere may seem to stand still, on top of the time that its journal goes without a copy.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// How long a single look waits for the next beat of a pulse in another container, which has 40 in a second.
const LONGEST_WAIT_FOR_A_BEAT: Duration = Duration::from_secs(1);

pub struct Lives {
    pub here: Machine,
    elsewhere: KnownOfOthers,
}

/// What is known of processes on other machines, besides their journals.
enum KnownOfOthers {
    /// When the last of the run's commands ended, if all have. A command leaves no process of its job behind.
    CommandsEnded(Option<u64>),
    Beats(HashMap<ProcessId, LatestBeat>),
    /// All are alive but these.
    Silent(HashMap<ProcessId, Life>),
}

struct LatestBeat {
    uptime_ns: u64,
    /// When it was seen to have changed, by our own clock.
    changed_at: Option<AwakeInstant>,
}

/// A process that is not known to be alive, although its journal does not say that it has exited.
#[derive(Serialize, Deserialize)]
pub struct SilentProcess {
    process: ProcessId,
    life: Life,
}

impl SilentProcess {
    pub fn of(rank: &Rank) -> Option<SilentProcess> {
        let is_silent = !matches!(rank.life, Life::Alive | Life::Exited);
        is_silent.then(|| SilentProcess { process: rank.journal.process(), life: rank.life })
    }
}

impl Lives {
    /// For a single look at a run, in which `tasks` have taken part.
    pub fn at_a_glance(tasks: &[Task]) -> Lives {
        let have_all_ended = tasks.iter().all(|task| task.finished);
        let ended_at = if have_all_ended { tasks.iter().map(|task| task.finished_at).max() } else { None };
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::CommandsEnded(ended_at) }
    }

    /// For a caller of [`Lives::watch`], which looks again and again and so needs no other node's clock.
    pub fn watched() -> Lives {
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::Beats(HashMap::new()) }
    }

    /// For a stall guard that another guard, which has kept watch, has told which processes are `silent`.
    pub fn as_told(silent: Vec<SilentProcess>) -> Lives {
        let silent = silent.into_iter().map(|silent| (silent.process, silent.life)).collect();
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::Silent(silent) }
    }

    /// Notes whether the pulse in `journal` has moved since the last look.
    pub fn watch(&mut self, journal: &Snapshot) {
        let KnownOfOthers::Beats(beats) = &mut self.elsewhere else { return };
        let uptime_ns = journal.pulse.latest_ns;
        let latest = beats.entry(journal.process()).or_insert(LatestBeat { uptime_ns, changed_at: None });
        if latest.uptime_ns != uptime_ns {
            *latest = LatestBeat { uptime_ns, changed_at: Some(AwakeInstant::now()) };
        }
    }

    pub fn is_here(&self, journal: &Snapshot) -> bool {
        self.here.has(&journal.process())
    }

    pub fn of(&self, journal: &Snapshot) -> Life {
        let by_journal = Life::of(journal, &self.here);
        if by_journal.has_ended() || self.is_here(journal) {
            return by_journal;
        }
        match &self.elsewhere {
            KnownOfOthers::Silent(silent) => *silent.get(&journal.process()).unwrap_or(&Life::Alive),
            KnownOfOthers::Beats(beats) => {
                let changed_at = beats.get(&journal.process()).and_then(|latest| latest.changed_at);
                let is_beating =
                    changed_at.is_some_and(|when| when.elapsed() < LONGEST_SILENCE + journal.longest_lag());
                if is_beating { Life::Alive } else { Life::Unknown }
            }
            KnownOfOthers::CommandsEnded(ended_at) => match journal.liveness {
                _ if by_journal == Life::Unknown => self.of_a_silent_one(),
                // Workers that are not the commands' own, as under Ray, may run on. Their next copy will show that.
                Liveness::Copied(copied_at) if Some(copied_at) <= *ended_at => Life::Unknown,
                _ => by_journal,
            },
        }
    }

    /// The life of a process elsewhere that is no longer heard from.
    fn of_a_silent_one(&self) -> Life {
        if let KnownOfOthers::CommandsEnded(Some(_)) = self.elsewhere { Life::Killed } else { Life::Unknown }
    }

    /// A journal that is no copy, and whose pulse has only just beaten, may be that of a live process in another
    /// container or of one that has only just died. After a single look, this waits for the next beat to tell which.
    pub(super) fn wait_for_a_beat_where_in_doubt(&self, records: &mut [RankRecord]) {
        let KnownOfOthers::CommandsEnded(_) = self.elsewhere else { return };
        let is_in_doubt = |record: &&mut RankRecord| {
            record.life == Life::Alive && record.journal.liveness == Liveness::Current && !self.is_here(&record.journal)
        };
        let mut in_doubt = Vec::from_iter(records.iter_mut().filter(is_in_doubt));
        let deadline = Instant::now() + LONGEST_WAIT_FOR_A_BEAT;
        while !in_doubt.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_nanos(Pulse::INTERVAL_NS));
            in_doubt.retain(|record| {
                let now = journal::read_with(&record.file, Calls::None);
                now.is_ok_and(|now| now.pulse.latest_ns == record.journal.pulse.latest_ns)
            });
        }
        for record in in_doubt {
            record.life = self.of_a_silent_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy_from_elsewhere(copied_at: u64, latest_ns: u64) -> Snapshot {
        let pulse = Pulse { latest_ns, ..Pulse::default() };
        Snapshot {
            liveness: Liveness::Copied(copied_at),
            pulse,
            machine: Some(Machine::this().id ^ 2),
            ..Snapshot::default()
        }
    }

    #[test]
    fn one_who_keeps_watch_goes_by_another_nodes_pulse_and_not_by_its_clock() {
        for copied_at in [1, u64::MAX] {
            let mut lives = Lives::watched();
            let seen = [5, 5, 6].map(|latest_ns| {
                lives.watch(&copy_from_elsewhere(copied_at, latest_ns));
                lives.of(&copy_from_elsewhere(copied_at, latest_ns))
            });
            assert_eq!(seen, [Life::Unknown, Life::Unknown, Life::Alive]);
        }
    }

    #[test]
    fn once_all_commands_have_ended_a_process_elsewhere_is_alive_only_if_it_was_heard_from_since() {
        let now = journal::now();
        let lives_of_copies = |finished| {
            let lives = Lives::at_a_glance(&[Task { finished, finished_at: now - 2, ..Task::default() }]);
            [1, now - 3, now - 1].map(|copied_at| lives.of(&copy_from_elsewhere(copied_at, 5)))
        };
        assert_eq!(lives_of_copies(true), [Life::Killed, Life::Unknown, Life::Alive]);
        assert_eq!(lives_of_copies(false), [Life::Unknown, Life::Alive, Life::Alive]);
    }
}
