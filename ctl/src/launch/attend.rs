//! Watches a job that should keep running after it has been profiled, as under `rangeshim run`, `counters` and `nsys`.
//! The job is ended only if the user has asked for that, with `--stop-after` or `--stall-timeout`.

use std::cell::RefCell;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;

use super::Run;
use super::done_signal::DoneSignal;
pub use super::relay::JobOutput;
use super::relay::Relay;
use super::role::Role;
use super::stall::{self, StallGuard};
use super::supervise::{Outcome, Supervisor};
use super::watcher::{StopReason, Watcher};
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::base::throttle::Throttle;
use crate::rundir::{Manifest, RunResults, TimesWanted};
use crate::{cli, views};

/// Watches a job for a stall, and for the profiling result to be complete. Where `srun` or `mpirun` has started several
/// `rangeshim` processes, only number 0 looks for the result, and tells the others when it is there. Otherwise each
/// process would read every rank's journal file, and print the same report.
struct JobWatcher<'a> {
    /// Tells whether the profiling result is complete. This is `None` once it has returned `true`, and in every
    /// `rangeshim` process of an `srun` or `mpirun` except number 0.
    is_complete: Option<&'a mut dyn FnMut() -> bool>,
    /// Called once, when the job is found to have produced the complete profiling result.
    on_complete: &'a mut dyn FnMut(),
    /// Copies the job's output to ours, or to a log file once we are ending the job. It is set only with
    /// `--stop-after`, which ends the job when the profiling result is complete.
    relay: Option<&'a Relay>,
    done: DoneSignal<'a>,
    guard: Option<StallGuard>,
}

impl Watcher for JobWatcher<'_> {
    /// Polled while the job runs. Returns why the job must be ended now, if it must: the stall guard says so, or
    /// `--stop-after` was given and this or another `rangeshim` process has found the profiling result complete. When
    /// this process is the one to find that, it calls `on_complete` and tells the others.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        // Check whether the job has produced the complete profiling result. If srun or mpirun has started several
        // `rangeshim` processes, only number 0 does this, and `is_complete` is `None` in the others.
        if self.is_complete.as_mut().is_some_and(|is_complete| is_complete()) {
            // The profiling result is complete. Stop checking for that, so that this block runs only once.
            self.is_complete = None;
            // A `relay` exists only with `--stop-after`. It copies the job's output to ours, and diverting it sends the
            // rest to a log file, so that the tracebacks of a job that is being ended do not bury our report.
            if let Some(relay) = self.relay {
                relay.divert_and_announce();
            }
            (self.on_complete)();
            // Tell the job's other `rangeshim` processes that the profiling result is complete, by a flag in a file
            // that they poll.
            self.done.raise();
        }
        // Check for a stall first, so that a job that has stalled is reported as such even if its profiling result is
        // complete too.
        let stalled = self.guard.check(processes)?;
        if let Some(relay) = self.relay
            && stalled.is_none()
            && self.done.is_raised()
        {
            // `--stop-after` is about to end the job, so its further output goes to a log file, where its tracebacks do
            // not bury our report. The `rangeshim` process that found the result complete has done this already, but
            // the job's other ones have not.
            relay.divert();
            return Ok(Some(StopReason::Complete));
        }
        Ok(stalled)
    }
}

/// Runs `command`, the job, and watches it for stalls. Polls `is_complete` meanwhile, and calls `on_complete` once when
/// that returns `true`. With `stop_after` the job is then ended; otherwise it runs to its own end. Where `srun` or
/// `mpirun` has started several `rangeshim` processes (tasks), only the first task calls the two closures.
pub fn watch(
    run: &Run,
    (mut command, job_output): (Command, JobOutput),
    stop_after: bool,
    mut is_complete: impl FnMut() -> bool,
    mut on_complete: impl FnMut(),
) -> Result<Outcome> {
    let is_first_task = run.dir.is_first_task();
    // `Merged` sends the job's standard output to our standard error, so that our standard output holds only our
    // report.
    if job_output == JobOutput::Merged {
        command.stdout(Stdio::from(std::io::stderr()));
    }
    // With `--stop-after`, the job's output is piped through this process. Once we begin to end the job, the relay
    // sends that output to a log file instead, so that the job's tracebacks do not bury our report.
    let relay = if stop_after { Some(Relay::attach(&mut command, &run.dir, job_output)?) } else { None };
    let guard = StallGuard::for_job(&run.dir.path, run.stall_timeout);
    // Without `--stall-timeout`, a stalled job is only reported and not ended, so only the job's first `rangeshim`
    // process watches for a stall. With that flag each process watches, because each must end its own ranks.
    let needs_guard = is_first_task || run.stall_timeout.is_some();
    let mut watcher = JobWatcher {
        is_complete: is_first_task.then_some(&mut is_complete),
        on_complete: &mut on_complete,
        relay: relay.as_ref(),
        // Through this flag, the job's first `rangeshim` process tells the others that the profiling result is
        // complete.
        done: DoneSignal::new(&run.dir),
        guard: needs_guard.then_some(guard),
    };
    let outcome = run.supervisor.run(command, &mut watcher);
    if let Some(relay) = &relay {
        relay.drain();
    }
    outcome
}

/// Tells [`attend`] when a job has produced the result that the `rangeshim` subcommand needs. Of the `rangeshim`
/// processes of one `srun` or `mpirun`, only number 0 uses its probe.
pub trait ResultProbe {
    /// Whether the job has produced all the data that the `rangeshim` subcommand needs. This is polled while the job
    /// runs.
    fn is_complete(&mut self) -> bool;

