//! The tuned numbers of the analysis, each with its reason. Those of the search for a step are in
//! `timeline/src/thresholds.rs`, because the library uses them too.
//!
//! Limits that only bound memory or time are not tuned, and stay beside their code.

use std::time::Duration;

use rangeshim_protocol::journal::Pulse;

// Who is late

/// Ranks that arrive together are still seen up to this far apart, by their launches and by their kernels' starts.
pub const JITTER_NS: f64 = 50_000.0;
/// Processes on one GPU take turns there. A turn was measured to last this long on an H100.
pub const TURN_NS: f64 = 2_100_000.0;
/// A rank is steadily late if it is late in this share of the cases. By chance, one of two ranks is in half of them.
pub const STEADY_SHARE: f64 = 0.75;

// Late ranks of one series

/// A series with fewer occurrences than this names no late rank, since one slow occurrence would decide.
pub const FEWEST_OCCURRENCES: usize = 4;
/// Waiting that is under this share of the transfer itself is not worth naming a rank for.
pub const LEAST_WAIT_SHARE: f64 = 0.1;
/// On a shared GPU, a punctual rank can keep a peer waiting for this many turns of each other process.
pub const TURNS_IN_ONE_WAIT: f64 = 2.5;

// Stragglers and pauses

/// Steps that all ranks must have covered before anyone is called a straggler. Two have no median.
pub const FEWEST_STEPS: usize = 3;
/// A straggler costs at least this share of the step.
pub const LEAST_COST_SHARE: f64 = 0.05;
/// The same without a trace. Waiting that compute hides then looks like a cost too, so the bar is twice as high.
pub const LEAST_UNTRACED_COST_SHARE: f64 = 0.1;
/// The order of turns on a shared GPU can favour one process by this many turns at each launch.
pub const TURNS_AT_A_LAUNCH: f64 = 0.5;
/// It can also favour one by a turn of each other process at both ends of a step.
pub const TURNS_AT_A_STEPS_ENDS: f64 = 2.0;
/// A step counts towards a straggler's steadiness if the rank cost this share of its usual cost in it.
pub const SLOW_STEP_SHARE: f64 = 1.0 / 3.0;
/// A straggler's excess is at least this many standard errors, where there are many steps and two ranks.
pub const LEAST_STANDARD_ERRORS: f64 = 3.0;
/// More standard errors are needed where steps are few, because the spread is then itself unsure: this many, divided by
/// the number of steps less one. With this and the next, at most 1 in 100 seeded healthy jobs gets a straggler.
pub const ERRORS_FOR_FEW_STEPS: f64 = 12.0;
/// More are also needed among many ranks, of which one is often unlucky: this many for each factor of e in their number.
pub const ERRORS_FOR_MANY_RANKS: f64 = 1.0 / 3.0;
/// Steps that follow each other are alike, so more than this many count as this many.
pub const MOST_INDEPENDENT_STEPS: f64 = 32.0;
/// A rank that costs under this share of what the worst does is not named. It may only be waiting for the worst.
pub const LEAST_SHARE_OF_THE_WORST: f64 = 0.5;
/// Without a straggler, a rank may be called late in a series if its cost is over this share of the costliest rank's.
pub const SUSPECT_SHARE_OF_THE_WORST: f64 = 0.25;
/// A straggler's cause is named if it accounts for this share of the rank's extra time.
pub const CAUSE_SHARE: f64 = 0.6;
/// A pause lengthens a step by at least this share of it.
pub const LEAST_PAUSE_SHARE: f64 = 0.5;
/// A pause also stands out by this many times the usual spread, or batches of drawn lengths would pass for pauses.
pub const PAUSE_SPREADS: f64 = 6.0;
/// Nobody is named if over this share of the exposed communication cannot be split into waiting and transfer.
pub const MOST_UNSPLIT_SHARE: f64 = 0.1;

// Traces

