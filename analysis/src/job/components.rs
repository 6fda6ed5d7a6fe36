//! Finds the components of a job: the sets of ranks that communicators join.
//!
//! A communicator has one id on all its members, and as a rule no other communicator has that id. The exception is
//! `NCCL_COMM_ID`, which gives every attempt of a job the same one. So a place (a rank number within the communicator)
//! that is taken twice begins a new communicator:
//!
//! ```text
//! in order of start   id   place in it   communicator
//! rank 0              7    0             first
//! rank 1              7    1             first
//! rank 0              7    0             second, since place 0 is taken
//! rank 0              7    2             first: an equal number, as of another launch, at a free place
//! ```

use std::collections::{BTreeMap, HashMap, HashSet};

use petgraph::unionfind::UnionFind;

use super::rank::RankRecord;

/// What a rank knows of a communicator that it has made or is making.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct CommName {
    id: u64,
    nranks: u32,
}

/// A rank that has made a communicator, or is making it.
struct Claimant {
    /// The rank's number within the communicator, or `None` while the communicator is still being made.
    place: Option<u32>,
    is_running: bool,
}

impl Claimant {
    /// Whether a later process must belong to another attempt of the job than this one. Both have the same global rank
    /// number, and both have made or are making a communicator with the same id, which `NCCL_COMM_ID` lets every
    /// attempt reuse. `self` is the earlier process, and `place` is the later one's rank within that communicator, if
    /// known.
    fn rules_out(&self, place: Option<u32>) -> bool {
        match self.place.zip(place) {
            // No communicator has one rank twice. But different ranks in it may have one global number, if it joins two
            // launches that each count from 0, such as a trainer and a server.
            Some((own, other)) => own == other,
            // One of the two processes is still making the communicator, and does not know its rank in it. The later
            // process is then taken for a restart if the earlier one is no longer running.
            None => !self.is_running,
        }
    }
}

/// The sets of ranks that communicators connect, as indices into `records`. Each set begins with its earliest rank, and
/// the sets are in the order of those ranks.
pub fn find(records: &[RankRecord]) -> Vec<Vec<usize>> {
    let mut in_order = Vec::from_iter(0..records.len());
    in_order.sort_by_key(|at| (records[*at].journal.pulse.restarts, records[*at].journal.origin.started));
    let reused = reused_across_restarts(records);

    let mut joined = UnionFind::new(records.len());
    // For each communicator and global rank number, the processes seen so far that have created that communicator or
    // are creating it. Several may mean that the job was restarted and reused the communicator's id.
    let mut claimants = HashMap::<_, Vec<Claimant>>::new();
    // For each communicator, the first of its members that was seen. Later members are joined to that rank's set.
    let mut first_members = HashMap::new();
    for &at in &in_order {
        let record = &records[at];
        for (comm, place) in communicators_of(record) {
            // Under `NCCL_COMM_ID`, every restart of a job creates its communicator with the same id. For an id that is
            // known to be reused so, the launcher's restart count becomes part of the key that identifies the
            // communicator.
            let restarts = reused.contains(&comm).then_some(record.journal.pulse.restarts);
            let earlier = claimants.entry((comm, restarts, record.journal.identity.rank)).or_default();
            // Tell restarts of the job apart even without a restart count. Each earlier process with this global rank
            // number that cannot share the communicator with this one stands for one earlier attempt.
            let attempt = earlier.iter().filter(|claimant| claimant.rules_out(place)).count();
            earlier.push(Claimant { place, is_running: record.life.is_running() });
            joined.union(at, *first_members.entry((comm, restarts, attempt)).or_insert(at));
        }
    }

    // Turn the union-find's sets into lists of ranks, in the order of each set's earliest rank.
    let mut components = Vec::<Vec<usize>>::new();
    let mut numbers = HashMap::new();
    for at in in_order {
        let number = *numbers.entry(joined.find_mut(at)).or_insert(components.len());
        components.resize_with(components.len().max(number + 1), Vec::new);
        components[number].push(at);
    }
    components
}

/// The communicators that a rank has made or is making, each with the rank's number within it if that is known.
fn communicators_of(record: &RankRecord) -> BTreeMap<CommName, Option<u32>> {
    let journal = &record.journal;
    // The communicator that the rank is still creating, if any. An old journal format did not record its id and gives
    // 0, so that is ignored.
    let making = journal.joining.filter(|joining| joining.id != 0);
    let making = making.map(|joining| (CommName { id: joining.id, nranks: joining.nranks }, None));
    // A size of 0 marks a communicator from a split that was never used, whose size and rank are not known.
    let made = journal.comms.iter().filter(|comm| comm.nranks != 0);
    let made = made.map(|comm| (CommName { id: comm.id, nranks: comm.nranks }, Some(comm.rank)));
    making.into_iter().chain(made).collect()
}

/// The communicators (id and size) that one launcher's ranks have had both before and after a restart, as happens under
/// `NCCL_COMM_ID`. Only for these does the launcher's count of `restarts` tell two communicators apart. In any other,
/// ranks with different counts may be peers: a trainer that was restarted may join a server that was not.
fn reused_across_restarts(records: &[RankRecord]) -> HashSet<CommName> {
    let mut first_counts = HashMap::new();
    let mut reused = HashSet::new();
    for record in records {
        let restarts = record.journal.pulse.restarts;
        let identity = &record.journal.identity;
        for (comm, place) in communicators_of(record) {
            // A restart count can be compared only among the ranks of one launcher. A communicator is assumed to be of
            // one launcher's ranks if this member's rank in it (`place`) equals its global rank. While it is still
            // being created that rank is not known, so its size must equal the world size instead.
            let is_numbered_by_the_launcher =
                place.map_or(identity.world_size == Some(comm.nranks), |place| place == identity.rank);
            // Remember the first restart count seen for this communicator id and world size. Meeting another count
            // later shows that the id was reused after a restart.
            if is_numbered_by_the_launcher
                && *first_counts.entry((comm, identity.world_size)).or_insert(restarts) != restarts
            {
                reused.insert(comm);
            }
        }
    }
    reused
}
