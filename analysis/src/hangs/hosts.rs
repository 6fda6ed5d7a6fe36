//! Reconsiders verdicts that call ranks missing, in the light of what those ranks do outside NCCL.
//!
//! The journals show only that a rank has not come. It may be unable to, because it waits for other ranks on the host,
//! or it may rightly have finished. The ranks have then parted ways, and the smaller side is the odd one out:
//!
//! ```text
//! ranks 0,1,3   in a Gloo barrier                      by the journals, they are missing
//! rank 2        in an all-reduce that needs them all   in truth, it has skipped the barrier
//! ```
//!
//! If the sides are equally large, or if it is not sure that ranks wait on the host, both sides are named.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::Pause;
use rangeshim_protocol::life::Life;

use super::component::Component;
use super::disagreements::side_of_awaited;
use super::habits;
use super::verdict::{Reason, Verdict, VerdictKind, WaitedIn, Whereabouts};
use crate::job::{Rank, RankId};

/// What a look at a rank's process has shown.
#[derive(Clone, Debug, PartialEq)]
pub struct HostView {
    pub activity: HostActivity,
    /// The innermost line of the user's own code in the rank's stack.
    pub place: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostActivity {
    /// The rank is in a barrier on the host, such as Gloo's.
    InBarrier,
    /// The rank waits for other ranks in some other way, as in a Gloo collective.
    WaitsForRanks,
    /// The rank sleeps, or waits for a disk or for its DataLoader.
    OnItsOwn,
    /// The rank waits for something that may or may not be another rank, such as a socket.
    Blocked,
    /// The rank is running, perhaps in a loop that polls for other ranks, or its process tells nothing.
    Unclear,
}

/// The views of those ranks whose processes could be looked at.
pub type HostViews = BTreeMap<RankId, HostView>;

/// Returns the `verdicts` on `component`, corrected by `views` and by which ranks have finished.
pub fn reconsider(component: &Component, verdicts: Vec<Verdict>, views: &HostViews) -> Vec<Verdict> {
    let review = Review { component, views };
    if verdicts.is_empty() {
        return Vec::from_iter(review.host_wait_without_nccl());
    }
    let (missing, mut others): (Vec<_>, Vec<_>) = verdicts
        .iter()
        .cloned()
        .partition(|verdict| matches!(verdict.reason, Reason::Absent { .. } | Reason::NeverReachedNccl(_)));
    let Some(first) = missing.first() else { return verdicts };
    let absent = BTreeSet::from_iter(missing.iter().flat_map(|verdict| &verdict.culprits).copied());
    let in_nccl = &BTreeSet::from_iter(missing.iter().flat_map(|verdict| &verdict.waiting).copied()) - &absent;
    let holds_a_live_rank = missing.iter().any(|verdict| verdict.holds_a_live_rank);
    let standoff = Standoff { absent, in_nccl, first_verdict: first, holds_a_live_rank };
    let corrected = match standoff.absent.iter().any(|id| review.waits_on_host(*id)) {
        true => Some(review.with_waits_on_host(&standoff, &missing)),
        false => review.after_finishing(&standoff).or_else(|| review.at_one_line(&standoff)).map(|it| vec![it]),
    };
    let Some(mut corrected) = corrected else { return verdicts };
    corrected.append(&mut others);
    corrected
}

/// All the ranks that verdicts call missing, and all that wait for them.
struct Standoff<'a> {
    absent: BTreeSet<RankId>,
    in_nccl: BTreeSet<RankId>,
    /// The first of those verdicts. The call that it names stands for all those in which ranks wait.
    first_verdict: &'a Verdict,
    holds_a_live_rank: bool,
}

