//! Ranges, their figures and their metrics as text.

use std::fmt::Write;

use rangeshim_protocol::size;
use rangeshim_protocol::spelling::counted;

use super::each::Table;
use super::figures::{Figure, OF_WARPS, counts};
use super::model::{Range, Summary};
use super::render::{columns, facts_text, readable};
use crate::base::output::{self, cell, significant, time};
use crate::nvidia::ncu_csv::Metric;

/// Kernels listed for a range, and the least share of a stall that is; the other formats have them all.
const KERNELS_SHOWN: usize = 8;
const LEAST_STALL_SHOWN: f64 = 1.0;

pub fn range(range: &Range, with_metrics: bool) -> String {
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
    for note in range.caveats() {
        _ = writeln!(text, "  note     {note}");
    }
    for finding in &range.findings {
        _ = writeln!(text, "  finding  {}", finding.text);
    }
    if with_metrics && !range.figures.is_empty() {
        let mut table = output::table();
        table.add_rows(
            figure_rows(range).into_iter().map(|[label, rest @ ..]| [format!(" {label}")].into_iter().chain(rest)),
        );
        _ = writeln!(text, "\n{}\n", table.trim_fmt());
    }
    if with_metrics && !range.metrics.is_empty() {
        text += &columns(metric_rows(range).into_iter());
    }
    text
}

/// For each thing that has figures: its label, up to three of them, and what they are made from.
pub fn figure_rows(range: &Range) -> Vec<[String; 5]> {
    let shown: Vec<_> =
        range.figures.iter().filter(|it| it.unit != OF_WARPS || it.value >= LEAST_STALL_SHOWN).collect();
    let row = |figures: &[&Figure]| {
        let [first, second, third] = [0, 1, 2].map(|at| cell(figures.get(at).map(|figure| with_unit(figure))));
        let from = figures.last().map(|figure| figure.from.join(", "));
        [figures[0].label.clone(), first, second, third, format!("from {}", cell(from))]
    };
    shown.chunk_by(|one, next| one.label == next.label).map(row).collect()
}

fn with_unit(Figure { value, unit, .. }: &Figure) -> String {
    let number = match value {
        _ if value.fract() == 0.0 => format!("{value}"),
        ..0.001 => "<0.001".into(),
        _ => significant(*value),
    };
    format!("{number}{}{unit}", if unit.starts_with('%') { "" } else { " " })
}

/// Each metric's name, value and unit. Where sizes vary, the unit is followed by the payload of the metric's own pass.
pub fn metric_rows(range: &Range) -> Vec<Vec<String>> {
    let row = |Metric { name, value, unit }: &Metric| {
        let payload = range.counters.as_ref().and_then(|counters| counters.payloads.get(name));
        let is_total = name.ends_with(".sum") && unit != "ns";
        let per_byte =
            counts::find(&range.samples, name).and_then(|count| count.per_payload_byte()).filter(|_| is_total);
        let per_byte = cell(per_byte.map(|value| format!(": {} for each byte", significant(value))));
        let pass = cell(payload.map(|bytes| format!(", in a pass of {}{per_byte}", size::format(*bytes))));
        vec![name.clone(), readable(value), format!("{unit}{pass}")]
    };
    range.metrics.iter().map(row).collect()
}

pub fn each(Table { heads, rows, findings, notes }: &Table) -> String {
    let mut table = output::table();
    table.set_header([&["#", "series", "a step", "time"], &heads[..], &["top stall", "site"]].concat());
    for (row, number) in rows.iter().zip(1..) {
        let first = [&u32::to_string(&number), &row.label, &row.per_step, &row.time].map(String::clone);
        let figures = row.cells.iter().map(|cell| cell.text.clone());
        table.add_row(first.into_iter().chain(figures).chain([row.stall.clone(), row.site.clone()]));
    }
    output::align_right(&mut table, 2..4 + heads.len());
    let paragraphs = [findings, notes]
        .into_iter()
        .filter(|lines| !lines.is_empty())
        .map(|lines| format!("\n{}\n", lines.join("\n")));
    format!("{}\n{}", table.trim_fmt(), paragraphs.collect::<String>())
}

pub fn summary(summary: &Summary) -> String {
    let header = ["", "median", "min", "max", ""].map(String::from).to_vec();
    let rows = summary
        .metrics
        .iter()
        .map(|it| vec![it.name.clone(), readable(&it.median), readable(&it.min), readable(&it.max), it.unit.clone()]);
    format!("{}, over {} results\n{}", summary.label, summary.results.len(), columns([header].into_iter().chain(rows)))
}
