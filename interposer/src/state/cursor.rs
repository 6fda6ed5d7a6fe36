//! Decides which of a selector's matches get a profiler range. That depends on nothing but the order of calls, so that
//! every rerun of the job, and every rank of a communicator, picks the same collective. Below, for
//! `skip=1,count=2,every=4,span=2`, `due` is the next match at which a range starts or ends:
//!
//! ```text
//! match    0   1   2   3   4   5   6   7
//! range        [-----]         [-----]
//! due      1   2   5   5   5   6   never       after that match has been counted
//! ```

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rangeshim_protocol::Selector;

const NEVER: u64 = u64::MAX;

/// Counts one rank's matches of one selector, and tracks at which of them a profiler range starts or ends. Callers of
/// `start`, `advance` and `retry` must hold the lock on the rank's range state (`Rank::range`).
pub struct Cursor {
    /// The selector's index in the user's list of selectors.
    pub index: usize,
    pub selector: &'static Selector,
    matches: AtomicU64,
    /// The number of the next selector match at which a profiler range starts or ends. Matches are numbered from 0.
    due: AtomicU64,
    /// How many ranges the selector has still to make.
    left: AtomicU64,
    finished: AtomicBool,
    /// The number of the selector match at which this rank has yet to open a profiler range. Other ranks of the process
    /// wait for that before they launch their own match with this number.
    opens: AtomicU64,
    /// The number of the selector match after which this rank has yet to close its profiler range. Other ranks of the
    /// process wait for that after they have launched their own match with this number.
    closes: AtomicU64,
}

impl Cursor {
    pub fn new(index: usize, selector: &'static Selector) -> Cursor {
        let [matches, due, left, opens, closes] = Default::default();
        Cursor { index, selector, matches, due, left, finished: false.into(), opens, closes }
    }

    /// Resets this rank's progress through the selector. No match has then been counted, the first profiler range
    /// starts after `skip=` matches, and `count=` ranges remain to be made.
    ///
    /// `passes` says that GPU counters are collected, where one result takes several ranges. `count=` then limits
    /// results and not ranges, so the number of ranges is left unlimited.
    pub fn rewind(&self, passes: bool) {
        self.matches.store(0, Relaxed);
        self.due.store(self.selector.skip, Relaxed);
        let ranges = if passes { NEVER } else { self.selector.count.unwrap_or(NEVER) };
        self.left.store(ranges, Relaxed);
        self.finished.store(false, Relaxed);
        // Let the process's other ranks run up to the selector match at which this rank's first profiler range starts.
        // They wait there until that range has opened, since starting a profiler could deadlock on their kernels.
        self.release_siblings();
    }

    /// Counts a match of the selector. Returns the match's number if a profiler range starts or ends there.
    #[inline]
    pub fn count(&self) -> Option<u64> {
        let occurrence = self.matches.fetch_add(1, Relaxed);
        (occurrence >= self.due.load(Relaxed)).then_some(occurrence)
    }

    pub fn is_due_next(&self) -> bool {
        self.matches.load(Relaxed) >= self.due.load(Relaxed)
    }

    /// How many more matches come before the next at which a range starts or ends, or `None` if there is no such match.
    pub fn matches_before_due(&self) -> Option<u64> {
        let due = self.due.load(Relaxed);
        (due != NEVER).then(|| due.saturating_sub(self.matches.load(Relaxed)))
    }

    /// Returns, for each range that is still to start, how many more matches come before its first, assuming that each
    /// opens at the first try. `is_in_range` says that a range has started, and awaits its last match.
    pub fn coming_starts(&self, is_in_range: bool) -> impl Iterator<Item = u64> {
        let Selector { every, span, .. } = *self.selector;
        let between_starts = span.div_ceil(every).saturating_mul(every);
        // Inside a range, the match that is due is its last.
        let from_due = if is_in_range { between_starts - (span - 1) } else { 0 };
        let first = self.matches_before_due().and_then(|before| before.checked_add(from_due));
        let starts = std::iter::successors(first, move |start| start.checked_add(between_starts));
        starts.take(self.left.load(Relaxed).try_into().unwrap_or(usize::MAX))
    }

