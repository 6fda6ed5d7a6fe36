//! `rangeshim status`: where each rank of a live, hung or killed job is, and what looks wrong.

use std::process::ExitCode;

use anyhow::Result;

use super::named_run;
use crate::base::output;
use crate::cli::{self, Format};
use crate::rundir::lives::Lives;
use crate::rundir::task::Task;
use crate::rundir::{self, Manifest};
use crate::status::{self, Inspection};
use crate::views::{csv, text};

pub fn command(arguments: &cli::Status) -> Result<ExitCode> {
    let run = named_run::or_latest(arguments.run.as_deref())?;
    named_run::warn_of_a_later_attempt(arguments.run.as_deref());
    let folder = rundir::latest_launch(&run)?;
    let tasks = Task::all_in(&run);
    let lives = Lives::at_a_glance(&tasks);
    let launchers = Vec::from_iter(tasks.iter().filter(|task| task.is_running(&lives.here)).map(|task| task.pid));
    let present = Inspection::of(&folder, &launchers, &lives)?.status;
    // What a guard has saved is out of date if the job has been launched again since, which adds a world.
    let saved = status::saved_in(&folder).filter(|saved| saved.worlds.len() >= present.worlds.len());
    let status = saved.unwrap_or(present);
    rundir::check_is_a_run(&run, !status.ranks.is_empty() || !status.unreadable.is_empty())?;
    if let (_, Some(fault)) = Manifest::read_if_whole(&run)? {
        output::warn(fault);
    }
    match arguments.format {
        Format::Table => output::result(text::status(&status))?,
        Format::Json => output::json(&status)?,
        Format::Csv => output::csv(csv::status(&status))?,
    }
    Ok(ExitCode::SUCCESS)
}
