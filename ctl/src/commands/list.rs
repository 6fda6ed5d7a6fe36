//! `rangeshim list`: the job's collectives, each with a selector to paste.

use std::fmt::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Policy, Ranks, Selection, size};

use crate::analysis::listing::{Listing, Row};
use crate::base::launcher::Role;
use crate::base::output;
use crate::cli::{self, Format};
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::supervise::Supervisor;
use crate::launch::survey::{self, Ending, Options, Survey};
use crate::launch::{remote_launchers, stall};
use crate::report;
use crate::rundir::{Manifest, RunDir};

/// In a run directory, the journals of the launch that chose the selector.
pub const FOLDER: &str = "list";

const SETTLE: Duration = Duration::from_secs(5);
const LIMIT: Duration = Duration::from_secs(900);

pub fn command(list: &cli::List) -> Result<ExitCode> {
    let start = &list.start;
    remote_launchers::check(&start.job)?;
    let (job, manifest) = (Job::preloaded(&start.job)?, Manifest::new("list", &start.job, &Policy::default()));
    let role = Role::of(start, list.nodes.count)?;
    let (settle, limit) = (list.settle.unwrap_or(SETTLE), list.limit.unwrap_or(LIMIT));
    let options = Options { settle, limit, stall_timeout: start.stall_timeout, kernels: list.kernels };
    if start.dry_run {
        survey::prepare(job, &RunDir::planned(start.out.as_deref(), &manifest)?, &options).print()?;
        return Ok(ExitCode::SUCCESS);
    }
    let supervisor = Supervisor::new()?;
    let run = RunDir::open(start.out.as_deref(), &manifest, role != Role::Alone)?;
    Peers::with(&supervisor, &run, (role, 0), stall::timeout(start.stall_timeout), |peers| {
        let code = match survey::run(peers, job, &run.path, &options)? {
            Some(survey) => print(&survey, list)?,
            None => ExitCode::SUCCESS,
        };
        peers.barrier().map(|()| code)
    })
}

