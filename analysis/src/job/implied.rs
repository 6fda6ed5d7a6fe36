//! Finds the members of implied communicators: the ranks that a kernel which is not NCCL's waits for.
//!
//! Such a kernel is nearly always used beside a communicator of the same ranks. So the *candidates* are the members of
//! each real communicator, and all ranks of the launch. What the kernel tells of itself, and how often each rank has
//! launched it, rule some out. Of the rest the widest is taken, since a set that is too narrow would hide the rank that
//! the others wait for:
//!
//! ```text
//! candidates            {0 1 2 3}   {0 1} {2 3}   {0 2} {1 3}
//! a kernel of 2 ranks,  too large   taken         rank 2 would be the kernel's member 1, but says that it is member 0
//! a kernel that tells
//! nothing               taken, and said to be assumed
//! ```
//!
//! A set that is too wide has the opposite fault in a hang: it blames ranks that the kernel never waited for. So
//! [`crate::hangs`] also tries narrower sets in place of the assumed ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::life::Life;

use super::groups::Membership;
use super::rank::Rank;

/// Ranks that wait for each other are seldom further apart than this many launches of a kernel, or than a fifth of all
/// launches so far. Their hosts can run ahead of their GPUs, but only by what the driver will queue.
const USUAL_LEAD: u64 = 64;

/// A set of ranks that may wait for each other in a kernel.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// The set's size, which also counts ranks that have left no journal.
    nranks: u32,
    /// The ranks as indices into the job's list, each with its number in the set.
    members: Vec<(usize, u32)>,
}

/// How well the ranks' counts of launches agree with their waiting for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Good,
    /// A rank that nothing holds up is far ahead of another.
    Poor,
    /// A rank has got past a launch that another has never made.
    Impossible,
}

/// Gives each implied communicator of `ranks` its members: its records on those ranks get an id that only they share,
/// and their size. A member that has yet to launch the kernel gets an empty record. `component_of` tells which ranks
/// can wait for each other. If `assume_at_most` is given, no larger set is assumed. Returns how sure the members are,
/// by the new ids.
pub fn resolve(
    ranks: &mut [Rank],
    component_of: impl Fn(&Rank) -> usize,
    assume_at_most: Option<u32>,
) -> HashMap<u64, Membership> {
    let mut components = BTreeMap::<usize, Vec<usize>>::new();
    for (at, rank) in ranks.iter().enumerate() {
        components.entry(component_of(rank)).or_default().push(at);
    }
    let mut memberships = HashMap::new();
    for component in components.into_values() {
        let launched = component.iter().flat_map(|at| &ranks[*at].journal.implied_comms);
        let kernels = BTreeMap::from_iter(launched.map(|comm| (comm.id, comm.clone())));
        if kernels.is_empty() {
            continue;
        }
        let beside = candidates_among(ranks, &component);
        for kernel in kernels.into_values() {
            for (set, membership) in choose(ranks, &component, &beside, &kernel, assume_at_most) {
                memberships.insert(enrol(ranks, &set, &kernel), membership);
            }
        }
    }
    memberships
}

/// The distinct sets of two ranks or more that have a communicator in common, or were numbered together.
fn candidates_among(ranks: &[Rank], component: &[usize]) -> BTreeSet<Candidate> {
    let mut of_comms = HashMap::<u64, Candidate>::new();
    let mut of_worlds = HashMap::<usize, Candidate>::new();
    let add = |set: &mut Candidate, at: usize, number: Option<u32>, nranks: u32| {
        if set.members.last().is_none_or(|(last, _)| *last != at) {
            set.members.push((at, number.unwrap_or(set.members.len() as u32)));
        }
        set.nranks = set.nranks.max(nranks).max(set.members.len() as u32);
    };
    let empty = || Candidate { nranks: 0, members: Vec::new() };
    for &at in component {
        let Rank { id, journal, .. } = &ranks[at];
        for comm in &journal.comms {
            // A communicator that came from a split and was never used has no size, and has not told its members their
            // numbers. Frameworks number them in order.
            let number = (comm.nranks != 0).then_some(comm.rank);
            add(of_comms.entry(comm.id).or_insert_with(empty), at, number, comm.nranks);
        }
        let world_size = journal.identity.world_size.unwrap_or(0);
        add(of_worlds.entry(id.world).or_insert_with(empty), at, Some(id.number), world_size);
    }
    of_comms.into_values().chain(of_worlds.into_values()).filter(|set| set.nranks > 1).collect()
}

