//! Finds a moment at which the profiler can start or stop without a deadlock (rule 8 in `docs/architecture.md`).
//!
//! Starting and stopping both wait for the whole GPU, in every context. That never ends if a kernel there needs the
//! waiting thread to go on. So we wait first, by polling and for a bounded time, until every stream that has
//! communicated is idle and all other work so far has ended. A process-wide flag, the gate, keeps other threads from
//! launching more NCCL work until we are done:
//!
//! ```text
//! our thread    closes the gate, finds work running, opens it  closes it, finds all idle, starts profiling, opens it
//! other thread                                 launches, leaves          waits at the gate ............... launches
//! ```

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::base::thread::Thread;
use crate::base::{guard, wait};
use crate::cuda::driver::Driver;
use crate::state::comm::{self, Comm};
use crate::state::process::Process;
use crate::sync::{capture, gpu_work, nonblocking};

static CLOSED: AtomicBool = AtomicBool::new(false);
/// How many threads are inside a call that launches NCCL work. Threads that came through `try_enter_fast` are counted
/// in their communicator's `inside_gate` instead, so that they share no cache line.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// A thread that wants to launch NCCL work waits at most this long for a profiler's start or stop. It then takes the
/// profiler to be stuck, and launches anyway.
const GATE_TIMEOUT: Duration = Duration::from_secs(60);

/// Even a try that may not wait for NCCL's work gives the GPU this long for its other work.
const LEAST_WAIT_FOR_OTHER_WORK: Duration = Duration::from_millis(50);

pub fn reset_after_fork() {
    CLOSED.store(false, Relaxed);
    INSIDE.store(0, Relaxed);
}

/// While this guard lives, no thread begins a call that launches NCCL work.
pub struct GateClosed(());

impl Drop for GateClosed {
    fn drop(&mut self) {
        CLOSED.store(false, SeqCst);
    }
}

/// Closes the gate, which stops threads from beginning calls that launch NCCL work. Returns `None` if another thread
/// has closed it. Threads that had entered earlier may still be launching.
pub fn close() -> Option<GateClosed> {
    (!CLOSED.swap(true, SeqCst)).then(|| GateClosed(()))
}

/// Closes the gate, which blocks new NCCL launches, at a moment when no NCCL work is running, if one comes within
/// `timeout`. The gate is reopened between tries, because the running work may need a launch from another thread.
pub fn close_when_idle(process: &Process, timeout: Duration) -> Option<GateClosed> {
    let began = Instant::now();
    wait::poll(timeout, || {
        // Another thread has timed out waiting for us, and has begun a stream capture. Querying a stream that is being
        // captured would break the capture, so no stream is queried in this try.
        if capture::has_overtaken() {
            return None;
        }
        let closed = close()?;
        // Keep new NCCL launches blocked, by returning the guard `closed`, only if no NCCL work is left: no thread is
        // inside a launching call, no non-blocking communicator has a launch to come, and NCCL's streams are idle.
        // Otherwise the guard is dropped, and launches go on until the next try.
        let is_idle = is_empty() && nonblocking::all_launched(process) && streams_are_idle(process);
        // Each try gives the other work as long as all earlier tries took, so that a long queue gets time to drain.
        let patience = began.elapsed().min(timeout.saturating_sub(began.elapsed())).max(LEAST_WAIT_FOR_OTHER_WORK);
        (is_idle && other_work_ends(process, patience)).then_some(closed)
    })
}

/// Whether the work that is now on any stream ends within `patience`. A kernel that we do not know may wait for peers
/// too. If the driver cannot tell, the work is taken to end.
fn other_work_ends(process: &Process, patience: Duration) -> bool {
    let Some(driver) = Driver::get() else { return false };
    let ends = |context| gpu_work::await_end(driver, context, |has_ended| wait::until(patience, has_ended));
    gpu_work::contexts_of(process, driver).into_iter().all(|context| ends(context) != Some(false))
}

/// Whether a stream that has communicated has work left, or cannot be asked now.
pub fn is_communicating(process: &Process) -> bool {
    capture::has_overtaken() || !is_empty() || !streams_are_idle(process)
}

/// Whether no thread is inside a call that launches NCCL work.
pub fn is_empty() -> bool {
    INSIDE.load(SeqCst) == 0 && comm::alive().all(|(comm, _)| comm.inside_gate.load(SeqCst) == 0)
}

/// Whether every CUDA stream on which a rank of this process has run NCCL work is idle. The answer is false if the
/// streams cannot be queried now.
fn streams_are_idle(process: &Process) -> bool {
    let Some(driver) = Driver::get() else { return false };
    let Some(_no_stream_ends) = process.lock_queries() else { return false };
    process.ranks().flat_map(|rank| rank.streams.all()).all(|stream| driver.is_idle(stream))
}

/// While this guard lives, its thread counts as being inside a call that launches NCCL work.
pub struct InsideGate<'a>(&'a AtomicUsize);

impl Drop for InsideGate<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Counts this thread as launching NCCL work on `comm`, or returns `None` if launches are blocked because a profiler is
/// starting or stopping. The caller must not open a profiler range while it holds the guard.
#[inline(always)]
pub fn try_enter_fast(comm: &Comm) -> Option<InsideGate<'_>> {
    try_enter_counted_by(&comm.inside_gate)
}

/// Counts this thread as launching an NCCL group, or returns `None` if launches are blocked because a profiler is
/// starting or stopping. The caller must not open a profiler range while it holds the guard.
#[inline(always)]
pub fn try_enter() -> Option<InsideGate<'static>> {
    try_enter_counted_by(&INSIDE)
}

/// Adds this thread to `count`, a count of launching threads, unless NCCL launches are blocked (`CLOSED`). This thread
/// raises the count before it reads `CLOSED`, and a blocking thread sets `CLOSED` before it reads the count, so at
/// least one sees the other.
#[inline(always)]
fn try_enter_counted_by(count: &AtomicUsize) -> Option<InsideGate<'_>> {
    count.fetch_add(1, SeqCst);
    let inside = InsideGate(count);
    if CLOSED.load(SeqCst) { None } else { Some(inside) }
}

/// Waits until no profiler's start or stop is blocking NCCL launches, and runs `launch` with this thread counted as
/// launching.
#[inline]
pub fn pass<T>(thread: &Thread, launch: impl FnOnce() -> T) -> T {
    let _inside = enter();
    thread.inside_gate.during(launch)
}

/// Waits until no profiler's start or stop is blocking NCCL launches, and counts this thread as launching NCCL work. No
/// thread checks whether the CUDA streams are idle, to start or stop a profiler, while any thread is counted so.
#[inline]
pub fn enter() -> InsideGate<'static> {
    wait::enter_unless(&INSIDE, GATE_TIMEOUT, || CLOSED.load(SeqCst));
    InsideGate(&INSIDE)
}

/// Runs `work` with this thread not counted as launching NCCL work. `work` may wait until no thread is launching, to
/// start a profiler, and would otherwise wait for itself.
pub fn outside_gate(thread: &Thread, work: impl FnOnce()) {
    let was_inside = thread.inside_gate.is_set();
    // If this thread is counted in `INSIDE`, the number of threads that are launching NCCL work, take it out.
    INSIDE.fetch_sub(was_inside.into(), SeqCst);
    guard::contain(work);
    if was_inside {
        // Count this thread as launching NCCL work again. The new guard is leaked, because the thread still holds its
        // original guard, further up the stack in `pass`, and only one of the two may lower the count.
        std::mem::forget(enter());
    }
}
