//! `rangeshim counters`: collects hardware counters for the selected calls or kernels, in one launch of the job and
//! without ncu.

mod progress;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Mode, Overrides, Policy, StepCount, Switch, Target};

use self::progress::ReadingProgress;
use crate::cli;
use crate::launch::attend::attend;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose};
use crate::nvidia::cupti;
use crate::rundir::{CommandName, Manifest};

/// Runs `rangeshim counters`: starts the job, in which our preloaded library collects counters through CUPTI, and
/// prints the report once the counters are complete. If nothing is selected, the job is first run once to choose a
/// collective.
pub fn command(arguments: &cli::Counters) -> Result<ExitCode> {
    let start = &arguments.launch.start;
    let mut policy = counters_policy(arguments)?;
    let manifest = Manifest::new(CommandName::Counters, &start.job, &policy);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    let show_passes = launch.is_dry_run();
    cupti::check_metrics(&policy, show_passes)?;
    // Without a `--select`, the job is run an extra time below to choose a collective to profile. Fail early if that is
    // not possible.
    choose::check_possible(&launch, &policy)?;
    // `--stop-after` ends the job once all counters are collected, so their collection must have an end. It has one
    // under `--each`, which measures each distinct call once, and otherwise unless a selector has `count=all`.
    ensure!(
        !arguments.stop_after || policy.mode.reads_each() || policy.select.total_ranges().is_some(),
        "--stop-after cannot go with count=all, which never has a last result; give a number, as in count=3"
    );
    if launch.is_dry_run() {
        // `keeping_a_long_step` enlarges the ranks' journals, to hold the NCCL calls of a few long training steps.
        return launch.dry_run(|run_path| [launch.job.with_policy(&policy, run_path).keeping_a_long_step()]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    choose::fill_in(&run, &launch.job, &mut policy)?;
    let command = launch.job.with_policy(&policy, &run.dir.path).keeping_a_long_step().command();
    let progress = ReadingProgress::new(&run.dir.path);
    // `attend` runs the job, and prints the report as soon as `progress` finds the counters complete.
    attend(run, command, progress, arguments.stop_after, arguments.format)
}

/// The policy (what to measure, and how) for `rangeshim counters`. Command-line flags override environment variables,
/// which override the policy file. Whatever the file and the variables say, the policy collects counters, and neither
/// times calls nor traces steps.
fn counters_policy(cli::Counters { launch, collect, .. }: &cli::Counters) -> Result<Policy> {
    let flags = Overrides {
        metrics: collect.metrics()?,
        each: collect.each.then_some(Switch(true)),
        cupti: collect.cupti()?,
        time: Some(Switch(false)),
        explain: Some(StepCount::NONE),
        ..Overrides::default()
    };
    // What to measure is first read from the user's policy file, if there is one, and environment variables and flags
    // then override that. If the file does not ask for GPU counters, they are turned on with the default metrics.
    let mut base = launch.policy_in_file()?.unwrap_or_default();
    if !matches!(base.mode, Mode::Counters { .. }) {
        base.mode = Mode::Counters { metrics: collect.usual_metrics()?, each: false, cupti: None };
    }
    let policy = launch.policy_from(base, flags)?;
    check_selectors_for_each(&policy)?;
    Ok(policy)
}

/// Under `--each`, which gives one result for each distinct call or kernel, refuses selectors that ask for a range
/// around several calls (`app`, `span=`) or for several results (`count=`).
pub fn check_selectors_for_each(policy: &Policy) -> Result<()> {
    if !policy.mode.reads_each() {
        return Ok(());
    }
    for selector in policy.select.selectors() {
        ensure!(
            selector.target != Target::App && selector.span == 1 && matches!(selector.count, None | Some(1)),
            "--each gives one result for each distinct call or kernel, so remove app, span= and count= from \
             `{selector}`"
        );
    }
    Ok(())
}
