//! Asks the driver, from one of our own threads, whether some or all of the job's streams have work left.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::base::thread::Thread;
use crate::base::wait;
use crate::cuda::driver::{Driver, Stream};
use crate::state::process::Process;
use crate::state::streams::StreamSet;
use crate::sync::{capture, gpu_work};

/// An idle GPU passes an event within this time, even if other processes share it.
const EVENT_PASSES_WITHIN: Duration = Duration::from_millis(20);

/// Runs `ask`, which puts questions to the driver, unless that could harm the job now. Meanwhile no stream capture
/// begins, and the job's threads wait before they end a stream, a context or the process.
pub fn while_asking_is_safe<T>(process: &Process, ask: impl FnOnce(&Driver) -> Option<T>) -> Option<T> {
    let driver = Driver::get()?;
    let _no_capture = capture::exclude()?;
    let _nothing_ends = process.pause_lock.try_write()?;
    if !may_ask(process) {
        return None;
    }
    Thread::with(|thread| thread.in_driver.during(|| ask(driver)))
}

/// Whether all of `streams` are idle. Returns `None` if asking could harm the job, or if none is busy and one cannot be
/// asked.
pub fn are_idle(process: &Process, streams: &StreamSet) -> Option<bool> {
    while_asking_is_safe(process, |driver| {
        let mut answer = Some(true);
        for place in streams.all() {
            if !may_ask(process) {
                return None;
            }
            // A per-thread default stream can be queried only by its own thread.
            if place.stream == Stream::PER_THREAD {
                answer = None;
            } else if !driver.is_idle(place) {
                return Some(false);
            }
        }
        answer
    })
}

/// Whether all streams are idle in the context that the first of `streams` belongs to. Returns `None` if asking could
/// harm the job, or if the driver cannot tell.
pub fn is_context_idle(process: &Process, streams: &StreamSet) -> Option<bool> {
    let wait = |has_ended: &dyn Fn() -> bool| wait::until(EVENT_PASSES_WITHIN, has_ended);
    while_asking_is_safe(process, |driver| gpu_work::await_end(driver, streams.contexts().next()?, wait))
}

/// The driver must not be asked while the job destroys a context, exits or captures a stream. The job's threads wait
/// for our locks before those, but only for a limited time, so this is checked before each question.
pub fn may_ask(process: &Process) -> bool {
    process.contexts_ending.load(SeqCst) == 0 && !process.is_exiting.load(SeqCst) && !capture::has_overtaken()
}
