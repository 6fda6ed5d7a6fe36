//! `rangeshim list`: the job's collectives, each with a selector to paste.

use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::Policy;

use crate::base::output;
use crate::cli::{self, Format};
use crate::launch::peers::Peers;
use crate::launch::supervise::Supervisor;
use crate::launch::survey::{self, Options, Survey};
use crate::launch::{Launch, Scope};
use crate::rundir::{CommandName, Manifest, Owed};
use crate::views::json::ListingJson;
use crate::views::words::Names;
use crate::views::{csv, text};

pub fn command(list: &cli::List) -> Result<ExitCode> {
    let start = &list.start;
    let manifest = Manifest::new(CommandName::List, &start.job, &Policy::default(), Owed::RANKS);
    let launch = Launch::prepare(start, Scope::Peers(&list.nodes), manifest)?;
    let (settle, limit) = (list.settle, list.limit.unwrap_or(survey::LIMIT));
    let options = Options { settle, limit, stall_timeout: start.stall_timeout, kernels: list.kernels };
    if launch.is_dry_run() {
        return launch.dry_run(|folder| [survey::prepare(launch.job.clone(), folder, &options)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    Peers::with(&run, 0, |peers| {
        let code = match survey::run(peers, launch.job, &run.dir.path, &options)? {
            Some(survey) => print(&survey, list)?,
            None => ExitCode::SUCCESS,
        };
        peers.barrier()?;
        Ok(code)
    })
}

fn print(survey: &Survey, list: &cli::List) -> Result<ExitCode> {
    let listing = if list.kernels { survey.listing().with_kernels(&survey.job) } else { survey.listing() };
    let names = Names::of(&survey.job);
    if let Some(signal) = survey.outcome.interrupted
        && listing.series.is_empty()
    {
        return Err(signal.into());
    }
    if listing.kernels.as_ref().is_none_or(|kernels| kernels.is_empty()) {
        survey.check_has_calls(&listing)?;
    }
    match list.format {
        Format::Table => output::result(text::listing(&listing, names))?,
        Format::Json => output::json(&ListingJson::of(&listing, names))?,
        Format::Csv => output::csv(csv::listing(&listing, names))?,
    }
    survey.warn_of_gaps(&listing);
    Ok(if survey.outcome.has_stalled() || survey.job_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
