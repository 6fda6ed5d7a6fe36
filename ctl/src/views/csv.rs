//! Results as rows of CSV.

use std::collections::BTreeSet;

use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::job::RankId;
use rangeshim_analysis::series::CallFacts;
use rangeshim_analysis::series::listing::{ListedSeries, Listing};
use rangeshim_analysis::times::{RankTiming, Timing};
use rangeshim_protocol::Call;

use super::json::status::StatusJson;
use super::words::steps::{self, StepTime};
use super::words::{Names, calls, conclusions, figures, flags, numbers, numbers_of, ranges};
use crate::base::output::cell;
use crate::rundir::RunResults;

type Row = Vec<String>;

const REPORT_COLUMNS: &str = "rank,label,op,size,dtype,nranks,comm,occurrence,kernels,notes,metric,value,unit";
const LISTING_COLUMNS: &str = "op,size,dtype,nranks,comm,calls,per_step,share,ranks,selector,size_min,size_max,members";
const FACT_COLUMNS: &str = "group,sites,algorithm,protocol,channels";

/// The header for `own_columns`. The columns of [`fact_cells`] follow those, and `world` if the job has several.
fn header(own_columns: &str, names: Names) -> Row {
    let world = names.has_several_worlds().then_some("world");
    own_columns.split(',').chain(FACT_COLUMNS.split(',')).chain(world).map(String::from).collect()
}

/// The last cells of a row that is about calls with these `facts`, made by `rank`.
fn fact_cells(facts: &CallFacts, rank: Option<RankId>, names: Names) -> Row {
    let sites = BTreeSet::from_iter(facts.sites.iter().map(|site| match site.line {
        Some(line) => format!("{}:{line}", site.file),
        None => site.function.clone(),
    }));
    let usual = facts.usual_choice.as_ref();
    let mut cells = vec![
        cell(facts.group.as_ref().and_then(|group| group.name.as_ref())),
        Vec::from_iter(sites).join("; "),
        cell(usual.map(|choice| &choice.algorithm)),
        cell(usual.map(|choice| &choice.protocol)),
        cell(usual.map(|choice| choice.channels)),
    ];
    if names.has_several_worlds() {
        cells.push(cell(rank.map(|rank| rank.world)));
    }
    cells
}

/// What a row of a report is about. Each of its metrics and figures has a row of its own.
#[derive(Default)]
struct RowSubject {
    rank: Option<RankId>,
    label: String,
    op: Option<&'static str>,
    size: Option<u64>,
    call: Option<Call>,
    occurrence: Option<u64>,
    kernels: Vec<String>,
    notes: Vec<String>,
    facts: CallFacts,
}

impl RowSubject {
    fn row(&self, metric: &str, value: String, unit: &str, names: Names) -> Row {
        let mut row = vec![
            cell(self.rank.map(|rank| rank.number)),
            self.label.clone(),
            cell(self.op),
            cell(self.size),
            cell(self.call.and_then(|call| call.dtype).map(|dtype| dtype.name())),
            cell(self.call.map(|call| call.nranks)),
            cell(self.call.map(|call| call.comm)),
            cell(self.occurrence),
            self.kernels.join("; "),
            self.notes.join("; "),
            metric.into(),
            value,
            unit.into(),
        ];
        row.extend(fact_cells(&self.facts, self.rank, names));
        row
    }
}

/// A row for each metric and figure of each range, and for each figure of the timings, the step and the stragglers.
pub fn report(results: &RunResults) -> Vec<Row> {
    let report = &results.report;
    let names = Names::of(&report.job);
    let mut rows = vec![header(REPORT_COLUMNS, names)];
    let stand_ins_note = results.ran_over_stand_ins().then_some(conclusions::STAND_INS);
    rows.extend(report.ranges.iter().flat_map(|range| range_rows(range, stand_ins_note, names)));
    for timing in &report.times.timings {
        rows.extend(timing.ranks.iter().flat_map(|own| timing_rows(timing, own, names)));
    }
    for StepTime { rank, subject, name, time_ns } in steps::all_times(&report.times) {
        let subject = RowSubject { rank, label: subject, ..RowSubject::default() };
        rows.push(subject.row(name, time_ns.to_string(), "ns", names));
    }
    rows
}

