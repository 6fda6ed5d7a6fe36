//! Supports non-blocking communicators, whose kernels NCCL launches after the call has returned, on a thread of its
//! own. A profiler range must stay open until that launch (rule 3 in `docs/architecture.md`).
//!
//! Polling `ncclCommGetAsyncError` tells when the launch has happened. That function also frees memory without a lock,
//! so our polls must never overlap the job's. We write-lock `Process::query_lock` for ours, and the job's polls
//! read-lock it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::base::thread::Thread;
use crate::base::{guard, switches, wait};
use crate::cuda::nccl::{self, NcclResult};
use crate::loader;
use crate::state::comm::{self, Comm};
use crate::state::process::Process;

/// Whether any NCCL call has returned `ncclInProgress`, as the call that makes a non-blocking communicator does. Until
/// then we never call `ncclCommGetAsyncError`, and the job's calls of it take no lock.
static EXPECTED: AtomicBool = AtomicBool::new(false);

/// How many kernel launches are under way on threads of NCCL's own.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);

/// Whether the job has been told by `ncclCommGetAsyncError` that work is in progress, since this flag was last taken.
static HAS_POLLED_IN_VAIN: AtomicBool = AtomicBool::new(false);

/// Notes that `ncclCommGetAsyncError` has told this thread that work is in progress, on `comm` if we know that. The job
/// is waiting for that work if one of its threads that use NCCL has asked, and not a watchdog, NCCL itself or this
/// library.
pub fn note_poll_in_vain(comm: Option<&Comm>) {
    if Thread::with(|thread| !thread.in_nccl.is_set() && thread.has_used_nccl()) {
        HAS_POLLED_IN_VAIN.store(true, SeqCst);
        comm.inspect(|comm| comm.is_polled_for.store(true, SeqCst));
    }
}

/// Notes that `ncclCommGetAsyncError` has found all work on `comm` done. If the job was polling for that, its wait is
/// over. A thread that still waits for other work says so with its next poll.
pub fn note_work_done(comm: &Comm) {
    if comm.is_polled_for.load(SeqCst) && comm.is_polled_for.swap(false, SeqCst) {
        HAS_POLLED_IN_VAIN.store(false, SeqCst);
        comm.rank.journal().end_pause();
    }
}

/// Whether the job has polled in vain since the last call of this function.
pub fn take_polled_in_vain() -> bool {
    HAS_POLLED_IN_VAIN.swap(false, SeqCst)
}

/// Counts a launch by a thread of NCCL's own, until the result is dropped.
pub fn count_launch() -> impl Drop {
    LAUNCHING.fetch_add(1, SeqCst);
    scopeguard::guard((), |()| _ = LAUNCHING.fetch_sub(1, SeqCst))
}

pub fn is_launching() -> bool {
    LAUNCHING.load(SeqCst) != 0
}

/// Returns the `result` of an NCCL call unchanged. If it is `ncclInProgress`, first notes that the job has a
/// non-blocking communicator.
#[inline]
pub fn note(result: NcclResult) -> NcclResult {
    if result == NcclResult::IN_PROGRESS { expect(result) } else { result }
}

/// Notes that the job has a non-blocking communicator, so that the job's calls of `ncclCommGetAsyncError` pass through
/// our hook from now on. Returns `result`.
#[cold]
#[inline(never)]
fn expect(result: NcclResult) -> NcclResult {
    if !is_expected() {
        EXPECTED.store(true, SeqCst);
        // Our exported NCCL functions cache where they jump, which may be straight to NCCL. Clear those caches.
        loader::close_shortcuts();
    }
    result
}

#[inline]
pub fn is_expected() -> bool {
    EXPECTED.load(SeqCst)
}

/// Waits until no non-blocking communicator has work left to launch. Returns false if `timeout` passed first.
pub fn await_launches(process: &Process, timeout: Duration) -> bool {
    wait::until(timeout, || all_launched(process))
}

/// Whether no non-blocking communicator has work left to launch. The answer is also false if we cannot ask NCCL,
/// because the job's own calls of `ncclCommGetAsyncError` hold the lock that we need.
pub fn all_launched(process: &Process) -> bool {
    // Until some NCCL call has returned `ncclInProgress`, the job is taken to have no non-blocking communicator.
    if !is_expected() {
        return true;
    }
    let Some(_no_other_poll) = process.lock_queries() else { return false };
    // A communicator on which nothing was enqueued has nothing to launch, though its set-up may be in progress.
    let mut used = comm::alive().filter(|(comm, _)| comm.is_used());
    // Ask NCCL about each communicator with `ncclCommGetAsyncError`. `polling` tells our hook on that function not to
    // take `query_lock`, which this thread already holds.
    Thread::with(|thread| {
        thread.polling.during(|| used.all(|(comm, handle)| !nccl::is_in_progress(handle, comm.nccl_address)))
    })
}

/// Forwards a call of `ncclCommGetAsyncError` by the job or by NCCL itself. Such calls may overlap each other, but not
/// this library's own calls of that function.
#[inline(always)]
pub fn poll(mut forward: impl FnMut() -> NcclResult) -> NcclResult {
    if is_expected() && switches::observing() { in_turn(&mut forward) } else { forward() }
}

/// Forwards a call of `ncclCommGetAsyncError` with `Process::query_lock` locked for reading, unless the call is this
/// library's own, whose thread already holds the write lock. NCCL frees memory in that call without a lock, so our own
/// calls must never overlap the job's.
fn in_turn(forward: &mut dyn FnMut() -> NcclResult) -> NcclResult {
    let is_our_own_poll = Thread::with(|thread| thread.polling.is_set());
    let process = if is_our_own_poll { None } else { Process::existing() };
    let _no_query = process.and_then(|process| guard::contain(|| process.query_lock.read_recursive()));
    forward()
}
