//! `rangeshim ncu`: profiles the selection under Nsight Compute.

pub mod advice;
mod checks;
mod console;
pub mod metrics;
pub mod profile;
pub mod results;
mod session;
pub mod tool;

use std::process::ExitCode;

use anyhow::Result;

use self::metrics::Request;
use self::session::{Session, profile_of, turns};
use self::tool::Ncu;
use crate::job::Job;
use crate::report::{self, Report};
use crate::rundir::{Manifest, RunDir};
use crate::supervise::Supervisor;
use crate::{cli, list, output};

pub fn command(arguments: &cli::Ncu) -> Result<ExitCode> {
    let (cli::Ncu { launch, profiler }, mut policy) = (arguments, checks::policy(arguments)?);
    let job = Job::preloaded(&launch.start.job)?;
    job.check_is_within_reach("ncu")?;
    let ncu = Ncu::find(profiler.ncu.as_deref())?;
    let request = Request::new(&profiler.metrics, &ncu)?;
    checks::warn_of_passes(profiler, &request);
    let supervisor = Supervisor::new()?;
    if policy.select.is_empty() {
        RunDir::check_is_free(launch.start.out.as_deref())?;
        policy.select = match list::choose(&supervisor, &job, &policy.ranks, launch.start.stall_timeout)? {
            Ok(selection) => selection,
            Err(signal) => return Ok(signal.exit()),
        };
    }
    let manifest = Manifest::new("ncu", &launch.start.job, &policy);
    let mut session =
        Session { ncu, request, policy, job, options: profiler, stall_timeout: launch.start.stall_timeout };
    if launch.start.dry_run {
        let run = RunDir::planned(launch.start.out.as_deref(), &manifest)?;
        for turn in turns(&session.policy.ranks) {
            session.invocation(&turn, &profile_of(&run, &turn)).print()?;
        }
        return Ok(ExitCode::SUCCESS);
    }

    let run = RunDir::open(launch.start.out.as_deref(), &manifest)?;
    let interrupted = session.profile_each_rank(&supervisor, &run.path)?;
    let path = run.path.clone();
    drop(run);
    if let Some(signal) = interrupted {
        output::say(format_args!("interrupted; what was finished is in {}", path.display()));
        return Ok(signal.exit());
    }
    report::conclude(&Report::load(&path)?, profiler.format)
}