/// The sets of `size` ranks with consecutive numbers. Tensor parallelism uses such sets, and may never make their
/// communicators.
fn blocks_of(ranks: &[Rank], component: &[usize], size: u32) -> Vec<Candidate> {
    let block_of = |at: &usize| (ranks[*at].id.world, ranks[*at].id.number / size);
    let with_number = |at: &usize| (*at, ranks[*at].id.number % size);
    let blocks = component.chunk_by(|one, next| block_of(one) == block_of(next));
    blocks.map(|block| Candidate { nranks: size, members: block.iter().map(with_number).collect() }).collect()
}

fn record_of<'a>(rank: &'a Rank, kernel: &Communicator) -> Option<&'a Communicator> {
    rank.journal.implied_comms.iter().find(|comm| comm.id == kernel.id)
}

/// Divides the ranks that have launched `kernel` into the sets that wait for each other. `kernel` is any rank's record
/// of its implied communicator. A rank for which no candidate is left gets a set of its own, whose other members are
/// unknown.
fn choose(
    ranks: &[Rank],
    component: &[usize],
    beside: &BTreeSet<Candidate>,
    kernel: &Communicator,
    assume_at_most: Option<u32>,
) -> Vec<(Candidate, Membership)> {
    let has_launched = |at: usize| record_of(&ranks[at], kernel).is_some();
    let tells_its_place = kernel.nranks > 1 && kernel.rank != Communicator::UNKNOWN_RANK;
    let blocks = if tells_its_place { blocks_of(ranks, component, kernel.nranks) } else { Vec::new() };
    let mut possible = Vec::from_iter(beside.iter().chain(&blocks).filter_map(|set| {
        let is_used = set.members.iter().any(|(at, _)| has_launched(*at));
        let fit = (is_used && agrees_with_the_kernel(ranks, set, kernel)).then(|| fit_of_counts(ranks, set, kernel))?;
        (fit != Fit::Impossible).then_some((fit, set))
    }));
    // Among sets of one size, neighbours are likelier to have the fast links that such kernels need.
    let spread = |set: &Candidate| set.members[set.members.len() - 1].0 - set.members[0].0;
    possible.sort_by_key(|(fit, set)| (*fit, Reverse(set.nranks), spread(set)));

    let mut chosen = first_that_do_not_overlap(possible.iter().copied(), kernel);
    if let Some(most) = assume_at_most {
        chosen.retain(|(_, membership)| *membership == Membership::Known);
        let settled = members_of(&chosen);
        let is_open = |set: &Candidate| set.members.iter().all(|(at, _)| !settled.contains(at));
        let narrower =
            possible.into_iter().filter(|(fit, set)| *fit == Fit::Good && set.nranks <= most && is_open(set));
        chosen
            .extend(first_that_do_not_overlap(narrower, kernel).into_iter().map(|(set, _)| (set, Membership::Assumed)));
    }
    let taken = members_of(&chosen);
    for &at in component.iter().filter(|at| has_launched(**at) && !taken.contains(at)) {
        let membership = if kernel.nranks == 1 { Membership::Known } else { Membership::Unknown };
        let nranks = if kernel.nranks == 0 { 2 } else { kernel.nranks };
        chosen.push((Candidate { nranks, members: vec![(at, 0)] }, membership));
    }
    chosen
}

fn members_of(sets: &[(Candidate, Membership)]) -> HashSet<usize> {
    sets.iter().flat_map(|(set, _)| &set.members).map(|(at, _)| *at).collect()
}

