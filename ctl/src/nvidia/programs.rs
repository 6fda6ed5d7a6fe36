//! Finds NVIDIA's programs.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rangeshim_protocol::toolkit;

/// Every copy of a program, those on PATH first.
pub fn copies_of(program: &'static str) -> impl Iterator<Item = PathBuf> {
    let installed = toolkit::folders().flat_map(move |folder| [folder.join("bin").join(program), folder.join(program)]);
    which::which_all(program).into_iter().flatten().chain(installed.filter(|path| path.is_file()))
}

/// A path as ncu and nsys take it for their reports, where they expand macros that start with `%`.
pub fn without_macros(path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b'%').collect();
    OsString::from_vec(parts.join(&b"%%"[..]))
}
