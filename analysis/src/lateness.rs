//! The one rule for "late": a rank is late if it steadily keeps its peers waiting for longer than chance would.
//!
//! The rule is applied to a job's steps in `times/stragglers.rs`, to the occurrences of one recurring call in
//! `times/timings.rs`, and to passes of counter collection in `counters/passes.rs`.

use crate::thresholds::{JITTER_NS, STEADY_SHARE, TURN_NS};

/// What can keep a rank's peers waiting although the rank is on time.
#[derive(Clone, Copy, Default)]
pub struct Noise {
    /// A delay that is too small to matter beside the work itself.
    pub negligible_ns: f64,
    /// The longest that a punctual rank can keep its peers waiting on a shared GPU, counted in other processes' time
    /// slices.
    pub turns: f64,
}

impl Noise {
    /// The shortest delay that counts as being late.
    pub fn floor_ns(self) -> f64 {
        JITTER_NS.max(self.negligible_ns).max(self.turns * TURN_NS)
    }
}

/// Whether a rank that was late in `late` of `all` cases is late steadily. The two arguments may also be amounts of
/// waiting time.
pub fn is_steady(late: f64, all: f64) -> bool {
    late >= STEADY_SHARE * all
}
