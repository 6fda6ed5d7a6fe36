//! The real `sigaction` and `signal`, which the job would have called if we did not export those names.
//!
//! Looking up a symbol is not safe inside a signal handler, waits for the dynamic loader's lock, and discards the
//! pending message of `dlerror`. So all these functions are looked up when this library is loaded, or at their first
//! call if another library's constructor calls one earlier.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::dlsym;

/// Which of glibc's two symbols for `signal` the job has called: `signal`, or `__sysv_signal` in a program that was
/// compiled for strict ISO C. Each value is the symbol's index in `NAMES`.
#[derive(Clone, Copy)]
pub enum SignalFunction {
    Bsd = 1,
    SystemV = 2,
}

const NAMES: [&CStr; 3] = [c"sigaction", c"signal", c"__sysv_signal"];
const SIGACTION_INDEX: usize = 0;

#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP_ON_LOAD: extern "C" fn() = {
    extern "C" fn look_up() {
        address_of(SIGACTION_INDEX);
    }
    look_up
};

/// Returns the address of the real `sigaction`, `signal` or `__sysv_signal`, whichever is `NAMES[place]`. The first
/// call, normally made as this library is loaded, looks up all three, because a later call may come from a signal
/// handler, where `dlsym` is not safe.
fn address_of(place: usize) -> usize {
    static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];
    if ADDRESSES[place].load(Acquire) == 0 {
        for (address, name) in ADDRESSES.iter().zip(NAMES) {
            address.store(dlsym::after_us(name).unwrap_or(0), Release);
        }
    }
    ADDRESSES[place].load(Acquire)
}

/// Calls the real `sigaction`.
///
/// # Safety
/// `new` and `old` must each be null or valid, and a new handler must be safe to run on a signal.
pub unsafe fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    // SAFETY: the address is not null, since glibc has `sigaction` and comes after this library in the search order.
    // The caller vouches for the arguments.
    unsafe { std::mem::transmute::<usize, Sigaction>(address_of(SIGACTION_INDEX))(signal, new, old) }
}

/// Calls the real `signal`, under the symbol that `function` names.
///
/// # Safety
/// `handler` must be `SIG_DFL`, `SIG_IGN`, or a function that is safe to run on a signal.
pub unsafe fn signal(function: SignalFunction, signal: c_int, handler: usize) -> usize {
    type Signal = unsafe extern "C" fn(c_int, usize) -> usize;
    // SAFETY: the address is not null, since glibc has both `signal` and `__sysv_signal`, and comes after this library
    // in the search order. The caller vouches for the handler.
    unsafe { std::mem::transmute::<usize, Signal>(address_of(function as usize))(signal, handler) }
}
