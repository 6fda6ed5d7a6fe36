//! Recognises a benchmark, which stays at each size for some calls and then goes on to the next.

use super::median;
use super::operations::Operation;

/// A benchmark goes through at most so many sizes, and stays at each for some calls.
const MOST_SIZES: usize = 128;
const FEWEST_CALLS: usize = 3;
/// Fewer lengths than this may rise or fall by chance.
const FEWEST_SIZES: usize = 7;

/// Whether sizes change seldom and mostly in one direction, or not at all.
pub fn is_swept(sizes: impl Iterator<Item = Option<u64>>) -> bool {
    let sizes: Vec<_> = sizes.collect();
    let stays: Vec<_> = sizes.chunk_by(Option::eq).collect();
    let (changes, rises) =
        (stays.len().saturating_sub(1), stays.windows(2).filter(|pair| pair[0][0] < pair[1][0]).count());
    let stays_long = median(stays.iter().map(|stay| stay.len())) >= Some(FEWEST_CALLS);
    changes == 0 || (changes <= MOST_SIZES && stays_long && rises.min(changes - rises) <= 1 + changes / 8)
}

/// Whether sizes change more often than a warm-up and a last, short batch make them. Beside calls of a fixed size, such a
/// sweep is no benchmark, but a schedule that lengthens a job's sequences or batches.
pub fn has_many_stays(sizes: impl Iterator<Item = Option<u64>>) -> bool {
    Vec::from_iter(sizes).chunk_by(Option::eq).count() > 3
}

/// Whether, apart from barriers, these are operations of one kind that go through many sizes in order, and end at a size
/// that has had no more calls than the others.
pub fn is_benchmark(operations: &[Operation]) -> bool {
    let measured: Vec<_> = operations.iter().filter(|it| !it.reduces_scalars()).collect();
    let stays: Vec<_> = measured.chunk_by(|one, next| one.call.size == next.call.size).map(<[_]>::len).collect();
    stays.len() >= FEWEST_SIZES
        && stays.last().copied() <= median(stays.iter().map(|calls| 2 * calls))
        && measured.iter().all(|it| it.kind == measured[0].kind)
        && is_swept(measured.iter().map(|it| it.call.size))
}
