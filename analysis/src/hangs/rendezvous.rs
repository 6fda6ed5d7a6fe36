//! Finds the calls that manage a communicator and wait for other ranks to make them too, such as `ncclCommInitRank`,
//! and works out which ranks each lacks.
//!
//! | Call | Waits for |
//! |---|---|
//! | One that makes a communicator | Its members. NCCL does not tell them beforehand, so some are guessed |
//! | A split, a window's registration, `ncclDevCommCreate`, suspend and resume | All members of the communicator |
//! | `ncclCommFinalize`, `ncclCommDestroy` | The members on the same node, whose connections must close |

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::{CommCall, Communicator, LatestCommCall, Streams};
use rangeshim_protocol::life::Life;

use super::component::Component;
use crate::job::{Rank, RankId};
use crate::thresholds::MOST_RANKS;

/// What all ranks that take part in one rendezvous have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RendezvousKey {
    pub call: CommCall,
    /// The id of the communicator, or for a split that of its parent.
    pub comm_id: u64,
    /// The communicator's size, or 0 if that is not known.
    pub nranks: u32,
}

/// A call on a communicator in which some ranks wait, and which ends only once other ranks have made it too.
pub struct Rendezvous {
    pub key: RendezvousKey,
    pub waiting: Vec<usize>,
    pub absent: Vec<usize>,
    /// Ranks that must make this call too, and that have left no journal file.
    pub unseen: Vec<RankId>,
    /// How many ranks have made the call. Those that made it without blocking need not be `waiting`.
    pub arrivals: usize,
}

impl RendezvousKey {
    fn of(comm: &Communicator, call: CommCall) -> RendezvousKey {
        RendezvousKey { call, comm_id: comm.id, nranks: comm.nranks }
    }

    /// The record that `rank` has of the communicator.
    fn comm_of<'a>(&self, rank: &'a Rank) -> Option<&'a Communicator> {
        rank.journal.comms.iter().find(|comm| comm.id == self.comm_id)
    }
}

/// The rendezvous in which ranks wait. `in_an_operation` are the ranks that wait in a blocked collective, send or
/// receive.
pub fn find(component: &Component, in_an_operation: &BTreeSet<usize>) -> Vec<Rendezvous> {
    let mut parties = BTreeMap::<(CommCall, u64), (RendezvousKey, Vec<usize>)>::new();
    for (member, rank) in component.ranks.iter().enumerate() {
        for key in waited_in_by(rank) {
            parties.entry((key.call, key.comm_id)).or_insert((key, Vec::new())).1.push(member);
        }
    }
    let rendezvous = |(key, waiting): (RendezvousKey, Vec<usize>)| match key.call {
        CommCall::Init => vec![making(component, key, waiting, in_an_operation)],
        CommCall::Finalize | CommCall::Destroy => teardowns(component, key, waiting),
        _ => vec![among_all_members(component, key, waiting)],
    };
    parties.into_values().flat_map(rendezvous).collect()
}

fn waited_in_by(rank: &Rank) -> BTreeSet<RendezvousKey> {
    let blocking = rank.journal.joining.map(|joining| RendezvousKey {
        call: if joining.is_split { CommCall::Split } else { CommCall::Init },
        comm_id: joining.id,
        nranks: joining.nranks,
    });
    let others = rank.overdue_comm_calls().filter(|(_, latest)| waits_for_peers(rank, *latest));
    others.map(|(comm, latest)| RendezvousKey::of(comm, latest.call)).chain(blocking).collect()
}

fn waits_for_peers(rank: &Rank, latest: LatestCommCall) -> bool {
    match latest.call {
        CommCall::Abort | CommCall::Revoke | CommCall::WindowDeregister => false,
        // A teardown first waits for the rank's own graphs and GPU work.
        CommCall::Finalize | CommCall::Destroy => {
            !latest.is_held_by_a_graph && rank.pause().is_none_or(|pause| pause.streams != Streams::Busy)
        }
        _ => true,
    }
}

fn among_all_members(component: &Component, key: RendezvousKey, waiting: Vec<usize>) -> Rendezvous {
    // A rank may return from a split while others are still setting up their communicators, as when it gets none. Such
    // a rank has come to the split, which shows in its having the same split number as the ranks that wait.
    let latest_split = |member: usize| key.comm_of(component.ranks[member])?.latest_split;
    let split_waited_in = latest_split(waiting[0]).filter(|_| key.call == CommCall::Split);
    let has_come = |member: &usize| {
        let mut unfinished = component.ranks[*member].unfinished_comm_calls();
        waiting.binary_search(member).is_ok()
            || (split_waited_in.is_some() && latest_split(*member) == split_waited_in)
            || unfinished.any(|(comm, latest)| comm.id == key.comm_id && latest.call == key.call)
    };
    let members = component.members().filter(|member| key.comm_of(component.ranks[*member]).is_some());
    let (arrived, absent): (Vec<usize>, Vec<usize>) = members.partition(has_come);
    Rendezvous { key, arrivals: arrived.len(), waiting, absent, unseen: Vec::new() }
}

