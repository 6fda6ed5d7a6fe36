//! Takes a range through its life: picked at a match, opened where its work is launched, and closed after its last
//! launch. `state::range_slot` decides each step; this layer does the waiting, the journal and the back end's part.

mod close;
mod counting;
mod launch;
mod open;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use self::close::{close_if_due, close_without_context, cut_short, end_app, replace_plan, report_early_end};
pub use self::counting::count_matches;
pub use self::launch::{add_calls, around_batch, around_kernel, record_choice, record_kernels};
pub use self::open::{open_if_picked, pass_over};
use crate::state::range_slot::RangeSlot;
use crate::state::rank::Rank;
use crate::state::schedule::Plan;
use crate::sync::gate::{self, GateClosed};
use crate::sync::slow_work::{self, Unlaunched};

/// Waits in vain after which a rank stops waiting, so that the job is not slowed for good.
const MOST_VAIN_WAITS: u32 = 3;

/// How long `rank` waits for NCCL work to end.
pub fn wait_limit(rank: &Rank) -> Duration {
    if rank.vain_waits.load(Relaxed) < MOST_VAIN_WAITS { rank.process.settings.timeout } else { Duration::ZERO }
}

/// Takes a step that may flag the range, and copies the flags to the journal before another range can take its place.
fn update<T>(rank: &Rank, step: impl FnOnce(&mut RangeSlot) -> T) -> T {
    rank.range.with(|slot| {
        let result = step(slot);
        if let Some(range) = slot.active()
            && let Some(placement) = range.placement()
        {
            rank.journal().flag_range(placement.journal_index, range.flags);
        }
        result
    })
}

/// NCCL work was still running when a wait ended.
struct TimedOut;

/// If the plan's back end will wait for the GPU, closes the gate once no NCCL work is running (rule 8). The latest
/// `unlaunched` calls of the rank wait for this thread.
fn await_idle_gpu(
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
