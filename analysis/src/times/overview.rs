//! What the first look at all ranks gives: their operations joined, one time axis, and the steps on it.

use std::collections::BTreeSet;
use std::ops::Range;

use rangeshim_protocol::Call;
use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::times::Sample;
use rangeshim_timeline::{Timeline, median, operations};

use super::clocks::{Clocks, Origin};
use super::joins::Joins;
use super::timed::Timed;

/// Of a long run, the steps in the leading rank's latest launches are looked at: so many, in so many spans at most.
const LATEST_LAUNCHES: usize = 100_000;
const MOST_SPANS: usize = 256;
/// Over all ranks, which bounds the memory.
const MOST_SPANS_IN_ALL: usize = 1 << 19;

/// How one rank's launches are cut into steps. The other ranks' are cut at the same moments.
pub enum Beat {
    /// The numbers of its calls in each step.
    Listed(Vec<Range<u64>>),
    /// A call that comes once a step: one of its sequence numbers, and by how much that grows in a step.
    Every { call: Call, sequence: u64, stride: u64 },
}

impl Beat {
    /// From the latest calls in a journal.
    pub fn of(journal: &Snapshot) -> Option<Beat> {
        let timeline = Timeline::new(operations::of(&journal.recent, journal));
        let step = timeline.step?;
        let pair = step.pattern.runs().flat_map(|run| run.windows(2)).last()?;
        let launches = |at: &usize| {
            let operation = &timeline.operations[pair[0] + at];
            !operation.joins_group && operation.call.nranks > 1 && operation.call.size != Some(0)
        };
        let place = (0..step.length()).find(launches)?;
        let [first, next] = [pair[0], pair[1]].map(|start| {
            let number = timeline.operations.get(start + place)?.number;
            Some(journal.recent[journal.recent.binary_search_by_key(&number, |it| it.number).ok()?].sequence)
        });
        let stride = next?.checked_sub(first?).filter(|stride| *stride != 0)?;
        Some(Beat::Every { call: timeline.operations[pair[0] + place].call, sequence: first?, stride })
    }

    /// Each step ends with one of the rank's launches, which is the same one each time.
    fn steps_of(&self, timed: &Timed) -> Vec<Range<i64>> {
        match *self {
            Beat::Listed(ref steps) => {
                let mut ends: Vec<_> =
                    timed.samples.iter().filter_map(|it| Some((it.launch()?.number, it.end()))).collect();
                ends.sort_unstable();
                let before = |number: u64| {
                    let next = Some(ends.partition_point(|(own, _)| *own < number)).filter(|at| *at < ends.len())?;
                    Some(ends[next.checked_sub(1)?].1)
                };
                steps.iter().filter_map(|step| Some(before(step.start)?..before(step.end)?)).collect()
            }
            Beat::Every { call, sequence, stride } => {
                let is_it = |sample: &&Sample| {
                    let own = timed.kind_of(sample).call;
                    (own.op, own.comm) == (call.op, call.comm)
                        && own.peer.is_none_or(|peer| Some(peer) == call.peer)
                        && sample.sequence % stride == sequence % stride
                };
                let latest = &timed.samples[timed.samples.len().saturating_sub(LATEST_LAUNCHES)..];
                let mut marks: Vec<_> = latest.iter().filter(is_it).map(|it| (it.sequence, it.end())).collect();
                marks.sort_unstable();
                // The first steps set NCCL and the framework up.
                let warm = &marks[usize::from(marks.len() > 6)..];
                warm.windows(2)
                    .filter(|pair| pair[1].0 - pair[0].0 == stride)
                    .map(|pair| pair[0].1..pair[1].1)
                    .collect()
            }
        }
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

/// The steps that all ranks of a world have covered.
pub struct Steps {
    /// In order.
    pub spans: Vec<Span>,
    /// The places of those that stand for all: the ones nearest to the median. The first is the nearest.
    pub typical: Vec<usize>,
}

#[derive(Default)]
pub struct Overview {
    pub joins: Joins,
    clocks: Clocks,
    /// Of every rank that was added.
    origins: Vec<Origin>,
    /// For each rank of the world that is studied, what its launches cover.
    extents: Vec<(Origin, Range<i64>)>,
    pub ranks: BTreeSet<u32>,
    leaders_steps: Option<(Origin, Vec<Range<i64>>)>,
    /// Whether one of those ranks has no trace, and whether one has timed a graph as a whole.
    pub lacks_a_trace: bool,
    pub has_whole_graphs: bool,
}

impl Overview {
    /// Takes a rank of any world.
    pub fn add(&mut self, timed: &Timed) {
        self.joins.add(timed);
        self.clocks.add(timed);
        self.origins.push(self.clocks.origin(timed));
    }

    /// Takes it again if its world is the one whose steps are studied. One rank has the `beat`.
    pub fn study(&mut self, timed: &Timed, beat: Option<&Beat>) {
        let (origin, Some(extent)) = (self.clocks.origin(timed), timed.extent()) else { return };
        self.extents.push((origin, extent));
        self.ranks.insert(timed.header.rank);
        self.lacks_a_trace |= timed.activity.is_none();
        self.has_whole_graphs |= timed.samples.iter().any(|sample| timed.kind_of(sample).graph);
        if let Some(beat) = beat {
            self.leaders_steps = Some((origin, beat.steps_of(timed)));
        }
    }

    /// Ends the first look. So many steps are `wanted` to stand for all.
    pub fn finish(&mut self, wanted: usize) -> Option<Steps> {
        self.clocks.align();
        self.joins.align(&Vec::from_iter(self.origins.iter().map(|origin| self.clocks.time_of(*origin))));
        let on_axis = |origin: Origin, range: &Range<i64>| {
            let zero = self.clocks.time_of(origin);
            range.start.saturating_add(zero)..range.end.saturating_add(zero)
        };
        let extents = || self.extents.iter().map(|(origin, extent)| on_axis(*origin, extent));
        let common = extents().map(|it| it.start).max()?..extents().map(|it| it.end).min()?;
        let (origin, own) = self.leaders_steps.as_ref()?;
        let mut covered: Vec<Range<i64>> = Vec::new();
        for step in own.iter().map(|step| on_axis(*origin, step)).filter(|step| !step.is_empty()) {
            // The last launch of a step ends a little later on one rank than on another.
            let slack = (step.end.abs_diff(step.start) / 100) as i64;
            if step.start >= covered.last().map_or(common.start, |last| last.end) && step.end - slack <= common.end {
                covered.push(step);
            }
        }
        let in_a_span = covered.len().div_ceil(MOST_SPANS.min(MOST_SPANS_IN_ALL / self.extents.len()).max(16)).max(1);
        let runs = covered.chunk_by(|one, next| one.end == next.start).flat_map(|run| run.chunks_exact(in_a_span));
        let spans: Vec<_> =
            runs.map(|run| Span { during: run[0].start..run[run.len() - 1].end, steps: run.len() as u64 }).collect();
        let usual = median(spans.iter().map(Span::step_ns))?;
        let mut typical = Vec::from_iter(0..spans.len());
        typical.sort_by_key(|at| spans[*at].step_ns().abs_diff(usual));
        typical.truncate(wanted.div_ceil(in_a_span).max(1));
        Some(Steps { spans, typical })
    }

    /// Where a rank's times begin on the common axis, once the first look has ended.
    pub fn zero_of(&self, timed: &Timed) -> i64 {
        self.clocks.time_of(self.clocks.origin(timed))
    }
}
