//! The run directory: what was asked, who took part, and where their journals and results lie.

pub mod journals;
mod json;
mod manifest;
pub mod ncu;
pub mod nsys;
pub mod refusals;
pub mod task;
pub mod traces;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::{files, journal, reading, times};
use rustix::fs::{FlockOperation, flock};

pub use self::json::{create_json, draft_in, read_json, read_json_afresh, write_json};
pub use self::manifest::{Manifest, Owed};
use self::task::{OwnTask, Task};
use crate::base::{output, process_tree, secrets, shell};

const ROOT: &str = "rangeshim-runs";
const DIAGNOSIS_EXTENSION: &str = "diagnosis";

/// In a run directory, the journals of the launch that chose the selector.
pub const SURVEY_FOLDER: &str = "list";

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
        let by_time = || format!("{}-{}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"), manifest.command);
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
        _ = self.task.update(|task| task.finished = true);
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

fn attempt_beside(first: &Path, attempt: u32) -> PathBuf {
    let mut name = first.components().as_path().as_os_str().to_owned();
    name.push(format!("-{attempt}"));
    name.into()
}

/// A sentence that points to the latest attempt, if `run` has been started again with this folder.
pub fn later_attempt(run: &Path) -> Option<String> {
    let is_of_run =
        |folder: &PathBuf| matches!(Manifest::read(folder), Ok(Some(manifest)) if manifest.command == "run");
    let latest = (2..).map(|attempt| attempt_beside(run, attempt)).take_while(is_of_run).last()?;
    Some(format!("a later attempt is in {}", latest.display()))
}

/// Starts a run in `path`, or joins the one there if it is the same job and still under way.
fn enter(path: &Path, manifest: &Manifest, may_share: bool) -> Result<bool> {
    fs::create_dir_all(path)?;
    if !path.join(manifest::FILE).exists() && !journal_files(path)?.is_empty() {
        return Ok(false);
    }
    fs::create_dir_all(path.join(task::FOLDER))?;
    if create_json(&path.join(manifest::FILE), manifest)? {
        return Ok(true);
    }
    let Ok(Some(present)) = Manifest::read(path) else { return Ok(false) };
    let me = Task::this();
    let request =
        |run: &Manifest| [&run.command, &run.select, &run.ranks, &run.marker, &run.metrics].map(String::clone);
    let same_request = request(&present) == request(manifest) && present.step == manifest.step;
    let under_way = match manifest.step.as_ref().and(me.number) {
        // Within one step, a number that has been seen means a second command in the same task.
        Some(_) => !me.file(path).exists(),
        None => {
            let tasks = Task::all_in(path);
            let open =
                |task: &Task| !task.finished && !task.is_known_dead() && (task.launch == 0 || me.number.is_some());
            !me.file(path).exists() && (tasks.is_empty() || tasks.iter().any(open))
        }
    };
    Ok(may_share && same_request && under_way)
}

/// The command that prints a run's result, ready to paste.
pub fn report_line(run: &Path) -> String {
    format!("rangeshim report {}", shell::quote(run.as_os_str().as_encoded_bytes()))
}

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

/// The `rangeshim` processes on this node that are still running their part of a job.
pub fn live_tasks(run: &Path) -> Vec<u32> {
    let here = Task::all_in(run).into_iter().filter(|task| !task.finished && task.is_here());
    here.map(|task| task.pid).filter(|pid| process_tree::is_alive(*pid)).collect()
}

pub fn check_is_a_run(run: &Path, has_journals: bool) -> Result<()> {
    let is_a_run = has_journals || Manifest::read(run)?.is_some();
    ensure!(is_a_run, "{} is not a run directory: it has no run.json and no journal", run.display());
    Ok(())
}

/// The newest run under `./rangeshim-runs`.
pub fn latest() -> Result<PathBuf> {
    let runs = fs::read_dir(ROOT).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = runs.filter_map(|run| Some((run.join(manifest::FILE).metadata().ok()?.modified().ok()?, run)));
    dated.max().map(|(_, run)| run).with_context(|| format!("there is no run under ./{ROOT}; name a run directory"))
}

/// The files with this extension in a folder that may not exist, in order.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    files::with_extension(folder, extension).unwrap_or_default()
}

/// A file for each reading of counters.
pub fn reading_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(reading::FOLDER), "json")
}

/// A file for each rank that has timed a call.
pub fn time_files(run: &Path) -> Vec<PathBuf> {
    files_in(&run.join(times::FOLDER), times::EXTENSION)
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

/// Where this process's stall guard saves what it saw.
pub fn diagnosis_file(folder: &Path) -> PathBuf {
    folder.join(format!("{}-{}.{DIAGNOSIS_EXTENSION}", host(), std::process::id()))
}

/// The saved diagnoses, in order of their names.
pub fn diagnosis_files(folder: &Path) -> Vec<PathBuf> {
    files_in(folder, DIAGNOSIS_EXTENSION)
}

pub fn journal_files(folder: &Path) -> Result<Vec<PathBuf>> {
    journal::files_in(folder).with_context(|| format!("cannot read {}", folder.display()))
}

/// On a network file system a journal is a copy, and a rank that was killed leaves the node-local
/// original behind. This moves such originals into the run directory and the folders in it.
pub fn collect_journals(run: &Path) {
    let (host, machine) = (host(), Machine::this().id);
    let inner = fs::read_dir(run)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path());
    for copy in inner.chain([run.to_owned()]).flat_map(|folder| journal_files(&folder).unwrap_or_default()) {
        let name = copy.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if !name.starts_with(&host) {
            continue;
        }
        let Ok(journal::Snapshot { origin, pulse, .. }) = journal::read_with(&copy, journal::Calls::None) else {
            continue;
        };
        let Some(original) = origin.original.filter(|path| path.ends_with(format!("rangeshim-{name}"))) else {
            continue;
        };
        // Containers can share a host name and the folder of originals, and not their process ids.
        let has_ended = match pulse.clock == machine {
            true => !process_tree::has_lived_since(origin.pid, pulse.first_ns),
            false => is_unlocked(&original),
        };
        if has_ended {
            _ = replace_with(&copy, &original);
        }
    }
}

/// A rank keeps its node-local journal locked for as long as it lives.
fn is_unlocked(original: &Path) -> bool {
    fs::File::open(original).is_ok_and(|file| flock(&file, FlockOperation::NonBlockingLockShared).is_ok())
}

/// Moves `original` over `copy`, from another file system.
fn replace_with(copy: &Path, original: &Path) -> std::io::Result<()> {
    let partial = copy.with_extension("partial");
    fs::copy(original, &partial)?;
    fs::rename(&partial, copy)?;
    fs::remove_file(original)
}
