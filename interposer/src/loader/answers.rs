//! What `dlsym` should answer for a hooked name.

use std::ffi::c_void;

use super::dlsym::{after_us, clear_error, lookup};
use super::hooked::Hook;
use super::scope;

/// The answer for a hooked name, or `None` to leave the lookup to the next `dlsym`. On every path
/// the last `dl*` call leaves `dlerror` as the answer needs it: Triton checks that, not the pointer.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
pub unsafe fn answer(hook: &Hook, handle: *mut c_void, caller: usize) -> Option<usize> {
    if handle == libc::RTLD_NEXT {
        return (scope::next_is_ours(hook.name, caller) && after_us(hook.name).is_none()).then_some(0);
    }
    // SAFETY: this function's caller vouches for the handle.
    let found = unsafe { lookup(handle, hook.name) };
    if !scope::is_ours(found) {
        return Some(hook.wrap(found));
    }
    // Our export answered, and must not make a function appear that the caller could not have seen.
    if after_us(hook.name).is_some() {
        return Some(found);
    }
    let local = (handle == libc::RTLD_DEFAULT).then(|| scope::in_local_scope(hook.name, caller)).flatten();
    Some(local.map_or(0, |real| {
        clear_error();
        hook.wrap(real)
    }))
}
