//! Helpers for the fast path of our NCCL hooks. An NCCL call takes that path if none of the user's selectors matches
//! it.

/// A prime near 2^32 divided by the golden ratio. Multiplying by it spreads aligned addresses over a product's top
/// bits.
const HASH_MULTIPLIER: u32 = 0x9e37_79b1;

/// Hashes a `handle`, such as a stream's address, to an index in a table of `1 << bits` slots. It takes two
/// instructions.
#[inline(always)]
pub fn slot_of(handle: usize, bits: u32) -> usize {
    ((handle as u32).wrapping_mul(HASH_MULTIPLIER) >> (u32::BITS - bits)) as usize
}

/// Marks the branch that calls this as unlikely, so that the compiler lays its code out away from the fast path.
#[cold]
#[inline(always)]
pub fn rarely() {}
