//! The memory that CUPTI writes its activity records in. CUPTI holds a buffer for each thread that launches.
//!
//! No request is declined, because that can crash CUPTI before 12.9. A process with many threads gets small buffers instead.

const LARGE_BYTES: usize = 1 << 20;
const MOST_LARGE: usize = 64;
const SMALL_BYTES: usize = 32 << 10;

/// A pool of buffers. None is ever freed, because CUPTI may still complete a record in one that it was forced to return.
pub struct Buffers {
    /// The address and size of each.
    free: Vec<(usize, usize)>,
    made: usize,
}

impl Buffers {
    pub const NONE: Buffers = Buffers { free: Vec::new(), made: 0 };

    /// An address that is aligned for records, and the size of the memory there.
    pub fn lend(&mut self) -> (usize, usize) {
        self.free.pop().unwrap_or_else(|| {
            self.made += 1;
            let bytes = if self.made <= MOST_LARGE { LARGE_BYTES } else { SMALL_BYTES };
            (vec![0u64; bytes / size_of::<u64>()].leak().as_mut_ptr() as usize, bytes)
        })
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
