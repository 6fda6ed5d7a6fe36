//! Tells many steps and then an evaluation or a checkpoint from many micro-batches and then the optimizer.
//!
//! Both are an *inner* pattern several times over and then some other calls, the *rest*. Together those make an *outer*
//! pattern that repeats. The outer pattern counts as the step, unless there is a sign that the inner one is complete in
//! itself. With `g` for an allgather, `r` for a reducescatter, `A` for an allreduce of gradients, `a` for one of a
//! loss, and `b` for a broadcast:
//!
//! ```text
//! inner pattern   rest            the step   because
//! (g g r) x 10    A               outer      the rest synchronises gradients, so it ends an accumulation
//! (g g r) x 10    g g g g         inner      the rest repeats the forward pass, so it is an evaluation
//! (g r a) x 10    b               inner      each repeat reduces a loss of its own
//! (g r) x 100     b, and a wait   inner      few jobs accumulate for so long and then pause
//! (g r) x 10      a               in doubt   the rest may be a logger's call, or an optimizer's gradient norm
//! ```

use std::collections::HashSet;

use rangeshim_protocol::Op;

use super::measures;
use super::operations::Operation;
use super::periods::{self, Pattern};
use super::thresholds::*;

/// The verdict on a short pattern whose repeats make up most of a longer one.
pub enum InnerPattern {
    /// The short pattern is the step. Holds its repeats among all the rank's operations.
    Step(Pattern),
    /// The short pattern comes `repeats` times, and then come calls that reduce no gradients. Those may be a logger's
    /// or a checkpoint's after steps, or an optimizer's after micro-batches.
    StepOrMicroBatch { repeats: usize },
}

/// Decides whether the pattern `outer` is really many shorter steps and something occasional, such as an evaluation.
/// Returns `None` if nothing suggests so. `tokens` has a token for each of the `operations`.
pub fn step_inside(outer: &Pattern, tokens: &[u32], operations: &[Operation]) -> Option<InnerPattern> {
    // The second repeat is examined, since frameworks adapt after the first.
    let start = *outer.starts.get(1)?;
    let outer_tokens = &tokens[start..][..outer.period];
    let outer_operations = &operations[start..][..outer.period];

    let candidates = periods::patterns(outer_tokens).into_iter().filter(|inner| fills_most(inner, outer_operations));
    let inner = candidates.max_by_key(|inner| inner.period)?;
    let inner_ns = measures::time_ns(&inner, outer_operations)?;
    if !could_be_step(&inner, inner_ns, outer_operations) {
        return None;
    }

    let outer_ns = measures::time_ns(outer, operations)?;
    let nesting = Nesting::new(&inner, outer_operations);
    if nesting.rest_synchronises_gradients() {
        None
    } else if nesting.rest_repeats_forward_pass() || nesting.inner_reduces_loss() || nesting.pauses(inner_ns, outer_ns)
    {
        Some(InnerPattern::Step(periods::repeats_of(inner.first_repeat(outer_tokens), tokens)))
    } else if nesting.repeats >= MANY_INNER_REPEATS && !nesting.is_pipeline {
        Some(InnerPattern::StepOrMicroBatch { repeats: nesting.repeats })
    } else {
        None
    }
}

/// Whether the repeats of `inner` leave no more of `outer_operations` uncovered than an evaluation could take.
fn fills_most(inner: &Pattern, outer_operations: &[Operation]) -> bool {
    let one_repeat = inner.first_repeat(outer_operations);
    let looks_like_whole_step = inner.starts.len() >= MANY_INNER_REPEATS
        && one_repeat.iter().any(Operation::reduces_scalars)
        && one_repeat.iter().any(Operation::reduces_tensors);
    let evaluation_share =
        if looks_like_whole_step { LARGEST_EVALUATION_SHARE_BESIDE_A_LOSS } else { LARGEST_EVALUATION_SHARE };
    inner.coverage() as f64 >= (1.0 - evaluation_share) * outer_operations.len() as f64
}

