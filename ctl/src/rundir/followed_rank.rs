//! Reads the times of one rank of a running job again and again, to see how far `explain` has got with it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rangeshim_analysis::times::Timed;
use rangeshim_protocol::times::{self, Header};

use super::paths;
use super::times::read_timed;

/// A file of times counts as still growing if it has changed within this time of the latest change of any. A watched
/// rank adds to its file twice a second, even while it makes no calls.
const GROWING: Duration = Duration::from_secs(10);

pub struct FollowedRank {
    run: PathBuf,
    /// The run's files of times whose headers have been read, in the order of their paths.
    files: Vec<(PathBuf, Header)>,
}

impl FollowedRank {
    pub fn new(run: &Path) -> FollowedRank {
        FollowedRank { run: run.into(), files: Vec::new() }
    }

    pub fn count_of_ranks(&self) -> u32 {
        self.files.len() as u32
    }

    /// The times so far of the rank with the lowest number. A restart or a second world gives several ranks that
    /// number, and then it is the one with the largest file among those that still grow.
    pub fn read(&mut self) -> Option<Timed> {
        for path in paths::time_files(&self.run) {
            if let Err(at) = self.files.binary_search_by(|(known, _)| known.cmp(&path))
                && let Ok(Some(header)) = times::read_header(&path)
            {
                self.files.insert(at, (path, header));
            }
        }
        let lowest = self.files.iter().map(|(_, header)| header.rank).min()?;
        let with_facts = |file: &'_ (PathBuf, Header)| {
            let facts = file.0.metadata().ok()?;
            Some((facts.modified().unwrap_or(SystemTime::UNIX_EPOCH), facts.len(), file.clone()))
        };
        let candidates =
            Vec::from_iter(self.files.iter().filter(|(_, header)| header.rank == lowest).filter_map(with_facts));
        let latest = candidates.iter().map(|(changed, ..)| *changed).max()?;
        let growing = candidates.into_iter().filter(|(changed, ..)| *changed + GROWING >= latest);
        let (.., (path, header)) = growing.max_by_key(|(_, length, _)| *length)?;
        let (timed, _) = read_timed(&path, Timed { header, ..Timed::default() });
        Some(timed)
    }
}
