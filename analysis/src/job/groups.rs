//! Communicators as users know them: by their members, and by their name if NCCL was given one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::rank::{Rank, RankId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: Option<String>,
    pub nranks: u32,
    /// The members that have left a journal. They may be of several worlds.
    pub seen: BTreeSet<RankId>,
}

impl Group {
    /// All its members, or `None` if some have left no journal.
    pub fn members(&self) -> Option<&BTreeSet<RankId>> {
        (self.seen.len() == self.nranks as usize).then_some(&self.seen)
    }
}

/// A job's groups, by their component and their communicator's id. Under `NCCL_COMM_ID`, attempts have equal ids.
#[derive(Default)]
pub(super) struct Groups(HashMap<(usize, u64), Arc<Group>>);

impl Groups {
    /// Each of `ranks` is given with its component.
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
