//! Finds who keeps the others waiting in the watched spans, and in which shape: steadily, now and then, or in turn.
//!
//! Each phase is judged by itself, since a rank can be slow in training and punctual in generation. What waiting the
//! stragglers and pauses of the phases leave over is then put down to whoever was last in each span.

use std::collections::{BTreeMap, BTreeSet};

use super::delays::{excess_ns, is_on_the_host, main_line};
use super::untraced_waits::UntracedWaits;
use super::waits::{Culprits, Waits};
use crate::thresholds::*;
use crate::times::parts::RankSteps;
use crate::times::spans::Stretch;
use crate::times::stragglers::{self, Conditions, Delay, SteadyDelay, median_ns};

/// At most this many stragglers are looked for outside their phases, which bounds the time for a large job.
const MOST_FOLLOWED: usize = 64;

/// The watched spans of one phase, or those between steps, and the ranks that slow most of them down.
pub struct PhaseStragglers {
    pub phase: Option<usize>,
    /// The indices of the spans.
    pub places: Vec<usize>,
    pub stragglers: Vec<SteadyDelay>,
}

impl PhaseStragglers {
    /// A delay by `rank` in each of the phase's spans, to ask what it does in them.
    pub fn delays_of(&self, rank: usize) -> Vec<Delay> {
        self.places.iter().map(|span| Delay { rank, span: *span, lost_ns: 0.0 }).collect()
    }
}

/// What the waiting that stragglers and pauses leave over is.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LeftOver {
    #[default]
    Slight,
    TooFewStepsToTell,
    ImbalanceOnHosts,
    Imbalance,
}

/// Ranks are given by their indices among those compared, and spans by theirs in the stretch.
#[derive(Default)]
pub struct LateRanks {
    pub phases: Vec<PhaseStragglers>,
    pub pauses: Vec<Delay>,
    /// The delays that stragglers cause now and then, or between steps, in the same way as their steady ones.
    pub further_delays: Vec<Delay>,
    /// If ranks hold each other up in turn, who was last in each span.
    pub turns: Vec<Delay>,
    pub left_over: LeftOver,
    /// Whether there is no straggler, but a rank that would be one if the steps did not differ so much.
    pub is_unsure: bool,
    /// The ranks that can be the cause of waiting. Any other is late only because it has been kept waiting itself.
    pub suspects: BTreeSet<usize>,
    /// The ranks for which others wait in a kernel that is not known to communicate. They are not blamed.
    pub awaited: Vec<usize>,
    /// The steps in which ranks may have waited in such a kernel outside the trace. Nobody is blamed for those either.
    pub untraced_waits: UntracedWaits,
}

impl LateRanks {
    /// Names nobody, for ranks that cannot be compared.
    pub fn none_in(stretch: &Stretch) -> LateRanks {
        let all = (0..stretch.phases.len()).map(Some).chain([None]);
        let phase = |phase| PhaseStragglers { phase, places: stretch.watched_in(phase), stragglers: Vec::new() };
        let phases = all.map(phase).filter(|phase| !phase.places.is_empty()).collect();
        LateRanks { phases, left_over: LeftOver::TooFewStepsToTell, ..LateRanks::default() }
    }

    /// Keeps the stragglers, and blames nobody for any other waiting.
    pub fn only_stragglers(self) -> LateRanks {
        LateRanks {
            suspects: self.phases.iter().flat_map(|phase| &phase.stragglers).map(|it| it.rank).collect(),
            phases: self.phases,
            further_delays: self.further_delays,
            left_over: LeftOver::TooFewStepsToTell,
            ..LateRanks::default()
        }
    }

    /// Whether the ranks were compared well enough to say that none is slow, apart from those that are named.
    pub fn rules_out_others(&self) -> bool {
        self.left_over != LeftOver::TooFewStepsToTell && !self.is_unsure
    }

