//! `rangeshim run`: preloads the library, and otherwise stays out of the job's way.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use rangeshim_analysis::report::{Problem, ProblemKind, StartedBy};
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
use crate::launch::{Launch, Run, Scope, stall};
use crate::rundir::{self, CommandName, Manifest, RunResults, TimesWanted};
use crate::views::words::problems;

/// Runs `rangeshim run`: starts the job with the library preloaded, and returns the job's exit code.
///
/// A job that has waited in a queue for hours must not fail because of us. So it runs, with a warning, even if the
/// library cannot be unpacked or the run directory cannot be made.
pub fn command(arguments: &cli::Run) -> Result<ExitCode> {
    let start = &arguments.launch.start;
    let policy = effective_policy(arguments)?;
    // If our `LD_PRELOAD` library cannot be unpacked to disk, the job runs without it. But in a dry run, or if the user
    // has named a folder for the library, that is an error, which `Launch::prepare` reports below.
    if let Err(error) = embedded::library()
        && !start.dry_run
        && vars::path(embedded::LIB_DIR).is_none()
    {
        let job = Job::plain(&start.job)?;
        output::warn(format_args!("{error:#}. The job runs without the library"));
        return run_unwatched(&Supervisor::new()?, &job);
    }
    let mut manifest = Manifest::new(CommandName::Run, &start.job, &policy);
    manifest.policy_file = policy_file_for_manifest(&arguments.launch)?;
    let launch = Launch::prepare(start, Scope::Independent(&arguments.nodes), manifest)?;
    warn_if_nodes_share_no_directory(start, &launch.manifest);
    let mut job = with_flags_as_variables(launch.job.clone(), arguments, &policy)?;
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| [job.set(vars::DIR, run_path).clone()]);
    }
    let supervisor = Supervisor::new()?;
    match launch.open(&supervisor) {
        Ok(run) => run_watched(run, job, arguments, &launch.manifest),
        Err(error) => {
            output::warn(format_args!(
                "{error:#}. The job runs with no journal (its log of NCCL calls), so `status` and `report` will have \
                 nothing to show"
            ));
            // The run directory could not be made. Setting its variable to an empty value overrides any value of the
            // user's, and our preloaded library then writes no journals (the ranks' status files).
            run_unwatched(&supervisor, job.set(vars::DIR, ""))
        }
    }
}

/// Warns if this command was started by hand as one of several nodes, and has no `--out`. Each node then makes a run
/// directory of its own. The other commands refuse that, but `run` starts its job in any case.
fn warn_if_nodes_share_no_directory(start: &cli::Start, manifest: &Manifest) {
    let is_one_of_several = rundir::started_by(Some(manifest)) == StartedBy::CommandOnEachNode;
    if is_one_of_several && start.out.is_none() && manifest.step.is_none() {
        output::warn(
            "this job has other nodes, and without --out each makes a run directory of its own, so `status` and \
             `report` will see only one node. Give each the same --out DIR, on a file system that they all see. If \
             this node alone is enough, give --nodes 1",
        );
    }
}

/// Runs `job` to its end, with no watch for stalls or results, and returns its exit code.
fn run_unwatched(supervisor: &Supervisor, job: &Job) -> Result<ExitCode> {
    Ok(supervisor.run(job.command(), &mut Unwatched)?.exit_code())
}

