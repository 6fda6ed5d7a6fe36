//! Follows a running rank: gathers its NCCL calls by reading its journal again and again, and decides when its training
//! step is known.
//!
//! A journal's ring buffer holds only the latest calls, so each read adds the new ones to a [`History`]. A repeating
//! pattern of calls is not taken for the step at once, since start-up and micro-batches repeat too. The step is
//! *settled* once one pattern has lasted:
//!
//! ```text
//! time   pattern found                  verdict
//! 1 s    1 broadcast, 200 times         not settled: it is new
//! 9 s    14 calls, 20 times             not settled: the length has changed, so the wait starts again
//! 15 s   14 calls, 50 times             not settled: they may be micro-batches, which need 30 s
//! 19 s   14 calls, 70 times             settled: more than 64 repeats, and more than 5 s
//! ```

use std::ops::Range;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{Recent, Snapshot};

use super::Timeline;
use super::operations::{self, Operation, OperationKind};
use super::routing::RoutedPlaces;
use super::steps::{self, Step};
use super::thresholds::*;

/// How long a pattern of NCCL calls must go on repeating before it is taken for the training step.
#[derive(Clone, Copy)]
pub struct Patience {
    /// How long a pattern of calls must last if it looks like training, and has repeated too often to be a micro-batch.
    pub least: Duration,
    /// How long a pattern of calls must last if it may still be a micro-batch, or looks little like training.
    pub in_doubt: Duration,
}

impl Patience {
    pub const USUAL: Patience = Patience { least: USUAL_PATIENCE, in_doubt: PATIENCE_IN_DOUBT };
}

/// The NCCL calls that one rank has made, as far as they have been read from its journal, and the training step that
/// they show.
#[derive(Default)]
pub struct History {
    /// The latest copy of the rank's journal, with its calls taken out.
    pub journal: Snapshot,
    /// Whether all-to-alls that leave out empty transfers count as exchanges. By default they do not, so that the
    /// operations are those that selectors and timings see.
    joins_routed_exchanges: bool,
    /// The rank's latest calls, with none missing between them.
    latest: Vec<Recent>,
    /// The rank's first calls. This stays empty for as long as `latest` begins with them.
    first: Vec<Recent>,
    /// How many calls were overwritten in the journal's ring buffer before they were read.
    pub lost: u64,
    /// The pattern of calls that the rank seemed to be repeating when [`History::judge`] last searched for its training
    /// step.
    candidate: Option<StepCandidate>,
    /// The number of operations in a repeating pattern that is not to be taken for the training step, because it seems
    /// to be part of a step that is too long to find.
    rejected_length: Option<usize>,
    /// The number of the last call that [`History::judge`] has looked at.
    last_judged_call: u64,
    /// Whether the rank's training step was known for certain when [`History::judge`] last looked at new calls.
    pub is_settled: bool,
    /// The step that the rank was repeating when [`History::judge`] last looked at new calls, whether certain or not.
    pub current: Option<Repeats>,
}

/// A repeating pattern of NCCL calls that will be taken for the rank's training step if it lasts.
#[derive(Clone, Copy)]
struct StepCandidate {
    /// The number of operations in the pattern. If the next search finds a pattern of this length, it counts as the
    /// same one.
    length: usize,
    first_seen: Instant,
}

/// Where a rank's training steps lie among its NCCL calls, and how long one takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Repeats {
    /// The number of operations in one step.
    pub length: usize,
    /// The median time of one step on the host.
    pub time_ns: u64,
    /// The range of NCCL call numbers in each training step. A step is listed only if the next one followed it with no
    /// other calls between.
    pub calls: Vec<Range<u64>>,
}

impl Repeats {
    /// Locates the repeats of `step`, which was found in `operations`. Returns `None` if no repeat can be timed.
    fn of(step: &Step, operations: &[Operation]) -> Option<Repeats> {
        let call_numbers = |repeat: Range<usize>| operations[repeat.start].number..operations[repeat.end].number;
        let calls = step.pattern.followed_repeats().map(call_numbers).collect();
        Some(Repeats { length: step.length(), time_ns: step.time_ns(operations)?, calls })
    }
}

/// Consecutive NCCL calls of one rank that were chosen to show its training step, with the result of analysing them.
pub struct Stretch<'a> {
    pub calls: &'a [Recent],
    pub timeline: Timeline,
}

impl Stretch<'_> {
    /// Whether these calls begin with the rank's very first. Only then can a call's position among them be used for a
    /// selector's `skip=`, which counts from the first call.
    pub fn is_from_start(&self) -> bool {
        self.calls.first().is_none_or(|first| first.number == 1)
    }
}