    pub fn find(ranks: &[RankSteps], stretch: &Stretch, conditions: Conditions) -> LateRanks {
        let mut late = LateRanks::none_in(stretch);
        let watched_ns = stretch.time_in(&stretch.watched) as f64;
        let main_places = late.phases[0].places.clone();
        let main_step_ns = median_ns(main_places.iter().map(|at| stretch.spans[*at].step_ns() as f64));
        for (number, phase) in late.phases.iter_mut().enumerate() {
            let places = &phase.places;
            let parts = Vec::from_iter(ranks.iter().map(|rank| places.iter().map(|at| rank.spans[*at]).collect()));
            let spans = Vec::from_iter(places.iter().map(|at| stretch.spans[*at].clone()));
            let is_rare = phase.phase.is_none() && STEPS_FOR_EACH_GAP * places.len() < main_places.len();
            let pauses = if places.len() < FEWEST_STEPS || is_rare {
                stragglers::lone_delays(&parts, &spans, main_step_ns, conditions)
            } else {
                let mut found = stragglers::compare(&parts, &spans, conditions);
                let steps = stretch.steps_in(places) as f64;
                found.stragglers.retain(|it| it.cost_ns * steps >= LEAST_WATCHED_SHARE * watched_ns);
                // A lesser straggler may only be in a heavier stage of a pipeline than the ranks that it is compared
                // with.
                let worst_ns = found.stragglers.iter().map(|it| it.cost_ns).fold(0.0, f64::max);
                found.stragglers.retain(|it| 2.0 * it.cost_ns > worst_ns || !is_quickest_of_its_kind(ranks, it.rank));
                phase.stragglers = found.stragglers;
                if number == 0 {
                    late.is_unsure = found.is_unsure;
                    late.suspects.extend(found.costliest);
                }
                found.pauses
            };
            late.pauses.extend(pauses.into_iter().map(|pause| Delay { span: places[pause.span], ..pause }));
        }
        // A server's long prompts differ between healthy ranks by more than one of its short steps takes.
        if stretch.is_of_a_server() {
            late.pauses.retain(|it| it.lost_ns >= LEAST_LONE_DELAY_SHARE * stretch.spans[it.span].step_ns() as f64);
        }
        late.give_stragglers_their_pauses(ranks, stretch);
        late.follow_stragglers_into_other_phases(ranks, stretch);
        late.drop_slight_pauses(ranks, stretch, watched_ns);
        late.judge_left_over(ranks, stretch, conditions);
        let stragglers = BTreeSet::from_iter(late.phases.iter().flat_map(|it| &it.stragglers).map(|it| it.rank));
        if !stragglers.is_empty() {
            late.is_unsure = false;
            late.suspects = stragglers;
        }
        late.suspects.extend(late.pauses.iter().map(|pause| pause.rank));
        late
    }

    /// A rank whose loader is slow in training is as slow in an evaluation between steps. That is no pause, so a
    /// straggler's pauses count as straggling if they are at its usual line. Where neither has a line, as on a slow
    /// GPU, those outside the straggler's phase do, and all of a server's, whose steps differ in size.
    fn give_stragglers_their_pauses(&mut self, ranks: &[RankSteps], stretch: &Stretch) {
        for phase in &self.phases {
            for straggler in &phase.stragglers {
                let own = Vec::from_iter(self.pauses.iter().copied().filter(|pause| pause.rank == straggler.rank));
                if own.is_empty() {
                    continue;
                }
                let mut usual = phase.delays_of(straggler.rank);
                usual.retain(|delay| own.iter().all(|pause| pause.span != delay.span));
                let line = main_line(ranks, stretch, &usual);
                if line == main_line(ranks, stretch, &own) {
                    let is_straggling = |pause: &mut Delay| {
                        pause.rank == straggler.rank
                            && (line.is_some()
                                || stretch.is_of_a_server()
                                || stretch.spans[pause.span].phase != phase.phase)
                    };
                    self.further_delays.extend(self.pauses.extract_if(.., is_straggling));
                }
            }
        }
    }

