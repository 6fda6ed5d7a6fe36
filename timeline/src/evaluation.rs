//! Tells two kinds of job apart by their NCCL calls: one makes many training steps and then an evaluation or a
//! checkpoint, and the other makes many micro-batches and then runs the optimizer.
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

/// Whether a short pattern of NCCL calls, whose repeats make up most of a longer pattern, is the real training step.
pub enum InnerPattern {
    /// The short pattern of calls is the training step. The field locates its repeats among all the rank's operations.
    Step(Pattern),
    /// The short pattern of calls comes `repeats` times, and then come calls that reduce no gradients. So it may be a
    /// training step followed by logging or a checkpoint, or a micro-batch followed by the optimizer.
    StepOrMicroBatch { repeats: usize },
}

/// Looks for the real training step inside `outer`, a repeating pattern of NCCL operations that may be many steps and
/// then something occasional, such as an evaluation. `tokens` has a number for each of the rank's `operations`, equal
/// where they count as the same.
///
/// One repeat of `outer` is split into the repeats of a shorter pattern, `inner`, and the "rest". Returns `Step` if
/// `inner` is the step, `StepOrMicroBatch` if it could as well be a micro-batch, and `None` if `outer` should stay the
/// step.
pub fn step_inside(outer: &Pattern, tokens: &[u32], operations: &[Operation]) -> Option<InnerPattern> {
    // The second repeat of `outer` is examined, since frameworks change their calls after the first training step.
    let start = *outer.starts.get(1)?;
    let outer_tokens = &tokens[start..][..outer.period];
    let outer_operations = &operations[start..][..outer.period];

    // Look for shorter patterns of NCCL operations whose repeats fill most of one repeat of the long pattern `outer`.
    // One of them may be the real training step.
    let candidates = periods::patterns(outer_tokens).into_iter().filter(|inner| fills_most(inner, outer_operations));
    let inner = candidates.max_by_key(|inner| inner.period)?;
    let inner_ns = measures::time_ns(&inner, outer_operations)?;
    if !could_be_step(&inner, inner_ns, outer_operations) {
        return None;
    }

    let outer_ns = measures::time_ns(outer, operations)?;
    let nesting = Nesting::new(&inner, outer_operations);
    // If a kind of call that reduces gradients comes only outside the repeats of the short pattern of calls, the job
    // accumulates gradients over those repeats. So they are micro-batches, and the long pattern that holds them stays
    // the training step.
    if nesting.rest_synchronises_gradients() {
        None
    } else if nesting.rest_repeats_forward_pass() || nesting.inner_reduces_loss() || nesting.pauses(inner_ns, outer_ns)
    {
        // The short pattern of calls, `inner`, is the real training step: its repeats are followed by what looks like
        // an evaluation, or each reduces a loss, or very many are followed by a pause, as for a checkpoint. So far it
        // was sought only within one repeat of a longer pattern, so now locate it among all the rank's operations.
        Some(InnerPattern::Step(periods::repeats_of(inner.first_repeat(outer_tokens), tokens)))
    } else if nesting.repeats >= MANY_INNER_REPEATS && !nesting.is_pipeline {
        // A short pattern of calls repeats many times inside the long one, but nothing shows whether each of those
        // repeats is a training step or a micro-batch.
        Some(InnerPattern::StepOrMicroBatch { repeats: nesting.repeats })
    } else {
        // The short pattern of calls repeats only a few times inside the long one, or has a pipeline's sends and
        // receives. It is taken for a micro-batch, so the long pattern stays the training step.
        None
    }
}

