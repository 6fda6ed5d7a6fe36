//! A report as text and as CSV.

use std::collections::HashSet;
use std::fmt::Write;

use comfy_table::CellAlignment;
use rangeshim_protocol::spelling::counted;
use serde_json::Value;

use super::judge::Rate;
use super::model::{Range, Report, Summary};
use super::timings::{Bandwidth, Timing};
use crate::analysis::facts::CallFacts;
use crate::base::output::{self, cell, time};

pub const STAND_INS: &str = "This ran over CPU stand-ins for CUDA and NCCL. No GPU was used, and nothing was measured.";

pub const RANGE_TIME: &str = "Durations, per-second and percent-of-elapsed figures are over ncu's whole range, which can be \
100 times\nlonger than the collective in it. Counts include any time spent spinning for a peer.";

pub const PASS_TIME: &str = "Each pass is another occurrence of the call. Durations, per-second and percent-of-elapsed figures \
are over\nCUPTI's whole range, which can be 100 times longer than the kernel time. Caches are not flushed.";

pub const TIMES: &str = "Times are medians of GPU time, and waits are means, without each row's first use.\nTransfer is the time \
of the rank that came last. Bandwidths are GB/s as in nccl-tests, over the time on their line.";

const TIMINGS_SHOWN: usize = 20;
/// Of more ranks than this, those with the shortest and the longest times are listed.
const RANKS_SHOWN: usize = 8;

/// Kernels listed for a range; the other formats have them all.
const KERNELS_SHOWN: usize = 8;

pub fn text(report: &Report) -> String {
    let summarised: HashSet<_> = report.summaries.iter().flat_map(|summary| &summary.members).collect();
    let ranges = report.ranges.iter().enumerate().map(|(at, range)| range_text(range, !summarised.contains(&at)));
    let mut parts: Vec<String> = ranges.chain(report.summaries.iter().map(summary_text)).collect();
    parts.extend(report.timings.iter().take(TIMINGS_SHOWN).map(timing_text));
    if let Some(more) = report.timings.len().checked_sub(TIMINGS_SHOWN).filter(|more| *more != 0) {
        parts.push(format!("{more} more, which took less time, are in --format json and csv.\n"));
    }
    if !report.timings.is_empty() {
        parts.push(format!("{TIMES}\n"));
    } else if report.ranges.is_empty() && report.errors.is_empty() {
        parts.push("No range was made, and no call was timed.\n".into());
    }
    let measured = || report.ranges.iter().filter(|range| !range.metrics.is_empty());
    if !report.kernel_replay && measured().any(|range| range.counters.is_none()) {
        parts.push(format!("{RANGE_TIME}\n"));
    }
    if measured().any(|range| range.counters.is_some()) {
        parts.push(format!("{PASS_TIME}\n"));
    }
    if report.stand_ins {
        parts.push(format!("{STAND_INS}\n"));
    }
    let mut files: Vec<_> = report.ranges.iter().filter_map(|range| range.ncu_report.as_ref()).collect();
    files.dedup();
    if !files.is_empty() {
        parts.push(files.iter().map(|file| format!("Nsight Compute report: {file}\n")).collect());
    }
    if !report.nsys_reports.is_empty() {
        parts.push(report.nsys_reports.iter().map(|file| format!("Nsight Systems report: {file}\n")).collect());
    }
    output::plain(&parts.join("\n"))
}

