//! Joins what NCCL's profiler plugin tells of a collective to the call that made it.
//!
//! NCCL tells it after the launch: on the calling thread, or for a non-blocking communicator on one of its own. It
//! sorts the calls of a group, so they are known by their op and size.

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
        // NCCL takes a call only once it has launched the communicator's earlier ones.
        awaited.retain(|earlier| earlier.thread.is_some() || !std::ptr::eq(earlier.comm, call.comm));
        awaited.push(call);
    });
}

/// Prepares for the launch of this thread's calls. If only some of a rank's calls await NCCL's choice, none gets one,
/// since the choice for another call could be taken for theirs.
#[inline]
pub fn launching(thread: &Thread, batch: BatchRanks) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    process.choices.with_awaited(|awaited| {
        for slot in batch.slots() {
            let is_own = |call: &AwaitedChoice| call.thread == Some(thread.id()) && call.comm.rank.slot == slot;
            if awaited.iter().filter(|call| is_own(call)).count() as u64 != thread.calls_of(slot) {
                awaited.retain(|call| !is_own(call));
            }
        }
    });
}

/// Stops waiting for NCCL's choices once the launch of this thread's calls has returned. Some ways of running a
/// collective tell the plugin nothing.
#[inline]
pub fn launched(thread: &Thread) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    process.choices.with_awaited(|awaited| {
        // On a non-blocking communicator the choice may still come, from a thread of NCCL's own.
        if !nonblocking::is_expected() {
            awaited.retain(|call| call.thread != Some(thread.id()));
        }
        for call in awaited.iter_mut().filter(|call| call.thread == Some(thread.id())) {
            call.thread = None;
        }
    });
}

/// Handles the plugin's report of a collective: finds the call that made it, and records NCCL's choice for that call.
/// `describe` runs only if some call awaits a choice.
pub fn report(describe: impl FnOnce() -> Option<LaunchedCollective>) {
    let Some(process) = Process::existing().filter(|process| process.choices.has_awaited()) else { return };
    let Some(LaunchedCollective { op, size, dtype, shape, choice }) = describe() else { return };
    let caller = Thread::with(|thread| thread.in_nccl.is_set().then(|| thread.id()));
    let is_it = |it: &AwaitedChoice| {
        let is_its_thread = if caller.is_some() { it.thread == caller } else { nonblocking::is_expected() };
        is_its_thread
            && (!op.reduces() || it.call.dtype == dtype)
            && (it.call.op, it.call.size, it.comm.known_shape()) == (op, size, Some(shape))
    };
    let found = process.choices.with_awaited(|awaited| {
        let at = awaited.iter().position(is_it)?;
        // Equal calls on two communicators of one shape cannot be told apart.
        let is_certain = awaited.iter().filter(|it| is_it(it)).all(|it| std::ptr::eq(it.comm, awaited[at].comm));
        is_certain.then(|| awaited.remove(at))
    });
    let Some(AwaitedChoice { comm, call, sequence, number, .. }) = found else { return };
    let rank = comm.rank;
    let choice = process.choices.intern(choice);
    if let Some(text) = rank.text_id(choice) {
        rank.journal().set_call_choice(number, text);
    }
    ranges::record_choice(rank, &call, sequence, choice);
    Thread::with(|thread| rank.tell_observer(thread, BatchStage::Choice { call: &call, sequence, choice }));
}
