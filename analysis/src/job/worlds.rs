//! Sorts ranks into worlds: the sets that were numbered together, in which no number comes twice.
//!
//! Most components (sets of ranks that communicators connect) are one world. One in which a rank number comes twice is
//! split along its largest communicators:
//!
//! ```text
//! ranks   a0 a1 a2 a3   b0 b1 b2 b3     two replicas, each launched as ranks 0-3
//! comms   {a0 a1 a2 a3} {b0 b1 b2 b3}   each has every number once, and makes a world
//!         {a0 b0} {a1 b1} ...           each would put a number twice in a world, and is passed over
//! ```
//!
//! Afterwards, parts that have no rank number in common are joined, since the ranks of one launch may not share a
//! communicator yet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use petgraph::unionfind::UnionFind;

use super::rank::RankRecord;
use super::succession::{self, FoundWorld};

/// Equal for ranks that one launcher may have numbered together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct LaunchKey {
    world_size: Option<u32>,
    restarts: u32,
}

impl LaunchKey {
    fn of(record: &RankRecord) -> LaunchKey {
        LaunchKey { world_size: record.journal.identity.world_size, restarts: record.journal.pulse.restarts }
    }
}

/// Sorts ranks into worlds, the sets that one launcher numbered together. Each of `components` holds ranks that
/// communicators connect, as indices into `records`.
///
/// A component may hold several worlds: a trainer's ranks 0-3 and a server's ranks 0-1. It is therefore `split` into
/// parts with no number twice. A world may also span several components: ranks 0-1 and ranks 2-3 that share no
/// communicator yet. So each part joins an earlier world that it `fits`, or else begins a new one.
pub fn find(records: &[RankRecord], components: Vec<Vec<usize>>) -> Vec<FoundWorld> {
    let mut same_component = UnionFind::new(components.len());
    // Each set of ranks that one launcher numbered together, with the global rank numbers that it has so far.
    let mut worlds = Vec::<(FoundWorld, BTreeSet<u32>)>::new();
    // A world is a set of ranks that one launcher numbered together. For each world size and restart count, this lists
    // the indices of the `worlds` that can still take more ranks.
    let mut open_worlds = HashMap::<LaunchKey, Vec<usize>>::new();
    for (component, members) in components.into_iter().enumerate() {
        for part in split(records, members) {
            let numbers = numbers_of(records, &part);
            let open = open_worlds.entry(LaunchKey::of(&records[part[0]])).or_default();
            // Whether the ranks in `part` can join an existing world (a set of ranks that one launcher numbered
            // together). It must have none of their rank numbers, and the two must not be successive attempts of the
            // job.
            let fits = |at: &&usize| {
                let (world, its_numbers) = &worlds[**at];
                its_numbers.is_disjoint(&numbers) && !are_two_attempts(records, &part, &world.members)
            };
            if let Some(&at) = open.iter().find(fits) {
                let (world, its_numbers) = &mut worlds[at];
                // Ranks that one launcher numbered together count as connected, even with no communicator in common. So
                // merge the two components (sets of connected ranks) that these ranks come from.
                same_component.union(world.component, component);
                world.members.extend(part);
                its_numbers.extend(numbers);
            } else {
                // These ranks fit into no existing world (a set of ranks that one launcher numbered together), so they
                // begin a new one. Existing worlds that share no communicator with them, even indirectly, are assumed
                // to be earlier runs of the job, and are closed to further ranks.
                open.retain(|at| same_component.equiv(worlds[*at].0.component, component));
                open.push(worlds.len());
                worlds.push((FoundWorld { members: part, component }, numbers));
            }
        }
    }
    let with_final_component =
        |(world, _): (FoundWorld, _)| FoundWorld { component: same_component.find(world.component), ..world };
    worlds.into_iter().map(with_final_component).collect()
}

fn numbers_of(records: &[RankRecord], members: &[usize]) -> BTreeSet<u32> {
    members.iter().map(|at| records[*at].journal.identity.rank).collect()
}

