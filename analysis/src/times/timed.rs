//! One rank's timed launches, and how they group into series (recurring calls).

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::hosts::HostRecord;
use rangeshim_protocol::times::{Extra, Header, LaunchKind, LayerNumber, Sample};
use rangeshim_protocol::{Call, KernelName, Layer, Op};
use rangeshim_timeline::Timeline;
use rangeshim_timeline::operations::Operation;
use rangeshim_timeline::series::SizeClass;
use rangeshim_timeline::steps::tokens;

use crate::job::RankId;
use crate::series::{LaunchShape, SeriesKey};

/// The content of one rank's file of timed launches. All its times count from the header's `began`.
#[derive(Clone, Default)]
pub struct Timed {
    pub rank: RankId,
    pub header: Header,
    pub kinds: Vec<LaunchKind>,
    /// The layers that the samples name by number.
    pub layers: Vec<Layer>,
    pub samples: Vec<Sample>,
    /// The rank's compute kernels, copies and host launches, if it was traced.
    pub activity: Option<Activity>,
    /// The replays of CUDA graphs that a trace has split into a sample for each of their calls.
    pub split_replays: Vec<Sample>,
    /// The launches that were made in any window, with the times that their CUDA events gave. These are kept only for a
    /// rank that replays graphs, since a trace does not tell when a replay began and ended.
    pub in_windows: Vec<Sample>,
    pub host: HostRecord,
    /// When `explain` traced the rank or tried to, in any window. Each runs from the end of the last launch before that
    /// to the start of the first after it.
    pub disturbed: Vec<Range<i64>>,
    /// When `explain` timed no calls, between two [bursts](rangeshim_protocol::times::BURST).
    pub rests: Vec<Range<i64>>,
}

/// The GPU's times are put on the host's clock by what was seen of the two in this last part of a record, since they
/// drift apart.
const CLOCKS_COMPARED_FOR_NS: i64 = 30_000_000_000;

/// Bursts are so long that no file has room for more rests than this.
const MOST_RESTS: usize = 1024;

/// What a traced rank did besides its timed launches.
#[derive(Clone, Default)]
pub struct Activity {
    /// The kernels that are not NCCL's.
    pub kernels: Vec<TracedKernel>,
    /// Copies and memsets, but for brief ones.
    pub copies: Vec<Range<i64>>,
    /// The copies that carry the data of collectives which have only barriers for kernels. They are not in `copies`.
    pub copies_at_barriers: Vec<Range<i64>>,
    /// NCCL's kernels that belong to no timed launch, or to a CUDA graph whose calls could not be told apart.
    pub other_nccl: Vec<Range<i64>>,
    /// When the rank's threads were seen to be launching work.
    pub host_busy: Vec<Range<i64>>,
}

#[derive(Clone)]
pub struct TracedKernel {
    pub name: Arc<KernelName>,
    pub blocks: u64,
    /// Whether it is a node of a CUDA graph.
    pub is_replayed: bool,
    pub during: Range<i64>,
}

/// Identifies a recurring call on one communicator, in a form that is equal on all its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupSeries {
    /// The communicator's number in this key is always 0, since each member numbers its communicators differently.
    pub key: SeriesKey,
    pub comm_id: u64,
}

impl GroupSeries {
    fn new(kind: &LaunchKind, sizes: SizeClass) -> GroupSeries {
        GroupSeries { key: SeriesKey::new(kind.call, LaunchShape::of(kind), sizes).on_comm(0), comm_id: kind.comm_id }
    }
}

impl Timed {
    /// Roughly how much memory this rank's data takes, in units of one [`Sample`] without extras.
    pub fn weight(&self) -> usize {
        let extras = self.samples.iter().filter(|sample| sample.extra.is_some()).count();
        let traced = self.activity.as_ref().map_or(0, |activity| activity.kernels.len() + activity.copies.len());
        self.samples.len()
            + 3 * extras
            + 4 * self.in_windows.len()
            + 8 * self.kinds.len()
            + traced
            + self.host.samples.len()
    }

    pub fn kind_of(&self, sample: &Sample) -> &LaunchKind {
        &self.kinds[sample.kind as usize]
    }

    /// The layer that a sample names by this `number`, if the file has it.
    pub fn layer(&self, number: Option<LayerNumber>) -> Option<&Layer> {
        self.layers.get(number?.get() as usize - 1)
    }

    pub(super) fn replays_graphs(&self) -> bool {
        self.kinds.iter().any(|kind| kind.graph)
    }

