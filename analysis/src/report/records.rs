//! What the command reads from a run directory for a report, apart from the times.

use std::path::PathBuf;

use rangeshim_protocol::reading::Reading;
use rangeshim_protocol::{Marker, Ranks};
use serde::{Deserialize, Serialize};

use crate::counters::{ClockRange, Metric};
use crate::job::{Job, RankId};

#[derive(Default)]
pub struct RunRecords {
    pub job: Job,
    /// `None` for a directory that only the library has written.
    pub asked: Option<Asked>,
    pub readings: Vec<RankReading>,
    pub turns: Vec<NcuTurn>,
    /// Whether some rank has a file of times, for any request.
    pub has_times: bool,
    /// The reader's message for each file that it could not read, or that is owed and missing.
    pub unreadable: Vec<String>,
    pub has_unreadable_journals: bool,
    /// How many `rangeshim` commands have taken part in the run.
    pub command_count: usize,
    /// Whether one of those is known to be still running.
    pub has_a_running_command: bool,
}

impl RunRecords {
    /// Whether a rank or a command may still add to the run.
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
}

/// What a run must hold to be the result that was asked for. Its report has an error for each part that is missing.
/// The manifest stores this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owed {
    /// A journal of each rank that was chosen by its number.
    pub listed_ranks: bool,
    /// Some chosen rank, and on each a range for every selector. Each turn under ncu owes that by itself.
    pub ranges: bool,
    /// A report of Nsight Systems for each rank whose window opened.
    pub nsys_reports: bool,
    /// Times of at least one step that all ranks have covered.
    pub step: bool,
}

impl Owed {
    pub const NOTHING: Owed = Owed { listed_ranks: false, ranges: false, nsys_reports: false, step: false };
    pub const STEP: Owed = Owed { step: true, ..Owed::NOTHING };
    pub const RANKS: Owed = Owed { listed_ranks: true, ..Owed::NOTHING };
    pub const RANGES: Owed = Owed { ranges: true, ..Owed::RANKS };
    pub const NSYS_REPORTS: Owed = Owed { nsys_reports: true, ..Owed::RANGES };
}

/// A reading of counters, and the rank that has taken it.
pub struct RankReading {
    pub rank: RankId,
    pub reading: Reading,
}

/// The launches under ncu that have profiled one rank.
pub struct NcuTurn {
    /// Each of ncu's passes is a launch of the whole job, and so a world of this.
    pub job: Job,
    /// The ranks that the turn was for.
    pub ranks: Ranks,
    pub results: Vec<NcuResult>,
    /// False while it runs, and if it was interrupted or killed.
    pub is_finished: bool,
    /// Set if the stall guard has ended it. Holds the timeout, as the user would write it.
    pub stalled_after: Option<String>,
    pub is_kernel_replay: bool,
    pub passes: u32,
    /// Metrics of presets that the GPU lacks.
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
    /// ncu's text for the NVTX ranges that were open at its start. Each label stands between two colons.
    pub nvtx: String,
    pub metrics: Vec<Metric>,
}

impl NcuResult {
    pub fn has_label(&self, label: &str) -> bool {
        self.nvtx.contains(&[":", label, ":"].concat())
    }
}
