//! Communicators as users know them: by their members, and by their name if NCCL was given one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::rank::{Rank, RankId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: Option<String>,
    pub nranks: u32,
    /// The members that have left a journal file. They may come from separately numbered launches, such as a trainer
    /// and a server.
    pub seen: BTreeSet<RankId>,
}

impl Group {
    /// All the communicator's members, or `None` if some have left no journal file.
    pub fn members(&self) -> Option<&BTreeSet<RankId>> {
        (self.seen.len() == self.nranks as usize).then_some(&self.seen)
    }
}

/// A job's communicators, by the number of their set of connected ranks and by their id. The id alone is not enough:
/// under `NCCL_COMM_ID`, all attempts of a job have equal ids.
#[derive(Default)]
pub(super) struct Groups(HashMap<(usize, u64), Arc<Group>>);

impl Groups {
    /// Collects the communicators of `ranks`. Each rank comes with the number of its component, the set of ranks that
    /// communicators connect it to.
    pub fn of<'a>(ranks: impl Iterator<Item = (usize, &'a Rank)>) -> Groups {
        let mut groups = HashMap::<_, Group>::new();
        for (component, rank) in ranks {
            for comm in &rank.journal.comms {
                let group = groups.entry((component, comm.id)).or_default();
                group.seen.insert(rank.id);
                group.nranks = group.nranks.max(comm.nranks);
                group.name = group.name.take().or_else(|| comm.name.clone());
            }
        }
        Groups(groups.into_iter().map(|(key, group)| (key, Arc::new(group))).collect())
    }

    pub fn get(&self, component: usize, comm_id: u64) -> Option<&Arc<Group>> {
        self.0.get(&(component, comm_id))
    }
}
