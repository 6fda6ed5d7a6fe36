//! A report as text and as CSV.

use std::collections::HashSet;
use std::fmt::Write;

use serde_json::Value;

use super::each::Table;
use super::figures::PER_BYTE;
use super::model::Report;
use super::timings::{Bandwidth, Timing};
use super::{range_text, step_text};
use crate::analysis::facts::CallFacts;
use crate::base::output::{self, cell, significant, time};
use crate::base::secrets;

pub const STAND_INS: &str = "This ran over CPU stand-ins for CUDA and NCCL. No GPU was used, and nothing was measured.";

const NOTHING_YET: &str =
    "Nothing has been measured yet, and the job is still running. A new policy can take a minute.\n";

pub const EACH: &str = "Paths show the bytes moved for each byte of payload, which are many where the payload is tiny. Times are \
medians over the passes.\nCaches are not flushed. All figures and raw metrics are in `rangeshim report --format html`, json and csv.";

const FIGURES: &str =
    "B/B is bytes moved for each byte of payload. GB/s and shares of a peak are over the kernel's own time.";

const RANGE_TIME: &str = "Raw durations, per-second and percent-of-elapsed metrics are over ncu's whole range, which can be \
100 times\nlonger than the collective in it. Counts include any time spent spinning for a peer.";

const PASS_TIME: &str = "Each pass is another occurrence of the call. Raw durations, per-second and percent-of-elapsed metrics \
are over\nCUPTI's whole range, which can be 100 times longer than the kernel time. Caches are not flushed.";

pub const TIMES: &str = "Times are medians of GPU time, and waits are means, without each row's first use.\nTransfer is the time \
of the rank that came last. Bandwidths are GB/s as in nccl-tests, over the time on their line.";

const TIMINGS_SHOWN: usize = 20;
/// Where it has no trace, and must still fit one screen.
const TIMINGS_SHOWN_BY_EXPLAIN: usize = 1;
/// Of more ranks than this, those with the shortest and the longest times are listed.
const RANKS_SHOWN: usize = 8;

pub fn text(report: &Report) -> String {
    let summarised: HashSet<_> = report.summaries.iter().flat_map(|summary| &summary.members).collect();
    let single = report.ranges.iter().enumerate().filter(|(_, range)| !range.is_one_of_each());
    let ranges = single.map(|(at, range)| range_text::range(range, !summarised.contains(&at)));
    let conclusions = Some(report.conclusions().join("\n") + "\n").filter(|text| text != "\n");
    let mut parts: Vec<String> =
        conclusions.into_iter().chain(ranges).chain(report.summaries.iter().map(range_text::summary)).collect();
    parts.extend(Table::of(&report.ranges).as_ref().map(range_text::each));
    if let Some(step) = &report.step {
        parts.extend(step_text::paragraphs(report, step));
    } else if !report.timings.is_empty() {
        let shown = if report.owes_a_step { TIMINGS_SHOWN_BY_EXPLAIN } else { TIMINGS_SHOWN };
        parts.extend(report.timings.iter().take(shown).map(timing_text));
        if let Some(more) = report.timings.len().checked_sub(shown).filter(|more| *more != 0) {
            parts.push(format!("{more} more, which took less time, are in --format json and csv.\n"));
        }
        parts.push(format!("{TIMES}\n"));
    } else if report.ranges.is_empty() && report.errors.is_empty() {
        parts
            .push(if report.is_under_way { NOTHING_YET } else { "No range was made, and no call was timed.\n" }.into());
    }
    if report.ranges.iter().any(|range| !range.metrics.is_empty() && range.is_one_of_each()) {
        parts.push(format!("{EACH}\n"));
    }
    parts.extend(footnotes(report).into_iter().map(|note| format!("{note}\n")));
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
    if let Some(next) = &report.next {
        let note = report.step.as_ref().and(report.sharing_note()).map(|note| format!("{note}\n")).unwrap_or_default();
        let masked = if next.contains(secrets::MASK) { ", with your secrets in the place of ***" } else { "" };
        parts.push(format!("{note}To profile the series that costs most{masked}:\n{next}\n"));
    }
    output::plain(&parts.join("\n"))
}

/// What a reader must know of the kinds of metrics that the report has.
pub fn footnotes(report: &Report) -> Vec<&'static str> {
    let single = Vec::from_iter(report.ranges.iter().filter(|it| !it.metrics.is_empty() && !it.is_one_of_each()));
    let all = [
        (single.iter().flat_map(|range| &range.figures).any(|figure| figure.unit == PER_BYTE), FIGURES),
        (!report.kernel_replay && single.iter().any(|range| range.counters.is_none()), RANGE_TIME),
        (single.iter().any(|range| range.counters.is_some()), PASS_TIME),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
}

pub(super) fn facts_text<'a>(facts: &CallFacts, kernels: impl Iterator<Item = &'a String>) -> String {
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
    text + &columns([header].into_iter().chain(ranks).chain(transfer))
}

/// Rows of a name, numbers and a unit.
pub(super) fn columns(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = output::table();
    table.add_rows(rows.map(|row| [vec![format!(" {}", row[0])], row[1..].to_vec()].concat()));
    let unit = table.column_count().saturating_sub(1);
    output::align_right(&mut table, 1..unit);
    table.trim_fmt() + "\n"
}

fn bare(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// With thousands separators, and with no more decimals than tell something.
pub fn readable(value: &Value) -> String {
    let mut text = match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) if number.abs() >= 1000.0 => format!("{number:.0}"),
        Some(number) if number.abs() >= 1.0 => format!("{number:.2}"),
        Some(number) => significant(number),
        _ if value.is_null() => "n/a".into(),
        _ => bare(value),
    };
    let digits = if value.is_number() { text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()) } else { 0 };
    (1..digits).rev().filter(|at| (digits - at) % 3 == 0).for_each(|at| text.insert(at, ','));
    text
}

/// A row for each metric and figure of each range, or one for a range without metrics.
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
            cell(range.sizes.size),
            cell(range.dtype),
            cell(range.nranks),
            cell(range.comm),
            range.occurrence.to_string(),
            kernels.join("; "),
            notes.join("; "),
        ];
        let metrics =
            range.metrics.iter().map(|metric| [metric.name.clone(), bare(&metric.value), metric.unit.clone()]);
        let figures = range.figures.iter().map(|it| [it.name.clone(), it.value.to_string(), it.unit.into()]);
        for metric in metrics.chain(figures).chain(range.metrics.is_empty().then(Default::default)) {
            let mut row = [&common[..], &metric, &range.facts.cells()].concat();
            // Where sizes vary, a metric is of one pass.
            if let Some(bytes) = range.counters.as_ref().and_then(|counters| counters.payloads.get(&metric[0])) {
                row[3] = bytes.to_string();
            }
            rows.push(row);
        }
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
    for (rank, label, name, time) in step_text::figures(report) {
        let mut row = vec![String::new(); rows[0].len()];
        (row[0], row[1], row[10], row[11], row[12]) = (cell(rank), label, name.into(), time.to_string(), "ns".into());
        rows.push(row);
    }
    rows
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn numbers_are_grouped_and_text_is_not() {
        let shown = [
            json!(0),
            json!(999),
            json!(1000),
            json!(1234567.25),
            json!(0.020855479665947262),
            json!("12345"),
            json!(null),
        ]
        .map(|value| super::readable(&value));
        assert_eq!(shown, ["0", "999", "1,000", "1,234,567", "0.0209", "12345", "n/a"]);
    }
}
