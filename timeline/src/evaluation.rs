//! Tells many steps and then an evaluation or a checkpoint from many micro-batches and then the optimizer.
//!
//! Both are a shorter pattern several times over, and then something else. The longer pattern counts as the step
//! unless there is a sign that the shorter one is complete in itself.

use std::collections::HashSet;

use super::measures;
use super::operations::Operation;
use super::periods::{self, Pattern};
use rangeshim_protocol::Op;

/// Evaluations and checkpoints are at least so many steps apart, and take less than this part of the operations.
const FEWEST_STEPS: usize = 4;
const LARGEST_PART: f64 = 0.25;
/// They may take this much beside steps that reduce both gradients and a loss, which no model's layers do.
const LARGEST_PART_BESIDE_A_LOSS: f64 = 0.6;
/// With so many repeats, a pattern that reduces a loss or a norm of its own is taken for a step.
const STEPS_WITH_A_LOSS: usize = 8;
/// Few jobs accumulate over so many micro-batches, and then pause.
const STEPS_BEFORE_A_PAUSE: usize = 100;
/// A pattern that is over this soon, and comes so often, is a layer.
const LAYER_NS: u64 = 1_000_000;
const LAYERS: usize = 200;

/// What a pattern is, most of whose operations are those of a shorter one.
pub enum Inside {
    Step(Pattern),
    /// So many, and then calls that reduce no gradients: a logger's or a checkpoint's, or else an optimizer's.
    StepsOrMicroBatches(usize),
}

/// The step, if `outer` is many of them and something that happens only now and then.
pub fn step_inside(outer: &Pattern, tokens: &[u32], operations: &[Operation]) -> Option<Inside> {
    let start = *outer.starts.get(1)?;
    let (word, once) = (&tokens[start..][..outer.period], &operations[start..][..outer.period]);
    let is_most = |it: &Pattern| {
        let own = &once[it.starts[0]..][..it.period];
        let is_whole = it.starts.len() >= STEPS_WITH_A_LOSS
            && own.iter().any(Operation::reduces_scalars)
            && own.iter().any(Operation::reduces_tensors);
        let largest = if is_whole { LARGEST_PART_BESIDE_A_LOSS } else { LARGEST_PART };
        it.coverage() as f64 >= (1.0 - largest) * outer.period as f64
    };
    let inner = periods::patterns(word).into_iter().filter(is_most).max_by_key(|it| it.period)?;
    let (step, repeats) = (&once[inner.starts[0]..][..inner.period], inner.starts.len());
    let step_ns = measures::time_ns(&inner, once)?;
    let trains = step.iter().any(|it| it.reduces_tensors() || it.call.op == Op::AllToAllV);
    if step.len() < 2 || repeats < FEWEST_STEPS || !trains || (repeats >= LAYERS && step_ns < LAYER_NS) {
        return None;
    }

    let kinds: HashSet<_> = step.iter().map(|it| (it.kind, it.reduces_scalars())).collect();
    let new: Vec<_> = once.iter().filter(|it| !kinds.contains(&(it.kind, it.reduces_scalars()))).collect();
    let synchronises_gradients = new.iter().any(|it| it.reduces_tensors());
    // A pipeline fills and drains with transfers like those of its steady state.
    let is_pipeline = step.iter().any(|it| it.call.op.is_point_to_point());
    let repeated = once.len() - repeats * step.len() - new.len();
    let has_forward_passes = !is_pipeline && repeated >= step.len();
    let has_loss =
        repeats >= STEPS_WITH_A_LOSS && step.iter().any(Operation::reduces_scalars) && !(is_pipeline && new.is_empty());
    let rest_ns = measures::time_ns(outer, operations)?.saturating_sub(repeats as u64 * step_ns);
    let pauses = repeats >= STEPS_BEFORE_A_PAUSE && rest_ns > 10 * step_ns && !is_pipeline;
    let is_step = !synchronises_gradients && (has_forward_passes || has_loss || pauses);
    if is_step {
        return Some(Inside::Step(periods::repeats_of(&word[inner.starts[0]..][..inner.period], tokens)));
    }
    let is_doubtful = repeats >= STEPS_WITH_A_LOSS && !synchronises_gradients && !is_pipeline;
    is_doubtful.then_some(Inside::StepsOrMicroBatches(repeats))
}
