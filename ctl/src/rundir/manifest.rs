//! `run.json`: what was asked of a run. The first task writes it, and it never changes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rangeshim_protocol::Policy;
use serde::{Deserialize, Serialize};

use super::json::read_json;
use crate::base::{launcher, secrets};

pub(super) const FILE: &str = "run.json";
const FORMAT: u32 = 1;

/// What a run must hold to be the result that was asked for. Its report has an error for each part that is missing.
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

    /// For a manifest that does not say what is owed, as those of version 0.1.0 do not.
    fn implied_by(command: &str) -> Owed {
        match command {
            "run" => Owed::NOTHING,
            "counters" => Owed::RANGES,
            "nsys" => Owed::NSYS_REPORTS,
            _ => Owed::RANKS,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{} has format {}, newer than the {FORMAT} that this rangeshim reads; upgrade rangeshim", .0.display(), .1)]
struct TooNew(PathBuf, u64);

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub command: String,
    /// The job's words, with their secrets masked. See [`Manifest::job`].
    job: Vec<String>,
    /// The same as bytes, if any of them is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    job_bytes: Option<Vec<Vec<u8>>>,
    pub select: String,
    pub ranks: String,
    pub marker: String,
    pub metrics: String,
    /// Whether the job ran over the CPU stand-ins.
    pub stand_ins: bool,
    /// Slurm's job and step, or MPI's name for the job.
    pub step: Option<String>,
    owed: Option<Owed>,
    /// Only of a run that this process starts.
    #[serde(skip)]
    pub policy: Policy,
}

impl Manifest {
    pub fn new(command: &str, job: &[OsString], policy: &Policy, owed: Owed) -> Manifest {
        let job = secrets::mask(&Vec::from_iter(job.iter().map(|word| word.as_encoded_bytes())));
        Manifest {
            format: FORMAT,
            command: command.into(),
            job: job.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect(),
            job_bytes: job.iter().any(|word| str::from_utf8(word).is_err()).then_some(job),
            select: policy.select.to_string(),
            ranks: policy.ranks.to_string(),
            marker: policy.marker.to_string(),
            metrics: policy.mode.metrics().to_string(),
            stand_ins: false,
            step: launcher::step(),
            owed: Some(owed),
            policy: policy.clone(),
        }
    }

    /// The job's words. They are masked again, for a run of a release that stored them as they were.
    pub fn job(&self) -> Vec<Vec<u8>> {
        self.job_bytes.as_deref().map_or_else(|| secrets::mask(&self.job), secrets::mask)
    }

    /// Whether the run directory gets reports of Nsight Compute or Nsight Systems.
    pub fn is_under_nsight(&self) -> bool {
        self.command.starts_with("ncu") || self.command.starts_with("nsys")
    }

    pub fn owed(&self) -> Owed {
        self.owed.unwrap_or_else(|| Owed::implied_by(&self.command))
    }

    /// The manifest, or why it cannot be read. The rest of a run can be read without it, unless its format is too new.
    pub fn read_if_whole(directory: &Path) -> Result<(Option<Manifest>, Option<String>)> {
        match Manifest::read(directory) {
            Err(error) if !error.is::<TooNew>() => Ok((None, Some(format!("{error:#}")))),
            read => Ok((read?, None)),
        }
    }

    /// The manifest of a run directory. One that only the library wrote has none.
    pub fn read(directory: &Path) -> Result<Option<Manifest>> {
        let Some(value) = read_json::<serde_json::Value>(&directory.join(FILE))? else { return Ok(None) };
        if let Some(newer) = value["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            return Err(TooNew(directory.into(), newer).into());
        }
        serde_json::from_value(value).with_context(|| format!("{} is not rangeshim's", directory.join(FILE).display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_owed_comes_from_the_command_only_if_the_manifest_does_not_say() {
        let mut json = serde_json::to_value(Manifest::new("nsys", &[], &Policy::default(), Owed::RANKS)).unwrap();
        assert_eq!(serde_json::from_value::<Manifest>(json.clone()).unwrap().owed(), Owed::RANKS);
        json.as_object_mut().unwrap().remove("owed");
        assert_eq!(serde_json::from_value::<Manifest>(json).unwrap().owed(), Owed::NSYS_REPORTS);
    }
}