    /// Whether the selector has already had all the matches that its `skip=` term leaves out.
    pub fn is_past_its_skip(&self) -> bool {
        self.matches.load(Relaxed) >= self.selector.skip
    }

    pub fn has_no_more_ranges(&self) -> bool {
        self.matches.load(Relaxed) != 0 && self.due.load(Relaxed) == NEVER
    }

    /// Whether the selector has had all the matches that its `skip=` and `count=` ask for, assuming that each of its
    /// profiler ranges could open at the first try. This is never so for `count=all`.
    ///
    /// With `skip=1,count=2,span=4,every=3`, ranges cover the matches 1-4 and 7-10. Their starts are 6 matches apart,
    /// so the answer is true once 1 + 2 * 6 matches have been counted.
    pub fn is_past_its_count(&self) -> bool {
        let Selector { skip, every, count, span, .. } = *self.selector;
        let Some(count) = count else { return false };
        // Work out how many selector matches lie from one profiler range's start to the next. A range covers `span`
        // matches, ranges cannot overlap, and they start a multiple of `every` apart, so `span` is rounded up to that.
        let between_starts = span.div_ceil(every).saturating_mul(every);
        self.matches.load(Relaxed) >= count.saturating_mul(between_starts).saturating_add(skip)
    }

    /// Counts a match of the selector in a mode that times calls and makes no profiler ranges. Returns whether the
    /// selector's `skip=`, `every=` and `count=` pick this match.
    pub fn count_and_pick(&self) -> bool {
        let Selector { skip, every, count, .. } = *self.selector;
        let occurrence = self.matches.fetch_add(1, Relaxed);
        let Some(past_skip) = occurrence.checked_sub(skip) else { return false };
        !self.is_finished() && past_skip % every == 0 && count.is_none_or(|count| past_skip / every < count)
    }

    /// Records that a profiler range starts at the `occurrence`th call that fits the selector, counted from 0. Returns
    /// the number of the last such call that the range will cover. Returns `None`, and records nothing, if the
    /// selector's next range has meanwhile been scheduled for a later call than this one.
    pub fn start(&self, occurrence: u64) -> Option<u64> {
        if occurrence < self.due.load(Relaxed) {
            return None;
        }
        let last = occurrence.saturating_add(self.selector.span - 1);
        self.left.fetch_sub(1, Relaxed);
        self.due.store(last, Relaxed);
        Some(last)
    }

    /// Schedules the selector's next profiler range. It starts at the first match still to come whose number is `skip`
    /// plus a multiple of `every`: with `skip=1,every=4` and the matches 0 to 2 counted, that is match 5. None is
    /// scheduled if the selector has made all its ranges, or was stopped early. This is called after a range's last
    /// match, and when a range could not start.
    pub fn advance(&self) {
        let Selector { skip, every, .. } = *self.selector;
        let steps = self.matches.load(Relaxed).saturating_sub(skip).div_ceil(every);
        let next = steps.saturating_mul(every).saturating_add(skip);
        let is_done = self.left.load(Relaxed) == 0 || self.finished.load(Relaxed);
        self.due.store(if is_done { NEVER } else { next }, Relaxed);
    }

    /// Makes the selector start no more ranges.
    pub fn finish(&self) {
        self.finished.store(true, Relaxed);
        self.due.store(NEVER, Relaxed);
        self.release_siblings();
    }

    pub fn is_finished(&self) -> bool {
        self.finished.load(Relaxed)
    }

    /// Undoes [`Cursor::start`] for a profiler range that could not open, so that a later selector match gets the
    /// range.
    pub fn retry(&self) {
        self.left.fetch_add(1, Relaxed);
        self.advance();
    }

