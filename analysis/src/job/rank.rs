//! One rank of a job, and the name by which all results refer to it.

use std::path::PathBuf;

use rangeshim_protocol::journal::{GpuLimits, Liveness, Snapshot};
use rangeshim_protocol::life::Life;

/// Names one rank of a job. Its number alone does not, since each world has its own rank 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankId {
    /// The rank's world, as a place in [`Job::worlds`](super::Job::worlds).
    pub world: usize,
    /// The number by which `--ranks` picks it.
    pub number: u32,
}

/// What the command has read of one rank, from which a [`Job`](super::Job) is built.
#[derive(Clone)]
pub struct RankRecord {
    pub journal: Snapshot,
    pub life: Life,
    /// The journal's file, for a reader that comes back for more of its calls.
    pub file: PathBuf,
}

/// A member of communicators, in one process.
#[derive(Clone)]
pub struct Rank {
    pub id: RankId,
    pub journal: Snapshot,
    pub life: Life,
    pub file: PathBuf,
    pub gpu: GpuUse,
}

/// What a rank's GPU can do, and who else uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuUse {
    pub limits: GpuLimits,
    pub is_shared: bool,
    /// How many other processes have a rank on it. Processes take turns on a GPU, while the ranks of one run together.
    pub other_processes: usize,
}

impl Rank {
    /// Whether the rank has ended or fallen silent, and what it did after its journal was last copied is not known.
    pub fn has_only_a_stale_copy(&self) -> bool {
        matches!(self.journal.liveness, Liveness::Copied(_)) && !self.life.is_running()
    }

    /// How many NCCL calls the rank has made.
    pub fn calls(&self) -> u64 {
        self.journal.tallies.iter().map(|tally| tally.calls).fold(self.journal.untallied, u64::saturating_add)
    }
}
