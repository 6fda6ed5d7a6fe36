//! `rangeshim ncu`: profiles the selection under Nsight Compute.

mod attempt;
mod checks;
mod console;
pub mod gate;
pub mod metrics;
mod session;

use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::Policy;

use crate::base::launcher::Role;
use crate::base::output;
use crate::cli;
use crate::commands::list;
use crate::commands::ncu::metrics::Request;
use crate::commands::ncu::session::{Session, profile_of, turns};
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::supervise::{ReceivedSignal, Supervisor};
use crate::launch::{remote_launchers, stall};
use crate::nvidia::ncu::Ncu;
use crate::report::{self, Report};
use crate::rundir::{Manifest, RunDir};

pub fn command(arguments: &cli::Ncu) -> Result<ExitCode> {
    let (start, policy) = (&arguments.launch.start, checks::policy(arguments)?);
    remote_launchers::check(&start.job)?;
    let (job, role) = (Job::preloaded(&start.job)?, Role::of(start, arguments.nodes.count)?);
    let leader = checks::fits_role(role, &policy)?;
    let mut manifest = Manifest::new("ncu", &start.job, &policy);
    manifest.metrics = arguments.profiler.metrics.join(",");
    // A rank has to tell the others why it gives up, so it looks for ncu only once it has joined them.
    let is_rank = matches!(role, Role::Rank { .. }) && !start.dry_run;
    let session = (!is_rank).then(|| prepare(arguments, role, &policy, &job)).transpose()?;
    if let Some(session) = session.as_ref().filter(|_| start.dry_run) {
        let run = RunDir::planned(start.out.as_deref(), &manifest)?;
        for turn in turns(&policy.ranks) {
            let profile = profile_of(&run, &turn);
            let mut job = session.job_for(&turn, &profile);
            job.argv.splice(..0, session.ncu_words(&profile.report()));
            job.print()?;
        }
        return Ok(ExitCode::SUCCESS);
    }

    let supervisor = Supervisor::new()?;
    let run = RunDir::open(start.out.as_deref(), &manifest, role != Role::Alone)?;
    let timeout = stall::timeout(start.stall_timeout);
    let outcome = Peers::with(&supervisor, &run, (role, leader), timeout, |peers| {
        if is_rank && !peers.leads() {
            let to_end = arguments.profiler.to_end.then_some(timeout);
            return session::follow_the_chosen_rank(peers, &job, &policy, &run.path, to_end);
        }
        let mut session = session.map_or_else(|| prepare(arguments, role, &policy, &job), Ok)?;
        if policy.select.is_empty() {
            session.policy.select = list::choose(peers, &job, &policy.ranks, &run.path, start.stall_timeout)?;
        }
        session.profile_each_rank(peers, &run.path)?;
        // A launcher joins its tasks' output, and may end them all as soon as one has ended.
        let is_reporter = peers.leads() || manifest.step.is_none();
        let code =
            is_reporter.then(|| report::conclude(&Report::load(&run.path)?, arguments.profiler.format)).transpose()?;
        peers.barrier()?;
        Ok(code.unwrap_or(ExitCode::SUCCESS))
    });
    if outcome.as_ref().is_err_and(|error| error.is::<ReceivedSignal>()) {
        output::say(format_args!("interrupted; what was finished is in {}", run.path.display()));
    }
    outcome
}

fn prepare<'a>(arguments: &'a cli::Ncu, role: Role, policy: &Policy, job: &Job) -> Result<Session<'a>> {
    let (options, stall_timeout) = (&arguments.profiler, arguments.launch.start.stall_timeout);
    let ncu = Ncu::find(options.ncu.as_deref())?;
    let request = Request::new(&options.metrics, &ncu)?;
    checks::passes(role, options, &request)?;
    Ok(Session { ncu, request, policy: policy.clone(), job: job.clone(), options, stall_timeout })
}
