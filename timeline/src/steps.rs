//! Finds the training step in a rank's operations: the longest pattern that repeats, whether or not its sizes do.
//!
//! Patterns are first sought by kind, site and grouping alone. Sizes then lengthen one that only they can tell from a layer or a
//! bucket, and `evaluation` shortens one that holds many steps and an evaluation or a checkpoint.

use super::evaluation::Inside;
use super::lengthening::by_sizes;
use super::measures::{is_current, is_fixed, is_weak, time_ns, trains};
use super::operations::Operation;
use super::periods::{self, Pattern, REPEATS};
pub use super::tokens::tokens;
use super::tokens::with_sizes;
use super::{evaluation, sweeps};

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
