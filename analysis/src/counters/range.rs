//! A profiled range of one rank's work, with everything that was recorded of it.

use std::path::PathBuf;

use rangeshim_protocol::journal::{self, Flags, Liveness, RangeState};
use rangeshim_protocol::reading::Reading;
use rangeshim_protocol::{Call, Computing, KernelName, Op};
use rangeshim_timeline::median;

use super::doubts::RangeNote;
use super::metric::{ClockRange, Metric};
use crate::job::{GpuUse, Job, Rank, RankId};
use crate::series::{CallFacts, SizeRange};
use crate::thresholds::{LONGEST_LATENCY_NS, SLOWEST_BYTES_A_NS};

pub struct MeasuredRange {
    pub rank: RankId,
    pub gpu: GpuUse,
    /// The range as its rank has recorded it in its journal.
    pub recorded: journal::Range,
    /// The size of the call that opened the range. If that call recurs with varying sizes, this spans all of them.
    pub sizes: SizeRange,
    pub facts: CallFacts,
    pub kernels: Vec<LaunchedKernel>,
    pub notes: Vec<RangeNote>,
    pub metrics: Vec<Metric>,
    pub source: MetricSource,
}

pub struct LaunchedKernel {
    pub name: KernelName,
    pub launches: u64,
}

/// Where a range's metrics come from.
pub enum MetricSource {
    /// No metrics: the range was only marked for an outside profiler, or ncu has given nothing that can be used.
    Nothing,
    Ncu(NcuPasses),
    Counters(Box<CounterPasses>),
}

/// How ncu has measured a range, with a launch of the whole job for each pass.
pub struct NcuPasses {
    /// How many passes ncu has made. `None` if ncu has not finished.
    pub count: Option<u32>,
    pub report: PathBuf,
    pub sm_clock: Option<ClockRange>,
    /// Whether the metrics are of a single kernel, from `--replay kernel`, rather than of the range.
    pub is_kernel_replay: bool,
}

/// How the job has collected a range's counters by itself, without ncu. Each pass of collection measures another
/// occurrence of the call.
pub struct CounterPasses {
    pub reading: Reading,
    pub late_peer: Option<LatePeer>,
}

/// A peer rank that reached the call late in most passes of counter collection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatePeer {
    pub rank: u32,
    pub late_ns: u64,
}

impl MeasuredRange {
    /// A range of `rank`, with no metrics yet.
    pub fn of_rank(job: &Job, rank: &Rank, recorded: &journal::Range) -> MeasuredRange {
        let mut range = MeasuredRange::new(rank.id, rank.journal.liveness, recorded);
        range.gpu = rank.gpu;
        range.facts.group = recorded.call().and_then(|call| job.group_of(rank, call.comm)).cloned();
        range
    }

    /// A range of which nothing is known but the record itself. `liveness` is that of the rank's journal file, and
    /// tells whether the record comes from a copy that may be out of date.
    pub(super) fn new(rank: RankId, liveness: Liveness, recorded: &journal::Range) -> MeasuredRange {
        let mut notes = Vec::new();
        if recorded.state == RangeState::Open {
            let is_copy = matches!(liveness, Liveness::Copied(_));
            notes.push(if is_copy { RangeNote::OpenWhenCopied } else { RangeNote::NotEnded });
        }
        let of_flags = [
            (Flags::GRAPH, RangeNote::WholeGraph),
            (Flags::CUT_SHORT, RangeNote::CutShort),
            (Flags::EXTENDED, RangeNote::Extended),
            (Flags::FAILED, RangeNote::ErrorInside),
            (Flags::SIBLINGS, RangeNote::SiblingsKernels),
        ];
        notes.extend(of_flags.into_iter().filter(|(flag, _)| recorded.flags.has(*flag)).map(|(_, note)| note));
        let mut facts = CallFacts {
            sites: recorded.site.iter().cloned().collect(),
            layers: recorded.layer.iter().collect(),
            ..CallFacts::default()
        };
        facts.set_choices(recorded.choice.iter().map(|choice| (None, choice)));
        let kernel =
            |it: &journal::RangeKernel| LaunchedKernel { name: KernelName::new(&it.name), launches: it.launches };
        MeasuredRange {
            rank,
            gpu: GpuUse::default(),
            recorded: recorded.clone(),
            sizes: SizeRange::of(recorded.call().and_then(|call| call.size).into_iter()),
            facts,
            kernels: recorded.kernels.iter().map(kernel).collect(),
            notes,
            metrics: Vec::new(),
            source: MetricSource::Nothing,
        }
    }

    /// The call that opened the range, if a call did.
    pub fn call(&self) -> Option<Call> {
        self.recorded.call()
    }

    /// The passes of counter collection that this range sums up, if the job has collected the counters by itself.
    pub fn reading(&self) -> Option<&Reading> {
        if let MetricSource::Counters(passes) = &self.source { Some(&passes.reading) } else { None }
    }

    pub fn ncu(&self) -> Option<&NcuPasses> {
        if let MetricSource::Ncu(passes) = &self.source { Some(passes) } else { None }
    }