impl History {
    /// An empty history in which an all-to-all that leaves out empty transfers is one operation, whichever peers it
    /// has.
    pub fn with_routed_exchanges() -> History {
        History { joins_routed_exchanges: true, ..History::default() }
    }

    /// The operations that some consecutive `calls` of this rank make.
    fn operations(&self, calls: &[Recent]) -> Vec<Operation> {
        let routed = self.joins_routed_exchanges.then(|| RoutedPlaces::find(calls, &self.journal));
        operations::of(calls, &self.journal, &routed.unwrap_or_default())
    }

    /// Returns the number of the last call that has been read, or 0 if none has.
    pub fn seen(&self) -> u64 {
        self.latest.last().map_or(0, |last| last.number)
    }

    /// Takes in a newer snapshot of the rank's `journal`, and appends its NCCL calls (`recent`) to `latest`, the calls
    /// read so far. It must hold only calls numbered above [`History::seen`]. Only the newest `MOST_SEARCHED_CALLS` are
    /// kept.
    pub fn extend(&mut self, mut journal: Snapshot) {
        let recent = std::mem::take(&mut journal.recent);
        self.journal = journal;
        // A gap among the new calls' numbers is a call that the rank is still writing. Only the calls before that gap
        // are taken, and the rest are read next time. With no new calls, there is nothing more to do.
        let Some(new_calls) = recent.chunk_by(|one, next| one.number + 1 == next.number).next() else { return };
        let missed = new_calls[0].number.saturating_sub(self.seen() + 1);
        // A few NCCL calls may be missing between those read earlier and the new ones, since a killed rank can leave
        // some unwritten. If more are missing, the journal's ring buffer overwrote them before we read them. Then count
        // them as lost, and start afresh after the gap, since a repeating pattern cannot be followed across it.
        if missed > MOST_UNWRITTEN_CALLS {
            self.lost += missed;
            self.drop_oldest(self.latest.len());
        }
        self.latest.extend(new_calls);
        self.drop_oldest(self.latest.len().saturating_sub(MOST_SEARCHED_CALLS));
    }

    /// Drops the oldest `count` calls from `latest`. If the rank's very first calls are among them, a copy is kept in
    /// `first`.
    fn drop_oldest(&mut self, count: usize) {
        if count > 0 && self.latest[0].number == 1 {
            self.first = self.latest[..self.latest.len().min(MOST_SEARCHED_CALLS)].to_vec();
        }
        self.latest.drain(..count);
    }

    /// Whether the latest calls no longer reach back to the rank's first call, because some were lost or dropped.
    pub fn is_partial(&self) -> bool {
        self.latest.first().is_some_and(|oldest| oldest.number != 1)
    }

    /// Whether `step` may be just a layer or a micro-batch of a training step that is too long to find. That is so if
    /// `step` repeats for so long between interruptions that several of the real steps would not fit among the calls
    /// that are kept.
    fn may_be_part_of_too_long(&self, step: &Step) -> bool {
        let is_interrupted = || step.pattern.runs().count() > 1;
        let has_too_long_run = || step.pattern.runs().any(|run| run.len() * step.length() > LONGEST_STEP);
        step.may_be_part && self.is_partial() && is_interrupted() && has_too_long_run()
    }

    /// Searches the rank's `latest` NCCL calls for its training step at the time `now`, and updates three fields:
    ///
    /// - `current`: the step, if the rank is still repeating it, however uncertain it is.
    /// - `candidate`: the step's length, and since when searches have kept finding that length.
    /// - `is_settled`: whether the step is certain. It must have been the candidate for as long as `patience` asks, be
    ///   still going on, and not be a mere part of a longer step.
    pub fn judge(&mut self, patience: Patience, now: Instant) {
        // Do nothing if the rank has made no NCCL call since the last search for its training step. A repeating pattern
        // of calls is accepted as the step once it has lasted long enough. So without this check, a job that went quiet
        // after many equal start-up calls would have those accepted, merely because time had passed.
        if self.last_judged_call == self.seen() {
            return;
        }
        self.last_judged_call = self.seen();
        let operations = self.operations(&self.latest);
        let Some(step) = steps::find(&operations) else {
            self.current = None;
            self.candidate = None;
            self.is_settled = false;
            return;
        };
        self.current = if step.is_current { Repeats::of(&step, &operations) } else { None };
        // The repeating pattern that was just found may be only a layer or a micro-batch of a training step that is too
        // long to show in the NCCL calls that we keep. If so, remember the pattern's length, so that later searches do
        // not accept it as the step either.
        if self.may_be_part_of_too_long(&step) {
            self.rejected_length = Some(step.length());
        }

        // A repeating pattern of calls must last longer before it is accepted as the training step if it looks little
        // like training (`is_weak`), or has repeated so few times that the repeats could all be micro-batches of one
        // step.
        let is_in_doubt = step.is_weak || step.repeats() <= MOST_MICRO_BATCHES;
        let time_needed = if is_in_doubt { patience.in_doubt } else { patience.least };
        let has_lasted = self.track_candidate(&step, now) >= time_needed;
        let is_going_on = step.is_current && !has_just_paused(&step, &operations, patience.least);
        // Do not accept a repeating pattern as the training step if it may be only a part of one. `may_be_part` means
        // that other calls have interrupted its repeats, and may yet prove to do so regularly, as an optimizer's calls
        // do. `rejected_length` is the length of a pattern that seems to be part of a step too long to find.
        let is_whole_step = !step.may_be_part && self.rejected_length != Some(step.length());
        self.is_settled = has_lasted && is_going_on && is_whole_step;
    }