impl Standoff<'_> {
    fn waited_in(&self) -> Option<&WaitedIn> {
        match &self.first_verdict.reason {
            Reason::Absent { waited_in, .. } => waited_in.as_ref(),
            Reason::NeverReachedNccl(waited_in) => Some(waited_in),
            _ => None,
        }
    }

    /// The verdict that the ranks in NCCL and those `elsewhere` have parted ways. With no `odd_ones_out`, it blames
    /// all.
    fn parted_from(
        &self,
        elsewhere: &BTreeSet<RankId>,
        whereabouts: Whereabouts,
        odd_ones_out: Option<&BTreeSet<RankId>>,
    ) -> Verdict {
        let all = &self.in_nccl | elsewhere;
        let culprits = odd_ones_out.unwrap_or(&all);
        let kind = match whereabouts {
            Whereabouts::Finished | Whereabouts::LeftNccl => VerdictKind::Mismatch,
            Whereabouts::WaitingOnHost { .. } => VerdictKind::Cycle,
            Whereabouts::AtOneLine { .. } => self.first_verdict.kind,
        };
        let reason = Reason::PartedWays {
            in_nccl: list(&self.in_nccl),
            waited_in: self.waited_in().cloned(),
            elsewhere: list(elsewhere),
            whereabouts,
            odd_ones_out: odd_ones_out.map(list),
        };
        Verdict {
            kind,
            culprits: list(culprits),
            waiting: Vec::new(),
            reason,
            holds_a_live_rank: self.holds_a_live_rank,
        }
    }
}

fn list(ranks: &BTreeSet<RankId>) -> Vec<RankId> {
    ranks.iter().copied().collect()
}

struct Review<'a> {
    component: &'a Component<'a>,
    views: &'a HostViews,
}

