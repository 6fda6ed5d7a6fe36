//! Cuts the time in which all ranks were timed into *spans*, between the same moments on all of them. A span is a step,
//! several steps in a row, or the time between two steps.
//!
//! ```text
//! start-up |step|step|  step  |  step  |  step  |step|step|    between    |step|
//!           untraced  disturbed  traced  disturbed untraced
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_timeline::median;

use super::clocks::TimeOrigin;
use super::cover::Cover;
use super::overview::Overview;
use super::phases::serving::{self, Occupied, StepKind};
use super::phases::{Phase, Rhythm};
use super::timed::Timed;
use crate::job::RankId;
use crate::thresholds::FEWEST_UNTRACED_STEPS;

/// A long run's steps are put together into about this many spans at most. A job with many ranks gets fewer, which
/// bounds the memory.
const MOST_SPANS: usize = 8192;
const FEWEST_SPANS: usize = 16;
const MOST_SPANS_OF_ALL_RANKS: usize = 1 << 19;
/// A run without any step is cut into this many spans of equal length.
const SPANS_WITHOUT_STEPS: i64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tracing {
    Untraced,
    /// Some rank was being traced, was being held to attach or detach CUPTI, or was between two bursts of timed calls.
    Disturbed,
    /// All ranks were in the window that the report is of.
    Traced,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub during: Range<i64>,
    /// This is 1 for the time between two steps.
    pub steps: u64,
    /// The index of the steps' phase, or `None` for the time between two steps.
    pub phase: Option<usize>,
    /// The index in [`Stretch::served`] of the steps' kind, if they are a server's steps and all of one kind.
    pub step_kind: Option<usize>,
    pub tracing: Tracing,
}

impl Span {
    fn new(during: Range<i64>, phase: Option<usize>) -> Span {
        Span { during, steps: 1, phase, step_kind: None, tracing: Tracing::Untraced }
    }

    pub fn length_ns(&self) -> u64 {
        self.during.end.abs_diff(self.during.start)
    }

    pub fn step_ns(&self) -> u64 {
        self.length_ns() / self.steps
    }
}

/// The time after start-up in which every rank of a set of connected ranks was timed.
pub struct Stretch {
    /// The spans that the time is cut into, earliest first. There is at least one.
    pub spans: Vec<Span>,
    /// The phases that `spans` refer to, without their steps.
    pub phases: Vec<Phase>,
    /// The indices of the spans that the answer accounts for: the untraced ones, if they are enough.
    pub watched: Vec<usize>,
    /// The indices of the spans in which the job's step is studied closely. They are of one phase, and are its traced
    /// ones if it has any.
    pub studied: Vec<usize>,
    /// The indices of the studied spans whose step time is nearest to the median, the nearest first. The parts of a
    /// step are averaged over these spans.
    pub typical: Vec<usize>,
    /// How long the job had been making timed calls when the first span began.
    pub start_up_ns: u64,
    /// Whether the job made so many calls that they were timed only in bursts.
    pub is_in_bursts: bool,
    /// The kinds of step of a job that is a server. Between its steps a server has no requests, and that time is never
    /// watched.
    pub served: Vec<ServedSteps>,
    /// When all ranks were in the window that the report is of.
    pub window: Option<Range<i64>>,
}

/// All of a server's steps of one kind.
pub struct ServedSteps {
    pub kind: StepKind,
    /// The index of their phase.
    pub phase: usize,
    /// The length of each, and whether it was traced.
    pub steps: Vec<(u64, Tracing)>,
}

impl Stretch {
    pub fn is_of_a_server(&self) -> bool {
        !self.served.is_empty()
    }

    /// The indices of the spans in which a server had no requests.
    pub fn without_requests(&self) -> Vec<usize> {
        (0..self.spans.len()).filter(|at| self.is_of_a_server() && self.spans[*at].phase.is_none()).collect()
    }

    pub fn steps_in(&self, places: &[usize]) -> u64 {
        places.iter().map(|at| self.spans[*at].steps).sum()
    }

    pub fn time_in(&self, places: &[usize]) -> u64 {
        places.iter().map(|at| self.spans[*at].length_ns()).fold(0, u64::saturating_add)
    }