    /// Records that the rank seems to repeat `step` at the time `now`. Returns for how long it has seemed to repeat a
    /// step of that length.
    fn track_candidate(&mut self, step: &Step, now: Instant) -> Duration {
        let first_seen = match self.candidate {
            Some(earlier) if earlier.length == step.length() => earlier.first_seen,
            _ => now,
        };
        self.candidate = Some(StepCandidate { length: step.length(), first_seen });
        now - first_seen
    }

    /// Finds the training step in the rank's latest calls, and sorts those calls into series that each do the same
    /// work.
    pub fn latest_timeline(&self) -> Timeline {
        Timeline::new(self.operations(&self.latest))
    }

    /// Returns the consecutive NCCL calls (a "stretch") that show the rank's training step best, with the step found in
    /// them.
    ///
    /// There are two to choose from: `latest`, the newest calls, and `first`, a copy of the rank's very first calls
    /// that is saved when `latest` drops them. `first` is preferred, because a selector's `skip=` counts from the
    /// rank's first call, but only if it ends in the same step that `latest` shows. Otherwise `latest` is returned,
    /// with or without a step.
    pub fn stretch(&self) -> Stretch<'_> {
        let operations = self.operations(&self.latest);
        // Do not accept a repeating pattern of calls as the training step if it seems to be only a part of a step that
        // is too long to find. That may show now, or have shown in an earlier search, which then set `rejected_length`.
        let is_whole_step =
            |step: &Step| self.rejected_length != Some(step.length()) && !self.may_be_part_of_too_long(step);
        let latest_step = steps::find(&operations).filter(is_whole_step);
        // `self.first` is a copy of the rank's very first NCCL calls, which is saved when they are dropped from
        // `self.latest`. Search it for a training step too. Until then it is empty, and so gives no step.
        let early = Timeline::new(self.operations(&self.first));
        if let Some(latest_step) = &latest_step
            && let Some(early_step) = &early.step
            // Prefer the rank's first NCCL calls to its latest only if both show the same training step. The step must
            // still be repeating at the end of the first calls, and must have the same kinds of operation in both.
            && early_step.is_current
            && sorted_kinds(latest_step, &operations) == sorted_kinds(early_step, &early.operations)
        {
            return Stretch { calls: &self.first, timeline: early };
        }
        Stretch { calls: &self.latest, timeline: Timeline::with_step(operations, latest_step) }
    }
}

/// Returns the kinds of the operations in one `step`. They are sorted, so that two searches' results for the same
/// training step compare equal even if they take it to begin at different calls.
fn sorted_kinds(step: &Step, operations: &[Operation]) -> Vec<OperationKind> {
    let mut kinds: Vec<_> = step.warm_operations(operations).iter().map(|operation| operation.kind).collect();
    kinds.sort_unstable();
    kinds
}

