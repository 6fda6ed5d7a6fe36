//! The result of `explain`: where a step's time goes, on each rank and in each series (recurring call).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangeshim_protocol::{Call, KernelName, Selector};

use super::causes::Watch;
use super::layers::ExposedByLayer;
use super::parts::{Parts, RankSteps, ShareOfStep};
use super::picture::Slice;
use super::spans::Stretch;
use super::timings::Timing;
use crate::job::RankId;
use crate::series::selectors::{self, TimedSeries};
use crate::series::{CallFacts, SeriesKey, SizeRange};
use crate::steps;
use rangeshim_protocol::journal::Snapshot;

/// For at most this many kinds of compute kernel, the report says how much running beside NCCL slows them.
const MOST_OVERLAPS: usize = 20;
/// The calls of at most this many ranks are read to make the selectors that the report suggests. This bounds the time
/// and the memory.
const MOST_RANKS_READ: usize = 16;

/// Where the time of a step goes. Its parts are means over the traced steps that are nearest to the median traced step.
pub struct ExplainedStep {
    /// The median time of such a step when it is not traced, or `traced_ns` if too few were watched.
    pub time_ns: u64,
    /// The time that each rank's parts add up to.
    pub traced_ns: u64,
    /// The share of the watched time that such steps take.
    pub share: f64,
    /// The index of their phase in [`Watch::phases`], if any of that phase were watched.
    pub phase: Option<usize>,
    /// How many steps the times are averaged over.
    pub steps: u64,
    /// False only in a run of file format 2 whose calls had not repeated for long enough to be sure of the step.
    pub is_settled: bool,
    /// The rank whose calls were cut into steps.
    pub leader: RankId,
    /// Where each rank's time went, in the order of the ranks' ids.
    pub ranks: Vec<RankParts>,
    /// The kernels that take most time, among those that were seen both beside NCCL and alone.
    pub overlaps: Vec<Overlap>,
    /// The length of the one step that each rank's timeline (`RankParts::picture`) shows.
    pub pictured_ns: u64,
}

pub struct RankParts {
    pub rank: RankId,
    pub parts: Parts,
    pub picture: Vec<Slice>,
}

/// One recurring call of the step, merged over all the communicators on which it is made alike.
pub struct StepSeries {
    pub key: SeriesKey,
    /// The index, among the run's timings, of this call's timing on the communicator where it has most time that
    /// compute does not hide.
    pub most_exposed: usize,
    pub group_count: usize,
    pub sizes: SizeRange,
    pub facts: CallFacts,
    /// How many launches of this call one rank makes in a step.
    pub per_step: u64,
    /// This call's communication time as a mean over all ranks, so that all calls add up to the mean rank's
    /// communication.
    pub parts: Parts,
    /// How the exposed time in `parts` is divided among the call's layers.
    pub exposed_by_layer: ExposedByLayer,
    /// A selector that picks one launch of this call on `rank`.
    pub selector: Selector,
    pub rank: RankId,
}

/// What running beside NCCL does to one kind of compute kernel.
pub struct Overlap {
    pub name: Arc<KernelName>,
    /// The number of thread blocks in the kernel's grid.
    pub blocks: u64,
    /// The time of one launch, with none of NCCL's kernels under way.
    pub alone_ns: u64,
    /// The time of one launch beside one of NCCL's kernels.
    pub beside_ns: u64,
    /// The total time of this kernel's launches in one step, as a mean over the ranks.
    pub total_ns: u64,
    /// The part of `total_ns` that would be saved if the kernel never ran beside NCCL.
    pub cost_ns: i64,
}

impl ExplainedStep {
    /// The breakdown of the typical steps of `stretch`, which must be traced ones. `leader` is the rank whose calls
    /// define the steps.
    pub(super) fn new(
        leader: RankId,
        is_settled: bool,
        steps: &Stretch,
        watch: &Watch,
        ranks: Vec<RankSteps>,
    ) -> ExplainedStep {
        let typical = || steps.typical.iter().map(|at| &steps.spans[*at]);
        let rank_parts = |rank: RankSteps| RankParts { rank: rank.rank, parts: rank.typical, picture: rank.picture };
        let traced_ns = typical().map(|span| span.step_ns() / steps.typical.len() as u64).sum();
        let place = watch.phases.iter().position(|phase| {
            typical().all(|span| span.phase == Some(phase.index) && span.step_kind == phase.step_kind)
        });
        let phase = place.map(|at| &watch.phases[at]);
        ExplainedStep {
            phase: place,
            time_ns: phase.filter(|_| !watch.includes_traced_steps).map_or(traced_ns, |phase| phase.median_ns),
            traced_ns,
            share: phase.map_or(0.0, |phase| phase.share),
            steps: typical().map(|span| span.steps).sum(),
            is_settled,
            leader,
            overlaps: overlaps(&ranks),
            // The report draws a timeline of one training step for each rank. This is the length of that step, the one
            // nearest to the median.
            pictured_ns: steps.spans[steps.typical[0]].step_ns(),
            ranks: ranks.into_iter().map(rank_parts).collect(),
        }
    }

    /// Where the step's time goes, as a mean over the ranks.
    pub fn mean(&self) -> Parts {
        Parts::mean(self.ranks.iter().map(|rank| rank.parts))
    }
}

