//! Divides the time for which the punctual ranks wait in one span among those who keep them waiting.
//!
//! ```text
//!          by itself   waiting
//! rank 0   60 ms       45 ms     punctual: the span's time is divided as that of such ranks is
//! rank 1   90 ms       15 ms     a straggler, to which 30 ms of their waiting go
//! rank 2   60 ms       45 ms     punctual: the other 15 ms are left over
//! ```

use crate::times::parts::{Parts, RankSteps};

/// The ranks, by their indices, that are known to be late in one span.
#[derive(Clone, Default)]
pub struct Culprits {
    pub stragglers: Vec<usize>,
    pub pausing: Vec<usize>,
    /// How long those that pause do so in each of the span's steps, added up.
    pub paused_ns: f64,
    /// The ranks whose hosts are the last this time, in a job where that is another rank each time, and any others that
    /// are late without being blamed.
    pub in_turn: Vec<usize>,
}

/// The punctual ranks' waiting in the mean step of one span.
#[derive(Default)]
pub struct Waits {
    pub for_pauses_ns: f64,
    pub for_stragglers_ns: f64,
    pub brief_ns: f64,
    pub for_stages_ns: f64,
    pub left_over_ns: f64,
    /// Waiting that is no loss, since the rank's host had yet to launch what follows.
    pub bound_by_host_ns: f64,
}

impl Culprits {
    /// The indices of the punctual ranks, of `count` in all. If there is none, all count as punctual.
    pub fn punctual(&self, count: usize) -> Vec<usize> {
        let mut is_late = vec![false; count];
        self.stragglers.iter().chain(&self.pausing).chain(&self.in_turn).for_each(|rank| is_late[*rank] = true);
        let punctual = Vec::from_iter((0..count).filter(|rank| !is_late[*rank]));
        if punctual.is_empty() { (0..count).collect() } else { punctual }
    }
}

/// The mean of a `part` of the span with the index `span`, over the ranks at the indices `among`.
pub fn mean(ranks: &[RankSteps], among: &[usize], span: usize, part: impl Fn(&Parts) -> f64) -> f64 {
    among.iter().map(|rank| part(&ranks[*rank].spans[span])).sum::<f64>() / among.len() as f64
}

impl Waits {
    pub fn of(ranks: &[RankSteps], span: usize, culprits: &Culprits, punctual: &[usize]) -> Waits {
        let mean = |part: fn(&Parts) -> f64| mean(ranks, punctual, span, part);
        let bound_by_host_ns = mean(|parts| parts.held_ns().min(parts.own_ns() - parts.own_on_the_gpu_ns()));
        let mut left_ns = mean(Parts::held_ns) - bound_by_host_ns;
        let mut take = |most_ns: f64| {
            let taken_ns = most_ns.min(left_ns);
            left_ns -= taken_ns;
            taken_ns
        };
        let usual_ns = mean(Parts::own_ns);
        let excess_ns = |rank: &usize| (ranks[*rank].spans[span].own_ns() - usual_ns).max(0.0);
        // A straggler's pause is only what exceeds its usual delay. All of another rank's excess is its pause.
        let only_pausing = culprits.pausing.iter().filter(|rank| !culprits.stragglers.contains(rank));
        Waits {
            for_pauses_ns: take(culprits.paused_ns.max(only_pausing.map(excess_ns).sum())),
            for_stragglers_ns: take(culprits.stragglers.iter().map(excess_ns).sum()),
            brief_ns: take(mean(|parts| parts.brief_wait_ns as f64)),
            for_stages_ns: take(mean(|parts| parts.stage_wait_ns as f64)),
            left_over_ns: take(f64::INFINITY),
            bound_by_host_ns,
        }
    }
}
