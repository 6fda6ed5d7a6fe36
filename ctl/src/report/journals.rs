//! Reads the journals in a folder.

use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::journal::{self, Snapshot};

use crate::rundir;

pub struct Journals {
    /// By rank, and each rank's launches in order.
    pub snapshots: Vec<Snapshot>,
    /// A sentence for each file that could not be read. One bad file does not hide the rest.
    pub faults: Vec<String>,
}

pub fn load(folder: &Path) -> Result<Journals> {
    let (mut snapshots, mut faults) = (Vec::new(), Vec::new());
    for path in rundir::journal_files(folder)? {
        match journal::read(&path) {
            Ok(snapshot) => snapshots.push(Snapshot { recent: Vec::new(), ..snapshot }),
            Err(error) => faults.push(format!("the journal {} cannot be read: {error}", path.display())),
        }
    }
    snapshots.sort_by_key(|snapshot| (snapshot.identity.rank, snapshot.origin.started));
    Ok(Journals { snapshots, faults })
}
