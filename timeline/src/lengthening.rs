//! Finds a training step that only its calls' sizes show, because the calls have the same *shape*: they are alike in
//! all but size.
//!
//! DDP's step is one allreduce for each bucket of gradients. By shape, that is a pattern of a single operation. The
//! search for patterns compares *tokens*, which stand for operations, so it is repeated with tokens that tell sizes
//! apart:
//!
//! ```text
//! sizes        100 2500 2500 1300   100 2500 2500 1300   ...
//! by shape     a   a    a    a      a   a    a    a      period 1
//! with sizes   a   b    b    c      a   b    b    c      period 4: the step
//! ```
//!
//! That finds nothing if most sizes follow the sequence length. One fixed size may still *mark* each step, so the
//! search is also tried with tokens that tell only this size from the rest:
//!
//! ```text
//! sizes        310 310 310 777   520 520 520 777   ...
//! with sizes   a   a   a   b     c   c   c   b     no step
//! 777 marked   a   a   a   m     a   a   a   m     period 4: the step
//! ```

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::operations::Operation;
use super::periods::{self, Pattern};
use super::thresholds::*;
use super::{measures, median, tokens};

/// A repeating pattern of operations, with the tokens in which it was found. Each of the rank's operations has a token,
/// which is a number that is equal where operations count as the same.
pub struct TokenPattern {
    pub tokens: Vec<u32>,
    pub pattern: Pattern,
}

/// Looks for a better training step than `by_shape` by comparing the sizes of the `operations` too. DDP's gradient
/// buckets, for example, look like one repeated allreduce until their sizes `9 5 2 9 5 2` show a step of three.
///
/// `by_shape` was found in `shapes`, which has a number (a "token") for each operation, equal where they differ at most
/// in size. Returns the new pattern with the tokens in which it was found, or `None` if `by_shape` should be kept.
pub fn by_sizes(by_shape: &Pattern, shapes: &[u32], operations: &[Operation]) -> Option<TokenPattern> {
    // `by_shape` is the repeating pattern of NCCL operations that was found with sizes ignored. Comparing sizes can
    // reveal a longer pattern only if, at some position (`place`) in it, the size varies from repeat to repeat.
    let size_varies_at = |place: &usize| !measures::has_fixed_size(by_shape, *place, operations);
    let varying_places: Vec<_> = (0..by_shape.period).filter(size_varies_at).collect();
    // Keep the pattern that was found with sizes ignored if none of its sizes varies. Keep it too if some of its sizes
    // are fixed while others keep changing, since it is then already a whole training step, over data of varying
    // length.
    if varying_places.is_empty() || is_step_over_varying_data(by_shape, &varying_places, operations) {
        return None;
    }

    // Give each operation a number (a "token") that is equal only for operations of the same kind and size.
    let sized_tokens = tokens::with_sizes(shapes, operations);
    // Find the calls of one kind and size that recur at regular intervals. Such a call may come once in each training
    // step, and so mark the steps even if all other sizes are random.
    let marks = likely_marks(by_shape, &varying_places, &sized_tokens);
    // The search for a repeating pattern runs on a sequence of numbers ("tokens"), one for each NCCL operation. This
    // closure yields the sequences to try. In the first, operations of different sizes have different tokens. Each
    // later one ignores sizes, except for one regularly recurring size that may mark the training steps.
    let token_sequences = || {
        let marked = marks.iter().map(|mark| with_one_mark(shapes, &sized_tokens, *mark));
        std::iter::once(sized_tokens.clone()).chain(marked)
    };
    let explains_most = |pattern: &Pattern, _: &[u32]| {
        pattern.period > by_shape.period && 100 * pattern.coverage() >= SIZED_COVERAGE_PERCENT * by_shape.coverage()
    };
    let follows_start_up = |pattern: &Pattern, tokens: &[u32]| follows_start_up(pattern, by_shape, tokens, operations);
    // As the training step, prefer a pattern that is longer than the one found with sizes ignored, and still covers
    // most of its operations. Failing that, accept a pattern that covers fewer, and may be of equal length, if the
    // operations that it leaves out are the job's start-up.
    token_sequences()
        .find_map(|tokens| longest_accepted(tokens, explains_most))
        .or_else(|| token_sequences().find_map(|tokens| longest_accepted(tokens, follows_start_up)))
}

/// Whether some calls of `pattern` have fixed sizes while others' sizes keep changing. The pattern is then a whole
/// training step over data of several lengths, and no longer pattern may replace it, even if those lengths come round
/// in a cycle.
fn is_step_over_varying_data(pattern: &Pattern, varying_places: &[usize], operations: &[Operation]) -> bool {
    // Whether the operation at the position `place` of the repeating pattern has the same size in over half of the
    // repeats. If so, its size is not taken to follow the varying length of the training data.
    let mostly_has_one_size = |place: &usize| {
        let sizes = measures::sizes_at(pattern, *place, operations);
        let usual_size = median(sizes.clone());
        let usual_count = sizes.filter(|size| Some(*size) == usual_size).count();
        2 * usual_count > pattern.starts.len()
    };
    let has_fixed_places = varying_places.len() < pattern.period;
    has_fixed_places && !varying_places.iter().all(mostly_has_one_size)
}

/// Searches `tokens` for patterns, and returns the one with the longest period among those that `accepts` lets pass.
fn longest_accepted(tokens: Vec<u32>, accepts: impl Fn(&Pattern, &[u32]) -> bool) -> Option<TokenPattern> {
    let accepted = periods::patterns(&tokens).into_iter().filter(|pattern| accepts(pattern, &tokens));
    let pattern = accepted.max_by_key(|pattern| pattern.period)?;
    Some(TokenPattern { tokens, pattern })
}

