//! Finds the installed copies of NVIDIA's programs, such as ncu and nsys.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rangeshim_protocol::toolkit;

use crate::base::output;

/// Yields the path of every copy of `program`: first those on PATH, and then those in CUDA toolkits and Nsight's
/// folders.
pub fn copies_of(program: &'static str) -> impl Iterator<Item = PathBuf> {
    let installed = toolkit::folders().flat_map(move |folder| [folder.join("bin").join(program), folder.join(program)]);
    which::which_all(program).into_iter().flatten().chain(installed.filter(|path| path.is_file()))
}

/// Returns the path that a dry run prints for a `program` that was not found, as on a login node, and warns of the
/// `consequence`. Returns `None` if the `given` path exists, because the user has then named something else.
pub fn assume_for_dry_run(program: &str, given: Option<&Path>, consequence: &str) -> Option<PathBuf> {
    if given.is_some_and(Path::exists) {
        return None;
    }
    let path = given.unwrap_or(Path::new(program));
    output::warn(format_args!(
        "no usable {program} was found on this machine, so the printed line assumes that the job's has `{}`. \
         {consequence}",
        path.display()
    ));
    Some(path.into())
}

/// Doubles each `%` in a report's path, because ncu and nsys would otherwise take a `%` for the start of a file name
/// macro.
pub fn without_macros(path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|byte| *byte == b'%').collect();
    OsString::from_vec(parts.join(&b"%%"[..]))
}
