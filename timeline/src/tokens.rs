//! Turns operations into tokens: small numbers that are equal where two operations count as the same.
//!
//! The search for repeating patterns of NCCL operations compares tokens alone, so the choice of tokens decides which
//! differences it sees. An operation's *shape* is everything about it except its size.
//!
//! ```text
//! operations      allgather 800   allreduce 100   allgather 800   allreduce 300
//! by shape        0               1               0               1
//! with sizes      0               1               0               2
//! ```

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::operations::Operation;

/// Numbers `keys` in the order in which they first appear, so that equal keys get equal tokens: `a b a c` gives
/// `0 1 0 2`.
pub fn tokens<Key: Hash + Eq + Copy>(keys: impl Iterator<Item = Key>) -> Vec<u32> {
    let mut known = FxHashMap::default();
    let token_of = |key| {
        let unused_token = known.len() as u32;
        *known.entry(key).or_insert(unused_token)
    };
    keys.map(token_of).collect()
}

/// Returns a number for each operation, which is equal for operations that differ only in size. As an exception, a
/// reduction of a few bytes, such as a loss, differs from a larger one, such as of gradients.
pub fn by_shape(operations: &[Operation]) -> Vec<u32> {
    tokens(operations.iter().map(|it| (it.kind, it.site, it.joins_group, it.reduces_scalars())))
}

/// Refines `shapes`, which labels each operation with a number that ignores its size, so that operations of different
/// sizes get different numbers.
pub fn with_sizes(shapes: &[u32], operations: &[Operation]) -> Vec<u32> {
    tokens(shapes.iter().zip(operations).map(|(shape, operation)| (shape, operation.call.size)))
}
