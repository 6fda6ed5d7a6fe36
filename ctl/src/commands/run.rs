//! `rangeshim run`: preloads the library, and otherwise stays out of the job's way.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::{RangeState, Snapshot};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Mode, Overrides, Policy, Ranks, Selection, Switch, Target, policy_file, vars};

use crate::base::throttle::Throttle;
use crate::base::{embedded, output};
use crate::cli;
use crate::launch::attend::{self, JobOutput};
use crate::launch::job::Job;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::Unwatched;
use crate::launch::{Launch, Scope, stall};
use crate::rundir::{self, CommandName, Manifest, Owed, RunResults, TimesWanted};
use crate::views::words::problems;
use rangeshim_analysis::report::{Problem, ProblemKind};

pub fn command(arguments: &cli::Run) -> Result<ExitCode> {
    let (start, policy) = (&arguments.launch.start, policy(arguments)?);
    if let Some(error) = embedded::library().err().filter(|_| !start.dry_run && vars::path(embedded::LIB_DIR).is_none())
    {
        let job = Job::plain(&start.job)?;
        output::warn(format_args!("{error:#}. The job runs without the library"));
        return Ok(Supervisor::new()?.run(job.command(), &mut Unwatched)?.exit_code());
    }
    let mut manifest = Manifest::new(CommandName::Run, &start.job, &policy, Owed::NOTHING);
    // JSON cannot hold a path that is not UTF-8. A report then learns of a new policy from the ranks alone.
    manifest.policy_file =
        arguments.launch.policy_file().map(std::path::absolute).transpose()?.filter(|it| it.to_str().is_some());
    let launch = Launch::prepare(start, Scope::Independent, manifest)?;
    let mut job = with_flags(launch.job.clone(), arguments, &policy)?;
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [job.set(vars::DIR, folder).clone()]);
    }
    let supervisor = Supervisor::new()?;
    let run = match launch.open(&supervisor) {
        // A job that has waited in a queue for hours must not fail for want of a journal.
        Err(error) => {
            output::warn(format_args!("{error:#}. The job runs with no journal"));
            return Ok(supervisor.run(job.set(vars::DIR, "").command(), &mut Unwatched)?.exit_code());
        }
        Ok(run) => run,
    };
    if let Some(out) = start.out.as_ref().filter(|out| std::path::absolute(out).is_ok_and(|out| out != run.dir.path)) {
        output::warn(format_args!(
            "{} already holds a run, which is kept; this one is in {}",
            out.display(),
            run.dir.path.display()
        ));
    }
    let (path, is_reporter, mut throttle) = (run.dir.path.clone(), run.dir.is_first_task(), Throttle::default());
    let is_complete = || arguments.stop_after && throttle.look(|| has_made_every_range(&path, &policy));
    let command = job.set(vars::DIR, &path).command();
    let outcome = attend::watch(&run, (command, JobOutput::Own), arguments.stop_after, is_complete, || ())?;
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
        (defaults.select, defaults.ranks) = (Selection::every_call(), Ranks::All);
    }
    let flags = Overrides { time: time.then_some(Switch(true)), ..Overrides::default() };
    let policy = match launch.policy_file().filter(|file| policy_file::is_unwritten(file)) {
        Some(file) => {
            output::warn(format_args!(
                "there is no policy in {} yet; the job follows it once it is written",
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
        job = job.keeping_a_long_step();
        job.set(vars::TIME, "1");
    } else if let Some(marker) = launch.choice.marker {
        job.set(vars::MARKER, marker.to_string());
    }
    if let Some(file) = launch.policy_file() {
        job.set(vars::POLICY, std::path::absolute(file)?);
    }
    Ok(job)
}

/// Prints the problems that the library has not, and one line on what the run holds.
fn summarise(run: &Path, policy: &Policy) -> Result<()> {
    let report = RunResults::load(run, TimesWanted::No)?.report;
    // The line below says by itself if nothing was measured.
    let is_news = |problem: &Problem| !problem.was_printed && !matches!(problem.kind, ProblemKind::NothingMeasured);
    problems::sentences_for(&report, is_news).iter().for_each(output::warn);
    let made = match policy.mode {
        Mode::Time if rundir::time_files(run).is_empty() => "no call was timed".into(),
        Mode::Time => "the times are saved".into(),
        _ => counted(report.ranks().map(|rank| rank.journal.ranges_made).sum(), "range", "ranges"),
    };
    output::say(format_args!("{made}; see `{}`", rundir::report_line(run)));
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

/// Whether some rank is chosen, and each chosen rank has closed all the ranges that `policy` asks for.
fn has_made_every_range(run: &Path, policy: &Policy) -> bool {
    let is_done = |journal: &Snapshot| {
        journal.ranges.iter().all(|range| range.state == RangeState::Closed)
            && Some(journal.ranges_made) >= policy.select.total_ranges()
    };
    rundir::holds_for_all_chosen_ranks(run, is_done)
}
