//! The ranks that are diagnosed together, since communicators join them.

use rangeshim_protocol::journal::{Recent, TextId};

use super::verdict::CallMade;
use crate::job::{Job, Rank, RankId};
use crate::thresholds::OUTLIVED_BY_NS;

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

    /// The call at `place`, with the details that a hang's report gives: its reduction, its site and its layer.
    pub fn call_made(&self, place: CallPlace) -> CallMade {
        let Recent { call, details, .. } = self.call(place);
        let journal = &self.ranks[place.member].journal;
        let site_of = |id: Option<TextId>| journal.sites.get(&id?).cloned();
        let mut site = site_of(details.site);
        let mut site_of_first = None;
        // Unless every call's site was asked for, a journal has only that of the first among equal calls.
        if site.is_none()
            && let Some(tally) = journal.tallies.iter().find(|tally| tally.call == *call)
        {
            let is_the_first = tally.calls == 1;
            *(if is_the_first { &mut site } else { &mut site_of_first }) = site_of(tally.first_site);
        }
        let layer = details.layer.and_then(|id| journal.layers.get(&id)).cloned();
        CallMade { call: *call, reduction: details.reduction, site, site_of_first, layer }
    }

    /// Whether `rank` has come to the end of its work, while some other rank has gone on.
    pub fn has_finished(&self, rank: &Rank) -> bool {
        let own = rank.journal.pulse;
        let has_outlived_it = |other: &&Rank| {
            let pulse = other.journal.pulse;
            let is_later = pulse.clock != own.clock || pulse.latest_ns > own.latest_ns.saturating_add(OUTLIVED_BY_NS);
            !other.life.has_ended() || (is_later && other.may_be_waiting())
        };
        rank.has_left_cleanly() && self.ranks.iter().any(has_outlived_it)
    }

    /// Whether the launcher of `rank` has started more ranks than have left a journal file in the run directory.
    pub fn lacks_ranks_of_the_world_of(&self, rank: &Rank) -> bool {
        rank.journal.identity.world_size.unwrap_or(0) as usize > self.job.ranks_of_world(rank.id.world).len()
    }
}
