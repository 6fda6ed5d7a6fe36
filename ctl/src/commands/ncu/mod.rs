//! `rangeshim ncu`: profiles the selected calls or kernels under Nsight Compute.
//!
//! Each rank of `--ranks` is profiled by itself, in a *turn* (`turns.rs`). A turn is one run of ncu on each node, an
//! *attempt* (`attempt.rs`), which is repeated if ncu refuses some metrics. ncu launches the job once for each *pass*
//! of counter collection.

mod attempt;
mod checks;
mod clock_watch;
mod console;
pub mod metrics;
pub mod pass_gate;
mod session;
mod turns;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::{Policy, Ranks};

use self::metrics::MetricRequest;
use self::session::Session;
use self::turns::{profile_folder, turns_for};
use crate::base::output;
use crate::cli;
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::signals::ReceivedSignal;
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Run, Scope, choose, stall};
use crate::nvidia::ncu::Ncu;
use crate::rundir::{CommandName, Manifest, RunResults, TimesWanted};
use crate::views;

/// Runs `rangeshim ncu`: profiles each rank of `--ranks` under Nsight Compute, and prints the report.
pub fn command(arguments: &cli::Ncu) -> Result<ExitCode> {
    let start = &arguments.launch.start;
    let policy = checks::policy_to_profile(arguments)?;
    let mut manifest = Manifest::new(CommandName::Ncu, &start.job, &policy);
    manifest.metrics = arguments.profiler.metrics.join(",");
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    // If srun or mpirun has started a `rangeshim` process for each rank, `leader` is the number of the one that
    // coordinates them and prints the report.
    let leader = checks::leading_task(launch.role, &policy)?;
    if launch.is_dry_run() {
        let session = new_session(arguments, &launch, &policy)?;
        return launch.dry_run(|run_path| dry_run_jobs(&session, run_path));
    }
    // `new_session` finds ncu and checks `--metrics`. That is normally done now, so that a failure leaves no run
    // directory behind. But if srun or mpirun has started a `rangeshim` process for each rank, only the profiled rank's
    // process needs ncu. It does those checks later, once it is in contact with the others and can tell them of a
    // failure.
    let job_is_one_rank = matches!(launch.role, Role::Rank { .. });
    let early_session = if job_is_one_rank { None } else { Some(new_session(arguments, &launch, &policy)?) };

    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    // `peers` is our link to the job's other `rangeshim` processes, such as those on other nodes.
    let outcome = Peers::with(&run, leader, |peers| {
        // Where each rank has its own `rangeshim` process, the process of the rank to profile leads, and the others run
        // their ranks without ncu. Where each node has one `rangeshim` process, they all run ncu.
        if job_is_one_rank && !peers.leads() {
            let to_end_timeout = arguments.profiler.to_end.then_some(stall::timeout(run.stall_timeout));
            return turns::follow_the_chosen_rank(peers, &launch.job, &policy, &run.dir.path, to_end_timeout);
        }
        let session = match early_session {
            Some(session) => session,
            None => new_session(arguments, &launch, &policy)?,
        };
        profile_and_report(session, peers, &launch, &run)
    });
    if outcome.as_ref().is_err_and(|error| error.is::<ReceivedSignal>()) {
        output::say(format_args!("interrupted; what was finished is in {}", run.dir.path.display()));
    }
    outcome
}

/// For each rank to profile, the job with ncu in front of its command line, which `--dry-run` prints.
fn dry_run_jobs<'a>(session: &'a Session, run_path: &Path) -> impl Iterator<Item = Job> + use<'a> {
    let run_path = run_path.to_owned();
    turns_for(&session.policy.ranks).map(move |turn: Ranks| {
        let profile = profile_folder(&run_path, &turn);
        let mut job = session.job_for(&turn, &profile);
        job.argv.splice(..0, session.ncu_argv(&profile.report()));
        job
    })
}

/// Chooses a collective if none is selected, profiles each rank of `--ranks`, and prints the report.
fn profile_and_report(mut session: Session, peers: &Peers, launch: &Launch, run: &Run) -> Result<ExitCode> {
    if session.policy.select.is_empty() {
        session.policy.select = choose::selection(run, peers, &launch.job, &session.policy.ranks)?;
    }
    session.profile_each_rank(peers, &run.dir.path)?;

    // srun and mpirun merge the output of all the processes that they start, so under them only one `rangeshim` process
    // prints the report.
    let is_under_a_launcher = launch.manifest.step.is_some();
    let mut exit_code = ExitCode::SUCCESS;
    if peers.leads() || !is_under_a_launcher {
        let results = RunResults::load(&run.dir.path, TimesWanted::Yes)?;
        exit_code = views::conclude(&results, session.options.format)?;
    }
    // Barrier: none of the job's `rangeshim` processes exits before the report is printed, because srun or mpirun may
    // end them all as soon as one has ended.
    peers.barrier()?;
    Ok(exit_code)
}

/// Finds ncu, and checks that it can collect the metrics of `--metrics` for this job.
fn new_session<'a>(arguments: &'a cli::Ncu, launch: &Launch, policy: &Policy) -> Result<Session<'a>> {
    let options = &arguments.profiler;
    let find = if launch.is_dry_run() { Ncu::find_for_dry_run } else { Ncu::find };
    let ncu = find(options.ncu.as_deref())?;
    let request = MetricRequest::new(&options.metrics, &ncu)?;
    checks::check_passes(launch.role, options, &request)?;
    let stall_timeout = arguments.launch.start.stall_timeout;
    Ok(Session { ncu, request, policy: policy.clone(), job: launch.job.clone(), options, stall_timeout })
}
