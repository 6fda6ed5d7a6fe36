//! Brings the process to a standstill: its GPUs are idle and its kernel launches are blocked. Only then can CUPTI be
//! attached or detached. No thread is blocked inside NCCL's launches, and no stream capture may be under way. These are
//! rules 8, 4 and 5 in `docs/architecture.md`.
//!
//! Detaching waits for the whole GPU, without a limit. That never ends if a kernel there needs a launch from one of the
//! job's threads, which CUPTI blocks meanwhile. So we do the waiting first, by polling, and let the job go on if it
//! takes too long. Unlike `gate::close_when_idle`, this blocks every launch, and so
//! works when the host is always ahead of its GPU.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::base::{clock, switches, wait};
use crate::cuda::driver::{Context, Driver};
use crate::state::process::Process;
use crate::sync::capture::{self, Exclusion};
use crate::sync::gate::{self, GateClosed};
use crate::sync::{gpu_work, nonblocking};

static LAUNCHES_HELD: AtomicBool = AtomicBool::new(false);
/// How many threads are inside the launch of a kernel or a graph. They are counted while `switches::tracing` is on.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);
/// Until the machine's uptime reaches this value, a kernel launch that began before we started to count launches may
/// still be under way. The job's next launch is taken as the sign that any such launch has returned, and sets this to
/// 0.
static UNCOUNTED_UNTIL: AtomicU64 = AtomicU64::new(0);

/// How long we allow for a kernel launch to return, if it began before we started to count the launches under way.
const UNCOUNTED_LAUNCH: Duration = Duration::from_millis(100);
/// No wait for an idle GPU is longer than this. A thread that wants to begin a stream capture is blocked during the
/// wait, but only for a limited time, which must not run out first.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// A kernel launch that we block in order to attach or detach CUPTI goes on after this long, on the assumption that the
/// blocking thread is stuck.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub fn reset_after_fork() {
    LAUNCHES_HELD.store(false, Relaxed);
    LAUNCHING.store(0, Relaxed);
}

/// Makes each later kernel or graph launch pass through [`enter_launch`], so that [`Standstill::reach`] can block new
/// launches and wait for those under way to return.
pub fn begin_counting_launches() {
    UNCOUNTED_UNTIL.store(clock::uptime() + UNCOUNTED_LAUNCH.as_nanos() as u64, Relaxed);
    switches::set_tracing(true);
}

/// Waits while kernel launches are blocked for attaching or detaching CUPTI, and then counts this thread's launch as
/// under way until the result is dropped.
pub fn enter_launch() -> impl Drop {
    UNCOUNTED_UNTIL.store(0, Relaxed);
    wait::enter_unless(&LAUNCHING, LONGEST_HOLD, || LAUNCHES_HELD.load(SeqCst));
    scopeguard::guard((), |()| _ = LAUNCHING.fetch_sub(1, SeqCst))
}

struct LaunchesHeld;

impl Drop for LaunchesHeld {
    fn drop(&mut self) {
        LAUNCHES_HELD.store(false, SeqCst);
    }
}

pub enum NoStandstill {
    /// A stream capture is under way, or a profiler range is opening or closing, so we did not try to block the job's
    /// threads.
    NotNow,
    /// The job's launches were blocked, but the GPU did not finish its work in time.
    GpuIsBusy,
    /// The driver is older than CUDA 12.5, and so cannot tell when a context is idle.
    OldDriver,
}

/// While this guard lives, the GPU has no kernel of this process to run, no thread launches a kernel, and no capture
/// begins.
pub struct Standstill {
    driver: &'static Driver,
    contexts: Vec<Context>,
    _launches: LaunchesHeld,
    _gate: GateClosed,
    _no_capture: Exclusion,
}

impl Standstill {
    /// Brings the GPU to a standstill, which lasts while the result lives: blocks stream captures, then NCCL calls,
    /// then all kernel launches, and waits until the GPU is idle. On any error the job's threads go on again:
    ///
    /// - `OldDriver`: there is no driver that can tell when all work in a context has ended (`can_mark_contexts`).
    /// - `NotNow`: a capture is under way, or another thread is already blocking NCCL calls.
    /// - `GpuIsBusy`: a wait failed, as when `is_worth_waiting` returned false or `LONGEST_WAIT` passed.
    pub fn reach(process: &Process, mut is_worth_waiting: impl FnMut() -> bool) -> Result<Standstill, NoStandstill> {
        let driver = Driver::get().filter(|driver| driver.can_mark_contexts()).ok_or(NoStandstill::OldDriver)?;
        let no_capture = capture::exclude().ok_or(NoStandstill::NotNow)?;
        // Block the job's threads from beginning NCCL calls that launch GPU work. Only one thread at a time may block
        // them, so this fails if another already does.
        let closed = gate::close().ok_or(NoStandstill::NotNow)?;
        let began = std::time::Instant::now();
        let mut is_worth_waiting = || began.elapsed() < LONGEST_WAIT && is_worth_waiting();

        // Before we block all kernel launches, wait until NCCL has launched the kernels of every call made so far.
        // Otherwise a running kernel could wait for ever for an NCCL kernel whose launch we block.
        wait_for(|| gate::is_empty() && nonblocking::all_launched(process), &mut is_worth_waiting)?;
        LAUNCHES_HELD.store(true, SeqCst);
        // Dropping this guard unblocks the job's kernel launches, also if we return early with an error.
        let launches = LaunchesHeld;
        // Wait for the threads that were already inside a kernel launch to return from it.
        wait_for(|| LAUNCHING.load(SeqCst) == 0, &mut is_worth_waiting)?;

        let contexts = gpu_work::contexts_of(process, driver);
        let standstill = Standstill { driver, contexts, _launches: launches, _gate: closed, _no_capture: no_capture };
        standstill.await_gpu(&mut is_worth_waiting)?;
        // We track the kernel launches under way only since `begin_counting_launches`. An earlier launch may have been
        // stuck in the driver behind a full launch queue. The GPU has now emptied that queue, so give such a launch a
        // short time to return. Then wait for the GPU again, so that its kernel has ended too.
        wait::until(UNCOUNTED_LAUNCH, || clock::uptime() >= UNCOUNTED_UNTIL.load(Relaxed));
        standstill.await_gpu(&mut is_worth_waiting)?;
        Ok(standstill)
    }

    /// Waits for all GPU work that has been submitted so far. Only kernel launches are blocked, so the job may have
    /// submitted new memory copies since the last wait.
    pub fn await_gpu(&self, mut is_worth_waiting: impl FnMut() -> bool) -> Result<(), NoStandstill> {
        for &context in &self.contexts {
            let wait = |has_ended: &dyn Fn() -> bool| wait_for(has_ended, &mut is_worth_waiting).is_ok();
            if gpu_work::await_end(self.driver, context, wait) != Some(true) {
                return Err(NoStandstill::GpuIsBusy);
            }
        }
        Ok(())
    }
}

/// Polls until `holds` is true. It fails once `is_worth_waiting` is false.
fn wait_for(mut holds: impl FnMut() -> bool, mut is_worth_waiting: impl FnMut() -> bool) -> Result<(), NoStandstill> {
    let outcome = wait::poll(LONGEST_WAIT, || match holds() {
        true => Some(Ok(())),
        false if is_worth_waiting() => None,
        false => Some(Err(NoStandstill::GpuIsBusy)),
    });
    outcome.unwrap_or(Err(NoStandstill::GpuIsBusy))
}