fn print(survey: &Survey, list: &cli::List) -> Result<ExitCode> {
    let listing = Listing::new(&survey.histories, list.kernels);
    if let Some(signal) = survey.outcome.interrupted.filter(|_| listing.collectives.is_empty()) {
        return Err(signal.into());
    }
    if listing.kernels.as_ref().is_none_or(Vec::is_empty) {
        check_has_calls(survey, &listing)?;
    }
    match list.format {
        Format::Table => output::result(output::plain(&text(&listing)))?,
        Format::Json => output::json(&listing)?,
        Format::Csv => {
            output::csv([COLUMNS.map(String::from).to_vec()].into_iter().chain(listing.collectives.iter().map(cells)))?
        }
    }
    caveats(survey, &listing).into_iter().for_each(output::warn);
    let failed =
        survey.ending == Ending::Stalled || (survey.ending == Ending::JobEnded && !survey.outcome.status.success());
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// For a command that was given no selector: the collective of `ranks` that moves most bytes in a step.
pub fn choose(
    peers: &Peers,
    job: &Job,
    ranks: &Ranks,
    run: &Path,
    stall_timeout: Option<Duration>,
) -> Result<Selection> {
    output::say("nothing is selected, so the job runs once first, until its collectives repeat");
    let options = Options { settle: SETTLE, limit: LIMIT, stall_timeout, kernels: false };
    let survey = survey::run(peers, job.clone(), &run.join(FOLDER), &options)?;
    peers.supervisor.check()?;
    let choice = peers.agree(survey.map(|survey| busiest(&survey, ranks)).transpose()?)?;
    Ok(choice.context("no node has chosen a selector")?.parse()?)
}

fn busiest(survey: &Survey, ranks: &Ranks) -> Result<String> {
    let listing = Listing::new(&survey.histories, false);
    check_has_calls(survey, &listing)?;
    let identities = survey.histories.iter().map(|history| &history.journal.identity);
    let chosen: Vec<_> = identities
        .filter(|identity| ranks.contains(identity.rank, identity.local_rank))
        .map(|identity| identity.rank)
        .collect();
    let has_kernel = |row: &&Row| row.call.nranks > 1 && row.call.size != Some(0);
    let row =
        listing.collectives.iter().filter(has_kernel).find(|row| row.ranks.iter().any(|rank| chosen.contains(rank)));
    let row = row.with_context(|| {
        format!("rank {ranks} moved no data to or from another rank; `rangeshim list` shows what each rank did")
    })?;
    caveats(survey, &listing).into_iter().for_each(output::warn);
    let why = if row.per_step.is_some() { "moves most bytes in a step" } else { "is the largest" };
    output::say(format_args!("chose --select {}, which {why}", row.selector));
    Ok(row.selector.clone())
}

fn check_has_calls(survey: &Survey, listing: &Listing) -> Result<()> {
    let lone = |history: &survey::History| history.journal.comms.iter().all(|comm| comm.nranks <= 1);
    match survey.ending {
        _ if !listing.collectives.is_empty() => Ok(()),
        Ending::Stalled => bail!("the job stalled before its first NCCL operation"),
        Ending::Limit => bail!("the time limit passed before the job's first NCCL operation"),
        _ if !survey.outcome.status.success() => {
            bail!("the job ended with status {} before its first NCCL operation", survey.outcome.code())
        }
        _ if survey.histories.is_empty() => bail!("{}, or link NCCL statically", report::NO_NCCL),
        _ if survey.histories.iter().all(lone) => {
            bail!("the job ran no NCCL operation: every communicator had one rank; run 2 ranks or more")
        }
        _ => bail!("the job made communicators, but ran no NCCL operation"),
    }
}

fn caveats(survey: &Survey, listing: &Listing) -> Vec<String> {
    let untallied = survey.histories.iter().map(|history| history.journal.untallied).max().filter(|calls| *calls != 0);
    let failed =
        survey.ending == Ending::JobEnded && survey.outcome.interrupted.is_none() && !survey.outcome.status.success();
    let caveats = [
        listing
            .steps
            .is_empty()
            .then(|| "no pattern of calls repeated, so no step is known and a selector may fall in warm-up".into()),
        (survey.ending == Ending::Limit).then(|| "the job was stopped at the time limit".into()),
        (survey.ending == Ending::Stalled).then(|| "the job stalled, and was ended".into()),
        failed.then(|| format!("the job ended with status {}", survey.outcome.code())),
        untallied
            .map(|calls| format!("there are too many distinct calls to list: {calls} calls of one rank are left out")),
    ];
    caveats.into_iter().flatten().collect()
}

const COLUMNS: [&str; 10] =
    ["op", "size", "dtype", "nranks", "comm", "calls", "per_step", "share", "ranks", "selector"];

fn cells(row: &Row) -> Vec<String> {
    let call = row.call;
    vec![
        call.op.name().into(),
        output::cell(call.size),
        output::cell(call.dtype.map(|dtype| dtype.name())),
        call.nranks.to_string(),
        call.comm.to_string(),
        row.calls.to_string(),
        output::cell(row.per_step),
        format!("{:.4}", row.share),
        Ranks::of(row.ranks.iter().copied()).to_string(),
        row.selector.clone(),
    ]
}

fn text(listing: &Listing) -> String {
    let mut text = String::new();
    let (others, regular): (Vec<_>, Vec<_>) = listing.collectives.iter().partition(|row| row.per_step == Some(0));
    let title = if listing.steps.is_empty() { "Calls" } else { "In each step" };
    for (title, rows) in
        [(title, regular), ("Start-up and other calls", others)].into_iter().filter(|(_, rows)| !rows.is_empty())
    {
        let mut table = output::table();
        table.set_header(COLUMNS).add_rows(rows.into_iter().map(|row| {
            let mut cells = cells(row);
            cells[1] = output::cell(row.call.size.map(size::format));
            cells[7] = format!("{:.1}%", 100.0 * row.share);
            cells
        }));
        _ = writeln!(text, "{title}\n{}\n", table.trim_fmt());
    }
    for step in &listing.steps {
        let (calls, ranks) = (counted(step.calls as u64, "call", "calls"), Ranks::of(step.ranks.iter().copied()));
        _ = writeln!(
            text,
            "One whole step ({calls}, seen {} times, on ranks {ranks}): --select {}",
            step.repeats, step.selector
        );
    }
    if let Some(kernels) = &listing.kernels {
        _ = writeln!(text, "\nKernels");
        kernels.iter().for_each(|kernel| _ = writeln!(text, " {}", kernel.selector));
    }
    text
}