fn range_text(range: &Range, with_metrics: bool) -> String {
    let mut text = format!("{}\n", range.label);
    let group = if range.grouped { ", launched by ncclGroupEnd" } else { "" };
    let on = range.nranks.map(|nranks| format!(" on {}", counted(nranks.into(), "rank", "ranks"))).unwrap_or_default();
    if range.calls != 0 {
        _ = writeln!(text, "  calls    {}{on}{group}", range.calls);
    }
    let shown = &range.kernels[..range.kernels.len().min(KERNELS_SHOWN)];
    for kernel in shown {
        _ = writeln!(text, "  kernel   {} x {}", kernel.launches, kernel.name.replace('\n', " "));
    }
    let others = shown.iter().fold(range.launches, |left, kernel| left.saturating_sub(kernel.launches));
    if others > 0 {
        _ = writeln!(text, "  kernel   {} of other kernels", counted(others, "launch", "launches"));
    }
    text += &facts_text(&range.facts, shown.iter().map(|kernel| &kernel.name));
    let mut times: Vec<_> = range.counters.iter().flat_map(|counters| &counters.pass_times_ns).flatten().collect();
    times.sort_unstable();
    let each = match times[..] {
        [] => String::new(),
        [only] => format!(", with a kernel time of {}", time(*only)),
        [first, .., last] => format!(", with kernel times of {} to {}", time(*first), time(*last)),
    };
    if let Some(passes) = range.passes {
        _ = writeln!(text, "  passes   {passes}{each}");
    }
    match (range.range_ns.map(time), range.kernel_ns.map(time)) {
        (Some(whole), Some(own)) if whole != own => {
            _ = writeln!(text, "  time     {own} for the kernel, in a range of {whole}")
        }
        (Some(whole), None) => {
            _ = writeln!(text, "  time     {whole} for the range; the kernel's own time is not known")
        }
        _ => {}
    }
    if let Some(link) = &range.link {
        _ = writeln!(text, "  nvlink   {link}");
    }
    for Rate { name, gb_s, over } in range.rates.iter().filter(|_| with_metrics) {
        _ = writeln!(text, "  rate     {} GB/s of {name}, over the {over}", significant(*gb_s));
    }
    for note in range.caveats() {
        _ = writeln!(text, "  note     {note}");
    }
    if with_metrics && !range.metrics.is_empty() {
        text += &figures(range.metrics.iter().map(|it| vec![it.name.clone(), readable(&it.value), it.unit.clone()]));
    }
    text
}

fn facts_text<'a>(facts: &CallFacts, kernels: impl Iterator<Item = &'a String>) -> String {
    facts.lines(kernels).into_iter().map(|(name, text)| format!("  {name:<8} {text}\n")).collect()
}

fn timing_text(timing: &Timing) -> String {
    let rate = |rate: Option<f64>| cell(rate.map(significant));
    let mut text = format!("{}, on ranks {}\n", timing.label, timing.members);
    for name in &timing.kernels {
        _ = writeln!(text, "  kernel   {}", name.replace('\n', " "));
    }
    text += &facts_text(&timing.facts, timing.kernels.iter());
    if let Some(((rank, share), all)) = timing.late_rank.zip(timing.late_share).zip(timing.late_ranks.as_ref()) {
        let others = if *all == rank.to_string() { String::new() } else { format!("; the late ranks are {all}") };
        _ = writeln!(text, "  late     rank {rank}, for {:.0}% of the waiting{others}", 100.0 * share);
    }
    for flag in &timing.flags {
        _ = writeln!(text, "  note     {}", flag.explain());
    }
    let mut shown: Vec<_> = timing.ranks.iter().collect();
    if shown.len() > RANKS_SHOWN {
        shown.sort_by_key(|rank| rank.time_ns);
        shown.drain(RANKS_SHOWN / 2..shown.len() - RANKS_SHOWN / 2);
        _ = writeln!(text, "  note     only the ranks with the shortest and longest times are listed");
    }
    let row = |name: String, cells: [String; 5], rates: Bandwidth| {
        [vec![name], cells.to_vec(), vec![rate(rates.algbw_gb_s), rate(rates.busbw_gb_s), String::new()]].concat()
    };
    let header = ["", "samples", "time", "min", "max", "mean wait", "algbw", "busbw", ""].map(String::from).to_vec();
    let ranks = shown.into_iter().map(|it| {
        let cells =
            [it.samples.to_string(), time(it.time_ns), time(it.min_ns), time(it.max_ns), cell(it.wait_ns.map(time))];
        row(format!("rank {}", it.rank), cells, it.bandwidth)
    });
    let transfer = timing
        .transfer_ns
        .map(|ns| row("transfer".into(), ["", &time(ns), "", "", ""].map(String::from), timing.bandwidth));
    text + &figures([header].into_iter().chain(ranks).chain(transfer))
}

fn summary_text(summary: &Summary) -> String {
    let header = ["", "median", "min", "max", ""].map(String::from).to_vec();
    let rows = summary
        .metrics
        .iter()
        .map(|it| vec![it.name.clone(), readable(&it.median), readable(&it.min), readable(&it.max), it.unit.clone()]);
    format!("{}, over {} results\n{}", summary.label, summary.results.len(), figures([header].into_iter().chain(rows)))
}

