//! Tells whether any rank has made progress, from the journal files in which the ranks record what they do.
//!
//! One rank that advances proves that the job has not stalled. So while the job is healthy, only the header of one
//! journal is read, which is called the *witness*. All journals are read only once the witness has not changed for a
//! while.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rangeshim_protocol::journal::{self, Calls, RangeState, Snapshot};

use crate::rundir;
use crate::rundir::lives::Lives;

/// Remembers what the ranks' journal files held when they were last read, to tell whether any rank has made progress
/// since.
pub struct Progress {
    folder: PathBuf,
    /// Whether a kernel that a rank launches between its NCCL calls counts as progress.
    counts_kernels: bool,
    /// For each rank's journal file, the sum of its activity counters when all the files were last read.
    counts: HashMap<PathBuf, u64>,
    witness: Option<Witness>,
    /// How long it can take a rank's progress to show in its journal file, if we read only a periodic copy of that
    /// file.
    pub longest_lag: Duration,
    /// Tracks which ranks' processes are alive, from the heartbeats in their journal files.
    pub lives: Lives,
}

/// The journal file of one rank that has lately made progress. While it keeps changing, the job has not stalled, and no
/// other rank's file needs to be read.
struct Witness {
    file: PathBuf,
    /// How many NCCL calls the rank had recorded in its journal file when that was last read.
    calls: u64,
}

impl Progress {
    /// Starts to track the progress of the ranks whose journal files are in `folder`, without reading any yet. With
    /// `counts_kernels`, a kernel that a rank launches between its NCCL calls counts as progress too.
    pub fn new(folder: &Path, counts_kernels: bool) -> Progress {
        Progress {
            folder: folder.into(),
            counts_kernels,
            counts: HashMap::new(),
            witness: None,
            longest_lag: Duration::ZERO,
            lives: Lives::watched(),
        }
    }

    /// Whether the one rank that we poll as a sample of the job, the witness, has made an NCCL call since it was last
    /// polled.
    pub fn has_witness_moved(&mut self) -> bool {
        let Some(witness) = &mut self.witness else { return false };
        let Ok(calls) = journal::count_calls(&witness.file) else { return false };
        let has_moved = calls != witness.calls;
        witness.calls = calls;
        has_moved
    }

    /// Reads every rank's journal file, and returns whether any rank's count of progress differs from the last such
    /// read, which is kept in `counts`. A file that is new, gone or no longer readable is a difference too. The last
    /// rank that is found to have moved becomes the `witness`: the only one that is polled, for as long as it keeps
    /// making NCCL calls.
    pub fn has_any_moved(&mut self) -> bool {
        let earlier_counts = std::mem::take(&mut self.counts);
        for file in rundir::journal_files(&self.folder).unwrap_or_default() {
            // `Calls::None` leaves out the journal's list of NCCL calls, since its counters are enough here.
            let Ok(journal) = journal::read_with(&file, Calls::None) else { continue };
            // Remember the heartbeat that the rank's journal file shows, so that a later diagnosis of a stall can tell
            // whether the rank's process is alive.
            self.lives.watch(&journal);
            // On a network file system a rank's journal file is only a periodic copy, so progress shows there late. The
            // stall timeout is extended by the longest such delay.
            self.longest_lag = self.longest_lag.max(journal.longest_lag());
            let count = self.progress_count(&journal);
            if earlier_counts.get(&file) != Some(&count) {
                self.witness = Some(Witness { file: file.clone(), calls: journal.logged_calls });
            }
            self.counts.insert(file, count);
        }
        self.counts != earlier_counts
    }

    /// Returns a number that changes whenever a rank makes progress. It is the sum of the counters in the rank's
    /// `journal`: NCCL calls, communicators, profiler ranges, matches of the user's selectors, and kernel launches.
    fn progress_count(&self, journal: &Snapshot) -> u64 {
        let mut counters = vec![
            journal.logged_calls,
            // An NCCL call that is captured into a CUDA graph is progress too, although it does not run yet.
            journal.captured,
            journal.comms_made,
            journal.ranges_made,
            // This counts NCCL's kernels that were launched outside any call that we saw, as by a statically linked
            // NCCL.
            journal.nccl_launches,
        ];
        for range in &journal.ranges {
            counters.push(range.launches);
            counters.push(u64::from(range.state == RangeState::Closed));
        }
        // The start of a call such as `ncclCommDestroy` is progress, so that the call gets a whole timeout to end.
        counters.extend(journal.comms.iter().filter_map(|comm| Some(comm.latest_comm_call?.began_ns)));
        counters.extend(journal.selectors.iter().map(|selector| selector.matches));
        // A rank can do useful GPU work without calling NCCL. While it makes no NCCL calls (a `pause`),
        // `launches_found` keeps rising for as long as its process launches kernels, or its GPU gets through queued
        // ones.
        if self.counts_kernels
            && let Some(pause) = journal.pulse.pause
        {
            counters.push(pause.launches_found.into());
        }
        counters.into_iter().fold(0, u64::wrapping_add)
    }
}
