//! The tuned numbers of the analysis, each with its reason. Those for finding the training step in a rank's calls are
//! in `timeline/src/thresholds.rs`, because the preloaded library uses them too.
//!
//! Limits that only bound memory or time are not tuned, and stay beside their code.

use std::time::Duration;

use rangeshim_protocol::journal::Pulse;

// Thresholds for deciding that a rank is late, and keeps its peers waiting

/// Ranks that arrive together are still seen up to this far apart, by their launches and by their kernels' starts.
pub const JITTER_NS: f64 = 50_000.0;
/// A GPU is time-sliced between the processes that share it. One slice was measured to last this long on an H100.
pub const TURN_NS: f64 = 2_100_000.0;
/// A rank is steadily late if it is late in this share of the cases. By chance alone, each of two ranks is the later
/// one in half of them.
pub const STEADY_SHARE: f64 = 0.75;

// Ranks that are late for one recurring call

/// No rank is called late for a call that has occurred fewer times than this, since one slow occurrence would decide.
pub const FEWEST_OCCURRENCES: usize = 4;
/// Waiting that is under this share of the transfer itself is not worth naming a rank for.
pub const LEAST_WAIT_SHARE: f64 = 0.1;
/// On a shared GPU, a punctual rank can keep a peer waiting for this many time slices of each other process.
pub const TURNS_IN_ONE_WAIT: f64 = 2.5;

// Stragglers, and ranks that are slow in some steps only (pauses)

/// Steps that must have been timed on all ranks before any is called a straggler. Two steps have no median.
pub const FEWEST_STEPS: usize = 3;
/// Without steps, ranks are compared over slices of time, if they have made this many launches in them.
pub const FEWEST_LAUNCHES_WITHOUT_STEPS: u64 = 32;
/// A rank is called a straggler only if it adds at least this share to the step's time.
pub const LEAST_COST_SHARE: f64 = 0.05;
/// Without a kernel trace, a straggler must add this share to the step's time. Waiting that compute hides then looks
/// like a cost too, so the bar is twice as high as with a trace.
pub const LEAST_UNTRACED_COST_SHARE: f64 = 0.1;
/// On a shared GPU, the order of time slices can favour one process by this many slices at each launch.
pub const TURNS_AT_A_LAUNCH: f64 = 0.5;
/// On a shared GPU, time slicing can also favour one process by a slice of each other process at both ends of a step.
pub const TURNS_AT_A_STEPS_ENDS: f64 = 2.0;
/// A rank counts as slow in one step if it delayed that step by at least this share of its median delay.
pub const SLOW_STEP_SHARE: f64 = 1.0 / 3.0;
/// A straggler's extra time over the median rank is at least this many standard errors, with many steps and two ranks.
pub const LEAST_STANDARD_ERRORS: f64 = 3.0;
/// With few steps, the spread between steps is itself unsure. So a straggler's extra time must reach more standard
/// errors: this many more, divided by the number of steps less one. With this and [`ERRORS_FOR_MANY_RANKS`], at most 1
/// in 100 simulated healthy jobs gets a straggler.
pub const ERRORS_FOR_FEW_STEPS: f64 = 12.0;
/// Among many ranks, one is often slow by chance. So a straggler's extra time must reach more standard errors: this
/// many more, multiplied by the natural logarithm of the number of ranks.
pub const ERRORS_FOR_MANY_RANKS: f64 = 1.0 / 3.0;
/// Consecutive steps are correlated, so a standard error is worked out as if there were at most this many steps.
pub const MOST_INDEPENDENT_STEPS: f64 = 32.0;
/// On few steps, a rank's slowness is sure too if in every step it is behind the next slowest rank by this many times
/// the range of the other ranks' times. Under 1 in 100 simulated healthy jobs of three steps has such a rank.
pub const LEAST_GAP_IN_RANGES: f64 = 2.0;
/// A rank's gap to the next slowest is used as evidence only among this many ranks or more. Two other ranks are too
/// often close together by chance, which would make any gap look large.
pub const FEWEST_RANKS_FOR_A_GAP: usize = 4;
/// A rank that delays the step by under this share of the worst straggler's delay is not called a straggler. So
/// little can come of waiting for the worst outside NCCL.
pub const LEAST_SHARE_OF_THE_WORST: f64 = 0.15;
/// If the job has no straggler, a rank may be called late for a recurring call only if it has delayed the steps by over
/// this share of the greatest delay of any rank.
pub const SUSPECT_SHARE_OF_THE_WORST: f64 = 0.25;
/// A straggler's cause is named if it accounts for this share of the rank's extra time.
pub const CAUSE_SHARE: f64 = 0.6;
/// A rank's occasional delay is reported as a pause only if it lengthens a step by at least this share.
pub const LEAST_PAUSE_SHARE: f64 = 0.5;
/// A rank's occasional delay is reported as a pause only if it is this many times the usual spread between steps.
/// Otherwise training batches of random lengths would pass for pauses.
pub const PAUSE_SPREADS: f64 = 6.0;
/// No straggler is named if over this share of the communication that compute does not hide cannot be split into
/// waiting and transfer.
pub const MOST_UNSPLIT_SHARE: f64 = 0.1;

