//! Where the files of a run directory lie, and the host name that is part of many of their names.

use std::path::{Path, PathBuf};

use rangeshim_protocol::{files, reading, times};

/// In a run directory, the journals of the launch that chose the selector.
pub const SURVEY_FOLDER: &str = "list";
const DIAGNOSIS_EXTENSION: &str = "diagnosis";

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

/// The files with this extension in a folder that may not exist, in order.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    files::with_extension(folder, extension).unwrap_or_default()
}

/// A file for each reading of counters.
pub fn reading_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(reading::FOLDER), "json")
}

/// A file for each rank and request under which it has timed a call.
pub fn time_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(times::FOLDER), times::EXTENSION)
}

/// Where this process's stall guard saves what it saw.
pub fn diagnosis_file(folder: &Path) -> PathBuf {
    folder.join(format!("{}-{}.{DIAGNOSIS_EXTENSION}", host(), std::process::id()))
}

/// The saved diagnoses, in order of their names.
pub fn diagnosis_files(folder: &Path) -> Vec<PathBuf> {
    files_in(folder, DIAGNOSIS_EXTENSION)
}
