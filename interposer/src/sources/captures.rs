//! Handles the calls that begin and end CUDA stream capture, during which no profiler may start or stop (rule 5).

use scopeguard::ScopeGuard;

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::driver::CudaResult;
use crate::ranges;
use crate::state::process;
use crate::sync::capture;

/// The results of `cuStreamEndCapture` after which the capture is over: success, and the errors "invalidated" and
/// "unjoined".
const ENDED: [CudaResult; 3] = [CudaResult::SUCCESS, CudaResult(901), CudaResult(904)];

/// Forwards a call that begins a stream capture, and runs `begun` if the capture has begun.
pub fn begin(forward: impl FnOnce() -> CudaResult, begun: impl FnOnce()) -> CudaResult {
    Thread::with(|thread| {
        // Only the job's own stream captures are tracked. A call from inside another driver call, or from our own code,
        // is just forwarded.
        if thread.in_driver.is_set() {
            return forward();
        }
        // Count the stream capture before it begins, so that no profiler starts or stops from here on. If the driver's
        // call then fails or unwinds, a drop guard undoes the count.
        capture::count_begin();
        let unless_begun = scopeguard::guard(thread, ended);
        let result = thread.in_driver.during(forward);
        if result.is_success() {
            ScopeGuard::into_inner(unless_begun);
            guard::contain(begun);
        }
        result
    })
}

/// Forwards `cuStreamEndCapture`, and lowers our count of running stream captures if the call has ended one.
pub fn end(forward: impl FnOnce() -> CudaResult) -> CudaResult {
    Thread::with(|thread| {
        let nested = thread.in_driver.is_set();
        let result = thread.in_driver.during(forward);
        // Lower our count of running stream captures if `cuStreamEndCapture` has succeeded, or has found the capture
        // invalidated or unjoined. If this call is `nested` in another driver call or in our own code, its capture was
        // never counted.
        if !nested && ENDED.contains(&result) {
            ended(thread);
        }
        result
    })
}

/// Counts a stream capture as over. No profiler range can close during a capture, so if no other capture is running,
/// this closes the ranges that are past their end.
fn ended(thread: &Thread) {
    // No range is closed from inside an NCCL call, because closing may wait for the GPU.
    if capture::count_end() && !thread.in_nccl.is_set() {
        for rank in process::all_ranks() {
            guard::contain(|| ranges::close_if_due(rank, thread, ranges::wait_limit(rank)));
        }
    }
}
