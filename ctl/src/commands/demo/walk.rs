//! The demo without a GPU. It takes the way that a user would: `explain` finds a slow rank and its line, and then one
//! collective gets a profiler range. The commands and the library are the real ones, over the stand-ins.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::{Marker, Policy, Ranks, journal, vars};

use super::stand_in_job::{StandInJob, VARIABLES_FILE};
use crate::base::{output, shell};
use crate::cli::{self, Format};
use crate::launch::stall::StallGuard;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::Unwatched;
use crate::launch::{Launch, Scope};
use crate::rundir::{self, CommandName, Manifest, RunResults, TimesWanted};
use crate::views;

/// The job is watched for this long, which is about 20 of its steps.
const WATCH_TIME: &str = "3s";

/// Runs the demo over the stand-ins. `flags` has the user's `--out` and `--dry-run`, and no job yet. JSON and CSV have
/// room for one report, so in those formats only the range is made.
pub fn run(policy: &Policy, flags: cli::Start, format: Format) -> Result<ExitCode> {
    let job = StandInJob::unpack()?;
    let argv = job.argv(cli::DEMO_STEPS);
    let mut manifest = Manifest::new(CommandName::Demo, &argv, policy);
    manifest.stand_ins = true;
    let start = cli::Start { job: argv, ..flags };
    let mut launch = Launch::prepare(&start, Scope::Alone, manifest)?;
    for (name, value) in job.variables() {
        launch.job.set(name, value);
    }
    if launch.is_dry_run() {
        return launch.dry_run(|run_path| [launch.job.with_policy(policy, run_path)]);
    }
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?.dir;
    let is_narrated = format == Format::Table;
    if is_narrated {
        job.copy_to(&run.path)?;
        introduce(&job, &run.path)?;
        find_the_slow_rank(&job, &run.path, &supervisor)?;
        introduce_the_range(&job, policy)?;
    }

    let mut command = launch.job.with_policy(policy, &run.path).command();
    // A policy file or a rank number from the user's environment must not change what the demo shows.
    command.env_remove(vars::POLICY).env_remove(vars::RANK).env(vars::LOG, "off");
    let outcome = supervisor.run_captured(command, &mut StallGuard::for_profiler(&run.path, None))?;
    supervisor.check()?;
    ensure!(outcome.status.success(), "the demo's job ended with status {}", outcome.code());
    if is_narrated {
        output::result(format!("{}\n\n$ rangeshim report\n", table_of_calls(&run.path)?))?;
    }
    // Closing the run directory records that this command adds nothing more, so that the report is a final one.
    let path = run.path.clone();
    drop(run);
    let exit_code = views::conclude(&RunResults::load(&path, TimesWanted::Yes)?, format)?;
    if is_narrated {
        output::result("\nOn a machine with GPUs, begin with: rangeshim explain -- YOUR JOB\n")?;
    }
    Ok(exit_code)
}

/// Says what the job is, and how the user can repeat the commands that follow.
fn introduce(job: &StandInJob, run: &Path) -> Result<()> {
    let script = job.script();
    let folder = shell::path(run);
    output::result(format!(
        "The demo's job, {script}, has two ranks, and one of them is slow on purpose. rangeshim is the real one, but\n\
         CUDA and NCCL are CPU stand-ins, so nothing below is measured on a GPU. To repeat a command, first type:\n\n\
         $ cd {folder} && . ./{VARIABLES_FILE}\n\n"
    ))
}

/// Runs `rangeshim explain` on the job, with `run` as its working directory, and quotes the line that it blames.
fn find_the_slow_rank(job: &StandInJob, run: &Path, supervisor: &Supervisor) -> Result<()> {
    let mut arguments = vec!["explain", "--for", WATCH_TIME, "--stop-after", "--"];
    arguments.extend(job.words());
    output::result(format!("== 1. Find out why the job is slow ==\n\n$ rangeshim {}\n", shell::line(&arguments)))?;
    let mut command = job.command(std::env::current_exe()?);
    command.args(arguments).current_dir(run);
    let outcome = supervisor.run(command, &mut Unwatched)?;
    supervisor.check()?;
    ensure!(outcome.status.success(), "the demo's `rangeshim explain` ended with status {}", outcome.code());

    let times = RunResults::load(&rundir::latest_from(run)?, TimesWanted::Yes)?.report.times;
    if times.stragglers.is_empty() {
        output::warn("`explain` has not found the demo's slow rank. This machine may be too busy to time the job");
    }
    let blamed = times.watch.as_ref().and_then(|watch| watch.causes.first()?.lines.first());
    let site = blamed.map(|blamed| &blamed.line.site).filter(|site| Path::new(&site.file).ends_with(job.script()));
    if let Some(number) = site.and_then(|site| site.line) {
        let text = std::fs::read_to_string(run.join(job.script())).context("cannot read the demo's job")?;
        let line = text.lines().nth(number.saturating_sub(1) as usize).unwrap_or_default().trim();
        output::result(format!("\nLine {number} of {} is:\n    {line}\n", job.script()))?;
    } else if !job.is_python {
        output::result(
            "\n`explain` names the line in a Python job. There is no python3 of version 3.10 to 3.15 here, so this\n\
             job is a C program, in which it can only name a function.\n",
        )?;
    }
    Ok(())
}

/// Says what a range is for, and shows the command that makes the one of `policy`.
fn introduce_the_range(job: &StandInJob, policy: &Policy) -> Result<()> {
    let mut words = vec!["--select".to_owned(), policy.select.to_string()];
    if policy.ranks != Ranks::default() {
        words.extend(["--ranks".into(), policy.ranks.to_string()]);
    }
    if policy.marker != Marker::default() {
        words.extend(["--marker".into(), policy.marker.to_string()]);
    }
    words.push("--".into());
    words.extend(job.words().map(String::from));
    words.push(cli::DEMO_STEPS.to_string());
    output::result(format!(
        "\n== 2. Put a profiler range around one collective ==\n\n\
         A profiler measures only what is inside the range. With a GPU, `ncu` or `counters` in place of `run`\n\
         collects that call's hardware counters. The demo adds a table of the NCCL calls in {} steps, to show where\n\
         the range fell.\n\n\
         $ rangeshim run {}\n",
        cli::DEMO_STEPS,
        shell::line(&words)
    ))
}

/// A table with a row for each NCCL call of the job and a column for each rank. It says `RANGE` where a call opened a
/// profiler range.
fn table_of_calls(run: &Path) -> Result<String> {
    let journal_files = rundir::journal_files(run)?;
    let mut journals = journal_files.iter().map(|path| journal::read(path)).collect::<Result<Vec<_>, _>>()?;
    journals.sort_by_key(|journal| journal.identity.rank);
    let mut table = output::table();
    let rank_headings = journals.iter().map(|journal| format!("rank {}", journal.identity.rank));
    table.set_header(["call".to_owned()].into_iter().chain(rank_headings));
    // The table has a row for each NCCL call. All ranks make the same calls, so they are read from the first rank's
    // journal (its record of calls).
    for logged in journals.first().into_iter().flat_map(|journal| &journal.recent) {
        let has_range_here = |journal: &journal::Snapshot| {
            // A profiler range records the sequence number of the NCCL call that opened it. The demo job has only one
            // communicator, so that number identifies the call.
            journal.ranges.iter().any(|range| range.call().is_some() && range.sequence == logged.sequence)
        };
        let marks = journals.iter().map(|journal| if has_range_here(journal) { "RANGE" } else { "-" }.to_owned());
        table.add_row([logged.call.to_string()].into_iter().chain(marks));
    }
    Ok(table.trim_fmt())
}
