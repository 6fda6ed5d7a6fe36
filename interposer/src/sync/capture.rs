//! Keeps profiler starts and stops from overlapping with CUDA stream capture (rule 5 in `docs/architecture.md`).
//!
//! Starting or stopping a profiler synchronises the GPU, and that invalidates a capture on any
//! stream, in any thread. So captures are counted for the whole process.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::base::switches::{self, WatchReason};
use crate::base::{guard, wait};
use crate::cuda::driver::{Driver, Stream};

static CAPTURES: AtomicUsize = AtomicUsize::new(0);
static OVERTAKEN: AtomicBool = AtomicBool::new(false);
static EXCLUSIONS: AtomicUsize = AtomicUsize::new(0);

/// The longest that a thread's begin of a stream capture is delayed while another thread starts or stops the profiler.
const TIMEOUT: Duration = Duration::from_secs(30);

#[inline]
pub fn any() -> bool {
    CAPTURES.load(Relaxed) != 0
}

/// Whether `stream` is being captured, so that work on it goes into a CUDA graph instead of running.
#[inline]
pub fn records(stream: Stream) -> bool {
    any() && Driver::get().is_some_and(|driver| driver.is_capturing(stream))
}

/// While this guard lives, no stream capture is under way and none begins.
pub struct Exclusion(());

/// Keeps stream captures from beginning while the result lives, or returns `None` if a capture is under way. This
/// function and `count_begin` each raise their own count before they read the other's, so at least one of two racing
/// threads sees the other.
pub fn exclude() -> Option<Exclusion> {
    EXCLUSIONS.fetch_add(1, SeqCst);
    // Make the guard before checking for stream captures. If one is under way, the guard is then dropped, which undoes
    // this function's increment of `EXCLUSIONS`.
    let exclusion = Exclusion(());
    (CAPTURES.load(SeqCst) == 0).then_some(exclusion)
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        EXCLUSIONS.fetch_sub(1, SeqCst);
    }
}

/// Counts a stream capture that is about to begin, and makes its thread wait while a profiler starts or stops.
pub fn count_begin() {
    // Turn on the hooks of kernel launches, which record the kernels that are captured into the graph.
    switches::watch_launches(WatchReason::Capturing);
    CAPTURES.fetch_add(1, SeqCst);
    // Wait until no thread is starting or stopping a profiler, or otherwise forbidding stream capture (`EXCLUSIONS`).
    // On a timeout the capture begins anyway, and `OVERTAKEN` tells those threads to query no stream, since a query
    // would break the capture.
    if guard::contain(|| wait::until(TIMEOUT, || EXCLUSIONS.load(SeqCst) == 0)) == Some(false) {
        OVERTAKEN.store(true, SeqCst);
    }
}

/// Whether a stream capture has given up waiting for a profiler's start or stop, and is now under way although an
/// [`Exclusion`] guard forbids it.
pub fn has_overtaken() -> bool {
    OVERTAKEN.load(SeqCst)
}

/// Counts a capture as over, and returns whether no other capture is under way.
pub fn count_end() -> bool {
    // Lower the count of running stream captures, unless it is 0 because we did not see this capture begin.
    let Ok(before) = CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) else { return false };
    switches::unwatch_launches(WatchReason::Capturing);
    let was_last = before == 1;
    // `OVERTAKEN` is set when a stream capture times out waiting for a profiler's start or stop, and begins anyway. We
    // do not track which capture that was, so the flag is cleared only when no capture is left.
    OVERTAKEN.fetch_and(!was_last, SeqCst);
    was_last
}

/// Resets the state of stream capture in a forked child, which has none of its parent's captures or other threads.
pub fn reset_after_fork() {
    CAPTURES.store(0, Relaxed);
    OVERTAKEN.store(false, Relaxed);
    EXCLUSIONS.store(0, Relaxed);
}
