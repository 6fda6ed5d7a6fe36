//! The job's own `cudaProfilerStart` and `cudaProfilerStop`.
//!
//! While a selection is active they would open and close ranges beside ours, and on every rank, so
//! they are held back. The selector `app` turns them into a range on the chosen rank.

use std::ffi::c_int;

use rangeshim_protocol::Target;
use rangeshim_protocol::journal::Flags;

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::driver::{Driver, Stream};
use crate::ranges::{self, DeviceStream, Event};
use crate::state::process::{self, Process};
use crate::state::rank::Rank;

pub fn start(forward: impl FnOnce() -> c_int) -> c_int {
    intercept(forward, |rank, thread, device| {
        let (plan, place) = (rank.plan(), DeviceStream { stream: Stream(0), device });
        let cursors = plan.cursors.iter().filter(|cursor| cursor.selector.target == Target::App);
        let wanted = cursors.map(|cursor| ranges::count(rank, thread, plan, cursor, Event::App, place)).count() != 0;
        if ranges::has_picked(rank, thread) {
            ranges::before_launch(rank, thread, Flags::NONE, 0);
        } else if !wanted && rank.is_chosen() {
            rank.warn("the job's own profiler start and stop calls are held back while a selection is active; `--select app` lets them through".into());
        }
    })
}

pub fn stop(forward: impl FnOnce() -> c_int) -> c_int {
    intercept(forward, |rank, thread, _| ranges::end_app(rank, thread))
}

/// Runs `instead` and answers success, or forwards if nothing is selected.
fn intercept(forward: impl FnOnce() -> c_int, instead: impl FnOnce(&Rank, &Thread, c_int)) -> c_int {
    Thread::with(|thread| {
        let held = guard::contain(|| {
            let process = (!thread.in_driver.is_set()).then(Process::wake)?.filter(|_| process::observing())?;
            // With no context the driver would refuse the call, and so it should.
            let device = Driver::get().filter(|_| process.makes_ranges())?.current_device()?;
            instead(process.rank_on(device)?, thread, device);
            Some(())
        });
        held.flatten().map_or_else(forward, |()| 0)
    })
}
