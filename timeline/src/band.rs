//! Tells whether a size belongs to a series whose sizes vary.

use crate::thresholds::BAND_REACH_RATIO;

/// The least and the greatest size, in bytes, that a series has been seen to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeBand {
    pub least: u64,
    pub greatest: u64,
}

impl SizeBand {
    /// Whether `size` lies in the band or next to it. A few steps do not show a series' extremes, so the band reaches
    /// from half of its least size to twice its greatest.
    pub fn reaches(self, size: u64) -> bool {
        self.least / BAND_REACH_RATIO <= size && size / BAND_REACH_RATIO <= self.greatest
    }
}
