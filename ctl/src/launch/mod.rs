//! Prepares, starts, watches and ends a job. Every command that has one takes the same steps:
//!
//! 1. [`Launch::prepare`] refuses what cannot work, before anything is written.
//! 2. With `--dry-run`, [`Launch::dry_run`] prints the lines, and that is all.
//! 3. [`Launch::open`] makes or joins the run directory.
//! 4. The [`Supervisor`] runs the job under a [`Watcher`](watcher::Watcher), which may have it ended.

pub mod attend;
pub mod choose;
mod command_line;
mod done_signal;
mod follow;
mod forwarding;
pub mod job;
mod output_lines;
mod own_workers;
pub mod peers;
mod policy;
mod program_check;
mod relay;
mod remote_launchers;
pub mod role;
pub mod signals;
pub mod stall;
pub mod supervise;
pub mod survey;
pub mod watcher;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Mode, Policy, StepCount};

use self::job::Job;
use self::role::Role;
use self::supervise::Supervisor;
use crate::base::{output, secrets};
use crate::cli;
use crate::rundir::{CommandName, Manifest, RunDir, Sharing, refusals};

/// How a command relates to the `rangeshim` processes on its job's other nodes and tasks.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// There are none.
    Alone,
    /// They share a run directory, and no more. The job's processes need not be our children.
    Independent,
    /// They keep in step, and must be able to end their job's processes.
    Peers(&'a cli::Nodes),
}

/// A job that can be started.
pub struct Launch<'a> {
    start: &'a cli::Start,
    sharing: Sharing,
    /// With the library preloaded, and nothing else set.
    pub job: Job,
    pub role: Role,
    pub manifest: Manifest,
}

/// A run that this process has joined. Its part in it ends when this is dropped.
pub struct Run<'a> {
    pub supervisor: &'a Supervisor,
    pub dir: RunDir,
    pub role: Role,
    /// `--stall-timeout`, as given.
    pub stall_timeout: Option<Duration>,
}

impl<'a> Launch<'a> {
    pub fn prepare(start: &'a cli::Start, scope: Scope, manifest: Manifest) -> Result<Launch<'a>> {
        if let Scope::Peers(_) = scope {
            remote_launchers::check(&start.job)?;
        }
        let job = Job::preloaded(&start.job)?;
        check_workers(start, scope, &manifest, &job)?;
        let (role, sharing) = match scope {
            Scope::Alone => (Role::Alone, Sharing::Nobody),
            Scope::Independent => (Role::Alone, Sharing::Anyone),
            Scope::Peers(nodes) => match Role::of(start, nodes.count)? {
                Role::Alone => (Role::Alone, Sharing::Nobody),
                role => (role, Sharing::Peers),
            },
        };
        Ok(Launch { start, sharing, job, role, manifest })
    }

    pub fn is_dry_run(&self) -> bool {
        self.start.dry_run
    }

    /// Prints a shell line for each job that `jobs_in` would launch in the run directory.
    pub fn dry_run<J: IntoIterator<Item = Job>>(&self, jobs_in: impl FnOnce(&Path) -> J) -> Result<ExitCode> {
        for job in jobs_in(&RunDir::planned(self.start.out.as_deref(), &self.manifest)?) {
            job.print()?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The supervisor comes first, so that a signal cannot end us with our part in the run left open.
    pub fn open<'s>(&self, supervisor: &'s Supervisor) -> Result<Run<'s>> {
        let dir = RunDir::open(self.start.out.as_deref(), &self.manifest, self.sharing)?;
        if secrets::are_on_own_command_line() && self.manifest.is_under_nsight() {
            output::warn(format_args!(
                "the job's line has a secret, which Nsight's own reports will record. So only you can open their folders; \
                 pass on what `rangeshim report` prints instead"
            ));
        }
        Ok(Run { supervisor, dir, role: self.role, stall_timeout: self.start.stall_timeout })
    }
}

/// Refuses a job whose workers are sure not to get the library, unless it must run in any case.
fn check_workers(start: &cli::Start, scope: Scope, manifest: &Manifest, job: &Job) -> Result<()> {
    let asked = manifest.policy.clone();
    let (policy, instead) = match manifest.command {
        CommandName::Run => (asked, ""),
        CommandName::Counters | CommandName::Explain if asked.asks_anything() => (asked, ""),
        CommandName::Ncu | CommandName::Counters => {
            let mode = Mode::Counters { metrics: "paths".parse()?, each: asked.select.is_empty(), cupti: None };
            (Policy { mode, ..asked }, "That collects counters without a profiler. ")
        }
        _ => (
            Policy { mode: Mode::Explain { steps: StepCount::USUAL.0, cupti: None }, ..Policy::default() },
            "That explains the job's step. ",
        ),
    };
    let folder = RunDir::planned(start.out.as_deref(), manifest)?;
    let Some(advice) = own_workers::advice(&job.with_policy(&policy, &folder)) else { return Ok(()) };
    let text = format!("{} {instead}`{}` then prints the result", advice.text, crate::rundir::report_line(&folder));
    ensure!(!advice.is_certain || !matches!(scope, Scope::Peers(_)), text);
    output::warn(text);
    Ok(())
}

/// Tells a job's other nodes or tasks why this one will not take part.
pub fn announce_refusal(start: &cli::Start, nodes: &cli::Nodes, why: &str) {
    if !start.dry_run && Role::of(start, nodes.count).is_ok_and(|role| role != Role::Alone) {
        let manifest = Manifest::new(CommandName::Run, &start.job, &Policy::default(), Default::default());
        _ = RunDir::planned(start.out.as_deref(), &manifest)
            .and_then(|run| refusals::write(&run, &secrets::mask_own_in(why)));
    }
}
