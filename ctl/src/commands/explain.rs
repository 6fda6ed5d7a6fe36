//! `rangeshim explain`: where a step's time goes, who slows it, and what to profile next.
//!
//! The library finds the step and traces it by itself, as it does for a policy file. This only waits for the traces.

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
use crate::rundir::{CommandName, Manifest, Owed, traces};

/// How long after the last window, besides a few steps, a process may take to save its trace.
const SAVING: Duration = Duration::from_secs(20);

pub fn command(arguments: &cli::Explain) -> Result<ExitCode> {
    let given = arguments.cupti.clone().or_else(|| vars::path(vars::CUPTI));
    let (start, policy) = (&arguments.start, policy(arguments.steps, given)?);
    let manifest = Manifest::new(CommandName::Explain, &start.job, &policy, Owed::STEP);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    let job_in = |folder: &Path| launch.job.with_policy(&policy, folder).keeping_a_long_step();
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [job_in(folder)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    let progress = Progress { run: run.dir.path.clone(), has_spoken: false, closed: None };
    let command = job_in(&run.dir.path).command();
    attend(run, command, progress, arguments.stop_after, arguments.format)
}

pub fn policy(steps: Option<u32>, cupti: Option<PathBuf>) -> Result<Policy> {
    let cupti = cupti.map(std::path::absolute).transpose()?;
    cupti.as_deref().map(|path| cupti::find(Some(path))).transpose().context("bad --cupti")?;
    Ok(Policy {
        ranks: Ranks::All,
        mode: Mode::Explain { steps: steps.unwrap_or(StepCount::USUAL.0), cupti },
        ..Policy::default()
    })
}

struct Progress {
    run: PathBuf,
    has_spoken: bool,
    /// When the last window was first seen to have closed.
    closed: Option<AwakeInstant>,
}

impl ResultProbe for Progress {
    fn is_complete(&mut self) -> bool {
        let Some(window) = traces::current_window(&self.run) else { return false };
        if window.state != State::Last {
            if !std::mem::replace(&mut self.has_spoken, true) {
                output::say("the job's calls have begun to repeat; it takes 5 to 30 s more to be sure of its step");
            }
            return false;
        }
        let waited = self.closed.get_or_insert_with(AwakeInstant::now).elapsed();
        window.number == 0
            || traces::has_all_traces(&self.run, &window)
            || waited > SAVING + 3 * Duration::from_nanos(window.step_ns)
    }
}
