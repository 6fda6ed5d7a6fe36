//! The traits of the back ends, which do the measuring: what each must do, and when it is called. The back ends
//! themselves are in `backends`. A batch is the GPU work that one thread launches at once, such as one NCCL call or
//! group. A pass is one range that collects some of the requested GPU counters.
//!
//! | Mode | [`RangeBackend`] | [`CallObserver`] | [`GpuMeter`] |
//! |---|---|---|---|
//! | Markers | Starts and stops a profiler | Labels each batch, under nsys | |
//! | Counters | Takes a pass | Adds up what a pass holds | Times the pass, and holds the GPU's counters |
//! | Time, explain | | Collects the calls of each batch | Times each batch |
//!
//! Each rank has one instance of each back end. None of these methods runs for a call that takes the fast path.

use rangeshim_protocol::hosts::HostState;
use rangeshim_protocol::journal::{Flags, Range};
use rangeshim_protocol::request::Request;
use rangeshim_protocol::{Call, Choice, Exchange, Frame, KernelName, Layer};

use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::driver::{Context, CudaEvent, Driver, Grid, Stream};
use crate::state::comm::Comm;
use crate::state::event::{CallOrigin, Counted};
use crate::state::plan::{Match, ObserverKind, Plan, RangeBackendKind};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};

/// A back end that measures profiler ranges. For each range, the methods are called in the order in which they are
/// declared.
pub trait RangeBackend: Sync {
    /// Decides whether the selector match in `opening` may have a profiler range. It is called before anything waits
    /// for the GPU.
    fn admit(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal>;

    /// Starts measuring a range, after any wait for earlier GPU work. Unless it returns an error, it must call
    /// `write_journal` once, at the moment from which the rank's journal is to show the range as open. Returns flags to
    /// add to the range's record.
    fn open(&self, rank: &Rank, opening: &Opening, write_journal: &mut dyn FnMut()) -> Result<Flags, Refusal>;

    /// Called when a kernel has been launched inside the profiler range. The caller holds the lock on the rank's range
    /// state (`Rank::range`).
    fn kernel_in_range(&self, name: &KernelName);

    /// Called when `thread` has launched GPU work inside the profiler range, and the range stays open afterwards.
    fn range_continues(&self, plan: &Plan, thread: &Thread);

    /// Decides whether `thread` may close the range. It is asked before anything waits for the GPU.
    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay>;

    /// Stops measuring a range, after any wait for its GPU work. It must call `write_journal` once, which records the
    /// range as closed, and must do so before any step in which a profiler may end the process.
    fn close(&self, rank: &Rank, closing: &Closing, write_journal: &dyn Fn());
}

/// A back end that is told of NCCL calls, whether or not a selector matches them, and of the launch of each batch of
/// them (one ungrouped call, one group or one graph replay).
pub trait CallObserver: Sync {
    /// Called when an NCCL call is about to be passed to NCCL, but only on the observer that the rank's present policy
    /// uses.
    fn call(&self, thread: &Thread, seen: &SeenCall);

    /// Called on `thread` when a batch of GPU work (one NCCL call, group or graph replay) with calls of `rank` has
    /// reached `stage`.
    fn batch(&self, rank: &Rank, thread: &Thread, stage: BatchStage);
}

/// The stages, in order, that a batch of GPU work (one NCCL call, group or graph replay) goes through once its calls
/// have been made. `Launching` and `Launched` are reported to all of a rank's [`CallObserver`]s, because the policy may
/// have changed since the calls. The other stages are reported only to the one that the present policy uses.
#[derive(Clone, Copy)]
pub enum BatchStage<'a> {
    /// The thread has ended an NCCL group in which `calls` sends and receives on `comm` together make the all-to-all
    /// `exchange`.
    Exchange { comm: &'a Comm, exchange: &'a Exchange, calls: usize, counted: Counted },
    /// The NCCL group has ended, and each all-to-all among its sends and receives has been reported. No profiler range
    /// has opened for the group yet.
    GroupEnded,
    /// The thread is about to make the call that launches the work: an ungrouped NCCL call, the outermost
    /// `ncclGroupEnd`, or a graph launch.
    Launching(BatchRanks),
    /// NCCL has launched the collective `call`, and reports its algorithm, protocol and channels. For a non-blocking
    /// communicator this stage comes last, on a thread of NCCL's own.
    Choice { call: &'a Call, sequence: u64, choice: &'static Choice },
    /// The call that launches the GPU work has returned, or has been unwound.
    Launched,
}

