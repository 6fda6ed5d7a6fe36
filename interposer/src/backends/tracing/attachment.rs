//! Attaches CUPTI to the process and detaches it, each at a standstill: a moment at which the GPU is idle and all
//! launches are held back. If the job begins to use CUPTI itself, we detach and leave CUPTI to the job.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rangeshim_cupti::{ActivityApi, Tracer};
use rangeshim_protocol::trace::Trace;

use super::launches;
use super::search::StandstillSearch;
use super::untraced::Untraced;
use crate::base::log::{self, warn_once};
use crate::base::thread::Thread;
use crate::base::{clock, switches, wait};
use crate::cuda::cupti::TracingLease;
use crate::cuda::driver::Driver;
use crate::loader::dlsym;
use crate::state::comm;
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::sync::standstill::{self, NoStandstill, Standstill};

/// The job's own profiler is kept waiting for at most this long, while we detach CUPTI.
const GIVING_WAY: Duration = Duration::from_secs(10);
/// Once all kernels have ended, copies that are still under way get this long to end.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);
/// An exiting process waits only this long for its GPU to be idle, since a kernel may be waiting for ranks that are
/// gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Our attachment to CUPTI, if there is one. The lock is held across calls to CUPTI, and the job's threads wait for it
/// only for a bounded time.
static ATTACHMENT: Mutex<Option<Attachment>> = Mutex::new(None);
/// The id of the process while CUPTI is attached to it or about to be, and otherwise 0. A forked child has another id.
static ATTACHED_TO: AtomicU32 = AtomicU32::new(0);
/// The machine's uptime at the job's own first use of CUPTI, or 0 before that.
static FIRST_USE_BY_JOB: AtomicU64 = AtomicU64::new(0);

struct Attachment {
    tracer: Tracer,
    step: Duration,
    /// The search for an idle moment at which to detach CUPTI, once that search has begun.
    search: Option<StandstillSearch>,
    /// Set once `explain` no longer wants this trace, so that CUPTI only waits to be detached.
    is_left_over: bool,
    _lease: TracingLease,
}

/// Locks `ATTACHMENT` for the background thread, but first waits for the dynamic loader's lock to be free. CUPTI takes
/// the loader's lock as it attaches and detaches. A thread that holds the loader's lock may be waiting in [`give_way`],
/// and would deadlock with us if we held `ATTACHMENT` meanwhile.
fn lock_attachment() -> MutexGuard<'static, Option<Attachment>> {
    dlsym::await_loader();
    ATTACHMENT.lock()
}

pub fn is_used_by_job() -> bool {
    FIRST_USE_BY_JOB.load(SeqCst) != 0
}

/// Returns how much longer the job's own profiler will wait for us to detach, or `None` if the job does not use CUPTI.
fn time_left_to_give_way() -> Option<Duration> {
    let first_use = Some(FIRST_USE_BY_JOB.load(SeqCst)).filter(|time| *time != 0)?;
    Some(GIVING_WAY.saturating_sub(Duration::from_nanos(clock::uptime().saturating_sub(first_use))))
}

/// Makes the schedule of tries to find the GPU idle, for attaching or detaching CUPTI. `step` is about how long a
/// training step takes. The long first try is skipped if a kernel may be waiting for a launch that the try holds back,
/// as in a process with several ranks, or with sends and receives.
pub fn new_search(process: &Process, step: Duration) -> StandstillSearch {
    let may_wait_for_a_later_launch =
        process.has_several_ranks() || comm::alive().any(|(comm, _)| comm.has_transfers());
    StandstillSearch::new(step, process.world_size(), may_wait_for_a_later_launch, Instant::now())
}

