//! Turns operations into tokens.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::operations::Operation;

/// A number for each key, which is equal for equal keys.
pub fn tokens<Key: Hash + Eq + Copy>(keys: impl Iterator<Item = Key>) -> Vec<u32> {
    let mut known = FxHashMap::default();
    let token = |key| {
        let next = known.len() as u32;
        *known.entry(key).or_insert(next)
    };
    keys.map(token).collect()
}

pub fn with_sizes(shapes: &[u32], operations: &[Operation]) -> Vec<u32> {
    tokens(shapes.iter().zip(operations).map(|(shape, it)| (shape, it.call.size)))
}