    /// The indices of the watched spans of `phase`.
    pub fn watched_in(&self, phase: Option<usize>) -> Vec<usize> {
        self.watched.iter().copied().filter(|at| self.spans[*at].phase == phase).collect()
    }

    /// The first of the `studied` spans.
    pub fn studied_span(&self) -> Option<&Span> {
        self.studied.first().map(|at| &self.spans[*at])
    }

    pub fn during(&self) -> Range<i64> {
        self.spans[0].during.start..self.spans[self.spans.len() - 1].during.end
    }
}

/// When one rank was timed and traced, by its own clock.
struct RankCoverage {
    origin: TimeOrigin,
    timed: Range<i64>,
    in_the_window: Option<Range<i64>>,
    disturbed: Vec<Range<i64>>,
    has_rested: bool,
    has_a_trace: bool,
    occupied: Vec<Occupied>,
}

/// When each of some connected ranks was timed, and where the steps lie on the one rank that defines them.
#[derive(Default)]
pub struct Coverage {
    ranks: BTreeMap<RankId, RankCoverage>,
    rhythm: Option<(RankId, Rhythm)>,
}

impl Coverage {
    /// Adds the rank `timed`, which must have been added to `overview` already. Only the rank that defines the steps
    /// comes with a `rhythm`.
    pub fn add(&mut self, overview: &Overview, timed: &Timed, rhythm: Option<Rhythm>) {
        let Some(mut extent) = timed.extent(|_| true) else { return };
        // A server's steps are counted to the end, even if the last are in a window whose trace is not used.
        if let Some(last) = timed.in_windows.last() {
            extent.end = extent.end.max(last.end());
        }
        let own = RankCoverage {
            origin: overview.clocks.origin(timed),
            in_the_window: timed.extent(|sample| sample.launch().is_some()),
            disturbed: timed.disturbed.iter().chain(&timed.rests).cloned().collect(),
            has_rested: !timed.rests.is_empty(),
            has_a_trace: timed.activity.is_some(),
            occupied: serving::occupied(timed),
            timed: extent,
        };
        self.ranks.insert(timed.rank, own);
        self.rhythm = rhythm.map(|rhythm| (timed.rank, rhythm)).or(self.rhythm.take());
    }

    pub fn has(&self, rank: RankId) -> bool {
        self.ranks.contains_key(&rank)
    }

    pub fn lacks_a_trace(&self) -> bool {
        self.ranks.values().any(|rank| !rank.has_a_trace)
    }

    /// Cuts the time into spans, of which the `wanted` steps nearest to the median are marked as typical. `overview`
    /// must have had its clocks aligned. A rank that was timed for under half the time, such as an idle server's, is
    /// left out from now on.
    pub fn stretch(&mut self, overview: &Overview, wanted: usize) -> Option<Stretch> {
        let (leader, mut rhythm) = self.rhythm.take()?;
        let origin = self.ranks.get(&leader)?.origin;
        let start_up_ns = rhythm.during.start.abs_diff(self.ranks[&leader].timed.start);
        let whole = overview.on_axis(origin, &rhythm.during);
        self.ranks.retain(|_, rank| {
            let own = overview.on_axis(rank.origin, &rank.timed);
            own.end.min(whole.end).saturating_sub(own.start.max(whole.start))
                >= whole.end.saturating_sub(whole.start) / 2
        });
        let timed = common(self.ranks.values().map(|rank| Some(overview.on_axis(rank.origin, &rank.timed))))?;
        let in_the_window = self.ranks.values().map(|it| Some(overview.on_axis(it.origin, it.in_the_window.as_ref()?)));
        let in_the_window = common(in_the_window);
        let disturbed = self.ranks.values().flat_map(|rank| rank.disturbed.iter().map(|it| (rank.origin, it)));
        let disturbed = Cover::of(disturbed.map(|(origin, during)| overview.on_axis(origin, during)));

        let (steps, mut served) = self.take_steps(&mut rhythm, leader, overview);
        let mut spans = cut(whole.start.max(timed.start)..whole.end.min(timed.end), steps, &timed);
        for span in &mut spans {
            // Ranks end a step at slightly different moments, so a disturbance must reach well into a span to count.
            if in_the_window.as_ref().is_some_and(|window| holds(window, &span.during)) {
                span.tracing = Tracing::Traced;
            } else if disturbed.within(&span.during) > span.length_ns() / 100 {
                span.tracing = Tracing::Disturbed;
            }
        }
        for span in &spans {
            span.step_kind.into_iter().for_each(|kind| served[kind].steps.push((span.length_ns(), span.tracing)));
        }
        let most_spans = (MOST_SPANS_OF_ALL_RANKS / self.ranks.len()).clamp(FEWEST_SPANS, MOST_SPANS);
        let spans = merged(spans, most_spans);
        let watched = watched(&spans, !served.is_empty());
        let studied = self.studied(&spans, &watched);
        let typical = nearest_to_the_median(&spans, &studied, wanted);
        let is_in_bursts = self.ranks.values().any(|rank| rank.has_rested);
        (!watched.is_empty()).then_some(Stretch {
            spans,
            phases: rhythm.phases,
            watched,
            studied,
            typical,
            start_up_ns,
            is_in_bursts,
            served,
            window: in_the_window,
        })
    }

