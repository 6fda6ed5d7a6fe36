//! The files of the *windows* in which `explain` traces a job. Each window has a file, and each process saves a trace
//! of it.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rangeshim_protocol::trace::{self, Window};

use super::job::journal_files;
use super::paths::files_in;

pub fn folder(run: &Path) -> PathBuf {
    run.join(trace::FOLDER)
}

/// Makes the calling command the one that gives the orders in `run`, and returns false if another already is.
pub fn claim_orders(run: &Path) -> bool {
    let folder = folder(run);
    let claim = std::fs::create_dir_all(&folder).and_then(|()| std::fs::File::create_new(folder.join("conductor")));
    !claim.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
}

/// The latest order in `run`, if any can be read.
pub fn current(run: &Path) -> Option<Window> {
    trace::read(&folder(run).join(trace::CURRENT)).ok()
}

/// Whether any process says that its GPU has not yet reached the work that `window` traces.
pub fn is_any_behind(run: &Path, window: &Window) -> bool {
    !files_of(run, window, trace::BEHIND).is_empty()
}

/// The files with this `extension` that belong to `window`.
fn files_of(run: &Path, window: &Window, extension: &str) -> Vec<PathBuf> {
    let stem = window.stem();
    let mut files = files_in(&folder(run), extension);
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&stem)));
    files
}

/// Reads every window of `run`, under any policy. An error message for each file that cannot be read is added to
/// `unreadable`.
pub fn windows(run: &Path, unreadable: &mut Vec<String>) -> Vec<Window> {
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

/// Whether each process that has a journal in `run` has saved its trace of the training steps in `window`. If the job
/// was restarted, the processes from before never will, so the caller needs a time limit.
///
/// This is polled while the job runs, so it goes by the files' names and opens none.
pub fn has_all_traces(run: &Path, window: &Window) -> bool {
    let folder = folder(run);
    let saved: HashSet<_> = files_in(&folder, trace::TRACE).into_iter().collect();
    let journals = journal_files(run).unwrap_or_default();
    let mut processes = journals.iter().filter_map(|file| host_and_pid(file));
    processes.all(|(host, pid)| saved.contains(&window.trace_in(&folder, host, pid)))
}

/// Deletes the traces of `window`, which are large, once a later window has held more steps.
pub fn discard(run: &Path, window: &Window) {
    for file in [trace::WINDOW, trace::TRACE].into_iter().flat_map(|extension| files_of(run, window, extension)) {
        // A file that stays costs only its space.
        _ = std::fs::remove_file(file);
    }
}

/// The host and the pid in a journal's file name, which is `HOST-PID-SLOT-START`. The host may have dashes of its own.
fn host_and_pid(journal: &Path) -> Option<(&str, u32)> {
    let mut from_the_right = journal.file_stem()?.to_str()?.rsplitn(4, '-').skip(2);
    let pid = from_the_right.next()?.parse().ok()?;
    Some((from_the_right.next()?, pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_commands_that_share_a_run_directory_just_one_gives_the_orders() {
        let run = tempfile::tempdir().unwrap();
        let claims = std::thread::scope(|scope| {
            let commands = [(); 8].map(|()| scope.spawn(|| claim_orders(run.path())));
            commands.map(|command| command.join().unwrap())
        });
        assert_eq!(claims.iter().filter(|has_claimed| **has_claimed).count(), 1);
    }
}
