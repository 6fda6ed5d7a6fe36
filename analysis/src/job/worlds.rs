//! Sorts journals into worlds: processes that are joined by communicators. A restart makes a new world, and a job may
//! have several at once, each with its own rank 0.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use petgraph::unionfind::UnionFind;
use rangeshim_protocol::journal::{Pulse, Snapshot};

#[derive(Debug, PartialEq)]
pub struct World {
    /// The places of its journals among those given, by rank.
    pub members: Vec<usize>,
    /// Whether a later attempt has taken its place.
    pub is_replaced: bool,
}

/// The worlds of `journals`, earliest first. `has_ended` tells whether the process at a place is known to be gone.
pub fn of(journals: &[&Snapshot], has_ended: impl Fn(usize) -> bool) -> Vec<World> {
    let mut worlds = merge_parts(journals, connected(journals));
    put_in_order(journals, &mut worlds);
    let firsts_of_last = worlds.last().map(|last| firsts_by_machine(journals, last)).unwrap_or_default();
    let is_replaced = |at: usize| {
        let Some(last) = worlds[at + 1..].last() else { return false };
        let ended: Vec<_> = worlds[at].iter().filter(|member| has_ended(**member)).collect();
        // A world that has lost a rank may be one of several that work side by side. Then the others were there before.
        let began_after = |pulse: Pulse| Some(*firsts_of_last.get(&pulse.clock)? > pulse.latest_ns);
        let orders: Vec<_> = ended.iter().filter_map(|member| began_after(journals[**member].pulse)).collect();
        let has_outlived_it = ended.len() < worlds[at].len() && last.iter().all(|member| has_ended(*member));
        restarts(journals[last[0]]) > restarts(journals[worlds[at][0]])
            || (orders.contains(&true) && !has_outlived_it)
            || (orders.is_empty() && ended.len() == worlds[at].len())
    };
    let replaced: Vec<_> = (0..worlds.len()).map(is_replaced).collect();
    let world = |(mut members, is_replaced): (Vec<usize>, bool)| {
        members.sort_by_key(|member| journals[*member].identity.rank);
        World { members, is_replaced }
    };
    worlds.into_iter().zip(replaced).map(world).collect()
}

fn restarts(journal: &Snapshot) -> u32 {
    journal.pulse.restarts
}

/// The uptime at which each machine saw the first of `members` begin.
fn firsts_by_machine(journals: &[&Snapshot], members: &[usize]) -> HashMap<u64, u64> {
    let mut firsts = HashMap::new();
    for pulse in members.iter().map(|member| journals[*member].pulse) {
        firsts.entry(pulse.clock).and_modify(|known| *known = pulse.first_ns.min(*known)).or_insert(pulse.first_ns);
    }
    firsts
}

/// The sets of journals that share communicators, each beginning with its earliest, in the order of those.
fn connected(journals: &[&Snapshot]) -> Vec<Vec<usize>> {
    let mut order = Vec::from_iter(0..journals.len());
    order.sort_by_key(|at| (restarts(journals[*at]), journals[*at].origin.started));
    let (mut sets, mut claims, mut firsts) = (UnionFind::new(journals.len()), HashMap::new(), HashMap::new());
    for (place, journal) in order.iter().map(|at| journals[*at]).enumerate() {
        let made = journal.comms.iter().filter(|comm| comm.nranks != 0).map(|comm| (comm.id, comm.nranks));
        let making = journal.joining.filter(|it| it.id != 0).map(|it| (it.id, it.nranks));
        for comm in made.chain(making).collect::<BTreeSet<_>>() {
            // `NCCL_COMM_ID` gives every attempt the same id. A rank that has it a second time is of the next.
            let earlier = claims.entry((comm, restarts(journal), journal.identity.rank)).or_insert(0);
            sets.union(place, *firsts.entry((comm, restarts(journal), *earlier)).or_insert(place));
            *earlier += 1;
        }
    }
    let mut parts = BTreeMap::<usize, Vec<usize>>::new();
    let mut first_of = HashMap::new();
    for (place, at) in order.into_iter().enumerate() {
        parts.entry(*first_of.entry(sets.find_mut(place)).or_insert(place)).or_default().push(at);
    }
    parts.into_values().collect()
}

/// Joins parts that one launcher has numbered together, although they have no communicator in common yet.
fn merge_parts(journals: &[&Snapshot], parts: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let (mut worlds, mut latest) = (Vec::<(BTreeSet<u32>, Vec<usize>)>::new(), HashMap::new());
    for part in parts {
        let ranks: BTreeSet<_> = part.iter().map(|at| journals[*at].identity.rank).collect();
        let launch = (journals[part[0]].identity.world_size, restarts(journals[part[0]]));
        let known = latest.get(&launch).map(|at: &usize| &mut worlds[*at]);
        match known.filter(|(known, members)| known.is_disjoint(&ranks) && !are_two_attempts(journals, &part, members))
        {
            Some((known, members)) => {
                known.extend(ranks);
                members.extend(part);
            }
            None => {
                latest.insert(launch, worlds.len());
                worlds.push((ranks, part));
            }
        }
    }
    worlds.into_iter().map(|(_, members)| members).collect()
}

