//! Finds the patterns that repeat in a sequence of tokens, although other tokens come between the repeats now and then.
//!
//! A token is a number that stands for an operation. A *word* is a few tokens in a row, a *repeat* is one occurrence of
//! a word, and a *run* is repeats with nothing between them. With letters for tokens:
//!
//! ```text
//! index     0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20
//! token     x y a b a b a b a b z  a  b  a  b  a  b  z  z  a  b
//! repeats       |-| |-| |-| |-|    |--|  |--|  |--|        |--|
//! runs          |-------------|    |--------------|        |--|
//! ```
//!
//! 1. Cut the sequence off at some end, and find the longest stretch before that end which is one word three times or
//!    more. Cut off before index 17, that is `ababab`, so the word is `ab`.
//! 2. Find all repeats of the word in the whole sequence. They are the pattern: period 2, at 2, 4, 6, 8, 11, 13, 15,
//!    19.
//! 3. Do the same at other ends, since the last tokens may be a shutdown or an evaluation.
//!
//! Trying every period at every place would take quadratic time, and the library searches inside the job. Steps 1 and 2
//! take linear time, and there are at most 18 ends.

use std::ops::Range;

use super::thresholds::{CUTS_NEAR_THE_END, FEWEST_REPEATS, SEARCHED_PARTS};

/// Where one short sequence of tokens repeats within a long one. A token is a number that stands for an NCCL operation.
/// Other tokens may come between the repeats.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// The number of tokens, and so of NCCL operations, in one repeat of the pattern.
    pub period: usize,
    /// The index at which each repeat of the pattern begins. Isolated repeats before the first two back-to-back ones
    /// are left out.
    pub starts: Vec<usize>,
}

impl Pattern {
    /// Returns the starts of the repeats, grouped into runs. In a run, repeats follow each other with nothing between.
    pub fn runs(&self) -> impl Iterator<Item = &[usize]> {
        self.starts.chunk_by(|one, next| one + self.period == *next)
    }

    /// Returns the range of indices of each repeat that another repeat follows at once. So each range's end is the
    /// index at which the next repeat starts.
    pub(crate) fn followed_repeats(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs().flat_map(|run| run.windows(2)).map(|pair| pair[0]..pair[1])
    }

    /// Returns the part of `items` that the pattern's first repeat covers. `items` is the sequence that was searched,
    /// or the NCCL operations that it stands for.
    pub(crate) fn first_repeat<'a, T>(&self, items: &'a [T]) -> &'a [T] {
        &items[self.starts[0]..][..self.period]
    }

    /// Counts the operations that the pattern covers with two or more repeats back to back. An isolated repeat may be
    /// chance, and does not count.
    pub fn coverage(&self) -> usize {
        self.runs().filter(|run| run.len() > 1).map(|run| run.len() * self.period).sum()
    }

    /// Whether a repeat of `inner` lies inside this pattern's second repeat, as a model's layer lies inside a training
    /// step.
    pub fn holds(&self, inner: &Pattern) -> bool {
        let Some(&start) = self.starts.get(1) else { return false };
        let end = start + self.period;
        inner.starts.iter().any(|&inner_start| start <= inner_start && inner_start + inner.period <= end)
    }

    /// Returns the index just past the pattern's last repeat.
    pub fn end(&self) -> usize {
        self.starts.last().map_or(0, |last| last + self.period)
    }

    /// Whether one unbroken run of this pattern's repeats starts before the index `end / 2`, and reaches `end` or stops
    /// less than one `period` short of it. With a period of 10, repeats over `40..95` would do for an `end` of 100.
    ///
    /// The caller then skips its search for a longer pattern that ends at `end`. That needs three repeats, so its last
    /// one would lie in the second half, and hold nothing but repeats of this pattern.
    fn fills_half_before(&self, end: usize) -> bool {
        self.runs().any(|starts_in_run| {
            let run_end = starts_in_run[starts_in_run.len() - 1] + self.period;
            starts_in_run[0] < end / 2 && end < run_end + self.period
        })
    }
}

