//! The windows and traces that `explain` leaves in a run directory.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rangeshim_protocol::trace::{self, Window};

use super::job::journal_files;
use super::paths::files_in;

pub fn folder(run: &Path) -> PathBuf {
    run.join(trace::FOLDER)
}

/// The window that is open, or was last.
pub fn current_window(run: &Path) -> Option<Window> {
    trace::read(&folder(run).join(trace::CURRENT)).ok()
}

/// The windows that have closed, of all requests. A message for each that cannot be read goes to `unreadable`.
pub fn closed_windows(run: &Path, unreadable: &mut Vec<String>) -> Vec<Window> {
    let mut windows = Vec::new();
    for file in files_in(&folder(run), trace::WINDOW) {
        let name = file.display();
        match trace::read::<Window>(&file) {
            Ok(window) if window.format <= trace::FORMAT => windows.push(window),
            Ok(_) => unreadable.push(format!("{name} has a newer format than this rangeshim reads; upgrade rangeshim")),
            Err(error) => unreadable.push(format!("{name} cannot be read: {error}")),
        }
    }
    windows
}

/// Whether each process that has a journal has saved its trace of `window`. Those of an earlier attempt never will.
///
/// It is asked again and again while the job runs, so it goes by the files' names and opens none.
pub fn has_all_traces(run: &Path, window: &Window) -> bool {
    let folder = folder(run);
    let saved: HashSet<_> = files_in(&folder, trace::TRACE).into_iter().collect();
    let journals = journal_files(run).unwrap_or_default();
    let mut processes = journals.iter().filter_map(|file| host_and_pid(file));
    processes.all(|(host, pid)| saved.contains(&window.trace_in(&folder, host, pid)))
}

/// A journal is named `HOST-PID-SLOT-START`, and its host may have dashes of its own.
fn host_and_pid(journal: &Path) -> Option<(&str, u32)> {
    let mut from_the_right = journal.file_stem()?.to_str()?.rsplitn(4, '-').skip(2);
    let pid = from_the_right.next()?.parse().ok()?;
    Some((from_the_right.next()?, pid))
}
