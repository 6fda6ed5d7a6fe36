//! The files of `rangeshim ncu`. That command profiles one rank at a time, and gives each rank's profiling (its *turn*)
//! a folder in the run directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rangeshim_analysis::counters::ClockRange;
use rangeshim_analysis::report::NcuResult;
use rangeshim_protocol::files;
use serde::{Deserialize, Serialize};

use super::json;
use crate::nvidia::ncu_csv;

/// The folder with ncu's results for one profiled rank. It also holds the journals of every rank in every replay pass.
pub struct Profile {
    pub folder: PathBuf,
}

/// How the profiling of one rank under ncu went. It is saved as `ncu.json`, whose keys are these field names.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// The profiled rank, spelt as for `--ranks`: `3` or `local:0`.
    pub ranks: String,
    pub ncu_version: String,
    /// Whether ncu has ended and its outcome is recorded. It stays false if rangeshim was interrupted or killed.
    pub finished: bool,
    /// Set if the job stalled and we ended it. Holds the stall timeout, as text for the user.
    pub stalled_after: Option<String>,
    pub kernel_replay: bool,
    pub passes: u32,
    /// Metrics that a preset of `--metrics` asked for, and that were left out because the GPU lacks them.
    pub dropped_metrics: Vec<String>,
    /// The error messages that ncu printed.
    pub errors: Vec<String>,
    /// The profiled GPU's lowest and highest SM clock while profiler ranges were open, if it could be read.
    pub sm_clock: Option<ClockRange>,
}

/// The folder of one rank that was profiled under ncu, and the summary that is saved there.
pub type Turn = (Profile, Summary);

impl Profile {
    const SUMMARY: &str = "ncu.json";

    /// Finds the folder and the summary of each rank that ncu has profiled in `run`, in the order of the folders'
    /// names. The second list has an error message for each summary that cannot be read.
    pub fn all_in(run: &Path) -> Result<(Vec<Turn>, Vec<String>)> {
        let mut profiles = Vec::new();
        let mut faults = Vec::new();
        for entry in fs::read_dir(run).with_context(|| format!("cannot read the run directory {}", run.display()))? {
            // Every entry is tried. One without a summary file is no folder of a profiled rank, and gives `None`.
            let profile = Profile { folder: entry?.path() };
            match profile.summary() {
                Ok(Some(summary)) => profiles.push((profile, summary)),
                Ok(None) => {}
                Err(error) => faults.push(format!("{error:#}")),
            }
        }
        profiles.sort_by_key(|(profile, _)| profile.folder.clone());
        Ok((profiles, faults))
    }

    pub fn report(&self) -> PathBuf {
        self.folder.join("profile.ncu-rep")
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("ncu.log")
    }

    /// The file with the metrics of ncu's report as CSV. It is kept so that `rangeshim report` works where there is no
    /// ncu.
    pub fn export(&self) -> PathBuf {
        self.folder.join("metrics.csv")
    }

    pub fn summary(&self) -> Result<Option<Summary>> {
        json::read_json(&self.folder.join(Profile::SUMMARY))
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        json::write_json(&self.folder.join(Profile::SUMMARY), summary)
    }

    /// The results that ncu has measured, read from its CSV export. There are none if ncu has saved no report.
    pub fn results(&self) -> Result<Vec<NcuResult>> {
        if !self.export().exists() {
            return Ok(Vec::new());
        }
        let read = || ncu_csv::parse(&String::from_utf8(files::read(&self.export())?).context("it is not UTF-8")?);
        read().with_context(|| format!("cannot read {}", self.export().display()))
    }
}