    /// Called once the job has produced all the data that is needed. Returns a message for the user if the report
    /// cannot be printed until [`finish`](ResultProbe::finish) has run, or `None` if the report can be printed at once.
    fn left_to_finish(&self) -> Option<&'static str> {
        None
    }

    /// Does the work that the report still needs after the job has ended. It is called only if the report has not been
    /// printed yet. Slow work belongs here, where it does not delay the checks for a stalled job.
    fn finish(&mut self, _: &Supervisor) {}
}

/// Runs a job, and prints the report of what was profiled as soon as `probe` finds the data complete, or else when the
/// job ends. Where `srun` or `mpirun` has started several `rangeshim` processes (tasks), only the first task prints it.
/// With `stop_after`, the job is ended once the data is complete.
///
/// Returns our exit code: the one for a stall; or the job's, if it failed or we gave up waiting for the other tasks; or
/// else the one that the report calls for.
pub fn attend(
    run: Run,
    command: Command,
    mut probe: impl ResultProbe,
    stop_after: bool,
    format: cli::Format,
) -> Result<ExitCode> {
    let path = run.dir.path.clone();
    let own_manifest = run.own_manifest.clone();
    let is_first_task = run.dir.is_first_task();
    // `report_code` is the exit code that the report calls for, or `None` if no report was printed while the job ran.
    let AttendedJob { outcome, report_code } = watch_and_report_early(&run, command, &mut probe, stop_after, format)?;
    if outcome.has_failed() && outcome.interrupted.is_none() {
        output::warn(format_args!("the job failed, with exit code {}", outcome.code()));
        _ = run.dir.task.update(|task| task.job_failed_with = Some(outcome.code().into()));
    }

    // The job's first `rangeshim` process must not exit with a failure while other ranks are still working, because
    // `srun` or `mpirun` would then end them all. So if its own ranks have ended well, and it has not already printed a
    // successful report, it waits for the other processes. A signal or the stall timeout ends that wait.
    let ended_well = outcome.stopped.is_none() && outcome.status.success();
    let must_wait = is_first_task && report_code != Some(ExitCode::SUCCESS) && ended_well && run.role != Role::Alone;
    let gave_up_waiting =
        must_wait && !DoneSignal::new(&run.dir).await_other_tasks(run.supervisor, stall::timeout(run.stall_timeout));
    if is_first_task && report_code.is_none() {
        // Now that the job has ended, do any slow work that the report still needs, such as converting a raw trace of
        // nsys.
        probe.finish(run.supervisor);
    }
    // Dropping `run` moves the journal files that killed ranks have left on this node into the run directory, and
    // records there that this process has finished. The report reads both, so it comes afterwards.
    drop(run);

    let report_code = match report_code {
        Some(code) => code,
        None if is_first_task => print_report(&path, &own_manifest, format),
        None => ExitCode::SUCCESS,
    };
    Ok(if outcome.has_stalled() {
        stall::EXIT_CODE.into()
    } else if outcome.has_failed() || gave_up_waiting {
        outcome.exit_code()
    } else {
        report_code
    })
}

/// How a job ended, and whether its report has been printed.
struct AttendedJob {
    outcome: Outcome,
    /// The exit code that `rangeshim` should give for the report's content, if the report was printed while the job
    /// ran.
    report_code: Option<ExitCode>,
}

/// Runs a job. If `probe` finds the profiling result complete and ready to print while the job still runs, the report
/// is printed then.
fn watch_and_report_early(
    run: &Run,
    command: Command,
    probe: &mut impl ResultProbe,
    stop_after: bool,
    format: cli::Format,
) -> Result<AttendedJob> {
    // The two closures below both use `probe`, one of them mutably, so they share it through a `RefCell`.
    let probe = RefCell::new(probe);
    let mut throttle = Throttle::default();
    let mut report_code = None;
    // Checking whether the profiling result is complete reads the job's files. So `throttle` skips the check, and
    // answers `false`, if it has run too recently.
    let is_complete = || throttle.look(|| probe.borrow_mut().is_complete());
    let on_complete = || {
        // This is `None` if the report can be printed now. Otherwise it is a message that tells the user what must wait
        // until the job has ended, such as converting a raw trace of nsys.
        let left_to_finish = probe.borrow().left_to_finish();
        if left_to_finish.is_none() {
            report_code = Some(print_report(&run.dir.path, &run.own_manifest, format));
        }
        if !stop_after {
            // A report that fails, as when the counters were refused, is final but not complete.
            let has_failed = report_code.is_some_and(|code| code != ExitCode::SUCCESS);
            let outcome = if has_failed { "nothing more will be measured" } else { "the result is complete" };
            let state = left_to_finish.unwrap_or(outcome);
            output::say(format_args!("{state}, and the job runs on; --stop-after would end it here"));
        }
    };
    let outcome = watch(run, (command, JobOutput::Merged), stop_after, is_complete, on_complete)?;
    Ok(AttendedJob { outcome, report_code })
}

/// Prints the report on the results in the directory `run`, and returns the exit code that its content calls for. An
/// error is printed and not returned, because a report that fails is no reason to abandon a running job.
fn print_report(run: &Path, own_manifest: &Manifest, format: cli::Format) -> ExitCode {
    let printed = RunResults::load(run, TimesWanted::Yes).and_then(|mut results| {
        // The command that the report suggests next must work on this node.
        if let Some(manifest) = results.manifest.as_mut().filter(|manifest| manifest.nodes.is_some()) {
            manifest.take_job_of(own_manifest);
        }
        views::conclude(&results, format)
    });
    printed.unwrap_or_else(|error| {
        output::say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
