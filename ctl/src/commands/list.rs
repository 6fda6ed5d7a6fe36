//! `rangeshim list`: the job's collectives, each with a selector to paste.

use std::fmt::Write;
use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Policy, Ranks, size};

use crate::analysis::listing::{Listing, Row};
use crate::base::output;
use crate::cli::{self, Format};
use crate::launch::peers::Peers;
use crate::launch::supervise::Supervisor;
use crate::launch::survey::{self, Options, Survey};
use crate::launch::{Launch, Scope};
use crate::rundir::{Manifest, Owed};

pub fn command(list: &cli::List) -> Result<ExitCode> {
    let start = &list.start;
    let manifest = Manifest::new("list", &start.job, &Policy::default(), Owed::RANKS);
    let launch = Launch::prepare(start, Scope::Peers(&list.nodes), manifest)?;
    let (settle, limit) = (list.settle.unwrap_or(survey::SETTLE), list.limit.unwrap_or(survey::LIMIT));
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
    let listing = Listing::new(&survey.histories, list.kernels);
    if let Some(signal) = survey.outcome.interrupted.filter(|_| listing.collectives.is_empty()) {
        return Err(signal.into());
    }
    if listing.kernels.as_ref().is_none_or(Vec::is_empty) {
        survey.check_has_calls(&listing)?;
    }
    match list.format {
        Format::Table => output::result(output::plain(&text(&listing)))?,
        Format::Json => output::json(&listing)?,
        Format::Csv => {
            output::csv([COLUMNS.map(String::from).to_vec()].into_iter().chain(listing.collectives.iter().map(cells)))?
        }
    }
    survey.warn_of_gaps(&listing);
    Ok(if survey.outcome.has_stalled() || survey.job_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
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
        for kernel in kernels {
            _ = writeln!(text, " {}", kernel.selector);
        }
    }
    text
}
