//! Finds the training step in a rank's operations: the longest pattern that repeats, whether or not its sizes do.
//!
//! Sizes cannot lead the search, because sequence lengths change from step to step. Nor is the most frequent pattern
//! the step, because layers and the loading of a model repeat too. Take a job that broadcasts its weights (`b`), and
//! then makes steps of three layers (`g r`: an allgather and a reducescatter) and an allreduce of the loss (`a`):
//!
//! ```text
//! operations   b b b b b b   g r g r g r a   g r g r g r a   g r g r g r a
//!
//! pattern          covers   score
//! b                6        near 0, since it only moves data
//! g r              18       18
//! g r g r g r a    21       21: the step
//! ```
//!
//! 1. `periods` finds the patterns in the operations' shapes, which are everything about them except their sizes.
//! 2. The pattern with the best score is chosen, or a longer one that contains it.
//! 3. If `sweeps` recognises a benchmark there, the job has no step.
//! 4. `lengthening` finds a longer pattern that only sizes show, as with DDP's buckets.
//! 5. `evaluation` shortens a pattern that is really many steps and then an evaluation or a checkpoint.
//! 6. The result is dropped if it is sparse, or may be chance.

use super::evaluation::{self, InnerPattern};
use super::lengthening::{self, TokenPattern};
use super::operations::Operation;
use super::periods::{self, Pattern};
use super::thresholds::*;
use super::{measures, sweeps, tokens};

pub use super::thresholds::LONGEST_STEP as LONGEST;
pub use super::tokens::tokens;

/// A rank's training step: where it repeats among the rank's operations, and what doubts remain about it.
#[derive(Clone, Debug)]
pub struct Step {
    pub pattern: Pattern,
    /// Whether the rank was still repeating the step when its known operations ended.
    pub is_current: bool,
    /// Whether the pattern is weak evidence of a training step: it is a single operation, or none of its sizes is
    /// fixed, or it only moves data, as loading a model does.
    pub is_weak: bool,
    /// Whether this step may be part of a longer one. Other calls have come between its repeats, and may yet prove
    /// regular, as an optimizer's calls are between micro-batches.
    pub may_be_part: bool,
    /// If this training step holds several repeats of a shorter pattern, the number of those repeats. It is set only if
    /// they were taken for micro-batches, but might each be a step.
    pub doubtful_parts: Option<usize>,
}

impl Step {
    /// Returns the number of operations in one step.
    pub fn length(&self) -> usize {
        self.pattern.period
    }

    /// Returns how many training steps the rank has made.
    pub fn repeats(&self) -> usize {
        self.pattern.starts.len()
    }

    /// Returns the index of the operation that begins the first step past warm-up. Earlier steps are not typical: the
    /// first use of each size sets NCCL up, and DDP rebuilds its buckets after one step.
    pub fn warm(&self) -> usize {
        let starts = &self.pattern.starts;
        starts[WARM_UP_STEPS.min(starts.len() - 1)]
    }

    /// Returns the operations of the first step past warm-up, from all the rank's `operations`.
    pub(super) fn warm_operations<'a>(&self, operations: &'a [Operation]) -> &'a [Operation] {
        &operations[self.warm()..][..self.length()]
    }

    /// Returns a longer training step that consists of `times` of these steps in a row, or `None` unless the rank has
    /// made at least two such longer steps.
    pub(super) fn lengthened(self, times: usize) -> Option<Step> {
        // Every `times` back-to-back training steps become one longer step. Steps that are left over before an
        // interruption, or at the end, are dropped.
        let longer_steps = self.pattern.runs().flat_map(|run| run.chunks_exact(times));
        let starts: Vec<_> = longer_steps.map(|short_starts| short_starts[0]).collect();
        let period = self.length().saturating_mul(times);
        (starts.len() > 1).then_some(Step { pattern: Pattern { period, starts }, ..self })
    }

    /// Returns the median time of a step on the host. Steps that an evaluation or other calls follow are left out.
    pub fn time_ns(&self, operations: &[Operation]) -> Option<u64> {
        measures::time_ns(&self.pattern, operations)
    }
}