/// The rows of one range. A range without metrics has one row, with no value.
fn range_rows(judged: &JudgedRange, further_note: Option<&str>, names: Names) -> Vec<Row> {
    let range = &judged.range;
    let mut subject = RowSubject {
        rank: Some(range.rank),
        label: ranges::label(range),
        op: range.call().map(|call| call.op.name()),
        size: range.sizes.median,
        call: range.call(),
        occurrence: Some(range.recorded.occurrence),
        kernels: range
            .kernels
            .iter()
            .map(|kernel| format!("{} x {}", kernel.launches, kernel.name.demangled))
            .collect(),
        notes: ranges::caveats(judged).into_iter().chain(further_note.map(String::from)).collect(),
        facts: range.facts.clone(),
    };
    if range.metrics.is_empty() {
        return vec![subject.row("", String::new(), "", names)];
    }
    let mut rows = Vec::new();
    for metric in &range.metrics {
        // Where sizes vary, a metric is of one pass, and its row has the size of that pass.
        subject.size = range.payload_of_the_pass_of(&metric.name).or(range.sizes.median);
        rows.push(subject.row(&metric.name, numbers::bare(&metric.value), &metric.unit, names));
    }
    subject.size = range.sizes.median;
    rows.extend(
        judged.figures.iter().map(|it| subject.row(&it.name(), it.value.to_string(), figures::unit(it.unit), names)),
    );
    rows
}

/// The rows of one rank's part, `own`, in `timing`.
fn timing_rows(timing: &Timing, own: &RankTiming, names: Names) -> Vec<Row> {
    let subject = RowSubject {
        rank: Some(own.rank),
        label: calls::label(&timing.key, timing.sizes),
        op: calls::op_name(&timing.key),
        size: timing.sizes.median,
        call: Some(timing.key.call),
        occurrence: None,
        kernels: timing.kernels.iter().map(|name| name.demangled.clone()).collect(),
        notes: timing.flags.iter().map(|flag| flags::timing_flag_meaning(*flag).into()).collect(),
        facts: timing.facts.clone(),
    };
    let figures = [
        ("samples", own.samples.to_string(), ""),
        ("time", own.median_ns.to_string(), "ns"),
        ("wait", cell(own.wait_ns), "ns"),
        ("transfer", cell(timing.transfer_ns), "ns"),
        ("algbw_over_time", cell(own.bandwidth.algorithm_gb_s), "GB/s"),
        ("busbw_over_time", cell(own.bandwidth.bus_gb_s), "GB/s"),
        ("busbw_over_transfer", cell(timing.bandwidth.bus_gb_s), "GB/s"),
        ("late_rank", cell(timing.latest_rank().map(|late| late.rank.number)), ""),
    ];
    let known = figures.into_iter().filter(|(_, value, _)| !value.is_empty());
    known.map(|(name, value, unit)| subject.row(name, value, unit, names)).collect()
}

/// A row for each series of `list`.
pub fn listing(listing: &Listing, names: Names) -> Vec<Row> {
    let row = |series: &ListedSeries| {
        let mut row = vec![
            series.call.op.name().into(),
            cell(series.sizes.median),
            cell(series.call.dtype.map(|dtype| dtype.name())),
            series.call.nranks.to_string(),
            series.call.comm.to_string(),
            series.calls.to_string(),
            cell(series.per_step),
            format!("{:.4}", series.share),
            numbers_of(series.ranks.iter().copied()).to_string(),
            series.selector.to_string(),
            cell(series.sizes.least),
            cell(series.sizes.greatest),
            cell(calls::members(&series.facts)),
        ];
        row.extend(fact_cells(&series.facts, series.ranks.first().copied(), names));
        row
    };
    [header(LISTING_COLUMNS, names)].into_iter().chain(listing.series.iter().map(row)).collect()
}

/// A row for each set of ranks that are in the same state.
pub fn status(status: &StatusJson) -> Vec<Row> {
    let columns = if status.worlds.len() > 1 { 4 } else { 3 };
    let header = ["ranks", "state", "latest", "world"].map(String::from);
    let rows = status
        .ranks
        .iter()
        .map(|it| [it.ranks.0.to_string(), it.state.clone(), it.latest.join("; "), it.world.to_string()]);
    [header].into_iter().chain(rows).map(|row| row[..columns].to_vec()).collect()
}
