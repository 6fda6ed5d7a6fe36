//! The run directory: what was asked, who took part, and where their journals and results lie.

mod job;
mod json;
pub mod lives;
mod manifest;
pub mod ncu;
pub mod nsys;
mod originals;
mod paths;
pub mod refusals;
mod results;
pub mod task;
mod times;
pub mod traces;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use rangeshim_analysis::report::Owed;
use rangeshim_protocol::journal;
use rangeshim_protocol::process::Machine;

pub use self::job::{
    KeptCalls, LoadedJob, holds_for_all_chosen_ranks, journal_files, load_job, read_freshest, readable_journals,
};
pub use self::json::{create_json, draft_in, read_json, read_json_afresh, write_json};
pub use self::manifest::{CommandName, Manifest, check_is_a_run};
pub use self::originals::collect_journals;
pub use self::paths::{SURVEY_FOLDER, diagnosis_file, diagnosis_files, files_in, host, reading_files, time_files};
pub use self::results::{RunResults, TimesWanted};
use self::task::{OwnTask, Task};
use crate::base::{output, secrets, shell};

const ROOT: &str = "rangeshim-runs";

/// Who else may be using a run directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Nobody,
    /// The job's other nodes or tasks, which wait for each other.
    Peers,
    /// Whichever other nodes or tasks come while this one runs. Its job must start, even if it is a requeued one whose
    /// `--out` holds an earlier attempt.
    Anyone,
}

/// A run directory that this process takes part in, until it is dropped.
pub struct RunDir {
    pub path: PathBuf,
    pub task: OwnTask,
}

impl RunDir {
    /// The path that [`RunDir::open`] would try first.
    pub fn planned(out: Option<&Path>, manifest: &Manifest) -> Result<PathBuf> {
        let by_time =
            || format!("{}-{}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"), manifest.command.as_str());
        let default = || Path::new(ROOT).join(manifest.step.clone().unwrap_or_else(by_time));
        Ok(std::path::absolute(out.map_or_else(default, Path::to_owned))?)
    }

    /// Starts a run, or joins the one that another node or task of the job has started.
    pub fn open(out: Option<&Path>, manifest: &Manifest, sharing: Sharing) -> Result<RunDir> {
        let first = RunDir::planned(out, manifest)?;
        let mut path = first.clone();
        for attempt in 2.. {
            let may_share = sharing != Sharing::Nobody && (out.is_some() || manifest.step.is_some());
            let entered = enter(&path, manifest, may_share);
            if entered.with_context(|| format!("cannot use the run directory {}", path.display()))? {
                break;
            }
            ensure!(
                out.is_none() || sharing == Sharing::Anyone,
                "{} already holds a run, and nothing is overwritten; choose another --out. If this is another node of that job, give each the same line, with --nodes N",
                path.display(),
            );
            path = attempt_beside(&first, attempt);
        }
        Ok(RunDir { task: OwnTask::create(&path)?, path })
    }

    /// Where this task keeps what its job prints while `--stop-after` ends it.
    pub fn ending_log(&self) -> PathBuf {
        self.path.join(format!("ending-{}.log", self.task.get().number.unwrap_or(0)))
    }

    /// Whether this is the one task that prints for a step.
    pub fn is_first_task(&self) -> bool {
        self.task.get().number.is_none_or(|number| number == 0)
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        collect_journals(&self.path);
        _ = self.task.update(|task| {
            task.finished = true;
            task.finished_at = journal::now();
        });
    }
}

/// Makes a folder for reports of Nsight, which record the job's line. If that has a secret, no other user can open it.
pub fn create_nsight_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
    if secrets::are_on_own_command_line() {
        let owner_only = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        if let Err(error) = fs::set_permissions(path, owner_only) {
            output::warn(format_args!("{} could not be made private: {error}", path.display()));
        }
    }
    Ok(())
}

/// The folder for an attempt after the first, as `run-2` beside `run`.
fn attempt_beside(first: &Path, attempt: u32) -> PathBuf {
    let mut name = first.components().as_path().as_os_str().to_owned();
    name.push(format!("-{attempt}"));
    name.into()
}

/// The folder of the latest attempt, if `rangeshim run` has been started again with `run` for its `--out`.
pub fn later_attempt(run: &Path) -> Option<PathBuf> {
    let is_of_run =
        |folder: &PathBuf| matches!(Manifest::read(folder), Ok(Some(manifest)) if manifest.command == CommandName::Run);
    (2..).map(|attempt| attempt_beside(run, attempt)).take_while(is_of_run).last()
}

/// Starts a run in `path`, or joins the one there if it is the same job and still under way. Returns whether it did either.
fn enter(path: &Path, manifest: &Manifest, may_share: bool) -> Result<bool> {
    fs::create_dir_all(path)?;
    let was_written_by_the_library_alone = !path.join(manifest::FILE).exists() && !journal_files(path)?.is_empty();
    if was_written_by_the_library_alone {
        return Ok(false);
    }
    fs::create_dir_all(path.join(task::FOLDER))?;
    if create_json(&path.join(manifest::FILE), manifest)? {
        return Ok(true);
    }
    let Ok(Some(present)) = Manifest::read(path) else { return Ok(false) };
    Ok(may_share && present.asks_the_same_as(manifest) && has_room_for_this_task(path, manifest))
}

/// Whether the run in `path` is still under way, and this process can be one more of its tasks.
fn has_room_for_this_task(path: &Path, manifest: &Manifest) -> bool {
    let me = Task::this();
    // A file under our own number means that this is a second command in the same task.
    if me.file(path).exists() {
        return false;
    }
    if manifest.step.is_some() && me.number.is_some() {
        return true;
    }
    let here = Machine::this();
    let is_open =
        |task: &Task| !task.finished && !task.is_known_dead(&here) && (task.launch == 0 || me.number.is_some());
    let tasks = Task::all_in(path);
    tasks.is_empty() || tasks.iter().any(is_open)
}

/// The command that prints a run's result, ready to paste.
pub fn report_line(run: &Path) -> String {
    format!("rangeshim report {}", shell::quote(run.as_os_str().as_encoded_bytes()))
}

/// The newest run under `./rangeshim-runs`.
pub fn latest() -> Result<PathBuf> {
    let runs = fs::read_dir(ROOT).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = runs.filter_map(|run| Some((run.join(manifest::FILE).metadata().ok()?.modified().ok()?, run)));
    dated.max().map(|(_, run)| run).with_context(|| format!("there is no run under ./{ROOT}; name a run directory"))
}

/// The folder with the journals of a run's latest launch. That is the run directory, unless it has launched the job
/// for turns under ncu, or so far only to choose a selector.
pub fn latest_launch(run: &Path) -> Result<PathBuf> {
    let turns = ncu::Profile::all_in(run)?.0.into_iter();
    let dated =
        turns.map(|(profile, _)| (profile.log().metadata().and_then(|log| log.modified()).ok(), profile.folder));
    let survey = Some(run.join(SURVEY_FOLDER))
        .filter(|folder| folder.is_dir() && journal_files(run).is_ok_and(|files| files.is_empty()));
    Ok(dated.max().map(|(_, folder)| folder).or(survey).unwrap_or(run.to_owned()))
}
