//! Tells whether a size belongs to a series whose sizes vary.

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
        self.least / 2 <= size && size / 2 <= self.greatest
    }
}
