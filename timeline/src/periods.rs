//! Finds the patterns that repeat in a sequence of numbers, although other numbers come between them now and then.

/// Fewer repeats in a row than this may be chance.
pub const REPEATS: usize = 3;

/// So many numbers at the end need not belong to any pattern. A job's shutdown has calls of its own.
pub const SLACK: usize = 32;

/// A word that comes again and again.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    pub period: usize,
    /// Where each of its repeats begins, from the first two in a row on.
    pub starts: Vec<usize>,
}

impl Pattern {
    /// Its repeats, by the stretches in which they follow each other with nothing between.
    pub fn runs(&self) -> impl Iterator<Item = &[usize]> {
        self.starts.chunk_by(|one, next| one + self.period == *next)
    }

    /// The numbers in its runs. A lone repeat may be chance.
    pub fn coverage(&self) -> usize {
        self.runs().filter(|run| run.len() > 1).map(|run| run.len() * self.period).sum()
    }

    /// Whether a repeat of `other` lies inside its second.
    pub fn holds(&self, other: &Pattern) -> bool {
        let is_inside = |start: &usize, its: &usize| start <= its && its + other.period <= start + self.period;
        self.starts.get(1).is_some_and(|start| other.starts.iter().any(|its| is_inside(start, its)))
    }

    pub fn end(&self) -> usize {
        self.starts.last().map_or(0, |last| last + self.period)
    }
}

/// The patterns that reach furthest back from the end, and from some places before it.
pub fn patterns(tokens: &[u32]) -> Vec<Pattern> {
    let near_the_end = [0, 1, 2, 4, 8, 16, SLACK].map(|before| tokens.len().saturating_sub(before));
    let mut found = Vec::<Pattern>::new();
    for end in near_the_end.into_iter().chain((1..12).rev().map(|part| tokens.len() * part / 12)) {
        // A run over half of the way back leaves no room for three repeats of anything longer.
        let reaches_far =
            |it: &Pattern| it.runs().any(|run| run[0] < end / 2 && end < run[run.len() - 1] + 2 * it.period);
        if found.iter().any(reaches_far) {
            continue;
        }
        let Some((start, period)) = ending_at(&tokens[..end]) else { continue };
        let pattern = repeats_of(&tokens[start..start + period], tokens);
        if !found.contains(&pattern) {
            found.push(pattern);
        }
    }
    found
}

/// For each period below `periods`, how far back from the end the numbers equal those that much earlier. This is the
/// Z algorithm, run backwards.
fn agreements(tokens: &[u32], periods: usize) -> Vec<usize> {
    let (end, mut agree, mut known) = (tokens.len(), vec![0; periods], 0..0);
    for period in 1..periods {
        let mut length = if period < known.end { agree[period - known.start].min(known.end - period) } else { 0 };
        while period + length < end && tokens[end - 1 - length] == tokens[end - 1 - period - length] {
            length += 1;
        }
        agree[period] = length;
        if period + length > known.end {
            known = period..period + length;
        }
    }
    agree
}

/// The length of the longest ending that has come before.
pub fn repeated_ending(tokens: &[u32]) -> usize {
    agreements(tokens, tokens.len()).into_iter().max().unwrap_or(0)
}

/// The start and the period of the longest stretch at the end in which each number equals the one a period before it.
fn ending_at(tokens: &[u32]) -> Option<(usize, usize)> {
    let lengths = agreements(tokens, tokens.len() / REPEATS + 1).into_iter().enumerate().skip(1);
    let repeating = lengths.filter(|(period, length)| *length >= (REPEATS - 1) * period);
    repeating.map(|(period, length)| (tokens.len() - length - period, period)).min()
}

/// The repeats of `word`, turned so that it begins where its first run does. It must come twice in a row somewhere.
pub fn repeats_of(word: &[u32], tokens: &[u32]) -> Pattern {
    let period = word.len();
    let mut first = places(word, tokens).windows(2).find(|pair| pair[0] + period == pair[1]).map_or(0, |pair| pair[0]);
    while first > 0 && tokens[first - 1] == tokens[first - 1 + period] {
        first -= 1;
    }
    let starts = places(&tokens[first..first + period], &tokens[first..]);
    Pattern { period, starts: starts.into_iter().map(|start| first + start).collect() }
}

/// Where `word` begins, each time after the end of the last, by the algorithm of Knuth, Morris and Pratt.
fn places(word: &[u32], tokens: &[u32]) -> Vec<usize> {
    // For each start of the word, the longest shorter one that also ends it.
    let mut borders = vec![0; word.len()];
    let extend = |borders: &[usize], mut matched: usize, token: u32| {
        while matched > 0 && word[matched] != token {
            matched = borders[matched - 1];
        }
        matched + usize::from(word[matched] == token)
    };
    for at in 1..word.len() {
        borders[at] = extend(&borders, borders[at - 1], word[at]);
    }
    let (mut starts, mut matched) = (Vec::new(), 0);
    for (at, token) in tokens.iter().enumerate() {
        matched = extend(&borders, matched, *token);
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
            let all = (0..end).flat_map(|start| (1..=(end - start) / REPEATS).map(move |period| (start, period)));
            let mut valid = all.filter(|(start, period)| (start + period..end).all(|at| tokens[at] == tokens[at - period]));
            prop_assert_eq!(ending_at(&tokens), valid.next());
        }
    }
}
