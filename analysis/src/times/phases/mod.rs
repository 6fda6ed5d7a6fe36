//! Cuts one rank's timed launches into start-up and *phases*: kinds of step that recur, such as training and
//! evaluation. The other ranks' launches are cut at the same moments.
//!
//! ```text
//! broadcasts, compiling   |train|train|train|  |eval|eval|eval|eval|  |train|train|
//! start-up                 phase 0              phase 1                phase 0
//! ```
//!
//! Phases are a view of the record. Time that belongs to none is accounted for all the same.
//! A server's steps follow no pattern, and are found by [`serving`] instead.

mod captures;
mod choice;
mod gaps;
mod markers;
mod passes;
pub mod serving;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rangeshim_protocol::Op;

use self::markers::{Launch, Marker};
use self::serving::{Launching, Serving};
use super::timed::Timed;
use crate::thresholds::*;

/// Phases are looked for among at most this many of a rank's latest launches, which bounds the time for a long run.
const LATEST_LAUNCHES: usize = 200_000;
const MOST_PHASES: usize = 4;
/// No more markers than this are looked for. Some turn out to be layers, or to take next to no time.
const MOST_MARKERS: usize = 6;
/// No more than this many patterns in a row are put down to start-up.
const MOST_START_UP_PATTERNS: usize = 4;

#[derive(Clone, Debug)]
pub struct Phase {
    /// When each step began and ended, in order, by the rank's own clock.
    pub steps: Vec<Range<i64>>,
    /// The op and the size of the launch that ends each step.
    pub marker: (Op, u64),
    /// How many launches a step has.
    pub launches: usize,
    /// Whether each step makes a reduction as large as those of gradients.
    pub trains: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Rhythm {
    /// From the end of start-up to the end of the last launch.
    pub during: Range<i64>,
    /// The phase whose steps take most time comes first.
    pub phases: Vec<Phase>,
    /// Set for a server. Its steps then say which graph each replays, and `phases` is empty.
    pub serving: Option<Serving>,
}

impl Rhythm {
    pub fn of(timed: &Timed) -> Rhythm {
        if let Some(serving) = Serving::of(timed) {
            return Rhythm { during: serving.during(), phases: Vec::new(), serving: Some(serving) };
        }
        let mut all = markers::launches(timed, &timed.launches_as_made());
        let captured = captures::end_of_start_up(timed).unwrap_or(i64::MIN);
        all.retain(|launch| launch.end >= captured);
        let from = all.len().saturating_sub(LATEST_LAUNCHES);
        let mut launches = &mut all[from..];
        let Some(end) = launches.iter().map(|launch| launch.end).max() else { return Rhythm::default() };
        // The first launch sets NCCL up, and so is start-up in any case.
        let mut rhythm = Rhythm { during: launches[0].end..end, ..Rhythm::default() };
        let mut first = choice::marker_of_steps(launches);
        for _ in 0..MOST_START_UP_PATTERNS {
            let Some(after) = first.as_ref().and_then(|marker| end_if_start_up(marker, launches)) else { break };
            launches = &mut launches[after..];
            rhythm.during.start = launches[0].end;
            first = choice::marker_of_steps(launches);
        }
        let Some(mut first) = first else { return rhythm };
        first.gaps.drain(..warm_up_steps(&first, launches));
        rhythm.during.start = launches[first.gaps[0].start].end;
        launches[..first.gaps[0].start].iter_mut().for_each(|launch| launch.is_taken = true);

        let least_ns = LEAST_PHASE_SHARE * end.saturating_sub(rhythm.during.start) as f64;
        // The all-reduces that are not NCCL's are of activations, as in decoding.
        let trains =
            first.reduces_gradients && launches[first.usual_step()].iter().any(|it| it.is_nccl && it.op.reduces());
        rhythm.phases.push(Phase { trains, ..take(&first, launches) });
        for _ in 1..MOST_MARKERS {
            let Some(marker) = choice::marker_of_steps(launches) else { break };
            let phase = take(&marker, launches);
            if marker.covered_ns >= least_ns && !are_layers(&marker, &first, launches) {
                rhythm.phases.push(phase);
            }
        }
        rhythm.phases.retain(|phase| !phase.steps.is_empty());
        rhythm.phases.sort_by_key(|phase| std::cmp::Reverse(phase.time_ns()));
        rhythm.phases.truncate(MOST_PHASES);
        rhythm
    }