/// Runs `job` until it ends, stalls, or with `--stop-after` has closed its last profiler range. Its ranks write their
/// journals (status files) in the directory of `run`. Then prints a summary, unless nothing was selected, the job has
/// stalled, or a signal has interrupted us.
///
/// Returns `stall::EXIT_CODE` after a stall, success if `--stop-after` has ended the job, and otherwise the job's code.
fn run_watched(run: Run, mut job: Job, arguments: &cli::Run, manifest: &Manifest) -> Result<ExitCode> {
    let policy = &manifest.policy;
    let run_path = run.dir.path.clone();
    if let Some(out) = &arguments.launch.start.out {
        warn_if_out_was_taken(out, &run_path);
    }
    // Of the `rangeshim` processes that one srun or mpirun has started, only number 0 prints the summary.
    let is_first_task = run.dir.is_first_task();
    let mut throttle = Throttle::default();
    // With `--stop-after`, the job is ended once this closure finds that the ranks to profile have closed all their
    // profiler ranges. That reads a file for every rank, so `throttle` skips it, and answers false, if it has run too
    // recently.
    let is_complete = || arguments.stop_after && throttle.look(|| has_made_every_range(&run_path, policy));
    let on_complete = || ();
    let command = job.set(vars::DIR, &run_path).command();
    let outcome = attend::watch(&run, (command, JobOutput::Own), arguments.stop_after, is_complete, on_complete)?;
    // Dropping `run` copies the node-local journals of killed ranks into the run directory, where the summary reads
    // them.
    drop(run);
    if is_first_task && outcome.interrupted.is_none() {
        let has_summary = !policy.select.is_empty() && !outcome.has_stalled();
        let printed =
            if has_summary { print_summary(&run_path, policy) } else { warn_without_summary(&run_path, manifest) };
        // A summary that fails must not change the job's exit code.
        printed.unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
    }
    if outcome.has_stalled() {
        return Ok(stall::EXIT_CODE.into());
    }
    // If we have ended the job for `--stop-after`, its exit code only reflects the signal that we sent it, so we exit
    // with success instead.
    let was_ended_by_us = outcome.stopped.is_some();
    Ok(if was_ended_by_us { ExitCode::SUCCESS } else { outcome.exit_code() })
}

/// Warns if the run is not in the folder that `--out` names, because an earlier run is there.
fn warn_if_out_was_taken(out: &Path, run_path: &Path) {
    if std::path::absolute(out).is_ok_and(|out| out != run_path) {
        output::warn(format_args!(
            "{} already holds a run, which is kept; this one is in {}",
            out.display(),
            run_path.display()
        ));
    }
}

/// The absolute path of the job's policy file, to record in `run.json`. JSON cannot hold a path that is not UTF-8, so
/// such a path is left out. A report then cannot read the file, and learns of a new policy only once the ranks'
/// journals show it.
fn policy_file_for_manifest(launch: &cli::PolicyAndJob) -> Result<Option<PathBuf>> {
    let path = launch.policy_file().map(std::path::absolute).transpose()?;
    Ok(path.filter(|path| path.to_str().is_some()))
}

/// The policy (what to measure, and how) that our library will start with in the job, once it has combined the policy
/// file, the environment variables and our flags. Fails if `--time` or `--stop-after` cannot work with that policy.
fn effective_policy(&cli::Run { ref launch, time, stop_after, .. }: &cli::Run) -> Result<Policy> {
    let mut defaults = Policy::default();
    // With `--time`, the defaults of `--select` and `--ranks` are every NCCL call and all ranks.
    if time {
        defaults.select = Selection::every_call();
        defaults.ranks = Ranks::All;
    }
    let flags = Overrides { time: time.then_some(Switch(true)), ..Overrides::default() };
    let policy = match launch.policy_file() {
        // The user may write the policy file once the job is running. While that file is missing or empty, we do not
        // read it, and start from the default settings instead.
        Some(file) if policy_file::is_unwritten(&file) => {
            // An empty file was made on purpose, but the name of a missing one may be mistyped.
            if !file.exists() {
                output::warn(format_args!(
                    "there is no policy in {} yet; the job follows it once it is written",
                    file.display()
                ));
            }
            launch.policy_from(defaults, flags)?
        }
        _ => launch.policy_over(defaults, flags)?,
    };
    check_selectors_for_timing(&policy)?;
    // `--stop-after` ends the job after its last profiler range, so there must be a last one. Something must be
    // selected, no selector may have `count=all`, and the library's mode must be to mark ranges.
    if stop_after {
        ensure!(
            policy.mode != Mode::Time,
            "--stop-after cannot go with --time: it waits for the last profiler range, and --time makes none"
        );
        let has_a_last_range = policy.select.total_ranges().is_some_and(|ranges| ranges != 0);
        ensure!(
            has_a_last_range && policy.mode == Mode::Markers,
            "--stop-after needs a --select that makes a limited number of profiler ranges; for counters, use \
             `rangeshim counters --stop-after`"
        );
    }
    Ok(policy)
}

