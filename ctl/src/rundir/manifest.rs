//! The manifest, `run.json`, which says what was asked of a run. The first `rangeshim` process to come writes it, and
//! it never changes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rangeshim_analysis::report::Owed;
use rangeshim_protocol::{CommKernels, Policy, vars};
use serde::{Deserialize, Serialize};

use super::json::read_json;
use crate::base::{embedded, launcher, secrets};

pub(super) const FILE: &str = "run.json";
/// The version of the format of `run.json` that this rangeshim writes, and the newest that it reads.
const FORMAT: u32 = 1;

/// The `rangeshim` subcommand that has made a run directory.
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
    /// The command's name, as it appears in a run directory's name and in the JSON report.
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

    /// The results without which a run of this command counts as failed.
    fn owes(self) -> Owed {
        match self {
            CommandName::Run => Owed::NOTHING,
            CommandName::Counters => Owed::RANGES,
            CommandName::Explain => Owed::STEP,
            CommandName::Nsys => Owed::NSYS_REPORTS,
            _ => Owed::RANKS,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{} has format {format}, newer than the {FORMAT} that this rangeshim reads; upgrade rangeshim", .run.display())]
struct FormatTooNew {
    run: PathBuf,
    format: u64,
}

/// What was asked of a run: the subcommand, the job, and what to measure. It is saved as `run.json` in the run
/// directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub command: CommandName,
    /// The job's program and arguments, with any secrets masked. See [`Manifest::job`].
    job: Vec<String>,
    /// The job's masked program and arguments as bytes. It is stored only if one of them is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    job_bytes: Option<Vec<Vec<u8>>>,
    pub select: String,
    pub ranks: String,
    pub marker: String,
    pub metrics: String,
    /// Whether the job ran over the demo's CPU imitations of CUDA and NCCL, and not on a GPU.
    pub stand_ins: bool,
    /// Slurm's job id and job step, or MPI's name for the job, if `srun` or `mpirun` has started the run.
    pub step: Option<String>,
    /// The results without which the run counts as failed. The manifests of version 0.1.0 lack this.
    owed: Option<Owed>,
    /// The file from which the running job keeps reading what to measure, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_file: Option<PathBuf>,
    /// The globs of `--comm-kernel` or `RANGESHIM_COMM_KERNELS`, joined by `+`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comm_kernels: Option<String>,
    /// On how many nodes the command was to run, by its `--nodes` or by the job's own options.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    /// The CUPTI that the user has named, unless its path is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cupti: Option<String>,
    /// All the library's settings for the run. They are not saved, so a manifest that was read from a file has the
    /// defaults here.
    #[serde(skip)]
    pub policy: Policy,
}

impl Manifest {
    /// Describes a run of `command` on `job`, with any secrets in the job's arguments masked.
    pub fn new(command: CommandName, job: &[OsString], policy: &Policy) -> Manifest {
        let job = secrets::mask(&Vec::from_iter(job.iter().map(|word| word.as_encoded_bytes())));
        Manifest {
            format: FORMAT,
            command,
            job: job.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect(),
            // A JSON string must be UTF-8, so the job's exact bytes are stored too if any word of its command line is
            // not.
            job_bytes: job.iter().any(|word| str::from_utf8(word).is_err()).then_some(job),
            select: policy.select.to_string(),
            ranks: policy.ranks.to_string(),
            marker: policy.marker.to_string(),
            metrics: policy.mode.metrics().to_string(),
            stand_ins: vars::get(embedded::STAND_INS_VARIABLE).is_some(),
            // Record the id of the Slurm job step or MPI job that we run under, if any. It tells the `rangeshim`
            // processes of this job from those of another that uses the same directory.
            step: launcher::step(),
            owed: Some(command.owes()),
            policy_file: None,
            comm_kernels: None,
            nodes: None,
            cupti: policy.mode.cupti().and_then(Path::to_str).map(String::from),
            policy: policy.clone(),
        }
    }

    /// The job's program and arguments, with any secrets masked. They are masked again here, because an older release
    /// stored them unmasked.
    pub fn job(&self) -> Vec<Vec<u8>> {
        self.job_bytes.as_deref().map_or_else(|| secrets::mask(&self.job), secrets::mask)
    }

    /// Takes the job's line from the manifest of this node, `own`. The saved one is that of the node that came first,
    /// and may have another `--node-rank`.
    pub fn take_job_of(&mut self, own: &Manifest) {
        self.job.clone_from(&own.job);
        self.job_bytes.clone_from(&own.job_bytes);
    }

    /// Whether the `rangeshim` processes with these two manifests may be parts of one run. The job's arguments are not
    /// compared, since they may differ from node to node.
    pub fn asks_the_same_as(&self, other: &Manifest) -> bool {
        let settings = |run: &Manifest| [&run.select, &run.ranks, &run.marker, &run.metrics].map(String::clone);
        self.command == other.command && self.step == other.step && settings(self) == settings(other)
    }

    /// Whether each node, or each task of `srun` or `mpirun`, was to run a `rangeshim` command of its own.
    pub fn has_several_commands(&self) -> bool {
        self.step.is_some() || self.nodes.is_some_and(|nodes| nodes > 1)
    }

    /// Whether the run directory gets reports of Nsight Compute or Nsight Systems.
    pub fn is_under_nsight(&self) -> bool {
        matches!(self.command, CommandName::Ncu | CommandName::Nsys | CommandName::NsysOverhead)
    }

    /// The kernels that the user has said wait for peers.
    pub fn comm_kernels(&self) -> CommKernels {
        self.comm_kernels.as_ref().and_then(|globs| globs.parse().ok()).unwrap_or_default()
    }

    /// The results without which this run counts as failed.
    pub fn owed(&self) -> Owed {
        self.owed.unwrap_or(self.command.owes())
    }

    /// Reads a run's `run.json`, and tolerates a damaged one, because the rest of the run can be read without it.
    /// Returns the manifest if the file is good, and a warning if it is damaged. Fails only if the run's format is too
    /// new.
    pub fn read_if_whole(directory: &Path) -> Result<(Option<Manifest>, Option<String>)> {
        match Manifest::read(directory) {
            Ok(manifest) => Ok((manifest, None)),
            Err(error) if error.is::<FormatTooNew>() => Err(error),
            Err(error) => Ok((None, Some(format!("{error:#}")))),
        }
    }

    /// Reads the `run.json` of a run directory. Returns `None` if there is none, as when the library was preloaded by
    /// hand and no `rangeshim` command made the directory.
    pub fn read(directory: &Path) -> Result<Option<Manifest>> {
        // The format number is checked before the other fields are parsed, since a newer format may have changed those.
        let Some(value) = read_json::<serde_json::Value>(&directory.join(FILE))? else { return Ok(None) };
        if let Some(newer) = value["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            return Err(FormatTooNew { run: directory.into(), format: newer }.into());
        }
        serde_json::from_value(value).with_context(|| format!("{} is not rangeshim's", directory.join(FILE).display()))
    }
}

/// Fails if the folder `run` has neither a `run.json` nor journals of ranks. Journals alone are enough, because a
/// `RANGESHIM_DIR` that only the library has written holds nothing else.
pub fn check_is_a_run(run: &Path, has_journals: bool) -> Result<()> {
    let is_a_run = has_journals || Manifest::read(run)?.is_some();
    ensure!(
        is_a_run,
        "{} is not a run directory: it has no run.json and no journal. Name a folder under ./rangeshim-runs, or the \
         one that was given to --out",
        run.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_owed_comes_from_the_command_only_if_the_manifest_does_not_say() {
        let mut json = serde_json::to_value(Manifest::new(CommandName::Nsys, &[], &Policy::default())).unwrap();
        json["owed"] = serde_json::to_value(Owed::RANKS).unwrap();
        assert_eq!(serde_json::from_value::<Manifest>(json.clone()).unwrap().owed(), Owed::RANKS);
        json.as_object_mut().unwrap().remove("owed");
        assert_eq!(serde_json::from_value::<Manifest>(json).unwrap().owed(), Owed::NSYS_REPORTS);
    }
}
