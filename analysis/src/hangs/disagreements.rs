//! Assigns blame when all ranks have made their calls, but the calls differ or come in different orders. The blame goes
//! to the odd ones out.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::CommCall;

use super::component::{CallPlace, Component};
use super::habits::{self, Suspect};
use super::replay::Signature;
use super::slips;
use super::verdict::{Hop, Party, Reason};
use super::waits::{Obstacle, Waits};
use crate::job::Rank;

/// A hang's report lists at most this many different calls of a mismatch, or waits of a cycle.
const MOST_TOLD: usize = 8;

/// The ranks to blame for calls that differ or come in different orders, and the evidence.
pub struct Blame {
    pub culprits: Vec<usize>,
    pub reason: Reason,
}

fn members_of(calls: &[CallPlace]) -> Vec<usize> {
    calls.iter().map(|place| place.member).collect()
}

/// Blames the ranks whose `calls` for one operation differ from the majority's. Without a majority it blames the ranks
/// that have departed from their own usual sequence of calls, or else all.
pub fn mismatch(component: &Component, calls: &[CallPlace]) -> Blame {
    // Group the ranks' calls by the arguments that should be equal on all ranks: op, size, root, and for a reduction
    // its data type and operator.
    let mut by_signature = BTreeMap::<Signature, Vec<CallPlace>>::new();
    for place in calls {
        by_signature.entry(Signature::of(component.call(*place))).or_default().push(*place);
    }
    let mut parties = Vec::from_iter(by_signature.into_values());
    parties.sort_by_key(|party| (party.len(), party.iter().map(|place| place.member).min()));
    let culprits = match parties.as_slice() {
        [smaller @ .., largest] if smaller.iter().all(|party| party.len() < largest.len()) => {
            members_of(&smaller.concat())
        }
        _ => {
            // The ranks disagree on a call, and no version of it is the most common. So take each rank's calls up to
            // that one, to find the ranks that have just departed from their own repeating pattern.
            let suspect = |&CallPlace { member, at }: &CallPlace| Suspect {
                member,
                calls: &component.ranks[member].journal.recent[..=at],
                is_joining: false,
            };
            habits::broken_by(&Vec::from_iter(calls.iter().map(suspect))).unwrap_or_else(|| members_of(calls))
        }
    };

    // The culprits' calls go first in the report, since `false` sorts before `true`.
    parties.sort_by_key(|party| !culprits.contains(&party[0].member));
    let party = |calls: &Vec<CallPlace>| Party {
        ranks: component.ids(&members_of(calls)),
        made: component.call_made(calls[0]),
    };
    let reductions: BTreeSet<_> = calls.iter().filter_map(|place| component.call(*place).details.reduction).collect();
    let first = component.call(calls[0]);
    let possible_slip = match parties.as_slice() {
        [blamed, .., other] => slips::before(component, [blamed[0], other[0]]).map(Box::new),
        _ => None,
    };
    let reason = Reason::Mismatch {
        sequence: first.sequence,
        group: component.job.group_of(component.ranks[calls[0].member], first.call.comm).cloned(),
        parties: parties.iter().take(MOST_TOLD).map(party).collect(),
        do_reductions_differ: reductions.len() > 1,
        possible_slip,
    };
    Blame { culprits, reason }
}

/// Blames the minority in a cycle of ranks that wait for each other. Without a minority it blames the ranks that have
/// departed from their own usual sequence of calls, or else all.
pub fn cycle(component: &Component, waits: &Waits, members: &[usize], obstacles: &[usize]) -> Blame {
    // A rank that shuts a communicator down, or registers a window, has always just left its usual calls. That does not
    // show that it is the one in the wrong.
    let mut comm_calls = obstacles.iter().filter_map(|at| waits.obstacles[*at].comm_call());
    let do_habits_tell = comm_calls.all(CommCall::makes_a_communicator);
    let mut odd_ones_out =
        minority(waits, obstacles).or_else(|| minority_beside_a_rendezvous(component, waits, obstacles));
    if odd_ones_out.is_none() && do_habits_tell {
        odd_ones_out =
            habits::broken_by(&Vec::from_iter(members.iter().map(|it| up_to_its_wait(component, waits, *it))));
    }
    let has_odd_ones_out = odd_ones_out.is_some();
    let culprits = odd_ones_out.unwrap_or_else(|| members.to_vec());
    let hops = walk_round(component, waits, culprits[0]);
    let reason = Reason::Cycle {
        start: component.ranks[culprits[0]].id,
        is_cut_short: hops.len() == MOST_TOLD,
        hops,
        has_odd_ones_out,
        // If none of the ranks in the cycle has a communicator yet, they were grouped into one job only by their rank
        // numbers. So the report adds that they may belong to separately launched jobs.
        may_be_separate_launches: members.iter().all(|member| component.ranks[*member].journal.comms.is_empty()),
    };
    Blame { culprits, reason }
}