/// The ranks that are steadily quicker than the median rank become the standard if they are at least one in this many.
/// Fewer may just have less to do.
pub const QUICK_RANKS_PART: usize = 4;
/// A rank counts as quicker than the median rank by this many times the least cost of a straggler.
pub const QUICK_RANKS_MARGIN: f64 = 2.0;
/// A delay outside the job's steps is a pause if it takes this share of the time between two steps.
pub const LEAST_LONE_DELAY_SHARE: f64 = 0.25;
/// A rank's pauses are reported if they take this share of the watched time, or if one lasts [`LONG_PAUSE_NS`]. Every
/// host has a few hiccups.
pub const LEAST_SHARE_OF_PAUSES: f64 = 0.03;
pub const LONG_PAUSE_NS: f64 = 1e9;
/// The times between steps are compared like steps if there is one for this many steps, or more.
pub const STEPS_FOR_EACH_GAP: usize = 4;

// Steps and phases

/// Calls are told apart by their sites if this share of them has one. The library leaves sites out when reading them
/// would slow the job.
pub const LEAST_SHARE_WITH_SITES: f64 = 0.95;
/// A launch is small beside one that moves this many times its bytes, as a loss is beside a gradient.
pub const SMALL_LAUNCH_RATIO: u64 = 50;
/// A launch marks steps only if it has come at this many regular gaps.
pub const FEWEST_REGULAR_GAPS: usize = 2;
/// Among launches whose sizes vary at random, one size marks steps only if it has come at this many regular gaps, and
/// if those are this share of all its gaps.
pub const FEWEST_GAPS_AMONG_RANDOM_SIZES: usize = 8;
pub const LEAST_REGULAR_AMONG_RANDOM_SIZES: f64 = 0.85;
/// Steps are alike if their numbers of launches differ by one part in this many, as when experts omit transfers.
pub const GAP_SLACK_PART: usize = 4;
/// Launches on different streams overtake each other by up to this many places.
pub const GAP_SLACK_BY_SIZE: usize = 3;
/// Logging adds up to this many small launches to a step.
pub const MOST_LOGGING_LAUNCHES: usize = 16;
/// A reduction of up to this many bytes is of a few numbers, such as a loss.
pub const LARGEST_LOGGED_BYTES: u64 = 64;
/// Two ways to cut a run into steps are equally good if one covers this share of the time that the other does.
pub const NEARLY_AS_MUCH_COVERED: f64 = 0.85;
/// An evaluation makes at least this many launches. Fewer are the end of a step.
pub const FEWEST_LAUNCHES_OF_AN_EVALUATION: usize = 4;
/// The steps between two evaluations hold at least this share of a rank's work. Gaps that hold less only reduce the
/// gradients of one step.
pub const LEAST_WORK_BETWEEN_EVALUATIONS: f64 = 0.25;
/// A rank's own work is estimated from samples of its host, and can be off by this share of the time.
pub const SAMPLED_WORK_ERROR_SHARE: f64 = 0.1;
/// Evaluations lie at least this many steps apart. Fewer reductions in a row are the layers of one step.
pub const FEWEST_STEPS_BETWEEN_EVALUATIONS: usize = 8;
/// Evaluations lie at least this long apart. Other large calls that come more often are part of each step.
pub const SHORTEST_TIME_BETWEEN_EVALUATIONS_NS: u64 = 1_000_000_000;
/// Steps that take under this share of the time are not shown as a phase.
pub const LEAST_PHASE_SHARE: f64 = 0.02;
/// Steps were part of the start-up if the job has gone on without them for this many times as long as they took.
pub const START_UP_OUTLASTED_RATIO: f64 = 5.0;
/// The first step is left out as start-up if there are this many.
pub const FEWEST_STEPS_WITH_WARM_UP: usize = 6;
/// Among this many first steps, one that takes [`WARM_UP_STEP_RATIO`] times as long as usual is start-up too.
pub const MOST_WARM_UP_STEPS: usize = 3;
pub const WARM_UP_STEP_RATIO: f64 = 3.0;

