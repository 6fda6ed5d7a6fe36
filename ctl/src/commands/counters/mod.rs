//! `rangeshim counters`: hardware counters for the selection, in one launch and without ncu.

mod progress;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Mode, Overrides, Policy, Switch};

use self::progress::Progress;
use crate::cli;
use crate::launch::attend::attend;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose};
use crate::nvidia::cupti;
use crate::rundir::{Manifest, Owed};

pub fn command(arguments: &cli::Counters) -> Result<ExitCode> {
    let (start, mut policy) = (&arguments.launch.start, policy(arguments)?);
    let manifest = Manifest::new("counters", &start.job, &policy, Owed::RANGES);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    cupti::check_metrics(&policy, launch.is_dry_run())?;
    choose::check_possible(&launch, &policy)?;
    ensure!(
        !arguments.stop_after || policy.select.total_ranges().is_some(),
        "with count=all there is no last result to --stop-after"
    );
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [launch.job.with_policy(&policy, folder)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    choose::fill_in(&run, &launch.job, &mut policy)?;
    let (command, progress) = (launch.job.with_policy(&policy, &run.dir.path).command(), Progress::new(&run.dir.path));
    attend(run, command, progress, arguments.stop_after, arguments.format)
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
