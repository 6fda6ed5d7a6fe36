//! Non-blocking communicators, whose kernels NCCL launches later, on a thread of its own (rule 3).
//!
//! `ncclCommGetAsyncError` tells when that has happened. It also frees memory without a lock, so our
//! polls must never overlap the job's. `Process::query_lock` sees to that, and is the one lock that is
//! held across a call to NCCL.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::nccl;
use crate::hooks;
use crate::state::comm;
use crate::state::process::{self, Process};
use crate::sync::gate;

/// Whether any call has ever returned unfinished, as the one that makes such a communicator does.
/// Until then we never poll, and the job's polls take no lock.
static EXPECTED: AtomicBool = AtomicBool::new(false);

/// Passes on the result of an NCCL call.
#[inline]
pub fn note(result: c_int) -> c_int {
    if result == nccl::IN_PROGRESS { expect(result) } else { result }
}

#[cold]
#[inline(never)]
fn expect(result: c_int) -> c_int {
    if !is_expected() {
        EXPECTED.store(true, SeqCst);
        hooks::close_shortcuts();
    }
    result
}

#[inline]
pub fn is_expected() -> bool {
    EXPECTED.load(SeqCst)
}

/// Waits until NCCL has launched everything, and says whether it has.
pub fn wait(process: &Process, timeout: Duration) -> bool {
    gate::poll(timeout, || all_launched(process).then_some(())).is_some()
}

pub fn all_launched(process: &Process) -> bool {
    if !is_expected() {
        return true;
    }
    let Some(_no_other_poll) = process.lock_queries() else { return false };
    let mut used = comm::alive().filter(|(comm, _)| comm.is_used());
    Thread::with(|thread| {
        thread.polling.during(|| used.all(|(comm, handle)| !nccl::is_in_progress(handle, comm.nccl_address)))
    })
}

/// A poll by the job, or by NCCL itself. Those may overlap each other, as they could without us.
#[inline(always)]
pub fn poll(mut forward: impl FnMut() -> c_int) -> c_int {
    if is_expected() && process::observing() { in_turn(&mut forward) } else { forward() }
}

fn in_turn(forward: &mut dyn FnMut() -> c_int) -> c_int {
    let process = Process::existing().filter(|_| !Thread::with(|thread| thread.polling.is_set()));
    let _no_query = process.and_then(|process| guard::contain(|| process.query_lock.read_recursive()));
    forward()
}