/// Splits a set of connected ranks into parts in which no rank number comes twice, in the order of the parts' earliest
/// ranks.
fn split(records: &[RankRecord], component: Vec<usize>) -> Vec<Vec<usize>> {
    if numbers_of(records, &component).len() == component.len() {
        return vec![component];
    }
    // The ranks are grouped into parts that have no global rank number twice, and each rank begins in a part of its
    // own. `part_of` maps a rank to its part, which is identified by one of its ranks. Ranks are indices into
    // `records`.
    let mut part_of: HashMap<usize, usize> = component.iter().map(|at| (*at, *at)).collect();
    let alone = |at: &usize| (*at, BTreeMap::from([(records[*at].journal.identity.rank, *at)]));
    // For each group of ranks ("part"), its ranks by their global rank numbers.
    let mut parts: HashMap<usize, BTreeMap<u32, usize>> = component.iter().map(alone).collect();
    // Group the ranks that one launcher numbered together. Each communicator merges the groups of its members, unless
    // the merged group would have a global rank number twice. The communicators that are likeliest to lie within one
    // launch go first.
    for members in communicators_by_weight(records, &component) {
        // Find the groups of ranks that this communicator's members are in now. The smaller groups are then moved into
        // the largest, so that merging does not take quadratic time in a large job.
        let mut touched = Vec::from_iter(BTreeSet::from_iter(members.iter().map(|at| part_of[at])));
        touched.sort_by_key(|part| parts[part].len());
        let Some((largest, smaller)) = touched.split_last() else { continue };
        let mut moved = BTreeMap::new();
        let mut of_smaller_parts = smaller.iter().flat_map(|part| &parts[part]);
        let has_each_number_once = of_smaller_parts
            .all(|(number, at)| !parts[largest].contains_key(number) && moved.insert(*number, *at).is_none());
        if has_each_number_once {
            smaller.iter().for_each(|part| _ = parts.remove(part));
            part_of.extend(moved.values().map(|at| (*at, *largest)));
            parts.entry(*largest).or_default().extend(moved);
        }
    }
    let in_order = component.iter().filter_map(|at| parts.remove(&part_of[at]));
    in_order.map(|part| part.into_values().collect()).collect()
}

/// The members of each communicator, in a separate list for each launch of the job. The lists that tell most about who
/// was numbered together come first: those in which each member's rank in the communicator is its global rank number,
/// then the larger, then the earlier.
fn communicators_by_weight(records: &[RankRecord], component: &[usize]) -> Vec<Vec<usize>> {
    #[derive(Default)]
    struct Seen {
        members: Vec<usize>,
        has_other_numbers: bool,
        latest_index: u32,
    }
    let mut all = BTreeMap::<(u64, LaunchKey), Seen>::new();
    for &at in component {
        let journal = &records[at].journal;
        for comm in journal.comms.iter().filter(|comm| comm.nranks > 1) {
            let seen = all.entry((comm.id, LaunchKey::of(&records[at]))).or_default();
            seen.members.push(at);
            seen.has_other_numbers |= comm.rank != journal.identity.rank;
            seen.latest_index = seen.latest_index.max(comm.index);
        }
    }
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|seen| (seen.has_other_numbers, Reverse(seen.members.len()), seen.latest_index));
    all.into_iter().map(|seen| seen.members).collect()
}

/// Whether two sets of ranks are successive attempts of a job, which each failed while making the communicator of all
/// their ranks.
fn are_two_attempts(records: &[RankRecord], one: &[usize], other: &[usize]) -> bool {
    let is_making_the_world = |at: &usize| {
        let journal = &records[*at].journal;
        journal.joining.is_some_and(|joining| !joining.is_split && Some(joining.nranks) == journal.identity.world_size)
    };
    let are_in_order = |earlier: &[usize], later: &[usize]| {
        let starts = succession::Starts::of(records, later);
        earlier.iter().all(|at| starts.are_after(&records[*at]) == Some(true))
    };
    [one, other].iter().all(|part| part.iter().any(is_making_the_world))
        && (are_in_order(one, other) || are_in_order(other, one))
}
