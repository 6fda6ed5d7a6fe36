//! Reads a run's timed launches twice, and works out the timing of each recurring call, the late ranks, and for
//! `explain` the causes and the breakdown of a step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use rangeshim_protocol::trace::Window;

use super::causes::{BlindSpots, LateRanks, RankPauses, SlowCause, Straggler, UntracedWaits, Watch, named};
use super::first_look::{FirstLook, StudiedComponent};
use super::host_waits;
use super::overview::Overview;
use super::parts::{self, Parts, RankSteps};
use super::replay_times;
use super::replays::{self, Division};
use super::replicas;
use super::source::{Recordings, TimedRanks};
use super::spans::{Stretch, Tracing};
use super::step::{self, ExplainedStep, StepSeries};
use super::stragglers::Conditions;
use super::timed::{GroupSeries, Timed};
use super::timings::{PartialTiming, Timing};
use super::traced::Untraced;
use super::unknown_waits::{self, TracedLaunches, WaitingKernel};
use crate::job::{Job, RankId};
use crate::thresholds::{FEWEST_LAUNCHES_WITHOUT_STEPS, FEWEST_STEPS, MOST_UNSPLIT_SHARE};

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

/// Why the times cannot tell whether a rank is slow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CannotTell {
    NotAllCallsTimed,
    JournalMissing,
    RankWithoutTimes,
    NoStep,
    GraphsTimedWhole,
    /// Ranks wait in the result's [`TimesResult::waiting_kernel`].
    UnknownKernelWaits,
    /// In long steps outside the trace, ranks may have waited in a kernel that is not known to communicate.
    MayWaitOutsideTheTrace,
    /// Who is late depends on which ranks a kernel waits for, and that is only assumed.
    PeersAssumed,
    TooFewSteps,
    TooManyCallsUnmatched,
    StepsDifferTooMuch,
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

/// Analyses the timed launches in `recordings`. `is_explain` says whether `explain` took them, and `windows` are those in
/// which it traced the job.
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
    // Search each component (a set of ranks that communicators connect) for late ranks. That is impossible if any rank's
    // journal, the record of its NCCL calls, is missing.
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

/// Adds the communication that no timed call shows to the `ranks` of `component`: that inside replays of CUDA graphs, and
/// that between a server's hosts.
fn add_untimed_communication(component: &StudiedComponent, ranks: &mut [RankSteps]) -> Division {
    let Some(stretch) = &component.stretch else { return Division::default() };
    let division = replays::divide(ranks, stretch);
    if stretch.is_of_a_server() && !division.is_blind {
        host_waits::add(ranks, stretch);
    }
    division
}

/// What the second pass over all ranks' timed launches gives.
struct SecondLook {
    partial_timings: BTreeMap<GroupSeries, PartialTiming>,
    /// For each studied set of connected ranks, what each rank did in the steps. The ranks are in the order of their
    /// ids.
    ranks_of_components: Vec<Vec<RankSteps>>,
    /// The traced launches of each rank in the first of those sets, in the same order.
    launches: Vec<TracedLaunches>,
}

impl SecondLook {
    /// Reads each rank's timed launches a second time, and merges the ranks' summaries. `first` holds the result of the
    /// first reading: the operations matched across ranks, and the steps.
    fn after(job: &Job, first: &mut FirstLook<impl TimedRanks>) -> SecondLook {
        let FirstLook { times, overview, components, component_of_world, .. } = first;
        let mut look = SecondLook {
            partial_timings: BTreeMap::new(),
            ranks_of_components: components.iter().map(|_| Vec::new()).collect(),
            launches: Vec::new(),
        };
        let component_of = |rank: RankId| component_of_world.get(&rank.world).copied();
        // The first closure below sums up one rank's timed NCCL launches, and may run for several ranks in parallel.
        // The second merges those summaries into `look`, one rank at a time.
        times.second_look(
            |timed| digest(job, &timed, overview, component_of(timed.rank).map(|at| &components[at])),
            |RankDigest { partial_timings, steps, launches }| {
                for (series, partial) in partial_timings {
                    look.partial_timings.entry(series).or_default().merge(partial);
                }
                if let Some(steps) = steps
                    && let Some(at) = component_of(steps.rank)
                {
                    look.ranks_of_components[at].push(steps);
                    look.launches.extend(launches.filter(|_| at == 0));
                }
            },
        );
        look.ranks_of_components.iter_mut().for_each(|ranks| ranks.sort_by_key(|rank| rank.rank));
        look.launches.sort_by_key(|launches| launches.rank);
        look
    }
}

/// The summary of one rank's timed launches that is kept once they are dropped from memory.
struct RankDigest {
    partial_timings: Vec<(GroupSeries, PartialTiming)>,
    steps: Option<RankSteps>,
    launches: Option<TracedLaunches>,
}