/// Returns the patterns that repeat in `tokens`. The sequence is cut off at each of several points, and each cut gives
/// the pattern whose back-to-back repeats reach furthest back from it.
///
/// A token is a number that stands for an NCCL operation.
pub fn patterns(tokens: &[u32]) -> Vec<Pattern> {
    // A repeating pattern is sought backwards from each of several end points in `tokens`. End points shortly before
    // the last token skip the calls of a job's shutdown. Evenly spaced earlier ones skip a long evaluation or
    // checkpoint.
    let late_ends = CUTS_NEAR_THE_END.map(|cut| tokens.len().saturating_sub(cut));
    let earlier_ends = (1..SEARCHED_PARTS).rev().map(|part| tokens.len() * part / SEARCHED_PARTS);
    let mut found = Vec::<Pattern>::new();
    for end in late_ends.into_iter().chain(earlier_ends) {
        // Do not search backwards from `end` if the repeats of a pattern found earlier fill the second half of
        // `tokens[..end]`. A longer pattern that ended there would have no room to repeat.
        if found.iter().any(|pattern| pattern.fills_half_before(end)) {
            continue;
        }
        let Some(ending) = periodic_ending(&tokens[..end]) else { continue };
        // Take one repeat of the block of tokens that repeats up to `end`, in order to find all its repeats in the
        // whole sequence.
        let word = &tokens[ending.start..][..ending.period];
        let pattern = repeats_of(word, tokens);
        if !found.contains(&pattern) {
            found.push(pattern);
        }
    }
    found
}

/// Returns the length of the longest ending of `tokens` that also occurs earlier in them. In `abcxabc`, that is 3.
pub fn repeated_ending(tokens: &[u32]) -> usize {
    matches_by_shift(tokens, tokens.len()).into_iter().max().unwrap_or(0)
}

/// The tail of a sequence, from the index `start`, that repeats with this `period`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PeriodicEnding {
    start: usize,
    period: usize,
}

/// Finds the longest suffix of `tokens` that is at least [`FEWEST_REPEATS`] repeats of one block, with the shortest
/// such block. In `xyababab`, it starts at 2 and has the period 2.
fn periodic_ending(tokens: &[u32]) -> Option<PeriodicEnding> {
    let longest_period = tokens.len() / FEWEST_REPEATS;
    let matches = matches_by_shift(tokens, longest_period + 1);
    (1..=longest_period)
        .filter(|&period| matches[period] >= (FEWEST_REPEATS - 1) * period)
        // `matches[period]` counts how many tokens at the end of the sequence equal the token `period` places earlier.
        // Those cover every repeat but the first, so the repeating suffix starts one period before them.
        .map(|period| PeriodicEnding { start: tokens.len() - matches[period] - period, period })
        // A `PeriodicEnding` compares by `start` and then by `period`. So the least is the longest repeating suffix,
        // with the shortest period that fits it.
        .min()
}

/// Counts, for each shift from 1 to below `shift_limit`, how many of the last tokens equal the token that many places
/// earlier. The result is indexed by the shift. This is the Z algorithm run backwards, which takes linear time.
///
/// ```text
/// tokens         x a b a b a b
/// shifted by 1     x a b a b a     0 match at the end
/// shifted by 2       x a b a b     4 match
/// shifted by 4           x a b     2 match
/// ```
fn matches_by_shift(tokens: &[u32], shift_limit: usize) -> Vec<usize> {
    let from_the_end = |distance: usize| tokens[tokens.len() - 1 - distance];
    let mut matches = vec![0; shift_limit];
    // Of the slices of `tokens` that have been found to equal a suffix, this is the one that reaches furthest back (the
    // Z algorithm's "box"). Its bounds are distances from the end of `tokens`.
    let mut z_box = 0..0;
    for shift in 1..shift_limit {
        // Start from the number of tokens that are already known to match at this `shift`. The slice `z_box` equals a
        // suffix of `tokens`, so a shift that falls inside it can reuse the result of the corresponding smaller shift,
        // as far as the slice reaches.
        let mut length = if shift < z_box.end { matches[shift - z_box.start].min(z_box.end - shift) } else { 0 };
        while shift + length < tokens.len() && from_the_end(length) == from_the_end(shift + length) {
            length += 1;
        }
        matches[shift] = length;
        if shift + length > z_box.end {
            z_box = shift..shift + length;
        }
    }
    matches
}

