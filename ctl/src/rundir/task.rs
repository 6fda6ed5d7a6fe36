//! The file in which one `rangeshim` process says who it is and how far it has come.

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
const BEAT: Duration = Duration::from_secs(2);

/// How a launch ended on one node.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LaunchEnd {
    /// The others may finish theirs.
    Quietly,
    /// The others need not go on.
    ForAll,
    Failed,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub host: String,
    pub pid: u32,
    /// See [`Machine::id`].
    pub machine: Option<u64>,
    /// Its number within the launcher's step.
    pub number: Option<u32>,
    pub finished: bool,
    /// The time of day at which it finished, in the journal's unit.
    pub finished_at: u64,
    /// Grows while it lives. Clocks and file times of different nodes cannot be compared.
    pub beat: u64,
    /// The launch of the job that it is in or ready for, from 1. All nodes count alike.
    pub launch: u32,
    /// The latest launch in which its ncu got to a range.
    pub ranged: u32,
    /// The latest launch that has ended here, and how.
    pub ended: Option<(u32, LaunchEnd)>,
    /// What it has brought to each barrier so far.
    #[serde(rename = "said")]
    pub barrier_values: Vec<serde_json::Value>,
    /// Why it gave up.
    pub error: Option<String>,
}

impl Task {
    pub fn this() -> Task {
        Task {
            host: paths::host(),
            pid: std::process::id(),
            machine: Some(Machine::this().id),
            number: launcher::task_number(),
            ..Task::default()
        }
    }

    /// Within a step the name is the task's number, so that thousands of tasks need not read each other's.
    pub fn file(&self, run: &Path) -> PathBuf {
        let name = self.number.map_or_else(|| format!("{}-{}", self.host, self.pid), |number| number.to_string());
        run.join(FOLDER).join(name + ".json")
    }

    fn process(&self) -> ProcessId {
        ProcessId { host: self.host.clone(), machine: self.machine, pid: self.pid, existed_at_ns: None }
    }

    /// Whether the task is known to be at work. That can be known only on its own machine.
    pub fn is_running(&self, here: &Machine) -> bool {
        !self.finished && here.is_running(&self.process()) == Some(true)
    }

    /// Whether the task's process is known to be gone. That can be known only on its own machine.
    pub fn is_known_dead(&self, here: &Machine) -> bool {
        here.is_running(&self.process()) == Some(false)
    }

    /// The tasks of a run, in the same order on every node.
    pub fn all_in(run: &Path) -> Vec<Task> {
        let files = paths::files_in(&run.join(FOLDER), "json").into_iter();
        let mut tasks: Vec<Task> = files.filter_map(|file| json::read_json(&file).ok()?).collect();
        tasks.sort_by_key(|task| (task.number, task.host.clone(), task.pid));
        tasks
    }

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

/// This process's task, whose file is written at each change.
#[derive(Clone)]
pub struct OwnTask {
    file: PathBuf,
    task: Arc<Mutex<Task>>,
}

impl OwnTask {
    pub fn create(run: &Path) -> Result<OwnTask> {
        let task = Task::this();
        let own = OwnTask { file: task.file(run), task: Arc::new(task.into()) };
        own.update(|_| ())?;
        Ok(own)
    }

    pub fn get(&self) -> MutexGuard<'_, Task> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update(&self, change: impl FnOnce(&mut Task)) -> Result<()> {
        let mut task = self.get();
        change(&mut task);
        json::write_json(&self.file, &*task)
    }

    /// Keeps `beat` growing, on a thread of its own, because saving a large report can keep the main one for minutes.
    pub fn start_heartbeat(&self) {
        let own = self.clone();
        std::thread::spawn(move || {
            while !own.get().finished {
                _ = own.update(|task| task.beat += 1);
                std::thread::sleep(BEAT);
            }
        });
    }
}
