//! The one table of `counters --each`, for both the text and the page.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::counters::figures::findings::{Rule, Seen};
use rangeshim_analysis::counters::figures::{self, DataPath, FigureSubject, Unit};
use rangeshim_protocol::Ranks;
use serde::Serialize;

use super::words::{self, ranges};
use crate::base::output::{cell, significant, time};

/// A figure that can have a column.
struct Column {
    heading: &'static str,
    subject: FigureSubject,
    unit: Unit,
}

const fn bytes_on(path: DataPath, heading: &'static str) -> Column {
    Column { heading, subject: FigureSubject::Path(path), unit: Unit::BytesPerPayloadByte }
}

const fn rate_on(path: DataPath, heading: &'static str) -> Column {
    Column { heading, subject: FigureSubject::Path(path), unit: Unit::GigabytesPerSecond }
}

static COLUMNS: [Column; 10] = [
    Column { heading: "SMs", subject: FigureSubject::Sms, unit: Unit::Sms },
    bytes_on(DataPath::Dram, "DRAM"),
    bytes_on(DataPath::L2, "L2"),
    bytes_on(DataPath::PcieIn, "PCIe in"),
    bytes_on(DataPath::PcieOut, "PCIe out"),
    bytes_on(DataPath::NvlinkOut, "NVLink"),
    bytes_on(DataPath::PeerMemory, "peer"),
    bytes_on(DataPath::HostMemory, "host"),
    rate_on(DataPath::Dram, "DRAM GB/s"),
    rate_on(DataPath::L2, "L2 GB/s"),
];

/// A column is shown if some row has this value or more in it. Less would be printed as 0.00.
const LEAST_SHOWN: f64 = 0.005;
/// Below this payload, a kernel's own bytes outweigh the data's many times. Such rows do not set the length of the bars.
const SMALL_BYTES: u64 = 1024;

const SPUN: &str = "its counts include spinning for a peer, which can be most of them";

/// The page's template reads these fields by their names.
#[derive(Serialize)]
pub struct EachTable {
    /// The headings of the figures' columns.
    pub heads: Vec<&'static str>,
    pub rows: Vec<EachRow>,
    /// Sentences that name their rows by number.
    pub findings: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct EachRow {
    pub label: String,
    pub site: String,
    pub per_step: String,
    /// It has a star if the kernel has spun for a peer.
    pub time: String,
    pub cells: Vec<FigureCell>,
    pub stall: String,
}

#[derive(Serialize)]
pub struct FigureCell {
    pub text: String,
    /// The length of its bar on the page, as a percentage of the greatest value in its column.
    percent: u32,
}

impl Column {
    fn value(&self, judged: &JudgedRange) -> Option<f64> {
        figures::value(&judged.figures, &self.subject, self.unit)
    }

    fn greatest(&self, rows: &[&JudgedRange]) -> f64 {
        rows.iter().filter_map(|row| self.value(row)).fold(0.0, f64::max)
    }

