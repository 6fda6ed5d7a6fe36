//! Finds *routed exchanges*: all-to-alls of grouped sends and receives that leave out their empty transfers, as some
//! mixture-of-experts jobs do. Their peers differ from call to call.
//!
//! One group does not show this: a rank whose tokens all go to one neighbour looks like a pipeline's stage. So all the
//! groups that a rank makes from one *place* (a call site, a communicator and an element type) are judged together.
//! A group is *wide* if it has a transfer to the rank itself, or more than two peers. No pipeline or ring makes such a
//! group. If a place makes wide groups that differ in their peers, every group from there is an exchange.
//!
//! These are places of rank 1 of 4, with `s2` for a send to rank 2 and `r0` for a receive from rank 0:
//!
//! ```text
//! groups                                             verdict
//! [s0 s1 r1 r3]  [s2 r0]  [s0 s2 s3 r2]              routed: the first and the last are wide, and differ
//! [r0]  [s2 r2]  [s0 r0]  [s0 s2 r0 r2]              not routed: a pipeline, with no wide group
//! [s1 r0 r1 r2 r3]  [s1 r0 r1 r2 r3]                 not routed: a gather, whose peers stay the same
//! ```
//!
//! Selectors cannot use this rule. They must decide at each group, alike on all ranks, so `op=alltoallv` counts only
//! the groups that cover every member.

use std::collections::BTreeSet;

use rangeshim_protocol::journal::{Recent, Snapshot, TextId};
use rangeshim_protocol::{Dtype, Op};
use rustc_hash::{FxHashMap, FxHashSet};

/// A rank of a pipeline or of a ring has at most this many peers.
const MOST_NEIGHBOURS: usize = 2;

/// Where a group of sends and receives is made.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    /// The communicator, by the number that it keeps if the job makes it anew.
    lane: u16,
    dtype: Option<Dtype>,
    pub site: Option<TextId>,
}

/// The places from which a rank makes routed exchanges.
#[derive(Default)]
pub struct RoutedPlaces {
    routed: FxHashSet<Place>,
    /// For the site of a receive, the site of a send that has been in a group with it. A job may send on one line and
    /// receive on the next, and a group with nothing to send is still of the same place.
    sending_sites: FxHashMap<TextId, TextId>,
}

impl RoutedPlaces {
    /// Judges the places of the NCCL groups among `calls`, which are calls of the rank that wrote `journal`.
    pub fn find(calls: &[Recent], journal: &Snapshot) -> RoutedPlaces {
        let groups = calls.chunk_by(Recent::is_grouped_with).filter(|group| group.len() > 1);
        let all_transfers = Vec::from_iter(groups.flat_map(transfers_by_comm));
        let mut places = RoutedPlaces::default();
        for transfers in &all_transfers {
            if let Some((receiving, sending)) = first_site(transfers, Op::Recv).zip(first_site(transfers, Op::Send)) {
                places.sending_sites.entry(receiving).or_insert(sending);
            }
        }
        let mut first_wide_peers = FxHashMap::default();
        for transfers in all_transfers.iter().filter(|transfers| is_wide(transfers, journal)) {
            let place = places.place_of(transfers);
            let peers = BTreeSet::from_iter(transfers.iter().map(|it| (it.call.op, it.call.peer)));
            if *first_wide_peers.entry(place).or_insert_with(|| peers.clone()) != peers {
                places.routed.insert(place);
            }
        }
        places
    }

    /// The place of the sends and receives that `group` has on the communicator `comm`, if they are a routed exchange.
    pub fn routed_place(&self, group: &[Recent], comm: u32) -> Option<Place> {
        if self.routed.is_empty() || group[0].details.group == 0 {
            return None;
        }
        let transfers = transfers_by_comm(group).into_iter().find(|transfers| transfers[0].call.comm == comm)?;
        Some(self.place_of(&transfers)).filter(|place| self.routed.contains(place))
    }

    fn place_of(&self, transfers: &[&Recent]) -> Place {
        let site_if_it_sent = || {
            let receiving = first_site(transfers, Op::Recv)?;
            Some(*self.sending_sites.get(&receiving).unwrap_or(&receiving))
        };
        let site = first_site(transfers, Op::Send).or_else(site_if_it_sent);
        Place { lane: transfers[0].details.lane, dtype: transfers[0].call.dtype, site }
    }
}