/// Whether `inner`, a pattern among `outer_operations` that takes `inner_ns` for each repeat, could be a training step
/// at all. It must have several operations, repeat often enough, do a model's work, and not be as quick as a layer.
fn could_be_step(inner: &Pattern, inner_ns: u64, outer_operations: &[Operation]) -> bool {
    let repeats = inner.starts.len();
    let one_repeat = inner.first_repeat(outer_operations);
    let trains = one_repeat.iter().any(|it| it.reduces_tensors() || it.call.op == Op::AllToAllV);
    let is_layer = repeats >= MANY_LAYERS && inner_ns < LAYER_NS;
    one_repeat.len() > 1 && repeats >= FEWEST_STEPS_BETWEEN_EVALUATIONS && trains && !is_layer
}

/// One repeat of an outer pattern, split into the repeats of an inner pattern and the rest of its operations.
struct Nesting<'a> {
    /// The operations of one repeat of the inner pattern.
    inner: &'a [Operation],
    /// How often the inner pattern repeats within one repeat of the outer pattern.
    repeats: usize,
    /// The outer pattern's operations of kinds that the inner pattern never makes.
    new_in_rest: Vec<&'a Operation>,
    /// How many operations lie outside the inner pattern's repeats, although it makes operations of their kinds.
    familiar_in_rest: usize,
    /// Whether the inner pattern sends or receives, as a pipeline's stage does.
    is_pipeline: bool,
}

impl<'a> Nesting<'a> {
    /// Splits `outer_operations`, which are one repeat of the outer pattern, by the `inner_pattern` found among them.
    fn new(inner_pattern: &Pattern, outer_operations: &'a [Operation]) -> Nesting<'a> {
        let inner = inner_pattern.first_repeat(outer_operations);
        let repeats = inner_pattern.starts.len();
        let kind_of = |operation: &Operation| (operation.kind, operation.reduces_scalars());
        let inner_kinds: HashSet<_> = inner.iter().map(kind_of).collect();
        let new_in_rest: Vec<_> = outer_operations.iter().filter(|it| !inner_kinds.contains(&kind_of(it))).collect();
        let familiar_in_rest = outer_operations.len() - repeats * inner.len() - new_in_rest.len();
        let is_pipeline = inner.iter().any(|it| it.call.op.is_point_to_point());
        Nesting { inner, repeats, new_in_rest, familiar_in_rest, is_pipeline }
    }

    /// Whether the calls after the inner repeats reduce tensors in a way of their own, as ends a gradient accumulation.
    fn rest_synchronises_gradients(&self) -> bool {
        self.new_in_rest.iter().any(|it| it.reduces_tensors())
    }

    /// Whether a step's worth of the inner pattern's calls also come outside its repeats, as an evaluation's forward
    /// passes do. In a pipeline that is no sign, since it fills and drains with transfers like those of its steady
    /// state.
    fn rest_repeats_forward_pass(&self) -> bool {
        !self.is_pipeline && self.familiar_in_rest >= self.inner.len()
    }

    /// Whether the inner pattern repeats often and reduces a loss or a norm each time, as a whole step does. That is no
    /// sign in a pipeline whose other calls are only its filling and draining.
    fn inner_reduces_loss(&self) -> bool {
        let only_fills_and_drains = self.is_pipeline && self.new_in_rest.is_empty();
        self.repeats >= MANY_INNER_REPEATS
            && self.inner.iter().any(Operation::reduces_scalars)
            && !only_fills_and_drains
    }

    /// Whether the job pauses after very many inner repeats, as it does for a checkpoint. `inner_ns` and `outer_ns` are
    /// the times of one repeat of each pattern. A pipeline is exempt.
    fn pauses(&self, inner_ns: u64, outer_ns: u64) -> bool {
        let rest_ns = outer_ns.saturating_sub(self.repeats as u64 * inner_ns);
        self.repeats >= STEPS_BEFORE_A_PAUSE && rest_ns > STEPS_IN_A_PAUSE * inner_ns && !self.is_pipeline
    }
}
