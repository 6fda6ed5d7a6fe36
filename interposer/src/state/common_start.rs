//! What a rank remembers while the kernels of its range's collective wait for each other. `sync::common_start` uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use crate::cuda::driver::{Context, Timer};

pub struct CommonStart {
    pub context: Context,
    /// Members of the collective on this GPU whose kernels have yet to be launched.
    pub missing: usize,
    /// From the first launch on, the event behind which the kernels wait.
    pub barrier: Option<Timer>,
    /// `HOLDING`, until the last launch makes it `RELEASED` or the end of the wait makes it `TIMED_OUT`.
    pub outcome: Arc<AtomicU8>,
}

pub const HOLDING: u8 = 0;
pub const RELEASED: u8 = 1;
pub const TIMED_OUT: u8 = 2;