/// Whether the rank has recently paused for over `least_pause`, as for a compilation. If `step` is really a pattern
/// from start-up, the first calls after such a pause may only seem to continue it.
///
/// The pause is the time from the start of the second last repeat of `step` to the last of the `operations`, less the
/// time that this is expected to take. With fewer than two repeats, the answer is false.
fn has_just_paused(step: &Step, operations: &[Operation], least_pause: Duration) -> bool {
    let starts = &step.pattern.starts;
    let Some(&second_last_start) = starts.iter().nth_back(1) else { return false };
    let Some(last_operation) = operations.last() else { return false };
    let elapsed = Duration::from_nanos(last_operation.time.saturating_sub(operations[second_last_start].time));

    let time_between = |pair: &[usize]| operations[pair[1]].time.saturating_sub(operations[pair[0]].time);
    let mut repeat_times_ns = Vec::from_iter(starts.windows(2).map(time_between));
    repeat_times_ns.sort_unstable();
    // A pause is measured against how long a slow training step normally takes, for which we use the second slowest.
    // The slowest may contain the very pause that we are looking for, while a delay that has come twice is normal for
    // this job.
    let second_slowest_ns = repeat_times_ns.iter().nth_back(1).copied().unwrap_or(0);
    // Even if the job has not paused, the time since its second last training step began can hold two whole steps and
    // an unfinished one. So only the time beyond several slow steps counts as a pause.
    let longest_without_pause = Duration::from_nanos(second_slowest_ns.saturating_mul(REPEATS_BEFORE_A_PAUSE));
    elapsed > longest_without_pause + least_pause
}

#[cfg(test)]
mod tests {
    use super::*;
    use rangeshim_protocol::{Call, Op};

    /// Makes a journal that holds the calls with these `numbers`. The job's step has `length` calls: layers of two
    /// calls each, and then an allreduce.
    fn journal(length: u64, numbers: Range<u64>) -> Snapshot {
        let recent = |number: u64| {
            let op = if number.is_multiple_of(length) {
                Op::AllReduce
            } else {
                [Op::AllGather, Op::ReduceScatter][(number % length % 2) as usize]
            };
            let call = Call { op, size: Some(4096), dtype: None, comm: 0, nranks: 2, peer: None };
            Recent { number, call, sequence: number - 1, details: Default::default(), choice: None }
        };
        Snapshot { recent: numbers.map(recent).collect(), ..Snapshot::default() }
    }

    /// Returns the length of the step in `history`, and whether it was found in calls that begin with the rank's first.
    fn step_of(history: &History) -> Option<(usize, bool)> {
        let stretch = history.stretch();
        Some((stretch.timeline.step.as_ref()?.length(), stretch.is_from_start()))
    }

    #[test]
    fn a_step_that_has_come_less_often_than_micro_batches_do_takes_longer_to_settle() {
        for (calls_a_second, expected) in [(100, 6), (20, 10), (5, 32)] {
            let (mut history, began) = (History::default(), Instant::now());
            let settled_after = (1..).find(|second| {
                history.extend(journal(3, history.seen() + 1..second * calls_a_second));
                history.judge(Patience::USUAL, began + Duration::from_secs(*second));
                history.is_settled
            });
            assert_eq!(settled_after, Some(expected));
        }
    }

    #[test]
    fn the_first_call_after_a_pause_does_not_settle_the_pattern_before_it() {
        let (mut history, began) = (History::default(), Instant::now());
        let settled = [(1..300, 0), (300..301, 60), (301..320, 60)].map(|(numbers, second)| {
            let mut journal = journal(3, numbers);
            journal.recent.iter_mut().for_each(|it| it.details.time = second * 1_000_000_000 + it.number);
            history.extend(journal);
            history.judge(Patience::USUAL, began + Duration::from_secs(second));
            history.is_settled
        });
        assert_eq!(settled, [false, false, true]);
    }

    #[test]
    fn a_job_that_calls_in_bursts_settles_although_it_is_judged_just_after_each_gap() {
        let (mut history, began) = (History::default(), Instant::now());
        let settled_in = (1..20).find(|burst| {
            let mut journal = journal(3, history.seen() + 1..300 * burst + 1);
            journal.recent.iter_mut().for_each(|it| it.details.time = it.number / 300 * 6_000_000_000 + it.number);
            history.extend(journal);
            history.judge(Patience::USUAL, began + Duration::from_secs(6 * burst));
            history.is_settled
        });
        assert_eq!(settled_in, Some(3));
    }

    #[test]
    fn a_long_step_is_found_across_a_gap_and_counted_from_the_start() {
        let mut history = History::default();
        history.extend(journal(20_001, 1..70_000));
        history.extend(journal(20_001, 500_000..600_000));
        assert_eq!((step_of(&history), history.lost), (Some((20_001, true)), 430_000));
    }

    #[test]
    fn a_layer_of_a_step_that_is_too_long_to_see_three_times_is_not_taken_for_it() {
        let mut history = History::default();
        history.extend(journal(100_001, 1_000_000..1_131_072));
        assert_eq!(step_of(&history), None);
    }
}