/// Returns a number for each operation, which tells just one size of call from the rest. `shapes` numbers the
/// operations with sizes ignored, and `sized_tokens` with sizes compared. The result groups operations as `shapes`
/// does, except that those whose entry in `sized_tokens` is `mark` are set apart.
fn with_one_mark(shapes: &[u32], sized_tokens: &[u32], mark: u32) -> Vec<u32> {
    shapes.iter().zip(sized_tokens).map(|(shape, sized)| 2 * shape + u32::from(*sized == mark)).collect()
}

/// The fact that one `token`, which stands for a kind and size of call, has come again after `interval` operations.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Recurrence {
    token: u32,
    interval: usize,
}

/// Returns up to `MOST_MARKS` tokens that are likeliest to come once in each training step ("marks"), best first.
///
/// `sized_tokens` has a token for each NCCL operation, which stands for its kind and size. Only the operations at
/// `varying_places`, the positions in `pattern` whose size varies, are considered. A token is the better mark the more
/// operations it spans while coming back at one interval.
fn likely_marks(pattern: &Pattern, varying_places: &[usize], sized_tokens: &[u32]) -> Vec<u32> {
    let counts = count_recurrences(pattern, varying_places, sized_tokens);
    // `counts` tells how often each kind and size of call has recurred at each interval. A call counts as regular if it
    // has come at least `FEWEST_REPEATS` times at one interval. Its first time is no recurrence, hence the `- 1`.
    let mut regular = Vec::from_iter(counts.into_iter().filter(|(_, count)| *count >= FEWEST_REPEATS - 1));
    regular.sort_by_key(|(recurrence, count)| {
        // Rank each regularly recurring call by how many operations its `count` recurrences span. The more they span,
        // the likelier it is to come once in each training step. One interval is left out, to disfavour a long interval
        // that was seen only a few times.
        let operations_spanned = recurrence.interval * (count - 1);
        (Reverse(operations_spanned), recurrence.token)
    });
    let best_first = regular.into_iter().map(|(recurrence, _)| recurrence.token);
    // A call of one kind and size (a `token`) is ranked once for each interval at which it recurs. List it only once,
    // at its best rank.
    let mut already_listed = FxHashSet::default();
    best_first.filter(|token| already_listed.insert(*token)).take(MOST_MARKS).collect()
}

/// Counts how often each token comes back after each interval, measured in NCCL operations. `tokens` has one for each
/// operation, standing for its kind and size. Each of the `places`, which are positions within `pattern`, is followed
/// separately from repeat to repeat, and the counts are added up.
///
/// Equal tokens in a row, as from equal gradient buckets, are one "burst", which counts only where it begins. With a
/// period of 1, `a a b a a b a` gives `a` twice and `b` once, each at the interval 3.
fn count_recurrences(pattern: &Pattern, places: &[usize], tokens: &[u32]) -> FxHashMap<Recurrence, usize> {
    let mut counts = FxHashMap::default();
    for place in places {
        let indices: Vec<_> = pattern.starts.iter().map(|start| start + place).collect();
        let burst_starts = indices.chunk_by(|one, next| tokens[*one] == tokens[*next]).map(|burst| burst[0]);
        let mut latest_burst_start_of = FxHashMap::default();
        for at in burst_starts {
            let token = tokens[at];
            if let Some(previous_burst_start) = latest_burst_start_of.insert(token, at) {
                *counts.entry(Recurrence { token, interval: at - previous_burst_start }).or_default() += 1;
            }
        }
    }
    counts
}

/// Whether `by_size` should replace `by_shape` as the training step, because the operations that only `by_shape` covers
/// are a long start-up. `by_shape` was found with sizes ignored, and `by_size` in `tokens`, which has a number for each
/// of the `operations` that tells sizes apart too.
///
/// A warm-up of 1,100 allreduces, each of another size, and then 5 steps of 3 buckets are all one pattern `by_shape`.
/// The steps cover little of that, but they go on to the end, and they differ from what came before.
fn follows_start_up(by_size: &Pattern, by_shape: &Pattern, tokens: &[u32], operations: &[Operation]) -> bool {
    // `by_size` is the supposed training step, found with the calls' sizes compared. All operations before its first
    // repeat are taken to be the job's start-up.
    let start_up = &tokens[..by_size.starts[0]];
    let distinct_in_start_up = FxHashSet::from_iter(start_up).len();
    // The job's start-up counts as a sweep through many message sizes, as a warm-up of NCCL can be, if nearly all its
    // operations differ from each other in kind or size.
    let start_up_is_sweep = 100 * distinct_in_start_up >= SWEEP_DISTINCT_PERCENT * start_up.len();

    // The supposed training step, `by_size`, counts as different from the job's start-up if its calls, compared by kind
    // and size, occur far less often in start-up than in its own repeats.
    let step_tokens = FxHashSet::from_iter(by_size.first_repeat(tokens));
    let seen_in_start_up = start_up.iter().filter(|token| step_tokens.contains(token)).count();
    let step_is_new = 100 * seen_in_start_up <= SEEN_IN_START_UP_PERCENT * by_size.coverage();

    let is_longer = by_size.period > by_shape.period;
    // As the training step, a pattern found with sizes compared (`by_size`) may replace an equally long one found with
    // sizes ignored (`by_shape`), if the operations before it are a start-up that sweeps through many sizes.
    let only_drops_the_sweep = by_size.period == by_shape.period && start_up_is_sweep;
    let is_better = is_longer || only_drops_the_sweep;
    let differs_from_start_up = step_is_new || start_up_is_sweep;
    // The pattern `by_size` can be the training step only if it was still repeating when the rank's known operations
    // ended (`is_current`).
    measures::is_current(by_size, operations) && is_better && differs_from_start_up
}
