//! Finds the time in which a server's ranks wait for each other on their hosts.
//!
//! Servers often agree on each step over Gloo. A rank that is late before that keeps its peers' hosts waiting, and all
//! then launch together, so no kernel waits. Only the samples show it: the peers are inside `torch.distributed` with
//! idle GPUs.

use std::collections::BTreeMap;

use super::parts::{Parts, RankSteps};
use super::spans::Stretch;
use crate::thresholds::HOST_WAIT_STANDARD_ERRORS;

/// Counts as waiting the time that each of `ranks` spends in collectives of its host, beyond what the last to come
/// does.
///
/// One step has too few samples to tell its own. So steps are pooled if their idle times are of one magnitude, which
/// keeps pauses apart from usual steps.
pub fn add(ranks: &mut [RankSteps], stretch: &Stretch) {
    let mut pools = BTreeMap::<u32, Vec<usize>>::new();
    for &at in &stretch.watched {
        let idle_ns = ranks.iter().map(|rank| rank.spans[at].idle_ns).max().unwrap_or(0);
        pools.entry(idle_ns.max(1).ilog(4)).or_default().push(at);
    }
    let mut added = vec![vec![Parts::default(); stretch.spans.len()]; ranks.len()];
    for pool in pools.values() {
        let shares = waiting_shares(ranks, stretch, pool);
        for &at in pool {
            let wait_ns = |rank: usize| (shares[rank] * ranks[rank].spans[at].idle_ns as f64) as u64;
            let longest_ns = (0..ranks.len()).map(wait_ns).max().unwrap_or(0);
            for (rank, own) in added.iter_mut().enumerate() {
                let exposed_ns = wait_ns(rank);
                own[at] = Parts {
                    exposed_ns,
                    exposed_wait_ns: exposed_ns,
                    caused_ns: longest_ns - exposed_ns,
                    ..Parts::default()
                };
            }
        }
    }
    for (rank, own) in ranks.iter_mut().zip(added) {
        rank.add_communication(stretch, &own);
        rank.samples.count_host_waits_as_communication(|span| own[span].exposed_ns != 0);
    }
}

/// Returns, for each of `ranks`, the share of its GPU's idle time that its host spends waiting for the other hosts.
/// Only the spans at the indices `pool` count.
fn waiting_shares(ranks: &[RankSteps], stretch: &Stretch, pool: &[usize]) -> Vec<f64> {
    let counts = Vec::from_iter(ranks.iter().map(|rank| rank.samples.count_in(pool)));
    let least = counts.iter().map(|counts| counts.awaiting_peers).min().unwrap_or(0);
    let pool_ns = stretch.time_in(pool) as f64;
    let share = |at: usize| {
        let more = (counts[at].awaiting_peers - least) as f64;
        if more <= HOST_WAIT_STANDARD_ERRORS * ((counts[at].awaiting_peers + least) as f64).sqrt() {
            return 0.0;
        }
        let idle_ns = pool.iter().map(|span| ranks[at].spans[*span].idle_ns as f64 * stretch.spans[*span].steps as f64);
        (pool_ns * counts[at].share_of(more) / idle_ns.sum::<f64>().max(1.0)).min(1.0)
    };
    (0..ranks.len()).map(share).collect()
}
