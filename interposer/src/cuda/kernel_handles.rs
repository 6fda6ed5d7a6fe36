//! Follows the driver's calls that give the job handles of kernels.

use crate::base::guard;
use crate::cuda::driver::{CudaResult, Function};
use crate::cuda::kernel_kinds::{self, HandleKind};
use crate::cuda::kernel_skip_cache;

/// Forwards a driver call that writes up to `count` kernel handles to `out`, and notes their `kind`: `CUfunction` or
/// `CUkernel`. Under Nsight Compute, asking for a kernel's name with the wrong kind crashes.
///
/// # Safety
/// `out` must be null, or valid for `count` handles if the call succeeds.
pub unsafe fn note_handles(
    kind: HandleKind,
    out: *const usize,
    count: usize,
    forward: impl FnOnce() -> CudaResult,
) -> CudaResult {
    let result = forward();
    // `guard::contain` keeps a panic in our bookkeeping from reaching the job.
    guard::contain(|| {
        if result.is_success() && !out.is_null() {
            // SAFETY: the caller vouches for the array.
            let handles = unsafe { std::slice::from_raw_parts(out, count) };
            // The skip cache lists the kernels that none of the user's selectors match. A handle may have belonged to a
            // kernel that has since been unloaded, so its entry is dropped.
            handles.iter().for_each(|handle| kernel_skip_cache::forget(Function(*handle)));
            kernel_kinds::note(handles, kind);
        }
    });
    result
}
