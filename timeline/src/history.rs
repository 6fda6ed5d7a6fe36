//! A rank's calls in order, put together from repeated looks at its journal, whose ring holds only the latest.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::steps::{self, Step, WINDOW};
use super::{Timeline, operations};
use rangeshim_protocol::journal::{Recent, Snapshot};

/// A rank that is killed can leave a few of its last calls unwritten.
const UNWRITTEN: u64 = 4;

/// How long a pattern must go on repeating before it is taken for the step.
#[derive(Clone, Copy)]
pub struct Patience {
    pub least: Duration,
    /// For a pattern that has not yet come more often than micro-batches do, or that says little.
    pub in_doubt: Duration,
}

impl Patience {
    pub const USUAL: Patience = Patience { least: Duration::from_secs(5), in_doubt: Duration::from_secs(30) };
}

/// Few jobs accumulate over more micro-batches.
const MICRO_BATCHES: usize = 64;

/// What one rank has done.
#[derive(Default)]
pub struct History {
    pub journal: Snapshot,
    /// Its latest calls, with no gap.
    latest: Vec<Recent>,
    /// Its first calls, once `latest` no longer begins with them.
    first: Vec<Recent>,
    /// Calls that were replaced in the ring before they were read.
    pub lost: u64,
    /// The length of the step that it seems to have, and since when.
    repeating: Option<(usize, Instant)>,
    /// The length of a pattern that has been seen to be part of something too long to follow.
    part_of_longer: Option<usize>,
    /// The number of the last call that has been judged, and whether the step was certain by then.
    judged: u64,
    pub is_settled: bool,
    /// The step that it was repeating by then, certain or not.
    pub current: Option<Repeats>,
}

/// A step, as a rank's calls show it.
#[derive(Clone, Debug, PartialEq)]
pub struct Repeats {
    /// In operations.
    pub length: usize,
    pub time_ns: u64,
    /// The numbers of the calls in each repeat that another has followed at once.
    pub calls: Vec<Range<u64>>,
}

impl Repeats {
    fn of(step: &Step, operations: &[operations::Operation]) -> Option<Repeats> {
        let pairs = step.pattern.runs().flat_map(|run| run.windows(2));
        let calls = pairs.map(|pair| operations[pair[0]].number..operations[pair[1]].number).collect();
        Some(Repeats { length: step.length(), time_ns: step.time_ns(operations)?, calls })
    }
}

/// The calls that show a rank's step best.
pub struct Stretch<'a> {
    pub calls: &'a [Recent],
    pub timeline: Timeline,
}

impl Stretch<'_> {
    /// Whether it begins with the rank's first call, so that counts in it are those of a selector.
    pub fn is_from_start(&self) -> bool {
        self.calls.first().is_none_or(|first| first.number == 1)
    }
}

impl History {
    /// The number of the last call that it has.
    pub fn seen(&self) -> u64 {
        self.latest.last().map_or(0, |last| last.number)
    }

    /// Takes a newer copy of the journal, with its calls past [`History::seen`].
    pub fn extend(&mut self, mut journal: Snapshot) {
        let recent = std::mem::take(&mut journal.recent);
        self.journal = journal;
        // A call that is still being written is read next time, with those after it.
        let Some(calls) = recent.chunk_by(|one, next| one.number + 1 == next.number).next() else { return };
        let missed = calls[0].number.saturating_sub(self.seen() + 1);
        if missed > UNWRITTEN {
            self.lost += missed;
            self.drop_oldest(self.latest.len());
        }
        self.latest.extend(calls);
        self.drop_oldest(self.latest.len().saturating_sub(WINDOW));
    }

    fn drop_oldest(&mut self, count: usize) {
        if count > 0 && self.latest[0].number == 1 {
            self.first = self.latest[..self.latest.len().min(WINDOW)].to_vec();
        }
        self.latest.drain(..count);
    }

    /// Whether some of its calls are not among the latest.
    pub fn is_partial(&self) -> bool {
        self.latest.first().is_some_and(|oldest| oldest.number != 1)
    }

