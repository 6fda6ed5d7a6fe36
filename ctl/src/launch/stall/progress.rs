//! Tells from a run's journals whether any rank has got anywhere.
//!
//! One rank that moves is proof enough. So while the job is healthy only the header of one journal is read, the
//! *witness*. All journals are read only once the witness has stood still for a while.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rangeshim_protocol::journal::{self, Calls, RangeState, Snapshot};

use crate::rundir;
use crate::rundir::lives::Lives;

pub struct Progress {
    folder: PathBuf,
    /// Whether a kernel that a rank launches between its NCCL calls counts.
    counts_kernels: bool,
    /// For each journal at the last reading of all, a number that changes whenever its rank gets anywhere.
    marks: HashMap<PathBuf, u64>,
    /// A journal that has moved, and its count of calls when it was last read.
    witness: Option<(PathBuf, u64)>,
    /// How long it can take a rank's progress to show in its journal.
    pub longest_lag: Duration,
    pub lives: Lives,
}

impl Progress {
    pub fn new(folder: &Path, counts_kernels: bool) -> Progress {
        Progress {
            folder: folder.into(),
            counts_kernels,
            marks: HashMap::new(),
            witness: None,
            longest_lag: Duration::ZERO,
            lives: Lives::watched(),
        }
    }

    pub fn has_witness_moved(&mut self) -> bool {
        let Some((file, calls)) = &mut self.witness else { return false };
        journal::count_calls(file).is_ok_and(|now| std::mem::replace(calls, now) != now)
    }

    /// Reads all journals, and says whether they have changed since that was last done.
    pub fn has_any_moved(&mut self) -> bool {
        let before = std::mem::take(&mut self.marks);
        for file in rundir::journal_files(&self.folder).unwrap_or_default() {
            let Ok(journal) = journal::read_with(&file, Calls::None) else { continue };
            self.lives.watch(&journal);
            self.longest_lag = self.longest_lag.max(journal.longest_lag());
            let mark = self.mark_of(&journal);
            if before.get(&file) != Some(&mark) {
                self.witness = Some((file.clone(), journal.logged_calls));
            }
            self.marks.insert(file, mark);
        }
        self.marks != before
    }

    /// The sum of counts of which at least one grows whenever a rank gets anywhere.
    fn mark_of(&self, journal: &Snapshot) -> u64 {
        let ranges =
            journal.ranges.iter().map(|range| range.launches.wrapping_add((range.state == RangeState::Closed).into()));
        let matches = journal.selectors.iter().map(|selector| selector.matches);
        let pause = journal.pulse.pause.filter(|_| self.counts_kernels);
        [journal.logged_calls, journal.captured, journal.comms_made, journal.ranges_made, journal.nccl_launches]
            .into_iter()
            .chain(ranges)
            .chain(matches)
            .chain(pause.map(|pause| pause.launches_found.into()))
            .fold(0, u64::wrapping_add)
    }
}
