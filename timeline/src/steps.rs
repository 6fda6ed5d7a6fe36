//! Finds the training step in a rank's operations: the longest pattern that repeats, whether or not its sizes do.
//!
//! Patterns are first sought by kind, site and grouping alone. Sizes then lengthen one that only they can tell from a layer or a
//! bucket, and `evaluation` shortens one that holds many steps and an evaluation or a checkpoint.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

use super::evaluation::Inside;
use super::operations::Operation;
use super::periods::{self, Pattern, REPEATS, SLACK};
use super::{evaluation, median, sweeps};
use rangeshim_protocol::Op;

/// The most calls or operations that are searched at once, and the longest step that is sure to be found among them.
pub const WINDOW: usize = 1 << 18;
pub const LONGEST: usize = 40_000;

/// A pattern that has been interrupted so often, and is part of nothing longer, is a step with irregular pauses.
const IRREGULAR_RUNS: usize = 6;

/// Fewer operations of one kind and of several sizes are only a list of them.
const LONE_REPEATS: usize = 16;

#[derive(Clone, Debug)]
pub struct Step {
    pub pattern: Pattern,
    /// Whether the rank was still repeating it at the end.
    pub is_current: bool,
    /// Whether it says little: it is a single operation, or none of its sizes is fixed, or it only moves data, as
    /// loading a model does.
    pub is_weak: bool,
    /// Whether something else has come between its repeats that may yet prove regular, as an optimizer's step does
    /// between micro-batches.
    pub may_be_part: bool,
    /// How many micro-batches it was taken to hold, where each might as well be a step.
    pub doubtful_parts: Option<usize>,
}

impl Step {
    pub fn length(&self) -> usize {
        self.pattern.period
    }

    pub fn repeats(&self) -> usize {
        self.pattern.starts.len()
    }

    /// Where the first step past warm-up begins. The first use of each size sets NCCL up, and DDP rebuilds its buckets
    /// after one step.
    pub fn warm(&self) -> usize {
        let starts = &self.pattern.starts;
        starts[(REPEATS - 1).min(starts.len() - 1)]
    }

    /// The step that is so many of this one in a row.
    pub(super) fn times(self, times: usize) -> Option<Step> {
        let starts: Vec<_> =
            self.pattern.runs().flat_map(|run| run.chunks_exact(times)).map(|steps| steps[0]).collect();
        let period = self.length().saturating_mul(times);
        (starts.len() > 1).then_some(Step { pattern: Pattern { period, starts }, ..self })
    }

    pub fn time_ns(&self, operations: &[Operation]) -> Option<u64> {
        time_ns(&self.pattern, operations)
    }
}

/// The median time from one repeat to the next, where nothing comes between.
pub(super) fn time_ns(pattern: &Pattern, operations: &[Operation]) -> Option<u64> {
    let pairs = pattern.runs().flat_map(|run| run.windows(2));
    median(pairs.filter_map(|pair| operations[pair[1]].time.checked_sub(operations[pair[0]].time)))
}

/// The sizes at one place of a pattern. The first repeat is left out, since frameworks adapt after it.
pub(super) fn sizes_at<'a>(
    pattern: &'a Pattern,
    place: usize,
    operations: &'a [Operation],
) -> impl Iterator<Item = Option<u64>> + Clone + 'a {
    pattern.starts.iter().skip(1).map(move |start| operations[start + place].call.size)
}