/// A back end that records CUDA events around kernels, and so holds resources that outlast an NCCL call, and even the
/// policy under which the call was made. Each of a rank's `GpuMeter`s is therefore called whatever the present policy
/// is.
pub trait GpuMeter: Sync {
    /// Called before a kernel or a graph is launched while something is being measured. Returns a CUDA event to record
    /// on the launch's stream just after the launch. It must not wait, because it may run inside NCCL (rule 4).
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent>;

    /// Called once the CUDA event `end`, which `before_kernel` returned, has been recorded after the kernel. `returned`
    /// is the time at which the kernel's launch call returned.
    fn after_kernel(&self, driver: &Driver, end: CudaEvent, returned: u64);

    /// Does this back end's work that is too slow for the job's threads, such as writing results. The library's
    /// background thread calls this twice a second, and whenever it is woken.
    fn tick(&self, rank: &Rank);

    /// Frees those of this back end's resources, such as CUDA events, that it may not keep after what `why` describes.
    fn release(&self, rank: &Rank, why: Release);

    /// Whether this back end may still use `plan`, the rank's state for a policy that has since been replaced. It must
    /// not wait.
    fn holds_plan(&self, plan: &Plan) -> bool;

    /// Whether this back end holds a resource whose release waits for the whole GPU. If so, NCCL launches must keep
    /// passing through `sync::gate`, so that they can be blocked for that release.
    fn holds_gpu(&self) -> bool;
}

/// What `explain` needs of the back end that times calls: how far the rank's GPU has got, and a place for samples.
pub trait GpuProgress: Sync {
    /// Brings [`GpuProgress::backlog`] up to date. Unlike [`GpuMeter::tick`] it writes no file, so it may be called
    /// while the job's threads are blocked.
    fn poll(&self, rank: &Rank);

    /// Tells how far the GPU is behind with the NCCL calls that are being timed. Returns `None` if it had finished them
    /// all when it was last checked.
    fn backlog(&self) -> Option<Backlog>;

    /// How many timed launches the GPU had yet to finish when it was last checked.
    fn launches_queued(&self) -> usize;

    /// Keeps a sample of the host, to be saved with the times of `request`.
    fn add_host_sample(&self, request: Request, seen: &SeenHost);
}

/// How far a GPU has got that has timed NCCL launches left. Any change shows that it is still working.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Backlog {
    /// How many timed launches it has finished.
    pub finished: u64,
    /// The number, in the rank's journal, of the latest finished call among those that `rangeshim explain` traces.
    pub latest_traced_call: u64,
}

/// What a rank's host and GPU were doing at one `time` of day.
pub struct SeenHost<'a> {
    pub time: u64,
    /// The stack, innermost frame first.
    pub frames: &'a [&'a Frame],
    pub state: HostState,
}

/// One rank's measuring back ends. A back end that an earlier policy used may still hold resources, so a rank keeps
/// them all.
pub struct Backends {
    pub markers: &'static dyn RangeBackend,
    pub batch_labels: &'static dyn CallObserver,
    pub counters: &'static dyn RangeBackend,
    pub counters_observer: &'static dyn CallObserver,
    pub timing_observer: &'static dyn CallObserver,
    pub meters: [&'static dyn GpuMeter; 2],
    pub gpu_progress: &'static dyn GpuProgress,
}

impl Backends {
    /// Returns the back end that measures profiler ranges under the policy of `plan`, or `None` if that policy makes no
    /// ranges.
    pub fn ranges_for(&self, plan: &Plan) -> Option<&'static dyn RangeBackend> {
        Some(match plan.range_backend? {
            RangeBackendKind::Markers => self.markers,
            RangeBackendKind::Counters => self.counters,
        })
    }