    /// A step that is not regular is cut up among the other phases and the time between steps. Those spans are too
    /// unlike to be compared, so a straggler counts as one in each where it is late by a good part of its usual delay.
    fn follow_stragglers_into_other_phases(&mut self, ranks: &[RankSteps], stretch: &Stretch) {
        let stragglers = self.phases.iter().flat_map(|phase| phase.stragglers.iter().map(|it| (phase.phase, it)));
        for (phase, &SteadyDelay { rank, cost_ns }) in stragglers.take(MOST_FOLLOWED) {
            let elsewhere = stretch.watched.iter().filter(|span| stretch.spans[**span].phase != phase);
            let delays = elsewhere.map(|&span| Delay { rank, span, lost_ns: cost_ns });
            let like_its_own = LEAST_SHARE_OF_THE_WORST * cost_ns..2.0 * cost_ns;
            for delay in delays.filter(|delay| like_its_own.contains(&excess_ns(ranks, stretch, delay))) {
                self.pauses.retain(|pause| (pause.rank, pause.span) != (rank, delay.span));
                self.further_delays.push(delay);
            }
        }
    }

    /// Drops the pauses of each rank that are slight, unless those of all ranks together are not. Drops all if several
    /// ranks' GPUs were at work during theirs: those are batches of uneven lengths, and no stops.
    fn drop_slight_pauses(&mut self, ranks: &[RankSteps], stretch: &Stretch, watched_ns: f64) {
        let totals = lost_by_rank(&self.pauses);
        let all_ns: f64 = totals.values().sum();
        let is_worth_telling = |rank: usize| {
            totals[&rank] >= LEAST_SHARE_OF_PAUSES * watched_ns || all_ns >= LEAST_IMBALANCE_SHARE * watched_ns
        };
        // A rank with a hiccup or two is not named beside one that pauses far more.
        let least_ns = LEAST_SHARE_OF_THE_WORST * totals.values().copied().fold(0.0, f64::max);
        self.pauses
            .retain(|it| it.lost_ns >= LONG_PAUSE_NS || (is_worth_telling(it.rank) && totals[&it.rank] >= least_ns));
        let has_several_ranks = self.pauses.iter().any(|pause| pause.rank != self.pauses[0].rank);
        if has_several_ranks && is_on_the_host(ranks, stretch, &self.pauses) == Some(false) {
            self.pauses.clear();
        }
    }

    /// Who is known to be late in each span of the stretch.
    pub fn culprits(&self, stretch: &Stretch) -> Vec<Culprits> {
        let mut all = vec![Culprits::default(); stretch.spans.len()];
        for phase in &self.phases {
            for at in &phase.places {
                all[*at].stragglers.extend(phase.stragglers.iter().map(|straggler| straggler.rank));
            }
        }
        for delay in &self.further_delays {
            if !all[delay.span].stragglers.contains(&delay.rank) {
                all[delay.span].stragglers.push(delay.rank);
            }
        }
        for pause in &self.pauses {
            all[pause.span].pausing.push(pause.rank);
            all[pause.span].paused_ns += pause.lost_ns / stretch.spans[pause.span].steps as f64;
        }
        all.iter_mut().for_each(|culprits| culprits.in_turn.extend(&self.awaited));
        self.untraced_waits.idle.iter().for_each(|delay| all[delay.span].in_turn.push(delay.rank));
        // A host's delay can be mended away, so all of it is a loss. Uneven work can only be spread.
        if self.left_over == LeftOver::ImbalanceOnHosts {
            self.turns.iter().for_each(|turn| all[turn.span].in_turn.push(turn.rank));
        }
        all
    }

