//! The first look at a run's times: which window and which ranks are studied, and the steps that those have covered.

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
    /// For each world that is studied, the place of its component in `components`.
    pub component_of_world: HashMap<usize, usize>,
    /// The ranks that have times and no journal.
    pub without_a_journal: BTreeSet<RankId>,
}

/// Ranks that can wait for each other, and so are searched for stragglers together.
pub struct StudiedComponent<'a> {
    pub ranks: Vec<&'a Rank>,
    /// The rank whose launches are cut into steps.
    pub leader: RankId,
    /// `None` if the leader's calls show no step.
    pub boundaries: Option<StepBoundaries>,
    /// Whether every call of every rank was to be timed.
    pub is_timed_whole: bool,
    pub coverage: Coverage,
    pub steps: Option<CoveredSteps>,
}

impl<'a, Times: TimedRanks> FirstLook<'a, Times> {
    /// Looks at the window that shows the step best, among those that have enough steps of all ranks. The job may have
    /// ended inside the very best. Without windows it looks at all the times.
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

/// Greater for a window that shows the step better. Where none has waited until the step was sure, the longest pattern
/// wins: loading a model, a micro-batch and an evaluation are all shorter than a training step.
fn merit(window: &Window) -> impl Ord + use<> {
    let is_whole = window.steps.len() > window.wanted as usize;
    let calls_in_a_step = window.steps.first().map(|step| step.end.saturating_sub(step.start));
    (!window.has_resigned, is_whole && window.is_settled, is_whole, window.leader, calls_in_a_step, window.number)
}

impl<'a> StudiedComponent<'a> {
    /// The component of the rank that has opened `window`.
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

    /// A component under `--time`, unless none of its `ranks` was chosen and has made a call. The lowest such rank of its
    /// largest world leads.
    fn timed(job: &'a Job, ranks: Vec<&'a Rank>, recordings: &impl Recordings) -> Option<StudiedComponent<'a>> {
        let callers = ranks.iter().filter(|rank| rank.journal.chosen && rank.calls() != 0);
        let leader = *callers.min_by_key(|rank| (Reverse(job.ranks_of_world(rank.id.world).len()), rank.id))?;
        let is_timed_whole = ranks.iter().all(|rank| times_every_call(rank));
        let boundaries = if is_timed_whole { boundaries_of(job, leader, recordings) } else { None };
        let coverage = Coverage::default();
        Some(StudiedComponent { leader: leader.id, ranks, boundaries, is_timed_whole, coverage, steps: None })
    }
}

/// Whether the latest selection of `rank` picks every call, from some call on.
fn times_every_call(rank: &Rank) -> bool {
    let mut selections =
        rank.journal.selectors.iter().filter_map(|progress| progress.selector.parse::<Selection>().ok());
    rank.journal.chosen && selections.any(|selection| selection.selectors().iter().any(Selector::picks_every_call))
}

fn boundaries_of(job: &Job, leader: &Rank, recordings: &impl Recordings) -> Option<StepBoundaries> {
    let neighbours = steps::histories_around(job, leader, |rank| recordings.calls_of(rank));
    StepBoundaries::of(steps::find(&Vec::from_iter(&neighbours)).first()?)
}
