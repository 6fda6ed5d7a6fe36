//! `rangeshim ncu`: profiles the selection under Nsight Compute.

mod attempt;
mod checks;
mod clock_watch;
mod console;
pub mod metrics;
pub mod pass_gate;
mod session;
mod turns;

use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::Policy;

use self::metrics::Request;
use self::session::Session;
use self::turns::{profile_of, turns};
use crate::base::output;
use crate::cli;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::signals::ReceivedSignal;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope, choose, stall};
use crate::nvidia::ncu::Ncu;
use crate::rundir::{CommandName, Manifest, Owed, RunResults, TimesWanted};
use crate::views;

pub fn command(arguments: &cli::Ncu) -> Result<ExitCode> {
    let (start, policy) = (&arguments.launch.start, checks::policy(arguments)?);
    let mut manifest = Manifest::new(CommandName::Ncu, &start.job, &policy, Owed::RANKS);
    manifest.metrics = arguments.profiler.metrics.join(",");
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    let leader = checks::fits_role(launch.role, &policy)?;
    if launch.is_dry_run() {
        let session = new_session(arguments, &launch, &policy)?;
        return launch.dry_run(|folder| {
            let folder = folder.to_owned();
            turns(&policy.ranks).map(move |turn| {
                let profile = profile_of(&folder, &turn);
                let mut job = session.job_for(&turn, &profile);
                job.argv.splice(..0, session.ncu_words(&profile.report()));
                job
            })
        });
    }
    // A rank has to tell the others why it gives up, so it looks for ncu only once it has joined them.
    let is_rank = matches!(launch.role, Role::Rank { .. });
    let session = if is_rank { None } else { Some(new_session(arguments, &launch, &policy)?) };

    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    let outcome = Peers::with(&run, leader, |peers| {
        if is_rank && !peers.leads() {
            let to_end = arguments.profiler.to_end.then_some(stall::timeout(run.stall_timeout));
            return turns::follow_the_chosen_rank(peers, &launch.job, &policy, &run.dir.path, to_end);
        }
        let mut session = session.map_or_else(|| new_session(arguments, &launch, &policy), Ok)?;
        if policy.select.is_empty() {
            session.policy.select = choose::selection(&run, peers, &launch.job, &policy.ranks)?;
        }
        session.profile_each_rank(peers, &run.dir.path)?;
        // A launcher joins its tasks' output, and may end them all as soon as one has ended.
        let code = match peers.leads() || launch.manifest.step.is_none() {
            true => views::conclude(&RunResults::load(&run.dir.path, TimesWanted::Yes)?, arguments.profiler.format)?,
            false => ExitCode::SUCCESS,
        };
        peers.barrier()?;
        Ok(code)
    });
    if outcome.as_ref().is_err_and(|error| error.is::<ReceivedSignal>()) {
        output::say(format_args!("interrupted; what was finished is in {}", run.dir.path.display()));
    }
    outcome
}

fn new_session<'a>(arguments: &'a cli::Ncu, launch: &Launch, policy: &Policy) -> Result<Session<'a>> {
    let (options, stall_timeout) = (&arguments.profiler, arguments.launch.start.stall_timeout);
    let ncu = Ncu::find(options.ncu.as_deref())?;
    let request = Request::new(&options.metrics, &ncu)?;
    checks::passes(launch.role, options, &request)?;
    Ok(Session { ncu, request, policy: policy.clone(), job: launch.job.clone(), options, stall_timeout })
}