    /// Decides what the waiting is that the known culprits do not account for.
    fn judge_left_over(&mut self, ranks: &[RankSteps], stretch: &Stretch, conditions: Conditions) {
        let culprits = self.culprits(stretch);
        let mut left_over_ns = 0.0;
        let mut turns = Vec::new();
        for &span in &stretch.watched {
            let punctual = culprits[span].punctual(ranks.len());
            let steps = stretch.spans[span].steps as f64;
            let lost_ns = Waits::of(ranks, span, &culprits[span], &punctual).left_over_ns * steps;
            left_over_ns += lost_ns;
            let own_ns = |rank: &usize| ranks[*rank].spans[span].own_ns();
            let last = punctual.into_iter().max_by(|one, other| own_ns(one).total_cmp(&own_ns(other)));
            if let Some(rank) = last.filter(|_| lost_ns >= LEAST_COST_SHARE * stretch.spans[span].length_ns() as f64) {
                turns.push(Delay { rank, span, lost_ns });
            }
        }
        // Without a trace, waiting that compute hides looks like a loss too.
        let least_share = LEAST_IMBALANCE_SHARE * if conditions.is_traced { 1.0 } else { 2.0 };
        if left_over_ns < least_share * stretch.time_in(&stretch.watched) as f64 {
            self.left_over = LeftOver::Slight;
        } else if turns.len() < FEWEST_DELAYS {
            self.left_over = LeftOver::TooFewStepsToTell;
        } else if let Some(rank) = one_culprit(&turns) {
            turns.retain(|turn| turn.rank == rank);
            self.blame(ranks, stretch, turns);
            self.left_over = LeftOver::Slight;
        } else {
            let is_on_hosts = is_on_the_host(ranks, stretch, &turns) == Some(true);
            self.left_over = if is_on_hosts { LeftOver::ImbalanceOnHosts } else { LeftOver::Imbalance };
            self.turns = turns;
            self.is_unsure = false;
        }
    }

    /// Names the one rank that has caused all of `delays`, although they vary too much to have stood out: as a
    /// straggler in each phase in which they are frequent, and for pauses elsewhere.
    fn blame(&mut self, ranks: &[RankSteps], stretch: &Stretch, delays: Vec<Delay>) {
        for phase in &mut self.phases {
            let own = delays.iter().filter(|delay| stretch.spans[delay.span].phase == phase.phase);
            let own = Vec::from_iter(own.map(|delay| Delay { lost_ns: excess_ns(ranks, stretch, delay), ..*delay }));
            if own.len() >= FEWEST_DELAYS && own.len() as f64 >= FREQUENT_DELAYS_SHARE * phase.places.len() as f64 {
                let cost_ns =
                    own.iter().map(|delay| delay.lost_ns).sum::<f64>() / stretch.steps_in(&phase.places) as f64;
                phase.stragglers.push(SteadyDelay { rank: own[0].rank, cost_ns });
            } else {
                self.pauses.extend(own);
            }
        }
    }
}

/// Whether the trace shows other ranks that run the same kernels as the one at the index `rank`, and all are slower.
fn is_quickest_of_its_kind(ranks: &[RankSteps], rank: usize) -> bool {
    let own = &ranks[rank];
    let alike = ranks.iter().filter(|other| other.rank != own.rank && other.kernels.workload == own.kernels.workload);
    alike.map(|other| other.typical.own_ns()).reduce(f64::min).is_some_and(|least_ns| least_ns > own.typical.own_ns())
}

/// The time that each rank's `delays` have lost in all, keyed by the rank's index.
fn lost_by_rank(delays: &[Delay]) -> BTreeMap<usize, f64> {
    let mut totals = BTreeMap::new();
    delays.iter().for_each(|delay| *totals.entry(delay.rank).or_default() += delay.lost_ns);
    totals
}

/// The index of the rank that has caused nearly all of `delays`, if one has.
fn one_culprit(delays: &[Delay]) -> Option<usize> {
    let totals = lost_by_rank(delays);
    let all_ns: f64 = totals.values().sum();
    let (rank, _) = totals.into_iter().find(|(_, lost_ns)| *lost_ns >= ONE_CULPRIT_SHARE * all_ns)?;
    (delays.iter().filter(|delay| delay.rank == rank).count() >= FEWEST_DELAYS).then_some(rank)
}
