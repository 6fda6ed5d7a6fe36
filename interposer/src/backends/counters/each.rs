//! Under `--each`, every distinct call or kernel of the training step gets a reading: one measurement of hardware
//! counters, collected in one CUPTI pass or more. This decides which selector matches begin a reading, and when all is
//! done.
//!
//! A call begins a reading once it is known to be part of the training step. Collection ends two whole steps after the
//! last match that any reading needed. With a step of two calls, A and B, and metrics that need two passes:
//!
//! ```text
//! steps 1-3   A B   no step is known yet, so no reading begins
//! step 4      A B   each begins a reading, and gives it its first pass
//! step 5      A B   both readings are complete
//! steps 6-7   A B   no reading needs a match, so collection ends, as soon as the step is certain
//! ```

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::reading::OwnReading;
use super::work::{Fit, MatchedWork, WorkPattern};
use crate::base::hash::fingerprint;
use crate::state::event::Event;

/// `--each` measures at most this many different calls and kernels. Each unfinished one pauses the job in every
/// training step, for a pass of counter collection.
pub const MOST_READINGS: usize = 256;
/// At most this many kernels are remembered as having been launched once. Beyond that, every kernel counts as
/// recurring.
const MOST_SEEN: usize = 1 << 16;
/// If some counter measurement has begun but no training step has been found, `--each` ends once no selected call or
/// kernel has needed measuring for this long.
const QUIET: Duration = Duration::from_secs(30);
/// Even if the training step never becomes certain, `--each` ends once no selected call or kernel has needed measuring
/// for this long.
const LIMIT: Duration = Duration::from_secs(15 * 60);
/// Once every measurement is complete and nothing has matched a selector for this long, the background thread decides
/// whether `--each` is over.
const LULL: Duration = Duration::from_secs(5);

pub struct EachProgress {
    seen_kernels: HashSet<u64>,
    /// When a selector last matched a call or kernel that still needed a pass of counter collection.
    wanted_at: Instant,
    /// How many NCCL calls the rank had made when a selector last matched work that still needed measuring.
    calls_when_wanted: u64,
    matched: Instant,
    /// How many NCCL calls the rank had made at the last periodic check of whether its calls have stopped matching.
    calls_seen: u64,
}

impl EachProgress {
    /// Makes the state that decides when `--each` is done. Its time limits count from now.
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

    /// Whether the rank is still making NCCL calls, although none has matched a selector for a long time. `calls` is
    /// the rank's count of calls so far. A job that makes no calls, as during a compilation, gets false. "Long" is a
    /// few seconds if the measurements are `all_complete`, and otherwise long enough to wait out a model's evaluation.
    pub fn have_matches_stopped(&mut self, calls: u64, all_complete: bool) -> bool {
        let is_calling = std::mem::replace(&mut self.calls_seen, calls) != calls;
        let longest_silence = if all_complete { LULL } else { LIMIT };
        is_calling && self.matched.elapsed() > longest_silence
    }

    pub fn note_wanted(&mut self, calls: u64) {
        self.wanted_at = Instant::now();
        self.calls_when_wanted = calls;
    }

    /// Describes what a new counter measurement should accept, for `work` that fits no present measurement. Returns
    /// `None` if the work may never come again: a kernel that is seen for the first time, or a call that is no part of
    /// the training step.
    pub fn pattern_for(&mut self, work: &MatchedWork, catalog: &Catalog) -> Option<WorkPattern> {
        match work.lead {
            Event::Call { call, .. } => {
                // An NCCL call on a communicator of one rank communicates nothing. Another provider's kernel also has
                // `nranks` 1 if neither its arguments nor the job's launcher tell how many ranks there are.
                let communicates = call.nranks > 1 || !call.is_nccl();
                // `--each` measures a call only if it recurs in the training step (`per_step` is not 0).
                let entry = catalog.series_of(&call).filter(|entry| entry.per_step != 0 && communicates)?;
                // The new counter measurement accepts any message size in `band`, the range that this call has had so
                // far. A `band` of `None` means that the call's size is fixed.
                Some(WorkPattern::new(*work, entry.band.clone()))
            }
            Event::Kernel(name, grid) => {
                // A kernel is measured only from its second launch on, which shows that it recurs. Once the set of
                // kernels seen is full, every kernel counts as recurring.
                let is_known = self.seen_kernels.len() == MOST_SEEN
                    || !self.seen_kernels.insert(fingerprint((&name.mangled, grid)));
                is_known.then(|| WorkPattern::new(*work, None))
            }
            Event::App => None,
        }
    }

    /// Whether `--each`, which measures each recurring call or kernel once, is done. `calls` is the rank's count of
    /// NCCL calls so far, and `has_readings` says that some measurement has been begun.
    pub fn is_over(&self, catalog: &Catalog, calls: u64, has_readings: bool) -> bool {
        // `--each` ends once no selected call or kernel has needed measuring for a while. If the training step is
        // certain, it waits two whole steps. If there are measurements but no step, as when kernels are selected, it
        // waits 30 seconds. Otherwise it waits 15 minutes, since a step may still be found or confirmed.
        match catalog.settled_step() {
            Some(calls_per_step) => calls.saturating_sub(self.calls_when_wanted) >= 2 * calls_per_step,
            None if has_readings && !catalog.has_step() => self.wanted_at.elapsed() > QUIET,
            None => self.wanted_at.elapsed() > LIMIT,
        }
    }
}

/// Brings the counter measurements in `readings` into line with a changed `catalog` of the training step's calls. A
/// reading is deleted if it guessed wrong about whether its call's size varies, or if an earlier reading measures the
/// same work. Returns the indices of the remaining readings that must be saved again.
pub fn reconcile(readings: &mut Vec<OwnReading>, catalog: &Catalog) -> Vec<usize> {
    let mut kept = Vec::<OwnReading>::new();
    let mut indices_to_save = Vec::new();
    for mut own in readings.drain(..) {
        // A counter measurement of a selected kernel has no NCCL call, and is kept unchanged: `catalog` lists only the
        // training step's NCCL calls, so there is nothing to check it against.
        let Some(call) = own.pattern.first.call() else {
            kept.push(own);
            continue;
        };
        let entry = catalog.series_of(&call).filter(|entry| entry.per_step != 0);
        let is_twin = |earlier: &OwnReading| earlier.pattern.fit(&own.pattern.first) == Fit::Same;
        // A counter measurement assumes from its start that its call's message size is either fixed or varies (`band`
        // is `Some`). It has guessed wrong if the call's `entry` in the updated list of the training step's calls says
        // the opposite. A call outside the step has no entry to contradict it.
        let has_guessed_wrong = entry.is_some_and(|entry| entry.band.is_some() != own.pattern.band.is_some());
        if has_guessed_wrong || kept.iter().any(is_twin) {
            // `withdraw` deletes this counter measurement's result file, so that no report shows it.
            own.withdraw();
            continue;
        }
        // More message sizes may have been seen for this call by now, so its counter measurement is updated to accept
        // the latest range of sizes (`band`).
        if let Some(entry) = entry {
            own.pattern.band.clone_from(&entry.band);
        }
        let per_step = catalog.per_step(&own.pattern);
        let sizes = own.pattern.sizes();
        // A counter measurement's file shows the call's message sizes, and how often a training step launches it. If
        // either has changed, the file must be saved again.
        let saved = &mut own.reading.series;
        if saved.per_step != per_step || saved.sizes != sizes {
            saved.per_step = per_step;
            saved.sizes = sizes;
            indices_to_save.push(kept.len());
        }
        kept.push(own);
    }
    *readings = kept;
    indices_to_save
}
