//! Measures from outside how fast a job makes its NCCL calls, by polling the count of calls in one rank's journal. That
//! costs the job nothing.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use rangeshim_protocol::journal::{Calls, RangeState};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::Machine;

use crate::base::process_tree::ProcessTree;
use crate::launch::stall::StallGuard;
use crate::launch::watcher::{StopReason, Watcher};
use crate::rundir;

/// A job's run is cut into about this many parts, and the median part gives its time per NCCL call. The median ignores
/// the slow parts: the job's warm-up, and the part in which nsys starts and stops tracing.
const PART_COUNT: usize = 10;

/// How many NCCL calls a rank had made at some time after the job's launch.
struct CallCount {
    seen_at: Duration,
    calls: u64,
}

/// Follows one launch of a job. It records how the number of NCCL calls of one rank grows, and ends the job if it
/// stalls.
pub struct PaceWatcher<'a> {
    /// The folder with the journals of the job's ranks.
    folder: &'a Path,
    stall_guard: StallGuard,
    /// The journal of the one rank whose NCCL calls we count. It is the first journal that we find.
    journal_file: Option<PathBuf>,
    launched_at: Instant,
    /// The total of NCCL calls of the one rank that we follow, with an entry for each poll at which it had grown.
    counts: Vec<CallCount>,
    /// Set once the range that nsys traces has closed. Holds the index of the first later entry of `counts`.
    first_count_after_window: Option<usize>,
    /// How long after the job's launch we saw the end of the rank whose NCCL calls we count.
    rank_ended_at: Option<Duration>,
}

impl PaceWatcher<'_> {
    /// Starts the clock for a job that is about to be launched, and whose ranks will write their journals in `folder`.
    pub fn new(folder: &Path, stall_timeout: Option<Duration>) -> PaceWatcher<'_> {
        PaceWatcher {
            folder,
            stall_guard: StallGuard::for_job(folder, stall_timeout),
            journal_file: None,
            launched_at: Instant::now(),
            counts: Vec::new(),
            first_count_after_window: None,
            rank_ended_at: None,
        }
    }

    /// Takes one sample of the job's pace from the journal (the status file) of one rank. It adds the rank's total of
    /// NCCL calls to `counts` if that has grown, and notes when the range that nsys traces (the window) has closed and
    /// when the rank has ended. Does nothing after that end, or while there is no readable journal.
    fn poll_journal(&mut self) {
        if self.rank_ended_at.is_some() {
            return;
        }
        // The job's pace is measured on one rank, and any will do. So we keep to the first journal that we find.
        if self.journal_file.is_none() {
            self.journal_file = rundir::journal_files(self.folder).unwrap_or_default().into_iter().min();
        }
        let Some(file) = &self.journal_file else { return };
        let here = Machine::this();
        let Ok(journal) = rundir::read_freshest(file, Calls::None, &here) else { return };
        let now = self.elapsed();
        if journal.logged_calls > self.counts.last().map_or(0, |count| count.calls) {
            self.counts.push(CallCount { seen_at: now, calls: journal.logged_calls });
        }
        if journal.ranges.iter().any(|range| range.state == RangeState::Closed) {
            // nsys's capture range has closed. The first time that we see this, we note how many samples of the rank's
            // NCCL call count we have, because the later samples give the job's speed after the tracing.
            self.first_count_after_window.get_or_insert(self.counts.len());
        }
        if Life::of(&journal, &here).has_ended() {
            self.rank_ended_at = Some(now);
        }
    }

    /// The time since the job was launched.
    pub fn elapsed(&self) -> Duration {
        self.launched_at.elapsed()
    }

    /// How long after the job's launch the rank whose NCCL calls we count made its first call, if it has made one.
    pub fn first_call_at(&self) -> Option<Duration> {
        self.counts.first().map(|count| count.seen_at)
    }

    /// How long after the job's launch the rank whose NCCL calls we count ended, if we have seen it end.
    pub fn rank_ended_at(&self) -> Option<Duration> {
        self.rank_ended_at
    }

    /// The typical milliseconds from one NCCL call to the next, or `None` if the job was too short to tell.
    pub fn ms_per_call(&self) -> Option<f64> {
        median_ms_per_call(&self.counts)
    }

    /// The typical milliseconds from one NCCL call to the next, after the range that nsys has traced.
    pub fn ms_per_call_after_window(&self) -> Option<f64> {
        median_ms_per_call(&self.counts[self.first_count_after_window?..])
    }
}

impl Watcher for PaceWatcher<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.poll_journal();
        self.stall_guard.check(processes)
    }
}

/// The typical milliseconds from one NCCL call to the next. `counts` is cut into about [`PART_COUNT`] equal parts, and
/// the median part decides. Returns `None` if there are too few counts for that many parts.
///
/// ```text
/// part          1          2     3     4                   5     …
/// ms per call   58         2.5   2.5   36                  2.5       the median is 2.5
///               (warm-up)              (nsys's window)
/// ```
fn median_ms_per_call(counts: &[CallCount]) -> Option<f64> {
    // `counts` are successive samples of how many NCCL calls one rank has made. The intervals between them, of which
    // there is one fewer, are divided into about `PART_COUNT` parts with this many intervals each.
    let counts_per_part = counts.len().saturating_sub(1) / PART_COUNT;
    if counts_per_part == 0 {
        return None;
    }
    let boundaries: Vec<_> = counts.iter().step_by(counts_per_part).collect();
    let ms_per_call = |start: &CallCount, end: &CallCount| {
        (end.seen_at - start.seen_at).as_secs_f64() * 1e3 / (end.calls - start.calls) as f64
    };
    let mut of_each_part: Vec<_> = boundaries.windows(2).map(|pair| ms_per_call(pair[0], pair[1])).collect();
    of_each_part.sort_by(f64::total_cmp);
    Some(of_each_part[of_each_part.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_leaves_out_warm_up_and_the_windows_pause() {
        let pause_ms = |look: u64| 5000 * u64::from(look > 1) + 3000 * u64::from(look > 40);
        let count_at =
            |look| CallCount { seen_at: Duration::from_millis(25 * look + pause_ms(look)), calls: 1 + 10 * look };
        let counts: Vec<_> = (0..100).map(count_at).collect();
        assert_eq!(median_ms_per_call(&counts), Some(2.5));
        assert_eq!(median_ms_per_call(&counts[..10]), None);
    }
}