/// The rank `member` with its calls, up to the first call in which it waits. If it waits in none, it is making a
/// communicator.
fn up_to_its_wait<'a>(component: &Component<'a>, waits: &Waits, member: usize) -> Suspect<'a> {
    let own_call = |obstacle: &Obstacle| {
        let Obstacle::Operation(blocked) = obstacle else { return None };
        // Find the rank's first call that waits in this blocked operation, and return its index among the rank's
        // recorded calls. `blocked.waiting` is sorted by rank, so a binary search works.
        blocked.waiting.get(blocked.waiting.partition_point(|place| place.member < member)).map(|place| place.at)
    };
    let calls = &component.ranks[member].journal.recent;
    match waits.holding(member).filter_map(own_call).min() {
        Some(at) => Suspect { member, calls: &calls[..=at], is_joining: false },
        None => Suspect { member, calls, is_joining: true },
    }
}

/// Follows who waits for whom from the rank `start`, until a rank comes up again or [`MOST_TOLD`] waits are listed.
fn walk_round(component: &Component, waits: &Waits, start: usize) -> Vec<Hop> {
    let mut member = start;
    let mut passed = BTreeSet::new();
    let mut hops = Vec::new();
    while passed.insert(member) && hops.len() < MOST_TOLD {
        // List the ranks that `member` waits for, each with the operation or communicator creation in which it waits. A
        // rank that was already visited is picked first, since that closes the cycle and keeps the report short.
        let next_hops =
            waits.holding(member).flat_map(|obstacle| obstacle.awaited().iter().map(move |next| (obstacle, *next)));
        let Some((obstacle, next)) = next_hops.min_by_key(|(_, next)| (!passed.contains(next), *next)) else { break };
        hops.push(Hop { waited_in: obstacle.as_seen_by(member, component), waits_for: component.ranks[next].id });
        member = next;
    }
    hops
}

/// The smaller set of ranks, if the cycle consists of two sets and each waits for exactly the other.
fn minority(waits: &Waits, obstacles: &[usize]) -> Option<Vec<usize>> {
    // Two sets of ranks that wait for each other are blocked in exactly two `obstacles` (NCCL operations or
    // communicator creations). A cycle with any other number has no minority to blame.
    let &[one, other] = obstacles else { return None };
    let mut parties = [one, other].map(|at| {
        let obstacle = &waits.obstacles[at];
        (BTreeSet::from_iter(obstacle.waiting()), BTreeSet::from_iter(obstacle.awaited().iter().copied()))
    });
    parties.sort_by_key(|(waiting, _)| waiting.len());
    let [(few, awaited_by_few), (many, awaited_by_many)] = parties;
    (few.len() < many.len() && few == awaited_by_many && many == awaited_by_few).then(|| Vec::from_iter(few))
}

/// The ranks that wait in an operation while most others are in a rendezvous, such as a window's registration, that
/// lacks only them.
fn minority_beside_a_rendezvous(component: &Component, waits: &Waits, obstacles: &[usize]) -> Option<Vec<usize>> {
    // The operations come before the rendezvous among the obstacles.
    let &[operation, rendezvous] = obstacles else { return None };
    let (operation @ Obstacle::Operation(_), Obstacle::Rendezvous(rendezvous)) =
        (&waits.obstacles[operation], &waits.obstacles[rendezvous])
    else {
        return None;
    };
    let rank = |member: &usize| component.ranks[*member];
    let (awaited, others): (Vec<usize>, Vec<usize>) =
        rendezvous.waiting.iter().partition(|member| operation.awaited().contains(member));
    let many = side_of_awaited(awaited.iter().map(rank), others.iter().map(rank));
    (operation.waiting() == rendezvous.absent && rendezvous.absent.len() < many).then(|| rendezvous.absent.clone())
}

/// How many ranks are on the side of those that an NCCL operation has `awaited` in vain, because they are in a barrier
/// of some kind, with `others`.
///
/// Either the awaited ranks have skipped the operation, or the ranks in it have skipped the barrier. The others would
/// be in the barrier in either case. They take a side only if they have made as many calls as the awaited ranks, which
/// have then skipped nothing.
pub fn side_of_awaited<'a>(awaited: impl Iterator<Item = &'a Rank>, others: impl Iterator<Item = &'a Rank>) -> usize {
    let calls_of_awaited = Vec::from_iter(awaited.map(|rank| rank.journal.logged_calls));
    let calls_of_others = Vec::from_iter(others.map(|rank| rank.journal.logged_calls));
    let distinct_of_others = BTreeSet::from_iter(&calls_of_others);
    let are_level = calls_of_awaited.iter().all(|calls| distinct_of_others.contains(calls));
    calls_of_awaited.len() + if are_level { calls_of_others.len() } else { 0 }
}
