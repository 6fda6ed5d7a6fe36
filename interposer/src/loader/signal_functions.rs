//! The functions that set a signal's action, as the job would have found them without our exports.
//!
//! A lookup is not safe inside a signal handler, waits for the dynamic loader's lock, and discards the message of
//! `dlerror`. So all are looked up as the library is loaded, or at the first call if an earlier constructor makes that.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::dlsym;

/// `signal` under each of its names. A C program that is compiled for strict ISO C calls the second.
#[derive(Clone, Copy)]
pub enum SignalFunction {
    Bsd = 1,
    SystemV = 2,
}

const NAMES: [&CStr; 3] = [c"sigaction", c"signal", c"__sysv_signal"];

#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP_ON_LOAD: extern "C" fn() = {
    extern "C" fn look_up() {
        address_of(0);
    }
    look_up
};

fn address_of(place: usize) -> usize {
    static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];
    if ADDRESSES[place].load(Acquire) == 0 {
        for (address, name) in ADDRESSES.iter().zip(NAMES) {
            address.store(dlsym::after_us(name).unwrap_or(0), Release);
        }
    }
    ADDRESSES[place].load(Acquire)
}

/// # Safety
/// As for `sigaction`.
pub unsafe fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    // SAFETY: glibc has the function and comes after this library, and the caller vouches for the arguments.
    unsafe { std::mem::transmute::<usize, Sigaction>(address_of(0))(signal, new, old) }
}

/// # Safety
/// As for `signal`.
pub unsafe fn signal(function: SignalFunction, signal: c_int, handler: usize) -> usize {
    type Signal = unsafe extern "C" fn(c_int, usize) -> usize;
    // SAFETY: as above.
    unsafe { std::mem::transmute::<usize, Signal>(address_of(function as usize))(signal, handler) }
}
