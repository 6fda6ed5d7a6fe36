//! Fetches the journals that killed ranks have left on their node.
//!
//! On a network file system the run directory has only copies, and a rank removes its node-local original when it exits.

use std::fs;
use std::path::Path;

use rangeshim_protocol::journal::{self, Calls};
use rangeshim_protocol::process::Machine;
use rustix::fs::{FlockOperation, flock};

use super::job::{journal_files, original_of};

/// Moves the originals of this host's ended ranks over their copies, in `run` and in the folders in it.
pub fn collect_journals(run: &Path) {
    let here = Machine::this();
    let entries = fs::read_dir(run).into_iter().flatten().flatten();
    let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    let copies = inner.chain([run.to_owned()]).flat_map(|folder| journal_files(&folder).unwrap_or_default());
    let is_of_this_host = |copy: &Path| copy.file_name().unwrap_or_default().to_string_lossy().starts_with(&here.host);
    for copy in copies.filter(|copy| is_of_this_host(copy)) {
        let Ok(journal) = journal::read_with(&copy, Calls::None) else { continue };
        let Some(original) = original_of(&copy, &journal) else { continue };
        // Containers can share a host name and the folder of originals, and not their process ids.
        let is_in_use = here.is_running(&journal.process()).unwrap_or_else(|| !is_unlocked(original));
        if !is_in_use {
            _ = replace_with(&copy, original);
        }
    }
}

/// A rank keeps its node-local journal locked for as long as it lives.
fn is_unlocked(original: &Path) -> bool {
    fs::File::open(original).is_ok_and(|file| flock(&file, FlockOperation::NonBlockingLockShared).is_ok())
}

/// Moves `original` over `copy`, from another file system.
fn replace_with(copy: &Path, original: &Path) -> std::io::Result<()> {
    let partial = copy.with_extension("partial");
    fs::copy(original, &partial)?;
    fs::rename(&partial, copy)?;
    fs::remove_file(original)
}