/// Whether the shorter pattern `inner` covers enough of `outer_operations`, one repeat of a longer pattern, to be the
/// training step. The operations that it leaves uncovered would then be a model's evaluation, whose share of all
/// operations is limited.
fn fills_most(inner: &Pattern, outer_operations: &[Operation]) -> bool {
    let one_repeat = inner.first_repeat(outer_operations);
    // A short pattern of calls can be the training step only if it leaves few operations uncovered, which are put down
    // to a periodic evaluation. Without that limit, a model's layer could be taken for the step. But no layer reduces
    // both a loss (scalars) and gradients (tensors), so the limit is looser for a pattern that does, and that repeats
    // many times.
    let looks_like_whole_step = inner.starts.len() >= MANY_INNER_REPEATS
        && one_repeat.iter().any(Operation::reduces_scalars)
        && one_repeat.iter().any(Operation::reduces_tensors);
    let evaluation_share =
        if looks_like_whole_step { LARGEST_EVALUATION_SHARE_BESIDE_A_LOSS } else { LARGEST_EVALUATION_SHARE };
    // The back-to-back repeats of the short pattern, `inner`, must cover all operations except the share that a model's
    // evaluation could explain.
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

/// One repeat of a long (outer) pattern of NCCL operations, split into the repeats of a shorter (inner) pattern and the
/// remaining operations.
struct Nesting<'a> {
    /// The operations of one repeat of the inner pattern.
    inner: &'a [Operation],
    /// How often the inner pattern repeats within one repeat of the outer pattern.
    repeats: usize,
    /// The outer pattern's operations of kinds that the inner pattern never makes.
    new_in_rest: Vec<&'a Operation>,
    /// How many of the outer pattern's operations lie outside the inner pattern's repeats, but are of kinds that the
    /// inner pattern also makes.
    familiar_in_rest: usize,
    /// Whether the inner pattern sends or receives, as a pipeline's stage does.
    is_pipeline: bool,
}

impl<'a> Nesting<'a> {
    /// Splits `outer_operations`, which are one repeat of the outer pattern, by the `inner_pattern` found among them.
    fn new(inner_pattern: &Pattern, outer_operations: &'a [Operation]) -> Nesting<'a> {
        let inner = inner_pattern.first_repeat(outer_operations);
        let repeats = inner_pattern.starts.len();
        // Operations are compared by kind below. For that, a reduction of a few bytes, such as a loss, differs from a
        // reduction of gradients, even if the two calls differ only in size.
        let kind_of = |operation: &Operation| (operation.kind, operation.reduces_scalars());
        let inner_kinds: HashSet<_> = inner.iter().map(kind_of).collect();
        // Collect the long pattern's operations that are of a kind which the short pattern inside it never makes. They
        // all lie outside the short pattern's repeats, in the part that is called the "rest".
        let new_in_rest: Vec<_> = outer_operations.iter().filter(|it| !inner_kinds.contains(&kind_of(it))).collect();
        let familiar_in_rest = outer_operations.len() - repeats * inner.len() - new_in_rest.len();
        let is_pipeline = inner.iter().any(|it| it.call.op.is_point_to_point());
        Nesting { inner, repeats, new_in_rest, familiar_in_rest, is_pipeline }
    }

    /// Whether the calls outside the inner pattern's repeats include a large reduction of a kind that the inner pattern
    /// never makes. Such a reduction ends a gradient accumulation.
    fn rest_synchronises_gradients(&self) -> bool {
        self.new_in_rest.iter().any(|it| it.reduces_tensors())
    }

    /// Whether the calls outside the inner pattern's repeats look like the forward passes of a model's evaluation. They
    /// do if enough of them to fill one repeat are of kinds that the inner pattern makes too. It is false under
    /// pipeline parallelism, since a pipeline fills and drains with transfers like those of its steady state.
    fn rest_repeats_forward_pass(&self) -> bool {
        !self.is_pipeline && self.familiar_in_rest >= self.inner.len()
    }

    /// Whether the inner pattern repeats often and reduces a loss or a norm each time, as a whole training step does.
    /// It is false under pipeline parallelism if the calls outside those repeats only fill and drain the pipeline.
    fn inner_reduces_loss(&self) -> bool {
        // A pipeline-parallel job fills and drains its pipeline with the same kinds of call as it makes in its steady
        // state. So if no other kind of call comes outside the repeats of the short pattern of calls, those repeats are
        // taken for micro-batches, even if each reduces a loss.
        let only_fills_and_drains = self.is_pipeline && self.new_in_rest.is_empty();
        self.repeats >= MANY_INNER_REPEATS
            && self.inner.iter().any(Operation::reduces_scalars)
            && !only_fills_and_drains
    }

    /// Whether the job pauses after very many repeats of the inner pattern of calls, as it does for a checkpoint.
    /// `inner_ns` and `outer_ns` are the times of one repeat of each pattern. It is false under pipeline parallelism.
    fn pauses(&self, inner_ns: u64, outer_ns: u64) -> bool {
        let rest_ns = outer_ns.saturating_sub(self.repeats as u64 * inner_ns);
        self.repeats >= STEPS_BEFORE_A_PAUSE && rest_ns > STEPS_IN_A_PAUSE * inner_ns && !self.is_pipeline
    }
}