// Servers

/// A job's start-up is over once it has replayed one graph more often than this, or all graphs together
/// [`MOST_WARM_UP_REPLAYS`] times. A warm-up replays each of some 50 graphs a few times at most.
pub const MOST_WARM_UP_REPLAYS_OF_A_GRAPH: usize = 8;
pub const MOST_WARM_UP_REPLAYS: usize = 512;
/// Between the calls of a graph's warm-up and its replay, a job makes at most this many others, such as the gathering
/// of the logits and a barrier.
pub const MOST_CALLS_AFTER_A_WARM_UP: usize = 3;
/// The first sample of a host after some moment comes within this time.
pub const LATEST_SAMPLE_NS: i64 = 16_000_000;
/// A server replays the same graph again at once in at least this share of its replays, however much its load varies.
pub const LEAST_REPEATED_SHARE: f64 = 0.05;
/// Graphs come in a random order if one follows another at least this often, as a share of how often it would by
/// chance.
pub const LEAST_RANDOM_CHANGES: f64 = 0.75;
/// A server with graphs for its prompts too may replay them in what looks like a random order. But each prompt is
/// followed by many steps of decoding, so that its smallest graph then has at least this share of the steps.
pub const LEAST_DECODING_SHARE: f64 = 0.65;
/// A graph that is replayed twice in a row holds a whole pass through the model if it has over one part in this many of
/// the calls of the largest graph. A draft model's graph has fewer.
pub const WHOLE_GRAPH_PART: u32 = 4;
/// A job serves only if one of its steps moves this many times the bytes of another with the same calls. A training
/// job's steps move the same gradients, whatever their batches.
pub const LEAST_BATCH_RATIO: f64 = 1.5;
/// A job that spends over this share of its time on other communication than that of passes through its model, as when
/// it also trains, is no server.
pub const MOST_OTHER_WORK_SHARE: f64 = 0.2;
/// A gap between a server's steps counts as time without requests if it lasts this long, and [`IDLE_GAP_RATIO`] times
/// as long as usual. In a shorter one its host may be preparing a prompt, and has too few samples to tell.
pub const SHORTEST_IDLE_NS: i64 = 20_000_000;
pub const IDLE_GAP_RATIO: i64 = 3;
/// A server waits for requests at each line that holds this share of the samples before its prompts. Some poll in a
/// loop of many lines.
pub const LEAST_IDLE_LINE_SHARE: f64 = 0.02;
/// Until a server has made this many steps, each time without requests counts towards the length of the watch for
/// [`LONGEST_COUNTED_IDLE_NS`] at most. Its own test request at start-up takes fewer steps.
pub const FEWEST_SERVED_STEPS: usize = 64;
pub const LONGEST_COUNTED_IDLE_NS: i64 = 2_000_000_000;
/// A host waits for its peers if it has more samples in their collectives than another, by this many standard errors.
pub const HOST_WAIT_STANDARD_ERRORS: f64 = 4.0;

// Kernels that wait for peers, and are not known to

