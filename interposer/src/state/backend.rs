//! What a back end must do, and when it is asked to. The back ends themselves are in `backends`.
//!
//! Each rank has one instance of each. None of these methods runs for a call that takes the fast path. All have a
//! default that does nothing, so a back end implements only what it needs.

use rangeshim_protocol::journal::{Flags, Range};
use rangeshim_protocol::{Call, Choice, Exchange, KernelName};

use crate::base::thread::{Batch, Thread};
use crate::cuda::driver::{Context, Driver, Grid, Stream, Timer};
use crate::state::comm::Comm;
use crate::state::event::{CallOrigin, Match};
use crate::state::matching::Counted;
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};
use crate::state::schedule::Plan;

/// What a back end needs of the rest of the library, under one policy.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// Matches get ranges.
    pub ranges: bool,
    /// Its ranges are passes of a reading: they go on until it finishes their selector, whatever `count=` says.
    pub passes: bool,
    /// It waits for the whole GPU as a range opens or closes, so no NCCL work may be running then (rule 8).
    pub idle_gpu: bool,
    /// It counts what kernels do, so those of ranks that share a context must start together.
    pub common_start: bool,
    /// It is told of calls, through [`Backend::call`], and of the batches in which they launch.
    pub calls: bool,
    /// It is told of exchanges, whether or not a selector names them.
    pub exchanges: bool,
    /// No call may take the fast path, because it must be told of every one.
    pub every_call: bool,
    /// It is also told of the kernels that a non-blocking communicator launches after its call has returned.
    pub deferred_kernels: bool,
    /// The background thread must run, for [`Backend::tick`].
    pub ticks: bool,
}

#[allow(unused_variables, reason = "the defaults do nothing, and the names document the arguments")]
pub trait Backend: Sync {
    // The life of a range, in this order, on the back end of the range's plan.

    /// Whether this match may have a range. It is asked before anything waits for the GPU.
    fn admit(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal> {
        Ok(())
    }

    /// The GPU is ready, and the journal does not have the range yet.
    fn before_open(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal> {
        Ok(())
    }

    /// The journal has the range. Returns flags to add to it.
    fn after_open(&self, rank: &Rank, opening: &Opening) -> Flags {
        Flags::NONE
    }

    /// A kernel was launched inside the range. The range's lock is held.
    fn kernel_in_range(&self, name: &KernelName) {}

    /// The range goes on past a launch of `thread`.
    fn range_continues(&self, plan: &Plan, thread: &Thread) {}

    /// Whether `thread` may close the range. It is asked before anything waits for the GPU.
    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay> {
        Ok(())
    }

    /// The GPU is ready, and the journal still shows the range as open.
    fn before_close(&self, rank: &Rank, closing: &Closing) {}

    /// The journal shows the range as closed. A profiler may end the process in here.
    fn after_close(&self, rank: &Rank, closing: &Closing) {}

    // Calls and launches.

    /// A call is about to be enqueued, under a plan of this back end that [needs calls](Needs::calls). Says
    /// whether it wants NCCL's choice for it.
    fn call(&self, thread: &Thread, seen: &SeenCall) -> bool {
        false
    }

    /// So many `calls` of the group that `thread` has just ended are an exchange.
    fn exchange(&self, thread: &Thread, comm: &Comm, counted: Counted, exchange: &Exchange, calls: usize) {}

    /// `thread` has ended a group with calls of this rank. Its exchanges have been told, and no range has opened for it yet.
    fn group_ends(&self, rank: &Rank, thread: &Thread) {}

    /// NCCL has launched the collective `call`, and says how.
    fn choice(&self, call: &Call, sequence: u64, choice: &'static Choice) {}

    /// `thread` is about to launch a batch with such calls. Every back end is told, as the plan may have changed.
    fn before_batch(&self, rank: &Rank, thread: &Thread, batch: Batch) {}

    /// The launch that `before_batch` announced has returned, or has been unwound.
    fn after_batch(&self, rank: &Rank, thread: &Thread) {}

    /// A kernel or graph is about to be launched while something is being measured. Returns an event to record on
    /// its stream just after. It must not wait (rule 4).
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<Timer> {
        None
    }

    /// That event, `end`, has been recorded. The launch itself had returned at the time `returned`.
    fn after_kernel(&self, driver: &Driver, end: Timer, returned: u64) {}

    // Upkeep, on every back end, whatever the plan.

    /// On the background thread, if that runs: twice a second, and whenever it is woken.
    fn tick(&self, rank: &Rank) {}

    /// Brings [`Backend::backlog`] up to date. Unlike a tick it writes no file, so the job may be held meanwhile.
    fn poll_gpu(&self, rank: &Rank) {}

    fn release(&self, rank: &Rank, why: Release) {}

    /// If the GPU has yet to finish some of its work, as far as the last tick or poll saw: the number of the latest call
    /// that it has finished for a trace.
    fn backlog(&self) -> Option<u64> {
        None
    }

    /// Whether it may still use `plan`, which has been replaced. It must not wait.
    fn holds_plan(&self, plan: &Plan) -> bool {
        false
    }

    /// Whether it holds something whose release waits for the GPU, so that the gate must stay in use.
    fn holds_gpu(&self) -> bool {
        false
    }
}

/// A range that is about to open.
pub struct Opening<'a> {
    pub start: Match,
    /// As the journal will describe it.
    pub record: &'a Range,
    pub driver: &'static Driver,
    pub context: Context,
    pub thread: &'a Thread,
}

/// A range that is about to close.
pub struct Closing<'a> {
    pub plan: &'static Plan,
    pub flags: Flags,
    /// The NCCL calls that it holds.
    pub calls: u64,
    /// For the call that opened it.
    pub choice: Option<&'static Choice>,
    /// With [`Flags::SIBLINGS`], how long after its first kernel the last could start.
    pub skew_ns: u32,
    pub driver: &'static Driver,
    /// `None` if the range's context has ended, and so may not be used.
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
    /// Its number on the rank and when it was made, if the journal is a file.
    pub number: u64,
    pub time: u64,
    /// Whether the rank has made none like it before.
    pub first_use: bool,
    /// Whether it is the first call of its rank in the batch that this thread is putting together.
    pub is_first_of_batch: bool,
}

pub struct KernelLaunch {
    pub driver: &'static Driver,
    pub context: Context,
    pub stream: Stream,
    pub grid: Grid,
    /// `None` unless it carries NCCL calls: this thread's, or those of a non-blocking communicator.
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
