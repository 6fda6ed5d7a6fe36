//! Limits what `--time` spends on reading the stack of every call.
//!
//! The report finds the training step best if every NCCL call has its call site. A training job hardly notices the cost
//! of reading those, but a benchmark of small collectives would, and its times would then be wrong. So the cost is
//! added up over each period of a fixed number of calls. Once it is too great a share of a period's time, no more
//! stacks are read to find the step. Reading only some would be worse than reading none, because a call with a site and
//! the same call without one look like different calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The cost of reading call stacks is checked against its limit once in this many NCCL calls.
const CALLS_IN_A_PERIOD: u64 = 4096;
/// Reading call stacks may take at most one part in this many of the elapsed time, measured over `CALLS_IN_A_PERIOD`
/// calls.
const AFFORDABLE_PART: u64 = 50;
/// Reading one call stack counts as taking at most this long. A read that takes longer has met a stack not seen before,
/// or its thread was preempted, so it is not typical.
const HIGHEST_CHARGE_NS: u64 = 50_000;

#[derive(Default)]
pub struct SiteBudget {
    calls: AtomicU64,
    spent_ns: AtomicU64,
    period_began: AtomicU64,
}

impl SiteBudget {
    /// Adds the cost of reading one call stack, between the times `from` and `to`. Returns false if reading stacks has
    /// taken too great a share of the job's time, and should stop. The times are in nanoseconds. Costs are added up
    /// over a period of a fixed number of calls, and only a period's last call can return false.
    pub fn charge(&self, from: u64, to: u64) -> bool {
        let place_in_period = self.calls.fetch_add(1, Relaxed) % CALLS_IN_A_PERIOD;
        if place_in_period == 0 {
            self.period_began.store(from, Relaxed);
            self.spent_ns.store(0, Relaxed);
        }
        // Add the time that this read of a call stack took, up to a cap. A very slow read, as when its thread was
        // preempted, is not typical and must not use up the budget.
        let spent_ns = self.spent_ns.fetch_add(to.saturating_sub(from).min(HIGHEST_CHARGE_NS), Relaxed);
        let period_ns = to.saturating_sub(self.period_began.load(Relaxed));
        place_in_period != CALLS_IN_A_PERIOD - 1 || spent_ns <= period_ns / AFFORDABLE_PART
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The call at which the budget runs out, if each stack takes 2 µs to read.
    fn first_refusal(ns_between_calls: u64) -> Option<u64> {
        let budget = SiteBudget::default();
        (0..100_000).find(|call| !budget.charge(call * ns_between_calls, call * ns_between_calls + 2000))
    }

    #[test]
    fn a_training_job_can_afford_every_site_and_a_benchmark_only_one_period() {
        assert_eq!(first_refusal(200_000), None);
        assert_eq!(first_refusal(20_000), Some(CALLS_IN_A_PERIOD - 1));
    }
}
