//! The name and the meaning of each *flag*, which is a caveat that a report attaches to its numbers. The names are a
//! public interface.

use rangeshim_analysis::counters::RangeFlag;
use rangeshim_analysis::times::TimingFlag;

/// The name under which a caveat about a profiled range appears in the output. These names are a public interface.
pub fn range_flag_name(flag: RangeFlag) -> &'static str {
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

pub fn range_flag_names(flags: impl IntoIterator<Item = RangeFlag>) -> Vec<&'static str> {
    flags.into_iter().map(range_flag_name).collect()
}

/// What the caveat `flag` means for a profiled range's numbers. It is `None` for a flag that always comes with a
/// `RangeNote`, whose own text explains it.
pub fn range_flag_meaning(flag: RangeFlag) -> Option<&'static str> {
    Some(match flag {
        RangeFlag::FirstUse => "it is the first call of its kind, so it may include NCCL's set-up; use skip=",
        RangeFlag::OtherKernels => "the range also holds kernels that are not NCCL's, and its counters include them",
        RangeFlag::Waited => {
            "it was busy for too long for its size: it waited for a peer, and its counts include that busy-waiting"
        }
        RangeFlag::SharedGpu => {
            "it ran on a GPU that another rank shares, whose traffic may be in its DRAM, L2 and link counts"
        }
        RangeFlag::LaunchedApart => {
            "the ranks' kernels started far apart, so the first may have spent over a tenth of its time waiting; no \
             duration is derived from the cycle counts"
        }
        RangeFlag::ClockVaried => "the GPU's clock changed meanwhile, so no duration is derived from the cycle counts",
        RangeFlag::OtherRanks
        | RangeFlag::PassesDisagree
        | RangeFlag::WaitingUnknown
        | RangeFlag::MixedKernels
        | RangeFlag::Incomplete => return None,
    })
}

/// The name under which a caveat about a timed NCCL call appears in the output. These names are a public interface.
pub fn timing_flag_name(flag: TimingFlag) -> &'static str {
    match flag {
        TimingFlag::Graph => "graph",
        TimingFlag::MixedGroup => "mixed_group",
        TimingFlag::IncludesWaiting => "includes_waiting",
        TimingFlag::FirstUse => "first_use",
        TimingFlag::SharedGpu => "shared_gpu",
        TimingFlag::AlsoComputes => "also_computes",
    }
}

pub fn timing_flag_names(flags: &[TimingFlag]) -> Vec<&'static str> {
    flags.iter().copied().map(timing_flag_name).collect()
}

/// What the caveat `flag` means for the times and bandwidths of a timed NCCL call.
pub fn timing_flag_meaning(flag: TimingFlag) -> &'static str {
    match flag {
        TimingFlag::Graph => "a whole CUDA graph was timed, so there is no bandwidth",
        TimingFlag::MixedGroup => "a group of different calls was timed as one, so there is no bandwidth",
        TimingFlag::IncludesWaiting => {
            "its bandwidth can err either way: the time includes waiting, and in a send or a rooted call, data may move outside it"
        }
        TimingFlag::AlsoComputes => "its kernel also computes, so its data moves faster than its time suggests",
        TimingFlag::FirstUse => "it was timed only once, and that may include waiting for NCCL's set-up",
        TimingFlag::SharedGpu => "ranks shared one GPU, so these times say nothing of the links",
    }
}