/// Sums up the rank of `timed` for each of its recurring calls. If it belongs to a studied set of connected ranks
/// (`component`), also divides up the time of its steps.
fn digest(job: &Job, timed: &Timed, overview: &Overview, component: Option<&StudiedComponent>) -> RankDigest {
    let series = timed.series();
    let samples_of_series = Vec::from_iter(series.iter().map(|(_, samples)| samples.as_slice()));
    let mut launches = None;
    let mut steps = component.filter(|it| it.coverage.has(timed.rank)).and_then(|component| {
        // Ranks can be compared only if they were measured alike. So if one rank has no CUPTI kernel trace, the compute
        // kernels and copies (`activity`) in the other ranks' traces are ignored too.
        let activity = if component.coverage.lacks_a_trace() { None } else { timed.activity.as_ref() };
        let other_processes = job.rank(timed.rank).map_or(0, |rank| rank.gpu.other_processes);
        let stretch = component.stretch.as_ref()?;
        let mut steps = parts::measure(timed, activity, &samples_of_series, overview, stretch, other_processes);
        let replays = replay_times::measure(&mut steps.samples, timed, activity, overview, stretch, other_processes);
        steps.replays = replays.unwrap_or_default();
        if let Some((activity, window)) = activity.zip(stretch.window.as_ref()) {
            let zero = overview.zero_of(timed);
            launches = Some(TracedLaunches::of(timed, activity, zero, window, component.ranks.len(), other_processes));
        }
        Some(steps)
    });
    // `steps.series` says how much of a training step's time this rank spends in each recurring NCCL call. It is moved
    // out, to become part of each call's timing.
    let shares = steps.as_mut().map(|steps| std::mem::take(&mut steps.series)).unwrap_or_default();
    let partial = |(at, (series, samples)): (usize, &(GroupSeries, Vec<_>))| {
        let share = shares.get(at).copied().unwrap_or_default();
        (*series, PartialTiming::of(timed, &series.key, samples, &overview.joins, share))
    };
    RankDigest { partial_timings: series.iter().enumerate().map(partial).collect(), steps, launches }
}

/// The ranks of one component that keep the others waiting.
#[derive(Default)]
struct SlowRanks {
    late: LateRanks,
    stragglers: Vec<Straggler>,
    pauses: Vec<RankPauses>,
    suspects: BTreeSet<RankId>,
    /// Why there may be further slow ranks, if there may.
    doubt: Option<CannotTell>,
}

/// What holds of the slow ranks that were `found`, if ranks may also wait in a kernel that looks like compute. `doubt`
/// says why they may.
///
/// A rank that is held up in such a kernel looks like a straggler with a busy GPU, so it must not be named. One that is
/// late with an idle GPU cannot be in any kernel meanwhile. The stragglers stand if all of them are of that kind.
fn only_late_hosts(found: Result<SlowRanks, CannotTell>, doubt: CannotTell) -> Result<SlowRanks, CannotTell> {
    let SlowRanks { late, stragglers, .. } = found.map_err(|_| doubt)?;
    if stragglers.is_empty() || stragglers.iter().any(|straggler| straggler.cause != SlowCause::Host) {
        return Err(doubt);
    }
    Ok(SlowRanks {
        late: late.only_stragglers(),
        suspects: stragglers.iter().map(|straggler| straggler.rank).collect(),
        stragglers,
        pauses: Vec::new(),
        doubt: Some(doubt),
    })
}

/// Searches `ranks`, which are those of `component` (a set of ranks that communicators connect), for ranks that slow
/// the job down. The error says why their times cannot tell.
fn find_slow_ranks(
    component: &StudiedComponent,
    ranks: &[RankSteps],
    division: Division,
) -> Result<SlowRanks, CannotTell> {
    let coverage = &component.coverage;
    let is_traced = !coverage.lacks_a_trace();
    let stretch = match &component.stretch {
        _ if !component.is_timed_whole => Err(CannotTell::NotAllCallsTimed),
        _ if component.ranks.iter().any(|it| it.calls() != 0 && !coverage.has(it.id)) => {
            Err(CannotTell::RankWithoutTimes)
        }
        None => Err(CannotTell::TooFewSteps),
        // Without a kernel trace, a CUDA graph is timed as one launch. Finding a straggler needs compute and
        // communication timed apart, and that launch mixes the two.
        Some(_) if division.is_blind => Err(CannotTell::GraphsTimedWhole),
        Some(it) if it.phases.is_empty() && launches_in(it, ranks) < FEWEST_LAUNCHES_WITHOUT_STEPS => {
            Err(CannotTell::NoStep)
        }
        Some(stretch) if stretch.watched.len() >= FEWEST_STEPS => Ok(stretch),
        _ => Err(CannotTell::TooFewSteps),
    }?;
    let watched = ranks.iter().flat_map(|rank| stretch.watched.iter().map(|at| &rank.spans[*at]));
    let total = |part: fn(&Parts) -> u64| watched.clone().map(|parts| part(parts) as f64).sum::<f64>();
    // Stragglers are found by who waits for whom. So give up if too much of the exposed communication time (which
    // compute does not hide) could not be split into waiting for peers and transferring data.
    if total(|parts| parts.unsplit_ns) > MOST_UNSPLIT_SHARE * total(|parts| parts.exposed_ns) {
        return Err(CannotTell::TooManyCallsUnmatched);
    }
    let other_processes = component.ranks.iter().map(|rank| rank.gpu.other_processes).max().unwrap_or(0);
    let late = LateRanks::find(
        ranks,
        stretch,
        Conditions { is_traced, other_processes, traced_replays: division.traced_steps },
    );
    Ok(SlowRanks {
        stragglers: named::stragglers(ranks, stretch, &late, is_traced),
        pauses: named::pauses(ranks, &late),
        suspects: late.suspects.iter().map(|at| ranks[*at].rank).collect(),
        doubt: late.is_unsure.then_some(CannotTell::StepsDifferTooMuch),
        late,
    })
}

/// How many launches the first of `ranks` has made in the watched spans.
fn launches_in(stretch: &Stretch, ranks: &[RankSteps]) -> u64 {
    ranks.first().map_or(0, |rank| stretch.watched.iter().map(|at| rank.spans[*at].launches).sum())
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
