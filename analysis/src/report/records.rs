//! What the CLI reads from a run directory for a report, apart from the timed launches.

use std::path::PathBuf;

use rangeshim_protocol::reading::Reading;
use rangeshim_protocol::{CommKernels, Marker, Ranks};
use serde::{Deserialize, Serialize};

use crate::counters::{ClockRange, Metric};
use crate::job::{Job, RankId};

#[derive(Default)]
pub struct RunRecords {
    pub job: Job,
    /// What the `rangeshim` command was asked for. `None` for a directory that only the preloaded library has written.
    pub asked: Option<Asked>,
    pub readings: Vec<RankReading>,
    pub turns: Vec<NcuTurn>,
    /// Whether some rank has written a file of timed launches, for the latest profiling request or an earlier one.
    pub has_times: bool,
    /// An error message for each file that could not be read, or that is required and missing.
    pub unreadable: Vec<String>,
    /// How many `rangeshim` commands have taken part in the run.
    pub command_count: usize,
    /// Whether one of the run's `rangeshim` commands is known to be still running.
    pub has_a_running_command: bool,
    /// The job's exit code, if a `rangeshim` command has seen it fail.
    pub failed_with: Option<i32>,
    /// Whether a stall guard has ended the job.
    pub has_hung: bool,
    pub started_by: StartedBy,
}

/// How a job's ranks were started. It decides the advice on how to reach ranks that have left no journal.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StartedBy {
    Mpirun,
    Ray,
    DeepSpeed,
    Container,
    /// The job's line starts its ranks through `srun`, `ssh` or the like.
    RemoteShell,
    /// Each node, or each task of `srun` or `mpirun`, was to run a `rangeshim` command of its own.
    CommandOnEachNode,
    /// The user has preloaded the library without any `rangeshim` command.
    Hand,
    #[default]
    Unknown,
}

impl RunRecords {
    /// Whether a journal could not be read, in the run itself or in one of ncu's turns.
    pub fn has_unreadable_journals(&self) -> bool {
        self.job.has_unreadable_journals || self.turns.iter().any(|turn| turn.job.has_unreadable_journals)
    }

    /// Whether a rank or a `rangeshim` process may still add results to the run directory.
    pub fn is_under_way(&self) -> bool {
        self.has_a_running_command || self.job.is_running()
    }

    pub(super) fn owed(&self) -> Owed {
        self.asked.as_ref().map_or(Owed::NOTHING, |asked| asked.owed)
    }

    pub(super) fn marker(&self) -> Marker {
        self.asked.as_ref().map(|asked| asked.marker).unwrap_or_default()
    }
}

/// What the command that made a run was asked for.
pub struct Asked {
    pub owed: Owed,
    pub has_selection: bool,
    pub ranks: Ranks,
    pub marker: Marker,
    pub comm_kernels: CommKernels,
}

/// What a run must hold to be the result that was asked for. Its report has an error for each part that is missing.
/// This is stored in the run directory's `run.json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owed {
    /// Whether each rank that the user asked for by number must have left a journal.
    pub listed_ranks: bool,
    /// Whether some rank must have been picked for profiling, and each such rank must have a profiler range for every
    /// selector. Under ncu, the launches for each profiled rank must meet that by themselves.
    pub ranges: bool,
    /// Whether there must be an Nsight Systems report for each rank on which a capture began.
    pub nsys_reports: bool,
    /// Whether `explain` must have watched all ranks for some time.
    pub step: bool,
}

impl Owed {
    pub const NOTHING: Owed = Owed { listed_ranks: false, ranges: false, nsys_reports: false, step: false };
    pub const STEP: Owed = Owed { step: true, ..Owed::NOTHING };
    pub const RANKS: Owed = Owed { listed_ranks: true, ..Owed::NOTHING };
    pub const RANGES: Owed = Owed { ranges: true, ..Owed::RANKS };
    pub const NSYS_REPORTS: Owed = Owed { nsys_reports: true, ..Owed::RANGES };
}

/// One result of in-job counter collection, with all its passes, and the rank that has collected it.
pub struct RankReading {
    pub rank: RankId,
    pub reading: Reading,
}

/// The launches under ncu that have profiled one rank.
pub struct NcuTurn {
    /// The ranks of all these launches. Each of ncu's passes launches the whole job anew, and appears here as one world
    /// (a set of ranks numbered together).
    pub job: Job,
    /// The ranks that these launches under ncu were meant to profile.
    pub ranks: Ranks,
    pub results: Vec<NcuResult>,
    /// Whether ncu has run to its end. False while it runs, and if it was interrupted or killed.
    pub is_finished: bool,
    /// Set if `rangeshim` has ended the job because it stalled. Holds the timeout, as the user would write it.
    pub stalled_after: Option<String>,
    pub is_kernel_replay: bool,
    pub passes: u32,
    /// The metrics of the requested presets that were left out because the GPU lacks them.
    pub dropped_metrics: Vec<String>,
    /// What ncu has printed as errors.
    pub ncu_errors: Vec<String>,
    pub sm_clock: Option<ClockRange>,
    /// The paths of ncu's report and of its log.
    pub report: PathBuf,
    pub log: PathBuf,
}

/// What ncu has measured in one range.
#[derive(Clone, Debug)]
pub struct NcuResult {
    pub pid: u32,
    /// ncu's text for the NVTX ranges that were open when the measurement began. Each label stands between two colons.
    pub nvtx: String,
    pub metrics: Vec<Metric>,
}

impl NcuResult {
    pub fn has_label(&self, label: &str) -> bool {
        self.nvtx.contains(&[":", label, ":"].concat())
    }
}
