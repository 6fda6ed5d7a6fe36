//! Non-blocking communicators, whose kernels NCCL launches later, on a thread of its own (rule 3).
//!
//! `ncclCommGetAsyncError` tells when that has happened. It also frees memory without a lock, so our
//! polls must never overlap the job's. `Process::probing` sees to that, and is the one lock that is
//! held across a call to NCCL.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::process::{self, Process};
use crate::thread::Thread;
use crate::{comm, guard, nccl, quiet};

/// Whether any launch was ever put off. Until then, nothing needs polling.
static EXPECTED: AtomicBool = AtomicBool::new(false);

pub fn expect() {
    EXPECTED.store(true, Relaxed);
}

/// Waits until NCCL has launched everything, and says whether it has.
pub fn wait(process: &Process, patience: Duration) -> bool {
    quiet::poll(patience, || all_launched(process).then_some(())).is_some()
}

pub fn all_launched(process: &Process) -> bool {
    if !EXPECTED.load(Relaxed) {
        return true;
    }
    // Only trying, so that the job's polls never queue behind us.
    let Some(_no_other_poll) = process.probing.try_write() else { return false };
    let mut used = comm::alive().filter(|(comm, _)| comm.is_used());
    Thread::with(|thread| thread.polling.during(|| used.all(|(comm, handle)| !nccl::is_in_progress(handle, comm.home))))
}

/// A poll by the job, or by NCCL itself. Those may overlap each other, as they could without us.
#[inline(always)]
pub fn poll(mut forward: impl FnMut() -> c_int) -> c_int {
    if process::observing() { in_turn(&mut forward) } else { forward() }
}

fn in_turn(forward: &mut dyn FnMut() -> c_int) -> c_int {
    let process = Process::existing().filter(|_| !Thread::with(|thread| thread.polling.is_set()));
    let _no_probe = process.and_then(|process| guard::contain(|| process.probing.read_recursive()));
    forward()
}
