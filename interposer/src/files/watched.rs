//! A file that every rank of a job polls.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A polled file that is read only when its `stat` attributes have changed. Opening, reading and closing a file costs a
/// file server several requests, and a `stat` costs one.
pub struct WatchedFile {
    path: PathBuf,
    /// The file's `stat` attributes at the last poll, or `None` if the file did not exist.
    attributes: Option<FileAttributes>,
    looks_for_each_read: usize,
    looks_until_read: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct FileAttributes {
    inode: u64,
    length: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl WatchedFile {
    /// Watches `path`. Once in `looks_for_each_read` polls, the file is read even if its `stat` attributes are
    /// unchanged, because those can miss a change. NFS can show stale attributes for a minute after a file was changed
    /// in place, and a file that is replaced twice in a second can get its old attributes back.
    pub fn new(path: PathBuf, looks_for_each_read: usize) -> WatchedFile {
        WatchedFile { path, attributes: None, looks_for_each_read, looks_until_read: 0 }
    }

    /// Polls the file once. Returns the result of calling `read` on it, or `None` if it need not be read. It is read if
    /// its `stat` attributes have changed, if the last read failed although the file had content, and in any case once
    /// in `looks_for_each_read` polls.
    pub fn read_if_changed<T, E>(&mut self, read: impl FnOnce(&Path) -> Result<T, E>) -> Option<Result<T, E>> {
        // Opening the folder makes a network file system refresh what it has cached about the folder's files.
        if let Some(folder) = self.path.parent() {
            _ = fs::read_dir(folder);
        }
        let present_attributes = self.path.metadata().ok().map(|file| FileAttributes {
            inode: file.ino(),
            length: file.len(),
            changed_seconds: file.ctime(),
            changed_nanoseconds: file.ctime_nsec(),
        });
        let has_changed = std::mem::replace(&mut self.attributes, present_attributes) != present_attributes;
        // Count down the polls until the file is read even if `stat` shows no change, since `stat` can miss one, as
        // when NFS shows stale attributes.
        self.looks_until_read = self.looks_until_read.saturating_sub(1);
        if !has_changed && self.looks_until_read != 0 {
            return None;
        }
        let outcome = read(&self.path);
        let has_content = present_attributes.is_some_and(|file| file.length != 0);
        // If a file with content could not be read, retry at the next poll. Otherwise restart the countdown to the next
        // read that is made even if `stat` shows no change.
        self.looks_until_read = if outcome.is_err() && has_content { 0 } else { self.looks_for_each_read };
        Some(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads_in(watched: &mut WatchedFile, looks: usize) -> usize {
        (0..looks).filter_map(|_| watched.read_if_changed(|path| fs::read(path))).count()
    }

    #[test]
    fn a_file_is_read_when_it_comes_changes_or_goes_and_else_at_one_look_in_ten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy");
        let mut watched = WatchedFile::new(path.clone(), 10);
        assert_eq!(reads_in(&mut watched, 31), 4);
        for content in [Some("one"), Some("another"), None] {
            content.map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content)).unwrap();
            assert_eq!([reads_in(&mut watched, 1), reads_in(&mut watched, 1)], [1, 0]);
        }
    }

    #[test]
    fn a_read_that_has_failed_is_made_again_at_the_next_look() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "window").unwrap();
        let mut watched = WatchedFile::new(file.path().into(), 10);
        assert_eq!(watched.read_if_changed(|_| Err::<(), _>("stale handle")), Some(Err("stale handle")));
        assert_eq!([reads_in(&mut watched, 1), reads_in(&mut watched, 1)], [1, 0]);
    }
}