    /// Whether `step` lasts so long between interruptions that a pattern around it would not fit among the latest calls.
    fn may_be_part_of_too_long(&self, step: &Step) -> bool {
        self.is_partial()
            && step.pattern.runs().count() > 1
            && step.pattern.runs().any(|run| run.len() * step.length() > steps::LONGEST)
    }

    /// Decides whether the step is known by the time `now`. Only new calls settle it: a pause after a run of equal
    /// start-up calls is no step.
    pub fn judge(&mut self, patience: Patience, now: Instant) {
        if std::mem::replace(&mut self.judged, self.latest.last().map_or(0, |last| last.number)) == self.seen() {
            return;
        }
        let operations = operations::of(&self.latest, &self.journal);
        let step = steps::find(&operations);
        self.current = step.as_ref().filter(|step| step.is_current).and_then(|step| Repeats::of(step, &operations));
        if let Some(step) = step.as_ref().filter(|step| step.may_be_part && self.may_be_part_of_too_long(step)) {
            self.part_of_longer = Some(step.length());
        }
        let known = self.repeating.take();
        self.is_settled = step.is_some_and(|step| {
            let since = known.filter(|(length, _)| *length == step.length()).map_or(now, |(_, since)| since);
            self.repeating = Some((step.length(), since));
            let is_in_doubt = step.is_weak || step.repeats() <= MICRO_BATCHES;
            let has_lasted = now - since >= if is_in_doubt { patience.in_doubt } else { patience.least };
            let is_going_on = step.is_current && !has_just_paused(&step, &operations, patience.least);
            has_lasted && is_going_on && !step.may_be_part && self.part_of_longer != Some(step.length())
        });
    }

    pub fn latest_timeline(&self) -> Timeline {
        Timeline::new(operations::of(&self.latest, &self.journal))
    }

    /// Its first calls if they have the step that its latest have, and otherwise the latest.
    pub fn stretch(&self) -> Stretch<'_> {
        let operations = operations::of(&self.latest, &self.journal);
        let is_sure = |step: &Step| {
            self.part_of_longer != Some(step.length()) && !(step.may_be_part && self.may_be_part_of_too_long(step))
        };
        let step = steps::find(&operations).filter(is_sure);
        let first = Timeline::new(operations::of(&self.first, &self.journal));
        let kinds = |step: &Step, operations: &[operations::Operation]| {
            let mut kinds: Vec<_> = operations[step.warm()..][..step.length()].iter().map(|it| it.kind).collect();
            kinds.sort_unstable();
            kinds
        };
        match step.as_ref().zip(first.step.as_ref()) {
            Some((latest, early))
                if kinds(latest, &operations) == kinds(early, &first.operations) && early.is_current =>
            {
                Stretch { calls: &self.first, timeline: first }
            }
            _ => Stretch { calls: &self.latest, timeline: Timeline::with_step(operations, step) },
        }
    }
}

/// Whether the latest two repeats lie `pause` further back than the pattern's pace explains, or gaps that it has come
/// through twice before. The first calls after a compilation then only seem to go on with the pattern of start-up.
fn has_just_paused(step: &Step, operations: &[operations::Operation], pause: Duration) -> bool {
    let Some((start, last)) = step.pattern.starts.iter().nth_back(1).zip(operations.last()) else { return false };
    let gap = |pair: &[usize]| operations[pair[1]].time.saturating_sub(operations[pair[0]].time);
    let mut gaps = Vec::from_iter(step.pattern.starts.windows(2).map(gap));
    gaps.sort_unstable();
    let expected = Duration::from_nanos(gaps.iter().nth_back(1).map_or(0, |gap| gap.saturating_mul(4)));
    Duration::from_nanos(last.time.saturating_sub(operations[*start].time)) > expected + pause
}

#[cfg(test)]
mod tests {
    use super::*;
    use rangeshim_protocol::{Call, Op};

    /// The calls `numbers` of a job whose step is `length` calls: layers of two, and then an all-reduce.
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
