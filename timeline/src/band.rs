//! Tells whether a call's size fits a *series* (the calls that do the same work in every training step) whose sizes
//! vary.

use crate::thresholds::BAND_REACH_RATIO;

/// The least and the greatest size, in bytes, that a recurring NCCL call of varying size has been seen to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeBand {
    pub least: u64,
    pub greatest: u64,
}

impl SizeBand {
    /// Whether `size` lies between half of `least` and twice `greatest`. The margin is there because a few training
    /// steps do not show a recurring call's most extreme sizes.
    pub fn reaches(self, size: u64) -> bool {
        self.least / BAND_REACH_RATIO <= size && size / BAND_REACH_RATIO <= self.greatest
    }
}
