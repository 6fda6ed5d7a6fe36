//! Lists the series of a rank's training step, as the rank's journal of calls shows them so far. A series is the
//! repeats of one NCCL call, with a fixed or a varying size. The collection of counters learns from this list which
//! calls recur, and whether a call's size varies.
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
use super::work::{VaryingSizes, WorkPattern};
use crate::state::rank::Rank;

/// The rank's journal of calls is searched again for the training step as soon as it has grown by more than 1/N of the
/// calls read so far, where N is this number.
const GROWTH_PART: u64 = 8;
/// However few new calls the rank's journal has, it is searched again for the training step after this long, unless
/// `JUDGING_PART` demands a longer pause.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
/// The search for the training step in a rank's calls runs on the job's own thread. After the first steps, it may take
/// at most 1/N of that thread's time, where N is this number.
const JUDGING_PART: u32 = 20;

/// Until its third training step, a job whose message sizes are fixed and all different looks like a job whose sizes
/// vary. So if the step that was found is doubtful, a recurring call is believed to vary in size only after this many
/// selector matches in a row have had another size than the one being measured.
const MISSES_IN_A_WEAK_STEP: u64 = 64;
/// A recurring call outside the training step is believed to vary in size only after this many selector matches in a
/// row have had another size than the one being measured.
const MISSES_IN_NO_STEP: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct SeriesEntry {
    /// The latest repeat of this recurring NCCL call. The latest is kept because a job may make its communicators anew,
    /// and only the latest call has the present communicator's number.
    call: Call,
    /// The message sizes that this recurring call has had, or `None` if its size is fixed.
    pub band: Option<VaryingSizes>,
    /// How many times this recurring call is made in one training step, or 0 if it is no part of the step.
    pub per_step: u64,
    /// This recurring call is believed to vary in size once this many selector matches in a row have had another size
    /// than the one for which counters are being collected.
    pub misses_needed: u64,
}

#[derive(Default)]
pub struct Catalog {
    history: History,
    calls_read: u64,
    /// When the rank's journal was last read, and how long the search for the training step took then.
    read: Option<(Instant, Duration)>,
    /// One entry for each recurring NCCL call. Entries of a fixed size come first, so that a lookup finds them before
    /// an entry whose band of varying sizes includes that size.
    entries: Vec<SeriesEntry>,
    pub batches: StepBatches,
}

impl Catalog {
    /// Reads the new calls in the rank's journal, and searches for the training step again. Returns whether the list of
    /// recurring calls has changed; also false if there are no new calls, or if it is too soon to read them.
    pub fn catch_up(&mut self, rank: &Rank) -> bool {
        let journal = rank.journal();
        // The search for the training step skips the journal's calls that are in `history` already. It also skips those
        // logged before the journal began to keep each call's source line, since it tells calls apart by that line.
        let last_call_to_skip = self.history.seen().max(rank.last_call_without_site());
        let new_calls = journal.logged_calls().saturating_sub(last_call_to_skip);
        let now = Instant::now();
        // The search for the training step can run on the job's own thread, so it must not slow the job. Between two
        // searches there is a pause of `JUDGING_PART` times the last one's duration, and at least `SEARCH_INTERVAL`.
        let is_due = self.read.is_none_or(|(when, took)| now - when >= SEARCH_INTERVAL.max(JUDGING_PART * took));
        // The search for the training step also runs before it is due if the new calls are over 1/`GROWTH_PART` of
        // those read so far, as they often are at the job's start.
        if new_calls == 0 || !(is_due || new_calls > self.calls_read / GROWTH_PART) {
            return false;
        }
        let snapshot = journal.snapshot_after(last_call_to_skip);
        self.calls_read += snapshot.recent.len() as u64;
        self.history.extend(snapshot);
        // `judge` searches the rank's NCCL calls for a repeating pattern, the training step. `Patience` says how long a
        // pattern must repeat before it is accepted as certain.
        self.history.judge(Patience::USUAL, now);
        let has_changed = self.follow(&self.history.latest_timeline());
        self.read = Some((now, now.elapsed()));
        has_changed
    }

