//! Sets of ranks that no call of the step links, such as the replicas of a server. Each keeps its own pace.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::parts::{RankSteps, ShareOfStep};
use super::timings::Timing;
use crate::job::RankId;

/// The rank `leader`, and the ranks that are connected to it, directly or through other ranks, by the communicators
/// that are used in the step.
pub fn linked_to(leader: RankId, timings: &[Timing]) -> BTreeSet<RankId> {
    let in_the_step = || timings.iter().filter(|timing| timing.is_in_the_step());
    let memberships = || in_the_step().flat_map(|timing| timing.ranks.iter().map(|own| (own.rank, timing.comm_id)));
    let ranks = Vec::from_iter(BTreeSet::from_iter(memberships().map(|(rank, _)| rank).chain([leader])));
    let place_of = |rank: RankId| ranks.partition_point(|other| *other < rank);
    let mut joined = UnionFind::new(ranks.len());
    let mut first_members = BTreeMap::new();
    for (rank, comm_id) in memberships() {
        joined.union(place_of(rank), *first_members.entry(comm_id).or_insert(place_of(rank)));
    }
    ranks.iter().copied().filter(|rank| joined.equiv(place_of(leader), place_of(*rank))).collect()
}

/// Takes all other replicas than that of `leader` out of `ranks`, and their `timings` out of the step. Their times
/// without requests would pass for stalls within the leader's steps. Returns their ranks, or does nothing if one of
/// them is `slow`.
pub fn leave_out_others(
    leader: RankId,
    mut slow: impl Iterator<Item = RankId>,
    ranks: &mut Vec<RankSteps>,
    timings: &mut [Timing],
) -> Vec<RankId> {
    let own = linked_to(leader, timings);
    if slow.any(|rank| !own.contains(&rank)) {
        return Vec::new();
    }
    for timing in timings.iter_mut().filter(|timing| !own.contains(&timing.ranks[0].rank)) {
        timing.share_of_step = ShareOfStep::default();
    }
    ranks.extract_if(.., |it| !own.contains(&it.rank)).map(|it| it.rank).collect()
}
