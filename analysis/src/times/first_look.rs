//! The first of two passes over a run's timed launches. It decides which ranks and which window (a few steps traced by
//! `explain`) are studied, and finds the steps that all those ranks have timed.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rangeshim_protocol::journal::{Recent, Snapshot};
use rangeshim_protocol::trace::Window;
use rangeshim_protocol::{Call, Op, Selection, Selector};

use super::boundaries::StepBoundaries;
use super::overview::{Coverage, CoveredSteps, Overview};
use super::source::{Recordings, TimedRanks};
use super::timed::Timed;
use crate::job::{Job, Rank, RankId};
use crate::steps;
use crate::thresholds::FEWEST_STEPS;

pub struct FirstLook<'a, Times> {
    pub times: Times,
    pub window: Option<Window>,
    pub overview: Overview,
    pub components: Vec<StudiedComponent<'a>>,
    /// For each studied world (a set of ranks numbered together), the index of the entry in `components` that has its
    /// ranks.
    pub component_of_world: HashMap<usize, usize>,
    /// The ranks that have left a file of timed launches, but no journal.
    pub without_a_journal: BTreeSet<RankId>,
}

/// Ranks that can wait for each other, and so are searched for stragglers together.
pub struct StudiedComponent<'a> {
    pub ranks: Vec<&'a Rank>,
    /// The rank whose launches are cut into steps.
    pub leader: RankId,
    /// Where the steps begin and end. `None` if the calls of the rank `leader` show no repeating step.
    pub boundaries: Option<StepBoundaries>,
    /// Whether every call of every rank was to be timed.
    pub is_timed_whole: bool,
    pub coverage: Coverage,
    pub steps: Option<CoveredSteps>,
}

impl<'a, Times: TimedRanks> FirstLook<'a, Times> {
    /// Reads the times of the best of `windows`, each a few steps traced by `explain`. If that has too few steps timed
    /// on all ranks, as when the job ended inside it, the next best with enough is taken. Without windows, all the
    /// times are read.
    pub fn at_best(job: &'a Job, recordings: &impl Recordings<Times = Times>, mut windows: Vec<Window>) -> Self {
        windows.sort_by_key(|window| Reverse(merit(window)));
        let mut windows = windows.into_iter();
        let best = FirstLook::at(job, recordings, windows.next());
        if best.has_enough_steps() {
            return best;
        }
        let mut others = windows.map(|window| FirstLook::at(job, recordings, Some(window)));
        others.find(FirstLook::has_enough_steps).unwrap_or(best)
    }

    /// Reads each rank's timed launches once, aligns the ranks' clocks, and finds the steps that all ranks have timed.
    /// With a `window` of steps traced by `explain`, only that window's launches are read.
    fn at(job: &'a Job, recordings: &impl Recordings<Times = Times>, window: Option<Window>) -> Self {
        // Decide which ranks to study, in sets that communicators connect. For steps that `rangeshim explain` has
        // traced (`window`), that is only the set of the rank that started the tracing.
        let mut components = match &window {
            Some(window) => Vec::from_iter(StudiedComponent::led_by(job, window)),
            None => StudiedComponent::all_timed(job),
        };
        let mut component_of_world = HashMap::new();
        for (at, component) in components.iter().enumerate() {
            component_of_world.extend(component.ranks.iter().map(|rank| (rank.id.world, at)));
        }

        let mut times = recordings.times(window.as_ref());
        let mut overview = Overview::default();
        let mut without_a_journal = BTreeSet::new();
        times.first_look(|timed| {
            overview.add(timed);
            // Set aside a file of timed launches whose rank has left no journal. Such a file's rank id is only a guess,
            // and may be that of another process, so the pids are compared too.
            if job.rank(timed.rank).is_none_or(|rank| rank.journal.origin.pid != timed.header.pid) {
                without_a_journal.insert(timed.rank);
            } else if let Some(&at) = component_of_world.get(&timed.rank.world) {
                let component = &mut components[at];
                // Find where training steps begin, from the calls of the one rank that defines them (`leader`). That
                // needs every call to have been timed. It is not needed for steps that `rangeshim explain` has traced
                // (`window`), whose boundaries were recorded.
                if timed.rank == component.leader && window.is_none() && component.is_timed_whole {
                    component.boundaries = boundaries_of(job, timed, recordings);
                }
                let boundaries = if timed.rank == component.leader { component.boundaries.as_ref() } else { None };
                component.coverage.add(&overview, timed, boundaries);
            }
        });
        overview.align();
        let wanted = window.as_ref().map_or(usize::MAX, |window| window.wanted as usize);
        for component in &mut components {
            component.steps = component.coverage.steps(&overview, wanted);
        }
        FirstLook { times, window, overview, components, component_of_world, without_a_journal }
    }

    fn has_enough_steps(&self) -> bool {
        self.components.iter().flat_map(|component| &component.steps).any(|steps| steps.spans.len() >= FEWEST_STEPS)
    }
}

/// A sort key that is greater for a `window` (a few steps traced by `explain`) that shows the training step better. If
/// no window's pattern of calls is sure to be the training step, the one with most calls in a step wins: loading a
/// model, a micro-batch and an evaluation are all shorter than a training step.
fn merit(window: &Window) -> impl Ord + use<> {
    let is_whole = window.steps.len() > window.wanted as usize;
    let calls_in_a_step = window.steps.first().map(|step| step.end.saturating_sub(step.start));
    (!window.has_resigned, is_whole && window.is_settled, is_whole, window.leader, calls_in_a_step, window.number)
}

