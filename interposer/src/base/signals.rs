//! Blocks signals while our own code runs, so that the job's signals are not delivered there. Signals of faults, such
//! as `SIGSEGV`, stay unblocked, so that the job's crash handlers still run.

use std::ffi::c_int;
use std::mem::MaybeUninit;

/// The signals that report a thread's own fault, which we never block. If such a signal is blocked at a fault, Linux
/// kills the process at once: the job's crash handler prints no stack, and `files::truncation` cannot recover from a
/// `SIGBUS`.
const FAULTS: [c_int; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Runs `work` with all signals blocked, except those in `FAULTS`. A thread that `work` starts inherits that signal
/// mask, and so do any threads that CUPTI starts from that thread.
pub fn blocked<T>(work: impl FnOnce() -> T) -> T {
    let mut mask = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises `mask`, and `pthread_sigmask` then initialises `before`.
    unsafe {
        libc::sigfillset(mask.as_mut_ptr());
        // `FAULTS` has `SIGSEGV`, `SIGBUS` and the like. If one of those is blocked at a fault, Linux kills the process
        // without running any handler.
        for fault in FAULTS {
            libc::sigdelset(mask.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, mask.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: the first `pthread_sigmask` has initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// Consumes `signal` if it is blocked and pending, so that the job never gets it. This is for the `SIGPIPE` or
/// `SIGXFSZ` that a failed write of ours raises.
pub fn discard(signal: c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises `set`, and the zero timeout outlives the call.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::sigtimedwait(set.as_ptr(), std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
    }
}