pub fn find(operations: &[Operation]) -> Option<Step> {
    let shapes = tokens(operations.iter().map(|it| (it.kind, it.site, it.joins_group, it.reduces_scalars())));
    let patterns = periods::patterns(&shapes);
    let (_, best) =
        patterns.iter().map(|it| (score(it, operations), it)).max_by(|one, other| one.0.total_cmp(&other.0))?;
    // An evaluation adds to a layer's repeats and not to the step's, so the step need not have the best score.
    let around = patterns.iter().filter(|it| it.holds(best) && 2 * it.coverage() >= best.coverage());
    let by_shape = around.max_by_key(|it| it.period).unwrap_or(best).clone();
    if sweeps::is_benchmark(&operations[by_shape.starts[0]..by_shape.end()]) {
        return None;
    }
    let (tokens, longest) = by_sizes(&by_shape, &shapes, operations).unwrap_or((shapes, by_shape));
    // Buckets that differ in size alone make no shorter pattern until their sizes count.
    let inner = evaluation::step_inside(&longest, &tokens, operations)
        .or_else(|| evaluation::step_inside(&longest, &with_sizes(&tokens, operations), operations));
    let runs: Vec<_> = longest.runs().map(<[usize]>::len).collect();
    let (last, earlier) = runs.split_last()?;
    let may_be_part = runs.len() < IRREGULAR_RUNS && earlier.iter().any(|run| *last < 2 * run);
    let is_current = is_current(&longest, operations);
    let (pattern, doubtful_parts) = match inner {
        Some(Inside::Step(step)) => (step, None),
        Some(Inside::StepsOrMicroBatches(count)) => (longest, Some(count)),
        None => (longest, None),
    };
    let is_most = 2 * pattern.coverage() >= pattern.end() - pattern.starts.first()?;
    let is_chance = pattern.period == 1 && pattern.starts.len() < LONE_REPEATS && !is_fixed(&pattern, 0, operations);
    let is_weak = is_weak(&pattern, operations) || !trains(&pattern, operations);
    (is_most && !is_chance).then_some(Step { pattern, is_current, is_weak, may_be_part, doubtful_parts })
}

/// A number for each key, which is equal for equal keys.
pub fn tokens<Key: Hash + Eq + Copy>(keys: impl Iterator<Item = Key>) -> Vec<u32> {
    let mut known = FxHashMap::default();
    let token = |key| {
        let next = known.len() as u32;
        *known.entry(key).or_insert(next)
    };
    keys.map(token).collect()
}

fn with_sizes(shapes: &[u32], operations: &[Operation]) -> Vec<u32> {
    tokens(shapes.iter().zip(operations).map(|(shape, it)| (shape, it.call.size)))
}

fn is_current(pattern: &Pattern, operations: &[Operation]) -> bool {
    operations.len() - pattern.end() <= pattern.period + SLACK
}

fn is_fixed(pattern: &Pattern, place: usize, operations: &[Operation]) -> bool {
    let mut sizes = sizes_at(pattern, place, operations);
    sizes.next().is_none_or(|first| sizes.all(|size| size == first))
}

fn is_weak(pattern: &Pattern, operations: &[Operation]) -> bool {
    pattern.period == 1 || !(0..pattern.period).any(|place| is_fixed(pattern, place, operations))
}

fn trains(pattern: &Pattern, operations: &[Operation]) -> bool {
    let trains = |it: &Operation| it.reduces_tensors() || it.call.op.is_point_to_point() || it.call.op == Op::AllToAllV;
    operations[pattern.starts[0]..][..pattern.period].iter().any(trains)
}

/// How well a pattern stands for the job. Loading a model, warming NCCL up and saving a checkpoint repeat too, and can
/// take more calls than a short job's steps. But they are over sooner, are plainer, or only move data.
fn score(pattern: &Pattern, operations: &[Operation]) -> f64 {
    let by_age = match (is_current(pattern, operations), is_weak(pattern, operations)) {
        (true, _) => 1.0,
        (false, false) => 0.25,
        (false, true) => 0.002,
    };
    pattern.coverage() as f64 * by_age * if trains(pattern, operations) { 1.0 } else { 0.05 }
}

/// A longer pattern that the sizes of `by_shape` show, with its tokens. DDP's buckets, for one, differ in size alone.
///
/// A pattern that has fixed sizes beside others that go round is a step over data of several lengths, and stays as it is.
fn by_sizes(by_shape: &Pattern, shapes: &[u32], operations: &[Operation]) -> Option<(Vec<u32>, Pattern)> {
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