/// Takes each of the `possible` sets that shares no rank with one taken before it. A set is only assumed if another
/// that fits as well overlaps it, or if the kernel does not tell its size and so may span just a part of the set.
fn first_that_do_not_overlap<'a>(
    possible: impl Iterator<Item = (Fit, &'a Candidate)>,
    kernel: &Communicator,
) -> Vec<(Candidate, Membership)> {
    let mut chosen = Vec::<(Candidate, Membership)>::new();
    // For each rank that has a set, the index of that in `chosen`, and its fit.
    let mut taken = HashMap::<usize, (usize, Fit)>::new();
    let places = |set: &Candidate| Vec::from_iter(set.members.iter().map(|(at, _)| *at));
    for (fit, set) in possible {
        let rivals = BTreeSet::from_iter(set.members.iter().filter_map(|(at, _)| taken.get(at).copied()));
        if rivals.is_empty() {
            taken.extend(set.members.iter().map(|(at, _)| (*at, (chosen.len(), fit))));
            let is_sure = fit == Fit::Good && (kernel.nranks != 0 || set.nranks == 2);
            chosen.push((set.clone(), if is_sure { Membership::Known } else { Membership::Assumed }));
        }
        for (rival, its_fit) in rivals {
            if its_fit == fit && places(&chosen[rival].0) != places(set) {
                chosen[rival].1 = Membership::Assumed;
            }
        }
    }
    chosen
}

/// Whether `set` has as many ranks as the kernel says that it needs, and numbers them as the kernel does.
fn agrees_with_the_kernel(ranks: &[Rank], set: &Candidate, kernel: &Communicator) -> bool {
    let has_its_number = |&(at, number): &(usize, u32)| {
        let told = record_of(&ranks[at], kernel).map(|own| own.rank).filter(|it| *it != Communicator::UNKNOWN_RANK);
        told.is_none_or(|told| told == number)
    };
    (kernel.nranks == 0 || kernel.nranks == set.nranks) && set.members.iter().all(has_its_number)
}

fn fit_of_counts(ranks: &[Rank], set: &Candidate, kernel: &Communicator) -> Fit {
    let launches = |rank: &Rank| record_of(rank, kernel).map_or(0, |own| own.collectives);
    let members = || set.members.iter().map(|(at, _)| &ranks[*at]);
    let most = |counts: &dyn Fn(&Rank) -> bool| members().filter(|rank| counts(rank)).map(launches).max();
    let fewest = |counts: &dyn Fn(&Rank) -> bool| members().filter(|rank| counts(rank)).map(launches).min();
    let is_ahead =
        |most: Option<u64>, fewest: Option<u64>| most.zip(fewest).is_some_and(|(most, fewest)| most > fewest);
    // A periodic copy of a journal may lack its rank's latest launches.
    let is_up_to_date = |rank: &Rank| rank.journal.longest_lag().is_zero();
    let have_all_exited = members().all(|rank| rank.life == Life::Exited);
    if is_ahead(most(&|rank| rank.is_idle() || have_all_exited), fewest(&is_up_to_date)) {
        return Fit::Impossible;
    }
    let less_the_usual_lead = most(&|rank| !rank.is_held()).map(|most| most.saturating_sub(USUAL_LEAD.max(most / 5)));
    if is_ahead(less_the_usual_lead, fewest(&is_up_to_date)) { Fit::Poor } else { Fit::Good }
}