    pub fn late_peer(&self) -> Option<LatePeer> {
        if let MetricSource::Counters(passes) = &self.source { passes.late_peer } else { None }
    }

    /// How many passes of counter collection the range's metrics were taken in.
    pub fn passes(&self) -> Option<u32> {
        self.reading().map(|reading| reading.passes.len() as u32).or(self.ncu().and_then(|ncu| ncu.count))
    }

    /// Whether the passes of counter collection measured calls of different sizes, so that each metric holds for one
    /// pass only.
    pub fn varies(&self) -> bool {
        self.reading().is_some_and(|reading| reading.series.varies)
    }

    /// If the calls' sizes vary, the payload of the call that was measured in the pass that collected the metric
    /// `name`.
    pub fn payload_of_the_pass_of(&self, name: &str) -> Option<u64> {
        let reading = self.reading()?;
        reading.passes.get(reading.metrics.iter().find(|metric| metric.name == name)?.pass?)?.bytes
    }

    /// The median GPU time of the passes of counter collection, if the job has collected the counters by itself.
    pub fn median_pass_ns(&self) -> Option<u64> {
        median(self.reading()?.passes.iter().filter_map(|pass| pass.time_ns))
    }

    /// Whether the range was measured under `--each`, which gives a table row to every recurring call or kernel.
    pub fn is_one_of_each(&self) -> bool {
        self.reading().is_some_and(|reading| reading.series.is_one_of_each)
    }

    /// Whether the range holds the whole replay of a CUDA graph.
    pub fn is_graph(&self) -> bool {
        self.recorded.flags.has(Flags::GRAPH)
    }

    /// Whether the range was cut out of a CUDA graph, and so holds what it would without the graph.
    pub fn is_in_graph(&self) -> bool {
        self.recorded.flags.has(Flags::IN_GRAPH)
    }

    /// Whether the range also holds the kernels of other ranks that share this rank's process and GPU.
    pub(super) fn holds_siblings(&self) -> bool {
        self.recorded.flags.has(Flags::SIBLINGS)
    }

    /// Whether the range holds a kernel that does not communicate.
    pub(super) fn has_other_kernels(&self) -> bool {
        // A call that is not NCCL's is a kernel itself, and its range begins with that kernel. The name alone would not
        // show this if only the user has declared that the kernel communicates.
        let is_the_call = |at: usize| at == 0 && self.call().is_some_and(|call| !call.is_nccl()) && !self.is_graph();
        self.kernels.iter().enumerate().any(|(at, kernel)| !kernel.name.communicates() && !is_the_call(at))
    }

    /// Whether the range holds kernels, and all do little but communicate. Only then do its counts go with its payload.
    pub(super) fn only_communicates(&self) -> bool {
        let computes = |kernel: &LaunchedKernel| kernel.name.family.is_some_and(|it| it.computing == Computing::Mostly);
        !self.is_graph() && !self.kernels.is_empty() && !self.has_other_kernels() && !self.kernels.iter().any(computes)
    }

    /// Whether the range holds kernels, and only NCCL's.
    pub(super) fn is_all_nccl(&self) -> bool {
        !self.is_graph() && !self.kernels.is_empty() && self.kernels.iter().all(|kernel| kernel.name.is_nccl())
    }

    /// How many ranks have a kernel in the range, if each has just one. More than one means that several ranks of one
    /// collective share a GPU.
    pub(super) fn ranks_with_one_launch(&self) -> Option<u64> {
        let is_one_call_of_siblings = self.holds_siblings() && self.recorded.calls == 1 && self.only_communicates();
        (self.recorded.launches == 1 || is_one_call_of_siblings).then_some(self.recorded.launches)
    }

    /// The call in the range, if it is the only one and each rank has launched one kernel for it.
    pub(super) fn lone_call(&self) -> Option<Call> {
        let is_alone = self.recorded.calls == 1 && self.ranks_with_one_launch().is_some() && !self.is_graph();
        if is_alone { self.call() } else { None }
    }

    /// The range's only operation, if it has just one: a single call, or one all-to-all made of grouped sends and
    /// receives.
    pub fn lone_operation(&self) -> Option<Call> {
        let most_calls = |call: &Call| if call.op == Op::AllToAllV { 2 * u64::from(call.nranks) } else { 1 };
        self.call().filter(|call| self.recorded.calls <= most_calls(call) && !self.is_graph())
    }

    /// The value of the metric `name`, if that is a number.
    pub(super) fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|metric| metric.name == name)?.value.as_f64()
    }

    /// The time past which the range's kind of call, with a payload of `bytes`, must have waited for a peer.
    pub(super) fn longest_without_waiting_ns(&self, bytes: u64) -> f64 {
        let bus_factor = self.call().map_or(1.0, |call| call.op.bus_factor(call.nranks).max(1.0));
        LONGEST_LATENCY_NS + bus_factor * bytes as f64 / SLOWEST_BYTES_A_NS
    }
}
