//! The memory that CUPTI writes its activity records in. From 13.0 on, CUPTI holds a buffer for each thread that
//! launches GPU work. In 12.6 to 12.9, the threads share one by default.
//!
//! We never decline CUPTI's request for a buffer, because that can crash a CUPTI older than 12.9. To limit memory, a
//! process with many threads gets small buffers instead.

use std::ffi::c_void;

use parking_lot::Mutex;

/// The callback by which CUPTI asks for an empty buffer. It writes the address, the size, and a limit on records.
pub type Give = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
/// The callback by which CUPTI returns a buffer. It gets a context, a stream, the address, the size, and the bytes
/// used.
pub type Take = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// The size of a new buffer while CUPTI holds fewer than `MOST_LARGE_BUFFERS` of ours.
const LARGE_BYTES: usize = 1 << 20;
/// Once CUPTI holds this many of our buffers, new ones are small. A thousand threads' buffers then take under 100 MiB.
const MOST_LARGE_BUFFERS: usize = 64;
/// The size of a new buffer while CUPTI holds at least `MOST_LARGE_BUFFERS` of ours.
const SMALL_BYTES: usize = 32 << 10;

pub static BUFFERS: Mutex<Buffers> = Mutex::new(Buffers::NONE);

/// The pool of buffers for CUPTI's activity records. They are vectors of `u64`, since records must be aligned to 8
/// bytes.
pub struct Buffers {
    lent: Vec<Vec<u64>>,
    returned: Vec<Vec<u64>>,
}

impl Buffers {
    const NONE: Buffers = Buffers { lent: Vec::new(), returned: Vec::new() };

    /// Lends CUPTI a buffer, reusing a returned one if there is any. Returns its address and its size in bytes.
    pub fn lend(&mut self) -> (*mut u8, usize) {
        // CUPTI may hold a buffer for each thread, and can crash if it is refused one. So to limit memory, new buffers
        // are made small once CUPTI holds many.
        let new_bytes = if self.lent.len() < MOST_LARGE_BUFFERS { LARGE_BYTES } else { SMALL_BYTES };
        // The elements are `u64` because activity records must be aligned to 8 bytes.
        let mut buffer = self.returned.pop().unwrap_or_else(|| vec![0; new_bytes / size_of::<u64>()]);
        let memory = (buffer.as_mut_ptr().cast(), buffer.len() * size_of::<u64>());
        self.lent.push(buffer);
        memory
    }

    /// Returns the index in `lent` of the buffer that begins at `address`.
    fn place_of(&self, address: *mut u8) -> Option<usize> {
        self.lent.iter().position(|buffer| buffer.as_ptr().cast() == address.cast_const())
    }

    pub fn has_lent(&self, address: *mut u8) -> bool {
        self.place_of(address).is_some()
    }

    /// Keeps the lent buffer at `address` for reuse. An address that this pool has not lent is ignored.
    pub fn take_back(&mut self, address: *mut u8) {
        if let Some(place) = self.place_of(address) {
            self.returned.push(self.lent.swap_remove(place));
        }
    }

    /// Frees the buffers that CUPTI has returned. CUPTI must be detached first: until then it may still write to an
    /// unfinished record in a buffer that a forced flush made it return.
    pub fn free_returned(&mut self) {
        self.returned = Vec::new();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_thousand_threads_get_a_buffer_each_in_little_memory_and_the_same_ones_again() {
        let mut buffers = Buffers::NONE;
        let lend_all = |buffers: &mut Buffers| BTreeMap::from_iter((0..1000).map(|_| buffers.lend()));
        let lent = lend_all(&mut buffers);
        assert_eq!((lent.len(), lent.values().sum::<usize>() >> 20), (1000, 93));
        lent.keys().for_each(|address| buffers.take_back(*address));
        assert_eq!(lend_all(&mut buffers), lent);
    }

    #[test]
    fn a_buffer_that_cupti_has_kept_is_not_freed() {
        let mut buffers = Buffers::NONE;
        let [(kept, _), (returned, _)] = [buffers.lend(), buffers.lend()];
        buffers.take_back(returned);
        buffers.free_returned();
        assert_eq!((buffers.has_lent(kept), buffers.has_lent(returned), buffers.returned.len()), (true, false, 0));
    }
}