impl<'a> StudiedComponent<'a> {
    /// The ranks that communicators connect to the rank that has opened `window`, a few steps traced by `explain`.
    fn led_by(job: &'a Job, window: &Window) -> Option<StudiedComponent<'a>> {
        let leader = job.leader_of(window)?.id;
        let current = job.current_components().into_iter().find(|ranks| ranks.iter().any(|rank| rank.id == leader));
        Some(StudiedComponent {
            // Study all ranks that are connected to `leader`, the rank that defines the training steps. If a restart
            // has replaced it, it has no `current` set of ranks, so study the ranks that were launched with it.
            ranks: current.unwrap_or_else(|| job.ranks_of_world(leader.world).iter().collect()),
            leader,
            boundaries: Some(StepBoundaries::Listed(window.steps.clone())),
            is_timed_whole: true,
            coverage: Coverage::default(),
            steps: None,
        })
    }

    /// Sets up each set of connected ranks in the job's latest attempt for study under `--time`. If none of those has
    /// made an NCCL call, as when a restart has failed at once, it takes the latest earlier attempt that has.
    fn all_timed(job: &'a Job) -> Vec<StudiedComponent<'a>> {
        let timed = |ranks| StudiedComponent::timed(job, ranks);
        let current = Vec::from_iter(job.current_components().into_iter().filter_map(timed));
        if !current.is_empty() {
            return current;
        }
        let mut latest_first = (0..job.worlds().len()).rev().map(|world| job.ranks_of_world(world).iter().collect());
        Vec::from_iter(latest_first.find_map(timed))
    }

    /// Prepares the connected `ranks` for the analysis of their `--time` results. `None` unless one of them was to be
    /// timed and has made a call. The lowest such rank defines the steps. If the ranks come from several launches of
    /// different sizes, it is taken from the largest.
    fn timed(job: &'a Job, ranks: Vec<&'a Rank>) -> Option<StudiedComponent<'a>> {
        let callers = ranks.iter().filter(|rank| rank.journal.chosen && rank.calls() != 0);
        let leader = *callers.min_by_key(|rank| (Reverse(job.ranks_of_world(rank.id.world).len()), rank.id))?;
        let is_timed_whole = ranks.iter().all(|rank| times_every_call(rank));
        let coverage = Coverage::default();
        Some(StudiedComponent { leader: leader.id, ranks, boundaries: None, is_timed_whole, coverage, steps: None })
    }
}

/// Whether one of the latest selectors of `rank` picks every call, from some call on.
fn times_every_call(rank: &Rank) -> bool {
    let mut selections =
        rank.journal.selectors.iter().filter_map(|progress| progress.selector.parse::<Selection>().ok());
    rank.journal.chosen && selections.any(|selection| selection.selectors().iter().any(Selector::picks_every_call))
}

/// Finds the call that marks the boundary between training steps, in the journal of the rank that timed `leader`.
///
/// Steps are found as a repeating pattern of calls, in which calls from different call sites count as different. But
/// the library records call sites only while it times calls, and only for as long as that is cheap. So one journal may
/// hold the same step with and without sites. If the last timed call has a site, only the part of the journal with
/// sites is searched. Otherwise all calls are searched, and their sites are ignored.
fn boundaries_of(job: &Job, leader: &Timed, recordings: &impl Recordings) -> Option<StepBoundaries> {
    let rank = job.rank(leader.rank)?;
    let were_sites_read_to_the_end =
        last_timed_call(&recordings.calls_of(rank)?, leader).is_none_or(|call| call.details.site.is_some());
    let calls_of_one_kind = |rank: &Rank| {
        let mut journal = recordings.calls_of(rank)?;
        match were_sites_read_to_the_end {
            true => keep_the_stretch_with_sites(&mut journal.recent),
            false => journal.recent.iter_mut().for_each(|call| call.details.site = None),
        }
        Some(journal)
    };
    let neighbours = steps::histories_around(job, rank, calls_of_one_kind);
    StepBoundaries::of(steps::find(&Vec::from_iter(&neighbours)).first()?)
}

/// The call in `journal` that began the last launch of `timed`, if the journal still holds it.
fn last_timed_call<'a>(journal: &'a Snapshot, timed: &Timed) -> Option<&'a Recent> {
    // An all-to-all made of sends and receives is skipped. No call in the journal has its sequence number.
    let last = timed.samples.iter().rfind(|sample| timed.kind_of(sample).call.op != Op::AllToAllV)?;
    let Call { op, comm, .. } = timed.kind_of(last).call;
    journal
        .recent
        .iter()
        .rfind(|recent| (recent.call.op, recent.call.comm, recent.sequence) == (op, comm, last.sequence))
}

/// Drops the `calls` before the first that has a call site, and after the last. If none has one, all stay.
fn keep_the_stretch_with_sites(calls: &mut Vec<Recent>) {
    let has_a_site = |call: &Recent| call.details.site.is_some();
    if let Some((first, last)) = calls.iter().position(has_a_site).zip(calls.iter().rposition(has_a_site)) {
        calls.truncate(last + 1);
        calls.drain(..first);
    }
}
