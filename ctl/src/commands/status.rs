//! `rangeshim status`: where each rank of a live, hung or killed job is, and what looks wrong.

use std::process::ExitCode;

use anyhow::Result;

use crate::analysis::status::Status;
use crate::analysis::status::lives::Lives;
use crate::base::output;
use crate::cli::{self, Format};
use crate::rundir::{self, Manifest};

pub fn command(arguments: &cli::Status) -> Result<ExitCode> {
    let run = arguments.run.clone().map_or_else(rundir::latest, Ok)?;
    if let Some(note) = arguments.run.as_deref().and_then(rundir::later_attempt) {
        output::warn(note);
    }
    let folder = rundir::latest_launch(&run)?;
    let present = Status::load(&folder, &rundir::live_tasks(&run), &Lives::at_a_glance())?;
    // A launch after the one that the guard ended has added a world.
    let status =
        Status::saved_in(&folder).filter(|saved| saved.worlds.len() >= present.worlds.len()).unwrap_or(present);
    rundir::check_is_a_run(&run, !status.ranks.is_empty() || !status.unreadable.is_empty())?;
    if let (_, Some(fault)) = Manifest::read_if_whole(&run)? {
        output::warn(fault);
    }
    match arguments.format {
        Format::Table => output::result(output::plain(&status.to_string()))?,
        Format::Json => output::json(&status)?,
        Format::Csv => {
            let rows = status
                .ranks
                .iter()
                .map(|group| vec![group.ranks.clone(), group.state.clone(), group.latest.join("; ")]);
            output::csv([["ranks", "state", "latest"].map(String::from).to_vec()].into_iter().chain(rows))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
