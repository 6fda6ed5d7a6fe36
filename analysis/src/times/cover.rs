//! Answers how much of any stretch of time some intervals cover, counting each moment once.

use std::ops::Range;

/// Intervals that do not touch, in order. Each comes with the time that all the earlier ones cover.
#[derive(Clone, Default)]
pub struct Cover(Vec<(Range<i64>, u64)>);

impl Cover {
    /// Sorts `intervals`, and merges those that overlap or touch.
    pub fn of(intervals: impl Iterator<Item = Range<i64>>) -> Cover {
        let mut sorted = Vec::from_iter(intervals.filter(|interval| !interval.is_empty()));
        let mut merged = Cover::default();
        sorted.sort_by_key(|interval| interval.start);
        for next in sorted {
            match merged.0.last_mut() {
                Some((last, _)) if next.start <= last.end => last.end = last.end.max(next.end),
                last => {
                    // Each merged interval is stored with the total length of all earlier ones, for quick look-ups.
                    let before = last.map_or(0, |(last, before)| *before + last.end.abs_diff(last.start));
                    merged.0.push((next, before));
                }
            }
        }
        merged
    }

    /// How much of all the time before `time` the intervals cover.
    fn before(&self, time: i64) -> u64 {
        let begun = &self.0[..self.0.partition_point(|(interval, _)| interval.start < time)];
        begun.last().map_or(0, |(interval, before)| before + interval.end.min(time).abs_diff(interval.start))
    }

    pub fn contains(&self, time: i64) -> bool {
        self.within(&(time..time.saturating_add(1))) != 0
    }

    /// How much of `range` the intervals cover.
    pub fn within(&self, range: &Range<i64>) -> u64 {
        self.before(range.end).saturating_sub(self.before(range.start))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn it_counts_each_covered_moment_once(pairs in prop::collection::vec((-20i64..20, -20i64..20), 0..8), from in -25i64..25, to in -25i64..25) {
            let expected = (from..to).filter(|time| pairs.iter().any(|(start, end)| (start..end).contains(&time))).count();
            let cover = super::Cover::of(pairs.iter().map(|(start, end)| *start..*end));
            prop_assert_eq!(cover.within(&(from..to)), expected as u64);
        }
    }
}
