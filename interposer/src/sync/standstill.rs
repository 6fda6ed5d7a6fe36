//! Brings the process's GPU work to a standstill, at which CUPTI can be attached or detached (rules 4, 5 and 8).
//!
//! Detaching waits for the whole GPU, without a limit. That never ends if a kernel there needs a launch from one of the
//! job's threads, which CUPTI blocks meanwhile. So we do the waiting first, by polling, and let the job go on if it
//! takes too long. Unlike `gate::close_when_idle`, this holds every launch and waits for every stream. It therefore also
//! covers kernels that are not NCCL's, and works when the host is always ahead of its GPU.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::base::{clock, switches, wait};
use crate::cuda::driver::{Context, Driver};
use crate::state::process::Process;
use crate::sync::capture::{self, Exclusion};
use crate::sync::gate::{self, GateClosed};
use crate::sync::nonblocking;

static LAUNCHES_HELD: AtomicBool = AtomicBool::new(false);
/// How many threads are inside the launch of a kernel or a graph. They are counted while `switches::tracing` is on.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);
/// A launch that began before launches were counted may be under way until this uptime. The job's next launch is taken
/// as the sign that such a launch has returned, and sets this to 0.
static UNCOUNTED_UNTIL: AtomicU64 = AtomicU64::new(0);

/// How long a launch is given to return, if it began before launches were counted.
const UNCOUNTED_LAUNCH: Duration = Duration::from_millis(100);
/// No wait for an idle GPU is longer than this, so that a stream capture which is held back meanwhile does not time out
/// and begin.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// A launch that is being held goes on after this long, on the assumption that the holding thread is stuck.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub fn reset_after_fork() {
    LAUNCHES_HELD.store(false, Relaxed);
    LAUNCHING.store(0, Relaxed);
}

/// From now on each launch passes through [`enter_launch`], so that a standstill can hold it and wait for it to return.
pub fn begin_counting_launches() {
    UNCOUNTED_UNTIL.store(clock::uptime() + UNCOUNTED_LAUNCH.as_nanos() as u64, Relaxed);
    switches::set_tracing(true);
}

/// Waits while launches are held, and then counts this thread's launch as under way until the result is dropped.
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
    /// A stream capture is under way, or a range is opening or closing. No thread was held.
    NotNow,
    /// Threads were held, and the GPU did not finish its work in time.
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
    /// Stops the job's threads from launching kernels or beginning stream captures, and waits until the GPU is idle. It
    /// gives up, and lets the threads go, once `is_worth_waiting` returns false.
    pub fn reach(process: &Process, mut is_worth_waiting: impl FnMut() -> bool) -> Result<Standstill, NoStandstill> {
        let driver = Driver::get().filter(|driver| driver.can_mark_contexts()).ok_or(NoStandstill::OldDriver)?;
        let no_capture = capture::exclude().ok_or(NoStandstill::NotNow)?;
        let closed = gate::close().ok_or(NoStandstill::NotNow)?;
        let began = std::time::Instant::now();
        let mut is_worth_waiting = || began.elapsed() < LONGEST_WAIT && is_worth_waiting();

        // Launches are held only once NCCL has made all of its own, since NCCL must never wait inside a launch (rule
        // 4).
        wait_for(|| gate::is_empty() && nonblocking::all_launched(process), &mut is_worth_waiting)?;
        LAUNCHES_HELD.store(true, SeqCst);
        let launches = LaunchesHeld;
        wait_for(|| LAUNCHING.load(SeqCst) == 0, &mut is_worth_waiting)?;

        let contexts = contexts_of(process, driver);
        let standstill = Standstill { driver, contexts, _launches: launches, _gate: closed, _no_capture: no_capture };
        standstill.await_gpu(&mut is_worth_waiting)?;
        // A launch that began before launches were counted may have been waiting for room in a full queue. It has room
        // now, so let it return, and then wait for its kernel too.
        wait::until(UNCOUNTED_LAUNCH, || clock::uptime() >= UNCOUNTED_UNTIL.load(Relaxed));
        standstill.await_gpu(&mut is_worth_waiting)?;
        Ok(standstill)
    }

    /// Waits for all GPU work that has been submitted so far. Copies are not held back, so new ones may have come
    /// meanwhile.
    pub fn await_gpu(&self, mut is_worth_waiting: impl FnMut() -> bool) -> Result<(), NoStandstill> {
        let driver = self.driver;
        for &context in &self.contexts {
            driver.within(context, || {
                let mark = driver.mark_all_work(context).ok_or(NoStandstill::GpuIsBusy)?;
                scopeguard::defer!(driver.destroy_event(mark));
                wait_for(|| driver.has_passed(mark), &mut is_worth_waiting)
            })?;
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

/// Returns each GPU's primary context, and any other context in which NCCL has run. The closed gate keeps them from
/// ending.
fn contexts_of(process: &Process, driver: &Driver) -> Vec<Context> {
    let primary = (0..driver.count_devices()).filter_map(|device| driver.primary_context(device));
    let mut contexts: Vec<_> = primary.chain(process.ranks().flat_map(|rank| rank.streams.contexts())).collect();
    contexts.sort_by_key(|context| context.address());
    contexts.dedup();
    contexts
}
