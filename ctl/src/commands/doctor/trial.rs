//! Runs a `rangeshim` command on a built-in job, as a user would, and reads its report. Such a *trial* has a time
//! limit, gives way to another job that comes to its GPUs, and leaves no process or file behind.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use rangeshim_protocol::vars;
use serde_json::Value;

use super::gpus::{Gpus, Occupancy};
use crate::base::awake::AwakeInstant;
use crate::base::process_tree::ProcessTree;
use crate::commands::demo::gather_job::OwnTime;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::{StopReason, Watcher};
use crate::nvidia::machine::Gpu;
use crate::rundir::{RunResults, TimesWanted};
use crate::views::json::ReportJson;

/// Variables whose names begin like this are kept from a trial. They would change what it measures, or make it wait for
/// the other tasks of an `srun` or `mpirun` under which `doctor` runs.
const WITHHELD_VARIABLES: [&str; 6] = ["RANGESHIM_", "SLURM_", "OMPI_", "PMI_", "PMIX_", "PET_"];
/// How often a trial asks NVML whether another job has come to its GPUs.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A GPU with more memory than this in use for each of our ranks has another user, even if a container hides the
/// process. A rank's buffers take up to 600 MiB, and the rest is room for CUDA, NCCL and the profiler.
const MOST_MEMORY_OF_A_RANK: u64 = 4 << 30;
/// How many of a trial's last messages are kept.
const KEPT_MESSAGES: usize = 12;

/// What all trials have in common.
pub struct Bench<'a> {
    pub supervisor: Supervisor,
    pub gpus: &'a Gpus<'a>,
    /// The time limit of each trial. Zero means none.
    pub limit: Duration,
}

/// What one trial is to run: `rangeshim COMMAND --out … -- rangeshim JOB`.
pub struct Trial<'a> {
    pub command: Vec<OsString>,
    pub job: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    /// The GPU of each of the job's ranks.
    pub rank_gpus: &'a [&'a Gpu],
    /// How many processes of its own the trial may have on those GPUs.
    pub own_processes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Succeeded,
    Failed,
    TimedOut,
    /// We ended the trial, because another process began to use one of its GPUs.
    GaveWay,
}

pub struct TrialResult {
    pub ending: Ending,
    /// What `rangeshim report --format json` prints of the run. If there is no report it is null, and so is each value
    /// that is looked up in it.
    pub report: Value,
    /// The output of the command and its job.
    pub lines: Vec<String>,
    pub nccl_log: NcclLog,
    /// Whether the GPUs were known to be free before the trial, and were free again after it.
    pub had_gpus_alone: bool,
}

impl TrialResult {
    /// What the ranks of `gather-job` have printed of their own clocks, which each does at its end.
    pub fn own_times(&self) -> Vec<OwnTime> {
        self.lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The last of NCCL's warnings and of what the command and its job have printed, which tell why a trial has failed.
    pub fn messages(&self) -> Vec<&str> {
        let is_message = |line: &&String| !line.is_empty() && serde_json::from_str::<OwnTime>(line).is_err();
        let ours = self.lines.iter().filter(is_message);
        let mut seen = BTreeSet::new();
        let mut all = Vec::from_iter(self.nccl_log.warnings.iter().chain(ours).map(String::as_str));
        all.retain(|message| seen.insert(*message));
        all.split_off(all.len().saturating_sub(KEPT_MESSAGES))
    }
}

impl Bench<'_> {
    /// Runs a trial to its end. Fails only if it cannot be started, or if a signal asks `doctor` to end.
    pub fn run(&self, trial: &Trial) -> Result<TrialResult> {
        let folder = tempfile::tempdir()?;
        let run_path = folder.path().join("run");
        let rangeshim = std::env::current_exe()?;
        let mut command = Command::new(&rangeshim);
        command.args(&trial.command).arg("--out").arg(&run_path).arg("--").arg(&rangeshim).args(&trial.job);
        for (name, _) in std::env::vars_os() {
            let is_withheld = WITHHELD_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start));
            if is_withheld && name != "RANGESHIM_LIB_DIR" && name != vars::LOG {
                command.env_remove(name);
            }
        }
        command.envs(trial.variables.iter().cloned()).stdin(Stdio::null());
        // NCCL writes a log for each process, and puts the pid in the place of `%p`.
        command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT");
        command.env("NCCL_DEBUG_FILE", folder.path().join("nccl-%p.log"));

        let were_free = trial.rank_gpus.iter().all(|gpu| self.gpus.occupancy(gpu) == Occupancy::Free);
        let now = AwakeInstant::now();
        let mut watcher = TrialWatcher { bench: self, trial, start: now, last_look: now, lines: Vec::new() };
        let outcome = self.supervisor.run_captured(command, &mut watcher)?;
        self.supervisor.check()?;
        let ending = match outcome.stopped {
            Some(StopReason::TimeLimit) => Ending::TimedOut,
            Some(_) => Ending::GaveWay,
            None if outcome.status.success() => Ending::Succeeded,
            None => Ending::Failed,
        };
        let report = match RunResults::load(&run_path, TimesWanted::Yes) {
            Ok(results) => serde_json::to_value(ReportJson::of(&results))?,
            Err(_) => Value::Null,
        };
        Ok(TrialResult {
            ending,
            report,
            lines: watcher.lines,
            nccl_log: NcclLog::read(folder.path()),
            had_gpus_alone: were_free && self.gpus.become_free(trial.rank_gpus),
        })
    }
}

