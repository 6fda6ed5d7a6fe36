//! Attaches NCCL's choice of algorithm, protocol and channels, which its profiler plugin reports, to the collective
//! call that it was made for.
//!
//! NCCL reports after the launch: on the calling thread, or for a non-blocking communicator on a thread of its own.
//! NCCL reorders the calls of a group, so a report is paired with its call by op and size, and not by position.

use rangeshim_protocol::{Choice, Dtype, Op};

use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::nccl::Shape;
use crate::ranges;
use crate::state::backend::BatchStage;
use crate::state::choices::AwaitedChoice;
use crate::state::process::Process;
use crate::sync::nonblocking;

/// A collective that NCCL has launched.
pub struct LaunchedCollective {
    pub op: Op,
    pub size: Option<u64>,
    /// The element type, which NCCL reports only for a reduction.
    pub dtype: Option<Dtype>,
    pub shape: Shape,
    pub choice: Choice,
}

/// Notes that `call` is about to be enqueued, and that we want to hear which algorithm NCCL chooses for it.
pub fn expect(call: AwaitedChoice) {
    call.comm.rank.process.choices.with_awaited(|awaited| {
        // Give up on the algorithms that NCCL has not reported for this communicator's earlier calls, if the NCCL
        // function that launched those calls has returned (their `thread` is then `None`). NCCL accepts a new call only
        // once it has launched the earlier ones, so those reports will never come.
        awaited.retain(|earlier| earlier.thread.is_some() || !std::ptr::eq(earlier.comm, call.comm));
        awaited.push(call);
    });
}

/// Runs before NCCL launches this thread's calls. If only some of a rank's calls in that launch are waiting for NCCL to
/// report their algorithm, they all stop waiting, since the report for one of the other calls could be mistaken for
/// theirs.
#[inline]
pub fn launching(thread: &Thread, batch: BatchRanks) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    process.choices.with_awaited(|awaited| {
        for slot in batch.slots() {
            let is_own = |call: &AwaitedChoice| call.thread == Some(thread.id()) && call.comm.rank.slot == slot;
            // NCCL's report of a collective's algorithm does not name its call. So unless we await a report for every
            // call of this rank in the launch, one could be attached to the wrong call, and we await none.
            if awaited.iter().filter(|call| is_own(call)).count() as u64 != thread.calls_of(slot) {
                awaited.retain(|call| !is_own(call));
            }
        }
    });
}

/// Stops waiting for NCCL to report the algorithms of this thread's calls, now that the call which launches them has
/// returned. A report may never come: some ways of running a collective tell the profiler plugin nothing.
#[inline]
pub fn launched(thread: &Thread) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    process.choices.with_awaited(|awaited| {
        // On a non-blocking communicator NCCL may still report the algorithm later, from a thread of its own.
        if !nonblocking::is_expected() {
            awaited.retain(|call| call.thread != Some(thread.id()));
        }
        // Any of this thread's calls that still await NCCL's report of their algorithm can now get it only from the
        // thread that NCCL runs for a non-blocking communicator. Clearing their `thread` marks that.
        for call in awaited.iter_mut().filter(|call| call.thread == Some(thread.id())) {
            call.thread = None;
        }
    });
}

/// Handles NCCL's report to our profiler plugin of a collective's algorithm, protocol and channels, by recording them
/// for the job's NCCL call that enqueued the collective. That call is sought among those that are waiting for such a
/// report, oldest first, and the report is dropped if none fits. `describe` parses the report, and runs only if some
/// call is waiting.
pub fn report(describe: impl FnOnce() -> Option<LaunchedCollective>) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    let Some(LaunchedCollective { op, size, dtype, shape, choice }) = describe() else { return };
    // If NCCL reports a collective's algorithm from inside an NCCL call, the collective was enqueued by this thread.
    // Otherwise the report comes from NCCL's own thread for a non-blocking communicator. It may then be about any
    // thread's call, provided that the job has such a communicator.
    let caller = Thread::with(|thread| thread.in_nccl.is_set().then(|| thread.id()));
    // NCCL's report of an algorithm does not name its call. A waiting call fits the report if the two agree in op, in
    // size, in the communicator's size and in this rank's number there. The data type is compared only for a reduction.
    let is_it = |it: &AwaitedChoice| {
        let is_its_thread = if caller.is_some() { it.thread == caller } else { nonblocking::is_expected() };
        is_its_thread
            && (!op.reduces() || it.call.dtype == dtype)
            && (it.call.op, it.call.size, it.comm.known_shape()) == (op, size, Some(shape))
    };
    let found = process.choices.with_awaited(|awaited| {
        let at = awaited.iter().position(is_it)?;
        // NCCL reports the algorithms of one communicator's calls in order, so the report is for the oldest call that
        // fits it. If calls on different communicators fit, nothing tells them apart, and none gets the report.
        let is_certain = awaited.iter().filter(|it| is_it(it)).all(|it| std::ptr::eq(it.comm, awaited[at].comm));
        is_certain.then(|| awaited.remove(at))
    });
    let Some(AwaitedChoice { comm, call, sequence, number, .. }) = found else { return };
    let rank = comm.rank;
    let choice = process.choices.intern(choice);
    // Record NCCL's choice of algorithm in three places: in the call's entry in the rank's journal, in the profiler
    // range if this call opened it, and in the back end that observes calls.
    if let Some(text) = rank.text_id(choice) {
        rank.journal().set_call_choice(number, text);
    }
    ranges::record_choice(rank, &call, sequence, choice);
    Thread::with(|thread| rank.tell_observer(thread, BatchStage::Choice { call: &call, sequence, choice }));
}
