//! `rangeshim list`: the job's collectives, each with a selector to paste.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Policy, Ranks};

use crate::analysis::facts::{CallFacts, NAME_DOES_NOT_TELL};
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
            let header = COLUMNS.into_iter().chain(CallFacts::COLUMNS).map(String::from).collect();
            output::csv([header].into_iter().chain(listing.collectives.iter().map(cells)))?
        }
    }
    survey.warn_of_gaps(&listing);
    Ok(if survey.outcome.has_stalled() || survey.job_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

const COLUMNS: [&str; 13] = [
    "op", "size", "dtype", "nranks", "comm", "calls", "per_step", "share", "ranks", "selector", "size_min", "size_max",
    "members",
];

/// The rows of the step and of other calls that the table has, and the sites of each. JSON and CSV have all.
const STEP_ROWS: usize = 60;
const OTHER_ROWS: usize = 6;
const SITES: usize = 2;

fn cells(row: &Row) -> Vec<String> {
    let call = row.call;
    let own = [
        call.op.name().into(),
        output::cell(row.sizes.size),
        output::cell(call.dtype.map(|dtype| dtype.name())),
        call.nranks.to_string(),
        call.comm.to_string(),
        row.calls.to_string(),
        output::cell(row.per_step),
        format!("{:.4}", row.share),
        Ranks::of(row.ranks.iter().copied()).to_string(),
        row.selector.clone(),
        output::cell(row.sizes.size_min),
        output::cell(row.sizes.size_max),
        output::cell(row.members.as_ref()),
    ];
    own.into_iter().chain(row.facts.cells()).collect()
}

fn group_cell(row: &Row) -> String {
    let group = row.facts.group_text.clone().unwrap_or_else(|| format!("{} ranks", row.call.nranks));
    let members = row.members.as_ref().and_then(|members| members.parse::<Ranks>().ok());
    let has_other_groups = members.is_some_and(|members| row.ranks.iter().any(|rank| !members.contains(*rank, 0)));
    if has_other_groups { format!("{group}, and others") } else { group }
}

fn sites_cell(row: &Row) -> String {
    let places: BTreeSet<_> = row.facts.sites.iter().map(|site| site.short_text()).collect();
    let shown = Vec::from_iter(places.iter().take(SITES).cloned()).join(", ");
    match places.len().saturating_sub(SITES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A table of at most `most` rows. `count` is the heading of the column that tells how often each came.
fn table(rows: &[&Row], most: usize, count: &str) -> String {
    let mut table = output::table();
    table.set_header(["op", "size", "dtype", count, "share", "ranks", "group", "protocol", "site", "selector"]);
    table.add_rows(rows.iter().take(most).map(|row| {
        [
            row.call.op.name().into(),
            output::cell(row.sizes.text()),
            output::cell(row.call.dtype.map(|dtype| dtype.name())),
            row.per_step.filter(|calls| *calls != 0).unwrap_or(row.calls).to_string(),
            format!("{:.1}%", 100.0 * row.share),
            Ranks::of(row.ranks.iter().copied()).to_string(),
            group_cell(row),
            output::cell(row.facts.protocols()),
            sites_cell(row),
            row.selector.clone(),
        ]
    }));
    match rows.len().saturating_sub(most) {
        0 => table.trim_fmt(),
        more => format!("{}\n {more} more, which move fewer bytes, are in --format json and csv.", table.trim_fmt()),
    }
}

fn text(listing: &Listing) -> String {
    let mut text = String::new();
    let (others, regular): (Vec<_>, Vec<_>) = listing.collectives.iter().partition(|row| row.per_step == Some(0));
    let (title, count) = if listing.steps.is_empty() { ("Calls", "calls") } else { ("In each step", "per_step") };
    for (title, rows, most, count) in
        [(title, &regular, STEP_ROWS, count), ("Start-up and other calls", &others, OTHER_ROWS, "calls")]
    {
        if !rows.is_empty() {
            _ = writeln!(text, "{title}\n{}\n", table(rows, most, count));
        }
    }
    if regular.iter().any(|row| row.call.op.has_algorithm() && row.call.nranks > 1 && row.facts.choices.is_empty()) {
        _ = writeln!(text, "Where a collective has no protocol, it is {NAME_DOES_NOT_TELL}.");
    }
    for step in &listing.steps {
        let (calls, ranks) = (counted(step.calls, "call", "calls"), Ranks::of(step.ranks.iter().copied()));
        let time = step.time_ns.map(|time| format!(" in {}", output::time(time))).unwrap_or_default();
        let world = step.world.map(|world| format!(" of world {world}")).unwrap_or_default();
        _ = writeln!(
            text,
            "One whole step ({calls}{time}, seen {} times, on ranks {ranks}{world}): --select {}",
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
