//! Lengthens a pattern by its sizes.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::measures::{is_current, is_fixed, sizes_at};
use super::median;
use super::operations::Operation;
use super::periods::{self, Pattern, REPEATS};
use super::tokens::with_sizes;

/// A longer pattern that the sizes of `by_shape` show, with its tokens. DDP's buckets, for one, differ in size alone.
///
/// A pattern that has fixed sizes beside others that go round is a step over data of several lengths, and stays as it is.
pub fn by_sizes(by_shape: &Pattern, shapes: &[u32], operations: &[Operation]) -> Option<(Vec<u32>, Pattern)> {
    let varying: Vec<_> = (0..by_shape.period).filter(|place| !is_fixed(by_shape, *place, operations)).collect();
    let is_mostly_fixed = |place: &usize| {
        let sizes = sizes_at(by_shape, *place, operations);
        let usual = median(sizes.clone());
        2 * sizes.filter(|size| Some(*size) == usual).count() > by_shape.starts.len()
    };
    if varying.is_empty() || (varying.len() < by_shape.period && !varying.iter().all(is_mostly_fixed)) {
        return None;
    }
    let sized = with_sizes(shapes, operations);
    let marked =
        |mark: u32| shapes.iter().zip(&sized).map(|(shape, token)| 2 * shape + u32::from(*token == mark)).collect();
    let longest = |tokens: Vec<u32>, is_sound: &dyn Fn(&Pattern, &[u32]) -> bool| {
        let longest =
            periods::patterns(&tokens).into_iter().filter(|it| is_sound(it, &tokens)).max_by_key(|it| it.period)?;
        Some((tokens, longest))
    };
    let explains_most =
        |it: &Pattern, _: &[u32]| it.period > by_shape.period && 10 * it.coverage() >= 6 * by_shape.coverage();
    let marks = marks(by_shape, &varying, &sized);
    let trials = || std::iter::once(sized.clone()).chain(marks.iter().map(|mark| marked(*mark)));
    trials().find_map(|tokens| longest(tokens, &explains_most)).or_else(|| {
        trials().find_map(|tokens| longest(tokens, &|it, tokens| follows_start_up(it, by_shape, tokens, operations)))
    })
}

/// Where most sizes vary, one that is fixed may still mark each step. These are the tokens at the `varying` places that
/// come back at one interval for longest.
fn marks(pattern: &Pattern, varying: &[usize], sized: &[u32]) -> Vec<u32> {
    const MOST: usize = 3;
    let mut intervals = FxHashMap::<(u32, usize), usize>::default();
    for place in varying {
        let column: Vec<_> = pattern.starts.iter().map(|start| start + place).collect();
        let mut latest = FxHashMap::default();
        for at in column.chunk_by(|one, next| sized[*one] == sized[*next]).map(|burst| burst[0]) {
            if let Some(before) = latest.insert(sized[at], at) {
                *intervals.entry((sized[at], at - before)).or_default() += 1;
            }
        }
    }
    let mut regular = Vec::from_iter(intervals.into_iter().filter(|(_, count)| *count >= REPEATS - 1));
    regular.sort_by_key(|((token, interval), count)| (Reverse(interval * (count - 1)), *token));
    let mut known = FxHashSet::default();
    regular.into_iter().map(|((token, _), _)| token).filter(|token| known.insert(*token)).take(MOST).collect()
}

/// Whether `pattern` ends the operations, and is like `by_shape` only because a start-up of many sizes is.
fn follows_start_up(pattern: &Pattern, by_shape: &Pattern, tokens: &[u32], operations: &[Operation]) -> bool {
    let (before, word) = (&tokens[..pattern.starts[0]], &tokens[pattern.starts[0]..][..pattern.period]);
    let distinct: FxHashSet<_> = before.iter().collect();
    let is_sweep = 10 * distinct.len() >= 9 * before.len();
    let word: FxHashSet<_> = word.iter().collect();
    let is_new = 4 * before.iter().filter(|token| word.contains(token)).count() <= pattern.coverage();
    let is_more = pattern.period > by_shape.period || (pattern.period == by_shape.period && is_sweep);
    is_current(pattern, operations) && is_more && (is_new || is_sweep)
}
