//! One step of one rank in slices of equal length, from which the HTML report draws its timeline.

use super::cover::Cover;

/// How many slices a step is cut into.
pub const SLICES: usize = 480;

/// How much of one time slice of a step went to each activity, from 0 (none) to 255 (all).
#[derive(Clone, Copy, Default)]
pub struct Slice {
    pub compute: u8,
    pub copies: u8,
    pub waiting: u8,
    pub transfer: u8,
}

/// When a rank computed, copied, waited in NCCL and transferred.
pub struct Lanes<'a> {
    pub compute: &'a Cover,
    pub copies: Cover,
    pub waiting: Cover,
    pub transfer: Cover,
}

impl Lanes<'_> {
    /// Cuts the step that begins at `start` into [`SLICES`] slices of equal length, for drawing a timeline. Each slice
    /// says how much of it went to each activity, from 0 (none) to 255 (all). Times are in nanoseconds.
    pub fn slices(&self, start: i64, step_ns: u64) -> Vec<Slice> {
        let edge = |at: usize| start.saturating_add((u128::from(step_ns) * at as u128 / SLICES as u128) as i64);
        let slice = |at: usize| {
            let during = edge(at)..edge(at + 1);
            let length = during.end.abs_diff(during.start) as f64;
            // Rounding up keeps a brief activity from vanishing.
            let share = |cover: &Cover| (255.0 * cover.within(&during) as f64 / length).ceil() as u8;
            Slice {
                compute: share(self.compute),
                copies: share(&self.copies),
                waiting: share(&self.waiting),
                transfer: share(&self.transfer),
            }
        };
        (0..SLICES).map(slice).collect()
    }
}
