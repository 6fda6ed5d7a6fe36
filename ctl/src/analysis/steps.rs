//! Finds the training step in a rank's calls: the pattern that has been repeating for longest.

/// Fewer repeats than this may be chance.
const REPEATS: usize = 3;

/// A stretch of calls in which each equals the one `period` before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pattern {
    pub start: usize,
    pub end: usize,
    pub period: usize,
}

impl Pattern {
    pub fn repeats(&self) -> usize {
        (self.end - self.start) / self.period
    }

    /// Where the first step past warm-up begins. The first use of each size sets NCCL up, and DDP
    /// rebuilds its buckets after one step.
    pub fn warm(&self) -> usize {
        self.start + (REPEATS - 1) * self.period
    }
}

/// The longest pattern that ends at most `slack` calls before the last one. A job's shutdown has
/// calls of its own. Equal layers repeat too, but only the step's period explains more than a step.
pub fn find<T: PartialEq>(calls: &[T], slack: usize) -> Option<Pattern> {
    let ends = calls.len().saturating_sub(slack)..=calls.len();
    ends.filter_map(|end| ending_at(&calls[..end])).max_by_key(|pattern| pattern.end - pattern.start)
}

/// The Z algorithm, run backwards: `agree[period]` counts how far back from the end the calls equal
/// those `period` earlier.
fn ending_at<T: PartialEq>(calls: &[T]) -> Option<Pattern> {
    let (end, back) = (calls.len(), |distance: usize| &calls[calls.len() - 1 - distance]);
    let (mut agree, mut known, mut best) = (vec![0; end / REPEATS + 1], 0..0, None::<Pattern>);
    for period in 1..agree.len() {
        let mut length = if known.contains(&period) { agree[period - known.start].min(known.end - period) } else { 0 };
        while period + length < end && back(length) == back(period + length) {
            length += 1;
        }
        agree[period] = length;
        if period + length > known.end {
            known = period..period + length;
        }
        let pattern = Pattern { start: end - length - period, end, period };
        if pattern.repeats() >= REPEATS && best.is_none_or(|best| pattern.start < best.start) {
            best = Some(pattern);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn step(calls: &str) -> Option<(usize, &str)> {
        find(calls.as_bytes(), 4).map(|pattern| (pattern.start, &calls[pattern.start..][..pattern.period]))
    }

    #[test]
    fn the_step_is_found_behind_start_up_among_equal_layers_and_before_shutdown() {
        assert_eq!(step(&format!("bbbbx{}", "ggggrgrgr".repeat(3))), Some((5, "ggggrgrgr")));
        assert_eq!(step(&format!("x{}ggggg", "gggggrrr".repeat(4))), Some((1, "gggggrrr")));
        assert_eq!(step("xaaaaaaz"), Some((1, "a")));
    }

    #[test]
    fn two_repeats_are_no_pattern() {
        assert_eq!([step("abcabc"), step(""), step("aa")], [None; 3]);
    }

    proptest! {
        #[test]
        fn it_agrees_with_trying_everything(calls in proptest::collection::vec(0u8..2, 0..40)) {
            let end = calls.len();
            let all = (0..end).flat_map(|start| (1..=(end - start) / REPEATS).map(move |period| Pattern { start, end, period }));
            let mut valid = all.filter(|pattern| (pattern.start + pattern.period..end).all(|at| calls[at] == calls[at - pattern.period]));
            prop_assert_eq!(ending_at(&calls), valid.next());
        }
    }
}
