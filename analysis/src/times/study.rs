//! Reads a run's timed launches twice, and works out the timing of each recurring call, the late ranks, and for
//! `explain` the causes and the breakdown of a step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use rangeshim_protocol::trace::Window;

use super::causes::{BlindSpots, LateRanks, RankPauses, Straggler, UntracedWaits, Watch};
use super::first_look::{FirstLook, StudiedComponent};
use super::host_waits;
use super::parts::RankSteps;
use super::replays::{self, Division};
use super::replicas;
use super::second_look::SecondLook;
use super::slow_ranks::{CannotTell, SlowRanks, find_slow_ranks, only_late_hosts};
use super::source::{Recordings, TimedRanks};
use super::spans::Tracing;
use super::step::{self, ExplainedStep, StepSeries};
use super::timed::GroupSeries;
use super::timings::{PartialTiming, Timing};
use super::traced::Untraced;
use super::unknown_waits::{self, WaitingKernel};
use crate::job::{Job, RankId};
use crate::thresholds::FEWEST_LAUNCHES_WITHOUT_STEPS;

/// What the launches that were timed for one profiling request say about the job.
#[derive(Default)]
pub struct TimesResult {
    /// A timing for each recurring call on each communicator. Those that took most time come first.
    pub timings: Vec<Timing>,
    /// The ranks that slow most steps down, worst first.
    pub stragglers: Vec<Straggler>,
    /// Set when calls were timed, and the times cannot tell whether a rank is slow.
    pub cannot_tell: Option<CannotTell>,
    /// Set if ranks wait for each other in a kernel that is not known to communicate.
    pub waiting_kernel: Option<WaitingKernel>,
    /// The ranks that held the others up in some steps only, the longest delay first.
    pub pauses: Vec<RankPauses>,
    /// Where all the time went that `explain` has watched.
    pub watch: Option<Watch>,
    /// The window whose traces the results are of.
    pub window: Option<Window>,
    /// Set when `explain` has traced all ranks.
    pub step: Option<ExplainedStep>,
    /// The recurring calls in the steps that `explain` has timed, with or without a kernel trace. Those with most time
    /// that compute does not hide come first.
    pub step_series: Vec<StepSeries>,
    /// The likeliest reason why there is no `watch`. This is set even if `explain` was not asked for.
    pub no_step: Option<NoStep>,
    pub gaps: Vec<TimesGap>,
}

/// Why `explain` has nothing to account for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoStep {
    JournalsMissing,
    NoNccl,
    NoKernelLaunched,
    EndedTooSoon,
    /// The job failed with this exit code before it could be watched.
    Crashed(i32),
    /// The stall guard ended the job before it could be watched.
    Hung,
}

/// Something that the results leave out, or in which they may mislead.
#[derive(Clone, Debug, PartialEq)]
pub enum TimesGap {
    /// These ranks have left a file of timed launches, but no journal that can be read.
    WithoutJournal(Vec<RankId>),
    Untraced {
        ranks: Vec<RankId>,
        why: Untraced,
    },
    /// These ranks timed no call in most of the watched time.
    LeftOut(Vec<RankId>),
    /// No communicator used in the step connects these ranks to `leader`, the rank that defines the steps. So they may
    /// keep a pace of their own.
    ApartFromTheLeader {
        ranks: Vec<RankId>,
        leader: RankId,
    },
    /// In a run of file format 2, the calls had not repeated for long enough to be sure of the training step.
    Unsettled,
    /// These ranks of a server belong to other replicas than the one that is accounted for.
    OtherReplicas(Vec<RankId>),
    /// All ranks were traced for less than a step.
    NoTracedStep,
    /// The run has several worlds (sets of ranks numbered together), and the step is that of the world with this index.
    StepOfOneWorld(usize),
}

