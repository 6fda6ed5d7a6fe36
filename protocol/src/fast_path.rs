//! Small aids for the path of a call that is not selected.

/// A handle's place in a table of `1 << bits` slots, in two instructions.
#[inline(always)]
pub fn slot_of(handle: usize, bits: u32) -> usize {
    ((handle as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - bits)) as usize
}

/// Tells the compiler to keep a branch out of the usual one's way.
#[cold]
#[inline(always)]
pub fn rarely() {}
