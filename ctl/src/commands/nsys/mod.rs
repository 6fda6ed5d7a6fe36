//! `rangeshim nsys`: a short window of Nsight Systems, in a job that runs on.

mod overhead;
mod tracer;
mod window;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::{Marker, Metrics, Overrides, Policy, Ranks, StepCount, Switch};

use self::tracer::{Tracer, option_of};
use self::window::Window;
use crate::cli;
use crate::launch::attend::attend;
use crate::launch::role::Role;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose};
use crate::nvidia::nsys::Nsys;
use crate::rundir::{self, CommandName, Manifest, Owed};

/// nsys's options that we write.
const RESERVED: [&str; 8] =
    ["-o", "--output", "-c", "--capture-range", "--capture-range-end", "--kill", "-d", "--duration"];

pub fn command(arguments: &cli::Nsys) -> Result<ExitCode> {
    let (start, policy) = (&arguments.launch.start, policy(arguments)?);
    let (name, owed) = if arguments.overhead {
        (CommandName::NsysOverhead, Owed::RANKS)
    } else {
        (CommandName::Nsys, Owed::NSYS_REPORTS)
    };
    let launch =
        Launch::prepare(start, Scope::Peers(&arguments.nodes), Manifest::new(name, &start.job, &policy, owed))?;
    let nsys = Nsys::find(arguments.nsys.as_deref())?;
    choose::check_possible(&launch, &policy)?;
    ensure!(
        !arguments.overhead || launch.role == Role::Alone,
        "--overhead launches the job many times, and so works on one node only"
    );
    let mut tracer = Tracer { nsys, job: launch.job.clone(), arguments, policy };
    if launch.is_dry_run() {
        return launch.dry_run(|folder| match arguments.overhead {
            true => overhead::jobs(&tracer, folder),
            false => vec![tracer.window(folder, &tracer.policy)],
        });
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    choose::fill_in(&run, &launch.job, &mut tracer.policy)?;
    let folder = run.dir.path.clone();
    if arguments.overhead {
        return overhead::measure(&tracer, &supervisor, &folder);
    }
    rundir::create_nsight_folder(&folder.join(rundir::nsys::FOLDER))?;
    let (command, window) = (tracer.window(&folder, &tracer.policy).command(), Window::new(&tracer.nsys, &folder));
    attend(run, command, window, arguments.stop_after, arguments.format)
}

fn policy(arguments: &cli::Nsys) -> Result<Policy> {
    let flags = Overrides {
        metrics: Some(Metrics::default()),
        time: Some(Switch(false)),
        explain: Some(StepCount::NONE),
        ..Overrides::default()
    };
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