/// Analyses the timed launches in `recordings`. `is_explain` says whether `explain` took them, and `windows` are those
/// in which it traced the job.
///
/// The launches of a large job do not fit in memory, so each rank's are read twice. The first pass matches NCCL calls
/// across ranks and finds the steps. The second sums up each rank's times.
pub fn study<R: Recordings>(
    job: &Job,
    recordings: &R,
    windows: Vec<Window>,
    is_explain: bool,
) -> (TimesResult, R::Times) {
    let mut look = FirstLook::at_best(job, recordings, windows, is_explain);
    let SecondLook { partial_timings, mut ranks_of_components, launches } = SecondLook::after(job, &mut look);
    let waiting_kernel = unknown_waits::find(&launches);
    drop(launches);
    let complete =
        |(component, ranks): (&StudiedComponent, &mut Vec<RankSteps>)| add_untimed_communication(component, ranks);
    let divisions = Vec::from_iter(look.components.iter().zip(&mut ranks_of_components).map(complete));

    let untraced_waits = match look.components.first().and_then(|it| it.stretch.as_ref()) {
        Some(stretch) if waiting_kernel.is_none() => UntracedWaits::find(&ranks_of_components[0], stretch),
        _ => None,
    };

    let mut result = TimesResult { window: look.window.clone(), ..TimesResult::default() };
    let doubtfully_late = partial_timings.iter().filter_map(|(series, partial)| partial.doubtfully_late(series, job));
    let in_doubt = BTreeSet::from_iter(doubtfully_late.filter_map(|rank| look.component_of_world.get(&rank.world)));
    // Search each component (a set of ranks that communicators connect) for late ranks. That is impossible if any
    // rank's journal, the record of its NCCL calls, is missing.
    let search = |at: usize| match at {
        _ if in_doubt.contains(&at) => Err(CannotTell::PeersAssumed),
        _ => find_slow_ranks(&look.components[at], &ranks_of_components[at], divisions[at]),
    };
    let judge = |at: usize| match at {
        _ if !look.without_a_journal.is_empty() => Err(CannotTell::JournalMissing),
        0 if waiting_kernel.is_some() => only_late_hosts(search(at), CannotTell::UnknownKernelWaits),
        0 if untraced_waits.is_some() => only_late_hosts(search(at), CannotTell::MayWaitOutsideTheTrace),
        _ => search(at),
    };
    let mut judgements = Vec::from_iter((0..look.components.len()).map(judge));
    result.timings = finish_timings(job, partial_timings, &look.component_of_world, &judgements);
    if !result.timings.is_empty() {
        result.add_slow_ranks(&judgements, !look.without_a_journal.is_empty());
    }
    if !look.without_a_journal.is_empty() {
        result.gaps.push(TimesGap::WithoutJournal(look.without_a_journal.iter().copied().collect()));
    }

    // `explain` accounts for the time of one component, the largest.
    let explained = look.components.first().filter(|_| is_explain);
    let Some((component, stretch)) = explained.and_then(|it| Some((it, it.stretch.as_ref()?))) else {
        result.no_step = Some(why_no_step(job, &look));
        return (result, look.times);
    };
    let mut ranks = ranks_of_components.swap_remove(0);
    // Of a server's replicas only the leader's is accounted for, unless a rank of another is slow or may be.
    if let Ok(SlowRanks { stragglers, pauses, .. }) = &judgements[0]
        && stretch.is_of_a_server()
        && waiting_kernel.is_none()
        && untraced_waits.is_none()
    {
        let slow = stragglers.iter().map(|it| it.rank).chain(pauses.iter().map(|it| it.rank));
        let others = replicas::leave_out_others(component.leader, slow, &mut ranks, &mut result.timings);
        if !others.is_empty() {
            result.gaps.push(TimesGap::OtherReplicas(others));
            judgements[0] = find_slow_ranks(component, &ranks, divisions[0]);
        }
    }
    let is_traced = !component.coverage.lacks_a_trace();
    let is_awaited = |at: &usize| waiting_kernel.as_ref().is_some_and(|it| it.awaited.contains(&ranks[*at].rank));
    let nobody = |_| SlowRanks { late: LateRanks::none_in(stretch), ..SlowRanks::default() };
    let SlowRanks { mut late, stragglers, .. } = judgements.swap_remove(0).unwrap_or_else(nobody);
    late.awaited = (0..ranks.len()).filter(is_awaited).collect();
    late.untraced_waits = untraced_waits.unwrap_or_default();
    let blind_spots = BlindSpots {
        lacks_a_trace: !is_traced,
        is_inside_graphs: divisions[0].is_blind,
        waiting_kernel: waiting_kernel.as_ref(),
    };
    let watch = Watch::of(&mut ranks, component.leader, stretch, &late, &stragglers, blind_spots);
    let read_calls = |id: RankId| recordings.calls_of(job.rank(id)?);
    result.step_series = step::series_of(&result.timings, ranks.len(), read_calls);
    result.gaps.extend(gaps_in_the_watch(job, component, look.times.untraced(), &result.timings));
    let is_settled = look.window.as_ref().is_none_or(|window| window.steps.is_empty() || window.is_settled);
    if !is_settled {
        result.gaps.push(TimesGap::Unsettled);
    }
    if is_traced && stretch.studied_span().is_some_and(|span| span.tracing == Tracing::Traced) {
        result.step = Some(ExplainedStep::new(component.leader, is_settled, stretch, &watch, ranks));
    } else if is_traced && !stretch.phases.is_empty() {
        result.gaps.push(TimesGap::NoTracedStep);
    }
    result.watch = Some(watch);
    result.waiting_kernel = waiting_kernel;
    (result, look.times)
}

/// Adds the communication that no timed call shows to the `ranks` of `component`: that inside replays of CUDA graphs,
/// and that between a server's hosts.
fn add_untimed_communication(component: &StudiedComponent, ranks: &mut [RankSteps]) -> Division {
    let Some(stretch) = &component.stretch else { return Division::default() };
    let division = replays::divide(ranks, stretch);
    if stretch.is_of_a_server() && !division.is_blind {
        host_waits::add(ranks, stretch);
    }
    division
}