/// Finds the training step in one rank's `operations`. Returns `None` if nothing repeats enough, or for a benchmark.
pub fn find(operations: &[Operation]) -> Option<Step> {
    // Search first by shape, which is all of an operation but its size, since sizes may change from step to step.
    let shapes = tokens::by_shape(operations);
    let by_shape = likeliest_step(&periods::patterns(&shapes), operations)?.clone();
    if sweeps::is_benchmark(&operations[by_shape.starts[0]..by_shape.end()]) {
        return None;
    }
    // So far the repeating pattern was sought with the calls' sizes ignored. Comparing them may reveal a longer
    // pattern, as with DDP's gradient buckets, whose allreduces differ in size alone.
    let by_sizes = lengthening::by_sizes(&by_shape, &shapes, operations);
    let longest = by_sizes.unwrap_or(TokenPattern { tokens: shapes, pattern: by_shape });

    // `longest.pattern` may be many training steps and then an evaluation, in which case it is cut down to one step
    // below. So judge now whether other calls interrupt its repeats, and whether the repeats still go on. Afterwards,
    // each regular evaluation would look like an interruption.
    let may_be_part = may_be_part_of_longer(&longest.pattern)
        || (measures::is_plain(&longest.pattern, operations) && interruptions_recur(&longest));
    let is_current = measures::is_current(&longest.pattern, operations);

    // If the longest repeating pattern is really many training steps and then an evaluation, cut it down to one step.
    // If the shorter repeats inside it could be either steps or micro-batches, keep it whole, and record their number
    // as `doubtful_parts`.
    let (pattern, doubtful_parts) = match inner_pattern(&longest, operations) {
        Some(InnerPattern::Step(step)) => (step, None),
        Some(InnerPattern::StepOrMicroBatch { repeats }) => (longest.pattern, Some(repeats)),
        None => (longest.pattern, None),
    };
    // A repeating pattern is no training step if it covers too few of the operations between its first and last repeat,
    // or if it is a single operation of varying size that has come only a few times.
    if !is_dense(&pattern) || may_be_chance(&pattern, operations) {
        return None;
    }
    // A repeating pattern is weak evidence of training if a job's start-up could have made it. That is so if it is a
    // single operation or has no fixed size (`is_plain`), or if it only moves data, as loading a model does.
    let is_weak = measures::is_plain(&pattern, operations) || !measures::trains(&pattern, operations);
    Some(Step { pattern, is_current, is_weak, may_be_part, doubtful_parts })
}

/// Chooses the pattern of calls that is likeliest to be the training step: the one with the best score, or the longest
/// that contains that one.
///
/// The best score may go to the calls of one model layer, since an evaluation of the model adds to a layer's repeats
/// and not to the step's.
fn likeliest_step<'a>(patterns: &'a [Pattern], operations: &[Operation]) -> Option<&'a Pattern> {
    let scored = patterns.iter().map(|pattern| (score(pattern, operations), pattern));
    let (_, best) = scored.max_by(|(one_score, _), (other_score, _)| one_score.total_cmp(other_score))?;
    // A longer pattern that contains the best-scoring one replaces it as the training step only if it covers enough
    // operations, compared with that one. Only back-to-back repeats count towards `coverage`.
    let covers_enough = |pattern: &Pattern| 100 * pattern.coverage() >= ENCLOSING_COVERAGE_PERCENT * best.coverage();
    let enclosing = patterns.iter().filter(|pattern| pattern.holds(best) && covers_enough(pattern));
    Some(enclosing.max_by_key(|pattern| pattern.period).unwrap_or(best))
}

