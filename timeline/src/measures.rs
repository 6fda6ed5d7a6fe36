//! Measures a repeating pattern of NCCL operations: its time, its sizes, and what its operations do.
//!
//! A *place* is a position within a pattern. Here the size is fixed at place 0, and varies at place 1:
//!
//! ```text
//!            place 0         place 1
//! repeat 0   allgather 900   allreduce 100   (left out, since frameworks adapt after their first step)
//! repeat 1   allgather 800   allreduce 300
//! repeat 2   allgather 800   allreduce 200
//! ```

use rangeshim_protocol::Op;

use super::median;
use super::operations::Operation;
use super::periods::Pattern;
use super::thresholds::SHUTDOWN_OPERATIONS;

/// Returns the median time from the start of one repeat of `pattern` to the start of the next. Pairs of repeats with
/// other operations between them are left out.
pub fn time_ns(pattern: &Pattern, operations: &[Operation]) -> Option<u64> {
    let times = pattern.followed_repeats().filter_map(|repeat| {
        let next_began = operations[repeat.end].time;
        next_began.checked_sub(operations[repeat.start].time)
    });
    median(times)
}

/// Returns the size of the operation at the position `place` in each repeat of `pattern`. The first repeat is left out,
/// since frameworks change their sizes after the first training step.
pub fn sizes_at<'a>(
    pattern: &'a Pattern,
    place: usize,
    operations: &'a [Operation],
) -> impl Iterator<Item = Option<u64>> + Clone + 'a {
    pattern.starts.iter().skip(1).map(move |start| operations[start + place].call.size)
}

/// Whether `pattern` was still repeating at the end of `operations`. An unfinished repeat and a shutdown may follow it.
pub fn is_current(pattern: &Pattern, operations: &[Operation]) -> bool {
    operations.len() - pattern.end() <= pattern.period + SHUTDOWN_OPERATIONS
}

/// Whether the operation at `place` has the same size in every repeat of `pattern` after the first.
pub fn has_fixed_size(pattern: &Pattern, place: usize, operations: &[Operation]) -> bool {
    let mut sizes = sizes_at(pattern, place, operations);
    sizes.next().is_none_or(|first| sizes.all(|size| size == first))
}

/// Whether `pattern` is so simple that a job's start-up could have made it: it is a single operation, or none of its
/// operations keeps one size from repeat to repeat.
pub fn is_plain(pattern: &Pattern, operations: &[Operation]) -> bool {
    pattern.period == 1 || !(0..pattern.period).any(|place| has_fixed_size(pattern, place, operations))
}

/// Whether `pattern` does a model's work: it reduces tensors, sends or receives, or makes an `alltoallv`. Loading or
/// saving a model only broadcasts and gathers.
pub fn trains(pattern: &Pattern, operations: &[Operation]) -> bool {
    let is_training =
        |it: &Operation| it.reduces_tensors() || it.call.op.is_point_to_point() || it.call.op == Op::AllToAllV;
    pattern.first_repeat(operations).iter().any(is_training)
}