/// A launch is evidence, for waiting or against, only if it took this many times as long on one rank as on another.
/// Equal work on two GPUs differs by less.
pub const LEAST_WAITING_KERNEL_RATIO: f64 = 1.5;
/// Two launches end together if their ends are this share of the time between their starts apart, or less.
pub const END_SLACK_SHARE: f64 = 0.2;
/// A peer's launch may seem to run this long after the kernel that waited for it has ended, since their clocks differ.
/// The first holds for clocks that a traced collective has aligned, and the second for all others.
pub const ALIGNED_CLOCKS_ERROR_NS: i64 = 100_000;
pub const UNALIGNED_CLOCKS_ERROR_NS: i64 = 2_000_000;
/// Two ranks' clocks may drift further apart during a kernel, by this share of its time.
pub const CLOCK_DRIFT_SHARE: f64 = 0.02;
/// A peer's launch that runs after a kernel has ended may still be its counterpart, if it runs within this share of the
/// gap until that kernel's next launch.
pub const COUNTERPART_GAP_SHARE: f64 = 0.2;
/// On the rank that comes last, a kernel that waits takes longer than its shortest time by at most this share of the
/// time for which a peer has waited.
pub const FLOOR_SLACK_SHARE: f64 = 0.2;
/// On a shared GPU, a kernel that waits sees its peer only in its next turn, so the ends are up to this many time
/// slices of each other process further apart.
pub const TURNS_BETWEEN_ENDS: f64 = 1.5;
/// A kernel waits only if it has been seen to in this many launches. Kernels of random lengths end together in one or
/// two by chance.
pub const FEWEST_WAITS_IN_A_KERNEL: usize = 3;
/// A long untraced step may hide a wait if one rank's GPU is idle for its extra time and another's is busy for as long.
/// Each of those must hold to within this share of the extra time.
pub const UNTRACED_WAIT_SLACK_SHARE: f64 = 0.2;

// Causes

/// `explain` leaves traced steps out of its causes, since tracing slows them, unless it has seen fewer untraced steps
/// than this.
pub const FEWEST_UNTRACED_STEPS: u64 = 6;
/// If CUDA graphs that were timed whole take this share of a rank's time, a late rank cannot be found without a trace.
pub const MOST_GRAPH_SHARE: f64 = 0.2;
/// Tracing was measured to add up to this much of the host's time to each kernel.
pub const TRACING_COST_NS: f64 = 10_000.0;
/// A straggler in one phase is named if it costs this share of all the watched time.
pub const LEAST_WATCHED_SHARE: f64 = 0.02;
/// Ranks that hold each other up in turn are reported if that takes this share of the time. Healthy hosts differ by
/// less from step to step.
pub const LEAST_IMBALANCE_SHARE: f64 = 0.1;
/// Waiting is put down to one rank if it was the last for this share of it.
pub const ONE_CULPRIT_SHARE: f64 = 0.9;
/// Who keeps the others waiting is told only from this many delays. One of two ranks is the last in all of them by
/// chance in under 1 of 100 jobs.
pub const FEWEST_DELAYS: usize = 8;
/// A rank that alone keeps the others waiting is a straggler if it does so in this share of the steps, and otherwise
/// has pauses.
pub const FREQUENT_DELAYS_SHARE: f64 = 0.6;
/// Samples of a host tell how much of its time a GPU was idle if there are this many, and they cover
/// [`LEAST_SAMPLED_SHARE`] of that time.
pub const FEWEST_HOST_SAMPLES: u64 = 10;
pub const LEAST_SAMPLED_SHARE: f64 = 0.25;
/// A step is like the traced ones if a rank's own time in it is at most this many times the longest of theirs.
pub const LIKE_A_TRACED_STEP_RATIO: f64 = 1.25;
/// The traced steps stand for all like them if their times of compute differ by at most this ratio.
pub const EQUAL_COMPUTE_RATIO: f64 = 1.15;
/// A line is named if it holds this share of a cause's sampled time.
pub const LEAST_LINE_SHARE: f64 = 0.05;

// Traces