/// Scores how well `pattern` stands for the job: the number of operations that it covers, weighted down for each sign
/// that it is not training.
///
/// Loading a model, warming NCCL up and saving a checkpoint repeat too, and can take more calls than a short job's
/// training steps. But those phases are over sooner, have simpler patterns, or only move data.
fn score(pattern: &Pattern, operations: &[Operation]) -> f64 {
    // A pattern of calls that has stopped repeating may be the job's start-up rather than its training step, so its
    // score is lowered. It is lowered further if the pattern is a single operation or has no fixed size (`is_plain`),
    // as with a warm-up of NCCL.
    let age_weight = if measures::is_current(pattern, operations) {
        1.0
    } else if measures::is_plain(pattern, operations) {
        ENDED_PLAIN_WEIGHT
    } else {
        ENDED_WEIGHT
    };
    let work_weight = if measures::trains(pattern, operations) { 1.0 } else { NOT_TRAINING_WEIGHT };
    pattern.coverage() as f64 * age_weight * work_weight
}

/// Looks inside the pattern `longest` for a shorter one that is the real training step. It compares operations first as
/// the search for `longest` did, and then by their sizes too, since gradient buckets that differ in size alone show no
/// shorter pattern until their sizes count.
fn inner_pattern(longest: &TokenPattern, operations: &[Operation]) -> Option<InnerPattern> {
    evaluation::step_inside(&longest.pattern, &longest.tokens, operations).or_else(|| {
        let sized_tokens = tokens::with_sizes(&longest.tokens, operations);
        evaluation::step_inside(&longest.pattern, &sized_tokens, operations)
    })
}

/// Whether `pattern` may be only part of a longer pattern, because other calls have interrupted its repeats and may yet
/// prove to do so regularly. A pattern that was never interrupted gives false.
///
/// A "run" is repeats with nothing between them. Runs of 10 and 10 may be micro-batches with the optimizer between
/// them. Runs of 10 and 25 are not, since the optimizer would have come again during the 25.
fn may_be_part_of_longer(pattern: &Pattern) -> bool {
    let run_lengths: Vec<_> = pattern.runs().map(<[usize]>::len).collect();
    let Some((latest, earlier)) = run_lengths.split_last() else { return false };
    // If other calls interrupt a pattern regularly, as an optimizer's calls interrupt micro-batches, its runs of
    // back-to-back repeats are equally long. So another interruption is ruled out only once the `latest` run is
    // `OVERDUE_RUN_RATIO` times as long as every earlier one.
    let may_be_interrupted_again = earlier.iter().any(|length| *latest < OVERDUE_RUN_RATIO * length);
    // Once interruptions have split a pattern's repeats into `IRREGULAR_RUNS` runs, it no longer counts as part of a
    // longer pattern. With one regular interruption in each step, the search would have found that step by then.
    run_lengths.len() < IRREGULAR_RUNS && may_be_interrupted_again
}

/// Whether the calls that interrupt `pattern` have begun to repeat too, although not yet often enough to be found as a
/// pattern. `tokens` are the rank's operations as numbers.
///
/// Under tensor parallelism, other calls interrupt one all-reduce (`t`) many times in each training step:
///
/// ```text
/// g t t g t t t r t t a   g t t g t t t r t t
/// |-----------------|     |-----------------|   the latest calls have come before, interruptions included
/// ```
fn interruptions_recur(TokenPattern { pattern, tokens }: &TokenPattern) -> bool {
    let runs = Vec::from_iter(pattern.runs());
    let [.., second_last_run, _] = runs[..] else { return false };
    let repeated = periods::repeated_ending(tokens);
    let has_two_interruptions = repeated > tokens.len() - second_last_run[0];
    has_two_interruptions && 100 * repeated >= LEAST_RECURRING_PERCENT * (tokens.len() - pattern.starts[0])
}

/// Whether back-to-back repeats of `pattern` cover enough of the operations from its first repeat to its last for it to
/// be a training step.
fn is_dense(pattern: &Pattern) -> bool {
    let Some(first_start) = pattern.starts.first() else { return false };
    100 * pattern.coverage() >= LEAST_DENSITY_PERCENT * (pattern.end() - first_start)
}

/// Whether `pattern` is only a few calls of one kind and of differing sizes, which need not be steps at all.
fn may_be_chance(pattern: &Pattern, operations: &[Operation]) -> bool {
    let is_one_operation = pattern.period == 1;
    is_one_operation && pattern.starts.len() < FEWEST_LONE_REPEATS && !measures::has_fixed_size(pattern, 0, operations)
}