/// Makes one try to attach CUPTI and begin a trace, if `search`, the schedule of tries, says that one is due. Returns
/// `Some(Ok)` if the trace has begun, `Some(Err)` if it never will, and `None` if the caller must call again. Only
/// detaching needs an idle GPU, but this waits for one too, so that CUPTI is never attached to a job from which it
/// could not be detached.
pub fn try_attach(process: &Process, api: ActivityApi, search: &mut StandstillSearch) -> Option<Result<(), Untraced>> {
    if is_used_by_job() {
        return Some(Err(Untraced::JobUsesCupti));
    }
    let mut slot = lock_attachment();
    if !search.is_due(Instant::now()) {
        return None;
    }
    // Traces and GPU counters cannot use CUPTI at the same time. This guard is refused while a rank of this process is
    // collecting counters.
    let lease = TracingLease::take()?;
    // A standstill is a moment at which the GPU is idle and the job's launches are held back. To reach one, our hooks
    // must track each launch from now on.
    standstill::begin_counting_launches();
    let outcome = match try_for_standstill(process, search) {
        Ok(standstill) => Some(as_our_own(|| attach(&mut slot, &standstill, api, lease, search.step()))),
        Err(NoStandstill::OldDriver) => Some(Err(Untraced::OldDriver)),
        // This try found no moment with the GPU idle, which attaching CUPTI requires. The caller tries again later, and
        // the trace is given up only after 64 failed tries.
        Err(_) => search.has_failed_a_round().then_some(Err(Untraced::NoStandstill)),
    };
    // CUPTI is not attached, so the hooks can stop tracking launches.
    if slot.is_none() {
        note_detached();
    }
    outcome
}

/// Attaches CUPTI and starts its activity records, unless the job has begun to use CUPTI itself. The `Standstill`
/// proves that the GPU is idle and that launches are held back.
fn attach(
    slot: &mut Option<Attachment>,
    _: &Standstill,
    api: ActivityApi,
    lease: TracingLease,
    step: Duration,
) -> Result<(), Untraced> {
    // The job may begin to use CUPTI while we attach. We set `ATTACHED_TO` and then read `FIRST_USE_BY_JOB`, and the
    // job's thread does the reverse in `give_way`, so at least one of the two notices the other.
    ATTACHED_TO.store(std::process::id(), SeqCst);
    if is_used_by_job() {
        return Err(Untraced::JobUsesCupti);
    }
    let tracer = Tracer::attach(api)?;
    let started = tracer.start();
    // The attachment is stored even if CUPTI's activity records failed to start, since CUPTI must still be detached.
    // `is_left_over` makes the background thread do that.
    *slot = Some(Attachment { tracer, step, search: None, is_left_over: started.is_err(), _lease: lease });
    // Our own log of the job's launches begins too, with the time of day that is the trace's time 0.
    launches::begin(api, started?);
    log::debug(format_args!("CUPTI is attached"));
    Ok(())
}

/// Makes one try to detach CUPTI and end the trace, unless the last try was too recent. Returns the trace or the reason
/// for having none, or `None` if the caller must call again.
pub fn try_detach(process: &Process) -> Option<Result<Trace, Untraced>> {
    let mut slot = lock_attachment();
    // If our attachment to CUPTI (`slot`) is gone already, the job must have begun to use CUPTI itself.
    if slot.is_none() {
        return Some(Err(Untraced::JobUsesCupti));
    }
    if let Some(trace) = detach_if_due(process, &mut slot) {
        return Some(Ok(trace));
    }
    // Detaching CUPTI needs an idle GPU, and has not succeeded yet. `None` makes the caller try again, until 64 tries
    // have failed. The trace is then given up, and `detach_if_unwanted` goes on trying to detach.
    let attachment = slot.as_mut().filter(|it| it.search.as_ref().is_some_and(StandstillSearch::has_failed_a_round))?;
    attachment.is_left_over = true;
    attachment.tracer.discard_records();
    launches::end();
    log::warn(format_args!(
        "the GPU has not been idle since explain's kernel trace ended, so CUPTI stays attached, and slows launches, \
         until the GPU is next idle"
    ));
    Some(Err(Untraced::NoStandstill))
}