/// A line is a stall if the host launches a kernel in less than this share of its samples there.
pub const MOST_LAUNCHING_IN_A_STALL: f64 = 0.1;
/// A call belongs to a job's unusually long steps alone if this share of its samples falls in them.
pub const EXCLUSIVE_SHARE: f64 = 0.9;
/// A copy that takes less than this is all latency, like that of `.item()`. It counts as idle time, which the host
/// causes.
pub const BRIEF_COPY_NS: u64 = 10_000;
/// CUPTI's times for the GPU may be this far behind the host's, so that a kernel seems to start before its launch.
pub const GPU_CLOCK_ERROR_NS: i64 = 2_000_000;
/// A trace is used only if it has recorded kernels for this share of the launches. Not all are required, since other
/// streams may be a little behind NCCL's.
pub const LEAST_RECORDED_SHARE: f64 = 0.8;
/// A compute kernel has run beside NCCL if one of NCCL's kernels was under way for this share of its time.
pub const BESIDE_NCCL_SHARE: f64 = 0.8;
/// A kernel that follows another on one stream may seem to begin this long before that one has ended.
pub const KERNEL_ORDER_ERROR_NS: i64 = 100_000;
/// A kernel may seem to begin before a waiting NCCL kernel ahead of it on its stream has ended. Besides
/// [`KERNEL_ORDER_ERROR_NS`], this share of the length of the wait is allowed for that error.
pub const KERNEL_ORDER_ERROR_SHARE: f64 = 0.02;

// Hangs

/// A communicator or a world that claims more ranks than this comes from a damaged journal.
pub const MOST_RANKS: u32 = 1 << 20;
/// A rank that has made a call within this time is taken to be on its way to the next.
pub const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Shutting a communicator down takes NCCL a second or so, and is taken for a hang only after this long.
pub const LONGEST_TEARDOWN: Duration = Duration::from_secs(3);
/// How long NCCL may take to make a communicator or to connect to peers, once all ranks have come. It has taken over
/// 8 seconds with three ranks on a busy node. The rest is a margin for large jobs, and was not measured.
pub const LONGEST_SET_UP: Duration = Duration::from_secs(60);
/// A rank that exits with status 0 has finished its work if another rank outlives it by this long. Ranks that end
/// closer together may all have obeyed one signal.
pub const OUTLIVED_BY_NS: u64 = 1_000_000_000;
/// NCCL has buffers of this size between two ranks, so a smaller send may end before its receive has begun.
pub const BUFFERED_SEND_BYTES: u64 = 4 << 20;
/// A rank that has repeated a send this many times to one peer is taken not to be held up by the first of those sends.
pub const LATER_SENDS: usize = 16;
/// The last heartbeats of processes that are killed together differ by one interval at most. So a gap this long between
/// two last heartbeats makes it likely that one process ended first.
pub const LIKELY_EARLIER_NS: u64 = Pulse::INTERVAL_NS * 3 / 2;
/// A gap this long between two last heartbeats shows clearly which process ended first, even if a busy machine has made
/// one miss a beat.
pub const CLEARLY_EARLIER_NS: u64 = Pulse::INTERVAL_NS * 5 / 2;

// Thresholds for a profiled kernel's own time, and for whether it waited for a peer

/// A collective that waits for nobody ends within this latency, plus its bytes at the bandwidth below.
pub const LONGEST_LATENCY_NS: f64 = 500_000.0;
/// The bus bandwidth, in bytes a nanosecond, that even PCIe reaches.
pub const SLOWEST_BYTES_A_NS: f64 = 10.0;
/// No GPU's clock makes more cycles in a nanosecond than this. So a kernel's cycles divided by this are a lower bound
/// on its time.
pub const FASTEST_CYCLES_A_NS: f64 = 3.0;
/// A kernel's own time is shown if it can be off by this share at most.
pub const MOST_TIME_ERROR_SHARE: f64 = 0.1;
/// Kernels on two streams may start this far apart, although they were released at the same moment.
pub const STREAM_SKEW_NS: f64 = 5_000.0;
/// An SM clock counts as steady while its greatest reading is within this factor of its least.
pub const STEADY_CLOCK_RATIO: f64 = 1.05;
/// Passes of counter collection over equal work disagree if the longest took over this many times the shortest.
pub const DISAGREEING_PASSES_RATIO: u64 = 2;

// Conclusions drawn from hardware counters