struct TrialWatcher<'a> {
    bench: &'a Bench<'a>,
    trial: &'a Trial<'a>,
    start: AwakeInstant,
    last_look: AwakeInstant,
    lines: Vec<String>,
}

impl TrialWatcher<'_> {
    /// Whether the trial's GPUs have more processes, or more memory in use, than the trial explains. Processes are only
    /// counted, because in a container NVML's pids are not ours. A rank that is listed on a peer's GPU too counts once.
    fn has_company(&self) -> bool {
        let Trial { rank_gpus, own_processes, .. } = *self.trial;
        let gpus = self.bench.gpus;
        let pids = BTreeSet::from_iter(rank_gpus.iter().filter_map(|gpu| gpus.processes(gpu)).flatten());
        let is_too_full = |gpu: &&Gpu| {
            let ranks_on_it = rank_gpus.iter().filter(|other| other.index == gpu.index).count() as u64;
            gpus.used_memory(gpu).is_some_and(|bytes| bytes > ranks_on_it * MOST_MEMORY_OF_A_RANK)
        };
        pids.len() > own_processes || rank_gpus.iter().any(is_too_full)
    }
}

impl Watcher for TrialWatcher<'_> {
    fn check(&mut self, _: &ProcessTree) -> Result<Option<StopReason>> {
        if !self.bench.limit.is_zero() && self.start.elapsed() > self.bench.limit {
            return Ok(Some(StopReason::TimeLimit));
        }
        if !self.bench.gpus.may_use_busy && self.last_look.elapsed() > LOOK_INTERVAL {
            self.last_look = AwakeInstant::now();
            return Ok(self.has_company().then_some(StopReason::Peer));
        }
        Ok(None)
    }

    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        // What a job prints while we end it is only about that.
        if stopping.is_none() {
            self.lines.push(String::from_utf8_lossy(line).trim_end().into());
        }
    }
}

/// What we use of NCCL's log. The rest, which names the host and its addresses, is dropped.
#[derive(Default)]
pub struct NcclLog {
    /// How the ranks are connected, as `P2P/CUMEM`, `SHM/direct` or `NET/Socket`.
    pub transports: BTreeSet<String>,
    pub warnings: Vec<String>,
}

impl NcclLog {
    /// Reads the logs of all ranks, which are the only plain files in `folder`.
    fn read(folder: &Path) -> NcclLog {
        let mut log = NcclLog::default();
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let bytes = std::fs::read(entry.path()).unwrap_or_default();
            String::from_utf8_lossy(&bytes).lines().for_each(|line| log.take_line(line));
        }
        log
    }

    /// Takes a line such as `node:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read`.
    fn take_line(&mut self, line: &str) {
        if let Some(at) = line.find("NCCL WARN ") {
            self.warnings.push(line[at..].into());
        } else if line.contains("NCCL INFO Channel ")
            && let Some((_, transport)) = line.split_once(" via ")
        {
            self.transports.insert(Vec::from_iter(transport.trim().split('/').take(2)).join("/"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transports_and_warnings_are_read_without_the_hosts_name() {
        let mut log = NcclLog::default();
        for line in [
            "node:7:9 [0] NCCL INFO Channel 00/02 : 0 1",
            "node:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
            "node:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[0] [send] via NET/Socket/0",
            "node:7:9 [0] NCCL INFO Channel 01 : 0[0] -> 1[1] via SHM/direct/direct",
            "[2027-01-01 10:00:00] node:7:9 [0] init.cc:1 NCCL WARN Cuda failure 2 'out of memory'",
        ] {
            log.take_line(line);
        }
        assert_eq!(Vec::from_iter(log.transports), ["NET/Socket", "P2P/CUMEM", "SHM/direct"]);
        assert_eq!(log.warnings, ["NCCL WARN Cuda failure 2 'out of memory'"]);
    }
}
