//! Keeps markers and stream capture apart (rule 5).
//!
//! Starting or stopping a profiler synchronises the GPU, and that invalidates a capture on any
//! stream, in any thread. So captures are counted for the whole process.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::driver::{Driver, Stream};
use crate::ranges;
use crate::sources::kernels;
use crate::state::process::Process;
use crate::sync::gate;

static CAPTURES: AtomicUsize = AtomicUsize::new(0);
static MARKING: AtomicUsize = AtomicUsize::new(0);

/// How long a capture is held back while another thread starts or stops the profiler.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Success, and the errors after which the capture is over all the same: invalidated, and unjoined.
const ENDED: [c_int; 3] = [0, 901, 904];

#[inline]
pub fn any() -> bool {
    CAPTURES.load(Relaxed) != 0
}

/// Whether work on `stream` goes into a graph instead of running.
#[inline]
pub fn records(stream: Stream) -> bool {
    any() && Driver::get().is_some_and(|driver| driver.is_capturing(stream))
}

/// While this lives, no capture is under way and none begins.
pub struct Exclusion(());

/// Each side announces itself before it looks for the other, so at least one sees the other.
pub fn exclude() -> Option<Exclusion> {
    MARKING.fetch_add(1, SeqCst);
    Some(Exclusion(())).filter(|_| CAPTURES.load(SeqCst) == 0)
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        MARKING.fetch_sub(1, SeqCst);
    }
}

/// Forwards a call that begins a capture, and runs `begun` if it has.
pub fn begin(forward: impl FnOnce() -> c_int, begun: impl FnOnce() -> Option<()>) -> c_int {
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        kernels::watch(kernels::CAPTURE);
        CAPTURES.fetch_add(1, SeqCst);
        guard::contain(|| gate::poll(TIMEOUT, || (MARKING.load(SeqCst) == 0).then_some(())));
        let result = thread.in_driver.during(forward);
        if result == 0 {
            guard::contain(begun);
        } else {
            one_fewer(thread);
        }
        result
    })
}

pub fn end(forward: impl FnOnce() -> c_int) -> c_int {
    Thread::with(|thread| {
        let nested = thread.in_driver.is_set();
        let result = thread.in_driver.during(forward);
        if !nested && ENDED.contains(&result) {
            one_fewer(thread);
        }
        result
    })
}

fn one_fewer(thread: &Thread) {
    let Ok(before) = CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) else { return };
    kernels::unwatch(kernels::CAPTURE);
    if let Some(process) = Process::existing().filter(|_| before == 1 && !thread.in_nccl.is_set()) {
        guard::contain(|| {
            process.ranks().for_each(|rank| ranges::close_if_due(rank, thread, ranges::wait_limit(rank)))
        });
    }
}

pub fn forget_all() {
    CAPTURES.store(0, Relaxed);
    MARKING.store(0, Relaxed);
}
