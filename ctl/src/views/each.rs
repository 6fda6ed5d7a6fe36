//! The table of `counters --each`, which has a row for each collective or kernel of a training step. Both the text
//! report and the HTML page show it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::counters::figures::findings::{Rule, Seen};
use rangeshim_analysis::counters::figures::{self, DataPath, FigureSubject, Unit};
use rangeshim_protocol::{Call, Ranks};
use serde::Serialize;

use super::words::counters::{figures as figure_words, ranges};
use crate::base::output::{cell, significant, time};

/// A column that the table of `--each` may have. `subject` and `unit` say which value derived from the counters fills
/// it.
struct Column {
    heading: &'static str,
    subject: FigureSubject,
    unit: Unit,
}

/// A column for how many bytes cross `path` for each byte of a collective's payload.
const fn bytes_on(path: DataPath, heading: &'static str) -> Column {
    Column { heading, subject: FigureSubject::Path(path), unit: Unit::BytesPerPayloadByte }
}

/// A column for the rate of the traffic on `path`, in GB/s.
const fn rate_on(path: DataPath, heading: &'static str) -> Column {
    Column { heading, subject: FigureSubject::Path(path), unit: Unit::GigabytesPerSecond }
}

static COLUMNS: [Column; 11] = [
    Column { heading: "SMs", subject: FigureSubject::Sms, unit: Unit::Sms },
    bytes_on(DataPath::Dram, "DRAM"),
    bytes_on(DataPath::L2, "L2"),
    bytes_on(DataPath::PcieIn, "PCIe in"),
    bytes_on(DataPath::PcieOut, "PCIe out"),
    bytes_on(DataPath::NvlinkIn, "NVLink in"),
    bytes_on(DataPath::NvlinkOut, "NVLink out"),
    bytes_on(DataPath::PeerMemory, "peer"),
    bytes_on(DataPath::HostMemory, "host"),
    rate_on(DataPath::Dram, "DRAM GB/s"),
    rate_on(DataPath::L2, "L2 GB/s"),
];

/// A column is shown only if one of its values is at least this large. Anything less would be printed as 0.00.
const LEAST_SHOWN: f64 = 0.005;

/// The footnote for a table row whose kernel has busy-waited for another rank.
const SPINNING_NOTE: &str = "its counts include busy-waiting for a peer, which can be most of them";

/// The table of `counters --each`, as text that is ready to show. The HTML page's template reads these fields by their
/// names.
#[derive(Serialize)]
pub struct EachTable {
    /// The headings of the columns that show values derived from the counters.
    pub heads: Vec<&'static str>,
    pub rows: Vec<EachRow>,
    /// What the counters suggest, as sentences that name the rows concerned by their numbers.
    pub findings: Vec<String>,
    pub notes: Vec<String>,
}

/// The row of one collective or kernel in the table of `counters --each`.
#[derive(Serialize)]
pub struct EachRow {
    pub label: String,
    pub site: String,
    pub per_step: String,
    /// The median time of the row's kernel. A star follows if the kernel has busy-waited for another rank.
    pub time: String,
    pub cells: Vec<FigureCell>,
    /// The main reason for which the kernel's warps stalled, and the percentage of warps that stalled for it.
    pub stall: String,
}

#[derive(Serialize)]
pub struct FigureCell {
    pub text: String,
    /// The length of the cell's bar on the HTML page, as a percentage of the longest bar in its column.
    percent: u32,
}

impl Column {
    fn value(&self, judged: &JudgedRange) -> Option<f64> {
        figures::value(&judged.figures, &self.subject, self.unit)
    }

    /// The greatest value that any of `rows` has in this column, or 0.
    fn greatest(&self, rows: &[&JudgedRange]) -> f64 {
        rows.iter().filter_map(|row| self.value(row)).fold(0.0, f64::max)
    }

    /// The text and the bar that this column shows for the profiled range `judged`. A value of `full_bar` or more fills
    /// the bar.
    fn cell(&self, judged: &JudgedRange, full_bar: f64) -> FigureCell {
        let Some(value) = self.value(judged) else { return FigureCell { text: String::new(), percent: 0 } };
        let text = if self.unit == Unit::Sms {
            format!("{value:.0}")
        } else if value < 1.0 {
            format!("{value:.2}")
        } else {
            significant(value)
        };
        FigureCell { text, percent: (100.0 * value / full_bar).clamp(0.0, 100.0).round() as u32 }
    }
}

