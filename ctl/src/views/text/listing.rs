//! The result of `rangeshim list` as text.

use std::collections::BTreeSet;

use rangeshim_analysis::series::listing::{ListedSeries, ListedStep, Listing};
use rangeshim_protocol::Site;
use rangeshim_protocol::spelling::counted;

use crate::base::output::{self, cell};
use crate::views::words::{Names, calls, numbers};

/// The most rows in the table of a training step's calls, the most in the table of other calls, and the most call sites
/// in one row. JSON and CSV have all.
const STEP_ROWS: usize = 60;
const OTHER_ROWS: usize = 6;
const SITES_SHOWN: usize = 2;

const PER_STEP: &str = "per_step";

const FOOTNOTE: &str = "share is a row's part of the bytes moved, and site is the code that makes the call.\n\
    To profile a row, paste its selector into `rangeshim counters --select SELECTOR -- JOB`, or into \
    `rangeshim ncu`.\n";

/// The text of `rangeshim list`: tables of the job's distinct NCCL calls (`series`) in and outside its training step, a
/// selector for one whole step, and any listed kernels.
pub fn listing(listing: &Listing, names: Names) -> String {
    // `per_step` is how often one training step makes an NCCL call. It is `Some(0)` for a call outside the step, as
    // during start-up, and such calls get a table of their own. It is `None` if no step was found, and such calls stay
    // in the main table.
    let (outside_the_step, regular): (Vec<_>, Vec<_>) = listing.series.iter().partition(|it| it.per_step == Some(0));
    let mut text = String::new();
    if !regular.is_empty() {
        text += &match listing.steps.is_empty() {
            true => format!("Calls\n{}\n\n", table(&regular, STEP_ROWS, "calls", names)),
            false => format!("In each step\n{}\n\n", table(&regular, STEP_ROWS, PER_STEP, names)),
        };
    }
    if !outside_the_step.is_empty() {
        text += &format!("Start-up and other calls\n{}\n\n", table(&outside_the_step, OTHER_ROWS, "calls", names));
    }
    // For a collective of several ranks, NCCL chooses an algorithm and a protocol. `choices` is empty if we have not
    // learnt which, and a footnote then explains the empty cell.
    if regular
        .iter()
        .any(|it| it.call.is_nccl() && it.call.op.has_algorithm() && it.call.nranks > 1 && it.facts.choices.is_empty())
    {
        text += &format!("Where the protocol column is empty, the protocol is {}.\n", calls::NAME_DOES_NOT_TELL);
    }
    if listing.series.iter().any(|it| it.is_routed) {
        text += "An alltoallv that is selected by op=send+recv makes no call for an empty transfer. So its skip= \
            value, and that of the whole step, are for the first rank shown, and hold only if the next run routes its \
            tokens the same way.\n";
    }
    text.extend(listing.steps.iter().map(|step| step_line(step, names)));
    if !listing.series.is_empty() {
        text += FOOTNOTE;
    }
    if let Some(kernels) = &listing.kernels {
        text += "\nKernels\n";
        text.extend(kernels.iter().map(|name| format!(" {}\n", calls::selector_of_kernel(name))));
    }
    output::plain(&text)
}

/// The line that describes one whole training step, and gives the selector for a range around it.
fn step_line(step: &ListedStep, names: Names) -> String {
    let calls = counted(step.calls, "call", "calls");
    let time = cell(step.time_ns.map(|time| format!(" in {}", output::time(time))));
    let ranks = names.list(step.ranks.iter().copied());
    let selector = calls::selector_of_step(step);
    format!("One whole step ({calls}{time}, seen {} times, on ranks {ranks}): --select {selector}\n", step.repeats)
}

/// A table with a row for each of `series` (a call that the job repeats), up to `most` rows. `count_heading` stands
/// over the column that tells how often each call was made.
fn table(series: &[&ListedSeries], most: usize, count_heading: &str, names: Names) -> String {
    let mut table = output::table();
    // A job that has no labels and no modules gets no column for layers.
    let has_layers = series.iter().any(|series| !series.facts.layers.is_empty());
    let first_headings = ["op", "size", "dtype", count_heading, "share", "ranks", "group", "protocol"];
    table.set_header(first_headings.into_iter().chain(has_layers.then_some("layers")).chain(["site", "selector"]));
    let all_sites = Vec::from_iter(series.iter().flat_map(|series| &series.facts.sites));
    table.add_rows(series.iter().take(most).map(|series| {
        let mut cells = vec![
            series.call.op.name().into(),
            cell(numbers::sizes(series.sizes)),
            cell(series.call.dtype.map(|dtype| dtype.name())),
            count_cell(series, count_heading),
            format!("{:.1}%", 100.0 * series.share),
            names.list(series.ranks.iter().copied()),
            group_cell(series, names),
            cell(calls::protocols(&series.facts)),
        ];
        cells.extend(has_layers.then(|| cell(calls::layers(&series.facts.layers))));
        cells.extend([sites_cell(series, &all_sites), series.selector.to_string()]);
        cells
    }));
    match series.len().saturating_sub(most) {
        0 => table.trim_fmt(),
        more => format!("{}\n {more} more, which move fewer bytes, are in --format json and csv.", table.trim_fmt()),
    }
}

/// A call of the training step shows its count in one step, and any other call shows its total.
fn count_cell(series: &ListedSeries, heading: &str) -> String {
    match series.per_step {
        Some(calls @ 1..) => calls.to_string(),
        // No step was found on this row's ranks, but one was on others, such as another stage of a pipeline.
        None if heading == PER_STEP => format!("{} in all", series.calls),
        _ => series.calls.to_string(),
    }
}

/// The process group in which the first rank of `series` makes that call, and whether other groups make the same call
/// too.
fn group_cell(series: &ListedSeries, names: Names) -> String {
    let Some(group) = &series.facts.group else { return format!("{} ranks", series.call.nranks) };
    // A row covers all ranks that make the same NCCL call, and names only the first rank's process group. If some of
    // those ranks are not in that group, other groups must make the call too.
    let has_other_groups =
        group.members().is_some_and(|members| series.ranks.iter().any(|rank| !members.contains(rank)));
    names.group_with_world(group) + if has_other_groups { ", and others" } else { "" }
}

/// The first few places in the source code from which this call is made, and how many more there are. The framework's
/// own line is added to a line of the user's that does not tell the table's sites, `all_sites`, apart.
fn sites_cell(series: &ListedSeries, all_sites: &[&Site]) -> String {
    let text = |site: &Site| {
        let shares_its_line =
            |other: &&Site| (&other.file, other.line) == (&site.file, site.line) && other.inside != site.inside;
        if all_sites.iter().any(shares_its_line) { site.text_with_inside() } else { site.short_text() }
    };
    let texts = BTreeSet::from_iter(series.facts.sites.iter().map(text));
    let separator = if texts.iter().any(|text| text.contains(", ")) { "; " } else { ", " };
    calls::first_few(&Vec::from_iter(texts), SITES_SHOWN, separator)
}