/// The rows of the table of a training step's communication: a `StepSeries` for each recurring call in `timings` that
/// is part of the step. Those with most time that compute does not hide (`exposed_ns`) come first.
///
/// A row's times are summed over ranks, and divided by `rank_count`, the number of ranks in the step, to give the mean
/// rank's. `read_calls` gives a rank's journal with its calls, from which the row's selector is made.
pub(super) fn series_of(
    timings: &[Timing],
    rank_count: usize,
    read_calls: impl Fn(RankId) -> Option<Snapshot>,
) -> Vec<StepSeries> {
    // `timings` has a separate entry for each communicator and peer of a recurring NCCL call. Group the indices of
    // entries that differ only in those, and whose ranks were launched together. Each group becomes one row of the
    // table.
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (at, timing) in timings.iter().enumerate().filter(|(_, timing)| timing.is_in_the_step()) {
        alike.entry((timing.key.across_ranks(), timing.ranks[0].rank.world)).or_default().push(at);
    }
    let mut all = Vec::from_iter(alike.values().filter_map(|places| StepSeries::of(timings, places, rank_count)));
    all.sort_by_key(|series| Reverse((series.parts.exposed_ns, series.parts.hidden_ns)));

    // Each row suggests a selector for profiling its call, whose `skip=` is so far only estimated. The recorded calls
    // of the row's rank give a better count. Reading those is costly, so it is done for a limited number of ranks, from
    // the top row down.
    let mut ranks_read = BTreeSet::new();
    for rank in Vec::from_iter(all.iter().map(|series| series.rank)) {
        if ranks_read.len() < MOST_RANKS_READ
            && ranks_read.insert(rank)
            && let Some(history) = read_calls(rank).map(steps::history_of)
        {
            let stretch = history.stretch();
            for series in all.iter_mut().filter(|series| series.rank == rank) {
                let timed = timings[series.most_exposed].for_a_selector();
                series.selector = selectors::for_timed_series(Some(&stretch), &timed);
            }
        }
    }
    all
}

impl Timing {
    pub(super) fn is_in_the_step(&self) -> bool {
        self.share_of_step.parts != Parts::default()
    }

    fn launches_per_step(&self) -> u64 {
        self.share_of_step.parts.launches.div_ceil(self.ranks.len() as u64)
    }

    fn for_a_selector(&self) -> TimedSeries {
        let first_sizes = if self.key.launch.operations == 1 { self.sizes } else { self.first_sizes };
        TimedSeries { key: self.key, sizes: self.sizes, first_sizes, launches_per_step: self.launches_per_step() }
    }
}

impl StepSeries {
    /// Merges the `timings` at the indices `places`, which are of one recurring call on different communicators or with
    /// different peers.
    fn of(timings: &[Timing], places: &[usize], rank_count: usize) -> Option<StepSeries> {
        // Pick the timing with the most exposed communication (time that compute does not hide). The merged row takes
        // its call from that timing, and suggests profiling it on that timing's first rank.
        let most_exposed = places.iter().copied().max_by_key(|at| timings[*at].share_of_step.parts.exposed_ns)?;
        let worst = &timings[most_exposed];
        let alike = || places.iter().map(|at| &timings[*at]);
        let mut sum = ShareOfStep::default();
        let mut facts = worst.facts.clone();
        let mut sizes = worst.sizes;
        for timing in alike() {
            sum.merge(timing.share_of_step.clone());
            facts.merge(timing.facts.clone());
            sizes.widen(timing.sizes);
        }
        let has_one_peer = alike().all(|timing| timing.key.call.peer == worst.key.call.peer);
        let call = if has_one_peer { worst.key.call } else { Call { peer: None, ..worst.key.call } };
        Some(StepSeries {
            key: SeriesKey { call, ..worst.key },
            most_exposed,
            group_count: BTreeSet::from_iter(alike().map(|timing| timing.comm_id)).len(),
            sizes,
            facts,
            per_step: worst.launches_per_step(),
            // `sum` is the total over all ranks that make this call. Dividing by the number of all ranks in the
            // training step, whether or not they make it, gives the call's time on the mean rank.
            parts: sum.parts.divided_by(rank_count as u64),
            exposed_by_layer: sum.by_layer.divided_by(rank_count as u64),
            selector: selectors::for_timed_series(None, &worst.for_a_selector()),
            rank: worst.ranks[0].rank,
        })
    }
}

/// Compares each kind of kernel alone and beside NCCL, over the ranks on which it was seen both ways.
fn overlaps(ranks: &[RankSteps]) -> Vec<Overlap> {
    /// Sums over ranks. `beside_ns` is what the launches beside NCCL took, and `if_alone_ns` what they would have taken
    /// alone.
    #[derive(Default)]
    struct Sums {
        launches_beside: f64,
        beside_ns: f64,
        if_alone_ns: f64,
        total_ns: f64,
    }
    let mut by_kind = BTreeMap::new();
    for kernel in ranks.iter().flat_map(|rank| &rank.kernels.detailed) {
        let Some((alone, beside)) = kernel.alone.zip(kernel.beside) else { continue };
        let (_, sums) = by_kind.entry(kernel.key()).or_insert((kernel, Sums::default()));
        sums.launches_beside += beside.launches;
        sums.beside_ns += beside.median_ns as f64 * beside.launches;
        sums.if_alone_ns += alone.median_ns as f64 * beside.launches;
        sums.total_ns += kernel.total_ns;
    }
    let mut all = Vec::from_iter(by_kind.into_values().map(|(kernel, sums)| Overlap {
        name: kernel.name.clone(),
        blocks: kernel.blocks,
        alone_ns: (sums.if_alone_ns / sums.launches_beside) as u64,
        beside_ns: (sums.beside_ns / sums.launches_beside) as u64,
        total_ns: (sums.total_ns / ranks.len() as f64) as u64,
        cost_ns: ((sums.beside_ns - sums.if_alone_ns) / ranks.len() as f64) as i64,
    }));
    all.sort_by_key(|overlap| Reverse(overlap.total_ns));
    all.truncate(MOST_OVERLAPS);
    all
}