    /// Notes that this rank's profiler range has opened, so that the process's other ranks may launch their work. Once
    /// they have launched the selector match with the number `last`, they must wait again, until the range has closed.
    pub fn hold_siblings_after(&self, last: Option<u64>) {
        self.closes.store(last.unwrap_or(NEVER), SeqCst);
        self.opens.store(NEVER, SeqCst);
    }

    /// Lets the other ranks of the process, which wait while this rank opens or closes a profiler range, go on up to
    /// the selector match at which its next range starts.
    pub fn release_siblings(&self) {
        self.opens.store(self.due.load(Relaxed), SeqCst);
        self.closes.store(NEVER, SeqCst);
    }

    /// Whether another rank of the process must wait for this rank to open a profiler range, because it has reached the
    /// selector match at which that range starts. `sibling` holds the other rank's count of matches for the same
    /// selector.
    #[inline]
    pub fn has_yet_to_open(&self, sibling: &Cursor) -> bool {
        self.opens.load(SeqCst) < sibling.matches.load(Relaxed)
    }

    /// Whether another rank of the process must wait for this rank to close its profiler range, because it has passed
    /// the range's last selector match. `sibling` holds the other rank's count of matches for the same selector.
    #[inline]
    pub fn has_yet_to_close(&self, sibling: &Cursor) -> bool {
        self.closes.load(SeqCst) < sibling.matches.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rangeshim_protocol::Selection;

    use super::*;

    /// First and last occurrence of each range over `matches` matches, where `refused` cannot open.
    fn ranges(select: &str, matches: u64, refused: &[u64]) -> Vec<(u64, u64)> {
        let selection: &Selection = Box::leak(Box::new(select.parse().unwrap()));
        let cursor = Cursor::new(0, &selection.selectors()[0]);
        cursor.rewind(false);
        let mut open = None;
        let mut made = Vec::new();
        for occurrence in (0..matches).filter_map(|_| cursor.count()) {
            let (first, last) = *open.get_or_insert_with(|| (occurrence, cursor.start(occurrence).unwrap()));
            if refused.contains(&first) {
                cursor.retry();
                open = None;
            } else if occurrence == last {
                cursor.advance();
                made.extend(open.take());
            }
        }
        made
    }

    #[test]
    fn skip_count_every_and_span() {
        assert_eq!(ranges("skip=10,count=3,every=100", 999, &[]), [(10, 10), (110, 110), (210, 210)]);
        assert_eq!(ranges("count=all", 3, &[]), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!(ranges("span=4,count=2", 99, &[]), [(0, 3), (4, 7)]);
        assert_eq!(ranges("span=4,count=2,every=3", 99, &[]), [(0, 3), (6, 9)]);
        assert_eq!(ranges("skip=18446744073709551615,span=9", 99, &[]), []);
    }

    #[test]
    fn a_refused_start_goes_to_the_next_in_step() {
        assert_eq!(ranges("skip=1,count=2,every=5,span=2", 99, &[1]), [(6, 7), (11, 12)]);
    }

    #[test]
    fn coming_starts_are_known_before_and_inside_a_range() {
        let selection: &Selection = Box::leak(Box::new("skip=1,count=3,every=4,span=2".parse().unwrap()));
        let cursor = Cursor::new(0, &selection.selectors()[0]);
        cursor.rewind(false);
        assert_eq!(Vec::from_iter(cursor.coming_starts(false)), [1, 5, 9]);
        assert_eq!([cursor.count(), cursor.count(), cursor.start(1)], [None, Some(1), Some(2)]);
        assert_eq!(Vec::from_iter(cursor.coming_starts(true)), [3, 7]);
    }

    proptest! {
        #[test]
        fn ranges_never_overlap_and_keep_their_step(skip in 0u64..9, count in 1u64..9, every in 1u64..9, span in 1u64..9) {
            let stride = span.div_ceil(every) * every;
            let expected: Vec<_> = (0..count).map(|n| (skip + n * stride, skip + n * stride + span - 1)).collect();
            prop_assert_eq!(ranges(&format!("skip={skip},count={count},every={every},span={span}"), 500, &[]), expected);
        }
    }
}
