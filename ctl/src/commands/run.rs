//! `rangeshim run`: preloads the library, and otherwise stays out of the job's way.

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::RangeState;
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Mode, Overrides, Policy, Ranks, Switch, Target, vars};

use crate::base::output;
use crate::base::throttle::Throttle;
use crate::cli;
use crate::launch::done_signal::DoneSignal;
use crate::launch::job::Job;
use crate::launch::stall::StallGuard;
use crate::launch::supervise::{Outcome, ReceivedSignal, Supervisor};
use crate::report::Report;
use crate::rundir::{Manifest, RunDir, journals};

/// The exit code of `timeout`.
pub const STALLED: u8 = 124;

pub fn command(cli::Run { launch, time, stop_after }: &cli::Run) -> Result<ExitCode> {
    let mut defaults = Policy::default();
    if *time {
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
    ensure!(!(policy.mode == Mode::Time && *stop_after), "--stop-after waits for ranges, and --time makes none");
    ensure!(
        !stop_after || (policy.select.total_ranges().is_some_and(|ranges| ranges != 0) && policy.mode == Mode::Markers),
        "--stop-after needs a selection with a last range; for counters, use `rangeshim counters --stop-after`"
    );
    let manifest = Manifest::new("run", &launch.start.job, &policy);
    let mut job = Job::preloaded(&launch.start.job)?;
    // Only what a flag gave is set, so that a policy file still decides the rest.
    let given = [
        (vars::SELECT, launch.choice.selection()?.map(|select| select.to_string())),
        (vars::RANKS, launch.choice.ranks.as_ref().map(ToString::to_string)),
        (vars::MARKER, launch.choice.marker.map(|marker| marker.to_string())),
    ];
    if *time {
        job.set(vars::SELECT, policy.select.to_string())
            .set(vars::RANKS, policy.ranks.to_string())
            .set(vars::TIME, "1");
    }
    for (name, value) in given.into_iter().filter(|_| !time) {
        value.map(|value| job.set(name, value));
    }
    if let Some(file) = launch.policy_file() {
        job.set(vars::POLICY, std::path::absolute(file)?);
    }
    if launch.start.dry_run {
        job.set(vars::DIR, RunDir::planned(launch.start.out.as_deref(), &manifest)?).print()?;
        return Ok(ExitCode::SUCCESS);
    }

    let supervisor = Supervisor::new()?;
    let run = match RunDir::open(launch.start.out.as_deref(), &manifest, true) {
        Err(error) if is_the_disks_fault(&error) => {
            output::warn(format_args!("{error:#}. The job runs with no journal"));
            return Ok(exit_code(&supervisor.run(job.set(vars::DIR, "").command(), &mut |_| false)?));
        }
        run => run?,
    };
    // Each task would read the journals of all, and say the same.
    let is_reporter = run.is_first_task();
    let watches = is_reporter || launch.start.stall_timeout.is_some();
    let mut guard = StallGuard::for_job(&run.path, launch.start.stall_timeout);
    let (mut done, mut throttle, mut stalled) = (DoneSignal::new(&run), Throttle::default(), false);
    let outcome = supervisor.run(job.set(vars::DIR, &run.path).command(), &mut |tree| {
        if *stop_after && is_reporter && throttle.look(|| has_made_every_range(&run.path, &policy)) {
            done.raise();
        }
        stalled = watches && guard.must_end(tree);
        stalled || (*stop_after && done.is_raised())
    })?;
    let path = run.path.clone();
    drop(run);
    if stalled {
        return Ok(STALLED.into());
    }
    // Nothing that goes wrong from here on may change the job's exit code.
    if is_reporter && !manifest.select.is_empty() && outcome.interrupted.is_none() {
        match Report::without_timings(&path) {
            Ok(report) => {
                report.unprinted().for_each(output::warn);
                let ranges = counted(report.ranks.iter().map(|rank| rank.ranges).sum(), "range", "ranges");
                let made = match policy.mode == Mode::Time {
                    true if Report::has_timings(&path) => "the times are saved",
                    true => "no call was timed",
                    false => &ranges,
                };
                output::say(format_args!("{made}; see `rangeshim report {}`", path.display()));
            }
            Err(error) => output::warn(format_args!("{error:#}")),
        }
    }
    Ok(if outcome.ended_by_us { ExitCode::SUCCESS } else { exit_code(&outcome) })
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
    let read = journals::each(run, |journal| {
        let closed = journal.ranges.iter().all(|range| range.state == RangeState::Closed);
        done.extend(journal.chosen.then(|| closed && Some(journal.ranges_made) >= policy.select.total_ranges()));
    });
    read.is_ok() && done.into_iter().min() == Some(true)
}

pub fn exit_code(outcome: &Outcome) -> ExitCode {
    outcome
        .interrupted
        .filter(|signal| signal.code() == outcome.code())
        .map_or(outcome.code().into(), ReceivedSignal::exit)
}

/// A job that has waited in a queue for hours must not fail for want of a journal.
fn is_the_disks_fault(error: &anyhow::Error) -> bool {
    let kinds =
        [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::ReadOnlyFilesystem, ErrorKind::PermissionDenied];
    error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).any(|cause| kinds.contains(&cause.kind()))
}
