//! The stall guard: notices that no rank is getting anywhere, and says where each one is.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use rangeshim_protocol::journal::{Calls, RangeState, Snapshot};

use super::watcher::{StopReason, Watcher};
use crate::analysis::status::Status;
use crate::analysis::status::lives::Lives;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::rundir::journals;

/// The exit code after a stall, which is that of `timeout`.
pub const EXIT_CODE: u8 = 124;

/// Long enough for a slow start, a compilation, and ncu's own pauses.
const DEFAULT: Duration = Duration::from_secs(600);

/// A process that writes this many bytes a second is taken to be saving a checkpoint.
const CHECKPOINT_RATE: f64 = 1e6;

/// How long another node's guard takes to see a saved diagnosis, and to read its own ranks' stacks.
const TIME_FOR_STACKS: Duration = Duration::from_secs(9);

/// How long a profiling command waits for its job to get anywhere; zero for no limit.
pub fn timeout(given: Option<Duration>) -> Duration {
    given.unwrap_or(DEFAULT)
}

pub struct StallGuard {
    folder: PathBuf,
    timeout: Duration,
    ends_the_job: bool,
    /// Whether ranks that are level with each other, and inside nothing, count as stalled.
    even_if_idle: bool,
    progress: u64,
    lives: Lives,
    written: HashMap<i32, u64>,
    looked: Instant,
    since: Instant,
    /// What has been said of this stall.
    reported: Option<Vec<String>>,
    /// When a pause was last found to be no hang. It may become one with no further call, as when a rank dies.
    judged: Option<Instant>,
    /// Those that were saved before this launch.
    earlier_diagnoses: usize,
    /// When to end the job, once that is decided.
    end_at: Option<Instant>,
}

impl StallGuard {
    /// For a job that runs only to be profiled, and is of no use if it never gets to its range.
    pub fn for_profiler(folder: &Path, given: Option<Duration>) -> StallGuard {
        StallGuard { even_if_idle: true, ..StallGuard::for_job(folder, Some(timeout(given))) }
    }

    /// For a job that is its owner's to end, unless they have given a timeout. 0 is none.
    pub fn for_job(folder: &Path, given: Option<Duration>) -> StallGuard {
        let given = given.filter(|timeout| !timeout.is_zero());
        StallGuard {
            folder: folder.to_owned(),
            timeout: given.unwrap_or(DEFAULT),
            ends_the_job: given.is_some(),
            even_if_idle: false,
            progress: 0,
            lives: Lives::watched(),
            written: HashMap::new(),
            looked: Instant::now(),
            since: Instant::now(),
            reported: None,
            judged: None,
            earlier_diagnoses: Status::count_saved_in(folder),
            end_at: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    fn time_between_looks(&self) -> Duration {
        (self.timeout / 10)
            .clamp(Duration::from_millis(50), Duration::from_secs(if self.ends_the_job { 5 } else { 60 }))
    }

    fn must_end(&mut self, tree: &ProcessTree) -> bool {
        if self.end_at.is_none() && self.looked.elapsed() >= self.time_between_looks() && self.is_due(tree) {
            self.judge();
        }
        self.end_at.is_some_and(|when| Instant::now() >= when)
    }

    /// Whether the job has stood still for long enough, here or as another node's guard sees it.
    fn is_due(&mut self, tree: &ProcessTree) -> bool {
        // Both take a new sample, so both must run.
        let (has_moved, is_writing) = (self.has_moved(), self.is_writing(tree));
        self.looked = Instant::now();
        if has_moved || is_writing {
            (self.since, self.reported) = (self.looked, None);
        }
        let is_judged = self.judged.is_some_and(|when| when.elapsed() < self.timeout / 2);
        (self.ends_the_job && Status::count_saved_in(&self.folder) > self.earlier_diagnoses)
            || (self.since.elapsed() >= self.timeout && !is_judged)
    }

    /// Prints the diagnosis of a stall unless it has done so, and decides whether to end the job.
    fn judge(&mut self) {
        self.judged = Some(Instant::now());
        let Ok(status) = Status::load(&self.folder, &[std::process::id()], &self.lives) else { return };
        if !(self.even_if_idle || status.shows_a_hang()) || self.reported.as_ref() == Some(&status.findings) {
            return;
        }
        self.reported = Some(status.findings.clone());
        let outcome = if self.ends_the_job { "ending the job" } else { "the job is left running" };
        output::say(format_args!(
            "no rank has progressed for {:?}; {outcome}\n{}",
            self.timeout,
            output::plain(&status.to_string())
        ));
        if !self.ends_the_job {
            return;
        }
        // Ranks on other nodes fail once these have ended, and their guards must read their stacks before that.
        let grace = if status.lacks_a_stack { TIME_FOR_STACKS } else { Duration::ZERO };
        if !status.is_blank() {
            status.save(&self.folder).unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
        }
        self.end_at = Some(Instant::now() + grace);
    }

    fn has_moved(&mut self) -> bool {
        let mut progress = 0u64;
        _ = journals::each(&self.folder, Calls::None, |journal| {
            self.lives.watch(&journal);
            let pause = journal.pulse.and_then(|pulse| pulse.pause).filter(|_| !self.even_if_idle);
            let launches = pause.map(|pause| pause.launches_found.into());
            progress = steps(&journal).chain(launches).fold(progress, u64::wrapping_add)
        });
        std::mem::replace(&mut self.progress, progress) != progress
    }

    fn is_writing(&mut self, tree: &ProcessTree) -> bool {
        let enough = (CHECKPOINT_RATE * self.looked.elapsed().as_secs_f64()) as u64;
        let now = tree.members().iter().filter_map(|member| Some((member.pid(), member.bytes_written()?))).collect();
        let before = std::mem::replace(&mut self.written, now);
        self.written.iter().any(|(pid, written)| written.saturating_sub(*before.get(pid).unwrap_or(&0)) > enough)
    }
}

impl Watcher for StallGuard {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        Ok(self.must_end(processes).then_some(StopReason::Stalled))
    }
}

/// Counts of which at least one grows whenever a rank gets anywhere.
fn steps(journal: &Snapshot) -> impl Iterator<Item = u64> {
    let ranges =
        journal.ranges.iter().map(|range| range.launches.wrapping_add((range.state == RangeState::Closed).into()));
    let matches = journal.selectors.iter().map(|selector| selector.matches);
    [1, journal.logged_calls, journal.captured, journal.comms_made, journal.ranges_made, journal.nccl_launches]
        .into_iter()
        .chain(ranges)
        .chain(matches)
}