    /// Returns the back end that must be told of each NCCL call under the policy of `plan`, if there is one.
    #[inline]
    pub fn observer_for(&self, plan: &Plan) -> Option<&'static dyn CallObserver> {
        Some(match plan.observer? {
            ObserverKind::BatchLabels => self.batch_labels,
            ObserverKind::Counters => self.counters_observer,
            ObserverKind::Timing => self.timing_observer,
        })
    }

    pub fn observers(&self) -> [&'static dyn CallObserver; 3] {
        [self.batch_labels, self.counters_observer, self.timing_observer]
    }
}

/// What a back end is told about a profiler range that is about to open.
pub struct Opening<'a> {
    pub start: Match,
    /// The range as the journal will record it.
    pub record: &'a Range,
    pub driver: &'static Driver,
    pub context: Context,
    pub thread: &'a Thread,
}

/// What a back end is told about a profiler range that is about to close.
pub struct Closing<'a> {
    pub plan: &'static Plan,
    pub flags: Flags,
    /// How many NCCL calls the range holds.
    pub calls: u64,
    /// The algorithm and protocol that NCCL chose for the call that opened the range.
    pub choice: Option<&'static Choice>,
    /// If the profiler range holds kernels of several ranks of this process ([`Flags::SIBLINGS`]), the nanoseconds by
    /// which the last kernel's start was delayed after the first one's.
    pub skew_ns: u32,
    pub driver: &'static Driver,
    /// The range's CUDA context, or `None` if that context has ended and may not be used.
    pub context: Option<Context>,
    pub thread: &'a Thread,
}

pub struct SeenCall<'a> {
    pub comm: &'a Comm,
    pub plan: &'static Plan,
    pub counted: Counted,
    pub call: Call,
    pub sequence: u64,
    pub stream: Stream,
    pub origin: CallOrigin,
    /// The call's number among all calls of its rank, or 0 if the rank's journal is only in memory and so lists no
    /// single calls.
    pub number: u64,
    /// When the call was made, or 0 if the rank's journal is only in memory and so keeps no times.
    pub time: u64,
    /// Whether this is the rank's first call with this op, size, type and communicator.
    pub first_use: bool,
    /// Whether this is the rank's first call among those that the thread will launch together, as one NCCL call, group
    /// or graph replay.
    pub is_first_of_batch: bool,
}

impl SeenCall<'_> {
    /// The call's layer, as far as that can be told without reading the thread's frames now.
    pub fn layer_by_labels(&self) -> Option<&'static Layer> {
        let is_settled = self.origin.place.layer.is_some() || self.origin.is_replayed;
        if is_settled { self.origin.place.layer } else { self.comm.rank.process.layers.by_labels_alone(&self.call) }
    }
}

pub struct KernelLaunch {
    pub driver: &'static Driver,
    pub context: Context,
    pub stream: Stream,
    pub grid: Grid,
    /// Set if the launched kernel or graph does the work of NCCL calls: those that this thread made, or those of a
    /// non-blocking communicator.
    pub work: Option<NcclWork>,
}

/// The form in which NCCL calls reach the GPU.
#[derive(Clone, Copy)]
pub enum NcclWork {
    Kernel(&'static KernelName),
    /// `handle` is that of the executable graph.
    Graph {
        kernels: u32,
        handle: usize,
    },
}

/// What has happened, or is about to, that may oblige a measuring back end to free its resources.
#[derive(Clone, Copy)]
pub enum Release {
    PolicyReplaced,
    LastCommunicatorEnded,
    /// The job is about to end this context. Waiting for the GPU is allowed.
    ContextWillEnd(Context),
    /// The job is about to drop a reference to this CUDA context, or to end it. The back end must not wait for the GPU.
    ContextMayEnd(Context),
    /// This context has ended, with its streams, CUDA events and profiler sessions. None may be used again.
    ContextEnded(Context),
    Exit,
}
