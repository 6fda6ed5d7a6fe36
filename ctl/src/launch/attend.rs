//! Stays with a job that runs for its owner's sake, and prints a result as soon as there is one.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, ensure};
use rangeshim_protocol::Policy;

use crate::base::launcher::Role;
use crate::base::output;
use crate::cli;
use crate::commands::{list, run};
use crate::launch::done_signal::DoneSignal;
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::stall::{self, StallGuard};
use crate::launch::supervise::Supervisor;
use crate::report::{self, Report};
use crate::rundir::{Manifest, RunDir};

/// What a command adds to that.
pub trait ResultProbe {
    /// Asked often, of one task alone.
    fn is_complete(&mut self) -> bool;

    /// Why a complete result cannot be printed until `finish` has run.
    fn left_to_finish(&self) -> Option<&'static str> {
        None
    }

    /// Of the same task, once the job has ended with no result printed. Slow work belongs here, where it holds up
    /// neither signals for the job nor the stall guard.
    fn finish(&mut self, _: &Supervisor) {}
}

pub struct Attendant<'a> {
    start: &'a cli::Start,
    role: Role,
    pub supervisor: Supervisor,
    pub run: RunDir,
}

impl<'a> Attendant<'a> {
    /// Refuses what cannot be done, before any directory is made.
    pub fn role(start: &cli::Start, nodes: &cli::Nodes, policy: &Policy) -> Result<Role> {
        let role = Role::of(start, nodes.count)?;
        ensure!(
            !(policy.select.is_empty() && (matches!(role, Role::Rank { .. }) || start.dry_run)),
            "nothing is selected, and choosing takes a launch of its own; `rangeshim list` in the same place shows selectors"
        );
        Ok(role)
    }

    /// Opens the run directory, and fills in the selection if there is none.
    pub fn new(start: &'a cli::Start, role: Role, manifest: &Manifest, job: &Job, policy: &mut Policy) -> Result<Self> {
        let supervisor = Supervisor::new()?;
        let run = RunDir::open(start.out.as_deref(), manifest, role != Role::Alone)?;
        if policy.select.is_empty() {
            let choose = |peers: &Peers| list::choose(peers, job, &policy.ranks, &run.path, start.stall_timeout);
            policy.select = Peers::with(&supervisor, &run, (role, 0), stall::timeout(start.stall_timeout), choose)?;
        }
        Ok(Attendant { start, role, supervisor, run })
    }

    pub fn attend(
        self,
        mut command: Command,
        mut probe: impl ResultProbe,
        stop_after: bool,
        format: cli::Format,
    ) -> Result<ExitCode> {
        let Attendant { start, role, supervisor, run } = self;
        command.stdout(Stdio::from(std::io::stderr()));
        let (is_reporter, mut guard) = (run.is_first_task(), StallGuard::for_job(&run.path, start.stall_timeout));
        let (mut done, mut complete, mut printed, mut stalled) = (DoneSignal::new(&run), false, None, false);
        let outcome = supervisor.run(command, &mut |tree| {
            if is_reporter && !complete && probe.is_complete() {
                let left = probe.left_to_finish();
                (complete, printed) = (true, left.is_none().then(|| print(&run.path, format)));
                done.raise();
                if !stop_after {
                    let state = left.unwrap_or("the result is complete");
                    output::say(format_args!("{state}, and the job runs on; --stop-after would end it here"));
                }
            }
            stalled = (is_reporter || start.stall_timeout.is_some()) && guard.must_end(tree);
            stalled || (stop_after && done.is_raised())
        })?;
        let failed = !(outcome.ended_by_us || outcome.status.success());
        if failed && outcome.interrupted.is_none() {
            output::warn(format_args!("the job failed, with exit code {}", outcome.code()));
        }
        // Other tasks may still be at work, and a launcher ends them all if one returns a failure.
        let must_wait =
            is_reporter && printed != Some(ExitCode::SUCCESS) && !failed && !outcome.ended_by_us && role != Role::Alone;
        let all_ended = !must_wait || done.await_the_rest(&supervisor, stall::timeout(start.stall_timeout));
        if is_reporter && printed.is_none() {
            probe.finish(&supervisor);
        }
        let path = run.path.clone();
        drop(run);
        let verdict = printed.unwrap_or_else(|| if is_reporter { print(&path, format) } else { ExitCode::SUCCESS });
        Ok(match () {
            () if stalled => run::STALLED.into(),
            () if failed || !all_ended => run::exit_code(&outcome),
            () => verdict,
        })
    }
}

/// A result that cannot be printed is no reason to leave the job.
fn print(run: &Path, format: cli::Format) -> ExitCode {
    Report::load(run).and_then(|report| report::conclude(&report, format)).unwrap_or_else(|error| {
        output::say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