/// How many times the call or kernel of a profiled range occurs in one training step, if that is known.
fn per_step(judged: &JudgedRange) -> Option<u64> {
    judged.range.reading()?.series.per_step
}

/// The time that the call or kernel of a profiled range takes in one training step, over all its occurrences.
fn time_in_a_step_ns(judged: &JudgedRange) -> u64 {
    judged.range.median_pass_ns().unwrap_or(0).saturating_mul(per_step(judged).unwrap_or(1))
}

/// A column that the table shows, and the value at which a bar in that column is full.
struct ShownColumn {
    column: &'static Column,
    full_bar: f64,
}

/// Whether the traffic of a row with this `call` must be shown in GB/s, because it has no payload to compare it with.
/// That goes for a compute kernel, which is no call, and for another provider's kernel of no known size.
fn needs_rates(call: Option<Call>) -> bool {
    call.is_none_or(|call| !call.is_nccl() && call.size.unwrap_or(0) == 0)
}

/// Chooses the columns of the `counters --each` table, whose `rows` are profiled calls or kernels. A column is shown if
/// its greatest value reaches [`LEAST_SHOWN`].
///
/// Each cell has a bar, which is full at the column's greatest value.
fn shown_columns(rows: &[&JudgedRange]) -> Vec<ShownColumn> {
    // The GB/s columns are shown only if some row needs them.
    let has_rates = rows.iter().any(|row| needs_rates(row.range.call()));
    let is_shown = |column: &&Column| {
        column.greatest(rows) >= LEAST_SHOWN && (has_rates || column.unit != Unit::GigabytesPerSecond)
    };
    COLUMNS.iter().filter(is_shown).map(|column| ShownColumn { column, full_bar: column.greatest(rows) }).collect()
}

impl EachTable {
    /// Makes the table from the `ranges` that `--each` has profiled, or returns `None` if there are none. On each rank,
    /// the rows that take most of a training step come first.
    pub fn of(ranges: &[JudgedRange]) -> Option<EachTable> {
        let mut rows = Vec::from_iter(ranges.iter().filter(|judged| judged.range.is_one_of_each()));
        rows.sort_by_key(|row| (row.range.rank, Reverse(time_in_a_step_ns(row))));
        // The rows are sorted by rank, so it is enough to compare the first and the last. Without rows, there is no
        // table.
        let has_several_ranks = rows.first()?.range.rank != rows.last()?.range.rank;
        let columns = shown_columns(&rows);
        Some(EachTable {
            heads: columns.iter().map(|shown| shown.column.heading).collect(),
            rows: rows.iter().map(|row| EachRow::new(row, row_label(row, has_several_ranks), &columns)).collect(),
            findings: findings(&rows),
            notes: notes(&rows),
        })
    }
}

impl EachRow {
    /// The table's row for the profiled range `judged`, with a cell for each of `columns`.
    fn new(judged: &JudgedRange, label: String, columns: &[ShownColumn]) -> EachRow {
        // The star after the time says that the kernel's counts are likely to include busy-waiting for another rank.
        let spinning_mark = if judged.has_spun() { "*" } else { "" };
        // Only warp stall reasons have this unit, and they are sorted with the greatest share first.
        let top_stall = judged.figures.iter().find(|figure| figure.unit == Unit::PercentOfWarps);
        EachRow {
            label,
            site: cell(judged.range.facts.sites.first().map(|site| site.text_with_inside())),
            per_step: cell(per_step(judged)),
            time: cell(judged.range.median_pass_ns().map(time)) + spinning_mark,
            cells: columns.iter().map(|shown| shown.column.cell(judged, shown.full_bar)).collect(),
            stall: cell(
                top_stall.and_then(|it| Some(format!("{:.0}% {}", it.value?, figure_words::label(&it.subject)))),
            ),
        }
    }
}