    /// Rebuilds, from `timeline`, the lists of the training step's recurring calls and of its batches (calls that are
    /// launched together). Returns whether the list of recurring calls has changed.
    fn follow(&mut self, timeline: &Timeline) -> bool {
        let current_step = timeline.step.as_ref().filter(|step| step.is_current);
        // If other work, such as a model's evaluation, has interrupted a training step that was found earlier, the list
        // of that step's calls is kept unchanged.
        if current_step.is_none() && self.has_step() {
            return false;
        }
        let entries = entries_of(timeline);
        if let Some(step) = current_step {
            // `band` is the range of message sizes of a recurring call whose size varies, and is otherwise `None`.
            let has_fixed_size = |call: &Call| series_of(&entries, call).is_some_and(|entry| entry.band.is_none());
            self.batches = StepBatches::of(latest_step(&timeline.operations, step), has_fixed_size);
        }
        let has_changed = entries != self.entries;
        self.entries = entries;
        has_changed
    }

    pub fn has_step(&self) -> bool {
        self.entries.iter().any(|entry| entry.per_step != 0)
    }

    /// Returns the number of NCCL calls in one training step, once the step has repeated for long enough to be certain.
    pub fn settled_step(&self) -> Option<u64> {
        if !self.history.is_settled {
            return None;
        }
        let current_step = self.history.current.as_ref()?;
        let call_numbers_of_last_repeat = current_step.calls.last()?;
        Some(call_numbers_of_last_repeat.end - call_numbers_of_last_repeat.start)
    }

    pub fn series_of(&self, call: &Call) -> Option<&SeriesEntry> {
        series_of(&self.entries, call)
    }

    /// Returns how many batches (NCCL groups or ungrouped calls) of one training step are the work that the counter
    /// measurement with `pattern` measures. `Some(0)` means that the measured call is no part of the step as known so
    /// far. `None` means that the number is unknown: the work is a kernel, or a group that is not in `self.batches`.
    ///
    /// If a step has 2 such groups, each with the selected all-reduce 3 times, it has 6 selected calls, and the
    /// result is 2.
    pub fn per_step(&self, pattern: &WorkPattern) -> Option<u64> {
        let selected_calls = self.series_of(&pattern.first.call()?).map_or(0, |entry| entry.per_step);
        // Every launch (an NCCL group or an ungrouped call) that a counter measurement covers has the selected call at
        // least once. So a training step cannot have more such launches than selected calls.
        let batches = self.batches.count(pattern).min(selected_calls);
        if batches != 0 {
            return Some(batches);
        }
        // The launch being measured was not found among the training step's launches. Either the step never makes the
        // selected call, and the count is 0, or the launch is a whole CUDA graph or an all-to-all of sends and
        // receives, which `self.batches` cannot recognise. Calls and launches are then equal in number only for such an
        // all-to-all, or a call that is launched by itself.
        (selected_calls == 0 || pattern.first.is_one_operation()).then_some(selected_calls)
    }
}

/// Returns the latest repeat of the training `step` that lies wholly in `operations`, or nothing if none does. So that
/// no NCCL group is cut in two, a repeat that would start inside a group is shifted to start after that group.
fn latest_step<'a>(operations: &'a [Operation], step: &Step) -> &'a [Operation] {
    // This takes one repeat of the training step from `start` on. It first skips any operations that are in the same
    // NCCL group as their predecessor (`joins_group`), so that no group is cut in two.
    let repeat_from = |start: &usize| {
        let first = start + operations.get(*start..)?.iter().position(|operation| !operation.joins_group)?;
        operations.get(first..first + step.length())
    };
    // `starts` has the index at which each repeat of the step begins. The latest repeat may run past the end of
    // `operations`, and an earlier one is then used.
    step.pattern.starts.iter().rev().find_map(repeat_from).unwrap_or_default()
}

