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
    /// The rank runs, or waits for something that may or may not be another rank.
    Unclear,
}

/// The views of those ranks whose processes could be looked at.
pub type HostViews = BTreeMap<RankId, HostView>;

/// Returns the `verdicts` on `component`, corrected by `views` and by which ranks have finished.
pub fn reconsider(component: &Component, verdicts: Vec<Verdict>, views: &HostViews) -> Vec<Verdict> {
    let review = Review { component, views };
    if verdicts.is_empty() {
        return Vec::from_iter(review.barrier_without_nccl());
    }
    let (missing, mut others): (Vec<_>, Vec<_>) = verdicts
        .iter()
        .cloned()
        .partition(|verdict| matches!(verdict.reason, Reason::Absent { .. } | Reason::NeverReachedNccl(_)));
    let Some(first) = missing.first() else { return verdicts };
    let absent = BTreeSet::from_iter(missing.iter().flat_map(|verdict| &verdict.culprits).copied());
    let in_nccl = &BTreeSet::from_iter(missing.iter().flat_map(|verdict| &verdict.waiting).copied()) - &absent;
    let holds_a_live_rank = missing.iter().any(|verdict| verdict.holds_a_live_rank);
    let standoff = Standoff { absent, in_nccl, example: first, holds_a_live_rank };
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
    /// One of those verdicts, which has a call in which ranks wait.
    example: &'a Verdict,
    holds_a_live_rank: bool,
}