/// A link or kind of memory counts as having carried the data if it moved this share of what the rank had to send.
pub const CARRIED_SHARE: f64 = 0.5;
/// A link or kind of memory counts as having carried a part of the data from this share on, given
/// [`FEWEST_BYTES_OF_A_PART`]. An all-reduce in a tree over two nodes of 8 GPUs gives each GPU's network card 1/15.
pub const PARTLY_CARRIED_SHARE: f64 = 0.02;
/// A small share of what a rank sends is taken for data only from this many bytes on. Fewer could be NCCL's flags, the
/// launch, or the profiler's own traffic.
pub const FEWEST_BYTES_OF_A_PART: f64 = 1024.0 * 1024.0;
/// Data on PCIe has bypassed host memory if the GPU's reads and writes there are under this share of it. A request to
/// read is no longer than the sector that it asks for, so such traffic cannot explain what was counted on PCIe.
pub const MOST_HOST_SHARE_OF_PCIE: f64 = 0.25;
/// A byte that L2 has written to host memory puts at most this many on PCIe: a packet's header is no longer than a
/// sector.
pub const MOST_PCIE_BYTES_PER_HOST_WRITE: f64 = 2.0;
/// The requests for a byte of data that L2 has read from host memory put at most this many on PCIe, since each asks for
/// two sectors or more.
pub const MOST_PCIE_BYTES_PER_HOST_READ: f64 = 0.5;
/// A channel that polls flags in host memory under the protocol Simple reads at most this many bytes a nanosecond, by
/// L2's count. Real kernels that spun for milliseconds read 0.06 and 0.10, and one under LL read 4.
pub const MOST_POLLED_BYTES_A_NS: f64 = 0.25;
/// L2 counts a sector of host memory at most this many times, once in each of its partitions.
pub const MOST_COUNTS_OF_A_SECTOR: f64 = 2.0;
/// A call may be counted to receive this many times what its algorithm delivers, which covers the flags of LL128 and
/// NCCL's signals. Anything beyond is another call's.
pub const MOST_RECEIVED_RATIO: f64 = 1.25;
/// NVLink's overhead is worth a finding from this percentage on. A header and an answer of 16 bytes each would add 25%
/// to packets of a whole cache line, so this much means that they hold half a line or less.
pub const HIGH_NVLINK_OVERHEAD_PERCENT: f64 = 50.0;
/// A link or kind of memory counts as unused if it moved under this share of what the rank had to send.
pub const UNUSED_SHARE: f64 = 0.1;
/// With less than this to send, an NCCL kernel's synchronisation flags could pass for data in the counters of memory
/// and NVLink.
pub const FEWEST_BYTES_IN_MEMORY: f64 = 64.0 * 1024.0;
/// With less than this to send, the traffic of the kernel launch and of the profiler could pass for data on PCIe.
pub const FEWEST_BYTES_ON_PCIE: f64 = 1024.0 * 1024.0;
/// A smaller payload than this gets no figures for each of its bytes. They would show only what any kernel costs: under
/// ncu, a small all-gather on an H100 read 91 KB of DRAM.
pub const FEWEST_PAYLOAD_BYTES: u64 = 1024;
/// A call that moves no more than this is bound by latency. This many bytes cross a link of 25 GB/s in under half of
/// the least latency that NCCL's own model gives a ring.
pub const LATENCY_BOUND_BYTES: f64 = 64.0 * 1024.0;
/// A link or DRAM is near its peak bandwidth from this percentage on. A kernel's time includes its start and its end,
/// so none reaches 100%.
pub const NEAR_PEAK_PERCENT: f64 = 70.0;
/// If the shares of the warp stall reasons add up to more than this percentage, they come from passes of counter
/// collection that did not do the same work.
pub const MOST_STALL_PERCENT: f64 = 115.0;

// The layers of a series.

/// Some layers are said to hold a series' exposed time if they hold this share of it. A pair of equal layers that
/// differ by noise stays well below that.
pub const LEAST_SHARE_IN_FEW_LAYERS: f64 = 0.8;
/// The layers that are said to hold a series' exposed time may be at most this part of all its layers. If they are
/// more, naming them narrows nothing down.
pub const MOST_PART_OF_LAYERS: f64 = 0.5;