/// Rows of a name, numbers and a unit.
fn figures(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = output::table();
    table.add_rows(rows.map(|row| [vec![format!(" {}", row[0])], row[1..].to_vec()].concat()));
    let numbers = table.column_count().saturating_sub(2);
    table.column_iter_mut().skip(1).take(numbers).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt() + "\n"
}

/// With three digits that tell, however small it is.
pub fn significant(number: f64) -> String {
    let decimals = if number.is_normal() { (2.0 - number.abs().log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{number:.*}", decimals as usize)
}

fn bare(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// With thousands separators, and with two decimals at most where those tell enough.
pub fn readable(value: &Value) -> String {
    let mut text = match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) if number.abs() >= 0.1 => format!("{number:.2}"),
        _ if value.is_null() => "n/a".into(),
        _ => bare(value),
    };
    let digits = if value.is_number() { text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()) } else { 0 };
    (1..digits).rev().filter(|at| (digits - at) % 3 == 0).for_each(|at| text.insert(at, ','));
    text
}

/// A row for each metric of each range, or one for a range without metrics.
pub fn rows(report: &Report) -> Vec<Vec<String>> {
    let header = "rank,label,op,size,dtype,nranks,comm,occurrence,kernels,notes,metric,value,unit";
    let mut rows = vec![header.split(',').chain(CallFacts::COLUMNS).map(String::from).collect::<Vec<_>>()];
    for range in &report.ranges {
        let kernels: Vec<_> =
            range.kernels.iter().map(|kernel| format!("{} x {}", kernel.launches, kernel.name)).collect();
        let notes: Vec<_> = range.caveats().chain(report.stand_ins.then_some(STAND_INS)).collect();
        let common = [
            range.rank.to_string(),
            range.label.clone(),
            cell(range.op),
            cell(range.size),
            cell(range.dtype),
            cell(range.nranks),
            cell(range.comm),
            range.occurrence.to_string(),
            kernels.join("; "),
            notes.join("; "),
        ];
        let metrics =
            range.metrics.iter().map(|metric| [metric.name.clone(), bare(&metric.value), metric.unit.clone()]);
        let metrics = metrics.chain(range.metrics.is_empty().then(Default::default));
        rows.extend(metrics.map(|metric| [&common[..], &metric, &range.facts.cells()].concat()));
    }
    for (timing, it) in report.timings.iter().flat_map(|timing| timing.ranks.iter().map(move |rank| (timing, rank))) {
        let notes: Vec<_> = timing.flags.iter().map(|flag| flag.explain()).collect();
        let common = [
            it.rank.to_string(),
            timing.label.clone(),
            cell(timing.op),
            cell(timing.sizes.size),
            cell(timing.dtype),
            timing.nranks.to_string(),
            timing.comm.to_string(),
            String::new(),
            timing.kernels.iter().cloned().collect::<Vec<_>>().join("; "),
            notes.join("; "),
        ];
        let figures = [
            ("samples", it.samples.to_string(), ""),
            ("time", it.time_ns.to_string(), "ns"),
            ("wait", cell(it.wait_ns), "ns"),
            ("transfer", cell(timing.transfer_ns), "ns"),
            ("algbw_over_time", cell(it.bandwidth.algbw_gb_s), "GB/s"),
            ("busbw_over_time", cell(it.bandwidth.busbw_gb_s), "GB/s"),
            ("busbw_over_transfer", cell(timing.bandwidth.busbw_gb_s), "GB/s"),
            ("late_rank", cell(timing.late_rank), ""),
        ];
        let known = figures.into_iter().filter(|(_, value, _)| !value.is_empty());
        rows.extend(known.map(|(name, value, unit)| {
            [&common[..], &[name.into(), value, unit.into()], &timing.facts.cells()].concat()
        }));
    }
    rows
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn numbers_are_grouped_and_text_is_not() {
        let shown = [json!(0), json!(999), json!(1000), json!(1234567.25), json!("12345"), json!(null)]
            .map(|value| super::readable(&value));
        assert_eq!(shown, ["0", "999", "1,000", "1,234,567.25", "12345", "n/a"]);
    }
}