/// Ends the trace of a process that is exiting, with a single try.
pub fn detach_at_exit(process: &Process) -> Result<Trace, Untraced> {
    // If we are no longer attached to CUPTI, or cannot get the lock in time, we assume that the job's own profiler has
    // taken CUPTI over. There is then no trace.
    let mut slot = ATTACHMENT.try_lock_for(EXIT_TIMEOUT).filter(|slot| slot.is_some()).ok_or(Untraced::JobUsesCupti)?;
    let began = Instant::now();
    // CUPTI can be detached only at a standstill: with the job's launches held back and the GPU idle. The wait is
    // short, since a kernel may be waiting for ranks that have exited.
    let standstill = as_our_own(|| Standstill::reach(process, || began.elapsed() < EXIT_TIMEOUT));
    standstill.ok().and_then(|standstill| detach(&mut slot, &standstill)).ok_or(Untraced::ExitedWhileBusy)
}

/// Goes on trying to detach CUPTI, if `explain` no longer needs the trace or the job wants to use CUPTI itself. Returns
/// whether CUPTI is still attached.
pub fn detach_if_unwanted(process: &Process) -> bool {
    // `ATTACHED_TO` is 0 if CUPTI is not attached. In a forked child it has the parent's id, and the attachment is not
    // the child's to end.
    if ATTACHED_TO.load(SeqCst) != std::process::id() {
        return false;
    }
    let mut slot = lock_attachment();
    if slot.as_ref().is_some_and(|attachment| attachment.is_left_over || is_used_by_job()) {
        detach_if_due(process, &mut slot);
    }
    slot.is_some()
}

/// Makes one try to hold the job's launches until the GPU is idle and then detach CUPTI, unless the last try was too
/// recent. Returns the trace if that succeeded.
fn detach_if_due(process: &Process, slot: &mut Option<Attachment>) -> Option<Trace> {
    let Attachment { search, step, .. } = slot.as_mut()?;
    let search = search.get_or_insert_with(|| new_search(process, *step));
    let began = Instant::now();
    if !search.is_due(began) {
        return None;
    }
    let standstill = try_for_standstill(process, search).ok()?;
    let trace = detach(slot, &standstill);
    // If we are still attached to CUPTI, detaching has failed although the GPU was idle. That counts as a failed try,
    // which sets the time of the next.
    if let Some(Attachment { search: Some(search), .. }) = slot {
        search.failed(began, Instant::now());
    }
    trace
}

/// Detaches CUPTI and returns the trace. Returns `None` if a copy is still under way on the GPU.
fn detach(slot: &mut Option<Attachment>, standstill: &Standstill) -> Option<Trace> {
    as_our_own(|| {
        // Flushing CUPTI's records while a thread submits a copy or a memset can crash the job, and the `standstill`
        // holds back only kernel launches. So copies and memsets are now held back too, and those under way are waited
        // for, in the driver and on the GPU.
        let held = slot.as_ref()?.tracer.hold_submissions();
        let began = Instant::now();
        if !held.await_returns(COPY_TIMEOUT) || standstill.await_gpu(|| began.elapsed() < COPY_TIMEOUT).is_err() {
            return None;
        }
        // `_lease` keeps this process's ranks from using CUPTI to collect counters. It is bound to a name so that it is
        // dropped only after CUPTI has been detached.
        let Attachment { tracer, _lease, .. } = slot.take()?;
        // `cuptiFinalize` is called from CUPTI's callback at the exit of a driver call. The closure makes a harmless
        // driver call, only to trigger that callback.
        let (mut trace, outcome) = tracer.detach(held, || _ = Driver::get().map(Driver::current_device));
        if let Err(error) = outcome {
            warn_once!("CUPTI could not be detached, and may go on slowing launches: {error}");
        }
        // Our own log of the job's launching calls is added to CUPTI's records of the GPU's work.
        if let Some(log) = launches::end() {
            trace.calls = log.calls;
            trace.dropped += log.dropped;
        }
        note_detached();
        log::debug(format_args!("CUPTI is detached"));
        Some(trace)
    })
}

