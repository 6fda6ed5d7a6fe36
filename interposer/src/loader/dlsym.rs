//! Finds and calls the real `dlsym`, which this library's own export of that name hides.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The oldest symbol version of `dlsym` on this CPU architecture, which every glibc has.
const BASE_VERSION: &CStr = if cfg!(target_arch = "aarch64") { c"GLIBC_2.17" } else { c"GLIBC_2.2.5" };

/// Looks `name` up in `handle` with the real `dlsym`, past our hook. Returns the address, or 0 if there is none.
///
/// # Safety
/// `handle` must be `RTLD_DEFAULT` or come from `dlopen`.
pub unsafe fn lookup(handle: *mut c_void, name: &CStr) -> usize {
    // SAFETY: this function's caller vouches for the handle, and the name is a C string.
    std::hint::black_box(unsafe { next()(handle, name.as_ptr()) }) as usize
}

/// Returns the address of the first `name` in the global scope after this library. A miss leaves `dlerror` set.
pub(super) fn after_us(name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string.
    let found = unsafe { glibc()(libc::RTLD_NEXT, name.as_ptr()) };
    // glibc resolves RTLD_NEXT relative to the library that contains the return address, which must be this one. So
    // `black_box` keeps the call above from becoming a tail call.
    Some(std::hint::black_box(found) as usize).filter(|address| *address != 0)
}

/// Waits until no other thread holds the dynamic loader's lock, as a thread does while it runs a library's
/// constructors. It waits by making a symbol lookup, which takes that lock.
pub fn await_loader() {
    after_us(c"dlsym");
}

/// Discards the pending message of `dlerror`, so that the job does not see the failure of one of our own lookups.
pub fn clear_error() {
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { libc::dlerror() };
}

/// Returns glibc's own `dlsym`. It is found with `dlvsym`, which we leave unhooked for this purpose.
fn glibc() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both names are C strings.
    cached(&FOUND, || unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), BASE_VERSION.as_ptr()) } as usize)
}

/// Returns the `dlsym` to which lookups are forwarded: that of a library that was preloaded after ours, or else
/// glibc's.
pub fn next() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    cached(&FOUND, || after_us(c"dlsym").unwrap_or(glibc() as usize))
}

/// Returns the `dlsym` whose address `cell` holds. If `cell` is still 0, `find` supplies the address.
fn cached(cell: &AtomicUsize, find: impl FnOnce() -> usize) -> Dlsym {
    if cell.load(Relaxed) == 0 {
        cell.store(find(), Relaxed);
    }
    // SAFETY: the address is that of a function named `dlsym`. It is not null: this library depends on the glibc
    // library that defines `dlsym`, so that one comes later in the search order, where RTLD_NEXT finds it.
    unsafe { std::mem::transmute::<usize, Dlsym>(cell.load(Relaxed)) }
}
