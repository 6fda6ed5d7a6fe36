//! The series of a rank's step, as its own journal shows them so far. Readings learn from this which calls recur, and
//! whether a call's size varies.
//!
//! ```text
//! start-up   broadcast 8
//! step 1     allgather 64   allreduce 1037   allgather 64   reduce 4
//! step 2     allgather 64   allreduce 1148   allgather 64   reduce 4
//! step 3     allgather 64   allreduce 1333   allgather 64   reduce 4
//!
//! entry         sizes            a step
//! allgather     64               2
//! reduce        4                1
//! allreduce     1037 to 1333     1
//! ```
//!
//! The broadcast gets no entry, because its size is fixed and it is no part of the step.

use std::time::{Duration, Instant};

use rangeshim_protocol::Call;
use rangeshim_timeline::Timeline;
use rangeshim_timeline::band::SizeBand;
use rangeshim_timeline::history::{History, Patience};
use rangeshim_timeline::operations::Operation;
use rangeshim_timeline::series::{Series, SizeClass};
use rangeshim_timeline::steps::Step;

use super::batches::StepBatches;
use super::work::{VaryingSizes, WorkPattern, without_size};
use crate::state::rank::Rank;

/// The journal is read again once its calls have grown by one part in this many.
const GROWTH_PART: u64 = 8;
/// The journal is also read again after this long, however little it has grown.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The search for the step runs on the job's thread. After the first steps, it takes at most one part in this many of
/// the time.
const JUDGING_PART: u32 = 20;

/// Until its third step, a job whose sizes are fixed and all different looks like a job whose sizes vary. So if the
/// step is doubtful, a series is believed to vary only after this many matches in a row have had other sizes.
const MISSES_IN_A_WEAK_STEP: u64 = 64;
/// A series outside any step is believed to vary only after this many matches in a row have had other sizes.
const MISSES_IN_NO_STEP: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct SeriesEntry {
    /// The series' latest call. A job may make its communicators anew, and the latest call has the present one's
    /// number.
    call: Call,
    /// The sizes that the series has had, or `None` if its size is fixed.
    pub band: Option<VaryingSizes>,
    /// How many calls of the series one step has, or 0 if the series is no part of the step.
    pub per_step: u64,
    /// A reading believes that the series' sizes vary once this many matches in a row have had other sizes than its
    /// own.
    pub misses_needed: u64,
}

#[derive(Default)]
pub struct Catalog {
    history: History,
    calls_read: u64,
    /// When the journal was last read, and how long the search for the step took then.
    read: Option<(Instant, Duration)>,
    /// One entry for each series. The series of a fixed size come first, so that a search finds them before a band
    /// around them.
    entries: Vec<SeriesEntry>,
    pub batches: StepBatches,
}

impl Catalog {
    /// Reads the journal's new calls if that is due, and seeks the step again. Returns whether the entries have
    /// changed.
    pub fn catch_up(&mut self, rank: &Rank) -> bool {
        let journal = rank.journal();
        let seen = self.history.seen().max(rank.last_call_without_site());
        let new = journal.logged_calls().saturating_sub(seen);
        let now = Instant::now();
        let is_time = self.read.is_none_or(|(when, took)| now - when >= LONGEST_PAUSE.max(JUDGING_PART * took));
        if new == 0 || !(is_time || new > self.calls_read / GROWTH_PART) {
            return false;
        }
        let snapshot = journal.snapshot_after(seen);
        self.calls_read += snapshot.recent.len() as u64;
        self.history.extend(snapshot);
        self.history.judge(Patience::USUAL, now);
        let has_changed = self.follow(&self.history.latest_timeline());
        self.read = Some((now, now.elapsed()));
        has_changed
    }

    /// Rebuilds the list of the training step's series and batches from `timeline`. Returns whether the list of series
    /// has changed.
    fn follow(&mut self, timeline: &Timeline) -> bool {
        let current_step = timeline.step.as_ref().filter(|step| step.is_current);
        // While an evaluation interrupts the training step, the entries stay as they were.
        if current_step.is_none() && self.has_step() {
            return false;
        }
        let entries = entries_of(timeline);
        if let Some(step) = current_step {
            let is_fixed = |call: &Call| series_of(&entries, call).is_some_and(|entry| entry.band.is_none());
            self.batches = StepBatches::of(latest_step(&timeline.operations, step), is_fixed);
        }
        let has_changed = entries != self.entries;
        self.entries = entries;
        has_changed
    }

    pub fn has_step(&self) -> bool {
        self.entries.iter().any(|entry| entry.per_step != 0)
    }

    /// Returns the number of calls in one step, once the step has repeated for long enough to be sure.
    pub fn settled_step(&self) -> Option<u64> {
        if !self.history.is_settled {
            return None;
        }
        let latest = self.history.current.as_ref()?.calls.last()?;
        Some(latest.end - latest.start)
    }

    pub fn series_of(&self, call: &Call) -> Option<&SeriesEntry> {
        series_of(&self.entries, call)
    }

    /// Returns how many times in one training step the job launches the work of `pattern`, or `None` if that cannot be
    /// told.
    pub fn per_step(&self, pattern: &WorkPattern) -> Option<u64> {
        let calls = self.series_of(&pattern.first.call()?).map_or(0, |entry| entry.per_step);
        let batches = self.batches.count(pattern).min(calls);
        if batches != 0 {
            return Some(batches);
        }
        // Graphs and exchanges are not among the step's batches. The count of calls serves only if the batch is one operation.
        (calls == 0 || pattern.first.is_one_operation()).then_some(calls)
    }
}

