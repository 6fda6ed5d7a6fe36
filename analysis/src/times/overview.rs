//! What the first pass over all ranks' timed launches gives: each operation's times on all its ranks, one time axis,
//! and the steps on that axis.

use std::collections::BTreeSet;
use std::ops::Range;

use rangeshim_protocol::times::Sample;
use rangeshim_timeline::median;

use super::boundaries::StepBoundaries;
use super::clocks::{Clocks, TimeOrigin};
use super::joins::{Joins, Waiting};
use super::timed::Timed;
use crate::job::RankId;

/// A long run's steps are put together into at most this many spans of consecutive steps. A job with many ranks gets
/// fewer, which bounds the memory.
const MOST_SPANS: usize = 256;
const FEWEST_SPANS: usize = 16;
const MOST_SPANS_OF_ALL_RANKS: usize = 1 << 19;

/// Each operation's times matched up across ranks, and the ranks' clocks compared.
#[derive(Default)]
pub struct Overview {
    pub(super) joins: Joins,
    clocks: Clocks,
    /// The moment from which each rank's times count, in the order in which the ranks were added.
    origins: Vec<TimeOrigin>,
}

impl Overview {
    /// Adds one rank's timed launches: matches them with the other ranks' launches of the same operations, and compares
    /// its clock with theirs.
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

    /// Where a rank's time 0 lies on the time axis common to all ranks.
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

/// The training steps that were timed on every rank of a set of connected ranks.
pub struct CoveredSteps {
    /// The steps in order of time, singly or several in a row.
    pub spans: Vec<Span>,
    /// The indices of the `spans` whose step time is nearest to the median, the nearest first. Results are averaged
    /// over these.
    pub typical: Vec<usize>,
}

/// The period during which each of some connected ranks was timed, and where the steps lie on the one rank that defines
/// them.
#[derive(Default)]
pub struct Coverage {
    pub ranks: BTreeSet<RankId>,
    /// For each of `ranks`, the time from its first timed launch to its last.
    extents: Vec<(TimeOrigin, Range<i64>)>,
    leaders_steps: Option<(TimeOrigin, Vec<Range<i64>>)>,
    pub lacks_a_trace: bool,
    /// Whether some rank has timed a CUDA graph as one launch.
    pub has_whole_graphs: bool,
}

impl Coverage {
    /// Adds the rank `timed`, which must have been added to `overview` already. Only the rank that defines the steps
    /// comes with `boundaries`.
    pub fn add(&mut self, overview: &Overview, timed: &Timed, boundaries: Option<&StepBoundaries>) {
        // The period from the rank's first timed launch to its last, by its own clock. A rank that has timed nothing is
        // not added.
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

    /// The steps that were timed on all the ranks. The `wanted` steps nearest to the median are marked as typical.
    /// `overview` must have had its clocks aligned.
    pub fn steps(&self, overview: &Overview, wanted: usize) -> Option<CoveredSteps> {
        let covered = self.steps_within_all_extents(overview)?;
        // To bound memory, a long run's training steps are analysed in groups ("spans") of equally many consecutive
        // steps. This is the limit on the number of groups, which is lower for a job with more ranks.
        let most_spans = (MOST_SPANS_OF_ALL_RANKS / self.extents.len()).clamp(FEWEST_SPANS, MOST_SPANS);
        let steps_in_a_span = covered.len().div_ceil(most_spans).max(1);
        // A group of steps ("span") never reaches across a gap between steps. Steps left over after the last full group
        // before a gap, or at the end, are dropped.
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

    /// The steps during which every rank was being timed, on the time axis common to all ranks.
    fn steps_within_all_extents(&self, overview: &Overview) -> Option<Vec<Range<i64>>> {
        // For each rank, the period from its first timed launch to its last, on the time axis common to all ranks.
        let extents = || self.extents.iter().map(|(origin, extent)| overview.on_axis(*origin, extent));
        let common = extents().map(|extent| extent.start).max()?..extents().map(|extent| extent.end).min()?;
        let (origin, steps) = self.leaders_steps.as_ref()?;
        let mut covered = Vec::<Range<i64>>::new();
        for step in steps.iter().map(|step| overview.on_axis(*origin, step)).filter(|step| !step.is_empty()) {
            // The last launch of a step ends a little later on one rank than on another. So a step still counts as
            // timed on all ranks if up to 1% of it lies past the earliest end of any rank's timing.
            let slack = (step.end.abs_diff(step.start) / 100) as i64;
            let earliest_start = covered.last().map_or(common.start, |last| last.end);
            if step.start >= earliest_start && step.end - slack <= common.end {
                covered.push(step);
            }
        }
        Some(covered)
    }
}
