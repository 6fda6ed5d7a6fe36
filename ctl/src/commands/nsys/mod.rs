//! `rangeshim nsys`: a short window of Nsight Systems, in a job that runs on.

mod overhead;
mod window;

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::journal::{Identity, Snapshot};
use rangeshim_protocol::{Marker, Metrics, Overrides, Policy, Ranks, Switch, vars};

use crate::base::launcher::{self, Role};
use crate::cli;
use crate::commands::nsys::window::Window;
use crate::launch::attend::Attendant;
use crate::launch::job::Job;
use crate::launch::remote_launchers;
use crate::nvidia::nsys::Nsys;
use crate::rundir::task::Task;
use crate::rundir::{self, Manifest, RunDir};

/// In a run directory, the reports of all nodes.
const FOLDER: &str = "nsys";
pub const REPORT: &str = "nsys-rep";
pub const STREAM: &str = "qdstrm";

/// nsys's options that we write.
const RESERVED: [&str; 8] =
    ["-o", "--output", "-c", "--capture-range", "--capture-range-end", "--kill", "-d", "--duration"];

/// Our defaults, each with its other spelling.
const LEAN: [[&str; 3]; 3] =
    [["--trace", "-t", "cuda,nvtx"], ["--sample", "-s", "none"], ["--cpuctxsw", "--cpuctxsw", "none"]];

pub fn command(arguments: &cli::Nsys) -> Result<ExitCode> {
    let (start, mut policy) = (&arguments.launch.start, policy(arguments)?);
    remote_launchers::check(&start.job)?;
    let (job, nsys) = (Job::preloaded(&start.job)?, Nsys::find(arguments.nsys.as_deref())?);
    let role = Attendant::role(start, &arguments.nodes, &policy)?;
    ensure!(
        !arguments.overhead || role == Role::Alone,
        "--overhead launches the job many times, and so works on one node only"
    );
    let manifest = Manifest::new(if arguments.overhead { "nsys-overhead" } else { "nsys" }, &start.job, &policy);
    if start.dry_run {
        let (launch, run) =
            (Tracer { nsys, job, arguments, policy }, RunDir::planned(start.out.as_deref(), &manifest)?);
        let jobs =
            if arguments.overhead { overhead::jobs(&launch, &run) } else { vec![launch.window(&run, &launch.policy)] };
        return jobs.iter().try_for_each(Job::print).map(|()| ExitCode::SUCCESS);
    }
    let attendant = Attendant::new(start, role, &manifest, &job, &mut policy)?;
    let (launch, run) = (Tracer { nsys, job, arguments, policy }, attendant.run.path.clone());
    if arguments.overhead {
        return overhead::measure(&launch, &attendant.supervisor, &run);
    }
    std::fs::create_dir_all(run.join(FOLDER))?;
    let window = Window::new(&launch.nsys, &run);
    attendant.attend(launch.window(&run, &launch.policy).command(), window, arguments.stop_after, arguments.format)
}

fn policy(arguments: &cli::Nsys) -> Result<Policy> {
    let flags = Overrides { metrics: Some(Metrics::default()), time: Some(Switch(false)), ..Overrides::default() };
    let policy = arguments.launch.policy_over(Policy { ranks: Ranks::All, ..Policy::default() }, flags)?;
    ensure!(
        policy.marker != Marker::None,
        "with the marker `none`, nsys would see no window; use profiler, nvtx or both"
    );
    ensure!(
        matches!(policy.select.total_ranges(), Some(0 | 1)),
        "nsys takes one window, so `{}` needs one selector with count=1; span= makes the window longer",
        policy.select
    );
    if let Some(option) =
        arguments.nsys_arg.iter().map(|argument| option_of(argument)).find(|option| RESERVED.contains(option))
    {
        bail!(
            "--nsys-arg cannot give {option}: rangeshim sets the window and the report's place; see --select and --out"
        );
    }
    Ok(policy)
}

fn option_of(argument: &str) -> &str {
    argument.split(['=', ' ']).next().unwrap_or(argument)
}

/// The files of one kind that nsys has left in a run directory.
pub fn files(run: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(run.join(FOLDER)).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.filter(|path| rundir::is_a(path, extension) && path.metadata().is_ok_and(|it| it.len() != 0)).collect();
    files.sort();
    files
}

/// The start of the names of a host's files.
fn prefix(host: &str) -> String {
    // nsys would take what follows a dot for an extension.
    format!("{}-", host.replace('.', "_"))
}

/// This task's report, less its extension.
fn output(run: &Path) -> PathBuf {
    let task = launcher::task_number().unwrap_or_else(std::process::id);
    run.join(FOLDER).join(format!("{}{task}", prefix(&rundir::host())))
}

struct Tracer<'a> {
    nsys: Nsys,
    job: Job,
    arguments: &'a cli::Nsys,
    policy: Policy,
}

impl Tracer<'_> {
    /// The job under nsys, with `flags` in place of those defaults that they name.
    fn traced(&self, run: &Path, policy: &Policy, flags: &[&str]) -> Job {
        let is_given = |names: &[&str]| flags.iter().any(|flag| names.contains(&option_of(flag)));
        let defaults =
            LEAN.iter().filter(|option| !is_given(&option[..2])).map(|[name, _, value]| format!("{name}={value}"));
        // nsys expands macros that start with `%` in this path.
        let report = format!("--output={}", output(run).to_string_lossy().replace('%', "%%"));
        let words =
            ["profile".into()].into_iter().chain(defaults).chain(flags.iter().map(ToString::to_string)).chain([report]);
        let mut job = self.job.clone();
        job.argv.splice(..0, [self.nsys.path.clone().into()].into_iter().chain(words.map(OsString::from)));
        job.set_policy(policy).set(vars::DIR, run);
        job
    }

    fn window(&self, run: &Path, policy: &Policy) -> Job {
        // By default the end of a capture range ends the job.
        let mut flags = vec!["--capture-range-end=stop", "--kill=none"];
        flags.extend(match self.policy.marker.uses_profiler() {
            true => &["--capture-range=cudaProfilerApi"][..],
            false => {
                &["--capture-range=nvtx", "--nvtx-capture=rangeshim", "--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0"]
            }
        });
        flags.extend(self.arguments.gpu_metrics.then_some(GPU_METRICS));
        flags.extend(self.arguments.nsys_arg.iter().map(String::as_str));
        self.traced(run, policy, &flags)
    }
}

const GPU_METRICS: &str = "--gpu-metrics-devices=cuda-visible";

/// Whose nsys owes the report of a rank: its own task's where each task is a rank, and otherwise any on its host.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    host: String,
    task: Option<u32>,
}

impl Owner {
    /// `tasks` are in order.
    pub fn of(journal: &Snapshot, tasks: &[Task]) -> Owner {
        let (host, Identity { rank, world_size, .. }) = (journal.origin.host.clone(), journal.identity.clone());
        let own = tasks.get(rank as usize).filter(|task| task.host == host && world_size == Some(tasks.len() as u32));
        Owner { task: own.and_then(|task| task.number), host }
    }

    pub fn has(&self, file: &Path) -> bool {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        stem.strip_prefix(&prefix(&self.host))
            .and_then(|rest| rest.parse::<u32>().ok())
            .is_some_and(|task| self.task.is_none_or(|own| own == task))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.task.map_or(Ok(()), |task| write!(f, "for task {task} "))?;
        write!(f, "on {}", self.host)
    }
}
