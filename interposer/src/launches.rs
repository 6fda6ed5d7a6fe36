//! Notes which kernels are launched inside a range.
//!
//! Nothing here waits for the GPU (rule 4): NCCL posts its network work, and its other GPUs'
//! kernels, only after a launch has returned.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::{Driver, Function, Stream};
use crate::process::Process;
use crate::thread::Thread;
use crate::{capture, guard};

/// Ranges that are open in this process.
static WATCHERS: AtomicUsize = AtomicUsize::new(0);

pub fn watch() {
    WATCHERS.fetch_add(1, Relaxed);
}

pub fn unwatch() {
    WATCHERS.fetch_sub(1, Relaxed);
}

pub fn forget_all() {
    WATCHERS.store(0, Relaxed);
}

#[inline(always)]
pub fn launch(function: Function, stream: impl Fn() -> Stream, mut forward: impl FnMut() -> c_int) -> c_int {
    if WATCHERS.load(Relaxed) == 0 { forward() } else { observe(function, stream(), &mut forward) }
}

#[cold]
fn observe(function: Function, stream: Stream, forward: &mut dyn FnMut() -> c_int) -> c_int {
    Thread::with(|thread| {
        let nested = thread.in_driver.is_set();
        let result = thread.in_driver.during(forward);
        // A launch that the driver accepted has handles that it is safe to ask about.
        if !nested && result == 0 {
            guard::contain(|| record(function, stream));
        }
        result
    })
}

fn record(function: Function, stream: Stream) -> Option<()> {
    let driver = Driver::get().filter(|_| !capture::records(stream))?;
    let (context, name) = (driver.context_of(stream)?, driver.kernel_name(function));
    for rank in Process::existing()?.ranks() {
        let name = name.as_deref().unwrap_or("(unnamed: the driver is older than CUDA 12.3)");
        rank.bracket.if_open_on(context, |index| rank.journal().add_range_kernel(index, name));
    }
    Some(())
}
