//! The memory that CUPTI writes its activity records in. CUPTI holds a buffer for each thread that launches.
//!
//! No request is declined, because that can crash CUPTI before 12.9. A process with many threads gets small buffers instead.

use std::ffi::{c_int, c_void};

use parking_lot::Mutex;

pub type NextRecord = unsafe extern "C" fn(*mut u8, usize, *mut *const u32) -> c_int;
pub type Give = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type Take = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

const LARGE_BYTES: usize = 1 << 20;
const MOST_LARGE: usize = 64;
const SMALL_BYTES: usize = 32 << 10;

pub static BUFFERS: Mutex<Buffers> = Mutex::new(Buffers::NONE);

/// A pool of buffers. None is ever freed, because CUPTI may still complete a record in one that it was forced to return.
pub struct Buffers {
    /// The address and size of each.
    free: Vec<(usize, usize)>,
    /// The addresses of all.
    made: Vec<usize>,
}

impl Buffers {
    const NONE: Buffers = Buffers { free: Vec::new(), made: Vec::new() };

    /// An address that is aligned for records, and the size of the memory there.
    pub fn lend(&mut self) -> (usize, usize) {
        self.free.pop().unwrap_or_else(|| {
            let bytes = if self.made.len() < MOST_LARGE { LARGE_BYTES } else { SMALL_BYTES };
            let address = vec![0u64; bytes / size_of::<u64>()].leak().as_mut_ptr() as usize;
            self.made.push(address);
            (address, bytes)
        })
    }

    pub fn has_made(&self, address: usize) -> bool {
        self.made.contains(&address)
    }

    pub fn take_back(&mut self, address: usize, bytes: usize) {
        self.free.push((address, bytes));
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
        lent.iter().for_each(|(address, bytes)| buffers.take_back(*address, *bytes));
        assert_eq!(lend_all(&mut buffers), lent);
    }
}
