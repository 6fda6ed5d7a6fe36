//! Measures a pattern by the operations in its repeats.

use super::median;
use super::operations::Operation;
use super::periods::{Pattern, SLACK};
use rangeshim_protocol::Op;

/// The median time from one repeat to the next, where nothing comes between.
pub fn time_ns(pattern: &Pattern, operations: &[Operation]) -> Option<u64> {
    let pairs = pattern.runs().flat_map(|run| run.windows(2));
    median(pairs.filter_map(|pair| operations[pair[1]].time.checked_sub(operations[pair[0]].time)))
}

/// The sizes at one place of a pattern. The first repeat is left out, since frameworks adapt after it.
pub fn sizes_at<'a>(
    pattern: &'a Pattern,
    place: usize,
    operations: &'a [Operation],
) -> impl Iterator<Item = Option<u64>> + Clone + 'a {
    pattern.starts.iter().skip(1).map(move |start| operations[start + place].call.size)
}

pub fn is_current(pattern: &Pattern, operations: &[Operation]) -> bool {
    operations.len() - pattern.end() <= pattern.period + SLACK
}

pub fn is_fixed(pattern: &Pattern, place: usize, operations: &[Operation]) -> bool {
    let mut sizes = sizes_at(pattern, place, operations);
    sizes.next().is_none_or(|first| sizes.all(|size| size == first))
}

pub fn is_weak(pattern: &Pattern, operations: &[Operation]) -> bool {
    pattern.period == 1 || !(0..pattern.period).any(|place| is_fixed(pattern, place, operations))
}

pub fn trains(pattern: &Pattern, operations: &[Operation]) -> bool {
    let trains = |it: &Operation| it.reduces_tensors() || it.call.op.is_point_to_point() || it.call.op == Op::AllToAllV;
    operations[pattern.starts[0]..][..pattern.period].iter().any(trains)
}
