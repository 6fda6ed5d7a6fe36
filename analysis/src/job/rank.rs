//! One rank of a job, and the name by which all results refer to it.

use std::path::PathBuf;

use rangeshim_protocol::journal::{GpuLimits, Liveness, Snapshot};
use rangeshim_protocol::life::Life;

/// Names one rank of a job. Its rank number alone does not, since each launch or restart has its own rank 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankId {
    /// The rank's world (the ranks that were numbered together with it), as an index into
    /// [`Job::worlds`](super::Job::worlds).
    pub world: usize,
    /// The rank number, by which `--ranks` picks this rank.
    pub number: u32,
}

/// What the CLI has read about one rank from the run directory. A [`Job`](super::Job) is built from these.
#[derive(Clone)]
pub struct RankRecord {
    pub journal: Snapshot,
    pub life: Life,
    /// The path of the rank's journal, so that more of its calls can be read later.
    pub file: PathBuf,
}

/// One NCCL rank in one process, followed through all the communicators that it is a member of.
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
    /// How many other processes have a rank on this GPU. A GPU is time-sliced between processes, while the ranks of one
    /// process run concurrently.
    pub other_processes: usize,
}

impl Rank {
    /// Whether the rank has ended or fallen silent, and all we have is a periodic copy of its journal. What it did
    /// after that copy is not known.
    pub fn has_only_a_stale_copy(&self) -> bool {
        matches!(self.journal.liveness, Liveness::Copied(_)) && !self.life.is_running()
    }

    /// How many NCCL calls the rank has made.
    pub fn calls(&self) -> u64 {
        self.journal.tallies.iter().map(|tally| tally.calls).fold(self.journal.untallied, u64::saturating_add)
    }
}