/// Passes the flags of `rangeshim run` on to `job`, as our library's environment variables. A variable overrides the
/// policy file, so one is set only where the user has given its flag; the file still decides the rest.
fn with_flags_as_variables(mut job: Job, cli::Run { launch, time, .. }: &cli::Run, policy: &Policy) -> Result<Job> {
    // Pass the selection of calls to our preloaded library if the user has given `--select`, or has given `--time`,
    // which changes the default to all calls. The same goes for `--ranks` below.
    if *time || !launch.choice.select.is_empty() {
        job.set(vars::SELECT, policy.select.to_string());
    }
    if *time || launch.choice.ranks.is_some() {
        job.set(vars::RANKS, policy.ranks.to_string());
    }
    if *time {
        // This enlarges the ranks' journals, so that they hold a few long training steps of NCCL calls.
        job = job.keeping_a_long_step();
        job.set(vars::TIME, "1");
    } else if let Some(marker) = launch.choice.marker {
        job.set(vars::MARKER, marker.to_string());
    }
    if let Some(file) = launch.policy_file() {
        job.set(vars::POLICY, std::path::absolute(file)?);
    }
    let may_need_layers = policy.asks_anything() || launch.policy_file().is_some() || vars::get(vars::SITES).is_some();
    Ok(if may_need_layers { job.following_nvtx() } else { job })
}

/// Warns of ranks that have left no journal, and of each glob of `--comm-kernel` that has matched no kernel, for a run
/// that gets no summary.
fn warn_without_summary(run: &Path, manifest: &Manifest) -> Result<()> {
    let report = match RunResults::load(run, TimesWanted::No) {
        Ok(results) => results.report,
        // A user who has asked for nothing need not hear that the run directory is gone or damaged.
        Err(_) if manifest.comm_kernels.is_none() => return Ok(()),
        Err(error) => return Err(error),
    };
    let is_wanted = |problem: &Problem| {
        matches!(problem.kind, ProblemKind::CommKernelUnmatched(_) | ProblemKind::RanksUnseen { .. })
    };
    problems::sentences_for(&report, is_wanted).iter().for_each(output::warn);
    Ok(())
}

/// Prints the run's problems that the job's library has not printed already, and one line on what the run has measured.
fn print_summary(run: &Path, policy: &Policy) -> Result<()> {
    let report = RunResults::load(run, TimesWanted::No)?.report;
    // Warn of each problem that our preloaded library has not already printed from inside the job. That nothing was
    // measured needs no warning, because the line printed at the end of this function says so.
    let is_news = |problem: &Problem| !problem.was_printed && !matches!(problem.kind, ProblemKind::NothingMeasured);
    problems::sentences_for(&report, is_news).iter().for_each(output::warn);
    let measured = match policy.mode {
        Mode::Time if rundir::time_files(run).is_empty() => "no call was timed".into(),
        Mode::Time => "the times are saved".into(),
        _ => counted(report.ranks().map(|rank| rank.journal.ranges_made).sum(), "range", "ranges"),
    };
    output::say(format_args!("{measured}; see `{}`", rundir::report_line(run)));
    Ok(())
}

/// If `policy` times calls, refuses selectors for anything but single NCCL calls, and warns of a selector that would
/// time only one occurrence.
pub fn check_selectors_for_timing(policy: &Policy) -> Result<()> {
    if policy.mode != Mode::Time {
        return Ok(());
    }
    for selector in policy.select.selectors() {
        ensure!(
            selector.target == Target::Calls && selector.span == 1,
            "--time is for single NCCL calls, so remove kernel=, app and span= from `{selector}`"
        );
        if selector.count == Some(1) {
            output::warn(format_args!("`{selector}` times one call; add count=all to time every call that it matches"));
        }
    }
    Ok(())
}

/// Whether each rank that is chosen for profiling has made and closed all the profiler ranges that `policy` asks for.
/// That is false while no rank is chosen. `policy` must ask for a finite number of ranges, which is why `--stop-after`
/// refuses `count=all`.
fn has_made_every_range(run: &Path, policy: &Policy) -> bool {
    let is_done = |journal: &Snapshot| {
        journal.ranges.iter().all(|range| range.state == RangeState::Closed)
            && Some(journal.ranges_made) >= policy.select.total_ranges()
    };
    rundir::holds_for_all_chosen_ranks(run, is_done)
}
