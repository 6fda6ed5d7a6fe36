//! Decides, under `--each`, which matches begin a reading, and when there are no more to come.
//!
//! A call begins a reading once the catalog shows that it is part of the step. The plan ends two whole steps after the last
//! match that any reading wanted. With a step of two calls, A and B, and metrics that need two passes:
//!
//! ```text
//! steps 1-3   A B   no step is known yet, so no reading begins
//! step 4      A B   each begins a reading, and gives it its first pass
//! step 5      A B   both readings are complete
//! steps 6-7   A B   no match is wanted, so the plan ends, as soon as the step is sure
//! ```

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::reading::OwnReading;
use super::work::{Fit, MatchedWork, WorkPattern};
use crate::base::hash::fingerprint;
use crate::state::event::Event;

/// `--each` begins at most this many readings. Each of them pauses the job for a pass in every step.
pub const MOST_READINGS: usize = 256;
/// At most this many kernels are remembered as having been launched once. Beyond that, every kernel counts as
/// recurring.
const MOST_SEEN: usize = 1 << 16;
/// If no step is known, `--each` ends once no reading has wanted a match for this long.
const QUIET: Duration = Duration::from_secs(30);
/// `--each` ends in any case once no reading has wanted a match for this long.
const LIMIT: Duration = Duration::from_secs(15 * 60);
/// Once every reading is complete and no match has come for this long, the background thread decides whether `--each`
/// is over.
const LULL: Duration = Duration::from_secs(5);

pub struct EachProgress {
    seen_kernels: HashSet<u64>,
    /// When the latest match that a reading wanted came.
    wanted_at: Instant,
    /// How many calls the rank had made at the latest match that a reading wanted.
    calls_when_wanted: u64,
    matched: Instant,
    /// How many calls the rank had made when the background thread last looked.
    calls_seen: u64,
}

impl EachProgress {
    /// Starts the progress of `--each`, with its time limits counting from now.
    pub fn new() -> EachProgress {
        EachProgress {
            seen_kernels: HashSet::new(),
            wanted_at: Instant::now(),
            calls_when_wanted: 0,
            matched: Instant::now(),
            calls_seen: 0,
        }
    }

    pub fn note_match(&mut self) {
        self.matched = Instant::now();
    }

    /// Whether the rank is still making NCCL calls, although none has matched for a long time. `calls` is the rank's
    /// count of calls so far. A job that makes no calls, as during a compilation, gets false. Unless the readings are
    /// `all_complete`, "long" is long enough to wait out an evaluation.
    pub fn have_matches_stopped(&mut self, calls: u64, all_complete: bool) -> bool {
        let is_calling = std::mem::replace(&mut self.calls_seen, calls) != calls;
        let longest_silence = if all_complete { LULL } else { LIMIT };
        is_calling && self.matched.elapsed() > longest_silence
    }

    pub fn note_wanted(&mut self, calls: u64) {
        self.wanted_at = Instant::now();
        self.calls_when_wanted = calls;
    }

    /// Returns the pattern of a new reading for `work`, which fits no present reading. Returns `None` if the work may
    /// never come again: a kernel that is seen for the first time, or a call that is no part of the step.
    pub fn pattern_for(&mut self, work: &MatchedWork, catalog: &Catalog) -> Option<WorkPattern> {
        match work.lead {
            Event::Call { call, .. } => {
                let entry = catalog.series_of(&call).filter(|entry| entry.per_step != 0 && call.nranks > 1)?;
                Some(WorkPattern::new(*work, entry.band.clone()))
            }
            Event::Kernel(name, grid) => {
                let is_known = self.seen_kernels.len() == MOST_SEEN
                    || !self.seen_kernels.insert(fingerprint((&name.mangled, grid)));
                is_known.then(|| WorkPattern::new(*work, None))
            }
            Event::App => None,
        }
    }

    /// Whether `--each` is done: two whole steps have passed in which no reading wanted a match. Without a sure step, a
    /// time limit decides. `calls` is the rank's count of calls so far.
    pub fn is_over(&self, catalog: &Catalog, calls: u64, has_readings: bool) -> bool {
        match catalog.settled_step() {
            Some(step) => calls.saturating_sub(self.calls_when_wanted) >= 2 * step,
            None if has_readings && !catalog.has_step() => self.wanted_at.elapsed() > QUIET,
            None => self.wanted_at.elapsed() > LIMIT,
        }
    }
}

/// Brings `readings` into line with a catalog that has changed. A reading is withdrawn if it guessed wrong about
/// whether its sizes vary, or repeats another. Returns the places of the remaining readings that must be saved again.
pub fn reconcile(readings: &mut Vec<OwnReading>, catalog: &Catalog) -> Vec<usize> {
    let mut kept = Vec::<OwnReading>::new();
    let mut changed = Vec::new();
    for mut own in readings.drain(..) {
        let Some(call) = own.pattern.first.call() else {
            kept.push(own);
            continue;
        };
        let entry = catalog.series_of(&call).filter(|entry| entry.per_step != 0);
        let is_twin = |earlier: &OwnReading| earlier.pattern.fit(&own.pattern.first) == Fit::Same;
        let has_guessed_wrong = entry.is_some_and(|entry| entry.band.is_some() != own.pattern.band.is_some());
        if has_guessed_wrong || kept.iter().any(is_twin) {
            own.withdraw();
            continue;
        }
        if let Some(entry) = entry {
            own.pattern.band.clone_from(&entry.band);
        }
        let per_step = catalog.per_step(&own.pattern);
        let sizes = own.pattern.sizes();
        let series = &mut own.reading.series;
        if series.per_step != per_step || series.sizes != sizes {
            series.per_step = per_step;
            series.sizes = sizes;
            changed.push(kept.len());
        }
        kept.push(own);
    }
    *readings = kept;
    changed
}
