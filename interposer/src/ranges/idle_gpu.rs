//! Waits for NCCL work to end before a profiler starts or stops. This wait has a time limit, whereas the profiler
//! itself would wait for the whole GPU without one (rule 8 in `docs/architecture.md`).

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::state::plan::Plan;
use crate::state::rank::Rank;
use crate::sync::gate::{self, GateClosed};
use crate::sync::slow_work::{self, Unlaunched};

/// Once this many waits for an idle GPU have timed out, a rank stops waiting, so that the job is not slowed for good.
const MOST_VAIN_WAITS: u32 = 3;

/// Returns how long `rank` may wait for running NCCL work to end, before a profiler range opens or closes.
pub fn wait_limit(rank: &Rank) -> Duration {
    if rank.vain_waits.load(Relaxed) < MOST_VAIN_WAITS { rank.process.settings.timeout } else { Duration::ZERO }
}

/// The error for a wait for an idle GPU that timed out with NCCL work still running.
pub struct TimedOut;

/// Waits, for a bounded time, until no NCCL work is running, if the profiler that `plan` serves waits for the whole GPU
/// as it starts or stops. That profiler's own wait has no bound, and could deadlock on a kernel that waits for another
/// rank. Returns a guard that holds back new NCCL launches, `Ok(None)` if no wait is needed, or `TimedOut`.
///
/// The rank's latest `unlaunched` calls are in its journal, but are not running: this thread has yet to launch them.
pub fn await_idle_gpu(
    rank: &Rank,
    plan: &Plan,
    timeout: Duration,
    unlaunched: u64,
) -> Result<Option<GateClosed>, TimedOut> {
    if !plan.needs.idle_gpu {
        return Ok(None);
    }
    let unlaunched = Unlaunched::latest(rank, unlaunched);
    // Wait up to `timeout` for a moment when all NCCL streams are idle, and from then on block new NCCL launches (close
    // the gate) until `closed` is dropped. `None` means that no such moment came.
    let mut closed = gate::close_when_idle(rank.process, timeout);
    if closed.is_none() && !timeout.is_zero() {
        // NCCL work is still running after `timeout`. Keep waiting while all ranks' journals show that it can end by
        // itself, and so is slow and not stuck. If this wait fails too, it is counted: after `MOST_VAIN_WAITS`
        // failures, the rank no longer waits for an idle GPU.
        closed = slow_work::keep_waiting(rank, unlaunched, timeout);
        rank.vain_waits.fetch_add(closed.is_none().into(), Relaxed);
    }
    closed.map(Some).ok_or(TimedOut)
}