    /// Takes the steps out of the `rhythm` of the rank `leader`, and puts them on the common axis. For a server it also
    /// returns the kinds of step, which have no steps yet.
    fn take_steps(
        &mut self,
        rhythm: &mut Rhythm,
        leader: RankId,
        overview: &Overview,
    ) -> (Vec<Span>, Vec<ServedSteps>) {
        let zero = self.ranks.get(&leader).map_or(0, |rank| overview.clocks.time_of(rank.origin));
        let shifted = |during: Range<i64>, by: i64| during.start.saturating_add(by)..during.end.saturating_add(by);
        let step = |during, phase, step_kind| Span { step_kind, ..Span::new(shifted(during, zero), Some(phase)) };
        let Some(mut serving) = rhythm.serving.take() else {
            let phases = rhythm.phases.iter_mut().map(|phase| std::mem::take(&mut phase.steps)).enumerate();
            let steps = phases.flat_map(|(at, steps)| steps.into_iter().map(move |during| step(during, at, None)));
            return (steps.collect(), Vec::new());
        };
        for (_, peer) in self.ranks.iter_mut().filter(|(rank, _)| **rank != leader) {
            let lead = overview.clocks.time_of(peer.origin).wrapping_sub(zero);
            let by_leaders_clock = |it: Occupied| Occupied { during: shifted(it.during, lead), ..it };
            serving.end_idle_times_at(peer.occupied.drain(..).map(by_leaders_clock));
        }
        let (phases, phase_of_kind) = serving.phases();
        rhythm.phases = phases;
        let steps = serving.steps.iter().map(|it| step(it.during(), phase_of_kind[it.kind], Some(it.kind))).collect();
        let kinds = serving.kinds.into_iter().zip(phase_of_kind);
        (steps, kinds.map(|(kind, phase)| ServedSteps { kind, phase, steps: Vec::new() }).collect())
    }

    /// The indices of the traced steps of the longest phase that has any, or else of the watched steps of the longest.
    fn studied(&self, spans: &[Span], watched: &[usize]) -> Vec<usize> {
        let is_traced = |at: &usize| spans[*at].tracing == Tracing::Traced && !self.lacks_a_trace();
        let mut places = Vec::from_iter((0..spans.len()).filter(|at| is_traced(at) && spans[*at].phase.is_some()));
        if places.is_empty() {
            places = watched.to_vec();
        }
        let longest_phase = places.iter().filter_map(|at| spans[*at].phase).min();
        places.retain(|at| longest_phase.is_some() && spans[*at].phase == longest_phase);
        // Of a server's graphs, the one with most such steps is studied.
        let mut counts = BTreeMap::<_, usize>::new();
        places.iter().for_each(|at| *counts.entry(spans[*at].step_kind).or_default() += 1);
        let usual_kind = counts.into_iter().max_by_key(|(_, count)| *count).and_then(|(kind, _)| kind);
        places.retain(|at| spans[*at].step_kind == usual_kind);
        places
    }
}

