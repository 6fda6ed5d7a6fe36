//! The job's own `cudaProfilerStart` and `cudaProfilerStop`.
//!
//! While selectors are active, those calls would open and close profiler ranges beside ours, and on every rank, so they
//! are not passed to the driver. The selector `app` turns them into a range on the rank that the user chose to profile.

use rangeshim_protocol::Target;
use rangeshim_protocol::journal::Flags;

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::control::{membership, startup};
use crate::cuda::driver::{CudaResult, DeviceStream, Driver, Stream};
use crate::ranges;
use crate::state::event::Event;
use crate::state::rank::Rank;

const HELD_BACK: &str = "the job's own cudaProfilerStart and cudaProfilerStop calls are held back while a selector is \
    active; `--select app` lets them through";

/// Handles the job's own `cuProfilerStart`. If we were asked to make profiler ranges, the call does not reach the
/// driver, and instead opens a range if the user's selector `app` picks it. Otherwise the call is only forwarded.
pub fn start(forward: impl FnOnce() -> CudaResult) -> CudaResult {
    intercept(forward, |rank, thread, stream| {
        let matches = rank.plan().selectors_where(|selector| selector.target == Target::App);
        // Count the job's `cuProfilerStart` as a match of the `app` selector, whose `skip=`, `every=` and `count=`
        // decide whether it gets a profiler range. There is no launch of GPU work to wait for, so the range then opens
        // at once, with 0 NCCL calls in it.
        ranges::count_matches(rank, thread, matches, Event::App, stream);
        let was_picked = ranges::open_if_picked(rank, thread, Flags::NONE, 0);
        // If there is no `app` selector, tell the user on the profiled ranks that the job's call had no effect.
        if !was_picked && matches.is_empty() && rank.is_chosen() {
            rank.warn(HELD_BACK.into());
        }
    })
}

pub fn stop(forward: impl FnOnce() -> CudaResult) -> CudaResult {
    intercept(forward, |rank, thread, _| ranges::end_app(rank, thread))
}

/// Runs `instead` in place of the job's profiler start or stop, and returns success. If we were not asked to make
/// profiler ranges, the job's call is forwarded to the driver.
fn intercept(forward: impl FnOnce() -> CudaResult, instead: impl FnOnce(&Rank, &Thread, DeviceStream)) -> CudaResult {
    Thread::with(|thread| {
        let Some((rank, stream)) = guard::contain(|| caller_to_hold_back(thread)).flatten() else { return forward() };
        guard::contain(|| instead(rank, thread, stream));
        CudaResult::SUCCESS
    })
}

/// Returns the calling thread's rank and default stream if its `cuProfilerStart` or `cuProfilerStop` is to be kept from
/// the driver, and `None` if it is to be forwarded. The job's calls are kept back while the user has us make profiler
/// ranges, since they would start or stop the same profiler as we do.
fn caller_to_hold_back(thread: &Thread) -> Option<(&'static Rank, DeviceStream)> {
    // A call from inside the driver, or from our own measuring code, is not the job's.
    if thread.in_driver.is_set() {
        return None;
    }
    let process = startup::process_if_selecting()?;
    if !switches::observing() || !process.policy().makes_ranges() {
        return None;
    }
    // If the thread has no CUDA context, return `None`, so that the job's call reaches the driver and fails as it would
    // without us.
    let stream = DeviceStream { stream: Stream(0), device: Driver::get()?.current_device()? };
    Some((membership::rank_on(process, thread, stream)?, stream))
}
