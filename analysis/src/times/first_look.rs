//! The first of two passes over a run's timed launches. It decides which ranks and which window's traces are studied,
//! and cuts the time in which all those ranks were timed into spans.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rangeshim_protocol::trace::Window;
use rangeshim_protocol::{Selection, Selector, StepCount};

use super::overview::Overview;
use super::phases::Rhythm;
use super::source::{Recordings, TimedRanks};
use super::spans::{Coverage, Stretch, Tracing};
use crate::job::{Job, Rank, RankId};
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
    /// Whether every call of every rank was to be timed.
    pub is_timed_whole: bool,
    pub coverage: Coverage,
    pub stretch: Option<Stretch>,
}

impl<'a, Times: TimedRanks> FirstLook<'a, Times> {
    /// Reads the times, with the traces of the best of `windows`. If that has too few steps traced on all ranks, as
    /// when the job ended inside it, the next best with more is taken. `is_explain` says whether `explain` took the
    /// times.
    pub fn at_best(
        job: &'a Job,
        recordings: &impl Recordings<Times = Times>,
        mut windows: Vec<Window>,
        is_explain: bool,
    ) -> Self {
        windows.sort_by_key(|window| Reverse(merit(window)));
        let mut windows = windows.into_iter();
        let mut best = FirstLook::at(job, recordings, windows.next(), is_explain);
        while best.traced_steps() < FEWEST_STEPS
            && let Some(window) = windows.next()
        {
            let other = FirstLook::at(job, recordings, Some(window), is_explain);
            if other.traced_steps() > best.traced_steps() {
                best = other;
            }
        }
        best
    }

    /// Reads each rank's timed launches once, aligns the ranks' clocks, and cuts the time into spans.
    fn at(job: &'a Job, recordings: &impl Recordings<Times = Times>, window: Option<Window>, is_explain: bool) -> Self {
        // A window of file format 2 lists its steps, by the calls of the rank that has written it.
        let listing = window.as_ref().filter(|window| !window.steps.is_empty());
        let mut components = match listing {
            Some(window) => Vec::from_iter(StudiedComponent::led_by(job, window)),
            None => StudiedComponent::all_timed(job, is_explain),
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
                let defines_the_steps = timed.rank == component.leader && component.is_timed_whole;
                let rhythm = defines_the_steps.then(|| match listing {
                    Some(window) => Rhythm::listed(timed, &window.steps),
                    None => Rhythm::of(timed),
                });
                component.coverage.add(&overview, timed, rhythm);
            }
        });
        overview.align();
        let wanted = window.as_ref().map_or(StepCount::USUAL.0, |window| window.wanted) as usize;
        for component in &mut components {
            component.stretch = component.coverage.stretch(&overview, wanted);
        }
        FirstLook { times, window, overview, components, component_of_world, without_a_journal }
    }

    /// How many of the studied steps all ranks have in the window.
    fn traced_steps(&self) -> usize {
        let stretch = self.components.first().and_then(|component| component.stretch.as_ref());
        stretch.map_or(0, |it| {
            it.spans.iter().filter(|span| span.tracing == Tracing::Traced && span.phase == Some(0)).count()
        })
    }
}

/// A sort key that is greater for a `window` that shows the job's step better, which is the later one. Windows of file
/// format 2 list their steps. Among those that are not sure of them, the one with most calls in a step wins: loading a
/// model, a micro-batch and an evaluation are all shorter than a training step.
fn merit(window: &Window) -> impl Ord + use<> {
    let is_whole = window.steps.len() > window.wanted as usize;
    let calls_in_a_step = window.steps.first().map(|step| step.end.saturating_sub(step.start));
    (is_whole && window.is_settled, is_whole, window.id, calls_in_a_step, window.number)
}

impl<'a> StudiedComponent<'a> {
    /// The ranks that communicators connect to the rank that has opened `window`, a few steps traced by `explain`.
    fn led_by(job: &'a Job, window: &Window) -> Option<StudiedComponent<'a>> {
        let leader = job.writer_of(window)?.id;
        let current = job.current_components().into_iter().find(|ranks| ranks.iter().any(|rank| rank.id == leader));
        Some(StudiedComponent {
            // Study all ranks that are connected to `leader`, the rank that defines the training steps. If a restart
            // has replaced it, it has no `current` set of ranks, so study the ranks that were launched with it.
            ranks: current.unwrap_or_else(|| job.ranks_of_world(leader.world).iter().collect()),
            leader,
            is_timed_whole: true,
            coverage: Coverage::default(),
            stretch: None,
        })
    }

    /// Sets up each set of connected ranks in the job's latest attempt for study, the largest first. If none of those
    /// has made an NCCL call, as when a restart has failed at once, it takes the latest earlier attempt that has.
    fn all_timed(job: &'a Job, is_explain: bool) -> Vec<StudiedComponent<'a>> {
        let timed = |ranks| StudiedComponent::timed(job, ranks, is_explain);
        let mut current = Vec::from_iter(job.current_components().into_iter().filter_map(timed));
        current.sort_by_key(|component| Reverse(component.ranks.len()));
        if !current.is_empty() {
            return current;
        }
        let mut latest_first = (0..job.worlds().len()).rev().map(|world| job.ranks_of_world(world).iter().collect());
        Vec::from_iter(latest_first.find_map(timed))
    }

    /// Prepares the connected `ranks` for the analysis of their times. `None` unless one of them was to be
    /// timed and has made a call. The lowest such rank defines the steps. If the ranks come from several launches of
    /// different sizes, it is taken from the largest.
    fn timed(job: &'a Job, ranks: Vec<&'a Rank>, is_explain: bool) -> Option<StudiedComponent<'a>> {
        let callers = ranks.iter().filter(|rank| (is_explain || rank.journal.chosen) && rank.calls() != 0);
        let leader = *callers.min_by_key(|rank| (Reverse(job.ranks_of_world(rank.id.world).len()), rank.id))?;
        let is_timed_whole = is_explain || ranks.iter().all(|rank| times_every_call(rank));
        let coverage = Coverage::default();
        Some(StudiedComponent { leader: leader.id, ranks, is_timed_whole, coverage, stretch: None })
    }
}

/// Whether one of the latest selectors of `rank` picks every call, from some call on.
fn times_every_call(rank: &Rank) -> bool {
    let mut selections =
        rank.journal.selectors.iter().filter_map(|progress| progress.selector.parse::<Selection>().ok());
    rank.journal.chosen && selections.any(|selection| selection.selectors().iter().any(Selector::picks_every_call))
}