/// The sends and receives of one NCCL `group`, in a list for each communicator that has any.
fn transfers_by_comm(group: &[Recent]) -> Vec<Vec<&Recent>> {
    let mut transfers = Vec::from_iter(group.iter().filter(|it| it.call.op.is_point_to_point()));
    transfers.sort_by_key(|it| it.call.comm);
    transfers.chunk_by(|one, next| one.call.comm == next.call.comm).map(<[_]>::to_vec).collect()
}

fn first_site(transfers: &[&Recent], op: Op) -> Option<TextId> {
    transfers.iter().find(|it| it.call.op == op)?.details.site
}

/// Whether `transfers` reach the rank itself, or more peers than a pipeline's or a ring's do.
fn is_wide(transfers: &[&Recent], journal: &Snapshot) -> bool {
    let peers = BTreeSet::from_iter(transfers.iter().filter_map(|it| it.call.peer));
    peers.len() > MOST_NEIGHBOURS || journal.comm(transfers[0].call.comm).is_some_and(|comm| peers.contains(&comm.rank))
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Call;
    use rangeshim_protocol::journal::{Communicator, Details};

    use super::*;
    use crate::operations;

    /// The operations that rank 1 of 4 makes in `groups`, each as its op and its size. A group is a script of 10-byte
    /// transfers: `s2` sends to rank 2, and `r0` receives from rank 0. Sends and receives are on different lines, and
    /// those in capitals are on two more.
    fn operations_of(groups: &[&str]) -> Vec<String> {
        let mut calls = Vec::new();
        for (group, script) in (1..).zip(groups) {
            for word in script.split(' ') {
                let op = if word.starts_with(['s', 'S']) { Op::Send } else { Op::Recv };
                let call = Call { op, size: Some(10), dtype: None, comm: 0, nranks: 4, peer: word[1..].parse().ok() };
                let details = Details { group, site: TextId::new(word.as_bytes()[0].into()), ..Details::default() };
                calls.push(Recent { number: calls.len() as u64 + 1, call, sequence: 0, details, choice: None });
            }
        }
        let comm = Communicator {
            index: 0,
            name: None,
            id: 7,
            nranks: 4,
            rank: 1,
            ended: false,
            queue_family: None,
            latest_comm_call: None,
            latest_split: None,
            collectives: 0,
            latest: None,
        };
        let journal = Snapshot { comms: vec![comm], ..Snapshot::default() };
        let operations = operations::of(&calls, &journal, &RoutedPlaces::find(&calls, &journal));
        operations.iter().map(|it| format!("{} {}", it.call.op.name(), it.call.size.unwrap())).collect()
    }

    #[test]
    fn every_group_of_a_place_with_changing_wide_groups_is_an_exchange_of_what_it_sends() {
        let groups = ["s0 s1 r1 r3", "s2 r0", "s0 s2 s3 r2", "r3", "s0 r0 s1 r1 s2 r2 s3 r3"];
        assert_eq!(
            operations_of(&groups),
            ["alltoallv 20", "alltoallv 10", "alltoallv 30", "alltoallv 0", "alltoallv 40"]
        );
    }

    #[test]
    fn pipelines_rings_shifts_and_gathers_stay_sends_and_receives() {
        let pipeline = ["r0", "s2", "s2 r2", "s0 r0", "s0 s2 r0 r2", "s0"];
        let ring = ["s2 r0"; 6];
        let shifts = ["s2 r0", "s3 r3", "s0 r2", "s2 r0", "s3 r3", "s0 r2"];
        let gathers_to_each_rank = ["s0", "s1 r0 r1 r2 r3", "s2", "s3", "s0", "s1 r0 r1 r2 r3"];
        for groups in [pipeline, ring, shifts, gathers_to_each_rank] {
            assert!(operations_of(&groups).iter().all(|it| it == "send 10" || it == "recv 10"), "{groups:?}");
        }
    }

    #[test]
    fn a_pipeline_keeps_its_transfers_beside_exchanges_on_the_same_communicator() {
        assert_eq!(
            operations_of(&["s0 s1 r1", "S2 R0", "s1 r1 r2", "R0"]),
            ["alltoallv 20", "send 10", "recv 10", "alltoallv 10", "recv 10"]
        );
        let whole = "s0 r0 s1 r1 s2 r2 s3 r3";
        assert_eq!(operations_of(&[whole, "s2 r0", whole]), ["alltoallv 40", "send 10", "recv 10", "alltoallv 40"]);
    }
}
