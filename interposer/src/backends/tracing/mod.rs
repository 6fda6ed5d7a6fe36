//! Traces the process's kernels and copies with CUPTI, and gives way to any other user of it.
//!
//! CUPTI has one set of buffers for a process. A profiler of the job's own would lose its records to us, or be given ours.

mod launches;

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;
use rangeshim_cupti::{Cupti, Successor, Take, Tracer};
use rangeshim_protocol::journal;
use rangeshim_protocol::trace::{self, Trace};

pub use self::launches::around_launch;
use crate::base::profilers;
use crate::base::switches::{self, Reason};
use crate::base::thread::Thread;
use crate::cuda::cupti;

const IN_USE: &str = "the job uses CUPTI itself, as torch.profiler does";

static IS_USED_BY_JOB: AtomicBool = AtomicBool::new(false);
/// Held across the calls that start and stop it.
static TRACER: Mutex<Option<Tracer>> = Mutex::new(None);
/// The process that has taken that lock, if any has. A forked child could find it held for good.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The CUPTI to trace with. Loading one takes long, and starts nothing.
pub fn prepare(given: Option<&Path>) -> Result<&'static Cupti, String> {
    if profilers::under_ncu() || profilers::under_nsys() {
        return Err("the job runs under Nsight, which has CUPTI's records".into());
    }
    if IS_USED_BY_JOB.load(SeqCst) {
        return Err(IN_USE.into());
    }
    cupti::load(given).map_err(|error| error.to_string())
}

/// A stretch of time for which the process is traced, if it can be.
pub struct Recording {
    from: u64,
    started: Result<(), String>,
}

impl Recording {
    /// No stream may be under capture meanwhile, here or in [`Recording::finish`].
    pub fn start(cupti: Result<&'static Cupti, String>) -> Recording {
        Recording { started: cupti.and_then(|cupti| as_our_own(|| start(cupti))), from: journal::now() }
    }

    /// Records no more kernels, unless a launch keeps that from it for now. Says whether [`Recording::finish`] may follow.
    pub fn try_to_end(&self) -> bool {
        TRACER.lock().is_none_or(|tracer| as_our_own(|| launches::remove_kernels(tracer)))
    }

    pub fn finish(self) -> Trace {
        let trace = stop(&mut TRACER.lock());
        self.started.and_then(|()| trace.ok_or(IN_USE.into())).unwrap_or_else(|why| {
            let (format, from, to) = (trace::FORMAT, self.from, journal::now());
            Trace { format, from, to, unavailable: Some(why), ..Trace::default() }
        })
    }
}

/// Someone is about to register buffers with CUPTI. If that is the job, our trace ends, and none follows. Kernels stay
/// turned on only if there is no moment to turn them off. Gives the callback to register in place of the job's `take`, if any.
///
/// # Safety
/// The callbacks must be such as `cuptiActivityRegisterCallbacks` takes.
pub unsafe fn give_way(successor: Successor) -> Option<Take> {
    if Thread::with(|thread| thread.in_driver.is_set()) {
        return None;
    }
    IS_USED_BY_JOB.store(true, SeqCst);
    if OWNER.load(SeqCst) != std::process::id() {
        return None;
    }
    let mut current = TRACER.lock();
    if let Some(tracer) = *current {
        as_our_own(|| launches::remove_kernels(tracer));
    }
    stop(&mut current);
    // SAFETY: the caller vouches for the callbacks.
    Some(as_our_own(|| unsafe { Tracer::hand_over(successor) }))
}

fn start(cupti: &'static Cupti) -> Result<(), String> {
    OWNER.store(std::process::id(), SeqCst);
    let mut current = TRACER.lock();
    if IS_USED_BY_JOB.load(SeqCst) {
        return Err(IN_USE.into());
    }
    switches::watch_launches(Reason::Tracing);
    let tracer = Tracer::start(cupti).map_err(|error| error.to_string());
    let tracer = *current.insert(tracer.inspect_err(|_| switches::unwatch_launches(Reason::Tracing))?);
    launches::begin(tracer)
}

fn stop(current: &mut Option<Tracer>) -> Option<Trace> {
    let tracer = current.take()?;
    let mut trace = as_our_own(|| tracer.stop());
    switches::unwatch_launches(Reason::Tracing);
    launches::end(&mut trace);
    Some(trace)
}

fn as_our_own<T>(work: impl FnOnce() -> T) -> T {
    Thread::with(|thread| thread.in_driver.during(work))
}