    /// The steps that a window of file format 2 lists, as ranges of the call numbers of `leader`. Each runs from the
    /// end of the last launch before its calls to the end of its own last launch.
    pub fn listed(leader: &Timed, steps: &[Range<u64>]) -> Rhythm {
        let mut ends = Vec::from_iter(leader.samples.iter().filter_map(|it| Some((it.launch()?.number, it.end()))));
        ends.sort_unstable();
        // A boundary is known only if launches were timed on both sides of it.
        let end_before = |number: u64| {
            let earlier = ends.partition_point(|(own, _)| *own < number);
            (0 < earlier && earlier < ends.len()).then(|| ends[earlier - 1].1)
        };
        let launches = steps.first().map_or(0, |step| step.end.saturating_sub(step.start) as usize);
        let steps =
            Vec::from_iter(steps.iter().filter_map(|step| Some(end_before(step.start)?..end_before(step.end)?)));
        let (Some(first), Some(last)) = (steps.first(), steps.last()) else { return Rhythm::default() };
        let marker = leader.samples.iter().find(|sample| sample.end() == first.end);
        let marker = marker.map_or((Op::AllReduce, 0), |it| (leader.kind_of(it).call.op, it.size.unwrap_or(0)));
        let trains = leader.kinds.iter().any(|kind| kind.call.op.reduces());
        Rhythm { during: first.start..last.end, phases: vec![Phase { steps, marker, launches, trains }], serving: None }
    }
}

impl Serving {
    /// The phases, without their steps, in which a server's ranks are compared, and the index of each kind of step's.
    /// All graphs are one phase there, since each alone may have too few steps to show a late rank.
    pub fn phases(&self) -> (Vec<Phase>, Vec<usize>) {
        let place_of = |launching| match launching {
            Launching::Graph(_) => 0,
            Launching::Prompts => 1,
            Launching::Capture => 2,
        };
        let phase = |place| {
            let kind = self.kinds.iter().find(|kind| place_of(kind.launching) == place).unwrap_or(&self.kinds[0]);
            Phase { steps: Vec::new(), marker: kind.marker, launches: kind.launches, trains: false }
        };
        ((0..3).map(phase).collect(), self.kinds.iter().map(|kind| place_of(kind.launching)).collect())
    }
}

impl Phase {
    fn time_ns(&self) -> u64 {
        self.steps.iter().map(|step| step.end.abs_diff(step.start)).fold(0, u64::saturating_add)
    }
}

/// Makes a phase of the regular gaps of `marker`, and marks their launches as taken.
fn take(marker: &Marker, launches: &mut [Launch]) -> Phase {
    let example = launches[marker.gaps[0].end];
    let mut steps = Vec::from_iter(marker.gaps.iter().map(|gap| launches[gap.start].end..launches[gap.end].end));
    steps.retain(|step| !step.is_empty());
    for gap in &marker.gaps {
        launches[gap.clone()].iter_mut().for_each(|launch| launch.is_taken = true);
    }
    Phase { steps, marker: (example.op, example.size), launches: marker.launches, trains: false }
}

/// Whether the steps of `marker` are only the layers of those steps of `main` that were not regular, such as the first
/// after each evaluation. They then end in a call that those steps make too, and never last for longer than one of
/// them.
fn are_layers(marker: &Marker, main: &Marker, launches: &[Launch]) -> bool {
    let example = launches[marker.gaps[0].end];
    let mut runs = marker.gaps.chunk_by(|one, next| one.end == next.start);
    launches[main.usual_step()].iter().any(|launch| launch.is_like(&example))
        && runs.all(|run| run[run.len() - 1].end - run[0].start < main.launches)
}

/// If the steps of `marker` are only part of the start-up, as when weights are broadcast or NCCL is warmed up, returns
/// the index of their last launch. That is so if the job has since done something else for much longer, or, where they
/// train nothing, if it has since begun other steps.
fn end_if_start_up(marker: &Marker, launches: &[Launch]) -> Option<usize> {
    let last = marker.gaps.last()?.end;
    let since_ns = launches.last()?.end.saturating_sub(launches[last].end) as f64;
    let is_long_over = since_ns > START_UP_OUTLASTED_RATIO * marker.covered_ns;
    let (during, after) = (&launches[marker.gaps[0].start..=last], &launches[last + 1..]);
    // Calls that were made all along are only the beginning of one more step.
    let is_new = |next: Marker| !during.iter().any(|launch| launch.is_like(&after[next.gaps[0].end]));
    let has_a_successor = || choice::marker_of_steps(after).is_some_and(|next| is_long_over || is_new(next));
    ((is_long_over || !marker.reduces_gradients) && has_a_successor()).then_some(last + 1)
}

/// How many of the first steps of `marker` are start-up. The very first sets the framework up, and a few more may
/// compile or tune kernels.
fn warm_up_steps(marker: &Marker, launches: &[Launch]) -> usize {
    let is_slow = |gap: &Range<usize>| {
        launches[gap.end].end.saturating_sub(launches[gap.start].end) as f64
            > WARM_UP_STEP_RATIO * marker.step_ns as f64
    };
    let early = &marker.gaps[..MOST_WARM_UP_STEPS.min(marker.gaps.len() / 2)];
    let slow_ones = early.iter().rposition(is_slow).map_or(0, |last| last + 1);
    slow_ones.max(usize::from(marker.gaps.len() >= FEWEST_STEPS_WITH_WARM_UP))
}
