//! Where the files of a run directory lie, and the host name that is part of many of their names.

use std::path::{Path, PathBuf};

use rangeshim_protocol::{files, reading, times};

/// If the user has selected nothing, the job is launched an extra time to choose a collective. That launch's journals
/// go in this folder of the run directory.
pub const SURVEY_FOLDER: &str = "list";
const DIAGNOSIS_EXTENSION: &str = "diagnosis";

/// This machine's host name, fit for use in a file name.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

/// The files with this extension in `folder`, sorted by name. There are none if the folder is missing or cannot be
/// read.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    files::with_extension(folder, extension).unwrap_or_default()
}

/// The files in which the ranks have saved GPU counters, one for each result.
pub fn reading_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(reading::FOLDER), "json")
}

/// The files with the times of NCCL calls. A rank starts a new one each time that it times calls under a new policy
/// (the settings of what to measure).
pub fn time_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(times::FOLDER), times::EXTENSION)
}

/// The file in which this process saves the state of the job's ranks if it finds that the job has stalled.
pub fn diagnosis_file(folder: &Path) -> PathBuf {
    folder.join(format!("{}-{}.{DIAGNOSIS_EXTENSION}", host(), std::process::id()))
}

/// The files in which `rangeshim` processes have saved the state of a stalled job's ranks, sorted by name.
pub fn diagnosis_files(folder: &Path) -> Vec<PathBuf> {
    files_in(folder, DIAGNOSIS_EXTENSION)
}
