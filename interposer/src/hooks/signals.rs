//! The exports through which the job sets a signal's action. Each is forwarded unchanged. For `SIGBUS`, the guard of the
//! journals then goes back in front; see `files::truncation`.

use std::ffi::c_int;

use crate::files::truncation;
use crate::loader::signal_functions::{self, SignalFunction};

/// # Safety
/// As for the real function.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    let was_in_front = number == libc::SIGBUS && truncation::is_in_front();
    // SAFETY: these are the job's own arguments.
    let result = unsafe { signal_functions::sigaction(number, new, old) };
    if was_in_front && result == 0 {
        // SAFETY: `old` is null, or the real function has just filled it.
        if let Some(old) = unsafe { old.as_mut() } {
            truncation::show_jobs_action(old);
        }
        truncation::stay_in_front();
    }
    result
}

/// # Safety
/// As for the real function.
#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: usize) -> usize {
    // SAFETY: these are the job's own arguments.
    after_signal(number, unsafe { signal_functions::signal(SignalFunction::Bsd, number, handler) })
}

/// # Safety
/// As for the real function.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: usize) -> usize {
    // SAFETY: these are the job's own arguments.
    after_signal(number, unsafe { signal_functions::signal(SignalFunction::SystemV, number, handler) })
}

/// Gives what `signal` must return, where the real one has returned `old`.
fn after_signal(number: c_int, old: usize) -> usize {
    if number != libc::SIGBUS || !truncation::is_our_handler(old) {
        return old;
    }
    let old = truncation::jobs_handler();
    truncation::stay_in_front();
    old
}
