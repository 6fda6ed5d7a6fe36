//! Checks that a job's program can be started, and explains the usual mistakes.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

/// How much of a program is read to find its `#!` line. Linux reads no more than this either.
const SHEBANG_BYTES: u64 = 256;

/// Fails, with the likely mistake and its remedy, if a job's `program` cannot be started.
pub fn check_program(program: &OsStr) -> Result<()> {
    let Ok(found) = which::which(program) else {
        bail!("the job `{}` cannot be started: {}", program.to_string_lossy(), why_not_found(program));
    };
    ensure!(!has_windows_shebang(&found), "the job {} cannot be started: it has Windows line ends", found.display());
    Ok(())
}

/// Whether a file's first line is a `#!` line that ends in a carriage return. Linux would take that character for a
/// part of the interpreter's name.
fn has_windows_shebang(path: &Path) -> bool {
    let mut start = Vec::new();
    _ = std::fs::File::open(path).and_then(|file| file.take(SHEBANG_BYTES).read_to_end(&mut start));
    let first_line = start.split(|byte| *byte == b'\n').next().unwrap_or_default();
    first_line.starts_with(b"#!") && first_line.ends_with(b"\r")
}

/// Explains to the user why no executable was found for `program`.
fn why_not_found(program: &OsStr) -> String {
    let path = Path::new(program);
    let shown = program.to_string_lossy();
    if path.is_dir() {
        "it is a directory".to_owned()
    } else if path.is_file() && shown.ends_with(".py") {
        format!("it is a script, so name what runs it: `-- torchrun … {shown}` or `-- python {shown}`")
    } else if path.is_file() && !shown.contains('/') {
        format!("it is not on PATH; for the file in this folder, write ./{shown}")
    } else if path.is_file() {
        "it is not executable".to_owned()
    } else if shown.contains(' ') {
        "no program has that name. No shell reads the job, so drop the quotes or use `-- bash -c '…'`".to_owned()
    } else if shown.contains('=') {
        format!("no shell reads the job, so set variables in front of rangeshim, or use `-- env {shown} …`")
    } else if shown.contains('/') {
        "no such file".to_owned()
    } else {
        "it was not found on PATH".to_owned()
    }
}
