//! `rangeshim explain`: where a training step's time goes, which rank slows it, and what to profile next.
//!
//! The preloaded library finds the training step and traces a few steps by itself, in a *window*. This command only
//! starts the job, waits for the traces and prints the report.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rangeshim_protocol::trace::State;
use rangeshim_protocol::{Mode, Policy, Ranks, StepCount, vars};

use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::cli;
use crate::launch::attend::{ResultProbe, attend};
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope};
use crate::nvidia::cupti;
use crate::rundir::{CommandName, Manifest, traces};

/// After the job has traced its last training steps, the ranks get this long, plus the time of [`STEPS_TO_SAVE`] steps,
/// to save their traces. Then the report is made of the traces that are there.
const TIME_TO_SAVE: Duration = Duration::from_secs(20);
/// The ranks get the time of this many training steps to save their traces, on top of [`TIME_TO_SAVE`]. That matters in
/// a job with long steps.
const STEPS_TO_SAVE: u32 = 3;

/// Runs `rangeshim explain`: starts the job with tracing on, and prints the report once a few steps are traced.
pub fn command(arguments: &cli::Explain) -> Result<ExitCode> {
    let start = &arguments.start;
    let cupti_path = arguments.cupti.clone().or_else(|| vars::path(vars::CUPTI));
    let policy = explain_policy(arguments.steps, cupti_path)?;
    let manifest = Manifest::new(CommandName::Explain, &start.job, &policy);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    // `keeping_a_long_step` enlarges the ranks' journals, so that they hold a few long training steps of NCCL calls.
    let job_in = |run_path: &Path| launch.job.with_policy(&policy, run_path).keeping_a_long_step();
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| [job_in(run_path)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    let progress = TraceProgress { run: run.dir.path.clone(), has_told_of_repeats: false, last_window_closed: None };
    let command = job_in(&run.dir.path).command();
    // `attend` runs the job, and prints the report as soon as `progress` finds the traces complete.
    attend(run, command, progress, arguments.stop_after, arguments.format)
}

/// The library's settings under which all ranks trace `steps` training steps. Fails if `cupti_path` is given and leads
/// to no CUPTI.
pub fn explain_policy(steps: Option<u32>, cupti_path: Option<PathBuf>) -> Result<Policy> {
    let cupti_path = cupti_path.map(std::path::absolute).transpose()?;
    if let Some(path) = &cupti_path {
        cupti::find(Some(path)).context("bad --cupti")?;
    }
    let mode = Mode::Explain { steps: steps.unwrap_or(StepCount::USUAL.0), cupti: cupti_path };
    Ok(Policy { ranks: Ranks::All, mode, ..Policy::default() })
}

/// Watches the run directory of a running job for the traces that `explain` needs.
struct TraceProgress {
    run: PathBuf,
    /// Whether the user has been told that the job's NCCL calls have begun to repeat, which is how a training step is
    /// found.
    has_told_of_repeats: bool,
    /// When we first saw that the job had finished tracing its last set of training steps (a window).
    last_window_closed: Option<AwakeInstant>,
}

impl ResultProbe for TraceProgress {
    /// Whether the job has finished tracing training steps, and every process has saved its trace or has had time to.
    fn is_complete(&mut self) -> bool {
        // A window is a few training steps that all ranks trace. Rank 0 opens one when the job's calls begin to repeat,
        // and may open more. It marks one as `Last` when it will open no other.
        let Some(window) = traces::current_window(&self.run) else { return false };
        if window.state != State::Last {
            if !self.has_told_of_repeats {
                self.has_told_of_repeats = true;
                output::say("the job's calls have begun to repeat; it takes 5 to 30 s more to be sure of its step");
            }
            return false;
        }
        let waited = self.last_window_closed.get_or_insert_with(AwakeInstant::now).elapsed();
        // The job numbers each set of training steps that it traces (a window) from 1. So 0 means that it has traced
        // none, and no trace will come.
        let has_traced_nothing = window.number == 0;
        has_traced_nothing
            || traces::has_all_traces(&self.run, &window)
            || waited > TIME_TO_SAVE + STEPS_TO_SAVE * Duration::from_nanos(window.step_ns)
    }
}