impl Review<'_> {
    fn activity(&self, id: RankId) -> Option<HostActivity> {
        self.views.get(&id).map(|view| view.activity)
    }

    /// Whether a rank waits for others on the host. Its stack alone does not tell, since PyTorch's collectives look the
    /// same over Gloo and over NCCL.
    fn waits_on_host(&self, id: RankId) -> bool {
        let is_outside_nccl = |rank: &Rank| rank.is_at_rest() && !rank.is_held() && rank.journal.joining.is_none();
        matches!(self.activity(id), Some(HostActivity::InBarrier | HostActivity::WaitsForRanks))
            && self.component.job.rank(id).is_none_or(is_outside_nccl)
    }

    fn has_finished(&self, id: RankId) -> bool {
        self.component.job.rank(id).is_some_and(|rank| self.component.has_finished(rank))
    }

    /// Whether a rank may be running, and nothing is known of where.
    fn is_out_of_sight(&self, id: RankId) -> bool {
        !self.views.contains_key(&id) && self.component.job.rank(id).is_none_or(|rank| rank.life == Life::Alive)
    }

    fn ranks_where(&self, holds: impl Fn(&Rank) -> bool) -> BTreeSet<RankId> {
        self.component.ranks.iter().filter(|rank| holds(rank)).map(|rank| rank.id).collect()
    }

    /// The line at which all `ranks` that are in sight have stopped, if they agree.
    fn common_place(&self, ranks: &BTreeSet<RankId>) -> Option<String> {
        let places = BTreeSet::from_iter(ranks.iter().filter_map(|id| self.views.get(id)).map(|view| &view.place));
        if places.len() == 1 { places.first().copied()?.clone() } else { None }
    }

    /// The ranks for which those `on_host` may be waiting: all in their worlds that NCCL does not hold up, and that
    /// have not finished.
    fn others_at_large(&self, on_host: &BTreeSet<RankId>) -> BTreeSet<RankId> {
        let worlds = BTreeSet::from_iter(on_host.iter().map(|id| id.world));
        self.ranks_where(|rank| {
            let is_at_large = !rank.is_held() && rank.journal.joining.is_none() && !on_host.contains(&rank.id);
            is_at_large && worlds.contains(&rank.id.world) && !self.has_finished(rank.id)
        })
    }

    fn awaited_on_host(&self, culprits: &BTreeSet<RankId>, on_host: &BTreeSet<RankId>) -> Verdict {
        Verdict {
            kind: VerdictKind::Missing,
            culprits: list(culprits),
            waiting: list(on_host),
            reason: Reason::AwaitedOnHost { on_host: list(on_host), place: self.common_place(on_host) },
            holds_a_live_rank: false,
        }
    }

    /// The verdict for ranks that wait on the host, while none waits in NCCL. Jobs use the host for long waits that are
    /// meant, as while one rank prepares a data set. So this verdict is no reason to end a job.
    fn host_wait_without_nccl(&self) -> Option<Verdict> {
        let on_host = self
            .ranks_where(|rank| self.waits_on_host(rank.id) && rank.is_idle() && rank.has_been_still_for(Pause::LONG));
        let mut culprits = self.others_at_large(&on_host);
        culprits.retain(|id| !self.is_out_of_sight(*id) && !self.waits_on_host(*id));
        // The workers of an idle server wait in a broadcast for their first rank, which waits for a request.
        if !self.are_in_a_barrier(&on_host) {
            culprits.retain(|id| matches!(self.activity(*id), None | Some(HostActivity::OnItsOwn)));
        }
        // A wait of a few ranks may be a subgroup's, which needs none of the others.
        (!culprits.is_empty() && culprits.len() <= on_host.len()).then(|| self.awaited_on_host(&culprits, &on_host))
    }

    fn are_in_a_barrier(&self, ranks: &BTreeSet<RankId>) -> bool {
        ranks.iter().all(|id| self.activity(*id) == Some(HostActivity::InBarrier))
    }

    /// The verdicts that replace `missing`, given that some of the ranks which those blame wait on the host.
    fn with_waits_on_host(&self, standoff: &Standoff, missing: &[Verdict]) -> Vec<Verdict> {
        // Some of the absent ranks may have no journal.
        let all = &self.ranks_where(|_| true) | &standoff.absent;
        let on_host =
            BTreeSet::from_iter(all.difference(&standoff.in_nccl).copied().filter(|id| self.waits_on_host(*id)));
        let victims = &on_host | &standoff.in_nccl;
        let at_large = &(&self.others_at_large(&on_host) | &standoff.absent) - &victims;
        let (out_of_sight, at_fault): (BTreeSet<RankId>, BTreeSet<RankId>) =
            at_large.into_iter().filter(|id| !self.has_finished(*id)).partition(|id| self.is_out_of_sight(*id));
        if !at_fault.is_empty() {
            let still_missing = Vec::from_iter(missing.iter().filter_map(|verdict| acquit(verdict, &on_host)));
            if still_missing.iter().flat_map(|verdict| &verdict.culprits).any(|id| at_fault.contains(id)) {
                return still_missing;
            }
            let holds_a_live_rank = standoff.holds_a_live_rank;
            return vec![Verdict {
                waiting: list(&victims),
                holds_a_live_rank,
                ..self.awaited_on_host(&at_fault, &on_host)
            }];
        }
        let awaited = &on_host & &standoff.absent;
        let odd_ones_out = self.odd_side(&standoff.in_nccl, &awaited, &on_host);
        let whereabouts =
            Whereabouts::WaitingOnHost { place: self.common_place(&awaited), out_of_sight: list(&out_of_sight) };
        let verdict = standoff.parted_from(&awaited, whereabouts, odd_ones_out);
        // A rank that could not be looked at may be the one that keeps the others on the host.
        let culprits = &BTreeSet::from_iter(verdict.culprits.iter().copied()) | &out_of_sight;
        let holds_a_live_rank = standoff.holds_a_live_rank || out_of_sight.is_empty();
        vec![Verdict {
            waiting: list(&(&victims - &culprits)),
            culprits: list(&culprits),
            holds_a_live_rank,
            ..verdict
        }]
    }

    /// Tells whether the ranks `in_nccl` have skipped the wait on the host, or those that they have `awaited` have
    /// skipped the NCCL call. `on_host` are all ranks that wait on the host.
    fn odd_side<'s>(
        &self,
        in_nccl: &'s BTreeSet<RankId>,
        awaited: &'s BTreeSet<RankId>,
        on_host: &BTreeSet<RankId>,
    ) -> Option<&'s BTreeSet<RankId>> {
        let rank = |id: &RankId| self.component.job.rank(*id);
        let side_on_host =
            side_of_awaited(awaited.iter().filter_map(rank), on_host.difference(awaited).filter_map(rank));
        // Ranks that have yet to reach NCCL have no journal to compare.
        let side_on_host = side_on_host.max(awaited.len());
        if in_nccl.len() < side_on_host {
            Some(in_nccl)
        } else {
            // In a gather, the root alone waits for a rank that has skipped it. Only a barrier holds all its members.
            (side_on_host < in_nccl.len() && self.are_in_a_barrier(awaited)).then_some(awaited)
        }
    }

    /// The verdict if all the absent ranks have finished, and at least as many have as still wait for them.
    fn after_finishing(&self, standoff: &Standoff) -> Option<Verdict> {
        let Standoff { absent, in_nccl, .. } = standoff;
        // Ranks of separate launches have no reason to finish together.
        let world = in_nccl.first()?.world;
        if absent.len() < in_nccl.len() || !absent.iter().all(|id| id.world == world && self.has_finished(*id)) {
            return None;
        }
        let is_a_tie = absent.len() == in_nccl.len();
        if is_a_tie && self.have_left_in_mid_loop(standoff) {
            return None;
        }
        // Only an exit status tells a rank that has finished from one that cleaned up after an error.
        if absent.iter().filter_map(|id| self.component.job.rank(*id)).any(|rank| rank.life != Life::Exited) {
            return Some(standoff.parted_from(absent, Whereabouts::LeftNccl, None));
        }
        Some(standoff.parted_from(absent, Whereabouts::Finished, (!is_a_tie).then_some(in_nccl)))
    }

    /// Whether the absent ranks have exited with their communicators still open, while the others are in their usual
    /// loop.
    fn have_left_in_mid_loop(&self, standoff: &Standoff) -> bool {
        let rank = |id: &RankId| self.component.job.rank(*id);
        let has_one_open = |rank: &Rank| rank.journal.comms.iter().any(|comm| !comm.ended);
        standoff.absent.iter().filter_map(rank).all(has_one_open)
            && standoff.in_nccl.iter().filter_map(rank).all(|rank| habits::is_habitual(&rank.journal.recent))
    }

    /// The verdict if the absent ranks have all stopped at one line, for no reason that can be seen. That line may be a
    /// wait for the others, as in MPI. It is suspected of that if more ranks are there than in NCCL, or if as many are
    /// there and are blocked. Ranks that run no Python have no line, and count as being at one if they are blocked.
    fn at_one_line(&self, standoff: &Standoff) -> Option<Verdict> {
        let place = standoff.absent.iter().find_map(|id| self.views.get(id))?.place.clone();
        let is_there = |view: &HostView| {
            let may_wait =
                view.activity == HostActivity::Blocked || (view.activity == HostActivity::Unclear && place.is_some());
            may_wait && view.place == place
        };
        let there = self.ranks_where(|rank| self.views.get(&rank.id).is_some_and(is_there) && !rank.may_be_waiting());
        let are_all_there = standoff.absent.iter().all(|id| there.contains(id) || self.is_out_of_sight(*id));
        let are_blocked = there.iter().all(|id| self.activity(*id) == Some(HostActivity::Blocked));
        let are_enough_there = (1..there.len() + usize::from(are_blocked)).contains(&standoff.in_nccl.len());
        let elsewhere = &there | &standoff.absent;
        (are_all_there && are_enough_there)
            .then(|| standoff.parted_from(&elsewhere, Whereabouts::AtOneLine { place }, None))
    }
}

/// Returns `verdict` with the ranks `on_host` among its victims, and not among its culprits. Returns `None` if the call
/// that it names then waits for no culprit.
fn acquit(verdict: &Verdict, on_host: &BTreeSet<RankId>) -> Option<Verdict> {
    let mut verdict = verdict.clone();
    verdict.culprits.retain(|id| !on_host.contains(id));
    let mut has_a_culprit = !verdict.culprits.is_empty();
    if let Reason::Absent { awaited, may_be_one_call_ahead, .. } = &mut verdict.reason {
        awaited.retain(|id| !on_host.contains(id));
        *may_be_one_call_ahead = false;
        has_a_culprit = !awaited.is_empty();
    }
    verdict.waiting = list(&(&BTreeSet::from_iter(verdict.waiting) | on_host));
    has_a_culprit.then_some(verdict)
}
