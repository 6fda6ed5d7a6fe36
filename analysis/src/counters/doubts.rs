//! What a reader of a range's numbers must know. The command has a sentence for each.

use rangeshim_protocol::{Call, Op};

use crate::series::SizeRange;

/// A doubt about a range's numbers that scripts can test for. `docs/reports.md` lists them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RangeFlag {
    FirstUse,
    OtherKernels,
    OtherRanks,
    LaunchedApart,
    ClockVaried,
    Waited,
    SharedGpu,
    PassesDisagree,
    WaitingUnknown,
    MixedKernels,
    Incomplete,
}

/// A remark on a range, with the figures that its sentence needs.
#[derive(Clone, Debug, PartialEq)]
pub enum RangeNote {
    NotEnded,
    OpenWhenCopied,
    WholeGraph,
    CutShort,
    Extended,
    ErrorInside,
    /// It also holds the kernels of another rank of its process.
    SiblingsKernels,
    NoResult(NoResult),
    /// It answers an earlier request, which has this serial number.
    OfAnEarlierRequest(u64),
    OfAnEarlierProcess,
    /// `--each` took it for a part of the step, which it has proved not to be.
    OutsideTheStep,
    /// Its passes had only these sizes, and its series has far larger ones too.
    OnlySmallPasses(SizeRange),
    /// Its sizes vary, so it lacks these metrics, which need equal work in several passes.
    MetricsLeftOut(Vec<String>),
    /// An exchange took in far more than it sent, and only what it sends counts as its payload.
    ReceivedMore {
        sent: u64,
        received: u64,
    },
    PassesDisagree {
        shortest_ns: u64,
        longest_ns: u64,
    },
    /// A peer is known to have come up to this long after the launch.
    PeerCameLate {
        wait_ns: u64,
    },
    TooLongForItsSize {
        time_ns: u64,
    },
    /// It holds several launches, so its time cannot tell whether one of them waited.
    SeveralLaunches,
    WaitingUnseen,
    MixedKernels,
    /// This many metrics still lack a pass.
    MetricsPending(usize),
    /// ncu has counted cycles in only one of this many passes, and waiting shows only in those.
    OnePassJudged {
        passes: u32,
    },
    NotJudgedForWaiting,
}

impl RangeNote {
    /// Whether the note says that the counts include spinning for a peer.
    pub fn tells_of_spinning(&self) -> bool {
        matches!(self.flag(), Some(RangeFlag::PassesDisagree | RangeFlag::Waited))
    }

    /// The flag that goes with a note on the passes of a reading.
    pub fn flag(&self) -> Option<RangeFlag> {
        match self {
            RangeNote::PassesDisagree { .. } => Some(RangeFlag::PassesDisagree),
            RangeNote::PeerCameLate { .. } | RangeNote::TooLongForItsSize { .. } => Some(RangeFlag::Waited),
            RangeNote::SeveralLaunches | RangeNote::WaitingUnseen => Some(RangeFlag::WaitingUnknown),
            RangeNote::MixedKernels => Some(RangeFlag::MixedKernels),
            RangeNote::MetricsPending(_) => Some(RangeFlag::Incomplete),
            _ => None,
        }
    }
}

/// Why a range has no metrics that can be shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoResult {
    NoGpuWork(NoGpuWork),
    /// A kernel was launched in it, and ncu has counted no work.
    NoWorkCounted,
    MissingFromNcu,
    /// Under `--replay kernel`, a graph's kernels cannot be told apart.
    InsideAGraph,
}

/// The likeliest reason why a range holds no kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoGpuWork {
    NothingLaunched,
    OneRank,
    OneSided,
    NoElements,
    CopyEngines,
}

impl NoGpuWork {
    /// The reason for a range that `call` has opened, if a call has.
    pub fn of(call: Option<Call>) -> NoGpuWork {
        match call {
            None => NoGpuWork::NothingLaunched,
            Some(Call { nranks: 1, .. }) => NoGpuWork::OneRank,
            Some(Call { op: Op::PutSignal | Op::Signal | Op::WaitSignal, .. }) => NoGpuWork::OneSided,
            Some(Call { size: Some(0), .. }) => NoGpuWork::NoElements,
            Some(_) => NoGpuWork::CopyEngines,
        }
    }
}
