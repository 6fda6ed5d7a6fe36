//! Changes the process's environment while its other threads may be reading it.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Sets or removes a variable. `setenv` would free or shift the old list of variables; this leaves it as it is.
pub fn replace(name: &str, value: Option<&OsStr>) {
    let start = format!("{name}=").into_bytes();
    let entry = value.and_then(|value| CString::new([&start, value.as_bytes()].concat()).ok());
    // SAFETY: `environ` is null or a list of C strings that ends with null. The new list is the same, and never freed.
    unsafe {
        let old = environ.load(Acquire);
        let known = (0..).map_while(|at| old.as_ref().map(|_| *old.add(at)).filter(|entry| !entry.is_null()));
        let others = known.filter(|entry| !CStr::from_ptr(*entry).to_bytes().starts_with(&start));
        let new: Vec<_> =
            others.chain(entry.map(|entry| entry.into_raw().cast_const())).chain([std::ptr::null()]).collect();
        environ.store(new.leak().as_mut_ptr(), Release);
    }
}
