//! Asks the driver, from one of our own threads, whether some of the job's streams have work left.

use std::sync::atomic::Ordering::SeqCst;

use crate::base::thread::Thread;
use crate::cuda::driver::{Driver, Stream};
use crate::state::process::Process;
use crate::state::streams::StreamSet;
use crate::sync::capture;

/// Whether all of `streams` are idle. Returns `None` if asking could harm the job, or if none is busy and one cannot be
/// asked.
pub fn are_idle(process: &Process, streams: &StreamSet) -> Option<bool> {
    let driver = Driver::get()?;
    let _no_capture = capture::exclude()?;
    // While we hold `pause_lock`, the job's threads wait before they end a stream, a context or the process.
    let _nothing_ends = process.pause_lock.try_write()?;
    let mut answer = Some(true);
    for place in streams.all() {
        // A stream must not be queried while the job destroys a context, exits or captures a stream. The job's threads
        // wait for our locks before those, but only for a limited time, so all three are checked before each query.
        if process.contexts_ending.load(SeqCst) != 0 || process.is_exiting.load(SeqCst) || capture::has_overtaken() {
            return None;
        }
        // A per-thread default stream can be queried only by its own thread.
        if place.stream == Stream::PER_THREAD {
            answer = None;
        } else if !Thread::with(|thread| thread.in_driver.during(|| driver.is_idle(place))) {
            return Some(false);
        }
    }
    answer
}