    /// The cell of `judged`, whose bar is full at the value `full_bar`.
    fn cell(&self, judged: &JudgedRange, full_bar: f64) -> FigureCell {
        let Some(value) = self.value(judged) else { return FigureCell { text: String::new(), percent: 0 } };
        let text = match value {
            _ if self.unit == Unit::Sms => format!("{value:.0}"),
            ..1.0 => format!("{value:.2}"),
            _ => significant(value),
        };
        FigureCell { text, percent: (100.0 * value / full_bar).clamp(0.0, 100.0).round() as u32 }
    }
}

fn per_step(judged: &JudgedRange) -> Option<u64> {
    judged.range.reading()?.series.per_step
}

impl EachTable {
    /// The table of those of `ranges` that `--each` has made. On each rank, the rows that take most of a step come first.
    pub fn of(ranges: &[JudgedRange]) -> Option<EachTable> {
        let mut rows = Vec::from_iter(ranges.iter().filter(|it| it.range.is_one_of_each()));
        let in_a_step_ns =
            |it: &JudgedRange| it.range.median_pass_ns().unwrap_or(0).saturating_mul(per_step(it).unwrap_or(1));
        rows.sort_by_key(|it| (it.range.rank, Reverse(in_a_step_ns(it))));
        let has_several_ranks = rows.first()?.range.rank != rows.last()?.range.rank;

        // A kernel that is not NCCL's has no payload, so it is told by its rates instead.
        let has_kernels = rows.iter().any(|it| it.range.call().is_none());
        let is_shown =
            |it: &&Column| it.greatest(&rows) >= LEAST_SHOWN && (has_kernels || it.unit != Unit::GigabytesPerSecond);
        let large = Vec::from_iter(
            rows.iter().copied().filter(|it| it.range.sizes.median.is_none_or(|bytes| bytes >= SMALL_BYTES)),
        );
        let setting_the_bars = if large.is_empty() { &rows } else { &large };
        let columns =
            Vec::from_iter(COLUMNS.iter().filter(is_shown).map(|column| (column, column.greatest(setting_the_bars))));

        let row = |judged: &&JudgedRange| {
            let top_stall = judged.figures.iter().find(|figure| figure.unit == Unit::PercentOfWarps);
            EachRow {
                label: label(judged, has_several_ranks),
                site: cell(judged.range.facts.sites.first().map(|site| site.short_text())),
                per_step: cell(per_step(judged)),
                time: cell(judged.range.median_pass_ns().map(time)) + if judged.has_spun() { "*" } else { "" },
                cells: columns.iter().map(|(column, full_bar)| column.cell(judged, *full_bar)).collect(),
                stall: cell(top_stall.map(|it| format!("{:.0}% {}", it.value, words::figures::label(&it.subject)))),
            }
        };
        Some(EachTable {
            heads: columns.iter().map(|(column, _)| column.heading).collect(),
            rows: rows.iter().map(row).collect(),
            findings: findings(&rows),
            notes: notes(&rows),
        })
    }
}

fn label(JudgedRange { range, .. }: &JudgedRange, has_several_ranks: bool) -> String {
    let mut label = ranges::subject(range);
    if range.recorded.calls > 1 && range.lone_operation().is_none() {
        label += &format!(" and {} more", range.recorded.calls - 1);
    }
    if has_several_ranks {
        label += &format!(" rank={}", range.rank.number);
    }
    label
}

/// As `Row 2` or `Rows 1-3`.
fn rows_named(numbers: &[u32]) -> String {
    format!("{} {}", if numbers.len() == 1 { "Row" } else { "Rows" }, Ranks::of(numbers.iter().copied()))
}

/// A sentence for each rule that holds for some of the `rows`, with the evidence of the first of those.
fn findings(rows: &[&JudgedRange]) -> Vec<String> {
    let mut by_rule = BTreeMap::<Rule, (Vec<u32>, &Seen)>::new();
    for (number, row) in (1..).zip(rows) {
        for finding in &row.findings {
            by_rule.entry(finding.rule).or_insert((Vec::new(), &finding.seen)).0.push(number);
        }
    }
    let sentence = |(rule, (numbers, seen)): (Rule, (Vec<u32>, &Seen))| {
        let whose = if numbers.len() == 1 { String::new() } else { format!(" in row {}", numbers[0]) };
        let rule = words::figures::rule_sentence(rule);
        format!("{}: {rule} Seen{whose}: {}.", rows_named(&numbers), words::figures::evidence(seen))
    };
    by_rule.into_iter().map(sentence).collect()
}

/// Each caveat once, with the rows that it holds for. Notes of spinning have each row's own times, so one stands for all.
fn notes(rows: &[&JudgedRange]) -> Vec<String> {
    let mut by_text = BTreeMap::<String, Vec<u32>>::new();
    for (number, row) in (1..).zip(rows) {
        let notes = row.range.notes.iter().filter(|note| !note.tells_of_spinning()).map(ranges::note);
        let of_flags = ranges::flag_meanings(row).chain(row.has_spun().then_some(SPUN)).map(String::from);
        for text in notes.chain(of_flags) {
            by_text.entry(text).or_default().push(number);
        }
    }
    let sentence = |(text, numbers): (String, Vec<u32>)| {
        let star = if text == SPUN { " (*)" } else { "" };
        format!("{}{star}: {text}.", rows_named(&numbers))
    };
    by_text.into_iter().map(sentence).collect()
}
