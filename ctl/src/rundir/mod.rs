//! The run directory, which holds what one `rangeshim` command was asked to do, which processes took part, and the
//! ranks' journals and results.
//!
//! A *task* is one `rangeshim` process. A job has several if it has several nodes, or runs under `srun` or `mpirun`,
//! and they share one run directory. The *manifest*, `run.json`, says what was asked of the run.

pub mod followed_rank;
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
mod started_by;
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
    unreadable_journal,
};
pub use self::json::{create_json, draft_in, read_json, read_json_afresh, write_json};
pub use self::manifest::{CommandName, Manifest, check_is_a_run};
pub use self::originals::collect_journals;
pub use self::paths::{SURVEY_FOLDER, diagnosis_file, diagnosis_files, files_in, host, reading_files, time_files};
pub use self::results::{RunResults, TimesWanted};
pub use self::started_by::started_by;
use self::task::{OwnTask, Task};
use crate::base::{output, secrets, shell};

/// The folder, in the working directory, under which a run directory is made if `--out` is not given.
const ROOT: &str = "rangeshim-runs";

/// Who else may be using a run directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Nobody,
    /// The directory is shared with the job's other `rangeshim` processes, which wait for each other.
    Peers,
    /// The directory is shared with whichever of the job's `rangeshim` processes come, and none waits for another. The
    /// job must start in any case: if `--out` holds an earlier attempt, as for a requeued job, a folder beside it is
    /// used.
    Anyone,
}

/// A run directory that this process takes part in, until it is dropped.
pub struct RunDir {
    pub path: PathBuf,
    pub task: OwnTask,
}

impl RunDir {
    /// The absolute path that [`RunDir::open`] tries first for the run directory. That is `out`, or else a folder under
    /// `./rangeshim-runs` which is named for the job of `srun` or `mpirun`, or else for the time and the command.
    pub fn planned(out: Option<&Path>, manifest: &Manifest) -> Result<PathBuf> {
        let path = match (out, &manifest.step) {
            (Some(out), _) => out.to_owned(),
            (None, Some(launcher_step)) => Path::new(ROOT).join(launcher_step),
            (None, None) => {
                let now = jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S").to_string();
                Path::new(ROOT).join(format!("{now}-{}", manifest.command.as_str()))
            }
        };
        Ok(std::path::absolute(path)?)
    }

    /// Makes a run directory, or joins the one that another of the job's `rangeshim` processes (tasks) has made. With
    /// `Sharing::Nobody` it never joins.
    ///
    /// If the folder of [`RunDir::planned`] holds some other run, it tries `NAME-2`, `NAME-3` and so on. If the user
    /// has named the folder with `out`, it fails instead, except with `Sharing::Anyone`, whose job must start in any
    /// case.
    pub fn open(out: Option<&Path>, manifest: &Manifest, sharing: Sharing) -> Result<RunDir> {
        let planned = RunDir::planned(out, manifest)?;
        // We may share a results directory with the job's other `rangeshim` processes only if `--out` names it, or if
        // it is named after the id of the srun or mpirun job (`manifest.step`). Otherwise its name is the current time,
        // which an unrelated job may have too.
        let is_named_alike_by_all_tasks = out.is_some() || manifest.step.is_some();
        let may_join = sharing != Sharing::Nobody && is_named_alike_by_all_tasks;
        let mut path = planned.clone();
        for next_attempt in 2.. {
            let has_entered = start_or_join(&path, manifest, may_join)
                .with_context(|| format!("cannot use the run directory {}", path.display()))?;
            if has_entered {
                break;
            }
            ensure!(
                out.is_none() || sharing == Sharing::Anyone,
                "{} already holds a run, and nothing is overwritten; choose another --out. If this is another node of that job, give each the same line, with --nodes N",
                path.display(),
            );
            path = attempt_beside(&planned, next_attempt);
        }
        Ok(RunDir { task: OwnTask::create(&path)?, path })
    }

    /// The file that gets what the job prints while `--stop-after` is ending it. Each task of `srun` or `mpirun` has
    /// its own.
    pub fn ending_log(&self) -> PathBuf {
        self.path.join(format!("ending-{}.log", self.task.get().number.unwrap_or(0)))
    }

    /// Whether this process prints the run's results: it is task 0 of `srun` or `mpirun`, or was started by neither.
    pub fn is_first_task(&self) -> bool {
        self.task.get().number.is_none_or(|number| number == 0)
    }
}

impl Drop for RunDir {
    /// Copies into the run directory the node-local journals that killed ranks have left on this node, and records that
    /// this process has finished its part.
    fn drop(&mut self) {
        collect_journals(&self.path);
        _ = self.task.update(|task| {
            task.finished = true;
            task.finished_at = journal::now();
        });
    }
}

/// Makes a folder for the reports of ncu or nsys. Those record the job's command line, so if that holds a secret such
/// as an access token, the folder is made private to its owner.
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

