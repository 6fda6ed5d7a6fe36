//! What our `dlsym` should answer when it is asked for a function that we hook.

use std::ffi::c_void;

use super::dlsym::{after_us, clear_error, lookup};
use super::hooked::Hook;
use super::scope;

const NOT_FOUND: usize = 0;

/// Returns what our `dlsym` gives the code at `caller` when that code looks up `hook`'s function in `handle`: an
/// address, or 0 for "not found". `None` means that the real `dlsym` must handle the call.
///
/// On every path, the last `dl*` call leaves `dlerror` in agreement with the answer, because Triton checks `dlerror` and
/// not the pointer.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
pub unsafe fn answer(hook: &Hook, handle: *mut c_void, caller: usize) -> Option<usize> {
    if handle == libc::RTLD_NEXT {
        // Leave an `RTLD_NEXT` lookup to the real `dlsym`, unless that would find our export and no library after ours
        // has the real function. Without us such a lookup would fail, so it must fail now. `after_us` sets `dlerror`
        // when it finds nothing.
        let only_we_have_it = scope::next_is_ours(hook.name, caller) && after_us(hook.name).is_none();
        return only_we_have_it.then_some(NOT_FOUND);
    }
    // SAFETY: this function's caller vouches for the handle.
    let found = unsafe { lookup(handle, hook.name) };
    // If the lookup has found a real function, answer with an entry point that runs our hook and then that function. If
    // it has found nothing, the answer stays 0.
    if !scope::is_ours(found) {
        return Some(hook.wrap(found));
    }
    // The lookup has found our own export, but may succeed only if it would have without us. If the global scope has a
    // real function, the export can forward to it and is a good answer.
    if after_us(hook.name).is_some() {
        return Some(found);
    }
    // `RTLD_DEFAULT` also searches the libraries that were loaded with the caller. If one of them has the function, the
    // lookup succeeds, so the `dlerror` message from our failed search of the global scope must be cleared.
    if handle == libc::RTLD_DEFAULT
        && let Some(real) = scope::in_local_scope(hook.name, caller)
    {
        clear_error();
        return Some(hook.wrap(real));
    }
    Some(NOT_FOUND)
}
