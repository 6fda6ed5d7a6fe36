//! Chooses the marker of a job's steps, among markers of its layers, its steps, and its logging or evaluations.
//!
//! A marker is one of layers if a longer pattern recurs around it, unless all that the longer pattern adds is an
//! *interruption*, as logging and evaluations are. With `g` for a gather, `r` for a reduction of gradients and `l` for
//! a small call:
//!
//! ```text
//! the longer pattern       beside its repeats, it has                the step is
//! (g r)×10 l               small calls: logging                      g r
//! (g r)×50 g×20, in 5 s    other calls, seldom: an evaluation        g r
//! g×6 (g r)×6, in 0.1 s    other calls, often: a forward pass        the longer pattern
//! (g r)×10 l               much of the rank's work: a forward pass   the longer pattern
//! ```

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use rangeshim_protocol::Op;
use rangeshim_timeline::median;

use super::markers::{self, Launch, Marker, is_small, time_of};
use crate::thresholds::*;

/// What a usual gap holds is the median over this many.
const GAPS_COMPARED: usize = 32;

/// The marker of the steps among the `launches` that no phase has taken yet.
pub fn marker_of_steps(launches: &[Launch]) -> Option<Marker> {
    let mut candidates = markers::candidates(launches);
    candidates.sort_by_key(|marker| (marker.launches, marker.ends_runs, Reverse(marker.gaps.len())));
    let mut step = first_guess(&candidates, launches)?;
    for outer in &candidates {
        // The first gap may hold the job's slow first steps, whose work passes for that of a forward pass.
        let logs_later = || Nesting::of(step, &outer.after_its_first_gap(), launches).is_some_and(|it| it.is_logging());
        if Nesting::of(step, outer, launches).is_some_and(|nesting| !nesting.is_an_interruption()) && !logs_later() {
            step = outer;
        }
    }
    let largest = launches.iter().filter(|it| it.op.reduces()).map(|it| it.size).max().unwrap_or(0);
    let has_gradients = launches[step.usual_step()].iter().any(|it| it.op.reduces() && !is_small(it.size, largest));
    Some(Marker { reduces_gradients: step.reduces_gradients || has_gradients, ..step.clone() })
}

fn most_covered_ns<'a>(markers: impl Iterator<Item = &'a Marker>) -> f64 {
    markers.map(|marker| marker.covered_ns).fold(0.0, f64::max)
}

/// A training step reduces its gradients, so this is the rarest such reduction that covers most time. Otherwise it is
/// the most frequent launch that does, since a rarer one is as likely to be the logging of many steps. `candidates` are
/// sorted with the most frequent first.
fn first_guess<'a>(candidates: &'a [Marker], launches: &[Launch]) -> Option<&'a Marker> {
    let most_ns = most_covered_ns(candidates.iter());
    let most_frequent = candidates.iter().find(|marker| marker.covered_ns >= NEARLY_AS_MUCH_COVERED * most_ns)?;
    // A reduction that logging follows would make a step of many.
    let reductions = || candidates.iter().filter(|marker| marker.reduces_gradients && !marker.ends_runs);
    let least_ns = NEARLY_AS_MUCH_COVERED * most_covered_ns(reductions());
    // A marker misses up to a step at each end of the record, which counts for more the rarer it is.
    let covers_enough = |marker: &&Marker| marker.covered_ns + marker.step_ns as f64 >= least_ns;
    let rarest = reductions().filter(covers_enough).max_by_key(|marker| (marker.launches, marker.gaps.len()));
    let makes_a_phase = |marker: &&Marker| time_in_gaps_ns(marker, launches) >= LEAST_PHASE_SHARE * most_ns;
    let guess = match rarest.filter(makes_a_phase) {
        Some(reduction) if launches[reduction.places[0]].size > LARGEST_LOGGED_BYTES => return Some(reduction),
        other => other.unwrap_or(most_frequent),
    };
    // That may be the marker of the logging: if the job reduces nothing else, or if a pause at each log takes much
    // time.
    let is_logged = |marker: &&Marker| Nesting::of(marker, guess, launches).is_some_and(|nesting| nesting.is_logging());
    Some(candidates.iter().find(is_logged).unwrap_or(guess))
}

