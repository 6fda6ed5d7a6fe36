//! Makes a collective's kernels start together, if their ranks share a CUDA context and GPU counters are being
//! collected for the collective.
//!
//! A profiler slows each launch, so the first rank's kernel would spin while it waits for the others, and the counters
//! would show that as work. So the first kernel is queued behind a host function, which returns once the last kernel
//! has been launched, and the other kernels behind a CUDA event that follows that function. None of the job's threads
//! waits, since waiting is forbidden inside NCCL's launches (rule 4 in `docs/architecture.md`).
//!
//! ```text
//! stream of rank 0   [ host function waits ....... ] [event] [ kernel 0 ]
//! stream of rank 1                       [ waits for event ] [ kernel 1 ]
//! host               launches kernel 0   launches kernel 1, and lets the host function return
//! ```

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::base::wait;
use crate::cuda::driver::{Context, Driver, Stream};
use crate::state::comm;
use crate::state::common_start::{CommonStart, HOLDING, RELEASED, TIMED_OUT};
use crate::state::event::Event;
use crate::state::plan::Match;
use crate::state::rank::Rank;

/// The host function that delays a collective's kernels until all are launched returns after this long in any case,
/// since NCCL's own host functions queue behind it.
const LONGEST_HOLD: Duration = Duration::from_millis(100);

/// Arranges for a collective's kernels on this GPU to start together, now that a profiler range has opened at the
/// selector match `start`. Otherwise the first kernel would spin while it waits for the others, and GPU counters would
/// show that as work. Nothing is done unless counters are collected (`needs.common_start`), the match is an NCCL call
/// that waits for all its ranks, and this process has several of those ranks on this GPU.
pub fn expect(rank: &Rank, start: &Match, context: Context) {
    let Event::Call { call, .. } = start.event else { return };
    if !start.plan.needs.common_start || !call.op.waits_for_all() {
        return;
    }
    let comm_of_call = comm::alive().find(|(comm, _)| comm.rank.slot == rank.slot && comm.index == call.comm);
    let Some((comm_of_call, _)) = comm_of_call else { return };
    // Count the members of the collective's communicator that are in this process and on this GPU. They all have the
    // same communicator `id`, and each has yet to launch its kernel.
    let missing =
        comm::alive().filter(|(comm, _)| (comm.id, comm.device) == (comm_of_call.id, comm_of_call.device)).count();
    if missing > 1 {
        *rank.common_start.lock() = Some(CommonStart { context, missing, barrier: None, outcome: Arc::default() });
    }
}

/// Makes the NCCL kernel that is about to be launched on `stream` wait until the same collective's kernels of the other
/// ranks on this GPU have been launched. `barrier` is a CUDA event that the first kernel's stream reaches only after a
/// host function, `hold`, has returned:
///
/// ```text
/// first kernel's stream    hold (blocks until the last launch), record barrier, kernel
/// any other's stream       wait for barrier, kernel
/// ```
pub fn before_launch(rank: &Rank, driver: &Driver, context: Context, stream: Stream) {
    let mut slot = rank.common_start.lock();
    // Do nothing unless `expect` has arranged for a profiled collective's kernels in this context to start together.
    let Some(start) = slot.as_mut().filter(|start| start.context == context) else { return };
    let is_held = driver.within(context, || match start.barrier {
        Some(barrier) => driver.make_wait(stream, barrier),
        None => {
            let outcome = Arc::clone(&start.outcome);
            start.barrier = driver.new_timing_event();
            start.barrier.is_some_and(|barrier| {
                driver.run_on_host(stream, move || hold(&outcome)) && driver.record(barrier, stream)
            })
        }
    });
    // If a CUDA call failed, the collective's kernels cannot be made to start together. Marking that as a timeout makes
    // the host function `hold` stop blocking the first kernel's stream.
    if !is_held {
        start.outcome.store(TIMED_OUT, SeqCst);
    }
}

/// The host function that blocks the first kernel's stream until the collective's last kernel has been launched, or
/// until `LONGEST_HOLD` has passed.
fn hold(outcome: &AtomicU8) {
    wait::until(LONGEST_HOLD, || outcome.load(SeqCst) != HOLDING);
    _ = outcome.compare_exchange(HOLDING, TIMED_OUT, SeqCst, SeqCst);
}

/// Counts the launch of one of a collective's kernels that are held back until all have been launched; `missing` is how
/// many are still to come. The last launch releases them, so that they start together. Returns true only then, and
/// false for an earlier launch, if no kernels in `context` are held back, or if the hold has failed or timed out.
pub fn after_launch(rank: &Rank, driver: &Driver, context: Context) -> bool {
    let mut slot = rank.common_start.lock();
    if let Some(start) = slot.as_mut()
        && start.context == context
    {
        start.missing -= 1;
    }
    let last = slot.take_if(|start| start.missing == 0);
    drop(slot);
    let Some(CommonStart { barrier: Some(barrier), outcome, .. }) = last else { return false };
    // CUDA lets an event be destroyed while streams still wait for it.
    driver.destroy_event(barrier);
    // Release the collective's kernels, which a host function on the first one's stream blocks while `outcome` is
    // `HOLDING`. If that function has timed out already, this fails, and the kernels did not start together.
    outcome.compare_exchange(HOLDING, RELEASED, SeqCst, SeqCst).is_ok()
}

/// Destroys the CUDA event that made a collective's kernels start together, now that the profiler range has ended,
/// perhaps before every kernel was launched.
pub fn end(rank: &Rank, context_lives: bool) {
    let barrier = rank.common_start.lock().take().and_then(|start| start.barrier);
    // If the CUDA context has ended, the event has gone with it, and must not be used.
    if context_lives && let Some((driver, barrier)) = Driver::get().zip(barrier) {
        driver.destroy_event(barrier);
    }
}
