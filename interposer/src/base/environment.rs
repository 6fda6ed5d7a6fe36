//! Changes the process's environment while its other threads may be reading it.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Sets the environment variable `name`, or removes it if `value` is `None`. `setenv` would free or shift the list of
/// variables under a thread that is reading it, so this function installs a changed copy and leaks the old list.
pub fn replace(name: &str, value: Option<&OsStr>) {
    let prefix = format!("{name}=").into_bytes();
    let new_entry = value.and_then(|value| CString::new([&prefix, value.as_bytes()].concat()).ok());
    let mut new_list = Vec::new();
    // SAFETY: `environ` is null or a list of C strings that ends with null. The new list has the same form, and is
    // never freed.
    unsafe {
        let mut cursor = environ.load(Acquire);
        while let Some(&entry) = cursor.as_ref()
            && !entry.is_null()
        {
            if !CStr::from_ptr(entry).to_bytes().starts_with(&prefix) {
                new_list.push(entry);
            }
            cursor = cursor.add(1);
        }
        new_list.extend(new_entry.map(|entry| entry.into_raw().cast_const()));
        new_list.push(std::ptr::null());
        environ.store(new_list.leak().as_mut_ptr(), Release);
    }
}
