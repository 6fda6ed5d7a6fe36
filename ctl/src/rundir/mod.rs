//! The run directory: what was asked, who took part, and where their journals and results lie.

pub mod journals;
pub mod ncu;
pub mod task;

use std::ffi::OsString;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rangeshim_protocol::{Policy, journal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::{launcher, process_tree};
use crate::rundir::task::Task;

const ROOT: &str = "rangeshim-runs";
const MANIFEST: &str = "run.json";
const FORMAT: u32 = 1;

/// What was asked. The first task writes it, and it never changes.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub command: String,
    pub job: Vec<String>,
    pub select: String,
    pub ranks: String,
    pub marker: String,
    pub metrics: String,
    /// Whether the job ran over the CPU stand-ins.
    pub stand_ins: bool,
    /// Slurm's job and step, or MPI's name for the job.
    pub step: Option<String>,
}

impl Manifest {
    pub fn new(command: &str, job: &[OsString], policy: &Policy) -> Manifest {
        Manifest {
            format: FORMAT,
            command: command.into(),
            job: job.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
            select: policy.select.to_string(),
            ranks: policy.ranks.to_string(),
            marker: policy.marker.to_string(),
            metrics: policy.mode.metrics().to_string(),
            stand_ins: false,
            step: launcher::step(),
        }
    }

    /// The manifest of a run directory. One that only the library wrote has none.
    pub fn read(directory: &Path) -> Result<Option<Manifest>> {
        let Some(value) = read_json::<serde_json::Value>(&directory.join(MANIFEST))? else { return Ok(None) };
        if let Some(newer) = value["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            bail!(
                "{} has format {newer}, newer than the {FORMAT} that this rangeshim reads; upgrade rangeshim",
                directory.display()
            );
        }
        serde_json::from_value(value)
            .with_context(|| format!("{} is not rangeshim's", directory.join(MANIFEST).display()))
    }
}

/// A run directory that this process takes part in, until it is dropped.
pub struct RunDir {
    pub path: PathBuf,
    pub task: task::OwnTask,
}

impl RunDir {
    /// The path that [`RunDir::open`] would try first.
    pub fn planned(out: Option<&Path>, manifest: &Manifest) -> Result<PathBuf> {
        let by_time = || format!("{}-{}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"), manifest.command);
        let default = || Path::new(ROOT).join(manifest.step.clone().unwrap_or_else(by_time));
        Ok(std::path::absolute(out.map_or_else(default, Path::to_owned))?)
    }

    /// If it is `shared`, other nodes and tasks of the job may be there already.
    pub fn open(out: Option<&Path>, manifest: &Manifest, shared: bool) -> Result<RunDir> {
        let first = RunDir::planned(out, manifest)?;
        let mut path = first.clone();
        for attempt in 2.. {
            let may_share = shared && (out.is_some() || manifest.step.is_some());
            let entered = enter(&path, manifest, may_share);
            if entered.with_context(|| format!("cannot use the run directory {}", path.display()))? {
                break;
            }
            ensure!(
                out.is_none(),
                "{} already holds a run, and nothing is overwritten; choose another --out. If this is another node of that job, give each the same line{}",
                path.display(),
                if manifest.command == "run" { ", while the first is still running" } else { ", with --nodes N" }
            );
            path = format!("{}-{attempt}", first.display()).into();
        }
        Ok(RunDir { task: task::OwnTask::create(&path)?, path })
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

/// Starts a run in `path`, or joins the one there if it is the same job and still under way.
fn enter(path: &Path, manifest: &Manifest, may_share: bool) -> Result<bool> {
    fs::create_dir_all(path)?;
    if !path.join(MANIFEST).exists() && !journal_files(path)?.is_empty() {
        return Ok(false);
    }
    fs::create_dir_all(path.join(task::FOLDER))?;
    let draft = draft_json(path, manifest)?;
    match draft.persist_noclobber(path.join(MANIFEST)) {
        Ok(_) => return Ok(true),
        Err(error) if error.error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error.error.into()),
    }
    let Some(present) = Manifest::read(path)? else { return Ok(false) };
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

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

/// The `rangeshim` processes on this node that are still running their part of a job.
pub fn live_tasks(run: &Path) -> Vec<u32> {
    let here = Task::all_in(run).into_iter().filter(|task| !task.finished && task.host == host());
    here.map(|task| task.pid).filter(|pid| process_tree::is_alive(*pid)).collect()
}

pub fn check_is_a_run(run: &Path, has_journals: bool) -> Result<()> {
    let is_a_run = Manifest::read(run)?.is_some() || has_journals;
    ensure!(is_a_run, "{} is not a run directory: it has no run.json and no journal", run.display());
    Ok(())
}

/// The newest run under `./rangeshim-runs`.
pub fn latest() -> Result<PathBuf> {
    let runs = fs::read_dir(ROOT).into_iter().flatten().flatten().map(|entry| entry.path());
    let dated = runs.filter_map(|run| Some((run.join(MANIFEST).metadata().ok()?.modified().ok()?, run)));
    dated.max().map(|(_, run)| run).with_context(|| format!("there is no run under ./{ROOT}; name a run directory"))
}

pub fn is_a(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual == extension)
}

pub fn journal_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    Ok(entries.flatten().map(|entry| entry.path()).filter(|path| is_a(path, journal::EXTENSION)).collect())
}

/// On a network file system a journal is a copy, and a rank that was killed leaves the node-local
/// original behind. This moves such originals into the run directory and the folders in it.
pub fn collect_journals(run: &Path) {
    let host = host();
    let inner = fs::read_dir(run)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path());
    for copy in inner.chain([run.to_owned()]).flat_map(|folder| journal_files(&folder).unwrap_or_default()) {
        let name = copy.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let Some(origin) = name.starts_with(&host).then(|| journal::read(&copy).ok()).flatten().map(|read| read.origin)
        else {
            continue;
        };
        let ended = origin.host == host && !process_tree::is_alive(origin.pid);
        let original = origin.original.filter(|path| ended && path.ends_with(format!("rangeshim-{name}")));
        let partial = copy.with_extension("partial");
        _ = original.map(|path| {
            fs::copy(&path, &partial).and_then(|_| fs::rename(&partial, &copy)).and_then(|()| fs::remove_file(path))
        });
    }
}

fn draft_json(folder: &Path, value: &impl Serialize) -> Result<tempfile::NamedTempFile> {
    let mut draft = draft_in(folder)?;
    draft.write_all(&serde_json::to_vec_pretty(value)?)?;
    Ok(draft)
}

/// A file to fill and then rename, with the permissions that a new file normally gets.
pub fn draft_in(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).tempfile_in(folder)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || anyhow::Ok(draft_json(path.parent().unwrap_or(path), value)?.persist(path)?);
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        bytes => (|| anyhow::Ok(serde_json::from_slice(&bytes?)?))()
            .with_context(|| format!("cannot read {}", path.display())),
    }
}