/// The first cell of a profiled range's row: its call or kernel, how many more calls it holds, and its rank if the
/// table has several ranks.
fn row_label(JudgedRange { range, .. }: &JudgedRange, has_several_ranks: bool) -> String {
    let mut label = ranges::subject(range);
    // Several kernels of one provider may have the same op and no size, so that only their names tell them apart.
    if let Some(kernel) = range.facts.group.as_deref().and_then(|group| group.kernel.as_deref()) {
        label += &format!(" ({})", kernel.escape_debug());
    }
    // An all-to-all made of grouped sends and receives is many calls but one operation, so it gets no "and N more".
    if range.recorded.calls > 1 && range.lone_operation().is_none() {
        label += &format!(" and {} more", range.recorded.calls - 1);
    }
    if has_several_ranks {
        label += &format!(" rank={}", range.rank.number);
    }
    label
}

/// Names the table rows with these `numbers`, as `Row 2` or `Rows 1-3`.
fn rows_named(numbers: &[u32]) -> String {
    format!("{} {}", if numbers.len() == 1 { "Row" } else { "Rows" }, Ranks::of(numbers.iter().copied()))
}

/// The sentences under the table that say what the counters suggest. Each diagnostic rule that holds for some of the
/// `rows` gets one, which names those rows and quotes the evidence from the first of them.
fn findings(rows: &[&JudgedRange]) -> Vec<String> {
    struct RuleMatches<'a> {
        row_numbers: Vec<u32>,
        first_evidence: &'a Seen,
    }
    let mut by_rule = BTreeMap::<Rule, RuleMatches>::new();
    for (number, row) in (1..).zip(rows) {
        for finding in &row.findings {
            let first_match = RuleMatches { row_numbers: Vec::new(), first_evidence: &finding.seen };
            by_rule.entry(finding.rule).or_insert(first_match).row_numbers.push(number);
        }
    }
    let mut sentences = Vec::new();
    for (rule, RuleMatches { row_numbers, first_evidence }) in by_rule {
        let rule = figure_words::rule_sentence(rule);
        let in_which_row = if row_numbers.len() == 1 { String::new() } else { format!(" in row {}", row_numbers[0]) };
        let evidence = figure_words::evidence(first_evidence);
        sentences.push(format!("{}: {rule} Evidence{in_which_row}: {evidence}.", rows_named(&row_numbers)));
    }
    sentences
}

/// The footnotes under the table. Each caveat is given once, with the numbers of the `rows` to which it applies.
///
/// A row's own caveat about busy-waiting quotes its times, and so differs in every row. [`SPINNING_NOTE`] replaces all
/// of those.
fn notes(rows: &[&JudgedRange]) -> Vec<String> {
    let mut by_text = BTreeMap::<String, Vec<u32>>::new();
    for (number, row) in (1..).zip(rows) {
        // Collect this row's caveats for the footnotes: first its `notes`, whose texts quote details, and then its
        // flags, whose texts are fixed. Notes about busy-waiting for a peer are left out, since one shared footnote
        // covers those.
        let notes = row.range.notes.iter().filter(|note| !note.tells_of_spinning()).map(ranges::note);
        let of_flags = ranges::flag_meanings(row).chain(row.has_spun().then_some(SPINNING_NOTE)).map(String::from);
        for text in notes.chain(of_flags) {
            by_text.entry(text).or_default().push(number);
        }
    }
    let sentence = |(text, numbers): (String, Vec<u32>)| {
        let star = if text == SPINNING_NOTE { " (*)" } else { "" };
        format!("{}{star}: {text}.", rows_named(&numbers))
    };
    by_text.into_iter().map(sentence).collect()
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::{Op, Provider};

    use super::*;

    #[test]
    fn only_a_row_with_no_payload_needs_rates() {
        let call = |comm, size| Some(Call { op: Op::AllToAll, size, dtype: None, comm, nranks: 2, peer: None });
        let implied = Provider::DeepEp.implied_comm(0);
        let rows = [None, call(implied, None), call(implied, Some(64)), call(0, Some(64))];
        assert_eq!(rows.map(needs_rates), [true, true, false, false]);
    }
}
