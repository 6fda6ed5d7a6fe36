//! `rangeshim counters`: hardware counters for the selection, in one launch and without ncu.

pub mod checks;
mod progress;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Mode, Overrides, Policy, Switch, vars};

use crate::cli;
use crate::commands::counters::progress::Progress;
use crate::launch::attend::Attendant;
use crate::launch::job::Job;
use crate::launch::remote_launchers;
use crate::rundir::{Manifest, RunDir};

pub fn command(arguments: &cli::Counters) -> Result<ExitCode> {
    let (start, mut policy) = (&arguments.launch.start, policy(arguments)?);
    remote_launchers::check(&start.job)?;
    let mut job = Job::preloaded(&start.job)?;
    checks::metrics(&policy, start.dry_run)?;
    let (manifest, role) =
        (Manifest::new("counters", &start.job, &policy), Attendant::role(start, &arguments.nodes, &policy)?);
    ensure!(
        !arguments.stop_after || policy.select.total_ranges().is_some(),
        "with count=all there is no last result to --stop-after"
    );
    if start.dry_run {
        job.set_policy(&policy).set(vars::DIR, RunDir::planned(start.out.as_deref(), &manifest)?).print()?;
        return Ok(ExitCode::SUCCESS);
    }
    let attendant = Attendant::new(start, role, &manifest, &job, &mut policy)?;
    let (command, progress) =
        (job.set_policy(&policy).set(vars::DIR, &attendant.run.path).command(), Progress::new(&attendant.run.path));
    attendant.attend(command, progress, arguments.stop_after, arguments.format)
}

fn policy(cli::Counters { launch, collect, .. }: &cli::Counters) -> Result<Policy> {
    let given = Overrides {
        metrics: collect.metrics()?,
        cupti: collect.cupti()?,
        time: Some(Switch(false)),
        ..Overrides::default()
    };
    let mut base = launch.policy_in_file()?.unwrap_or_default();
    if !matches!(base.mode, Mode::Counters { .. }) {
        base.mode = Mode::Counters { metrics: "default".parse()?, cupti: None };
    }
    launch.policy_from(base, given)
}
