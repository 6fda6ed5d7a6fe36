//! A `rangeshim` process that fails before it has joined the job's other ones leaves the reason in a file in the run
//! directory, a *refusal*. Without that, they would wait for it until their timeout.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::task::Task;
use super::{json, paths};
use crate::base::{launcher, secrets};

const FOLDER: &str = "refusals";
/// A file in which a node says that it has failed may be left over from an earlier try with the same `--out`. Without
/// `srun` or `mpirun` to tell tries apart, such a file is ignored if it was written this long or longer before the run
/// began.
const STALE_AFTER: Duration = Duration::from_secs(20);

/// The file in which one of a job's `rangeshim` processes tells the others why it will not join them.
#[derive(Serialize, Deserialize)]
struct Refusal {
    who: String,
    why: String,
    /// Slurm's job id and job step, or MPI's name for the job. It tells one try at starting the job from the next.
    step: Option<String>,
    /// The arguments of the `rangeshim` process that has failed. If they differ from the reader's own, this file is
    /// left over from another try at starting the job.
    line: Vec<String>,
}

/// This process's arguments, in a form that is equal on all nodes of a job. Secrets are masked, and the digits after
/// `--` are removed, since each node may have a number of its own there, such as `--node-rank`.
fn comparable_arguments() -> Vec<String> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1).map(OsString::into_encoded_bytes));
    let masked = secrets::mask(&arguments);
    let mut words = Vec::from_iter(masked.iter().map(|word| String::from_utf8_lossy(word).into_owned()));
    for job_word in words.iter_mut().skip_while(|word| *word != "--") {
        job_word.retain(|c| !c.is_ascii_digit());
    }
    words
}

/// Leaves a file in the run directory that tells the job's other nodes `why` this one will not join them.
pub fn write(run: &Path, why: &str) -> Result<()> {
    let task = Task::this();
    let folder = run.join(FOLDER);
    std::fs::create_dir_all(&folder)?;
    let refusal =
        Refusal { who: task.to_string(), why: why.into(), step: launcher::step(), line: comparable_arguments() };
    json::write_json(&folder.join(format!("{}-{}.json", task.host, task.pid)), &refusal)
}

/// Looks for a *refusal*: a file in which a `rangeshim` process on another node says that it has failed before it could
/// join this `run`. Returns a message with the first one's author and reason, or `None` if there is none. Files that
/// are unreadable, or left over from an earlier try at starting the job in the same folder, are ignored.
pub fn find(run: &Path) -> Option<String> {
    // A file's time comes from the file server's clock, which may differ from ours. So we compare it only with the
    // times of other files.
    let written_at = |file: &Path| -> Option<SystemTime> { file.metadata().ok()?.modified().ok() };
    paths::files_in(&run.join(FOLDER), "json").iter().find_map(|file| {
        let refusal: Refusal = json::read_json(file).ok()??;
        let run_began_at = written_at(&run.join(super::manifest::FILE))?;
        // Another node's failure report may be left over from an earlier attempt to start the job in this directory.
        // One that is newer than `run.json` is surely current. An older one may be too, since a node can fail before a
        // slower node has written `run.json`, so it is checked further.
        let is_of_this_try = match run_began_at.duration_since(written_at(file)?) {
            Ok(age_when_run_began) => refusal.is_of_this_try(age_when_run_began),
            Err(_written_after_run_began) => true,
        };
        is_of_this_try.then(|| format!("{} has stopped: {}", refusal.who, refusal.why))
    })
}

impl Refusal {
    /// Whether this report of a failure, which was written before the run began, is from a node of this same job, and
    /// not left over from an earlier try at starting it.
    fn is_of_this_try(&self, age_when_run_began: Duration) -> bool {
        let is_same_command = self.line == comparable_arguments() && self.step == launcher::step();
        is_same_command && (self.step.is_some() || age_when_run_began < STALE_AFTER)
    }
}
