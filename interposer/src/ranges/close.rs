//! Closes a range (the stretch of a rank's GPU work that is profiled or counted), at its planned end or early.

use std::time::Duration;

use super::idle_gpu::{TimedOut, await_idle_gpu, wait_limit};
use crate::base::log;
use crate::base::switches::{self, WatchReason};
use crate::base::thread::Thread;
use crate::cuda::driver::Driver;
use crate::state::backend::Closing;
use crate::state::plan::Plan;
use crate::state::range_slot::{ActiveRange, RangeId, RangeSlot};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, EarlyEnd};
use crate::sync::capture::{self, Exclusion};
use crate::sync::gate::GateClosed;
use crate::sync::{common_start, nonblocking};

/// Ends the range that the job's own `cudaProfilerStart` opened, now that the job has called `cudaProfilerStop`.
pub fn end_app(rank: &Rank, thread: &Thread) {
    if rank.range.with(RangeSlot::end_app) {
        close_if_due(rank, thread, wait_limit(rank));
    }
}

/// Ends the rank's profiler range early, because the selected call that was to end it will never come.
pub fn cut_short(rank: &Rank, thread: &Thread, why: EarlyEnd) {
    rank.update_range(|slot| slot.cut_short(why));
    report_early_end(rank);
    close_if_due(rank, thread, wait_limit(rank));
}

/// Ends an open profiler range whose CUDA context is gone. There is no GPU work left to wait for, and no profiler to
/// stop.
pub fn close_without_context(rank: &Rank, thread: &Thread, id: RangeId) {
    rank.update_range(|slot| slot.cut_short(EarlyEnd::ContextEnded));
    finish(rank, thread, id, RangeContext::Ended);
}

/// Gives `rank` the `plan` for a new policy. A profiler range of the old policy is marked to close at the rank's next
/// launch. This logs nothing, so that it can run under the registry's lock; [`report_early_end`] must follow.
pub fn replace_plan(rank: &Rank, plan: &'static Plan, why: EarlyEnd) {
    rank.update_range(|slot| slot.replace_plan(plan, why));
    rank.set_plan(plan);
}

/// Warns that the rank's profiler range ends before it has covered all the selected calls, if that is so and the user
/// has not been told yet.
pub fn report_early_end(rank: &Rank) {
    if let Some((cursor, why)) = rank.range.with(RangeSlot::take_unreported) {
        rank.warn(format!(
            "a profiler range of `{}` ends before its last selected call, because {}",
            cursor.selector,
            why.explanation()
        ));
    }
}

/// Closes the rank's profiler range if it is still open although it should have ended. `timeout` is how long to wait
/// for running NCCL work, unless that is known to be slow and not stuck.
pub fn close_if_due(rank: &Rank, thread: &Thread, timeout: Duration) {
    if let Some(range) = rank.range.active().filter(ActiveRange::is_due) {
        close(rank, thread, &range, timeout);
    }
}

/// Closes `range`, unless another thread does so first. If that cannot be done safely now, the range stays open, and is
/// marked to close at the next chance.
pub(super) fn close(rank: &Rank, thread: &Thread, range: &ActiveRange, timeout: Duration) {
    match await_safe_moment(rank, thread, range.start.plan, timeout) {
        Ok(_held_until_closed) => finish(rank, thread, range.id, RangeContext::Alive),
        Err(delay) => {
            if rank.update_range(|slot| slot.postpone_closing(range.id)) {
                let selector = range.start.cursor.selector;
                let why = delay.explanation();
                rank.warn(format!(
                    "a profiler range of `{selector}` stays open past its last selected call, because {why}"
                ));
            }
        }
    }
}

/// Waits until the rank's profiler range can close without a deadlock or a broken stream capture. While the returned
/// guards live, no capture begins, and no NCCL work is launched if the profiler that `plan` serves needs an idle GPU.
fn await_safe_moment(
    rank: &Rank,
    thread: &Thread,
    plan: &Plan,
    timeout: Duration,
) -> Result<(Exclusion, Option<GateClosed>), Delay> {
    if let Some(backend) = rank.backends.ranges_for(plan) {
        backend.may_close(plan, thread)?;
    }
    let no_capture = capture::exclude().ok_or(Delay::Capturing)?;
    // Count the calls that this thread has made for the rank in an NCCL group that is still open. They are in the
    // rank's journal but not yet launched, so the wait for an idle GPU must not mistake them for running work.
    let unlaunched = if thread.waiting_ranks().contains(rank.slot) { thread.calls_of(rank.slot) } else { 0 };
    let gate = await_idle_gpu(rank, plan, timeout, unlaunched).map_err(|TimedOut| Delay::GpuIsBusy)?;
    // `gate` is `None` if the profiler needs no idle GPU, so that we have not waited for one. We must then still wait
    // for non-blocking communicators: they launch their kernels after the NCCL call has returned, and those kernels
    // belong inside the profiler range.
    if gate.is_none() && !nonblocking::await_launches(rank.process, timeout) {
        return Err(Delay::NotLaunched);
    }
    Ok((no_capture, gate))
}

/// Whether the CUDA context in which a range opened may still be used.
#[derive(PartialEq)]
enum RangeContext {
    Alive,
    Ended,
}

/// Closes the profiler range `id`, unless another thread has done so: updates the rank's state, stops the profiler or
/// the counters, and writes the rank's journal. The caller has found a safe moment for that.
fn finish(rank: &Rank, thread: &Thread, id: RangeId, its_context: RangeContext) {
    let context_lives = its_context == RangeContext::Alive;
    // If the profiler range is ending before its last selected call, warn the user first. `report_early_end` warns only
    // of an open range, so it would do nothing once closing has begun.
    report_early_end(rank);
    let Some(range) = rank.range.with(|slot| slot.begin_closing(id)) else { return };
    // On every return path, mark the profiler range as closed. That lets the rank open its next range, and releases any
    // other ranks of this process that are waiting for this range to close.
    scopeguard::defer!(rank.range.with(RangeSlot::closed));
    // Undo two things that opening the profiler range set up: our hooks' recording of each kernel launch, and the CUDA
    // event that makes a collective's kernels start together if their ranks share a GPU.
    switches::unwatch_launches(WatchReason::Measuring);
    common_start::end(rank, context_lives);
    let Some(placement) = range.placement() else { return };
    let Some(driver) = Driver::get() else { return };
    let plan = range.start.plan;
    let context = context_lives.then_some(placement.context);
    let ActiveRange { flags, calls, choice, skew_ns, .. } = range;
    let closing = Closing { plan, flags, calls, choice, skew_ns, driver, context, thread };

    // This closure records in the rank's journal that the profiler range has closed. `backend.close` decides when to
    // call it, because it must run before a profiler's stop, in which Nsight Compute may end the process.
    let write_journal = || {
        // `close_range` returns the number of kernels that were launched in the profiler range.
        if rank.journal().close_range(placement.journal_index) == Some(0) {
            rank.warn(format!(
                "no kernel was launched in a range of `{}`, so a profiler has no GPU work to show for it",
                range.start.cursor.selector
            ));
        }
        // If the run directory is on a network file system, this copies the rank's journal there.
        rank.store.publish();
    };
    if let Some(backend) = rank.backends.ranges_for(plan) {
        thread.in_driver.during(|| backend.close(rank, &closing, &write_journal));
    }
    log::info(format_args!("range closed"));
}
