//! The first of two passes over a run's timed launches. It decides which ranks and which window (a few steps traced by
//! `explain`) are studied, and finds the steps that all those ranks have timed.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rangeshim_protocol::trace::Window;
use rangeshim_protocol::{Selection, Selector};

use super::boundaries::StepBoundaries;
use super::overview::{Coverage, CoveredSteps, Overview};
use super::source::{Recordings, TimedRanks};
use crate::job::{Job, Rank, RankId};
use crate::steps;
use crate::thresholds::FEWEST_STEPS;

pub struct FirstLook<'a, Times> {
    pub times: Times,
    pub window: Option<Window>,
    pub overview: Overview,
    pub components: Vec<StudiedComponent<'a>>,
    /// Maps the `world` in the id of each studied rank to the index of the rank's entry in `components`.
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
        let mut components = match &window {
            Some(window) => Vec::from_iter(StudiedComponent::led_by(job, window)),
            None => job
                .current_components()
                .into_iter()
                .filter_map(|it| StudiedComponent::timed(job, it, recordings))
                .collect(),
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
            if job.rank(timed.rank).is_none_or(|rank| rank.journal.origin.pid != timed.header.pid) {
                without_a_journal.insert(timed.rank);
            } else if let Some(&at) = component_of_world.get(&timed.rank.world) {
                let component = &mut components[at];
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

/// A sort key that is greater for a traced `window` that shows the training step better. If no window was opened after
/// the step was certain, the one with most calls in a step wins: loading a model, a micro-batch and an evaluation are
/// all shorter than a training step.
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
            ranks: current.unwrap_or_else(|| job.ranks_of_world(leader.world).iter().collect()),
            leader,
            boundaries: Some(StepBoundaries::Listed(window.steps.clone())),
            is_timed_whole: true,
            coverage: Coverage::default(),
            steps: None,
        })
    }

    /// Sets up the connected `ranks` for study under `--time`. `None` unless one of them was to be timed and has made a
    /// call. The steps are defined by the lowest such rank in the largest set of ranks that were numbered together.
    fn timed(job: &'a Job, ranks: Vec<&'a Rank>, recordings: &impl Recordings) -> Option<StudiedComponent<'a>> {
        let callers = ranks.iter().filter(|rank| rank.journal.chosen && rank.calls() != 0);
        let leader = *callers.min_by_key(|rank| (Reverse(job.ranks_of_world(rank.id.world).len()), rank.id))?;
        let is_timed_whole = ranks.iter().all(|rank| times_every_call(rank));
        let boundaries = if is_timed_whole { boundaries_of(job, leader, recordings) } else { None };
        let coverage = Coverage::default();
        Some(StudiedComponent { leader: leader.id, ranks, boundaries, is_timed_whole, coverage, steps: None })
    }
}

/// Whether one of the latest selectors of `rank` picks every call, from some call on.
fn times_every_call(rank: &Rank) -> bool {
    let mut selections =
        rank.journal.selectors.iter().filter_map(|progress| progress.selector.parse::<Selection>().ok());
    rank.journal.chosen && selections.any(|selection| selection.selectors().iter().any(Selector::picks_every_call))
}

fn boundaries_of(job: &Job, leader: &Rank, recordings: &impl Recordings) -> Option<StepBoundaries> {
    let neighbours = steps::histories_around(job, leader, |rank| recordings.calls_of(rank));
    StepBoundaries::of(steps::find(&Vec::from_iter(&neighbours)).first()?)
}
