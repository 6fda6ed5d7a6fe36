//! Finds the ranks that have left no journal, although the communicators of other ranks show that they exist.
//!
//! ```text
//! journals of   what they show                             unseen
//! ranks 0-1     calls on a communicator of 4 ranks         ranks 2-3
//! ranks 0-1     that they are still making it              none, since ranks 2-3 may be starting
//! ranks 0-3     of 4, and rank 0 calls on another of 3     2 ranks of another launch, such as a server
//! ```
//!
//! Only a communicator that has been called on is evidence. NCCL accepts no call before all members have joined, and
//! the library makes a rank's journal before that rank joins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangeshim_protocol::journal::{Communicator, Liveness};

use super::groups::Group;
use super::rank::{Rank, RankId};
use crate::thresholds::MOST_RANKS;

/// Ranks of one world that have left no journal.
#[derive(Clone, Debug, PartialEq)]
pub struct UnseenRanks {
    /// The world of the ranks whose communicators show them, as in a [`RankId`].
    pub world: usize,
    /// Their rank numbers, in order. This is empty if the numbers are not known, as for the ranks of another launch.
    pub numbers: Vec<u32>,
    /// How many they are. Without their numbers, this is a lower bound.
    pub count: u32,
}

impl UnseenRanks {
    pub fn ids(&self) -> impl Iterator<Item = RankId> {
        self.numbers.iter().map(|number| RankId { world: self.world, number: *number })
    }
}

/// A communicator of which some members have left no journal, as the other members have recorded it.
struct PartlySeen<'a> {
    nranks: u32,
    members: Vec<(&'a Rank, &'a Communicator)>,
}

/// The unseen ranks of each world of `component`, which is a set of ranks that communicators connect. `group_of` finds
/// the communicator with a given id, of which the given rank is a member.
pub fn find<'a>(component: &[&Rank], group_of: impl Fn(RankId, u64) -> Option<&'a Arc<Group>>) -> Vec<UnseenRanks> {
    let mut by_id = BTreeMap::<u64, PartlySeen>::new();
    for rank in component {
        for comm in &rank.journal.comms {
            let Some(group) = group_of(rank.id, comm.id) else { continue };
            if group.seen.len() < group.nranks as usize && group.nranks <= MOST_RANKS {
                let entry = by_id.entry(comm.id).or_insert(PartlySeen { nranks: group.nranks, members: Vec::new() });
                entry.members.push((rank, comm));
            }
        }
    }
    let mut by_world = BTreeMap::<usize, Vec<PartlySeen>>::new();
    for comm in by_id.into_values() {
        let (first_member, _) = comm.members[0];
        by_world.entry(first_member.id.world).or_default().push(comm);
    }
    by_world.into_iter().filter_map(|(world, comms)| unseen_of_world(world, &comms, component)).collect()
}

/// The unseen ranks that `comms` show. Those are the partly seen communicators whose first member is of `world`.
fn unseen_of_world(world: usize, comms: &[PartlySeen], component: &[&Rank]) -> Option<UnseenRanks> {
    let called_on = comms.iter().filter(|comm| comm.has_been_called_on());
    let fewest = called_on.map(|comm| comm.members_beyond(component, comms)).max().filter(|count| *count != 0)?;

    let ranks = Vec::from_iter(component.iter().copied().filter(|rank| rank.id.world == world));
    let seen_numbers = BTreeSet::from_iter(ranks.iter().map(|rank| rank.id.number));
    let numbers = Vec::from_iter((0..size_of_world(&ranks, comms)).filter(|number| !seen_numbers.contains(number)));
    // A rank that is in none of these communicators may be starting still, as long as the job runs.
    let most_absent = comms.iter().map(PartlySeen::absent).max().unwrap_or(0);
    let may_be_starting = numbers.len() > most_absent as usize && ranks.iter().any(|rank| rank.life.is_running());
    if numbers.is_empty() || may_be_starting {
        return Some(UnseenRanks { world, numbers: Vec::new(), count: fewest });
    }
    Some(UnseenRanks { world, count: numbers.len() as u32, numbers })
}

/// How many ranks were numbered together with `ranks`, or 0 if that is not known. The launcher's variables say so, or
/// else the largest of `comms` that has given its members their numbers.
fn size_of_world(ranks: &[&Rank], comms: &[PartlySeen]) -> u32 {
    let by_launcher = ranks.iter().find_map(|rank| rank.journal.identity.world_size).filter(|size| *size <= MOST_RANKS);
    let numbering = comms.iter().filter(|comm| comm.members.iter().all(|(rank, its)| its.rank == rank.id.number));
    by_launcher.or_else(|| numbering.map(|comm| comm.nranks).max()).unwrap_or(0)
}