/// A rendezvous for each node on which some of the ranks `waiting` in a teardown lack a peer.
fn teardowns(component: &Component, key: RendezvousKey, waiting: Vec<usize>) -> Vec<Rendezvous> {
    let holds_it_open = |rank: &Rank| {
        // A process that has ended has closed its connections, but may have held them for as long as the others waited.
        let was_there = !rank.life.has_ended() || rank.ended_while_waiting();
        let (true, Some(comm)) = (was_there, key.comm_of(rank)) else { return false };
        let teardown = rank.unfinished_comm_calls().find(|(other, _)| other.index == comm.index);
        let has_begun = match key.call {
            CommCall::Finalize => comm.latest_comm_call.is_some_and(|latest| latest.call.is_teardown()),
            _ => comm.ended,
        };
        !has_begun || teardown.is_some_and(|(_, latest)| latest.is_held_by_a_graph)
    };
    let host_of = |member: usize| component.ranks[member].journal.origin.host.as_str();
    let mut by_host = BTreeMap::<&str, Rendezvous>::new();
    for member in waiting {
        let empty = || Rendezvous { key, waiting: Vec::new(), absent: Vec::new(), unseen: Vec::new(), arrivals: 0 };
        let on_its_host = by_host.entry(host_of(member)).or_insert_with(empty);
        on_its_host.waiting.push(member);
        on_its_host.arrivals += 1;
    }
    for member in component.members().filter(|member| holds_it_open(component.ranks[*member])) {
        by_host.entry(host_of(member)).and_modify(|on_its_host| on_its_host.absent.push(member));
    }
    by_host.into_values().filter(|rendezvous| !rendezvous.absent.is_empty()).collect()
}

/// Works out whom the ranks `waiting` in the making of a communicator wait for. That follows for a communicator of all
/// ranks, and is guessed for any other.
fn making(
    component: &Component,
    key: RendezvousKey,
    waiting: Vec<usize>,
    in_an_operation: &BTreeSet<usize>,
) -> Rendezvous {
    let ranks = &component.ranks;
    let first = ranks[waiting[0]];
    let has_come = |member: &usize| waiting.binary_search(member).is_ok() || key.comm_of(ranks[*member]).is_some();
    let (arrived, others): (Vec<usize>, Vec<usize>) = component.members().partition(has_come);
    let arrivals = arrived.len();

    let world = first.id.world;
    let world_size = first.journal.identity.world_size;
    let is_of_one_world = waiting.iter().all(|member| ranks[*member].id.world == world);
    // If the new communicator is as large as the launcher's world size, it waits for every launched rank that has not
    // created it yet. An old journal format gives the size as 0 (not recorded). Then only the launched ranks that have
    // left no journal are named as missing.
    if is_of_one_world && (key.nranks == 0 || Some(key.nranks) == world_size) {
        let launched = (0..world_size.unwrap_or(0).min(MOST_RANKS)).map(|number| RankId { world, number });
        let unseen = launched.filter(|id| component.job.rank(*id).is_none()).collect();
        let absent = others.into_iter().filter(|member| key.nranks != 0 && ranks[*member].id.world == world).collect();
        return Rendezvous { key, waiting, absent, unseen, arrivals };
    }

    // A rank may be one that the communicator lacks if it waits nowhere else in NCCL, and its process's state is known.
    let is_candidate = |member: &usize| {
        let rank = ranks[*member];
        !in_an_operation.contains(member) && waited_in_by(rank).is_empty() && rank.life != Life::Unknown
    };
    let mut absent = Vec::from_iter(others.into_iter().filter(is_candidate));
    let missing_count = (key.nranks as usize).saturating_sub(arrivals);
    // If more ranks could be missing than the new communicator still needs, it may come from `ncclCommShrink`, which
    // leaves out the ranks that have died.
    if absent.len() > missing_count {
        absent.retain(|member| !ranks[*member].life.has_ended());
    }
    // Name no rank as missing from the new communicator if there are still more candidates than it lacks, or if some
    // launched rank has left no journal and could be the missing one.
    if absent.len() > missing_count || component.lacks_ranks_of_the_world_of(first) {
        absent.clear();
    }
    Rendezvous { key, waiting, absent, unseen: Vec::new(), arrivals }
}
