//! Prepares, starts, watches and ends a job. Every command that runs a job takes the same steps:
//!
//! 1. [`Launch::prepare`] refuses what cannot work, before anything is written.
//! 2. With `--dry-run`, [`Launch::dry_run`] prints the job's shell lines, and that is all.
//! 3. [`Launch::open`] makes or joins the run directory.
//! 4. The [`Supervisor`] runs the job under a [`Watcher`](watcher::Watcher), which may have it ended.

pub mod attend;
pub mod choose;
mod command_line;
mod done_signal;
mod follow;
mod forwarding;
pub mod job;
mod node_count;
mod open_mpi;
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
use rangeshim_protocol::{Mode, Policy, StepCount, WatchTime, vars};

use self::job::Job;
use self::role::Role;
use self::supervise::Supervisor;
use crate::base::{output, secrets};
use crate::cli;
use crate::rundir::{CommandName, Manifest, RunDir, Sharing, refusals};

/// How this `rangeshim` process works with any other `rangeshim` processes of the same job, such as those on other
/// nodes.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// The job has no other `rangeshim` processes.
    Alone,
    /// The job's `rangeshim` processes share a run directory, but never wait for each other. The ranks need not be
    /// descendants of these processes.
    Independent(&'a cli::Nodes),
    /// The job's `rangeshim` processes synchronise with each other, and each must be able to end the ranks that it
    /// starts.
    Peers(&'a cli::Nodes),
}

/// A job that has passed the checks that come before it is started. The directory for its results has not been made
/// yet.
pub struct Launch<'a> {
    start: &'a cli::Start,
    sharing: Sharing,
    /// The user's command, with our library in `LD_PRELOAD` and no other environment variable added yet.
    pub job: Job,
    pub role: Role,
    pub manifest: Manifest,
}

/// A run directory, which holds a job's journals and results, with what is needed to run jobs in it. This process has
/// made or joined the directory, and dropping this value records there that the process has finished.
pub struct Run<'a> {
    pub supervisor: &'a Supervisor,
    pub dir: RunDir,
    pub role: Role,
    /// The manifest of this process. The one in `dir` is that of the process that came first.
    pub own_manifest: Manifest,
    /// The value of `--stall-timeout`, or `None` if the user did not give that flag.
    pub stall_timeout: Option<Duration>,
}

