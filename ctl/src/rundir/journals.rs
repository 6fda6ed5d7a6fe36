//! Reads the journals in a folder.

use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::journal::{self, Calls, Snapshot};

use crate::rundir;

pub struct Journals {
    /// By rank, and each rank's launches in order.
    pub snapshots: Vec<Snapshot>,
    /// A sentence for each file that could not be read. One bad file does not hide the rest.
    pub faults: Vec<String>,
}

/// Every journal in `folder`, without its latest calls, which would take much memory in a large job.
pub fn load(folder: &Path) -> Result<Journals> {
    let mut snapshots = Vec::new();
    let faults = each(folder, Calls::None, |snapshot| snapshots.push(Snapshot { recent: Vec::new(), ..snapshot }))?;
    snapshots.sort_by_key(|snapshot| (snapshot.identity.rank, snapshot.origin.started));
    Ok(Journals { snapshots, faults })
}

/// Gives `visit` each journal that can be read, and returns a sentence for each that cannot.
pub fn each(folder: &Path, calls: Calls, mut visit: impl FnMut(Snapshot)) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for path in rundir::journal_files(folder)? {
        match journal::read_with(&path, calls) {
            Ok(journal) => visit(journal),
            Err(error) => faults.push(format!("the journal {} cannot be read: {error}", path.display())),
        }
    }
    Ok(faults)
}
