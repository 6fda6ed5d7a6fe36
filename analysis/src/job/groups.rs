//! Communicators as users know them: by their members, and by their name if NCCL was given one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::rank::{Rank, RankId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: Option<String>,
    /// Set if this is an implied communicator. Holds the name of its kernel.
    pub kernel: Option<String>,
    pub membership: Membership,
    pub nranks: u32,
    /// The members that have left a journal file. They may come from separately numbered launches, such as a trainer
    /// and a server.
    pub seen: BTreeSet<RankId>,
}

/// How sure it is which ranks are a communicator's members. Only those of an implied communicator can be in doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Membership {
    #[default]
    Known,
    /// The kernel may as well wait for another set of ranks.
    Assumed,
    /// No set of ranks fits the kernel's launches, so they are matched with no other rank's.
    Unknown,
}

impl Group {
    /// All the communicator's members, or `None` if some have left no journal file.
    pub fn members(&self) -> Option<&BTreeSet<RankId>> {
        (self.seen.len() == self.nranks as usize).then_some(&self.seen)
    }
}

/// A job's communicators, by the number of their set of connected ranks and by their id. The id alone is not enough:
/// under `NCCL_COMM_ID`, all attempts of a job have equal ids.
#[derive(Clone, Default)]
pub(super) struct Groups(HashMap<(usize, u64), Arc<Group>>);

impl Groups {
    /// Collects the communicators of `ranks`. Each rank comes with the number of its component, the set of ranks that
    /// communicators connect it to. `implied` has the ids of the implied communicators.
    pub fn of<'a>(ranks: impl Iterator<Item = (usize, &'a Rank)>, implied: &HashMap<u64, Membership>) -> Groups {
        let mut groups = HashMap::<_, Group>::new();
        for (component, rank) in ranks {
            for comm in rank.journal.all_comms() {
                let group = groups.entry((component, comm.id)).or_default();
                group.seen.insert(rank.id);
                group.nranks = group.nranks.max(comm.nranks);
                let name = if implied.contains_key(&comm.id) { &mut group.kernel } else { &mut group.name };
                *name = name.take().or_else(|| comm.name.clone());
                group.membership = implied.get(&comm.id).copied().unwrap_or_default();
            }
        }
        Groups(groups.into_iter().map(|(key, group)| (key, Arc::new(group))).collect())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.0.values()
    }

    pub fn get(&self, component: usize, comm_id: u64) -> Option<&Arc<Group>> {
        self.0.get(&(component, comm_id))
    }
}
