//! Bounded waits. Nothing in the library waits without a limit for the job or for the GPU.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::base::guard;

/// Calls `attempt` until it returns a value or `timeout` has passed, and sleeps between tries. There is always at least
/// one try.
pub fn poll<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);
    /// Each sleep lasts the time waited so far, divided by this number. Early sleeps must be short, because we also
    /// poll for the GPU just before stopping a profiler, and any oversleep then lengthens the range that it measures.
    const SLEEP_DIVISOR: u32 = 16;
    let start = Instant::now();
    loop {
        let outcome = attempt();
        let waited = start.elapsed();
        if outcome.is_some() || waited >= timeout {
            return outcome;
        }
        std::thread::sleep((waited / SLEEP_DIVISOR).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
    }
}

/// Waits until `holds` returns true, for at most `timeout`. Returns false if the time ran out.
pub fn until(timeout: Duration, mut holds: impl FnMut() -> bool) -> bool {
    poll(timeout, || holds().then_some(())).is_some()
}

/// Adds 1 to the count of threads `inside` as soon as `barred` returns false, or in any case once `timeout` has passed.
///
/// This thread adds itself to the count before it checks `barred`, and backs out if that is true. A thread that bars
/// entry must make `barred` true before it reads the count. So at least one of the two threads sees the other.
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
    // A thread that is still barred after the timeout, or panics while waiting, enters anyway, since the job must not
    // hang. It is still added to `inside`, because the caller always subtracts 1 on leaving.
    if !try_enter() && guard::contain(|| until(timeout, try_enter)) != Some(true) {
        inside.fetch_add(1, SeqCst);
    }
}