/// The folder that is used when the run directory `first` is taken: `run-2` for the second `attempt` at `run`.
fn attempt_beside(first: &Path, attempt: u32) -> PathBuf {
    // Going through the path's components drops a trailing slash.
    let mut name = first.components().as_path().as_os_str().to_owned();
    name.push(format!("-{attempt}"));
    name.into()
}

/// The last of the folders `RUN-2`, `RUN-3` and so on, if there is any. `rangeshim run` makes one each time that it is
/// started again with `run` as its `--out`.
pub fn later_attempt(run: &Path) -> Option<PathBuf> {
    let was_made_by_rangeshim_run =
        |folder: &PathBuf| matches!(Manifest::read(folder), Ok(Some(manifest)) if manifest.command == CommandName::Run);
    (2..).map(|attempt| attempt_beside(run, attempt)).take_while(was_made_by_rangeshim_run).last()
}

/// Starts a run in `path` by writing its `manifest`. If a run is there already and `may_join` is set, joins that one if
/// it has the same subcommand and settings and is still under way. Returns whether it has started or joined a run.
fn start_or_join(path: &Path, manifest: &Manifest, may_join: bool) -> Result<bool> {
    fs::create_dir_all(path)?;
    let was_written_by_the_library_alone = !path.join(manifest::FILE).exists() && !journal_files(path)?.is_empty();
    if was_written_by_the_library_alone {
        return Ok(false);
    }
    fs::create_dir_all(path.join(task::FOLDER))?;
    let has_started_the_run = create_json(&path.join(manifest::FILE), manifest)?;
    if has_started_the_run {
        return Ok(true);
    }
    let Ok(Some(existing)) = Manifest::read(path) else { return Ok(false) };
    Ok(may_join && existing.asks_the_same_as(manifest) && has_room_for_this_task(path, manifest))
}

/// Whether this process may join the existing run in `path`, which is so if that run is of the same job and not of an
/// earlier one. A task is one of a job's `rangeshim` processes.
fn has_room_for_this_task(path: &Path, manifest: &Manifest) -> bool {
    let this_task = Task::this();
    // Under srun or mpirun, each `rangeshim` process's state file is named after its task number. If ours exists
    // already, an earlier `rangeshim` command has used this directory, and we must not mix our results with its.
    if this_task.file(path).exists() {
        return false;
    }
    let has_task_number = this_task.number.is_some();
    // The caller has checked that the existing run is of our own srun or mpirun job (`manifest.step`). All tasks of
    // that job share one results directory, so we may join even if the others have finished already.
    if manifest.step.is_some() && has_task_number {
        return true;
    }
    let here = Machine::this();
    // We may join an existing results directory only if a `rangeshim` process in it is still running and can belong to
    // the same job as we do.
    let can_be_joined = |task: &Task| {
        let is_alive = !task.finished && !task.is_known_dead(&here);
        // A `rangeshim` process that waits for other nodes starts the job, and raises `launch` from 0, only once all
        // have joined. So if it has done that without us, we belong to another job, unless srun or mpirun has given us
        // a task number.
        let has_launched = task.launch != 0;
        is_alive && (!has_launched || has_task_number)
    };
    let tasks = Task::all_in(path);
    // If no `rangeshim` process has written its state file in the directory yet, the one that created the directory is
    // only just starting, so we may join it.
    tasks.is_empty() || tasks.iter().any(can_be_joined)
}

/// The command that prints a run's result, ready to paste.
pub fn report_line(run: &Path) -> String {
    format!("rangeshim report {}", shell::quote(run.as_os_str().as_encoded_bytes()))
}

/// The newest run under `./rangeshim-runs`.
pub fn latest() -> Result<PathBuf> {
    latest_from(Path::new(""))
}

/// The newest run that a command with this `working_directory` has made without `--out`.
pub fn latest_from(working_directory: &Path) -> Result<PathBuf> {
    let runs = fs::read_dir(working_directory.join(ROOT)).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = runs.filter_map(|run| Some((run.join(manifest::FILE).metadata().ok()?.modified().ok()?, run)));
    dated.max().map(|(_, run)| run).with_context(|| format!("there is no run under ./{ROOT}; name a run directory"))
}

/// The folder that holds the ranks' journals from the latest launch of the job in `run`.
///
/// Under ncu that is the folder of the rank that was profiled last. If the job has so far been launched only to choose
/// a collective, it is the folder of that launch. Otherwise it is `run` itself.
pub fn latest_launch(run: &Path) -> Result<PathBuf> {
    let (ncu_turns, _unreadable) = ncu::Profile::all_in(run)?;
    let log_written_at = |profile: &ncu::Profile| profile.log().metadata().and_then(|log| log.modified()).ok();
    let dated_folders = ncu_turns.into_iter().map(|(profile, _)| (log_written_at(&profile), profile.folder));
    if let Some((_, folder)) = dated_folders.max() {
        return Ok(folder);
    }
    let survey_folder = run.join(SURVEY_FOLDER);
    let has_only_surveyed = survey_folder.is_dir() && journal_files(run).is_ok_and(|files| files.is_empty());
    Ok(if has_only_surveyed { survey_folder } else { run.to_owned() })
}