/// The indices of the `spans` that the answer accounts for.
fn watched(spans: &[Span], is_of_a_server: bool) -> Vec<usize> {
    let mut places = Vec::from_iter(0..spans.len());
    places.retain(|at| spans[*at].tracing != Tracing::Disturbed && (!is_of_a_server || spans[*at].phase.is_some()));
    let is_untraced = |at: &usize| spans[*at].tracing == Tracing::Untraced;
    if places.iter().filter(|at| is_untraced(at)).map(|at| spans[*at].steps).sum::<u64>() >= FEWEST_UNTRACED_STEPS {
        places.retain(is_untraced);
    }
    places
}

/// The time that all of `ranges` have in common, unless one is missing.
fn common(ranges: impl Iterator<Item = Option<Range<i64>>>) -> Option<Range<i64>> {
    ranges.reduce(|one, other| one.zip(other).map(|(one, other)| one.start.max(other.start)..one.end.min(other.end)))?
}

/// Whether `outer` holds `step`. The last launch of a step ends a little later on one rank than on another, so up to 1%
/// of the step may lie past the end.
fn holds(outer: &Range<i64>, step: &Range<i64>) -> bool {
    let slack = (step.end.abs_diff(step.start) / 100) as i64;
    step.start >= outer.start && step.end.saturating_sub(slack) <= outer.end
}

/// Cuts the time `during` into those `steps` that lie within `timed`, and the times between them.
fn cut(during: Range<i64>, mut steps: Vec<Span>, timed: &Range<i64>) -> Vec<Span> {
    let span = |during: Range<i64>| Span::new(during, None);
    steps.retain(|step| !step.during.is_empty() && holds(timed, &step.during));
    steps.sort_by_key(|step| step.during.start);
    let Some(usual_ns) = median(steps.iter().map(Span::length_ns)) else {
        let length = during.end.saturating_sub(during.start) / SPANS_WITHOUT_STEPS;
        let edge = |at: i64| during.start.saturating_add(at * length);
        return (0..SPANS_WITHOUT_STEPS).filter(|_| length > 0).map(|at| span(edge(at)..edge(at + 1))).collect();
    };
    let mut spans = Vec::new();
    let mut end = steps[0].during.start;
    for step in steps {
        if step.during.start < end {
            continue;
        }
        if step.during.start > end {
            spans.push(span(end..step.during.start));
        }
        end = step.during.end;
        spans.push(step);
    }
    // What follows the last step is the beginning of another, unless it is far too long for that.
    if during.end.saturating_sub(end) > usual_ns.saturating_mul(2).try_into().unwrap_or(i64::MAX) {
        spans.push(span(end..during.end));
    }
    spans
}

/// Puts untraced steps in a row together, so that about `most` spans are left.
fn merged(spans: Vec<Span>, most: usize) -> Vec<Span> {
    let steps_in_a_span = spans.len().div_ceil(most).max(1);
    let are_alike = |one: &Span, next: &Span| {
        one.phase.is_some() && one.phase == next.phase && one.tracing == next.tracing && one.tracing != Tracing::Traced
    };
    let join = |steps: &[Span]| Span {
        during: steps[0].during.start..steps[steps.len() - 1].during.end,
        steps: steps.len() as u64,
        step_kind: steps[0].step_kind.filter(|kind| steps.iter().all(|step| step.step_kind == Some(*kind))),
        ..steps[0]
    };
    spans.chunk_by(are_alike).flat_map(|run| run.chunks(steps_in_a_span)).map(join).collect()
}

/// Picks the spans whose step time is nearest to the median, until they hold `wanted` steps. `places` are the indices
/// into `spans` to pick from. Returns the picked indices, the nearest first.
fn nearest_to_the_median(spans: &[Span], places: &[usize], wanted: usize) -> Vec<usize> {
    let usual_ns = median(places.iter().map(|at| spans[*at].step_ns())).unwrap_or(0);
    let mut nearest = places.to_vec();
    nearest.sort_by_key(|at| spans[*at].step_ns().abs_diff(usual_ns));
    let mut steps = 0;
    nearest.retain(|at| {
        steps += spans[*at].steps as usize;
        steps - (spans[*at].steps as usize) < wanted.max(1)
    });
    nearest
}
