//! `rangeshim counters`: hardware counters for the selection, in one launch and without ncu.

pub mod checks;
mod progress;

use std::path::Path;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::{Overrides, Policy, vars};

use self::progress::Progress;
use crate::job::Job;
use crate::launcher::Role;
use crate::nodes::{Crew, Signpost};
use crate::report::{self, Report};
use crate::rundir::{Manifest, RunDir};
use crate::stall::{self, Guard};
use crate::supervise::Supervisor;
use crate::{cli, list, output, reach, run};

pub fn command(arguments: &cli::Counters) -> Result<ExitCode> {
    let start = &arguments.launch.start;
    let mut policy = policy(arguments)?;
    reach::check(&start.job)?;
    let mut job = Job::preloaded(&start.job)?;
    checks::metrics(&policy, start.dry_run)?;
    let manifest = Manifest::new("counters", &start.job, &policy);
    let role = Role::of(start, arguments.nodes.count)?;
    ensure!(
        !(policy.select.is_empty() && (matches!(role, Role::Rank { .. }) || start.dry_run)),
        "nothing is selected, and choosing takes a launch of its own; `rangeshim list` in the same place shows selectors"
    );
    ensure!(
        !arguments.stop_after || policy.select.total_ranges().is_some(),
        "with count=all there is no last result to --stop-after"
    );
    if start.dry_run {
        job.set_policy(&policy).set(vars::DIR, RunDir::planned(start.out.as_deref(), &manifest)?).print()?;
        return Ok(ExitCode::SUCCESS);
    }

    let supervisor = Supervisor::new()?;
    let run = RunDir::open(start.out.as_deref(), &manifest, role != Role::Alone)?;
    if policy.select.is_empty() {
        let choose = |crew: &Crew| list::choose(crew, &job, &policy.ranks, &run.path, start.stall_timeout);
        policy.select = Crew::with(&supervisor, &run, (role, 0), stall::patience(start.stall_timeout), choose)?;
    }
    let mut command = job.set_policy(&policy).set(vars::DIR, &run.path).command();
    command.stdout(Stdio::from(std::io::stderr()));

    let speaks = run.is_first_task();
    let (mut guard, mut progress) = (Guard::for_job(&run.path, start.stall_timeout), Progress::new(&run.path));
    let (mut signpost, mut printed, mut stalled) = (Signpost::new(&run), None, false);
    let outcome = supervisor.run(command, &mut |tree| {
        if speaks && printed.is_none() && progress.is_complete() {
            printed = Some(print(&run.path, arguments.format));
            signpost.put_up();
            if !arguments.stop_after {
                output::say("the counters are released, and the job runs on; --stop-after would end it here");
            }
        }
        stalled = (speaks || start.stall_timeout.is_some()) && guard.must_end(tree);
        stalled || (arguments.stop_after && signpost.is_up())
    })?;
    let failed = !(outcome.ended_by_us || outcome.status.success());
    // Other tasks may still be collecting, and a launcher ends them all if one returns a failure.
    let is_early = printed.as_ref().is_none_or(|verdict| !matches!(verdict, Ok(ExitCode::SUCCESS)));
    let must_wait = speaks && is_early && !failed && !outcome.ended_by_us && role != Role::Alone;
    let all_ended = !must_wait || signpost.await_the_rest(&supervisor, stall::patience(start.stall_timeout));
    let path = run.path.clone();
    drop(run);
    let verdict =
        printed.unwrap_or_else(|| if speaks { print(&path, arguments.format) } else { Ok(ExitCode::SUCCESS) });
    let verdict = verdict.unwrap_or_else(|error| {
        output::say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    });
    Ok(match () {
        () if stalled => run::STALLED.into(),
        () if failed || !all_ended => run::exit_code(&outcome),
        () => verdict,
    })
}

fn policy(arguments: &cli::Counters) -> Result<Policy> {
    let given =
        Overrides { metrics: arguments.collect.metrics()?, cupti: arguments.collect.cupti()?, ..Overrides::default() };
    let mut policy = arguments.launch.policy_over(Policy::default(), given)?;
    if policy.metrics.is_empty() {
        policy.metrics = "default".parse().context("the default preset")?;
    }
    Ok(policy)
}

fn print(run: &Path, format: cli::Format) -> Result<ExitCode> {
    report::conclude(&Report::load(run)?, format)
}
