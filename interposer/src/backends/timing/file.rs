//! A rank's files of measured times. There is one for each request (a policy that the process adopted) that has timed
//! anything.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rangeshim_protocol::times::{self, Header};

use crate::files::size_limit;

/// No file of measured times grows larger than this, which is about two million launches. The files of earlier timing
/// requests are deleted, oldest first, until together they are no larger either.
const MOST_BYTES: u64 = 64 << 20;
/// A rank keeps at most this many files of measured times: one for each of the user's latest requests to time calls.
pub const MOST_FILES: usize = 8;
/// A file's header takes far less room than this.
const HEADER_ROOM: u64 = 4096;

pub struct TimesFiles {
    /// The files of measured times that the rank keeps. The key is the ordinal of the user's request to time calls: its
    /// position among the requests that the process has seen.
    files: BTreeMap<u64, TimesFile>,
    /// The files for the user's timing requests with a lower ordinal than this have been deleted, and must not be
    /// created again.
    oldest_kept: u64,
    most_bytes: u64,
}

#[derive(Default)]
struct TimesFile {
    /// The file and its path, once it has been created.
    created: Option<(File, PathBuf)>,
    written: u64,
    has_failed: bool,
}

/// The path and the first line of a new file of measured times.
pub struct NewFile {
    pub path: PathBuf,
    pub header: Header,
}

impl Default for TimesFiles {
    fn default() -> TimesFiles {
        TimesFiles { files: BTreeMap::new(), oldest_kept: 0, most_bytes: MOST_BYTES }
    }
}

impl TimesFiles {
    /// Appends `lines` to the file of times for the user's request with this `ordinal`. If that file does not exist
    /// yet, `describe` is called for its path and header.
    ///
    /// Only a file's first failure is returned. Later lines for that file are dropped.
    pub fn append(
        &mut self,
        ordinal: u64,
        lines: &[u8],
        describe: impl FnOnce() -> io::Result<NewFile>,
    ) -> io::Result<()> {
        // Each of the user's requests to time calls gets its own file, and `ordinal` numbers the requests in order. Old
        // files are deleted when a new request first saves times, and not when late times come for an earlier one.
        let is_latest_request = self.files.last_key_value().is_none_or(|(latest, _)| ordinal > *latest);
        if is_latest_request {
            self.make_room();
        }
        // The file for this request has been deleted to make room, and must not be created again.
        if ordinal < self.oldest_kept {
            return Ok(());
        }
        let file = self.files.entry(ordinal).or_default();
        if file.has_failed {
            return Ok(());
        }
        let outcome = file.write(lines, self.most_bytes, describe);
        file.has_failed = outcome.is_err();
        outcome
    }

    /// Deletes the oldest files, until there is room for another.
    fn make_room(&mut self) {
        while (self.files.len() >= MOST_FILES || self.bytes_written() > self.most_bytes)
            && let Some((ordinal, oldest)) = self.files.pop_first()
        {
            // `ordinal` identifies the user's timing request whose file is being deleted. Times that come late for a
            // request below `oldest_kept` are dropped, so that its file is not created again.
            self.oldest_kept = ordinal + 1;
            if let Some((_, path)) = oldest.created {
                _ = fs::remove_file(path);
            }
        }
    }

    fn bytes_written(&self) -> u64 {
        self.files.values().map(|file| file.written).sum()
    }
}

impl TimesFile {
    /// Appends `lines`, and first creates the file if need be. It fails if the file would grow past `most_bytes`, or
    /// past the process's limit on the size of files.
    fn write(
        &mut self,
        lines: &[u8],
        most_bytes: u64,
        describe: impl FnOnce() -> io::Result<NewFile>,
    ) -> io::Result<()> {
        let length = self.written + lines.len() as u64;
        if length + HEADER_ROOM > most_bytes.min(size_limit::largest_file()) {
            return Err(io::Error::other("its file is full; use every= to time fewer calls"));
        }
        let (file, _) = match &mut self.created {
            Some(created) => created,
            none => {
                let NewFile { path, header } = describe()?;
                none.insert((create(&path, &header)?, path))
            }
        };
        self.written = length;
        file.write_all(lines)
    }
}

/// Creates a file of times, with `header` as its first line.
fn create(path: &Path, header: &Header) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::create_new(path)?;
    let mut line = Vec::new();
    times::append(header, &mut line);
    file.write_all(&line)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Files that hold 10,000 bytes each, and are named by their ordinals.
    struct SmallFiles {
        files: TimesFiles,
        folder: tempfile::TempDir,
    }

    impl SmallFiles {
        fn new() -> SmallFiles {
            let files = TimesFiles { most_bytes: 10_000 + HEADER_ROOM, ..TimesFiles::default() };
            SmallFiles { files, folder: tempfile::tempdir().unwrap() }
        }

        fn append(&mut self, ordinal: u64, bytes: usize) -> io::Result<()> {
            let path = self.folder.path().join(ordinal.to_string());
            self.files.append(ordinal, &vec![b'\n'; bytes], || Ok(NewFile { path, header: Header::default() }))
        }

        fn kept(&self) -> Vec<u64> {
            (0..100).filter(|ordinal| self.folder.path().join(ordinal.to_string()).exists()).collect()
        }
    }

    #[test]
    fn a_full_file_fails_once_and_the_next_request_has_all_its_room() {
        let mut files = SmallFiles::new();
        let outcomes =
            [(1, 9000), (1, 2000), (1, 2000), (2, 10_000)].map(|(ordinal, bytes)| files.append(ordinal, bytes));
        assert_eq!(outcomes.map(|outcome| outcome.is_ok()), [true, false, true, true]);
        assert_eq!(files.kept(), [1, 2]);
    }

    #[test]
    fn the_oldest_files_give_way_by_size_and_by_number_and_a_late_sample_brings_none_back() {
        let mut files = SmallFiles::new();
        (1..=4).for_each(|ordinal| files.append(ordinal, 9000).unwrap());
        assert_eq!(files.kept(), [3, 4]);
        files.append(1, 10).unwrap();
        assert_eq!(files.kept(), [3, 4]);
        (5..=20).for_each(|ordinal| files.append(ordinal, 10).unwrap());
        assert_eq!(files.kept(), Vec::from_iter(13..=20));
    }
}
