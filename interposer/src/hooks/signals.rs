//! Our exported `sigaction` and `signal`. Each call is forwarded unchanged. After a call for `SIGBUS`, we reinstall our
//! own handler, which recovers from the truncation of a file that we have mapped and passes other signals on to the
//! job's handler; see `files::truncation`.

use std::ffi::c_int;

use crate::files::truncation;
use crate::loader::signal_functions::{self, SignalFunction};

/// Forwards the job's `sigaction`. If our `SIGBUS` handler was installed, it is installed again and passes signals on
/// to the job's new action. `old` then shows the job's previous action and not ours.
///
/// # Safety
/// The arguments must be valid for the C library's `sigaction`.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    // Note whether our own `SIGBUS` handler is the installed one, because it must then be installed again after the
    // job's call. It keeps the job alive if a file that we have mapped is truncated.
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

/// Forwards the job's `signal`. If that replaces our `SIGBUS` handler, ours is installed again, and passes signals on
/// to the job's.
///
/// # Safety
/// The arguments must be valid for the C library's `signal`.
#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: usize) -> usize {
    // SAFETY: these are the job's own arguments.
    after_signal(number, unsafe { signal_functions::signal(SignalFunction::Bsd, number, handler) })
}

/// Forwards the `signal` of a program that was compiled for strict ISO C. If that replaces our `SIGBUS` handler, ours
/// is installed again, and passes signals on to the job's.
///
/// # Safety
/// The arguments must be valid for the C library's `signal`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: usize) -> usize {
    // SAFETY: these are the job's own arguments.
    after_signal(number, unsafe { signal_functions::signal(SignalFunction::SystemV, number, handler) })
}

/// Returns what the job's `signal` call must return, given that the real function returned the handler `old`. If the
/// call replaced our `SIGBUS` handler, ours is installed again, and the job is told of its own previous handler.
fn after_signal(number: c_int, old: usize) -> usize {
    if number != libc::SIGBUS || !truncation::is_our_handler(old) {
        return old;
    }
    // The job's `signal` call must return the job's previous `SIGBUS` handler, which we have saved. Read it before
    // reinstalling our own handler, since that saves the job's new handler in its place.
    let old = truncation::jobs_handler();
    truncation::stay_in_front();
    old
}