fn note_detached() {
    switches::set_tracing(false);
    ATTACHED_TO.store(0, SeqCst);
}

/// Holds the job's threads and waits for the GPU to be idle. The wait lasts as long as `search` allows, and is extended
/// for as long as the GPU goes on finishing timed calls.
fn try_for_standstill(process: &Process, search: &mut StandstillSearch) -> Result<Standstill, NoStandstill> {
    // `progress` reads the CUDA events anew, and lists for each rank how far its GPU has got with its timed NCCL
    // calls. If two such lists differ, the GPU is still working, and so is worth waiting for.
    let progress = || {
        for rank in process.ranks() {
            as_our_own(|| rank.backends.gpu_progress.poll(rank));
        }
        Vec::from_iter(process.ranks().map(Rank::backlog))
    };
    let mut last_progress = progress();
    let began = Instant::now();
    let most_queued = process.ranks().map(|rank| rank.backends.gpu_progress.launches_queued()).max();
    let patience = search.patience(most_queued.unwrap_or(0));
    let mut deadline = began + patience;
    let is_worth_waiting = || {
        if Instant::now() >= deadline {
            let before = std::mem::replace(&mut last_progress, progress());
            if before == last_progress {
                return false;
            }
            deadline = Instant::now() + patience;
        }
        // The wait for an idle GPU, which holds back the job's launches, is given up if the process is exiting, or if
        // the job's own profiler has stopped waiting for us to detach CUPTI.
        !process.is_exiting.load(SeqCst) && time_left_to_give_way().is_none_or(|left| !left.is_zero())
    };
    let outcome = as_our_own(|| Standstill::reach(process, is_worth_waiting));
    if let Err(NoStandstill::GpuIsBusy) = outcome {
        search.failed(began, Instant::now());
    }
    outcome
}

/// Called on a thread of the job that is about to use CUPTI itself: our trace ends if one is under way, and none
/// follows. Returns true if the job's call may go ahead, and false if our background thread is stuck inside CUPTI,
/// where the job's call would be stuck too.
///
/// The background thread does the detaching, while the calling thread waits. That wait is bounded because the caller
/// may be in a library's constructor, and so hold the dynamic loader's lock, which CUPTI needs in order to detach.
pub fn give_way() -> bool {
    // With `in_driver` set, the call to CUPTI is not the job's own, but comes from inside our code or the driver.
    if Thread::with(|thread| thread.in_driver.is_set()) {
        return true;
    }
    // Noting the time of the job's first use of CUPTI tells the background thread to detach, and starts the time limit
    // for that.
    _ = FIRST_USE_BY_JOB.compare_exchange(0, clock::uptime(), SeqCst, SeqCst);
    let time_left = time_left_to_give_way().unwrap_or_default();
    // `ATTACHED_TO` has this process's id until CUPTI is detached.
    if wait::until(time_left, || ATTACHED_TO.load(SeqCst) != std::process::id()) {
        return true;
    }
    // The background thread has not detached CUPTI in time, so our trace is dropped, and the job gets CUPTI still
    // attached. That thread holds this lock across its calls to CUPTI, so a timeout here means that it is stuck in one.
    let Some(mut slot) = ATTACHMENT.try_lock_for(GIVING_WAY / 2) else { return false };
    if let Some(Attachment { tracer, .. }) = slot.take() {
        launches::end();
        as_our_own(|| tracer.abandon());
        note_detached();
        log::warn(format_args!(
            "CUPTI could not be detached in time, so the job's own profiler takes it over from explain"
        ));
    }
    true
}

/// Runs `work` so that our hooks do not mistake the CUDA driver calls in it for calls that the job made.
fn as_our_own<T>(work: impl FnOnce() -> T) -> T {
    Thread::with(|thread| thread.in_driver.during(work))
}