/// Finds the entry for the recurring call of which `call` is a repeat: an entry with an equal call, or one that differs
/// only in size and whose band of sizes includes the size of `call`.
fn series_of<'a>(entries: &'a [SeriesEntry], call: &Call) -> Option<&'a SeriesEntry> {
    entries.iter().find(|entry| match &entry.band {
        None => entry.call == *call,
        Some(band) => {
            entry.call.without_size() == call.without_size() && call.size.is_some_and(|size| band.holds(size))
        }
    })
}

/// Makes an entry for each series (the repeats of one NCCL call) in the training step, and for each series outside the
/// step whose sizes vary.
fn entries_of(Timeline { operations, step, series }: &Timeline) -> Vec<SeriesEntry> {
    let step = step.as_ref().filter(|step| step.is_current);
    let (fixed, varying): (Vec<_>, Vec<_>) =
        series.iter().partition(|series| matches!(series.sizes, SizeClass::Fixed(_)));
    let mut entries = Vec::from_iter(fixed.into_iter().filter_map(|series| fixed_entry(series, operations, step)));
    let mut varying =
        Vec::from_iter(varying.into_iter().filter_map(|series| varying_entry(series, operations, step, &entries)));
    // The sizes of several entries may include that of one NCCL call, and a lookup takes the first. So entries of a
    // fixed size come first, then those of varying size in the training step, and last those outside the step.
    varying.sort_by_key(|entry| entry.per_step == 0);
    entries.extend(varying);
    entries
}

/// Returns how many times one training step makes the recurring NCCL call `series`, or 0 if no `step` is known.
fn calls_per_step(series: &Series, step: Option<&Step>) -> u64 {
    if step.is_some() { series.in_step.len() as u64 } else { 0 }
}

/// Makes the entry for a series of calls that all have one size. Returns `None` if the series is no part of the
/// training step.
fn fixed_entry(series: &Series, operations: &[Operation], step: Option<&Step>) -> Option<SeriesEntry> {
    let per_step = calls_per_step(series, step);
    if per_step == 0 {
        return None;
    }
    let latest_call = operations[*series.members.last()?].call;
    // A counter measurement treats a call's size as varying once it has seen other sizes `misses_needed` times in a
    // row. This call's size is known to be fixed, so `u64::MAX` rules that out.
    Some(SeriesEntry { call: latest_call, band: None, per_step, misses_needed: u64::MAX })
}

/// Makes the entry for a `series` (the repeats of one NCCL call) whose size varies, or returns `None` if none of its
/// sizes is known. The entry accepts sizes in or near the range that has been seen. It excludes any size at which one
/// of the `fixed_entries` already has the same call.
fn varying_entry(
    series: &Series,
    operations: &[Operation],
    step: Option<&Step>,
    fixed_entries: &[SeriesEntry],
) -> Option<SeriesEntry> {
    let latest_call = operations[*series.members.last()?].call;
    let repeats = series.members.iter().map(|at| &operations[*at]);
    let sizes = repeats.clone().filter_map(|operation| operation.call.size);
    let alike = fixed_entries.iter().filter(|entry| entry.call.without_size() == latest_call.without_size());
    let band = VaryingSizes {
        seen: SizeBand { least: sizes.clone().min()?, greatest: sizes.max()? },
        fixed: alike.filter_map(|entry| entry.call.size).collect(),
    };
    let per_step = calls_per_step(series, step);
    // Several calls with different fixed sizes can look like one call whose size varies. So a counter measurement
    // treats a size as varying only once it has seen other sizes `misses_needed` times in a row. Many are needed for a
    // call outside the training step, or if the step itself is doubtful (`is_weak`). None are needed otherwise, nor
    // ever for an all-to-all whose parts differ in size (`is_uneven`).
    let misses_needed = if repeats.clone().any(|operation| operation.is_uneven) {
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