    /// Completes what has been read from a file: puts the launches on the clock of the host's samples and of the trace,
    /// and finds when tracing disturbed the rank, and when timing rested.
    pub fn settle(&mut self) {
        let last = self.samples.last().map_or(0, |sample| sample.start);
        let lately = self.samples.iter().filter(|sample| sample.start >= last.saturating_sub(CLOCKS_COMPARED_FOR_NS));
        if let Some(lead) = lately.filter_map(|sample| sample.extra.as_ref()?.lead).min() {
            for sample in self.samples.iter_mut().filter(|sample| !self.kinds[sample.kind as usize].polled) {
                sample.start = sample.start.saturating_sub(lead);
            }
        }
        if self.replays_graphs() {
            let without_details = |sample: &Sample| {
                let extra = sample.graph().map(|graph| Box::new(Extra { graph: Some(graph), ..Extra::default() }));
                Sample { extra, ..*sample }
            };
            self.in_windows = self.samples.iter().filter(|it| it.launch().is_some()).map(without_details).collect();
        }
        let mut previous_end = i64::MIN;
        for run in self.samples.chunk_by(|one, next| one.launch().is_some() == next.launch().is_some()) {
            if run[0].launch().is_some() {
                self.disturbed.push(previous_end.min(run[0].start)..i64::MAX);
            } else if let Some(disturbed) = self.disturbed.last_mut() {
                disturbed.end = run[0].start;
            }
            previous_end = run[run.len() - 1].end();
        }
        let rest_before = |first: &Sample| {
            // Launches on other streams can overtake the first of a burst, but not by half the rest.
            let middle = first.start.saturating_sub_unsigned(first.extra.as_ref()?.rested_ns? / 2);
            let earlier = self.samples.iter().filter(|sample| sample.start < middle);
            Some(earlier.map(|sample| sample.start).max()?..first.start)
        };
        self.rests = self.samples.iter().filter_map(rest_before).take(MOST_RESTS).collect();
    }

    /// From the start of the rank's first launch to the end of its last, among those that are `counted`.
    pub(super) fn extent(&self, counted: fn(&&Sample) -> bool) -> Option<Range<i64>> {
        let counted = self.samples.iter().filter(counted);
        Some(counted.clone().map(|sample| sample.start).min()?..counted.map(Sample::end).max()?)
    }

    /// The launches as the job made them, in which a CUDA graph's replay is one, whether or not it was traced.
    pub(super) fn launches_as_made(&self) -> Vec<&Sample> {
        let number = |sample: &Sample| sample.launch().map(|launch| launch.number);
        let split: HashSet<_> = self.split_replays.iter().filter_map(number).collect();
        let whole = self.samples.iter().filter(|sample| number(sample).is_none_or(|it| !split.contains(&it)));
        whole.chain(&self.split_replays).collect()
    }

    /// All launches of a rank that replays graphs, in the order of their starts, as their CUDA events have timed them.
    pub(super) fn launches_by_events(&self) -> Vec<&Sample> {
        let untraced = self.samples.iter().filter(|sample| sample.launch().is_none());
        let mut all = Vec::from_iter(untraced.chain(&self.in_windows));
        all.sort_by_key(|sample| sample.start);
        all
    }

    /// Groups the rank's timed launches by recurring call, by the rule that `rangeshim list` applies to its calls.
    pub(super) fn series(&self) -> Vec<(GroupSeries, Vec<&Sample>)> {
        // Each timed NCCL launch refers to an entry of `self.kinds`, which describes its call. Entries that differ only
        // in details such as the call site may be of the same recurring call. So entries that are equal apart
        // from those details get the same number.
        let class_of_kind = tokens(self.kinds.iter().map(|kind| GroupSeries::new(kind, SizeClass::Fixed(None))));
        let operation = |sample: &&Sample| {
            let kind = self.kind_of(sample);
            let call = Call { size: sample.size, ..kind.call };
            let class = class_of_kind[sample.kind as usize];
            let plain = Operation::new(call, class, sample.sequence, sample.start.max(0) as u64);
            Operation { is_uneven: kind.uneven, ..plain }
        };
        let mut all = Vec::new();
        // All ranks see NCCL launches in the same order only among those that share a counter of sequence numbers, such
        // as one communicator's collectives. So each counter's launches are grouped into recurring calls separately.
        for samples in self.samples_by_numbering() {
            for series in Timeline::new(samples.iter().map(operation).collect()).series {
                let own = Vec::from_iter(series.members.iter().map(|at| samples[*at]));
                all.push((GroupSeries::new(self.kind_of(own[0]), series.sizes), own));
            }
        }
        all
    }

    /// Groups the timed launches by the counter that gives them their sequence numbers, and sorts each group by those.
    /// The GPU runs the work of different streams in no fixed order, so this is the only order that all members of a
    /// communicator see alike.
    fn samples_by_numbering(&self) -> Vec<Vec<&Sample>> {
        // For each description of an NCCL launch in `self.kinds`, find which counter gives it its sequence numbers. A
        // communicator has one counter for its collectives, one for each peer and direction of its sends and receives,
        // and one for all-to-alls made of those. The counters are numbered in order of first use.
        let numbering_of_kind = tokens(self.kinds.iter().map(|LaunchKind { call, comm_id, .. }| {
            let has_own_numbers = !call.op.is_collective() || call.op == Op::AllToAllV;
            (comm_id, has_own_numbers.then_some((call.op, call.peer)))
        }));
        let mut runs = vec![Vec::new(); self.kinds.len()];
        for sample in &self.samples {
            runs[numbering_of_kind[sample.kind as usize] as usize].push(sample);
        }
        runs.retain(|samples| !samples.is_empty());
        runs.iter_mut().for_each(|samples| samples.sort_by_key(|sample| sample.sequence));
        runs
    }
}
