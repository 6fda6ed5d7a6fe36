//! What our `dlsym` should answer when it is asked for a function that we hook.

use std::ffi::c_void;

use super::dlsym::{after_us, clear_error, lookup};
use super::hooked::Hook;
use super::scope;

const NOT_FOUND: usize = 0;

/// Returns what our `dlsym` gives the code at `caller` when that code looks up `hook`'s function in `handle`: an
/// address, or 0 for "not found". `None` means that the real `dlsym` must handle the call.
///
/// On every path, the last `dl*` call leaves `dlerror` in agreement with the answer, because Triton checks `dlerror`
/// and not the pointer.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
pub unsafe fn answer(hook: &Hook, handle: *mut c_void, caller: usize) -> Option<usize> {
    if handle == libc::RTLD_NEXT {
        // An `RTLD_NEXT` lookup is left to the real `dlsym`, with one exception: it would find our export, and no later
        // library has the function. Without this library that lookup would fail, so we make it fail. The failed search
        // in `after_us` leaves the `dlerror` message that the caller expects.
        let only_we_have_it = scope::next_is_ours(hook.name, caller) && after_us(hook.name).is_none();
        return only_we_have_it.then_some(NOT_FOUND);
    }
    // SAFETY: this function's caller vouches for the handle.
    let found = unsafe { lookup(handle, hook.name) };
    // The real `dlsym` has found another library's function, or nothing (0). `wrap` turns a function into an entry
    // point that runs our hook and forwards to that function, and leaves 0 unchanged.
    if !scope::is_ours(found) {
        return Some(hook.wrap(found));
    }
    // The job's `dlsym` has found our own export. The lookup must succeed only if it would have without this library.
    // That is so if a later library in the global scope has the function, to which our export can then forward.
    if after_us(hook.name).is_some() {
        return Some(found);
    }
    // No other library in the global scope has the function, but `RTLD_DEFAULT` also searches those that were loaded
    // together with the caller. If one of them has it, the job's `dlsym` must succeed, so clear the `dlerror` message
    // that our failed search of the global scope has left.
    if handle == libc::RTLD_DEFAULT
        && let Some(real) = scope::in_local_scope(hook.name, caller)
    {
        clear_error();
        return Some(hook.wrap(real));
    }
    Some(NOT_FOUND)
}