/// Whether one part began after all of the other had ended, and each was making a communicator of the whole world.
fn are_two_attempts(journals: &[&Snapshot], one: &[usize], other: &[usize]) -> bool {
    let makes_the_world = |at: &usize| {
        journals[*at].joining.is_some_and(|it| !it.is_split && Some(it.nranks) == journals[*at].identity.world_size)
    };
    let are_in_order = |earlier: &[usize], later: &[usize]| {
        let firsts = firsts_by_machine(journals, later);
        let had_ended = |pulse: Pulse| firsts.get(&pulse.clock).is_some_and(|first| *first > pulse.latest_ns);
        earlier.iter().all(|at| had_ended(journals[*at].pulse))
    };
    [one, other].iter().all(|part| part.iter().any(makes_the_world))
        && (are_in_order(one, other) || are_in_order(other, one))
}

/// By the launcher's count of restarts, then by the uptime of machines that several worlds have used. The time of day,
/// on which nodes may disagree, decides only what those leave open.
fn put_in_order(journals: &[&Snapshot], worlds: &mut Vec<Vec<usize>>) {
    let mut by_machine = HashMap::<u64, HashMap<usize, u64>>::new();
    for (world, members) in worlds.iter().enumerate() {
        for (machine, first) in firsts_by_machine(journals, members) {
            by_machine.entry(machine).or_default().insert(world, first);
        }
    }
    let mut turns = vec![0; worlds.len()];
    for firsts in by_machine.into_values() {
        let in_order: BTreeSet<_> = firsts.into_iter().map(|(world, first)| (first, world)).collect();
        for (turn, (_, world)) in in_order.into_iter().enumerate() {
            turns[world] = turn.max(turns[world]);
        }
    }
    let mut numbered: Vec<_> = turns.into_iter().zip(std::mem::take(worlds)).collect();
    numbered.sort_by_key(|(turn, members)| (restarts(journals[members[0]]), *turn));
    worlds.extend(numbered.into_iter().map(|(_, members)| members));
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::journal::{Communicator, Joining};

    use super::*;

    /// Rank `rank` of `size`, on one machine, where it lived from `uptime` for 10 ns. The time of day runs backwards.
    fn journal(rank: u32, size: u32, id: u64, uptime: u64) -> Snapshot {
        let mut journal = Snapshot::default();
        (journal.identity.rank, journal.identity.world_size, journal.origin.started) =
            (rank, Some(size), 1000 - uptime);
        journal.pulse = Pulse { clock: 1, first_ns: uptime, latest_ns: uptime + 10, ..Pulse::default() };
        journal.comms = vec![Communicator {
            index: 0,
            name: None,
            id,
            nranks: 2,
            rank: rank % 2,
            ended: false,
            collectives: 0,
            latest: None,
        }];
        journal
    }

    fn worlds(journals: &[Snapshot], ended: &[usize]) -> Vec<(Vec<usize>, bool)> {
        let found = of(&Vec::from_iter(journals), |at| ended.contains(&at));
        found.into_iter().map(|world| (world.members, world.is_replaced)).collect()
    }

    #[test]
    fn attempts_are_in_the_order_of_uptime_whatever_the_time_of_day_and_even_with_one_id() {
        for ids in [[7, 8], [7, 7]] {
            let journals = [
                journal(1, 2, ids[1], 50),
                journal(0, 2, ids[1], 50),
                journal(0, 2, ids[0], 5),
                journal(1, 2, ids[0], 5),
            ];
            assert_eq!(worlds(&journals, &[2, 3]), [(vec![2, 3], true), (vec![1, 0], false)]);
        }
    }

    #[test]
    fn a_world_that_has_lost_a_rank_is_replaced_only_by_one_that_began_afterwards() {
        let second_at =
            |uptime| [journal(0, 2, 7, 5), journal(1, 2, 7, 5), journal(0, 2, 8, uptime), journal(1, 2, 8, uptime)];
        assert_eq!([worlds(&second_at(9), &[1])[0].1, worlds(&second_at(50), &[1])[0].1], [false, true]);
    }

    #[test]
    fn the_launchers_count_of_restarts_comes_first() {
        let mut journals = [journal(0, 1, 7, 5), journal(0, 1, 8, 50)];
        journals[0].pulse = Pulse { clock: 2, restarts: 1, ..Pulse::default() };
        assert_eq!(worlds(&journals, &[]), [(vec![1], true), (vec![0], false)]);
    }

    #[test]
    fn attempts_that_never_got_past_joining_are_apart_if_one_followed_the_other() {
        let joining = |rank, id, uptime| {
            let joining = Some(Joining { id, nranks: 3, is_split: false });
            Snapshot { comms: Vec::new(), joining, ..journal(rank, 3, id, uptime) }
        };
        let second_at = |uptime| [joining(2, 7, 5), joining(0, 8, uptime), joining(1, 8, uptime)];
        assert_eq!(worlds(&second_at(50), &[0]), [(vec![0], true), (vec![1, 2], false)]);
        assert_eq!(worlds(&second_at(6), &[]), [(vec![1, 2, 0], false)]);
    }

    #[test]
    fn pairs_of_one_launch_are_one_world() {
        let journals = [journal(0, 4, 7, 5), journal(1, 4, 7, 5), journal(2, 4, 8, 6), journal(3, 4, 8, 6)];
        assert_eq!(worlds(&journals, &[]), [(vec![0, 1, 2, 3], false)]);
    }
}
