//! Fetches the journals that killed ranks have left on their node.
//!
//! If the run directory is on a network file system, a rank writes its journal in a node-local file, the *original*,
//! and the run directory gets a copy now and then. A rank removes its original when it exits, but a killed rank leaves
//! it behind.

use std::fs;
use std::path::Path;

use rangeshim_protocol::journal::{self, Calls};
use rangeshim_protocol::process::Machine;
use rustix::fs::{FlockOperation, flock};

use super::job::{journal_files, original_of};

/// Brings the journals (the ranks' status files) in `run` and its subfolders up to date for ranks that were killed on
/// this host.
///
/// If `run` is on a network file system, a rank writes a node-local file, the `original`, and only now and then updates
/// the `copy` in `run`. A killed rank leaves that copy stale, so its original is moved over it. Ranks that still run,
/// or have no original, are left alone.
pub fn collect_journals(run: &Path) {
    let here = Machine::this();
    let entries = fs::read_dir(run).into_iter().flatten().flatten();
    let subfolders =
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    let copies = subfolders.chain([run.to_owned()]).flat_map(|folder| journal_files(&folder).unwrap_or_default());
    // A journal's file name begins with its host's name, so other nodes' journals need not be opened.
    let is_of_this_host = |copy: &Path| copy.file_name().unwrap_or_default().to_string_lossy().starts_with(&here.host);
    for copy in copies.filter(|copy| is_of_this_host(copy)) {
        let Ok(journal) = journal::read_with(&copy, Calls::None) else { continue };
        let Some(original) = original_of(&copy, &journal) else { continue };
        // A rank's node-local journal file (`original`) must not be moved while the rank still writes to it. If the
        // rank is in another container, we cannot look up its pid, so we test the lock that a live rank holds on that
        // file.
        let is_in_use = here.is_running(&journal.process()).unwrap_or_else(|| !is_unlocked(original));
        if !is_in_use {
            _ = replace_with(&copy, original);
        }
    }
}

/// Whether no rank holds a lock on this node-local journal. A rank keeps its journal locked for as long as it lives.
fn is_unlocked(original: &Path) -> bool {
    fs::File::open(original).is_ok_and(|file| flock(&file, FlockOperation::NonBlockingLockShared).is_ok())
}

/// Moves the file `original` over `copy`, which is on another file system. Readers of `copy` never see half a file.
fn replace_with(copy: &Path, original: &Path) -> std::io::Result<()> {
    let partial = copy.with_extension("partial");
    fs::copy(original, &partial)?;
    fs::rename(&partial, copy)?;
    fs::remove_file(original)
}
