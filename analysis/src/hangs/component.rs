//! The ranks that are diagnosed together, since communicators join them.

use rangeshim_protocol::journal::Recent;

use super::verdict::CallMade;
use crate::job::{Job, Rank, RankId};

pub struct Component<'a> {
    pub job: &'a Job,
    /// The ranks, in the order of their ids. In this module a *member* is an index into this list.
    pub ranks: Vec<&'a Rank>,
}

/// One call of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallPlace {
    pub member: usize,
    /// The call's index among the recent calls that the rank's journal has kept.
    pub at: usize,
}

impl<'a> Component<'a> {
    pub fn members(&self) -> std::ops::Range<usize> {
        0..self.ranks.len()
    }

    pub fn ids<'m>(&self, members: impl IntoIterator<Item = &'m usize>) -> Vec<RankId> {
        members.into_iter().map(|member| self.ranks[*member].id).collect()
    }

    pub fn call(&self, place: CallPlace) -> &'a Recent {
        &self.ranks[place.member].journal.recent[place.at]
    }

    /// The call at `place`, with the details that a hang's report gives: its reduction and its call site.
    pub fn call_made(&self, place: CallPlace) -> CallMade {
        let recent = self.call(place);
        let site = recent.details.site.and_then(|id| self.ranks[place.member].journal.sites.get(&id));
        CallMade { call: recent.call, reduction: recent.details.reduction, site: site.cloned() }
    }

    /// Whether the launcher of `rank` has started more ranks than have left a journal file in the run directory.
    pub fn lacks_ranks_of_the_world_of(&self, rank: &Rank) -> bool {
        rank.journal.identity.world_size.unwrap_or(0) as usize > self.job.ranks_of_world(rank.id.world).len()
    }
}
