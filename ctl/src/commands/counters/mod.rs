//! `rangeshim counters`: hardware counters for the selection, in one launch and without ncu.

mod progress;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Mode, Overrides, Policy, StepCount, Switch, Target};

use self::progress::Progress;
use crate::cli;
use crate::launch::attend::attend;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose};
use crate::nvidia::cupti;
use crate::rundir::{CommandName, Manifest, Owed};

pub fn command(arguments: &cli::Counters) -> Result<ExitCode> {
    let (start, mut policy) = (&arguments.launch.start, policy(arguments)?);
    let manifest = Manifest::new(CommandName::Counters, &start.job, &policy, Owed::RANGES);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    cupti::check_metrics(&policy, launch.is_dry_run())?;
    choose::check_possible(&launch, &policy)?;
    ensure!(
        !arguments.stop_after || policy.mode.reads_each() || policy.select.total_ranges().is_some(),
        "with count=all there is no last result to --stop-after"
    );
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [launch.job.with_policy(&policy, folder).keeping_a_long_step()]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    choose::fill_in(&run, &launch.job, &mut policy)?;
    let command = launch.job.with_policy(&policy, &run.dir.path).keeping_a_long_step().command();
    let progress = Progress::new(&run.dir.path);
    attend(run, command, progress, arguments.stop_after, arguments.format)
}

fn policy(cli::Counters { launch, collect, .. }: &cli::Counters) -> Result<Policy> {
    let given = Overrides {
        metrics: collect.metrics()?,
        each: collect.each.then_some(Switch(true)),
        cupti: collect.cupti()?,
        time: Some(Switch(false)),
        explain: Some(StepCount::NONE),
        ..Overrides::default()
    };
    let mut base = launch.policy_in_file()?.unwrap_or_default();
    if !matches!(base.mode, Mode::Counters { .. }) {
        base.mode = Mode::Counters { metrics: collect.usual_metrics()?, each: false, cupti: None };
    }
    let policy = launch.policy_from(base, given)?;
    check_each(&policy)?;
    Ok(policy)
}

pub fn check_each(policy: &Policy) -> Result<()> {
    for selector in policy.select.selectors().iter().filter(|_| policy.mode.reads_each()) {
        ensure!(
            selector.target != Target::App && selector.span == 1 && matches!(selector.count, None | Some(1)),
            "--each gives one result for each series or kernel, so `{selector}` can have no app, span= or count="
        );
    }
    Ok(())
}