impl PartlySeen<'_> {
    fn absent(&self) -> u32 {
        self.nranks.saturating_sub(self.members.len() as u32)
    }

    fn has_been_called_on(&self) -> bool {
        self.members.iter().any(|(_, comm)| comm.collectives != 0 || comm.latest.is_some())
    }

    /// How many of the absent members cannot be ranks of `component`. A rank there may be a member although its journal
    /// does not say so: the journal may be behind, or may have the communicator under another id among `others`.
    fn members_beyond(&self, component: &[&Rank], others: &[PartlySeen]) -> u32 {
        let members = BTreeSet::from_iter(self.members.iter().map(|(rank, _)| rank.id));
        let taken_places = BTreeSet::from_iter(self.members.iter().map(|(_, comm)| comm.rank));
        // A communicator whose making the library has not seen has another id on each of its members.
        let of_equal_size = others.iter().filter(|other| other.nranks == self.nranks && other.members.len() == 1);
        let at_free_places =
            of_equal_size.map(|other| other.members[0]).filter(|it| !taken_places.contains(&it.1.rank));
        let under_other_ids = BTreeSet::from_iter(at_free_places.map(|(rank, _)| rank.id));

        let outsiders = component.iter().filter(|rank| !members.contains(&rank.id));
        let possible = outsiders.filter(|rank| under_other_ids.contains(&rank.id) || may_lack_a_communicator(rank));
        self.absent().saturating_sub(possible.count() as u32)
    }
}

/// Whether `rank` may be in a communicator that its journal does not list: it is making one, its journal is an earlier
/// copy, or its journal has had no room for all of them.
fn may_lack_a_communicator(rank: &Rank) -> bool {
    let journal = &rank.journal;
    journal.joining.is_some()
        || matches!(journal.liveness, Liveness::Copied(_))
        || journal.comms_made > journal.all_comms().count() as u64
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::journal::Joining;

    use super::*;
    use crate::job::RankRecord;
    use crate::job::tests::{job, record};

    /// A rank that has made a call on each of its communicators, which are given as id, size and its place.
    fn caller(number: u32, world_size: Option<u32>, comms: &[(u64, u32, u32)]) -> RankRecord {
        let mut record = record(number, world_size, comms, 5);
        record.journal.comms.iter_mut().for_each(|comm| comm.collectives = 1);
        record
    }

    /// The numbers and the count of each set of unseen ranks.
    fn unseen(records: impl IntoIterator<Item = RankRecord>, killed: &[u32]) -> Vec<(Vec<u32>, u32)> {
        job(records, killed).unseen_ranks().into_iter().map(|it| (it.numbers, it.count)).collect()
    }

    #[test]
    fn they_are_named_by_the_launchers_size_or_by_the_communicator_that_numbers_the_ranks() {
        for world_size in [Some(4), None] {
            let ranks = [0, 2].map(|number| caller(number, world_size, &[(7, 4, number), (8, 2, number / 2)]));
            assert_eq!(unseen(ranks, &[]), [(vec![1, 3], 2)]);
        }
    }

    #[test]
    fn none_is_named_beside_an_unreadable_journal() {
        let mut job = job([caller(0, Some(2), &[(7, 2, 0)])], &[]);
        assert_eq!(job.unseen_ranks().len(), 1);
        job.has_unreadable_journals = true;
        assert_eq!(job.unseen_ranks(), []);
    }

    #[test]
    fn ranks_that_may_be_starting_are_not_unseen() {
        let not_yet_called_on = [0, 1].map(|number| record(number, Some(4), &[(7, 4, number)], 5));
        assert_eq!(unseen(not_yet_called_on, &[]), []);
        let first_pair = [0, 1].map(|number| caller(number, Some(4), &[(7, 2, number)]));
        assert_eq!(unseen(first_pair, &[]), []);
        // Rank 0 has one unseen peer. The other two ranks of the world may come later, unless the job is over.
        assert_eq!(unseen([caller(0, Some(4), &[(7, 2, 0)])], &[]), [(vec![], 1)]);
        assert_eq!(unseen([caller(0, Some(4), &[(7, 2, 0)])], &[0]), [(vec![1, 2, 3], 3)]);
    }

    #[test]
    fn the_ranks_of_another_launch_are_only_counted() {
        let ranks = [caller(0, Some(2), &[(7, 2, 0), (8, 3, 0)]), caller(1, Some(2), &[(7, 2, 1)])];
        assert_eq!(unseen(ranks, &[]), [(vec![], 2)]);
    }

    #[test]
    fn a_member_whose_journal_lacks_the_communicator_is_not_unseen() {
        let changes: [fn(&mut RankRecord); 4] = [
            |it| it.journal.liveness = Liveness::Copied(1),
            |it| it.journal.joining = Some(Joining { id: 7, nranks: 2, is_split: true }),
            |it| it.journal.comms_made = 2,
            |it| *it = caller(1, Some(2), &[(7, 2, 1), (9, 2, 1)]),
        ];
        for change in changes {
            let mut behind = caller(1, Some(2), &[(7, 2, 1)]);
            change(&mut behind);
            assert_eq!(unseen([caller(0, Some(2), &[(7, 2, 0), (8, 2, 0)]), behind], &[]), []);
        }
    }

    #[test]
    fn a_world_that_a_restart_has_replaced_does_not_count() {
        let restarted = [0, 1].map(|number| {
            let mut record = caller(number, Some(2), &[(8, 2, number)]);
            record.journal.pulse.restarts = 1;
            record
        });
        assert_eq!(unseen([caller(0, Some(2), &[(7, 2, 0)])].into_iter().chain(restarted), &[0]), []);
    }

    #[test]
    fn a_size_that_no_job_has_is_ignored() {
        assert_eq!(unseen([caller(0, Some(u32::MAX), &[(7, u32::MAX, 0)])], &[0]), []);
    }
}
