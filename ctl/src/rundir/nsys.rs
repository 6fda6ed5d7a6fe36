//! The files that Nsight Systems leaves in a run directory, and which node or task of `srun` or `mpirun` has written
//! each.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use rangeshim_analysis::job::Job;
use rangeshim_protocol::journal::{Identity, Snapshot};

use super::paths;
use super::task::Task;
use crate::base::launcher;

/// The folder in a run directory that holds the nsys reports of all nodes.
pub const FOLDER: &str = "nsys";
/// The extension of a finished nsys report.
pub const REPORT: &str = "nsys-rep";
/// The extension of nsys's raw trace, which it leaves behind only if it could not make a report of it.
pub const STREAM: &str = "qdstrm";

/// The files with this `extension` that nsys has left in a run directory, apart from empty ones.
pub fn files(run: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = paths::files_in(&run.join(FOLDER), extension);
    files.retain(|path| path.metadata().is_ok_and(|metadata| metadata.len() != 0));
    files
}

/// How the names of nsys's files from `host` begin. The task number of `srun` or `mpirun` follows, or else a pid.
fn file_name_prefix(host: &str) -> String {
    // Dots are replaced, because nsys would take what follows one for a file extension.
    format!("{}-", host.replace('.', "_"))
}

/// The path at which nsys is to write the report for this `rangeshim` process, without the extension.
pub fn output(run: &Path) -> PathBuf {
    let task_or_pid = launcher::task_number().unwrap_or_else(std::process::id);
    run.join(FOLDER).join(format!("{}{task_or_pid}", file_name_prefix(&paths::host())))
}

/// A message for each nsys report that is missing from `run`, although a rank of `job` has opened the range to be
/// traced. `tasks` are all the run's `rangeshim` processes, in order.
pub fn missing_reports(run: &Path, job: &Job, tasks: &[Task]) -> Vec<String> {
    let reports = files(run, REPORT);
    let raw_traces = files(run, STREAM);
    let traced_ranks = job.ranks().iter().filter(|rank| rank.journal.ranges_made != 0);
    // List the nsys processes that have traced a rank, and so must each have written a report. There is one nsys for
    // each node, or for each task of srun or mpirun.
    let owners: BTreeSet<_> = traced_ranks.map(|rank| ReportOwner::of(&rank.journal, tasks)).collect();
    // Build the error message for an nsys process that has written no report. If it has left a raw `.qdstrm` trace,
    // only the conversion has failed, and the user can redo that.
    let message = |owner: ReportOwner| match raw_traces.iter().find(|path| owner.has_written(path)) {
        Some(raw_trace) => format!(
            "nsys {owner} could not make a report of {}. Convert that file with QdstrmImporter, from a full install of \
             the same version of Nsight Systems",
            raw_trace.display()
        ),
        None => format!(
            "nsys has written no report {owner}, although its capture window opened. Its messages may say why; it does \
             not follow a process that was forked with no exec"
        ),
    };
    owners.into_iter().filter(|owner| !reports.iter().any(|path| owner.has_written(path))).map(message).collect()
}

/// Identifies the nsys process that must write the report with a rank's trace. Where `srun` or `mpirun` starts an nsys
/// for each rank, it is the one with the rank's task number. Otherwise it is any nsys on the rank's host.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ReportOwner {
    host: String,
    task: Option<u32>,
}

impl ReportOwner {
    /// The nsys that traces the rank of `journal`. `tasks` are all the run's `rangeshim` processes, in order.
    pub fn of(journal: &Snapshot, tasks: &[Task]) -> ReportOwner {
        let host = journal.origin.host.clone();
        let Identity { rank, world_size, .. } = journal.identity;
        // If the job has as many `rangeshim` processes as ranks, we assume that task N of srun or mpirun runs rank N
        // under its own nsys. Otherwise we cannot tell which nsys traces the rank, and accept a report from any on its
        // host.
        let is_each_task_a_rank = world_size == Some(tasks.len() as u32);
        let task = match tasks.get(rank as usize) {
            Some(task) if is_each_task_a_rank && task.host == host => task.number,
            _ => None,
        };
        ReportOwner { host, task }
    }

    /// Whether `file` is from this nsys, going by its name, which is `HOST-NUMBER.EXTENSION`.
    pub fn has_written(&self, file: &Path) -> bool {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let Some(number) = stem.strip_prefix(&file_name_prefix(&self.host)) else { return false };
        number.parse::<u32>().is_ok_and(|number| self.task.is_none_or(|task| task == number))
    }
}

impl fmt::Display for ReportOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(task) = self.task {
            write!(f, "for task {task} ")?;
        }
        write!(f, "on {}", self.host)
    }
}
