//! `run.json`: what was asked of a run. The first task writes it, and it never changes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rangeshim_analysis::report::Owed;
use rangeshim_protocol::Policy;
use serde::{Deserialize, Serialize};

use super::json::read_json;
use crate::base::{launcher, secrets};

pub(super) const FILE: &str = "run.json";
const FORMAT: u32 = 1;

/// The command that has made a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CommandName {
    Counters,
    Demo,
    Explain,
    List,
    Ncu,
    Nsys,
    NsysOverhead,
    Run,
}

impl CommandName {
    pub fn as_str(self) -> &'static str {
        match self {
            CommandName::Counters => "counters",
            CommandName::Demo => "demo",
            CommandName::Explain => "explain",
            CommandName::List => "list",
            CommandName::Ncu => "ncu",
            CommandName::Nsys => "nsys",
            CommandName::NsysOverhead => "nsys-overhead",
            CommandName::Run => "run",
        }
    }

    /// What a run of this command owes if its manifest does not say, as those of version 0.1.0 do not.
    fn usually_owes(self) -> Owed {
        match self {
            CommandName::Run => Owed::NOTHING,
            CommandName::Counters => Owed::RANGES,
            CommandName::Nsys => Owed::NSYS_REPORTS,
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
    pub command: CommandName,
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
    /// The policy file that the job follows while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_file: Option<PathBuf>,
    /// The whole policy. It is not stored, so only the process that starts the run has it.
    #[serde(skip)]
    pub policy: Policy,
}

impl Manifest {
    pub fn new(command: CommandName, job: &[OsString], policy: &Policy, owed: Owed) -> Manifest {
        let job = secrets::mask(&Vec::from_iter(job.iter().map(|word| word.as_encoded_bytes())));
        Manifest {
            format: FORMAT,
            command,
            job: job.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect(),
            job_bytes: job.iter().any(|word| str::from_utf8(word).is_err()).then_some(job),
            select: policy.select.to_string(),
            ranks: policy.ranks.to_string(),
            marker: policy.marker.to_string(),
            metrics: policy.mode.metrics().to_string(),
            stand_ins: false,
            step: launcher::step(),
            owed: Some(owed),
            policy_file: None,
            policy: policy.clone(),
        }
    }

    /// The job's words. They are masked again, for a run of a release that stored them as they were.
    pub fn job(&self) -> Vec<Vec<u8>> {
        self.job_bytes.as_deref().map_or_else(|| secrets::mask(&self.job), secrets::mask)
    }

    /// Whether two commands may be parts of one run. The job's words are not compared, since each node has its own.
    pub fn asks_the_same_as(&self, other: &Manifest) -> bool {
        let settings = |it: &Manifest| [&it.select, &it.ranks, &it.marker, &it.metrics].map(String::clone);
        self.command == other.command && self.step == other.step && settings(self) == settings(other)
    }

    /// Whether the run directory gets reports of Nsight Compute or Nsight Systems.
    pub fn is_under_nsight(&self) -> bool {
        matches!(self.command, CommandName::Ncu | CommandName::Nsys | CommandName::NsysOverhead)
    }

    pub fn owed(&self) -> Owed {
        self.owed.unwrap_or(self.command.usually_owes())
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

/// Fails unless `run` has a manifest, or `has_journals` as a plain `RANGESHIM_DIR` does.
pub fn check_is_a_run(run: &Path, has_journals: bool) -> Result<()> {
    let is_a_run = has_journals || Manifest::read(run)?.is_some();
    ensure!(is_a_run, "{} is not a run directory: it has no run.json and no journal", run.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_owed_comes_from_the_command_only_if_the_manifest_does_not_say() {
        let mut json =
            serde_json::to_value(Manifest::new(CommandName::Nsys, &[], &Policy::default(), Owed::RANKS)).unwrap();
        assert_eq!(serde_json::from_value::<Manifest>(json.clone()).unwrap().owed(), Owed::RANKS);
        json.as_object_mut().unwrap().remove("owed");
        assert_eq!(serde_json::from_value::<Manifest>(json).unwrap().owed(), Owed::NSYS_REPORTS);
    }
}
