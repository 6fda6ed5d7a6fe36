//! Recognises a benchmark, which stays at each size for some calls and then goes on to the next.
//!
//! A benchmark has no training step, and each of its sizes should be listed on its own, while a training job's varying
//! sizes should be merged. To tell the two apart, the sizes are split into *stays*, which are calls in a row of one
//! size. A *sweep* has long stays, whose sizes mostly go in one direction:
//!
//! ```text
//! sizes                        stays     changes            verdict
//! 1 1 1 2 2 2 4 4 4 8 8 8      3 3 3 3   up, up, up         a sweep
//! 5 3 7 4                      1 1 1 1   down, up, down     no sweep: the stays are short
//! 5 5 5 3 3 3 7 7 7 4 4 4 ...  3 3 3 3   down, up, down...  no sweep: the sizes keep turning round
//! ```

use super::median;
use super::operations::Operation;
use super::thresholds::*;

/// Whether `sizes`, those of successive NCCL calls, are a benchmark's sweep, such as `1 1 1 2 2 2 4 4 4`. A sweep has a
/// limited number of changes, usually stays at a size for several calls, and mostly rises or mostly falls. Sizes that
/// never change count as swept too.
pub fn is_swept(sizes: impl Iterator<Item = Option<u64>>) -> bool {
    let sizes: Vec<_> = sizes.collect();
    // Split the calls' sizes into runs of equal sizes ("stays"), since a benchmark stays at each size for several
    // calls.
    let stays: Vec<_> = sizes.chunk_by(Option::eq).collect();
    let changes = stays.len().saturating_sub(1);
    if changes == 0 {
        return true;
    }
    let rises = stays.windows(2).filter(|pair| pair[0][0] < pair[1][0]).count();
    let falls = changes - rises;
    // A benchmark's message sizes mostly rise or mostly fall. A few changes in the other direction are allowed, as when
    // it starts over with its first size: one, and one more for every `CHANGES_PER_REVERSAL` changes of size.
    let keeps_direction = rises.min(falls) <= 1 + changes / CHANGES_PER_REVERSAL;
    let stays_are_long = median(stays.iter().map(|stay| stay.len())) >= Some(FEWEST_CALLS_AT_A_SIZE);
    changes <= MOST_SIZE_CHANGES && stays_are_long && keeps_direction
}

/// Whether `sizes` change more often than a warm-up and a last, short batch of training data would explain.
pub fn has_many_stays(sizes: impl Iterator<Item = Option<u64>>) -> bool {
    Vec::from_iter(sizes).chunk_by(Option::eq).count() > STAYS_OF_A_FIXED_SIZE
}

/// Whether `operations` are a benchmark's: apart from barriers, they are of one kind and go through many sizes in
/// order. They must not linger at the last size, as a job does that has finished its warm-up.
pub fn is_benchmark(operations: &[Operation]) -> bool {
    // Reductions of a few bytes are taken for the benchmark's barriers.
    let measured: Vec<_> = operations.iter().filter(|it| !it.reduces_scalars()).collect();
    let calls_at_each_size: Vec<_> =
        measured.chunk_by(|one, next| one.call.size == next.call.size).map(<[_]>::len).collect();
    if calls_at_each_size.len() < FEWEST_BENCHMARK_SIZES {
        return false;
    }
    let most_calls_at_last_size = median(calls_at_each_size.iter().map(|calls| LONGEST_LAST_STAY_RATIO * calls));
    let lingers_at_last_size = calls_at_each_size.last().copied() > most_calls_at_last_size;
    let is_one_kind = measured.iter().all(|it| it.kind == measured[0].kind);
    !lingers_at_last_size && is_one_kind && is_swept(measured.iter().map(|it| it.call.size))
}
