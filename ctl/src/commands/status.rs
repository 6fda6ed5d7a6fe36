//! `rangeshim status`: where each rank of a live, hung or killed job is, and what looks wrong.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::process::Machine;

use super::named_run;
use crate::base::{output, shell};
use crate::cli::{self, Format};
use crate::rundir::lives::Lives;
use crate::rundir::task::Task;
use crate::rundir::{self, Manifest};
use crate::status::{self, Inspection, ReadStacks};
use crate::views::json::status::StatusJson;
use crate::views::{csv, text};

/// Runs `rangeshim status`: prints where each rank is in the latest launch of a run's job, and what looks wrong.
pub fn command(arguments: &cli::Status) -> Result<ExitCode> {
    let run = named_run::or_latest(arguments.run.as_deref())?;
    named_run::warn_of_a_later_attempt(arguments.run.as_deref());
    if arguments.run.is_none() {
        warn_of_another_live_run(&run);
    }
    let status = status_of_latest_launch(&run)?;
    let has_journals = !status.ranks.is_empty() || !status.unreadable.is_empty();
    rundir::check_is_a_run(&run, has_journals)?;
    // `rangeshim status` needs nothing from the run's `run.json`, so if that file is damaged we warn and go on.
    if let (_, Some(manifest_fault)) = Manifest::read_if_whole(&run)? {
        output::warn(manifest_fault);
    }
    match arguments.format {
        Format::Table => output::result(text::status(&status))?,
        Format::Json => output::json(&status)?,
        Format::Csv => output::csv(csv::status(&status))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Warns if a run other than `latest` is still going on in the same folder, since the user may mean that one.
fn warn_of_another_live_run(latest: &Path) {
    let here = Machine::this();
    let runs = latest.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let mut others = runs.map(|entry| entry.path()).filter(|run| run != latest);
    if let Some(live) = others.find(|run| Task::all_in(run).iter().any(|task| task.is_running(&here))) {
        output::warn(format_args!(
            "this is the status of the latest run, {}. An earlier one is still running: `rangeshim status {}`",
            latest.display(),
            shell::path(&live)
        ));
    }
}

/// The state of the ranks in the latest launch of the job in `run`. If the job has stalled, that is the status which
/// was saved at the stall, while its ranks still lived. Otherwise it is read from the ranks' journals now.
fn status_of_latest_launch(run: &Path) -> Result<StatusJson> {
    let journal_folder = rundir::latest_launch(run)?;
    // A task is one of the `rangeshim` processes that have run the job. If they have all ended, a rank on another node
    // whose heartbeat has stopped is taken to have been killed.
    let tasks = Task::all_in(run);
    let lives = Lives::at_a_glance(&tasks);
    let running_tasks = tasks.iter().filter(|task| task.is_running(&lives.here));
    let rangeshim_pids = Vec::from_iter(running_tasks.map(|task| task.pid));
    let present = Inspection::of(&journal_folder, &rangeshim_pids, &lives, ReadStacks::AlsoWhenIdle)?.status;
    // A status that was saved when the job stalled is out of date if the job has been started again since. Each start
    // adds a world (a set of ranks numbered together), so a saved status with fewer worlds than there are now is
    // ignored.
    let saved = status::saved_in(&journal_folder).filter(|saved| saved.worlds.len() >= present.worlds.len());
    Ok(saved.unwrap_or(present))
}
