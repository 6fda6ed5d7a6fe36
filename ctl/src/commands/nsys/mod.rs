//! `rangeshim nsys`: traces a short part of a job with Nsight Systems, and lets the job run on.

mod overhead;
mod pace;
mod tracer;
mod window;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::{Marker, Metrics, Overrides, Policy, Ranks, StepCount, Switch};

use self::tracer::{Tracer, option_name};
use self::window::WindowReports;
use crate::cli;
use crate::launch::attend::attend;
use crate::launch::role::Role;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose};
use crate::nvidia::nsys::Nsys;
use crate::rundir::{self, CommandName, Manifest};

/// The options of nsys that `--nsys-arg` refuses, because rangeshim decides the capture range and the report's path.
const RESERVED_OPTIONS: [&str; 8] =
    ["-o", "--output", "-c", "--capture-range", "--capture-range-end", "--kill", "-d", "--duration"];

/// Runs `rangeshim nsys`: starts the job under an nsys that traces only the selected range (the *window*), and prints
/// our report once nsys has saved its own. With `--overhead` it measures what nsys costs the job instead.
pub fn command(arguments: &cli::Nsys) -> Result<ExitCode> {
    let start = &arguments.launch.start;
    let policy = window_policy(arguments)?;
    let manifest = match arguments.overhead {
        true => Manifest::new(CommandName::NsysOverhead, &start.job, &policy),
        false => Manifest::new(CommandName::Nsys, &start.job, &policy),
    };
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    let find = if launch.is_dry_run() { Nsys::find_for_dry_run } else { Nsys::find };
    let nsys = find(arguments.nsys.as_deref())?;
    // With nothing selected, `choose::fill_in` below runs the job an extra time to choose a collective. Fail early if
    // that is not possible.
    choose::check_possible(&launch, &policy)?;
    ensure!(
        !arguments.overhead || launch.role == Role::Alone,
        "--overhead launches the job many times, and so works on one node only"
    );
    let mut tracer = Tracer { nsys, job: launch.job.clone(), arguments, policy };
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| match arguments.overhead {
            true => overhead::dry_run_jobs(&tracer, run_path),
            false => vec![tracer.job_with_window(run_path, &tracer.policy)],
        });
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    choose::fill_in(&run, &launch.job, &mut tracer.policy)?;
    let run_path = run.dir.path.clone();
    if arguments.overhead {
        return overhead::measure(&tracer, &supervisor, &run_path);
    }
    rundir::create_nsight_folder(&run_path.join(rundir::nsys::FOLDER))?;
    let command = tracer.job_with_window(&run_path, &tracer.policy).command();
    let reports = WindowReports::new(&tracer.nsys, &run_path);
    // `attend` runs the job, and prints our report as soon as `reports` finds that nsys has written its files.
    attend(run, command, reports, arguments.stop_after, arguments.format)
}

/// The library's settings for marking the one range that nsys is to trace, by default on all ranks. Fails if the
/// selectors make several ranges, if the marker is `none`, or if `--nsys-arg` gives an option that rangeshim sets.
fn window_policy(arguments: &cli::Nsys) -> Result<Policy> {
    // Whatever the policy file and the environment variables say, our library is only to mark the range for nsys, and
    // to measure nothing itself.
    let flags = Overrides {
        metrics: Some(Metrics::default()),
        time: Some(Switch(false)),
        explain: Some(StepCount::NONE),
        ..Overrides::default()
    };
    let policy = arguments.launch.policy_over(Policy { ranks: Ranks::All, ..Policy::default() }, flags)?;
    ensure!(
        policy.marker != Marker::None,
        "with the marker `none`, nsys would never start its capture; use profiler, nvtx or both"
    );
    ensure!(
        // nsys traces a single capture range, so `--select` must ask for exactly one. A total of 0 means that there is
        // no `--select`, and one collective is then chosen later.
        matches!(policy.select.total_ranges(), Some(0 | 1)),
        "nsys captures one window, so `{}` must be one selector with count=1; use span= to make the window longer",
        policy.select
    );
    let mut given_options = arguments.nsys_arg.iter().map(|argument| option_name(argument));
    if let Some(option) = given_options.find(|option| RESERVED_OPTIONS.contains(option)) {
        bail!(
            "--nsys-arg cannot give {option}: rangeshim sets the capture window and the report's path; use --select \
             and --out"
        );
    }
    Ok(policy)
}
