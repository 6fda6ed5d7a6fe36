//! Random numbers that are the same for the same seed.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u32) -> Random {
        Random(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(8)))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    /// `time`, give or take up to `percent` percent.
    pub fn about(&mut self, time: i64, percent: usize) -> i64 {
        time * (1000 - 10 * percent + self.below(20 * percent + 1)) as i64 / 1000
    }
}
