//! Profiled ranges as text, with their raw metrics and the values derived from those.

use rangeshim_analysis::counters::{JudgedRange, MeasuredRange, Spread, Summary};
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::spelling::counted;

use super::tables;
use crate::base::output::{self, time};
use crate::views::each::EachTable;
use crate::views::words::Names;
use crate::views::words::calls::{self, Fact};
use crate::views::words::counters::{figures, ranges};
use crate::views::words::numbers::readable;

/// The text of a profiled range lists at most this many of its kernels. The other formats have them all.
const KERNELS_SHOWN: usize = 8;

/// The text above a profiled range's numbers: its label, its calls and kernels, its times, its caveats, and what its
/// counters suggest.
pub fn description(judged: &JudgedRange, names: Names) -> String {
    let range = &judged.range;
    let mut lines = content(range);
    lines.extend(calls::facts(&range.facts, range.kernels.iter().take(KERNELS_SHOWN).map(|it| &it.name), names));
    lines.extend(passes(range).map(|text| ("passes", text)));
    lines.extend(times(judged).map(|text| ("time", text)));
    lines.extend(judged.nvlink.as_ref().map(|bytes| ("nvlink", ranges::nvlink(bytes))));
    lines.extend(ranges::caveats(judged).into_iter().map(|caveat| ("note", caveat)));
    lines.extend(judged.findings.iter().map(|finding| ("finding", figures::finding(finding))));
    format!("{}\n{}", ranges::label(range), tables::headed_lines(lines))
}

/// Lines that tell which NCCL calls and kernels the profiled `range` held.
fn content(range: &MeasuredRange) -> Vec<Fact> {
    let mut lines = Vec::new();
    if range.recorded.calls != 0 {
        let on = range.call().map(|call| format!(" on {}", counted(call.nranks.into(), "rank", "ranks")));
        let grouped = if range.recorded.flags.has(Flags::GROUPED) { ", launched by ncclGroupEnd" } else { "" };
        lines.push(("calls", format!("{}{}{grouped}", range.recorded.calls, on.unwrap_or_default())));
    }
    // Only the first `KERNELS_SHOWN` kernels get a line each. One last line counts the launches of all the others.
    let mut unlisted_launches = range.recorded.launches;
    for kernel in range.kernels.iter().take(KERNELS_SHOWN) {
        lines.push(("kernel", format!("{} x {}", kernel.launches, kernel.name.demangled.replace('\n', " "))));
        unlisted_launches = unlisted_launches.saturating_sub(kernel.launches);
    }
    if unlisted_launches > 0 {
        lines.push(("kernel", format!("{} of other kernels", counted(unlisted_launches, "launch", "launches"))));
    }
    lines
}

/// How many passes of counter collection `range` took, and how long its kernel ran in those passes where that is known.
fn passes(range: &MeasuredRange) -> Option<String> {
    let count = range.passes()?;
    let mut times = Vec::from_iter(range.reading().iter().flat_map(|it| &it.passes).filter_map(|pass| pass.time_ns));
    times.sort_unstable();
    Some(match times[..] {
        [] => count.to_string(),
        [only] => format!("{count}, with a kernel time of {}", time(only)),
        [shortest, .., longest] => format!("{count}, with kernel times of {} to {}", time(shortest), time(longest)),
    })
}

/// A text with the kernel's own time beside the time of the whole profiler range, or `None` if the two read the same.
fn times(judged: &JudgedRange) -> Option<String> {
    let whole = time(judged.range_ns?);
    match judged.kernel_ns.map(time) {
        Some(own) if own == whole => None,
        Some(own) => Some(format!("{own} for the kernel, in a range of {whole}")),
        None => Some(format!("{whole} for the range; the kernel's own time is not known")),
    }
}

/// Two tables for a profiled range: the values derived from its counters, and then its raw metrics.
pub fn numbers(judged: &JudgedRange) -> String {
    let mut text = String::new();
    if judged.figures.iter().any(|figure| figure.value.is_some()) {
        let mut table = output::table();
        for mut row in ranges::figure_rows(judged) {
            // The space indents the table.
            row[0].insert(0, ' ');
            table.add_row(row);
        }
        text += &format!("\n{}\n\n", table.trim_fmt());
    }
    if !judged.range.metrics.is_empty() {
        text += &tables::named_numbers(ranges::metric_rows(judged));
    }
    text
}

/// The table of `counters --each` as text, and under it what the counters suggest and the caveats.
pub fn each(each: &EachTable) -> String {
    let mut table = output::table();
    table.set_header([&["#", "call or kernel", "per step", "time"], &each.heads[..], &["top stall", "site"]].concat());
    for (number, row) in (1u32..).zip(&each.rows) {
        let before = [number.to_string(), row.label.clone(), row.per_step.clone(), row.time.clone()];
        let figures = row.cells.iter().map(|cell| cell.text.clone());
        table.add_row(before.into_iter().chain(figures).chain([row.stall.clone(), row.site.clone()]));
    }
    // The numeric columns, which are aligned right, are "per step" (calls in one training step), "time", and those of
    // the values derived from counters (`each.heads`).
    output::align_right(&mut table, 2..4 + each.heads.len());
    let mut text = table.trim_fmt() + "\n";
    for sentences in [&each.findings, &each.notes].into_iter().filter(|sentences| !sentences.is_empty()) {
        text += &format!("\n{}\n", sentences.join("\n"));
    }
    text
}

/// A table of each metric's median and extremes over the profiled ranges of `summary`, whose `members` are indices into
/// `all_ranges`.
pub fn summary(summary: &Summary, all_ranges: &[JudgedRange]) -> String {
    let header = ["", "median", "min", "max", ""].map(String::from).to_vec();
    let row = |it: &Spread| {
        vec![it.name.clone(), readable(&it.median), readable(&it.min), readable(&it.max), it.unit.clone()]
    };
    let table = tables::named_numbers([header].into_iter().chain(summary.metrics.iter().map(row)));
    format!("{}, over {} results\n{table}", ranges::label_of_summary(summary, all_ranges), summary.members.len())
}
