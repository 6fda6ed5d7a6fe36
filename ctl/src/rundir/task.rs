//! The file in which one `rangeshim` process says who it is and how far it has come.
//!
//! Such a process is a *task*. The tasks of a job talk to each other only through these files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rangeshim_protocol::process::{Machine, ProcessId};
use serde::{Deserialize, Serialize};

use super::{json, paths};
use crate::base::launcher;

pub const FOLDER: &str = "tasks";
/// How often a `rangeshim` process rewrites its file, to show those on other nodes that it is alive.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// How a launch of the job has ended on one node, which tells the other nodes whether to end their ranks too.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LaunchEnd {
    /// The job's other nodes may let their ranks run on.
    Quietly,
    /// This launch of the job is of no more use, so the job's other nodes end their ranks at once.
    ForAll,
    /// The job or its profiler has failed on this node.
    Failed,
}

/// What one `rangeshim` process tells the job's other nodes about itself. It is saved as JSON in the run directory.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub host: String,
    pub pid: u32,
    /// Identifies the machine on which `pid` is valid; see [`Machine::id`].
    pub machine: Option<u64>,
    /// The process's number among those that one `srun` or `mpirun` has started, if one has.
    pub number: Option<u32>,
    pub finished: bool,
    /// When the process finished its part in the run, in nanoseconds since the Unix epoch.
    pub finished_at: u64,
    /// A heartbeat: a counter that grows while the process lives. It is not a timestamp, because the clocks of
    /// different nodes cannot be compared.
    pub beat: u64,
    /// Which launch of the job this process is running or is ready for, from 1. All nodes number the launches alike.
    pub launch: u32,
    /// The number of the latest launch of the job in which this node's ncu reached a range to profile, or 0.
    pub ranged: u32,
    /// The number of the latest launch of the job that has ended on this node, and how it ended.
    pub ended: Option<(u32, LaunchEnd)>,
    /// Set by the job's first `rangeshim` process once the command's result is complete, which tells the others to stop
    /// waiting.
    pub has_the_result: bool,
    /// The value that this process has contributed at each barrier between the job's `rangeshim` processes. The length
    /// says how many barriers it has reached.
    #[serde(rename = "said")]
    pub barrier_values: Vec<serde_json::Value>,
    /// The exit code of this node's part of the job, if it has failed by itself.
    pub job_failed_with: Option<i32>,
    /// Set if the process has given up. Holds the error message, which the job's other nodes show.
    pub error: Option<String>,
}

impl Task {
    /// The record of this `rangeshim` process, before it has done anything.
    pub fn this() -> Task {
        Task {
            host: paths::host(),
            pid: std::process::id(),
            machine: Some(Machine::this().id),
            number: launcher::task_number(),
            ..Task::default()
        }
    }

    /// The path of this `rangeshim` process's file in `run`. Under `srun` or `mpirun` it is named for the task number,
    /// so that one process can find another's file without reading those of thousands.
    pub fn file(&self, run: &Path) -> PathBuf {
        let name = self.number.map_or_else(|| format!("{}-{}", self.host, self.pid), |number| number.to_string());
        run.join(FOLDER).join(name + ".json")
    }

    fn process(&self) -> ProcessId {
        ProcessId { host: self.host.clone(), machine: self.machine, pid: self.pid, existed_at_ns: None }
    }

    /// Whether this record's `rangeshim` process is known to be running and not finished. That can be known only on its
    /// own machine.
    pub fn is_running(&self, here: &Machine) -> bool {
        !self.finished && here.is_running(&self.process()) == Some(true)
    }

    /// Whether this record's `rangeshim` process is known to be gone. That can be known only on its own machine.
    pub fn is_known_dead(&self, here: &Machine) -> bool {
        here.is_running(&self.process()) == Some(false)
    }

    /// Returns a sort key that puts a job's `rangeshim` processes in the same order on every node.
    pub fn order(&self) -> impl Ord + use<> {
        (self.number, self.host.clone(), self.pid)
    }

    /// Reads the files of all `rangeshim` processes that have joined `run`. They are sorted in the same order on every
    /// node.
    pub fn all_in(run: &Path) -> Vec<Task> {
        let files = paths::files_in(&run.join(FOLDER), "json").into_iter();
        let mut tasks: Vec<Task> = files.filter_map(|file| json::read_json(&file).ok()?).collect();
        tasks.sort_by_key(Task::order);
        tasks
    }

    /// Reads the file of the `rangeshim` process to which `srun` or `mpirun` has given this task `number`, if that
    /// process has joined `run`.
    pub fn numbered(run: &Path, number: u32) -> Option<Task> {
        json::read_json_afresh(&Task { number: Some(number), ..Task::default() }.file(run)).ok()?
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            Some(number) => write!(f, "task {number} on {}", self.host),
            None => write!(f, "{} (pid {})", self.host, self.pid),
        }
    }
}

/// This process's own record in the run directory. Each change is written to its file, for the job's other nodes to
/// read.
#[derive(Clone)]
pub struct OwnTask {
    file: PathBuf,
    task: Arc<Mutex<Task>>,
}

impl OwnTask {
    /// Joins the run by writing the file for this process in the run directory `run`.
    pub fn create(run: &Path) -> Result<OwnTask> {
        let task = Task::this();
        let own = OwnTask { file: task.file(run), task: Arc::new(task.into()) };
        // Every update writes the file, so this empty one creates it.
        own.update(|_| ())?;
        Ok(own)
    }

    pub fn get(&self) -> MutexGuard<'_, Task> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies `change` to this process's record, and writes the record's file again.
    pub fn update(&self, change: impl FnOnce(&mut Task)) -> Result<()> {
        let mut task = self.get();
        change(&mut task);
        json::write_json(&self.file, &*task)
    }

    /// Starts a thread that increments the counter in this process's file, to show other nodes that we are alive. The
    /// main thread cannot do that, because saving a large report can keep it busy for minutes.
    pub fn start_heartbeat(&self) {
        let own = self.clone();
        std::thread::spawn(move || {
            while !own.get().finished {
                _ = own.update(|task| task.beat += 1);
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
    }
}