impl<'a> Launch<'a> {
    /// Checks that the job can be started and will load our library. Also works out whether this process starts the
    /// whole job, one node of it, or one rank.
    pub fn prepare(start: &'a cli::Start, scope: Scope, mut manifest: Manifest) -> Result<Launch<'a>> {
        if let Scope::Peers(_) = scope {
            // We must be able to end the job's ranks, so a job that starts them through `srun`, `ssh` or `docker` is
            // refused.
            remote_launchers::check(&start.job)?;
        }
        let mut job = Job::preloaded(&start.job)?;
        if start.comm_kernels.is_empty() {
            manifest.comm_kernels = vars::get(vars::COMM_KERNELS);
        } else {
            let globs = Vec::from_iter(start.comm_kernels.iter().map(ToString::to_string)).join("+");
            job.set(vars::COMM_KERNELS, &globs);
            manifest.comm_kernels = Some(globs);
        }
        // A report repeats the number of nodes in the command that it suggests next.
        let given_nodes = match scope {
            Scope::Alone => None,
            Scope::Independent(nodes) | Scope::Peers(nodes) => nodes.count,
        };
        manifest.nodes = given_nodes.or_else(|| Role::several_nodes_in(&start.job));
        // This warns or fails if the job's workers will not inherit `LD_PRELOAD`, as under Ray.
        check_workers(start, scope, &manifest, &job)?;
        // Decide whether this process acts alone, or as one node or rank that waits for the job's other `rangeshim`
        // processes (`role`), and who else may write in the directory for the results (`sharing`). Under
        // `Scope::Independent` those processes share the directory but never wait for each other, so each acts as if it
        // were alone.
        let (role, sharing) = match scope {
            Scope::Alone => (Role::Alone, Sharing::Nobody),
            Scope::Independent(_) => (Role::Alone, Sharing::Anyone),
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

    /// Prints, for `--dry-run`, a shell line for each job that would be started. `jobs_in` makes those jobs, given the
    /// path that the run directory would have.
    pub fn dry_run<J: IntoIterator<Item = Job>>(&self, jobs_in: impl FnOnce(&Path) -> J) -> Result<ExitCode> {
        for job in jobs_in(&RunDir::planned(self.start.out.as_deref(), &self.manifest)?) {
            job.print()?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Makes the run directory, or joins the one that another node has made. The `supervisor` must exist already,
    /// because it catches signals. Otherwise a signal could kill this process before it has recorded in the directory
    /// that it has finished.
    pub fn open<'s>(&self, supervisor: &'s Supervisor) -> Result<Run<'s>> {
        let dir = RunDir::open(self.start.out.as_deref(), &self.manifest, self.sharing)?;
        // ncu and nsys record the job's command line in their reports, where we cannot mask a token or a password. The
        // folders for those reports are made private later, when they are created.
        if secrets::are_on_own_command_line() && self.manifest.is_under_nsight() {
            output::warn(format_args!(
                "the job's line has a secret, which Nsight's own reports will record. So only you can open their folders; \
                 pass on what `rangeshim report` prints instead"
            ));
        }
        Ok(Run {
            supervisor,
            dir,
            role: self.role,
            own_manifest: self.manifest.clone(),
            stall_timeout: self.start.stall_timeout,
        })
    }
}

/// Tells the user how to preload our library into workers that will not inherit `LD_PRELOAD`, as under Ray. The advice
/// is an error if the workers are sure to miss the library and this subcommand must be able to end them. Otherwise it
/// is a warning, and the job runs.
fn check_workers(start: &cli::Start, scope: Scope, manifest: &Manifest, job: &Job) -> Result<()> {
    // Workers that Ray or DeepSpeed starts do not inherit our environment, so we tell the user which variables to set
    // for them. Those workers run without ncu or nsys, so the variables must ask for profiling that our preloaded
    // library can do alone.
    let WorkerPolicy { policy, explanation } = policy_for_workers(manifest)?;
    let folder = RunDir::planned(start.out.as_deref(), manifest)?;
    let Some(advice) = own_workers::advice(&job.with_policy(&policy, &folder)) else { return Ok(()) };
    let text = format!("{} {explanation}`{}` then prints the result", advice.text, crate::rundir::report_line(&folder));
    let must_control_workers = matches!(scope, Scope::Peers(_));
    ensure!(!(advice.is_certain && must_control_workers), text);
    output::warn(text);
    Ok(())
}

/// What to profile in worker processes that `rangeshim` does not start itself, and therefore cannot put under ncu or
/// nsys.
struct WorkerPolicy {
    policy: Policy,
    /// A sentence that tells the user what will be measured in the workers. It is empty if that is what the user asked
    /// for.
    explanation: &'static str,
}

/// Returns the profiling settings that come nearest to what the user asked for, among those that our preloaded library
/// can carry out without ncu, nsys or a `rangeshim` process.
fn policy_for_workers(manifest: &Manifest) -> Result<WorkerPolicy> {
    let asked = manifest.policy.clone();
    Ok(match manifest.command {
        // `rangeshim run` needs only our preloaded library, so workers that we do not start ourselves can use the
        // user's settings unchanged. So can those of `counters` and `explain`, if the settings say what to measure.
        CommandName::Run => WorkerPolicy { policy: asked, explanation: "" },
        CommandName::Counters | CommandName::Explain if asked.asks_anything() => {
            WorkerPolicy { policy: asked, explanation: "" }
        }
        CommandName::Ncu | CommandName::Counters => {
            // Workers that we do not start ourselves cannot be put under ncu, so our library collects their GPU
            // counters through CUPTI. `paths` is our named set of metrics for traffic to DRAM, L2, PCIe, and peer and
            // host memory. If the user has selected no NCCL call, `each` makes the library measure every distinct
            // recurring one.
            let mode = Mode::Counters { metrics: "paths".parse()?, each: asked.select.is_empty(), cupti: None };
            let policy = Policy { mode, ..asked };
            WorkerPolicy { policy, explanation: "That collects counters without a profiler. " }
        }
        _ => {
            // For any other subcommand, workers that we do not start ourselves get the settings of `rangeshim explain`,
            // under which our preloaded library watches and traces the job on a fixed schedule.
            let mode = Mode::Explain { steps: StepCount::USUAL.0, watch: WatchTime::Usual, cupti: None };
            let policy = Policy { mode, ..Policy::default() };
            WorkerPolicy { policy, explanation: "That explains the job's step. " }
        }
    })
}

/// Writes a file in the run directory that says why this process will not run its part of the job, so that the job's
/// other `rangeshim` processes stop waiting for it.
pub fn announce_refusal(start: &cli::Start, nodes: &cli::Nodes, why: &str) {
    if !start.dry_run && Role::of(start, nodes.count).is_ok_and(|role| role != Role::Alone) {
        // `RunDir::planned` needs a manifest to compute the path of the job's results directory. In a job with several
        // `rangeshim` processes, that path depends only on `--out` or on the id of the `srun` or `mpirun` job, so a
        // dummy subcommand and default settings will do.
        let manifest = Manifest::new(CommandName::Run, &start.job, &Policy::default());
        _ = RunDir::planned(start.out.as_deref(), &manifest)
            .and_then(|run| refusals::write(&run, &secrets::mask_own_in(why)));
    }
}
