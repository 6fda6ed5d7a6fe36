//! Caveats on the metrics of a profiled range, as data. The CLI has a sentence for each caveat.

use rangeshim_protocol::journal::{self, Flags};
use rangeshim_protocol::{Call, Op};

use super::figures::misleading::Distortion;
use crate::series::SizeRange;

/// A doubt about a range's numbers that scripts can test for. `docs/reference/reports.md` lists them.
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

impl RangeFlag {
    /// Whether this flag says that a range's counters include spinning for a peer.
    pub(super) fn tells_of_spinning(self) -> bool {
        matches!(self, RangeFlag::Waited | RangeFlag::PassesDisagree)
    }
}

/// A caveat that the report prints under a profiled range, with the numbers that its sentence needs.
#[derive(Clone, Debug, PartialEq)]
pub enum RangeNote {
    NotEnded,
    OpenWhenCopied,
    WholeGraph,
    CutShort,
    Extended,
    ErrorInside,
    /// The range also holds the kernels of another rank in the same process.
    SiblingsKernels,
    NoResult(NoResult),
    /// The range was measured for an earlier request to profile, not the latest. Holds that request's serial number.
    OfAnEarlierRequest(u64),
    OfAnEarlierProcess,
    /// `--each` measured this call because it seemed to be part of the training step, but it has proved not to be.
    OutsideTheStep,
    /// The passes of counter collection met calls of only these sizes, although the same recurring call is also made
    /// with far larger ones.
    OnlySmallPasses(SizeRange),
    /// The call's size varies, so the range lacks these metrics, which need equal work in several passes of counter
    /// collection.
    MetricsLeftOut(Vec<String>),
    /// An exchange (an all-to-all made of grouped sends and receives) took in far more than it sent. Only what it sends
    /// counts as its payload.
    ReceivedMore {
        sent: u64,
        received: u64,
    },
    PassesDisagree {
        shortest_ns: u64,
        longest_ns: u64,
    },
    /// A peer rank is known to have reached the call up to this long after this rank's launch.
    PeerCameLate {
        wait_ns: u64,
    },
    TooLongForItsSize {
        time_ns: u64,
    },
    /// The range holds several kernel launches, so its time cannot tell whether one of them waited for a peer.
    SeveralLaunches,
    WaitingUnseen,
    MixedKernels,
    /// This many metrics have not been collected yet in any pass of counter collection.
    MetricsPending(usize),
    /// Waiting for a peer shows only in the count of SM cycles, and ncu has taken that count in only one of its
    /// `passes`.
    OnePassJudged {
        passes: u32,
    },
    NotJudgedForWaiting,
    /// ncu has counted the instructions of a call, and cannot see a wait that is short but would multiply them.
    InstructionsMaySpin,
    /// Some of the range's figures have no value, for this reason.
    FiguresWithheld(Distortion),
}

impl RangeNote {
    /// Whether this caveat says that the range's counters include spinning for a peer.
    pub fn tells_of_spinning(&self) -> bool {
        self.flag().is_some_and(RangeFlag::tells_of_spinning)
    }

    /// The machine-readable flag that goes with this caveat, if it has one.
    pub fn flag(&self) -> Option<RangeFlag> {
        match self {
            RangeNote::PassesDisagree { .. } => Some(RangeFlag::PassesDisagree),
            RangeNote::PeerCameLate { .. } | RangeNote::TooLongForItsSize { .. } => Some(RangeFlag::Waited),
            RangeNote::SeveralLaunches | RangeNote::WaitingUnseen | RangeNote::InstructionsMaySpin => {
                Some(RangeFlag::WaitingUnknown)
            }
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
    /// A kernel was launched in the range, but ncu has counted no work.
    NoWorkCounted,
    MissingFromNcu,
    /// Under `--replay kernel`, the kernels of a whole graph cannot be told apart.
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
    /// Guesses why `range`, which has ended, holds no kernel.
    pub fn of(range: &journal::Range) -> NoGpuWork {
        match range.call() {
            None => NoGpuWork::NothingLaunched,
            Some(Call { nranks: 1, .. }) => NoGpuWork::OneRank,
            Some(Call { op: Op::PutSignal | Op::Signal | Op::WaitSignal, .. }) => NoGpuWork::OneSided,
            Some(Call { size: Some(0), .. }) => NoGpuWork::NoElements,
            Some(_) if range.flags.has(Flags::FAILED) => NoGpuWork::NothingLaunched,
            // NCCL can also move data with the GPU's copy engines, which needs no kernel.
            Some(_) => NoGpuWork::CopyEngines,
        }
    }
}