/// Completes the timing of each recurring call, and sorts them with the most time first. `judgements` holds the outcome
/// of the search for slow ranks in each studied set of connected ranks.
fn finish_timings(
    job: &Job,
    partial_timings: BTreeMap<GroupSeries, PartialTiming>,
    component_of_world: &HashMap<usize, usize>,
    judgements: &[Result<SlowRanks, CannotTell>],
) -> Vec<Timing> {
    // A rank may arrive late for a call merely because it was kept waiting elsewhere. So if the search for stragglers
    // gave an answer, only the ranks that it found to delay the steps may be called late.
    let may_be_late = |rank: RankId| match component_of_world.get(&rank.world).map(|at| &judgements[*at]) {
        Some(Ok(slow_ranks)) => slow_ranks.suspects.contains(&rank),
        Some(Err(CannotTell::UnknownKernelWaits | CannotTell::MayWaitOutsideTheTrace | CannotTell::PeersAssumed)) => {
            false
        }
        _ => true,
    };
    let finished = partial_timings.into_iter().map(|(series, partial)| partial.finish(series, job, may_be_late));
    let mut timings = Vec::from_iter(finished);
    let time_spent = |timing: &Timing| timing.ranks.iter().map(|rank| rank.total_ns).max();
    timings.sort_by_cached_key(|timing| (Reverse(time_spent(timing)), timing.ranks[0].rank));
    timings
}

impl TimesResult {
    /// Adds the slow ranks found in each set of connected ranks. If the times of any one set cannot tell whether a rank
    /// is slow, `cannot_tell` is set for the whole result.
    fn add_slow_ranks(&mut self, judgements: &[Result<SlowRanks, CannotTell>], lacks_journals: bool) {
        // `judgements` has an entry for each set of connected ranks that was searched for stragglers. If there is none,
        // either the ranks' journals are missing, or no rank that was chosen for timing has made an NCCL call.
        if judgements.is_empty() {
            self.cannot_tell =
                Some(if lacks_journals { CannotTell::JournalMissing } else { CannotTell::NotAllCallsTimed });
        }
        for judgement in judgements {
            let cannot_tell = match judgement {
                Ok(found) => {
                    self.stragglers.extend_from_slice(&found.stragglers);
                    self.pauses.extend_from_slice(&found.pauses);
                    found.doubt
                }
                Err(why) => Some(*why),
            };
            self.cannot_tell = self.cannot_tell.or(cannot_tell);
        }
        self.pauses.sort_by_key(|pauses| Reverse(pauses.longest_ns));
    }
}

/// Caveats on what `explain` has watched of the ranks of `component`, such as ranks that it leaves out.
fn gaps_in_the_watch(
    job: &Job,
    component: &StudiedComponent,
    untraced: &BTreeMap<Untraced, Vec<RankId>>,
    timings: &[Timing],
) -> Vec<TimesGap> {
    let untraced = untraced.iter().map(|(why, ranks)| TimesGap::Untraced { ranks: ranks.clone(), why: why.clone() });
    let mut gaps = Vec::from_iter(untraced);
    let members = component.ranks.iter().map(|rank| rank.id);
    let left_out = Vec::from_iter(members.filter(|rank| !component.coverage.has(*rank)));
    if !left_out.is_empty() {
        gaps.push(TimesGap::LeftOut(left_out));
    }
    // The boundaries of the training steps come from one rank's calls (`leader`). A rank that no chain of the step's
    // communicators connects to it may run at another pace, so the user is warned of such ranks.
    let linked = replicas::linked_to(component.leader, timings);
    let in_the_step = timings.iter().filter(|timing| timing.is_in_the_step()).flat_map(|timing| &timing.ranks);
    let apart = Vec::from_iter(&BTreeSet::from_iter(in_the_step.map(|own| own.rank)) - &linked);
    if !apart.is_empty() {
        gaps.push(TimesGap::ApartFromTheLeader { ranks: apart, leader: component.leader });
    }
    if component.ranks.len() < job.ranks().len() {
        gaps.push(TimesGap::StepOfOneWorld(component.leader.world));
    }
    gaps
}

/// The likeliest reason why `explain` has no time in which all ranks were watched.
fn why_no_step(job: &Job, look: &FirstLook<impl TimedRanks>) -> NoStep {
    if !look.without_a_journal.is_empty() {
        NoStep::JournalsMissing
    } else if job.ranks().is_empty() {
        NoStep::NoNccl
    } else if !look.times.has_timed_calls()
        && job.ranks().iter().any(|rank| rank.calls() >= FEWEST_LAUNCHES_WITHOUT_STEPS)
    {
        NoStep::NoKernelLaunched
    } else {
        NoStep::EndedTooSoon
    }
}
