//! One rank's turn under ncu, as a folder of the run directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rangeshim_analysis::counters::ClockRange;
use rangeshim_analysis::report::NcuResult;
use rangeshim_protocol::files;
use serde::{Deserialize, Serialize};

use super::json;
use crate::nvidia::ncu_csv;

/// The folder also holds the journals of every rank in every pass.
pub struct Profile {
    pub folder: PathBuf,
}

/// How the turn went.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// The rank list that it was for.
    pub ranks: String,
    pub ncu_version: String,
    /// False while it runs, and if it was interrupted or killed.
    pub finished: bool,
    /// The timeout, if the stall guard ended it.
    pub stalled_after: Option<String>,
    pub kernel_replay: bool,
    pub passes: u32,
    pub dropped_metrics: Vec<String>,
    /// What ncu reported as errors.
    pub errors: Vec<String>,
    /// The profiled GPU's clock while its ranges were open, if it could be read.
    pub sm_clock: Option<ClockRange>,
}

pub type Turn = (Profile, Summary);

impl Profile {
    const SUMMARY: &str = "ncu.json";

    /// The profiles in a run directory, and a sentence for each that cannot be read.
    pub fn all_in(run: &Path) -> Result<(Vec<Turn>, Vec<String>)> {
        let (mut profiles, mut faults) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(run).with_context(|| format!("cannot read the run directory {}", run.display()))? {
            let profile = Profile { folder: entry?.path() };
            match profile.summary() {
                Ok(summary) => profiles.extend(summary.map(|summary| (profile, summary))),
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

    /// Kept so that `rangeshim report` works where there is no ncu.
    pub fn export(&self) -> PathBuf {
        self.folder.join("metrics.csv")
    }

    pub fn summary(&self) -> Result<Option<Summary>> {
        json::read_json(&self.folder.join(Profile::SUMMARY))
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        json::write_json(&self.folder.join(Profile::SUMMARY), summary)
    }

    pub fn results(&self) -> Result<Vec<NcuResult>> {
        if !self.export().exists() {
            return Ok(Vec::new());
        }
        let read = || ncu_csv::parse(&String::from_utf8(files::read(&self.export())?).context("it is not UTF-8")?);
        read().with_context(|| format!("cannot read {}", self.export().display()))
    }
}
