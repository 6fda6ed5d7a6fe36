//! Whether the process that wrote a journal is alive.
//!
//! [`Life::of`] answers that from one read of the journal, in which a live process writes the time 40 times a second
//! (its *pulse*). For a process on another machine, we can know more: that the run's `rangeshim` processes have all
//! ended, that the pulse has moved since an earlier read, or what another node's watchdog for stalls has seen.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rangeshim_analysis::job::{Rank, RankRecord};
use rangeshim_protocol::journal::{self, Calls, Liveness, Pulse, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

use super::task::Task;
use crate::base::awake::AwakeInstant;

/// How long the heartbeat in the journal of a process on another machine may stand still before the process no longer
/// counts as alive. If we see only a periodic copy of the journal, the copy's lag is added.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// How long we wait for the next heartbeat in the journal of a process in another container, to tell whether it is
/// alive. A live one beats 40 times a second.
const LONGEST_WAIT_FOR_A_BEAT: Duration = Duration::from_secs(1);

/// Judges whether the ranks' processes are alive, on this machine and on others.
pub struct Lives {
    pub here: Machine,
    elsewhere: KnownOfOthers,
}

/// What is known of processes on other machines, besides their journals.
enum KnownOfOthers {
    /// When the last of the run's `rangeshim` processes ended, or `None` unless all are known to have ended. A
    /// `rangeshim` process leaves no process of its job running when it ends.
    CommandsEnded(Option<u64>),
    Beats(HashMap<ProcessId, LatestBeat>),
    /// All processes on other machines are alive, except these.
    Silent(HashMap<ProcessId, Life>),
}

struct LatestBeat {
    uptime_ns: u64,
    /// When we saw this heartbeat's value change, by our own clock. `None` if it has not changed yet.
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
    /// Judges which processes are alive from a single read of a run, in which the `rangeshim` processes `tasks` have
    /// taken part.
    pub fn at_a_glance(tasks: &[Task]) -> Lives {
        let have_all_ended = tasks.iter().all(|task| task.finished);
        let ended_at = if have_all_ended { tasks.iter().map(|task| task.finished_at).max() } else { None };
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::CommandsEnded(ended_at) }
    }

    /// Judges which processes are alive by whether the heartbeats in their journals move between calls of
    /// [`Lives::watch`]. That needs no other node's clock.
    pub fn watched() -> Lives {
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::Beats(HashMap::new()) }
    }

    /// Takes all processes on other machines to be alive except the `silent` ones. That list comes from another node's
    /// watchdog for stalls, which has followed the journals.
    pub fn as_told(silent: Vec<SilentProcess>) -> Lives {
        let silent = silent.into_iter().map(|silent| (silent.process, silent.life)).collect();
        Lives { here: Machine::this(), elsewhere: KnownOfOthers::Silent(silent) }
    }

    /// Notes whether the heartbeat in `journal` has moved since the last call for that journal.
    pub fn watch(&mut self, journal: &Snapshot) {
        // Heartbeats are recorded only if `self` was made by `Lives::watched`. The other constructors judge whether a
        // process is alive without comparing successive reads of its journal.
        let KnownOfOthers::Beats(beats) = &mut self.elsewhere else { return };
        // A rank's heartbeat is a time stamp from its own machine's clock, which cannot be compared with ours. So we
        // only check whether it has changed, and record by our own clock when it did.
        let uptime_ns = journal.pulse.latest_ns;
        let latest = beats.entry(journal.process()).or_insert(LatestBeat { uptime_ns, changed_at: None });
        if latest.uptime_ns != uptime_ns {
            *latest = LatestBeat { uptime_ns, changed_at: Some(AwakeInstant::now()) };
        }
    }

    pub fn is_here(&self, journal: &Snapshot) -> bool {
        self.here.has(&journal.process())
    }

    /// Whether the process that wrote `journal` (a rank's status file, with a heartbeat) is alive, or how it has ended.
    ///
    /// The journal and the pid decide if they show that the process has ended, or if it is on this machine. We cannot
    /// look up a pid on another machine, so there we also go by whatever else this `Lives` knows of such processes.
    pub fn of(&self, journal: &Snapshot) -> Life {
        let by_journal = Life::of(journal, &self.here);
        if by_journal.has_ended() || self.is_here(journal) {
            return by_journal;
        }
        match &self.elsewhere {
            // Another node's stall watchdog has sent us the states of those ranks' processes that show no sign of life.
            // A process that is not in its list is assumed to be alive.
            KnownOfOthers::Silent(silent) => *silent.get(&journal.process()).unwrap_or(&Life::Alive),
            // The rank is on another machine, and we have been polling its journal file. It is alive if the heartbeat
            // there has changed recently. On a network file system the file is a periodic copy, so we allow for its
            // lag.
            KnownOfOthers::Beats(beats) => {
                let changed_at = beats.get(&journal.process()).and_then(|latest| latest.changed_at);
                let is_beating =
                    changed_at.is_some_and(|when| when.elapsed() < LONGEST_SILENCE + journal.longest_lag());
                if is_beating { Life::Alive } else { Life::Unknown }
            }
            // We have read this remote rank's journal only once, so we cannot see whether its heartbeat advances. Our
            // other evidence is `ended_at`: when the last of the job's `rangeshim` processes ended, if all have.
            KnownOfOthers::CommandsEnded(ended_at) => match journal.liveness {
                // The heartbeat in this remote rank's journal is too old. The rank is reported as killed if all the
                // job's `rangeshim` processes have ended, and otherwise as unknown.
                _ if by_journal == Life::Unknown => self.of_a_silent_one(),
                // The rank's heartbeat looks recent, but is from a copy of its journal that was made before the job's
                // last `rangeshim` process ended. The rank may have ended since, or may still run if `rangeshim` did
                // not start it, as under Ray. This arm never matches while `ended_at` is `None`.
                Liveness::Copied(copied_at) if Some(copied_at) <= *ended_at => Life::Unknown,
                _ => by_journal,
            },
        }
    }

    /// The state of a process on another machine whose heartbeat has stopped: killed if all the run's `rangeshim`
    /// processes have ended, and otherwise unknown.
    fn of_a_silent_one(&self) -> Life {
        if let KnownOfOthers::CommandsEnded(Some(_)) = self.elsewhere { Life::Killed } else { Life::Unknown }
    }

    /// Corrects the `records` of ranks that pass for alive and have only just died. A rank is in doubt if its pid
    /// cannot be seen from here (another container or node), so that only a recent heartbeat in its journal speaks for
    /// it. This waits up to [`LONGEST_WAIT_FOR_A_BEAT`] for the next beat.
    ///
    /// Only a journal that the rank writes directly (`Liveness::Current`) can show a beat that soon, so periodic copies
    /// are skipped. Does nothing unless `self` judges from a single read (`CommandsEnded`, from
    /// [`Lives::at_a_glance`]).
    pub(super) fn wait_for_a_beat_where_in_doubt(&self, records: &mut [RankRecord]) {
        let KnownOfOthers::CommandsEnded(_) = self.elsewhere else { return };
        let is_in_doubt = |record: &&mut RankRecord| {
            record.life == Life::Alive && record.journal.liveness == Liveness::Current && !self.is_here(&record.journal)
        };
        let mut in_doubt = Vec::from_iter(records.iter_mut().filter(is_in_doubt));
        let deadline = Instant::now() + LONGEST_WAIT_FOR_A_BEAT;
        while !in_doubt.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_nanos(Pulse::INTERVAL_NS));
            // Reread the journal of each rank that may have died, and go on waiting only for those whose heartbeat is
            // unchanged. A rank whose heartbeat has advanced, or whose journal cannot be read, stays marked as alive.
            in_doubt.retain(|record| {
                let now = journal::read_with(&record.file, Calls::None);
                now.is_ok_and(|now| now.pulse.latest_ns == record.journal.pulse.latest_ns)
            });
        }
        // These ranks have written no heartbeat while we waited, so they are no longer marked as alive. They are
        // reported as killed if all the job's `rangeshim` processes have ended, and otherwise as unknown.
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
