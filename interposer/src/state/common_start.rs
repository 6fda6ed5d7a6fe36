//! What a rank remembers while the kernels of a profiled collective, from several ranks on one GPU, are kept from
//! starting until all have been launched. `sync::common_start` uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use crate::cuda::driver::{Context, CudaEvent};

pub struct CommonStart {
    pub context: Context,
    /// How many of the collective's ranks on this GPU have yet to launch their kernels.
    pub missing: usize,
    /// The CUDA event for which the collective's kernels wait, so that they start together. It is made when the first
    /// of them is launched.
    pub barrier: Option<CudaEvent>,
    /// `HOLDING` while the collective's kernels are kept from starting. The launch of the last one makes it `RELEASED`,
    /// unless the time limit has made it `TIMED_OUT` first.
    pub outcome: Arc<AtomicU8>,
}

pub const HOLDING: u8 = 0;
pub const RELEASED: u8 = 1;
pub const TIMED_OUT: u8 = 2;
