//! Watches a job that the user wants to run on, as under `run`, `counters` and `nsys`. It is ended only on request.

use std::cell::RefCell;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;

use super::Run;
use super::done_signal::DoneSignal;
use super::relay::Relay;
use super::role::Role;
use super::stall::{self, StallGuard};
use super::supervise::{Outcome, Supervisor};
use super::watcher::{StopReason, Watcher};
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::base::throttle::Throttle;
use crate::rundir::{RunResults, TimesWanted};
use crate::{cli, views};

/// Watches for a stall and for the result. Only a step's first task looks for the result, because each would read the
/// journals of all and say the same; it signals the others.
struct JobWatcher<'a> {
    /// Asked often until it says yes, and then `on_complete` runs. `None` after that, and on every other task.
    is_complete: Option<&'a mut dyn FnMut() -> bool>,
    on_complete: &'a mut dyn FnMut(),
    /// With `--stop-after`.
    relay: Option<&'a Relay>,
    done: DoneSignal<'a>,
    guard: Option<StallGuard>,
}

impl Watcher for JobWatcher<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        if self.is_complete.as_mut().is_some_and(|is_complete| is_complete()) {
            self.is_complete = None;
            self.relay.inspect(|relay| relay.divert(true));
            (self.on_complete)();
            self.done.raise();
        }
        let stalled = self.guard.check(processes)?;
        let Some(relay) = self.relay.filter(|_| stalled.is_none() && self.done.is_raised()) else { return Ok(stalled) };
        relay.divert(false);
        Ok(Some(StopReason::Complete))
    }
}

/// Where a job's standard output goes.
#[derive(Clone, Copy, PartialEq)]
pub enum JobOutput {
    Own,
    /// To standard error, which leaves standard output to the result.
    Merged,
}

/// Runs a job to its end, or with `stop_after` until it `is_complete`.
pub fn watch(
    run: &Run,
    (mut command, job_output): (Command, JobOutput),
    stop_after: bool,
    mut is_complete: impl FnMut() -> bool,
    mut on_complete: impl FnMut(),
) -> Result<Outcome> {
    let (is_reporter, merges) = (run.dir.is_first_task(), job_output == JobOutput::Merged);
    if merges {
        command.stdout(Stdio::from(std::io::stderr()));
    }
    let relay = stop_after.then(|| Relay::attach(&mut command, &run.dir, merges)).transpose()?;
    let guard = StallGuard::for_job(&run.dir.path, run.stall_timeout);
    let mut watcher = JobWatcher {
        is_complete: is_reporter.then_some(&mut is_complete),
        on_complete: &mut on_complete,
        relay: relay.as_ref(),
        done: DoneSignal::new(&run.dir),
        guard: (is_reporter || run.stall_timeout.is_some()).then_some(guard),
    };
    let outcome = run.supervisor.run(command, &mut watcher);
    relay.inspect(Relay::drain);
    outcome
}

/// Tells [`attend`] when a command's result is there. It is asked on a step's first task alone.
pub trait ResultProbe {
    /// Asked while the job runs, as often as a [`Throttle`] allows.
    fn is_complete(&mut self) -> bool;

    /// Why a complete result cannot be printed until `finish` has run, if it cannot.
    fn left_to_finish(&self) -> Option<&'static str> {
        None
    }

    /// Runs once the job has ended, if no result has been printed. Slow work belongs here, where it does not hold
    /// up the stall guard.
    fn finish(&mut self, _: &Supervisor) {}
}

/// Runs a job, and prints the run's report as soon as it is complete, or else when the job ends.
pub fn attend(
    run: Run,
    command: Command,
    probe: impl ResultProbe,
    stop_after: bool,
    format: cli::Format,
) -> Result<ExitCode> {
    let (path, is_reporter, mut printed) = (run.dir.path.clone(), run.dir.is_first_task(), None);
    let (probe, mut throttle) = (RefCell::new(probe), Throttle::default());
    let is_complete = || throttle.look(|| probe.borrow_mut().is_complete());
    let on_complete = || {
        let left = probe.borrow().left_to_finish();
        if left.is_none() {
            printed = Some(print(&path, format));
        }
        if !stop_after {
            let state = left.unwrap_or("the result is complete");
            output::say(format_args!("{state}, and the job runs on; --stop-after would end it here"));
        }
    };
    let outcome = watch(&run, (command, JobOutput::Merged), stop_after, is_complete, on_complete)?;
    if outcome.has_failed() && outcome.interrupted.is_none() {
        output::warn(format_args!("the job failed, with exit code {}", outcome.code()));
    }

    // Other tasks may still be at work, and a launcher ends them all if one returns a failure.
    let ended_well = outcome.stopped.is_none() && outcome.status.success();
    let must_wait = is_reporter && printed != Some(ExitCode::SUCCESS) && ended_well && run.role != Role::Alone;
    let all_ended =
        !must_wait || DoneSignal::new(&run.dir).await_the_rest(run.supervisor, stall::timeout(run.stall_timeout));
    if is_reporter && printed.is_none() {
        probe.into_inner().finish(run.supervisor);
    }
    drop(run);
    let verdict = printed.unwrap_or_else(|| if is_reporter { print(&path, format) } else { ExitCode::SUCCESS });
    Ok(if outcome.has_stalled() {
        stall::EXIT_CODE.into()
    } else if outcome.has_failed() || !all_ended {
        outcome.exit_code()
    } else {
        verdict
    })
}

/// A result that cannot be printed is no reason to leave the job.
fn print(run: &Path, format: cli::Format) -> ExitCode {
    RunResults::load(run, TimesWanted::Yes).and_then(|results| views::conclude(&results, format)).unwrap_or_else(
        |error| {
            output::say(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        },
    )
}
