//! The job's own `cudaProfilerStart` and `cudaProfilerStop`.
//!
//! While a selection is active they would open and close ranges beside ours, and on every rank, so
//! they are held back. The selector `app` turns them into a range on the chosen rank.

use rangeshim_protocol::Target;
use rangeshim_protocol::journal::Flags;

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::control::{membership, startup};
use crate::cuda::driver::{CudaResult, DeviceStream, Driver, Stream};
use crate::ranges;
use crate::state::event::Event;
use crate::state::rank::Rank;

const HELD_BACK: &str = "the job's own profiler start and stop calls are held back while a selection is active; \
    `--select app` lets them through";

/// Handles the job's own `cuProfilerStart`. It opens a range if the selector `app` picks it, and is otherwise held
/// back.
pub fn start(forward: impl FnOnce() -> CudaResult) -> CudaResult {
    intercept(forward, |rank, thread, stream| {
        let matches = rank.plan().selectors_where(|selector| selector.target == Target::App);
        ranges::count_matches(rank, thread, matches, Event::App, stream);
        let was_picked = ranges::open_if_picked(rank, thread, Flags::NONE, 0);
        if !was_picked && matches.is_empty() && rank.is_chosen() {
            rank.warn(HELD_BACK.into());
        }
    })
}

pub fn stop(forward: impl FnOnce() -> CudaResult) -> CudaResult {
    intercept(forward, |rank, thread, _| ranges::end_app(rank, thread))
}

/// Runs `instead` in place of the job's call and answers success. If the policy makes no ranges, the call is forwarded.
fn intercept(forward: impl FnOnce() -> CudaResult, instead: impl FnOnce(&Rank, &Thread, DeviceStream)) -> CudaResult {
    Thread::with(|thread| {
        let Some((rank, stream)) = guard::contain(|| caller_to_hold_back(thread)).flatten() else { return forward() };
        guard::contain(|| instead(rank, thread, stream));
        CudaResult::SUCCESS
    })
}

/// Returns the calling thread's rank and default stream, if the thread's profiler call is to be held back from the
/// driver.
fn caller_to_hold_back(thread: &Thread) -> Option<(&'static Rank, DeviceStream)> {
    if thread.in_driver.is_set() {
        return None;
    }
    let process = startup::process_if_selecting()?;
    if !switches::observing() || !process.policy().makes_ranges() {
        return None;
    }
    // With no context the driver would refuse the call, and so it should.
    let stream = DeviceStream { stream: Stream(0), device: Driver::get()?.current_device()? };
    Some((membership::rank_on(process, thread, stream)?, stream))
}
