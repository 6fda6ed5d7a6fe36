//! The doubts that a report can cast on its numbers. The names are a public interface.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "&str")]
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

impl From<RangeFlag> for &'static str {
    fn from(flag: RangeFlag) -> Self {
        match flag {
            RangeFlag::FirstUse => "first_use",
            RangeFlag::OtherKernels => "other_kernels",
            RangeFlag::OtherRanks => "other_ranks",
            RangeFlag::LaunchedApart => "launched_apart",
            RangeFlag::ClockVaried => "clock_varied",
            RangeFlag::Waited => "waited",
            RangeFlag::SharedGpu => "shared_gpu",
            RangeFlag::PassesDisagree => "passes_disagree",
            RangeFlag::WaitingUnknown => "waiting_unknown",
            RangeFlag::MixedKernels => "mixed_kernels",
            RangeFlag::Incomplete => "incomplete",
        }
    }
}

impl RangeFlag {
    /// What it means for the range's numbers. `None` for those that come with a note of their own.
    pub fn explain(self) -> Option<&'static str> {
        Some(match self {
            RangeFlag::FirstUse => "it is the first call of its kind, so it may include NCCL's set-up; use skip=",
            RangeFlag::OtherKernels => "it holds other kernels than NCCL's, and its counts are of them all",
            RangeFlag::Waited => {
                "it was busy for too long for its size: it waited for a peer, and its counts include the spinning"
            }
            RangeFlag::SharedGpu => {
                "it ran on a GPU that another rank shares, whose traffic may be in its DRAM, L2 and link counts"
            }
            RangeFlag::LaunchedApart => {
                "the first rank's kernel may have spun for over a tenth of its time, until the last started, so their cycles give no time"
            }
            RangeFlag::ClockVaried => "the GPU's clock changed meanwhile, so the kernel's cycles give no time",
            RangeFlag::OtherRanks
            | RangeFlag::PassesDisagree
            | RangeFlag::WaitingUnknown
            | RangeFlag::MixedKernels
            | RangeFlag::Incomplete => {
                return None;
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum TimingFlag {
    Graph,
    MixedGroup,
    IncludesWaiting,
    FirstUse,
    SharedGpu,
}

impl From<TimingFlag> for &'static str {
    fn from(flag: TimingFlag) -> Self {
        match flag {
            TimingFlag::Graph => "graph",
            TimingFlag::MixedGroup => "mixed_group",
            TimingFlag::IncludesWaiting => "includes_waiting",
            TimingFlag::FirstUse => "first_use",
            TimingFlag::SharedGpu => "shared_gpu",
        }
    }
}

impl TimingFlag {
    /// What it means for the timing's numbers.
    pub fn explain(self) -> &'static str {
        match self {
            TimingFlag::Graph => "a whole CUDA graph was timed, so there is no bandwidth",
            TimingFlag::MixedGroup => "a group of different calls was timed as one, so there is no bandwidth",
            TimingFlag::IncludesWaiting => {
                "its bandwidth can err either way: the time includes waiting, and in a send or a rooted call, data may move outside it"
            }
            TimingFlag::FirstUse => "it was timed only once, and that may include waiting for NCCL's set-up",
            TimingFlag::SharedGpu => "ranks shared one GPU, so these times say nothing of the links",
        }
    }
}

pub fn names<F: Copy + Into<&'static str>>(flags: &[F]) -> Vec<&'static str> {
    flags.iter().map(|flag| (*flag).into()).collect()
}