/// The time in the regular gaps of `marker`, with whatever pauses lengthen them.
fn time_in_gaps_ns(marker: &Marker, launches: &[Launch]) -> f64 {
    marker.gaps.iter().map(|gap| time_of(launches, gap) as f64).sum()
}

/// How the gaps of an inner marker lie within one gap of a rarer, outer marker.
struct Nesting {
    /// How many inner gaps it holds.
    repeats: usize,
    /// How many launches the outer gap has in all.
    launches: usize,
    /// By how many launches it differs from `repeats` usual inner gaps.
    differing: usize,
    /// Whether those are all further launches that logging could make.
    adds_only_logging: bool,
    /// The share of the rank's own work that `repeats` usual inner gaps hold.
    work_share: f64,
    /// Whether the inner gap has launches of two threads, as a forward and a backward pass together have, and the work
    /// outside such gaps is too brief to be told from chance.
    may_hold_all_work: bool,
    /// Whether the inner gap is a single call that often comes from another thread or site, as the all-reduces of a
    /// tensor-parallel forward and backward pass do.
    is_of_both_passes: bool,
    /// Whether the inner marker has a thread of its own, as the reductions in a framework's backward pass have.
    is_on_another_thread: bool,
    time_ns: u64,
}

impl Nesting {
    /// `None` unless `inner` comes several times in a usual gap of `outer`, and mostly within such gaps.
    fn of(inner: &Marker, outer: &Marker, launches: &[Launch]) -> Option<Nesting> {
        let whole = outer.usual_step();
        let places_before = |end: usize| inner.places.partition_point(|at| *at < end);
        let times = places_before(whole.end) - places_before(whole.start);
        // A marker misses up to one gap at each end of the record.
        let within = || outer.gaps.iter().map(|gap| places_before(gap.end) - places_before(gap.start)).sum::<usize>();
        let holds_most = || 2 * (within() + 2 * times) > inner.places.len();
        if times < 2 || outer.launches <= inner.launches || !holds_most() {
            return None;
        }
        let (part, whole) = (&launches[inner.usual_step()], &launches[whole]);
        // Logging can add launches of the marker's kind without adding a step: small ones, or one that splits a run.
        let alike = |launches: &[Launch]| launches.iter().filter(|launch| launch.is_like(&part[0])).count();
        let repeats = times.min((whole.len() + part.len() / 2) / part.len()).min(alike(whole).div_ceil(alike(part)));
        let differences = differences(inner, repeats, whole, launches);
        let in_kinds: usize = differences.iter().map(|(_, more)| more.unsigned_abs()).sum();
        let origin = |launch: &Launch| (launch.thread, launch.site);
        let from_elsewhere =
            whole.iter().filter(|launch| launch.is_like(&part[0]) && origin(launch) != origin(&part[0]));
        let has_two_origins = GAP_SLACK_PART * from_elsewhere.count() > alike(whole);
        let (inner_work_ns, outer_work_ns) = (repeats as f64 * inner.work_ns(launches), outer.work_ns(launches));
        let has_two_threads = part.iter().any(|launch| launch.thread != part[0].thread);
        let work_error_ns = SAMPLED_WORK_ERROR_SHARE * outer.step_ns as f64;
        Some(Nesting {
            repeats,
            launches: whole.len(),
            differing: in_kinds.max(whole.len().abs_diff(repeats * inner.launches)),
            adds_only_logging: differences.iter().all(|(kind, more)| *more > 0 && kind.may_be_logging()),
            work_share: (inner_work_ns + 1.0) / (outer_work_ns + 1.0),
            may_hold_all_work: has_two_threads && outer_work_ns - inner_work_ns < work_error_ns,
            is_of_both_passes: inner.launches == 1 && has_two_origins,
            is_on_another_thread: whole.iter().any(|launch| launch.thread != part[0].thread),
            time_ns: outer.step_ns,
        })
    }

