//! The way to the real `dlsym`.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The oldest version of `dlsym`, which every glibc for this processor has.
const BASE_VERSION: &CStr = if cfg!(target_arch = "aarch64") { c"GLIBC_2.17" } else { c"GLIBC_2.2.5" };

/// What the next `dlsym` says, with no hook of ours; 0 if it finds nothing.
///
/// # Safety
/// `handle` must be `RTLD_DEFAULT` or come from `dlopen`.
pub unsafe fn lookup(handle: *mut c_void, name: &CStr) -> usize {
    // SAFETY: the handle is vouched for, and the name is a C string.
    std::hint::black_box(unsafe { next()(handle, name.as_ptr()) }) as usize
}

/// The first `name` in the global scope after this library. A miss leaves `dlerror` set.
pub(super) fn after_us(name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string. Using the result rules out a tail call, so glibc sees us call.
    let found = unsafe { glibc()(libc::RTLD_NEXT, name.as_ptr()) };
    Some(std::hint::black_box(found) as usize).filter(|address| *address != 0)
}

/// Returns once no other thread holds the dynamic loader's lock, as one does while it runs a library's constructors.
pub fn await_loader() {
    after_us(c"dlsym");
}

pub fn clear_error() {
    // SAFETY: `dlerror` has no preconditions, and its result is not used.
    unsafe { libc::dlerror() };
}

/// glibc's own `dlsym`. `dlvsym` is left unhooked so that it can serve here.
fn glibc() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both names are C strings.
    cached(&FOUND, || unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), BASE_VERSION.as_ptr()) } as usize)
}

/// The `dlsym` of a library that was preloaded after us, and otherwise glibc's.
pub fn next() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    cached(&FOUND, || after_us(c"dlsym").unwrap_or(glibc() as usize))
}

fn cached(cell: &AtomicUsize, find: impl FnOnce() -> usize) -> Dlsym {
    if cell.load(Relaxed) == 0 {
        cell.store(find(), Relaxed);
    }
    // SAFETY: the address is that of a function named `dlsym`. It is not null, because this library
    // is linked with the part of glibc that defines one, and so comes before it.
    unsafe { std::mem::transmute::<usize, Dlsym>(cell.load(Relaxed)) }
}
