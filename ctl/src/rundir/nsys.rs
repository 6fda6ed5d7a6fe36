//! The files that Nsight Systems leaves in a run directory, and whose they are.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use rangeshim_analysis::job::Job;
use rangeshim_protocol::journal::{Identity, Snapshot};

use super::paths;
use super::task::Task;
use crate::base::launcher;

/// In a run directory, the reports of all nodes.
pub const FOLDER: &str = "nsys";
pub const REPORT: &str = "nsys-rep";
pub const STREAM: &str = "qdstrm";

/// The files of one kind that nsys has left in a run directory.
pub fn files(run: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = paths::files_in(&run.join(FOLDER), extension);
    files.retain(|path| path.metadata().is_ok_and(|it| it.len() != 0));
    files
}

/// The start of the names of a host's files.
fn prefix(host: &str) -> String {
    // nsys would take what follows a dot for an extension.
    format!("{}-", host.replace('.', "_"))
}

/// The path of this task's report, less its extension.
pub fn output(run: &Path) -> PathBuf {
    let task = launcher::task_number().unwrap_or_else(std::process::id);
    run.join(FOLDER).join(format!("{}{task}", prefix(&paths::host())))
}

/// A message for each report that nsys owes to `run`, because a rank of `job` has opened its window, and has not written.
/// `tasks` are all of the run's, in order.
pub fn missing_reports(run: &Path, job: &Job, tasks: &[Task]) -> Vec<String> {
    let [reports, streams] = [REPORT, STREAM].map(|extension| files(run, extension));
    let traced = job.ranks().iter().filter(|rank| rank.journal.ranges_made != 0);
    let owners: BTreeSet<_> = traced.map(|rank| ReportOwner::of(&rank.journal, tasks)).collect();
    let message = |owner: ReportOwner| match streams.iter().find(|path| owner.has(path)) {
        Some(stream) => format!(
            "nsys {owner} could not make a report of {}. QdstrmImporter, from a whole Nsight Systems of the same \
             version, can",
            stream.display()
        ),
        None => format!(
            "nsys has written no report {owner}, although the window opened. Its messages may say why; it does not \
             follow a process that was forked with no exec"
        ),
    };
    owners.into_iter().filter(|owner| !reports.iter().any(|path| owner.has(path))).map(message).collect()
}

/// Whose nsys owes the report of a rank: its own task's where each task is a rank, and otherwise any on its host.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ReportOwner {
    host: String,
    task: Option<u32>,
}

impl ReportOwner {
    /// The owner of a rank's report. `tasks` are all of the run's, in order.
    pub fn of(journal: &Snapshot, tasks: &[Task]) -> ReportOwner {
        let (host, Identity { rank, world_size, .. }) = (journal.origin.host.clone(), journal.identity.clone());
        let own = tasks.get(rank as usize).filter(|task| task.host == host && world_size == Some(tasks.len() as u32));
        ReportOwner { task: own.and_then(|task| task.number), host }
    }

    pub fn has(&self, file: &Path) -> bool {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        stem.strip_prefix(&prefix(&self.host))
            .and_then(|rest| rest.parse::<u32>().ok())
            .is_some_and(|task| self.task.is_none_or(|own| own == task))
    }
}

impl fmt::Display for ReportOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.task.map_or(Ok(()), |task| write!(f, "for task {task} "))?;
        write!(f, "on {}", self.host)
    }
}
