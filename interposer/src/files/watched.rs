//! A file that every rank of a job polls.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Every so many looks the file is read whatever its attributes say. NFS can keep those of a file that was changed in
/// place for a minute, and a file that is replaced twice in a second can get its old ones back.
const LOOKS_FOR_EACH_READ: u32 = 10;

/// Opening, reading and closing a file costs a file server several requests. This tells with one whether that is needed.
pub struct WatchedFile {
    path: PathBuf,
    /// The file's inode, length and time of change at the last look, if it was there.
    attributes: Option<(u64, u64, i64, i64)>,
    looks: u32,
}

impl WatchedFile {
    pub fn new(path: PathBuf) -> WatchedFile {
        WatchedFile { path, attributes: None, looks: 0 }
    }

    /// The path, if the file should be read again.
    pub fn if_changed(&mut self) -> Option<&Path> {
        // Opening the folder makes a network file system look at it afresh.
        if let Some(folder) = self.path.parent() {
            _ = fs::read_dir(folder);
        }
        let now = self.path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        let has_changed = std::mem::replace(&mut self.attributes, now) != now;
        let is_time_to_read = self.looks == 0;
        self.looks = (self.looks + 1) % LOOKS_FOR_EACH_READ;
        (has_changed || is_time_to_read).then_some(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_when_it_comes_changes_or_goes_and_else_at_one_look_in_ten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy");
        let mut watched = WatchedFile::new(path.clone());
        let mut reads_in = |looks| (0..looks).filter(|_| watched.if_changed().is_some()).count();
        assert_eq!(reads_in(31), 4);
        for content in [Some("one"), Some("another"), None] {
            content.map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content)).unwrap();
            assert_eq!([reads_in(1), reads_in(1)], [1, 0]);
        }
    }
}