/// Returns the operations of the latest whole step. The step's start is moved forward, if need be, to the start of an
/// NCCL group.
fn latest_step<'a>(operations: &'a [Operation], step: &Step) -> &'a [Operation] {
    let whole = |start: &usize| {
        let first = start + operations.get(*start..)?.iter().position(|operation| !operation.joins_group)?;
        operations.get(first..first + step.length())
    };
    step.pattern.starts.iter().rev().find_map(whole).unwrap_or_default()
}

/// Finds the entry of the series that `call` belongs to: one with an equal call, or one whose calls differ only in size
/// and whose band of sizes holds this call's.
fn series_of<'a>(entries: &'a [SeriesEntry], call: &Call) -> Option<&'a SeriesEntry> {
    entries.iter().find(|entry| match &entry.band {
        None => entry.call == *call,
        Some(band) => without_size(&entry.call) == without_size(call) && call.size.is_some_and(|size| band.holds(size)),
    })
}

/// Makes an entry for each series of the step, and for each series outside the step whose sizes vary.
fn entries_of(Timeline { operations, step, series }: &Timeline) -> Vec<SeriesEntry> {
    let step = step.as_ref().filter(|step| step.is_current);
    let (fixed, varying): (Vec<_>, Vec<_>) =
        series.iter().partition(|series| matches!(series.sizes, SizeClass::Fixed(_)));
    let mut entries = Vec::from_iter(fixed.into_iter().filter_map(|series| fixed_entry(series, operations, step)));
    let mut varying =
        Vec::from_iter(varying.into_iter().filter_map(|series| varying_entry(series, operations, step, &entries)));
    varying.sort_by_key(|entry| entry.per_step == 0);
    entries.extend(varying);
    entries
}

/// Returns how many calls of `series` one training step has, or 0 if no `step` is known.
fn calls_per_step(series: &Series, step: Option<&Step>) -> u64 {
    if step.is_some() { series.in_step.len() as u64 } else { 0 }
}

/// Makes the entry for a series of calls that all have one size. Returns `None` if the series is no part of the training
/// step.
fn fixed_entry(series: &Series, operations: &[Operation], step: Option<&Step>) -> Option<SeriesEntry> {
    let per_step = calls_per_step(series, step);
    if per_step == 0 {
        return None;
    }
    let latest_call = operations[*series.members.last()?].call;
    Some(SeriesEntry { call: latest_call, band: None, per_step, misses_needed: u64::MAX })
}

/// Makes the entry for a series of calls whose sizes vary. Its band of sizes leaves out the sizes of the `fixed_entries`
/// that have the same call otherwise.
fn varying_entry(
    series: &Series,
    operations: &[Operation],
    step: Option<&Step>,
    fixed_entries: &[SeriesEntry],
) -> Option<SeriesEntry> {
    let latest_call = operations[*series.members.last()?].call;
    let members = series.members.iter().map(|at| &operations[*at]);
    let sizes = members.clone().filter_map(|operation| operation.call.size);
    let alike = fixed_entries.iter().filter(|entry| without_size(&entry.call) == without_size(&latest_call));
    let band = VaryingSizes {
        seen: SizeBand { least: sizes.clone().min()?, greatest: sizes.max()? },
        fixed: alike.filter_map(|entry| entry.call.size).collect(),
    };
    let per_step = calls_per_step(series, step);
    // An uneven all-to-all, or a series of a sure step, is believed to vary at once. Any other needs more evidence.
    let misses_needed = if members.clone().any(|operation| operation.is_uneven) {
        0
    } else if per_step == 0 {
        MISSES_IN_NO_STEP
    } else if step.is_some_and(|step| step.is_weak) {
        MISSES_IN_A_WEAK_STEP
    } else {
        0
    };
    Some(SeriesEntry { call: latest_call, band: Some(band), per_step, misses_needed })
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Op;

    use super::super::work::tests::call;
    use super::*;

    fn entries(calls: impl Iterator<Item = Call>) -> Vec<SeriesEntry> {
        entries_of(&Timeline::new(calls.zip(1..).map(|(call, number)| Operation::new(call, 0, number, 0)).collect()))
    }

    #[test]
    fn start_up_has_no_entry_and_a_fixed_size_inside_a_band_has_its_own() {
        let step = |at: u64| {
            let varying = call(Op::AllReduce, 1000 + at * at * 37 % 900);
            [call(Op::AllGather, 64), varying, call(Op::AllGather, 64), call(Op::AllReduce, 1501), call(Op::Reduce, 4)]
        };
        let entries = entries([call(Op::Broadcast, 8)].into_iter().chain((0..9).flat_map(step)));
        let found = |op, size| series_of(&entries, &call(op, size)).map(|it| (it.per_step, it.band.is_some()));
        assert_eq!([found(Op::Broadcast, 8), found(Op::AllGather, 64)], [None, Some((2, false))]);
        assert_eq!([found(Op::AllReduce, 1500), found(Op::AllReduce, 1501)], [Some((1, true)), Some((1, false))]);
    }

    #[test]
    fn buckets_of_many_sizes_are_not_soon_believed_to_vary_and_in_the_end_are_fixed() {
        let buckets = |steps: usize| {
            entries((0..30).cycle().take(30 * steps).map(|at| call(Op::AllReduce, 5000 + at * at * 7 % 997)))
        };
        assert!(buckets(1).iter().all(|entry| entry.misses_needed > 30));
        assert!(buckets(4).iter().all(|entry| entry.band.is_none()) && buckets(4).len() == 30);
    }
}