    /// Whether the inner gaps are steps, which something else interrupts once in each outer gap.
    fn is_an_interruption(&self) -> bool {
        let is_slight = self.differing as f64 <= (1.0 - NEARLY_AS_MUCH_COVERED) * self.launches as f64;
        let is_a_checkpoint = is_slight && self.work_share >= NEARLY_AS_MUCH_COVERED;
        // One rank may evaluate alone, and then makes next to no calls.
        let is_an_evaluation = self.time_ns >= SHORTEST_TIME_BETWEEN_EVALUATIONS_NS
            && (self.differing >= FEWEST_LAUNCHES_OF_AN_EVALUATION || self.work_share > LEAST_WORK_BETWEEN_EVALUATIONS);
        let may_be_rare = self.repeats >= FEWEST_STEPS_BETWEEN_EVALUATIONS && !self.is_of_both_passes;
        self.is_logging() || (may_be_rare && (is_a_checkpoint || is_an_evaluation))
    }

    fn is_logging(&self) -> bool {
        // A few equal layers and a loss make the same calls as a few steps and a log. Jobs often log at every fifth
        // step, and seldom after other small numbers of them.
        let is_a_usual_interval = self.repeats >= FEWEST_STEPS_BETWEEN_EVALUATIONS || self.repeats == 5;
        (is_a_usual_interval || self.is_on_another_thread)
            && self.adds_only_logging
            && (1..=MOST_LOGGING_LAUNCHES).contains(&self.differing)
            && (self.work_share >= NEARLY_AS_MUCH_COVERED || (is_a_usual_interval && self.may_hold_all_work))
            && !self.is_of_both_passes
    }
}

/// Launches whose sizes may differ by chance, but by no more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RoughKind {
    call: u32,
    op: Op,
    /// Whether the launches are far smaller than the largest of an inner gap, about as large, or far larger.
    size: Ordering,
}

impl RoughKind {
    /// Logging collects a few numbers. It never deals parts of a tensor out to the ranks.
    fn may_be_logging(self) -> bool {
        self.size.is_lt() && !matches!(self.op, Op::ReduceScatter | Op::Scatter | Op::AllToAll | Op::AllToAllV)
    }
}

/// How many more launches of each kind `whole` has than `repeats` usual gaps of `inner`, or fewer if negative. Counts
/// that only vary, as when experts omit transfers or streams overtake each other, are left out.
fn differences(inner: &Marker, repeats: usize, whole: &[Launch], launches: &[Launch]) -> Vec<(RoughKind, isize)> {
    let largest = launches[inner.usual_step()].iter().map(|launch| launch.size).max().unwrap_or(0);
    let kind = |&Launch { call, op, size, .. }: &Launch| RoughKind {
        call,
        op,
        size: is_small(largest, size).cmp(&is_small(size, largest)),
    };
    let count_kinds = |launches: &[Launch]| {
        let mut counts = BTreeMap::<_, usize>::new();
        launches.iter().for_each(|launch| *counts.entry(kind(launch)).or_default() += 1);
        counts
    };
    let in_parts = Vec::from_iter(inner.usual_gaps().take(GAPS_COMPARED).map(|part| count_kinds(&launches[part])));
    let mut in_whole = count_kinds(whole);
    in_parts.iter().flat_map(BTreeMap::keys).for_each(|kind| _ = in_whole.entry(*kind).or_default());
    let difference = |(kind, found): (RoughKind, usize)| {
        let expected = repeats * median(in_parts.iter().map(|counts| counts.get(&kind).copied().unwrap_or(0)))?;
        (found.abs_diff(expected) > expected / GAP_SLACK_PART).then_some((kind, found as isize - expected as isize))
    };
    in_whole.into_iter().filter_map(difference).collect()
}
