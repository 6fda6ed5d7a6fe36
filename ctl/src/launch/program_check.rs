//! Checks that a job's program can be started, and explains the usual mistakes.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

pub fn check_program(program: &OsStr) -> Result<()> {
    if let Ok(found) = which::which(program) {
        let mut start = Vec::new();
        _ = std::fs::File::open(&found).and_then(|file| file.take(256).read_to_end(&mut start));
        let first_line = start.split(|byte| *byte == b'\n').next().unwrap_or_default();
        ensure!(
            !(first_line.starts_with(b"#!") && first_line.ends_with(b"\r")),
            "the job {} cannot be started: it has Windows line ends",
            found.display()
        );
        return Ok(());
    }
    let (path, shown) = (Path::new(program), program.to_string_lossy());
    let why = if path.is_dir() {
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
    };
    bail!("the job `{shown}` cannot be started: {why}")
}
