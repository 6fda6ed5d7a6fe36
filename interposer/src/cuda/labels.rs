//! Pushes and pops NVTX ranges, by which a profiler labels the work of the calling thread.

use std::fmt::Arguments;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::forks;

pub fn push(label: Arguments) {
    static HAS_PUSHED: AtomicBool = AtomicBool::new(false);
    if HAS_PUSHED.load(Relaxed) {
        nvtx::range_push!("{label}");
    } else {
        // At the first push, NVTX loads the profiler's library with `dlopen`.
        forks::without_forks(|| nvtx::range_push!("{label}"));
        HAS_PUSHED.store(true, Relaxed);
    }
}

/// Pops the label that this thread has pushed last.
pub fn pop() {
    nvtx::range_pop!();
}
