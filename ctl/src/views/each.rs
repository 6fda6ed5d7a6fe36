//! The one table of `counters --each`, for both the text and the page.

use std::collections::BTreeMap;

use rangeshim_protocol::Ranks;
use rangeshim_timeline::median;
use serde::Serialize;

use super::figures::findings::Rule;
use super::figures::{self, OF_WARPS, SMS};
use super::model::Range;
use super::passes::SPINNING;
use crate::base::output::{cell, significant, time};

/// The figures that get a column, if some row has more of them than rounds to nothing.
const COLUMNS: [(&str, &str); 10] = [
    (SMS, "SMs"),
    ("dram_bytes_per_byte", "DRAM"),
    ("l2_bytes_per_byte", "L2"),
    ("pcie_in_bytes_per_byte", "PCIe in"),
    ("pcie_out_bytes_per_byte", "PCIe out"),
    ("nvlink_out_bytes_per_byte", "NVLink"),
    ("peer_memory_bytes_per_byte", "peer"),
    ("host_memory_bytes_per_byte", "host"),
    ("dram_rate", "DRAM GB/s"),
    ("l2_rate", "L2 GB/s"),
];

/// Below this payload, a kernel's own bytes outweigh the data's many times. Such rows do not set the length of the bars.
const SMALL_BYTES: u64 = 1024;

const SPUN: &str = "its counts include spinning for a peer, which can be most of them";

#[derive(Serialize)]
pub struct Table {
    /// Of the figures' columns.
    pub heads: Vec<&'static str>,
    pub rows: Vec<Row>,
    /// Sentences that name their rows by number.
    pub findings: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Row {
    pub label: String,
    pub site: String,
    pub per_step: String,
    /// With a mark if it has spun.
    pub time: String,
    pub cells: Vec<Cell>,
    pub stall: String,
}

#[derive(Serialize)]
pub struct Cell {
    pub text: String,
    /// Of the greatest in its column, and at most 100.
    percent: u32,
}

fn time_ns(range: &Range) -> Option<u64> {
    median(range.counters.iter().flat_map(|counters| &counters.pass_times_ns).flatten().copied())
}

fn per_step(range: &Range) -> Option<u64> {
    range.counters.as_ref()?.per_step
}

fn greatest(ranges: &[&Range], figure: &str) -> f64 {
    ranges.iter().filter_map(|range| figures::value(&range.figures, figure)).fold(0.0, f64::max)
}

impl Table {
    /// Of the ranges of `--each` among `ranges`. On each rank, those that take most of a step come first.
    pub fn of(ranges: &[Range]) -> Option<Table> {
        let mut ranges: Vec<_> = ranges.iter().filter(|range| range.is_one_of_each()).collect();
        let total_ns = |range: &Range| time_ns(range).unwrap_or(0).saturating_mul(per_step(range).unwrap_or(1));
        ranges.sort_by_key(|range| (range.rank, std::cmp::Reverse(total_ns(range))));
        let has_kernels = ranges.iter().any(|range| range.call.is_none());
        let is_shown =
            |(name, _): &(&str, &str)| greatest(&ranges, name) >= 0.005 && (has_kernels || !name.ends_with("_rate"));
        let large: Vec<_> =
            ranges.iter().copied().filter(|range| range.sizes.size.is_none_or(|bytes| bytes >= SMALL_BYTES)).collect();
        let scale = if large.is_empty() { &ranges } else { &large };
        let columns: Vec<_> =
            COLUMNS.into_iter().filter(is_shown).map(|(name, head)| (name, head, greatest(scale, name))).collect();
        let has_several_ranks = ranges.first()?.rank != ranges.last()?.rank;
        let row = |range: &&Range| {
            let cells = columns.iter().map(|(name, _, greatest)| {
                let value = figures::value(&range.figures, name);
                let text = value.map(|value| if *name == SMS { format!("{value:.0}") } else { short(value) });
                Cell {
                    text: cell(text),
                    percent: value.map_or(0, |value| (100.0 * value / greatest).clamp(0.0, 100.0).round() as u32),
                }
            });
            let stall = range.figures.iter().find(|figure| figure.unit == OF_WARPS);
            Row {
                label: label(range, has_several_ranks),
                site: cell(range.facts.sites.first().map(|site| site.short_text())),
                per_step: cell(per_step(range)),
                time: cell(time_ns(range).map(time)) + if range.has_spun() { "*" } else { "" },
                cells: cells.collect(),
                stall: cell(stall.map(|stall| format!("{:.0}% {}", stall.value, stall.label))),
            }
        };
        let heads = columns.iter().map(|(_, head, _)| *head).collect();
        Some(Table {
            heads,
            rows: ranges.iter().map(row).collect(),
            findings: findings(&ranges),
            notes: notes(&ranges),
        })
    }
}

fn short(value: f64) -> String {
    if value < 1.0 { format!("{value:.2}") } else { significant(value) }
}

fn label(range: &Range, with_rank: bool) -> String {
    let more = range.calls.checked_sub(1).filter(|more| *more != 0 && range.lone_operation().is_none());
    let more = cell(more.map(|more| format!(" and {more} more")));
    let rank = if with_rank { format!(" rank={}", range.rank) } else { String::new() };
    format!("{}{more}{rank}", range.subject())
}

fn rows_named(numbers: &[u32]) -> String {
    format!("{} {}", if numbers.len() == 1 { "Row" } else { "Rows" }, Ranks::of(numbers.iter().copied()))
}

fn findings(ranges: &[&Range]) -> Vec<String> {
    let mut by_rule = BTreeMap::<Rule, (Vec<u32>, &str)>::new();
    for (range, number) in ranges.iter().zip(1..) {
        for finding in &range.findings {
            by_rule.entry(finding.rule).or_insert((Vec::new(), &finding.evidence)).0.push(number);
        }
    }
    let sentence = |(rule, (numbers, evidence)): (Rule, (Vec<u32>, &str))| {
        let whose = if numbers.len() == 1 { String::new() } else { format!(" in row {}", numbers[0]) };
        format!("{}: {} Seen{whose}: {evidence}.", rows_named(&numbers), rule.sentence())
    };
    by_rule.into_iter().map(sentence).collect()
}

/// Each caveat once. Those of waiting hold each row's own times, so they are told as one.
fn notes(ranges: &[&Range]) -> Vec<String> {
    let mut by_text = BTreeMap::<&str, Vec<u32>>::new();
    for (range, number) in ranges.iter().zip(1..) {
        for note in range.caveats().filter(|note| !note.ends_with(SPINNING)).chain(range.has_spun().then_some(SPUN)) {
            by_text.entry(note).or_default().push(number);
        }
    }
    let mark = |text: &str| if text == SPUN { " (*)" } else { "" };
    by_text.into_iter().map(|(text, numbers)| format!("{}{}: {text}.", rows_named(&numbers), mark(text))).collect()
}
