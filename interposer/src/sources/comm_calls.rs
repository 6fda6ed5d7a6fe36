//! Follows the NCCL calls that manage a communicator, such as `ncclCommFinalize`, until their work is done. They launch
//! nothing, so without this record a rank that hangs in one would seem idle.
//!
//! ```text
//! blocking       Inside ──returns──► Done
//! in a group     Inside ──returns──► Deferred ──ncclGroupEnd returns──► Done
//! non-blocking   Inside ──returns──► Deferred ──a poll finds it no longer in progress──► Done
//! ```

use rangeshim_protocol::journal::{CallStage, CommCall, LatestCommCall};

use crate::base::thread::Thread;
use crate::base::{clock, guard};
use crate::cuda::nccl::NcclResult;
use crate::state::comm::{self, Comm};
use crate::state::deferred_calls::{CommRecord, DeferredCall};
use crate::state::process::Process;
use crate::sync::nonblocking;

/// Handles `call` on the communicator `handle`, which stays valid afterwards.
pub fn handle(call: CommCall, handle: usize, forward: impl FnOnce() -> NcclResult) -> NcclResult {
    Thread::with(|thread| match thread.in_nccl.is_set() {
        true => forward(),
        false => follow(call, comm::find(handle), thread, forward),
    })
}

/// Forwards `call`, and shows it in the journal until its work is done. `comm` is `None` if we do not know the
/// communicator.
pub fn follow(
    call: CommCall,
    comm: Option<&'static Comm>,
    thread: &Thread,
    forward: impl FnOnce() -> NcclResult,
) -> NcclResult {
    let Some(comm) = comm else { return nonblocking::note(thread.in_nccl.during(forward)) };
    guard::contain(|| begin(call, comm));
    let result = {
        // A C++ exception or a thread's cancellation also ends the call.
        scopeguard::defer!(comm.rank.journal().advance_comm_call(comm.slot, call, CallStage::Done));
        nonblocking::note(thread.in_nccl.during(forward))
    };
    if is_deferred(thread, result) {
        guard::contain(|| defer(call, comm, None, thread));
    }
    result
}

/// Whether a call that has returned `result` on `thread` has left its work for later.
pub fn is_deferred(thread: &Thread, result: NcclResult) -> bool {
    result == NcclResult::IN_PROGRESS || (result == NcclResult::SUCCESS && thread.group_depth.get() != 0)
}

/// Shows in the journal that a communicator is still being made, by a call that has already returned. `comm` is the
/// parent of a split, and otherwise the new communicator. `relative` is the other of the two, if there is one.
pub fn defer_making(call: CommCall, comm: &'static Comm, relative: Option<&'static Comm>, thread: &Thread) {
    begin(call, comm);
    defer(call, comm, relative, thread);
}

fn begin(call: CommCall, comm: &Comm) {
    let process = comm.rank.process;
    if call.is_teardown() {
        // The job will not ask again about earlier work on this communicator.
        process.deferred_calls.finish(|deferred| deferred.concerns(record_of(comm)));
    }
    let is_held_by_a_graph = call.is_teardown() && process.graphs.has_calls_on(comm);
    let latest = LatestCommCall { call, stage: CallStage::Inside, began_ns: clock::uptime(), is_held_by_a_graph };
    comm.rank.journal().begin_comm_call(comm.slot, latest);
}

fn defer(call: CommCall, comm: &'static Comm, relative: Option<&'static Comm>, thread: &Thread) {
    let is_in_group = thread.group_depth.get() != 0;
    thread.has_deferred_calls.set(is_in_group);
    let in_group_of = is_in_group.then(|| thread.id());
    let deferred = DeferredCall { call, comm: record_of(comm), relative: relative.map(record_of), in_group_of };
    comm.rank.process.deferred_calls.add(deferred);
}

fn record_of(comm: &Comm) -> CommRecord {
    CommRecord { journal: comm.rank.journal(), slot: comm.slot, index: comm.index }
}

/// Notes that the outermost NCCL group of `thread`, which held deferred calls, has ended with `result`.
#[cold]
pub fn group_has_ended(thread: &Thread, result: NcclResult) {
    thread.has_deferred_calls.set(false);
    let Some(process) = Process::existing() else { return };
    guard::contain(|| {
        process.deferred_calls.finish(|deferred| {
            let was_in_the_group = deferred.in_group_of.take_if(|owner| *owner == thread.id()).is_some();
            was_in_the_group && result != NcclResult::IN_PROGRESS
        });
    });
}

/// Notes that `ncclCommGetAsyncError` has given this `state` for the communicator `handle`.
#[inline]
pub fn note_poll(handle: usize, state: NcclResult) {
    if !nonblocking::is_expected() {
        return;
    }
    let comm = comm::find(handle);
    if state == NcclResult::IN_PROGRESS {
        return nonblocking::note_poll_in_vain(comm);
    }
    let Some(comm) = comm else { return };
    if state == NcclResult::SUCCESS {
        nonblocking::note_work_done(comm);
    }
    if comm.rank.process.deferred_calls.has_any() {
        let is_done =
            |deferred: &mut DeferredCall| deferred.in_group_of.is_none() && deferred.concerns(record_of(comm));
        guard::contain(|| comm.rank.process.deferred_calls.finish(is_done));
    }
}
