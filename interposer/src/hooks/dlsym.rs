//! The exported `dlsym`.
//!
//! NCCL and the CUDA runtime never link to the driver; they look it up. So without this hook no kernel launch is seen
//! at all. Allocators and other libraries' constructors call `dlsym` at any time, so for a name that we do not hook,
//! this code takes no lock, allocates nothing and uses no thread-local.

use std::ffi::{CStr, c_char, c_void};

use super::labels::{nvtx, torch};
use super::{collectives, communicators, cupti, driver, plugin};
use crate::base::guard;
use crate::control::plugin_slot;
use crate::loader::{Hook, Route, answers, dlsym, scope, trampoline};

trampoline!(dlsym, route);

/// Decides how to answer a call of `dlsym` from the code at `caller`: with our NCCL profiler plugin, with what
/// `answers::answer` gives for a function that we hook, or by jumping to the real `dlsym`.
unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: usize) -> Route {
    // SAFETY: `dlsym`'s caller passes a C string.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    // NCCL has opened this library as its profiler plugin, and is looking up the plugin's symbol in it. We answer here
    // and do not export that symbol, since an export would hide a plugin that is linked into the job.
    if let Some(plugin) = plugin::by_symbol(name)
        && plugin_slot::is_offered_as(handle)
    {
        // A successful `dlsym` leaves no message for `dlerror`.
        dlsym::clear_error();
        return Route::answer(plugin);
    }
    // NVTX has opened this library in place of a profiler's. Its symbols are not exported either, since an export would
    // look like a profiler to anything that searches the process for one.
    if name.to_bytes().starts_with(b"InitializeInjectionNvtx")
        // SAFETY: the handle is the one that `dlsym`'s caller vouches for.
        && unsafe { scope::is_our_handle(handle) }
        && let Some(initializer) = nvtx::initializer_without_profiler(name)
    {
        return Route::answer(initializer);
    }
    let hook = by_symbol(name);
    // SAFETY: the handle is the one that `dlsym`'s caller vouches for.
    let answer = hook.and_then(|hook| guard::contain(|| unsafe { answers::answer(hook, handle, caller) }).flatten());
    // If we have no answer, as for a name that we do not hook, the real `dlsym` gets the call. We jump there, because
    // glibc resolves `RTLD_NEXT` and `RTLD_DEFAULT` by the return address.
    answer.map_or_else(|| Route::jump(dlsym::next() as usize), Route::answer)
}

/// Returns our hook for the function with exactly this `name`, if there is one. The prefix only picks the tables to
/// search, since unrelated names such as `cudnnCreate` start with `cu` too.
fn by_symbol(name: &CStr) -> Option<&'static Hook> {
    let tables: &[&[&Hook]] = match name.to_bytes() {
        [b'n', b'c', b'c', b'l', ..] => &[collectives::HOOKS, communicators::HOOKS],
        [b'c', b'u', ..] => &[driver::HOOKS, cupti::HOOKS],
        [b'_', b'Z', ..] => &[torch::HOOKS],
        _ if name == nvtx::HOOK.name => return Some(&nvtx::HOOK),
        _ => return None,
    };
    tables.iter().copied().flatten().copied().find(|hook| hook.name == name)
}
