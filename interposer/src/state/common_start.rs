//! What a rank remembers while the kernels of its range's collective wait for each other. `sync::common_start` uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use crate::cuda::driver::{Context, CudaEvent};

pub struct CommonStart {
    pub context: Context,
    /// How many of the collective's members on this GPU have yet to launch their kernels.
    pub missing: usize,
    /// The CUDA event behind which the kernels wait. It is made at the first launch.
    pub barrier: Option<CudaEvent>,
    /// The state is `HOLDING` until the last launch makes it `RELEASED`, or the wait's time limit makes it `TIMED_OUT`.
    pub outcome: Arc<AtomicU8>,
}

pub const HOLDING: u8 = 0;
pub const RELEASED: u8 = 1;
pub const TIMED_OUT: u8 = 2;
