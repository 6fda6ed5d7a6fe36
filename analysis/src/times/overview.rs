//! What a first look at all ranks gives: their operations joined, one time axis, and the steps on that axis.

use std::collections::BTreeSet;
use std::ops::Range;

use rangeshim_protocol::times::Sample;
use rangeshim_timeline::median;

use super::boundaries::StepBoundaries;
use super::clocks::{Clocks, TimeOrigin};
use super::joins::{Joins, Waiting};
use super::timed::Timed;
use crate::job::RankId;

/// A long run's steps are put together into this many spans at most. Many ranks get fewer, which bounds the memory.
const MOST_SPANS: usize = 256;
const FEWEST_SPANS: usize = 16;
const MOST_SPANS_OF_ALL_RANKS: usize = 1 << 19;

/// All ranks' operations joined, and their clocks compared.
#[derive(Default)]
pub struct Overview {
    pub(super) joins: Joins,
    clocks: Clocks,
    /// In the order in which the ranks were added.
    origins: Vec<TimeOrigin>,
}

impl Overview {
    pub fn add(&mut self, timed: &Timed) {
        self.joins.add(timed);
        self.clocks.add(timed);
        self.origins.push(self.clocks.origin(timed));
    }

    /// Puts all ranks on one time axis, once the last has been added.
    pub fn align(&mut self) {
        self.clocks.align();
        self.joins.align(&Vec::from_iter(self.origins.iter().map(|origin| self.clocks.time_of(*origin))));
    }

    /// Where the times of a rank begin on the common axis.
    pub fn zero_of(&self, timed: &Timed) -> i64 {
        self.clocks.time_of(self.clocks.origin(timed))
    }

    /// How long a launch of `timed` waited and made others wait, if all its peers were timed.
    pub fn waiting(&self, timed: &Timed, sample: &Sample) -> Option<Waiting> {
        self.joins.waiting(timed.kind_of(sample), sample)
    }

    fn on_axis(&self, origin: TimeOrigin, during: &Range<i64>) -> Range<i64> {
        let zero = self.clocks.time_of(origin);
        during.start.saturating_add(zero)..during.end.saturating_add(zero)
    }
}

/// One step, or several in a row.
#[derive(Clone)]
pub struct Span {
    pub during: Range<i64>,
    pub steps: u64,
}

impl Span {
    pub fn step_ns(&self) -> u64 {
        self.during.end.abs_diff(self.during.start) / self.steps
    }
}

/// The steps that all ranks of a component have timed.
pub struct CoveredSteps {
    /// In order.
    pub spans: Vec<Span>,
    /// The places of the spans that stand for all, which are those nearest to the median. The first is the nearest.
    pub typical: Vec<usize>,
}

/// What stretch of time the ranks of one component have timed, and where their leader's steps lie.
#[derive(Default)]
pub struct Coverage {
    pub ranks: BTreeSet<RankId>,
    /// For each of those ranks, from its first launch to its last.
    extents: Vec<(TimeOrigin, Range<i64>)>,
    leaders_steps: Option<(TimeOrigin, Vec<Range<i64>>)>,
    pub lacks_a_trace: bool,
    /// Whether some rank has timed a CUDA graph as one launch.
    pub has_whole_graphs: bool,
}

impl Coverage {
    /// Takes a rank that `overview` has taken. The leader alone comes with `boundaries`.
    pub fn add(&mut self, overview: &Overview, timed: &Timed, boundaries: Option<&StepBoundaries>) {
        let Some(extent) = timed.extent() else { return };
        let origin = overview.clocks.origin(timed);
        self.ranks.insert(timed.rank);
        self.extents.push((origin, extent));
        self.lacks_a_trace |= timed.activity.is_none();
        self.has_whole_graphs |= timed.samples.iter().any(|sample| timed.kind_of(sample).graph);
        if let Some(boundaries) = boundaries {
            self.leaders_steps = Some((origin, boundaries.steps_of(timed)));
        }
    }

    /// The steps that all the ranks have covered, of which `wanted` are to stand for all. `overview` must be aligned.
    pub fn steps(&self, overview: &Overview, wanted: usize) -> Option<CoveredSteps> {
        let covered = self.steps_within_all_extents(overview)?;
        let most_spans = (MOST_SPANS_OF_ALL_RANKS / self.extents.len()).clamp(FEWEST_SPANS, MOST_SPANS);
        let steps_in_a_span = covered.len().div_ceil(most_spans).max(1);
        let in_a_row = covered.chunk_by(|one, next| one.end == next.start);
        let span = |steps: &[Range<i64>]| Span {
            during: steps[0].start..steps[steps.len() - 1].end,
            steps: steps.len() as u64,
        };
        let spans = Vec::from_iter(in_a_row.flat_map(|steps| steps.chunks_exact(steps_in_a_span)).map(span));

        let usual_ns = median(spans.iter().map(Span::step_ns))?;
        let mut typical = Vec::from_iter(0..spans.len());
        typical.sort_by_key(|at| spans[*at].step_ns().abs_diff(usual_ns));
        typical.truncate(wanted.div_ceil(steps_in_a_span).max(1));
        Some(CoveredSteps { spans, typical })
    }

    /// Those of the leader's steps during which every rank was being timed, on the common axis.
    fn steps_within_all_extents(&self, overview: &Overview) -> Option<Vec<Range<i64>>> {
        let extents = || self.extents.iter().map(|(origin, extent)| overview.on_axis(*origin, extent));
        let common = extents().map(|extent| extent.start).max()?..extents().map(|extent| extent.end).min()?;
        let (origin, steps) = self.leaders_steps.as_ref()?;
        let mut covered = Vec::<Range<i64>>::new();
        for step in steps.iter().map(|step| overview.on_axis(*origin, step)).filter(|step| !step.is_empty()) {
            // The last launch of a step ends a little later on one rank than on another, so a hundredth may stick out.
            let slack = (step.end.abs_diff(step.start) / 100) as i64;
            let earliest_start = covered.last().map_or(common.start, |last| last.end);
            if step.start >= earliest_start && step.end - slack <= common.end {
                covered.push(step);
            }
        }
        Some(covered)
    }
}