impl Standoff<'_> {
    fn waited_in(&self) -> Option<&WaitedIn> {
        match &self.example.reason {
            Reason::Absent { waited_in, .. } => waited_in.as_ref(),
            Reason::NeverReachedNccl(waited_in) => Some(waited_in),
            _ => None,
        }
    }

    /// The verdict that the ranks in NCCL and those `elsewhere` have parted ways. With no `odd_ones_out`, it blames all.
    fn parted_from(
        &self,
        elsewhere: &BTreeSet<RankId>,
        whereabouts: Whereabouts,
        odd_ones_out: Option<&BTreeSet<RankId>>,
    ) -> Verdict {
        let all = &self.in_nccl | elsewhere;
        let culprits = odd_ones_out.unwrap_or(&all);
        let kind = match whereabouts {
            Whereabouts::Finished => VerdictKind::Mismatch,
            Whereabouts::WaitingOnHost { .. } => VerdictKind::Cycle,
            Whereabouts::AtOneLine { .. } => self.example.kind,
        };
        let reason = Reason::PartedWays {
            in_nccl: list(&self.in_nccl),
            waited_in: self.waited_in().cloned(),
            elsewhere: list(elsewhere),
            whereabouts,
            has_odd_ones_out: odd_ones_out.is_some(),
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

    /// The ranks that wait for nobody, in NCCL or on the host, and have not finished. Only the worlds of `on_host` count.
    fn free_beside(&self, on_host: &BTreeSet<RankId>) -> BTreeSet<RankId> {
        let worlds = BTreeSet::from_iter(on_host.iter().map(|id| id.world));
        self.ranks_where(|rank| {
            let is_free = rank.is_at_rest() && !rank.may_be_waiting() && !on_host.contains(&rank.id);
            is_free && worlds.contains(&rank.id.world) && !self.has_finished(rank.id)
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

    /// The verdict for ranks in a barrier on the host, while none waits in NCCL. Jobs use such barriers for long waits
    /// that are meant, as while one rank prepares a data set. So this verdict is no reason to end a job.
    fn barrier_without_nccl(&self) -> Option<Verdict> {
        let in_barrier = self.ranks_where(|rank| {
            self.activity(rank.id) == Some(HostActivity::InBarrier)
                && rank.is_idle()
                && rank.has_been_still_for(Pause::LONG)
        });
        let mut culprits = self.free_beside(&in_barrier);
        culprits.retain(|id| !self.is_out_of_sight(*id) && !self.waits_on_host(*id));
        // A barrier of a few ranks may be a subgroup's, which needs none of the others.
        (!culprits.is_empty() && culprits.len() <= in_barrier.len())
            .then(|| self.awaited_on_host(&culprits, &in_barrier))
    }

    /// The verdicts that replace `missing`, given that some of the ranks which those blame wait on the host.
    fn with_waits_on_host(&self, standoff: &Standoff, missing: &[Verdict]) -> Vec<Verdict> {
        // Some of the absent ranks may have no journal.
        let all = &self.ranks_where(|_| true) | &standoff.absent;
        let mut on_host =
            BTreeSet::from_iter(all.difference(&standoff.in_nccl).copied().filter(|id| self.waits_on_host(*id)));
        let free = &(&self.free_beside(&on_host) | &standoff.absent) - &(&on_host | &standoff.in_nccl);
        let (out_of_sight, at_fault): (BTreeSet<RankId>, BTreeSet<RankId>) =
            free.into_iter().filter(|id| !self.has_finished(*id)).partition(|id| self.is_out_of_sight(*id));
        let are_few_in_nccl = standoff.in_nccl.len() < on_host.len();
        // Once most ranks in sight wait on the host and none is at fault, those on other nodes are taken to do so too.
        if at_fault.is_empty() && are_few_in_nccl {
            on_host.extend(&out_of_sight & &standoff.absent);
        }
        let still_missing = Vec::from_iter(missing.iter().filter_map(|verdict| self.without(verdict, &on_host)));
        if !still_missing.is_empty() {
            return still_missing;
        }
        if !at_fault.is_empty() {
            let waiting = list(&(&on_host | &standoff.in_nccl));
            let holds_a_live_rank = standoff.holds_a_live_rank;
            return vec![Verdict { waiting, holds_a_live_rank, ..self.awaited_on_host(&at_fault, &on_host) }];
        }
        let awaited = &on_host & &standoff.absent;
        let odd_ones_out = self.odd_side(&standoff.in_nccl, &awaited, &on_host, out_of_sight.len());
        let whereabouts = Whereabouts::WaitingOnHost { place: self.common_place(&awaited) };
        let verdict = standoff.parted_from(&awaited, whereabouts, odd_ones_out);
        let waiting = &(&on_host | &standoff.in_nccl) - &BTreeSet::from_iter(verdict.culprits.iter().copied());
        vec![Verdict { waiting: list(&waiting), ..verdict }]
    }

    /// Tells whether the ranks `in_nccl` have skipped the wait on the host, or those that they have `awaited` have skipped
    /// the NCCL call. `on_host` are all ranks that wait on the host, and `unknown` more may do so on other nodes.
    fn odd_side<'s>(
        &self,
        in_nccl: &'s BTreeSet<RankId>,
        awaited: &'s BTreeSet<RankId>,
        on_host: &BTreeSet<RankId>,
        unknown: usize,
    ) -> Option<&'s BTreeSet<RankId>> {
        let rank = |id: &RankId| self.component.job.rank(*id);
        let side_on_host =
            side_of_awaited(awaited.iter().filter_map(rank), on_host.difference(awaited).filter_map(rank));
        // Ranks that have yet to reach NCCL have no journal to compare.
        let side_on_host = side_on_host.max(awaited.len());
        if in_nccl.len() < side_on_host {
            Some(in_nccl)
        } else {
            (side_on_host + unknown < in_nccl.len()).then_some(awaited)
        }
    }

    /// Returns `verdict` with the ranks `on_host` as its victims, or `None` if it then blames nobody for its example of a
    /// call.
    fn without(&self, verdict: &Verdict, on_host: &BTreeSet<RankId>) -> Option<Verdict> {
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
        Some(standoff.parted_from(absent, Whereabouts::Finished, (!is_a_tie).then_some(in_nccl)))
    }

    /// Whether the absent ranks have exited with their communicators still open, while the others are in their usual loop.
    fn have_left_in_mid_loop(&self, standoff: &Standoff) -> bool {
        let rank = |id: &RankId| self.component.job.rank(*id);
        let has_one_open = |rank: &Rank| rank.journal.comms.iter().any(|comm| !comm.ended);
        standoff.absent.iter().filter_map(rank).all(has_one_open)
            && standoff.in_nccl.iter().filter_map(rank).all(|rank| habits::is_habitual(&rank.journal.recent))
    }

    /// The verdict if the absent ranks have all stopped at one line, for no reason that can be seen, and more ranks are
    /// there than in NCCL. That line may be a wait for the others, as in MPI.
    fn at_one_line(&self, standoff: &Standoff) -> Option<Verdict> {
        let place = self.common_place(&standoff.absent)?;
        let view_there = HostView { activity: HostActivity::Unclear, place: Some(place.clone()) };
        let there = self.ranks_where(|rank| self.views.get(&rank.id) == Some(&view_there) && !rank.may_be_waiting());
        let are_all_there = standoff.absent.iter().all(|id| there.contains(id) || self.is_out_of_sight(*id));
        let are_most_there = (1..there.len()).contains(&standoff.in_nccl.len());
        let elsewhere = &there | &standoff.absent;
        (are_all_there && are_most_there)
            .then(|| standoff.parted_from(&elsewhere, Whereabouts::AtOneLine { place }, None))
    }
}