/// Finds where the short sequence `word` repeats in `tokens`. It must come twice in a row somewhere.
///
/// The word may have been cut from the middle of a training step, so it is first rotated to begin where its first
/// back-to-back repeats do. In `xabcabcabc`, the word `cab` becomes `abc`, with repeats at 1, 4 and 7.
pub fn repeats_of(word: &[u32], tokens: &[u32]) -> Pattern {
    let period = word.len();
    let unrotated_starts = occurrences(word, tokens);
    let first_two_in_a_row = unrotated_starts.windows(2).find(|pair| pair[0] + period == pair[1]);
    let mut run_start = first_two_in_a_row.map_or(0, |pair| pair[0]);
    // `word` may begin in the middle of the block of tokens that repeats. To find where the repetition really begins,
    // move back for as long as each token equals the one that comes a period later.
    while run_start > 0 && tokens[run_start - 1] == tokens[run_start - 1 + period] {
        run_start -= 1;
    }
    let rotated_word = &tokens[run_start..][..period];
    let offsets = occurrences(rotated_word, &tokens[run_start..]);
    Pattern { period, starts: offsets.into_iter().map(|offset| run_start + offset).collect() }
}

/// Returns the indices at which `word` occurs in `tokens`, without overlaps: `aba` occurs in `abababa` at 0 and 4.
/// This is the algorithm of Knuth, Morris and Pratt, which takes linear time.
fn occurrences(word: &[u32], tokens: &[u32]) -> Vec<usize> {
    // This is the failure function of Knuth, Morris and Pratt: `borders[at]` is the length of the longest proper prefix
    // of `word[..=at]` that is also its suffix. After a mismatch, that much of `word` is still matched.
    let mut borders = vec![0; word.len()];
    // Returns the length of the prefix of `word` that is matched after reading `token`, if that length was `matched`
    // before.
    let advance = |borders: &[usize], mut matched: usize, token: u32| {
        while matched > 0 && word[matched] != token {
            matched = borders[matched - 1];
        }
        matched + usize::from(word[matched] == token)
    };
    for at in 1..word.len() {
        borders[at] = advance(&borders, borders[at - 1], word[at]);
    }

    let mut starts = Vec::new();
    let mut matched = 0;
    for (at, token) in tokens.iter().enumerate() {
        matched = advance(&borders, matched, *token);
        if matched == word.len() {
            starts.push(at + 1 - matched);
            matched = 0;
        }
    }
    starts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_pattern_is_followed_through_interruptions() {
        let tokens: Vec<_> = "xyababababzabababzzab".bytes().map(u32::from).collect();
        assert_eq!(patterns(&tokens), [Pattern { period: 2, starts: vec![2, 4, 6, 8, 11, 13, 15, 19] }]);
    }

    proptest! {
        #[test]
        fn the_longest_stretch_is_the_one_that_trying_everything_finds(tokens in proptest::collection::vec(0u32..2, 0..40)) {
            let end = tokens.len();
            let all = (0..end).flat_map(|start| (1..=(end - start) / FEWEST_REPEATS).map(move |period| (start, period)));
            let mut valid = all.filter(|(start, period)| (start + period..end).all(|at| tokens[at] == tokens[at - period]));
            let expected = valid.next().map(|(start, period)| PeriodicEnding { start, period });
            prop_assert_eq!(periodic_ending(&tokens), expected);
        }
    }
}