/// Makes the ranks of `set` the members of one implied communicator of `kernel`, and returns its id.
fn enrol(ranks: &mut [Rank], set: &Candidate, kernel: &Communicator) -> u64 {
    let id = BuildHasherDefault::<DefaultHasher>::default().hash_one((kernel.id, set.members[0].0));
    for (rank, (at, _)) in (0..).zip(&set.members) {
        let comms = &mut ranks[*at].journal.implied_comms;
        match comms.iter_mut().find(|comm| comm.id == kernel.id) {
            Some(own) => (own.id, own.nranks, own.rank) = (id, set.nranks, rank),
            // No call of the rank has this index.
            None => comms.push(Communicator {
                index: u32::MAX,
                id,
                nranks: set.nranks,
                rank,
                collectives: 0,
                latest: None,
                ..kernel.clone()
            }),
        }
    }
    id
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Provider;
    use rangeshim_protocol::journal::{Pause, Streams};

    use super::*;
    use crate::job::tests::{job, record};

    /// The sets of four ranks that have launched a kernel so often, and have these communicators. The kernel may `tell`
    /// that it has 2 ranks, and then each rank's number among them. The ranks that are not `idle` are held up.
    fn sets(
        launches: [u64; 4],
        comms: &[[u32; 2]],
        tell: Option<[u32; 4]>,
        idle: &[u32],
    ) -> Vec<(Vec<u32>, Membership)> {
        let index = Provider::User.implied_comm(0);
        let job = job(
            (0..4).map(|number| {
                let place = |(id, members): (u64, &[u32; 2])| {
                    Some((id, 2, members.iter().position(|it| *it == number)? as u32))
                };
                let mut record = record(number, Some(4), &Vec::from_iter((1..).zip(comms).filter_map(place)), 1);
                let (nranks, rank) = tell.map_or((0, Communicator::UNKNOWN_RANK), |told| (2, told[number as usize]));
                let collectives = launches[number as usize];
                let kernel = Communicator {
                    index,
                    name: None,
                    id: 99,
                    nranks,
                    rank,
                    ended: false,
                    queue_family: None,
                    latest_comm_call: None,
                    latest_split: None,
                    collectives,
                    latest: None,
                };
                record.journal.implied_comms.extend((collectives != 0).then_some(kernel));
                record.journal.pulse.pause = Some(Pause {
                    length: Pause::LONG,
                    streams: if idle.contains(&number) { Streams::Idle } else { Streams::Busy },
                    ..Pause::default()
                });
                record
            }),
            &[],
        );
        let groups = job.ranks().iter().filter_map(|rank| job.group_of(rank, index));
        let found = groups.map(|group| (group.seen.iter().map(|id| id.number).collect(), group.membership));
        BTreeSet::from_iter(found).into_iter().collect()
    }

    const GRID: [[u32; 2]; 4] = [[0, 2], [1, 3], [0, 1], [2, 3]];

    #[test]
    fn what_a_kernel_tells_picks_among_communicators_of_one_size_or_stands_in_for_them() {
        let known = |pairs: &[[u32; 2]]| Vec::from_iter(pairs.iter().map(|pair| (pair.to_vec(), Membership::Known)));
        assert_eq!(sets([5; 4], &GRID, Some([0, 1, 0, 1]), &[]), known(&GRID[2..]));
        assert_eq!(sets([5; 4], &GRID, Some([0, 0, 1, 1]), &[]), known(&GRID[..2]));
        assert_eq!(sets([5; 4], &[], Some([0, 1, 0, 1]), &[]), known(&GRID[2..]));
    }

    #[test]
    fn a_kernel_that_tells_nothing_gets_the_widest_set_that_its_counts_allow() {
        assert_eq!(sets([5; 4], &[], None, &[]), [(vec![0, 1, 2, 3], Membership::Assumed)]);
        assert_eq!(sets([900, 900, 0, 900], &GRID, None, &[2]), [(vec![0, 1, 2, 3], Membership::Assumed)]);
        let pairs = [(vec![0, 1], Membership::Known), (vec![2, 3], Membership::Known)];
        assert_eq!(sets([9, 9, 5, 5], &GRID, None, &[0, 1, 2, 3]), pairs);
    }

    #[test]
    fn ranks_that_fit_no_set_are_matched_with_nobody() {
        let alone = Vec::from_iter((0..4).map(|number| (vec![number], Membership::Unknown)));
        assert_eq!(sets([1, 2, 3, 4], &GRID, None, &[0, 1, 2, 3]), alone);
    }
}
