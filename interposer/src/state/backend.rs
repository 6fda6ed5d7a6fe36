//! What back ends must do, and when they are asked to. The back ends themselves are in `backends`.
//!
//! | Mode | [`RangeBackend`] | [`CallObserver`] | [`GpuMeter`] |
//! |---|---|---|---|
//! | Markers | Starts and stops a profiler | Labels each batch, under nsys | |
//! | Counters | Takes a pass | Adds up what a pass holds | Times the pass, and holds the GPU's counters |
//! | Time, explain | | Collects the calls of each batch | Times each batch |
//!
//! Each rank has one instance of each back end. None of these methods runs for a call that takes the fast path.

use rangeshim_protocol::journal::{Flags, Range};
use rangeshim_protocol::{Call, Choice, Exchange, KernelName};

use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::driver::{Context, CudaEvent, Driver, Grid, Stream};
use crate::state::comm::Comm;
use crate::state::event::{CallOrigin, Counted};
use crate::state::plan::{Match, ObserverKind, Plan, RangeBackendKind};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};

/// A back end that measures ranges. For each range, its methods are called in this order.
pub trait RangeBackend: Sync {
    /// Decides whether this match may have a range. It is asked before anything waits for the GPU.
    fn admit(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal>;

    /// Starts measuring, now that the GPU is ready. Unless it refuses, it must call `write_journal` once, at the moment
    /// from which the journal is to show the range as open. Returns flags to add to the range.
    fn open(&self, rank: &Rank, opening: &Opening, write_journal: &mut dyn FnMut()) -> Result<Flags, Refusal>;

    /// A kernel has been launched inside the range. The lock of the rank's range slot is held.
    fn kernel_in_range(&self, name: &KernelName);

    /// A launch by `thread` has returned, and the range stays open.
    fn range_continues(&self, plan: &Plan, thread: &Thread);

    /// Decides whether `thread` may close the range. It is asked before anything waits for the GPU.
    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay>;

    /// Stops measuring, now that the GPU is ready. It must call `write_journal` once, which records the range as closed,
    /// and must do so before any step in which a profiler may end the process.
    fn close(&self, rank: &Rank, closing: &Closing, write_journal: &dyn Fn());
}

/// A back end that follows NCCL's calls, whether or not they match, and the batches in which they are launched.
pub trait CallObserver: Sync {
    /// A call is about to be passed to NCCL. Only the observer of the rank's plan is told.
    fn call(&self, thread: &Thread, seen: &SeenCall);

    /// A batch with calls of `rank` has reached `stage`, on `thread`.
    fn batch(&self, rank: &Rank, thread: &Thread, stage: BatchStage);
}

/// What becomes of a batch after its calls, in order. `Launching` and `Launched` go to all of a rank's observers, because
/// the plan may have changed since the calls. The other stages go to the observer of the present plan.
#[derive(Clone, Copy)]
pub enum BatchStage<'a> {
    /// The thread has ended a group, of whose sends and receives that number of `calls` make an exchange.
    Exchange { comm: &'a Comm, exchange: &'a Exchange, calls: usize, counted: Counted },
    /// All exchanges of the group have been told. No range has opened for the group yet.
    GroupEnded,
    /// The thread is about to make the call in which NCCL launches the batch.
    Launching(BatchRanks),
    /// NCCL has launched the collective `call`, and says how. For a non-blocking communicator this comes last, on a thread
    /// of NCCL's own.
    Choice { call: &'a Call, sequence: u64, choice: &'static Choice },
    /// The launching call has returned, or has been unwound.
    Launched,
}

/// A back end that records CUDA events around kernels, and so holds things that outlast a call, and even its plan. Every
/// meter of a rank is asked, whatever the present plan is.
pub trait GpuMeter: Sync {
    /// A kernel or a graph is about to be launched while something is being measured. Returns an event to record on its
    /// stream just after the launch. It must not wait (rule 4).
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent>;

    /// The event `end`, which `before_kernel` gave, has been recorded. The launch had returned at the time `returned`.
    fn after_kernel(&self, driver: &Driver, end: CudaEvent, returned: u64);

    /// Does the meter's slow work. The background thread calls this twice a second, and whenever it is woken.
    fn tick(&self, rank: &Rank);

    /// Gives up whatever the meter may no longer hold, for the reason `why`.
    fn release(&self, rank: &Rank, why: Release);

    /// Whether the meter may still use `plan`, which has been replaced. It must not wait.
    fn holds_plan(&self, plan: &Plan) -> bool;

    /// Whether the meter holds something whose release waits for the GPU, so that the gate must stay in use.
    fn holds_gpu(&self) -> bool;
}

/// Tells how far a rank's GPU has got with the calls that are being timed. `explain` paces its windows by this.
pub trait GpuProgress: Sync {
    /// Brings [`GpuProgress::backlog`] up to date. Unlike a tick it writes no file, so the job may be held meanwhile.
    fn poll(&self, rank: &Rank);

    /// Returns `None` if the GPU had finished all timed work at the last tick or poll. Otherwise returns the journal's
    /// number for the latest call that the GPU had finished in a window of `explain`.
    fn backlog(&self) -> Option<u64>;
}

/// One rank's back ends. Those of earlier plans may still hold something, so a rank keeps them all.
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
    /// Returns the back end that measures the ranges of `plan`, or `None` if the plan's matches get no ranges.
    pub fn ranges_for(&self, plan: &Plan) -> Option<&'static dyn RangeBackend> {
        Some(match plan.range_backend? {
            RangeBackendKind::Markers => self.markers,
            RangeBackendKind::Counters => self.counters,
        })
    }

    /// Returns the back end that must be told of each NCCL call under `plan`, if there is one.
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
    /// If the range holds kernels of several ranks ([`Flags::SIBLINGS`]), how long after the first kernel the last
    /// could start.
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
    /// The call's number among all calls of its rank, or 0 if the journal is not a file.
    pub number: u64,
    /// When the call was made, or 0 if the journal is not a file.
    pub time: u64,
    /// Whether this is the rank's first call with this op, size, type and communicator.
    pub first_use: bool,
    /// Whether this is the rank's first call in the batch that the thread is putting together.
    pub is_first_of_batch: bool,
}

pub struct KernelLaunch {
    pub driver: &'static Driver,
    pub context: Context,
    pub stream: Stream,
    pub grid: Grid,
    /// Set if the launch carries NCCL calls: this thread's, or those of a non-blocking communicator.
    pub work: Option<NcclWork>,
}

/// The form in which NCCL calls reach the GPU.
#[derive(Clone, Copy)]
pub enum NcclWork {
    Kernel(&'static KernelName),
    Graph { kernels: u32 },
}

/// Why a back end may have to give up what it holds.
#[derive(Clone, Copy)]
pub enum Release {
    PolicyReplaced,
    LastCommunicatorEnded,
    /// The job is about to end this context. Waiting for the GPU is allowed.
    ContextWillEnd(Context),
    /// The job is about to drop a reference to this context, or to end it. Waiting is not allowed.
    ContextMayEnd(Context),
    /// This context has ended, with its streams, events and profiler sessions. None may be used again.
    ContextEnded(Context),
    Exit,
}
