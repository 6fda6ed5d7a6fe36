//! The wait for NCCL work to end, before a profiler starts or stops (rule 8).

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::state::plan::Plan;
use crate::state::rank::Rank;
use crate::sync::gate::{self, GateClosed};
use crate::sync::slow_work::{self, Unlaunched};

/// Once this many waits for an idle GPU have timed out, a rank stops waiting, so that the job is not slowed for good.
const MOST_VAIN_WAITS: u32 = 3;

/// Returns how long `rank` may wait for NCCL work to end, before a range opens or closes.
pub fn wait_limit(rank: &Rank) -> Duration {
    if rank.vain_waits.load(Relaxed) < MOST_VAIN_WAITS { rank.process.settings.timeout } else { Duration::ZERO }
}

/// NCCL work was still running when a wait ended.
pub struct TimedOut;

/// If the plan's profiler will wait for the whole GPU, waits until no NCCL work is running, and keeps new work out
/// while the result lives (rule 8). The rank's latest `unlaunched` calls are journalled, but wait for this thread to
/// launch them.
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
    let mut closed = gate::close_when_idle(rank.process, timeout);
    if closed.is_none() && !timeout.is_zero() {
        closed = slow_work::keep_waiting(rank, unlaunched, timeout);
        rank.vain_waits.fetch_add(closed.is_none().into(), Relaxed);
    }
    closed.map(Some).ok_or(TimedOut)
}