/// A thread counts as launching work for this long after it has begun a launch, unless it begins another sooner.
pub const HOST_BUSY_AFTER_A_LAUNCH_NS: i64 = 500_000;
/// CUPTI's times for the GPU may be this far behind the host's, so that a kernel seems to start before its launch.
pub const GPU_CLOCK_ERROR_NS: i64 = 2_000_000;
/// A trace is used if it has kernels for this share of the launches. Other streams may be a little behind NCCL's.
pub const LEAST_RECORDED_SHARE: f64 = 0.8;
/// A compute kernel has run beside NCCL if one of NCCL's kernels was under way for this share of its time.
pub const BESIDE_NCCL_SHARE: f64 = 0.8;
/// A kernel that follows another on one stream may seem to begin this long before that one has ended.
pub const KERNEL_ORDER_ERROR_NS: i64 = 100_000;
/// That error grows by this share of the earlier kernel's time.
pub const KERNEL_ORDER_ERROR_SHARE: f64 = 0.02;

// Hangs

/// A rank that has made a call within this time is taken to be on its way to the next.
pub const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// NCCL has buffers of this size between two ranks, so a smaller send may end before its receive has begun.
pub const BUFFERED_SEND_BYTES: u64 = 4 << 20;
/// A rank that has made this many more sends to one peer is not held up by the first of them.
pub const LATER_SENDS: usize = 16;
/// Processes that are ended together differ by one beat of their pulses at most. So a gap this long between two endings
/// makes it likely that the first was earlier.
pub const LIKELY_EARLIER_NS: u64 = Pulse::INTERVAL_NS * 3 / 2;
/// A gap this long is clear, even if a busy machine has made one process miss a beat.
pub const CLEARLY_EARLIER_NS: u64 = Pulse::INTERVAL_NS * 5 / 2;

// Waiting inside a profiled range

/// A collective that waits for nobody ends within this latency, plus its bytes at the bandwidth below.
pub const LONGEST_LATENCY_NS: f64 = 500_000.0;
/// The bus bandwidth, in bytes a nanosecond, that even PCIe reaches.
pub const SLOWEST_BYTES_A_NS: f64 = 10.0;
/// No GPU's clock is faster, in cycles a nanosecond. So a kernel took at least its cycles at this rate.
pub const FASTEST_CYCLES_A_NS: f64 = 3.0;
/// A kernel's own time is shown if it can be off by this share at most.
pub const MOST_TIME_ERROR_SHARE: f64 = 0.1;
/// Kernels on two streams may start this far apart, although they were let go together.
pub const STREAM_SKEW_NS: f64 = 5_000.0;
/// An SM clock counts as steady while its greatest reading is within this factor of its least.
pub const STEADY_CLOCK_RATIO: f64 = 1.05;
/// Passes over equal work disagree if the longest took over this many times the shortest.
pub const DISAGREEING_PASSES_RATIO: u64 = 2;

// Findings

/// A path has carried the data if it moved this share of what the rank had to send.
pub const CARRIED_SHARE: f64 = 0.5;
/// A path is unused if it moved under this share.
pub const UNUSED_SHARE: f64 = 0.1;
/// With less than this to send, a kernel's own flags could pass for data in the counts of memory and NVLink.
pub const FEWEST_BYTES_IN_MEMORY: f64 = 64.0 * 1024.0;
/// With less than this to send, the launch and the profiler could pass for data on PCIe.
pub const FEWEST_BYTES_ON_PCIE: f64 = 1024.0 * 1024.0;
/// This many bytes cross a link of 25 GB/s in under half of the least latency that NCCL's own model gives a ring.
pub const LATENCY_BOUND_BYTES: f64 = 64.0 * 1024.0;
/// A path is near its peak from this percentage on. Protocols' own bytes keep real links well under 100.
pub const NEAR_PEAK_PERCENT: f64 = 70.0;
/// Stall shares that add up to more than this percentage come from passes that did not do the same work.
pub const MOST_STALL_PERCENT: f64 = 115.0;
