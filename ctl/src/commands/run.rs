//! `rangeshim run`: preloads the library, and otherwise stays out of the job's way.

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::{Calls, RangeState};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Mode, Overrides, Policy, Ranks, Switch, Target, vars};

use crate::base::output;
use crate::base::throttle::Throttle;
use crate::cli;
use crate::launch::attend::JobWatcher;
use crate::launch::job::Job;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::Unwatched;
use crate::launch::{Launch, Scope, stall};
use crate::report::Report;
use crate::rundir::{self, Manifest, Owed, journals};

pub fn command(arguments: &cli::Run) -> Result<ExitCode> {
    let (start, policy) = (&arguments.launch.start, policy(arguments)?);
    let launch = Launch::prepare(start, Scope::Independent, Manifest::new("run", &start.job, &policy, Owed::NOTHING))?;
    let mut job = with_flags(launch.job.clone(), arguments, &policy)?;
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [job.set(vars::DIR, folder).clone()]);
    }
    let supervisor = Supervisor::new()?;
    let run = match launch.open(&supervisor) {
        Err(error) if is_the_disks_fault(&error) => {
            output::warn(format_args!("{error:#}. The job runs with no journal"));
            return Ok(supervisor.run(job.set(vars::DIR, "").command(), &mut Unwatched)?.exit_code());
        }
        run => run?,
    };
    let (path, is_reporter, mut throttle) = (run.dir.path.clone(), run.dir.is_first_task(), Throttle::default());
    let is_complete = || arguments.stop_after && throttle.look(|| has_made_every_range(&path, &policy));
    let command = job.set(vars::DIR, &path).command();
    let outcome = supervisor.run(command, &mut JobWatcher::new(&run, arguments.stop_after, is_complete))?;
    drop(run);
    if outcome.has_stalled() {
        return Ok(stall::EXIT_CODE.into());
    }
    if is_reporter && !policy.select.is_empty() && outcome.interrupted.is_none() {
        // Nothing that goes wrong here may change the job's exit code.
        summarise(&path, &policy).unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
    }
    Ok(if outcome.stopped.is_some() { ExitCode::SUCCESS } else { outcome.exit_code() })
}

/// The policy that the library will arrive at.
fn policy(&cli::Run { ref launch, time, stop_after }: &cli::Run) -> Result<Policy> {
    let mut defaults = Policy::default();
    if time {
        (defaults.select, defaults.ranks) = ("count=all".parse()?, Ranks::All);
    }
    let flags = Overrides { time: time.then_some(Switch(true)), ..Overrides::default() };
    let policy = match launch.policy_file().filter(|file| matches!(file.try_exists(), Ok(false))) {
        Some(file) => {
            output::warn(format_args!(
                "there is no policy file {} yet; the job follows it once it is written",
                file.display()
            ));
            launch.policy_from(defaults, flags)?
        }
        None => launch.policy_over(defaults, flags)?,
    };
    check_timing(&policy)?;
    ensure!(!(policy.mode == Mode::Time && stop_after), "--stop-after waits for ranges, and --time makes none");
    ensure!(
        !stop_after || (policy.select.total_ranges().is_some_and(|ranges| ranges != 0) && policy.mode == Mode::Markers),
        "--stop-after needs a selection with a last range; for counters, use `rangeshim counters --stop-after`"
    );
    Ok(policy)
}

/// Sets only what a flag gave, so that a policy file still decides the rest.
fn with_flags(mut job: Job, cli::Run { launch, time, .. }: &cli::Run, policy: &Policy) -> Result<Job> {
    if *time || !launch.choice.select.is_empty() {
        job.set(vars::SELECT, policy.select.to_string());
    }
    if *time || launch.choice.ranks.is_some() {
        job.set(vars::RANKS, policy.ranks.to_string());
    }
    if *time {
        job.set(vars::TIME, "1");
    } else if let Some(marker) = launch.choice.marker {
        job.set(vars::MARKER, marker.to_string());
    }
    if let Some(file) = launch.policy_file() {
        job.set(vars::POLICY, std::path::absolute(file)?);
    }
    Ok(job)
}

fn summarise(run: &Path, policy: &Policy) -> Result<()> {
    let report = Report::without_timings(run)?;
    report.unprinted().for_each(output::warn);
    let made = match policy.mode {
        Mode::Time if rundir::time_files(run).is_empty() => "no call was timed".into(),
        Mode::Time => "the times are saved".into(),
        _ => counted(report.ranks.iter().map(|rank| rank.ranges).sum(), "range", "ranges"),
    };
    output::say(format_args!("{made}; see `rangeshim report {}`", run.display()));
    Ok(())
}

pub fn check_timing(policy: &Policy) -> Result<()> {
    for selector in policy.select.selectors().iter().filter(|_| policy.mode == Mode::Time) {
        ensure!(
            selector.target == Target::Calls && selector.span == 1,
            "--time is for single NCCL calls, so `{selector}` can have no kernel=, app or span="
        );
        if selector.count == Some(1) {
            output::warn(format_args!("`{selector}` times one call; add count=all for every match"));
        }
    }
    Ok(())
}

fn has_made_every_range(run: &Path, policy: &Policy) -> bool {
    let mut done = Vec::new();
    let read = journals::each(run, Calls::None, |journal| {
        let closed = journal.ranges.iter().all(|range| range.state == RangeState::Closed);
        if journal.chosen {
            done.push(closed && Some(journal.ranges_made) >= policy.select.total_ranges());
        }
    });
    read.is_ok() && !done.is_empty() && done.iter().all(|done| *done)
}

/// A job that has waited in a queue for hours must not fail for want of a journal.
fn is_the_disks_fault(error: &anyhow::Error) -> bool {
    let kinds =
        [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::ReadOnlyFilesystem, ErrorKind::PermissionDenied];
    error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).any(|cause| kinds.contains(&cause.kind()))
}
