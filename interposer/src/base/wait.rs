//! Bounded waits. Nothing in the library waits without a limit for the job or for the GPU.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::base::guard;

/// Tries `attempt` until it gives something, or `timeout` has passed. It is tried at least once.
pub fn poll<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match (attempt(), start.elapsed()) {
            (None, waited) if waited < timeout => {
                // Short at first, because the wait before a stop is inside the range.
                std::thread::sleep((waited / 16).clamp(Duration::from_micros(10), Duration::from_millis(2)));
            }
            (outcome, _) => return outcome,
        }
    }
}

/// Waits until `holds` is true or `timeout` has passed, and says which.
pub fn until(timeout: Duration, mut holds: impl FnMut() -> bool) -> bool {
    poll(timeout, || holds().then_some(())).is_some()
}

/// Adds one to `inside` at a moment when it is not `barred`, or else once `timeout` has passed.
///
/// A thread counts itself before it looks at the bar. Whoever sets the bar looks at the count only
/// after that, so at least one of them sees the other.
#[inline]
pub fn enter_unless(inside: &AtomicUsize, timeout: Duration, barred: impl Fn() -> bool) {
    let try_enter = || {
        inside.fetch_add(1, SeqCst);
        let barred = barred();
        if barred {
            inside.fetch_sub(1, SeqCst);
        }
        !barred
    };
    if !try_enter() && guard::contain(|| until(timeout, try_enter)) != Some(true) {
        inside.fetch_add(1, SeqCst);
    }
}
