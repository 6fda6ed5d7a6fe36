//! The C functions that `include/rangeshim.h` looks up at run time. Programs that were built with that header depend on
//! their names and results, so neither may change.

use std::ffi::{CStr, c_char, c_int};

use rangeshim_protocol::Selection;

use crate::base::{guard, log};
use crate::control::{arming, startup};

const OK: c_int = 0;
const INVALID: c_int = 2;

/// Implements `rangeshim_arm`, by which the job itself replaces the process's selectors (the rules that say which NCCL
/// calls to profile) with `selectors`. Returns `INVALID` if they cannot be parsed, or if our code panics.
///
/// # Safety
/// `selectors` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn rangeshim_v1_arm(selectors: *const c_char) -> c_int {
    // SAFETY: the caller vouches for the string.
    let text = if selectors.is_null() { c"" } else { unsafe { CStr::from_ptr(selectors) } };
    let armed = guard::contain(|| match text.to_string_lossy().parse() {
        Ok(selection) => {
            // `startup::process` starts the library if this is its first use.
            arming::arm(startup::process(), selection);
            OK
        }
        Err(error) => {
            log::warn(format_args!("rangeshim_arm: {error}"));
            INVALID
        }
    });
    armed.unwrap_or(INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn rangeshim_v1_disarm() -> c_int {
    guard::contain(|| arming::arm(startup::process(), Selection::default()));
    OK
}

#[unsafe(no_mangle)]
extern "C" fn rangeshim_v1_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
