//! Turns the results of `report`, `list` and `status` into rows of CSV.

use std::collections::BTreeSet;

use rangeshim_analysis::counters::JudgedRange;
use rangeshim_analysis::job::RankId;
use rangeshim_analysis::series::CallFacts;
use rangeshim_analysis::series::listing::{ListedSeries, Listing};
use rangeshim_analysis::times::{RankTiming, Timing};
use rangeshim_protocol::Call;
use rangeshim_protocol::Site;

use super::json::status::StatusJson;
use super::words::counters::{figures, ranges};
use super::words::steps::{self, StepTime};
use super::words::{Names, calls, conclusions, flags, numbers, numbers_of};
use crate::base::output::cell;
use crate::rundir::RunResults;

type Row = Vec<String>;

const REPORT_COLUMNS: &str = "rank,label,op,size,dtype,nranks,comm,occurrence,kernels,notes,metric,value,unit";
const LISTING_COLUMNS: &str = "op,size,dtype,nranks,comm,calls,per_step,share,ranks,selector,size_min,size_max,members";
const FACT_COLUMNS: &str = "group,sites,algorithm,protocol,channels,layers,inside";

/// The header row: the comma-separated `own_columns`, and then the columns that [`fact_cells`] fills. A last column,
/// `world`, is added if the run has several worlds (sets of ranks that are numbered separately, as after a restart).
fn header(own_columns: &str, names: Names) -> Row {
    let world = names.has_several_worlds().then_some("world");
    own_columns.split(',').chain(FACT_COLUMNS.split(',')).chain(world).map(String::from).collect()
}

/// The cells with which a row about NCCL calls ends: the calls' process group, their places in the source code, the
/// algorithm, protocol and channels that NCCL usually chose, their layers, and the framework's lines. If the run has
/// several worlds (separately numbered sets of ranks), the world of `rank` follows.
fn fact_cells(facts: &CallFacts, rank: Option<RankId>, names: Names) -> Row {
    // A call site in native code has no line number, and is named by its function.
    let place = |site: &Site| site.line.map_or_else(|| site.function.clone(), |line| format!("{}:{line}", site.file));
    let sites = BTreeSet::from_iter(facts.sites.iter().map(place));
    let inside = BTreeSet::from_iter(facts.sites.iter().filter_map(|site| site.inside.as_deref()).map(place));
    let usual = facts.usual_choice.as_ref();
    let mut cells = vec![
        cell(facts.group.as_ref().and_then(|group| group.name.as_ref())),
        Vec::from_iter(sites).join("; "),
        cell(usual.map(|choice| choice.algorithm())),
        cell(usual.and_then(|choice| choice.protocol())),
        cell(usual.and_then(|choice| choice.channels())),
        Vec::from_iter(facts.layers.each()).join("; "),
        Vec::from_iter(inside).join("; "),
    ];
    if names.has_several_worlds() {
        cells.push(cell(rank.map(|rank| rank.world)));
    }
    cells
}

/// The profiled range, timed call or part of a training step that a row of the report's CSV is about. It has one row
/// for each of its metrics, and these fields are repeated in all those rows.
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
    /// The CSV row for one metric of this subject, in the order of [`REPORT_COLUMNS`] and then [`FACT_COLUMNS`].
    fn row(&self, metric: &str, value: String, unit: &str, names: Names) -> Row {
        let mut row = vec![
            cell(self.rank.map(|rank| rank.number)),
            self.label.clone(),
            cell(self.op),
            cell(self.size),
            cell(self.call.and_then(|call| call.dtype).map(|dtype| dtype.name())),
            cell(self.call.map(|call| call.nranks)),
            cell(self.call.and_then(|call| call.comm_number())),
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

/// The CSV of `rangeshim report`. After the header there is a row for each raw metric and derived value of each
/// profiled range, and for each number about the timed calls, the training step and the stragglers.
pub fn report(results: &RunResults) -> Vec<Row> {
    let report = &results.report;
    let names = Names::of(&report.job);
    let mut rows = vec![header(REPORT_COLUMNS, names)];
    // If the run was the demo over CPU imitations of CUDA and NCCL, each range's rows say so.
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

/// The CSV rows of one profiled range: one for each raw metric, and one for each value derived from those. A range
/// without metrics has one row, with no value. `further_note` is added to the caveats in the `notes` column.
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
        // If the call's size varied between the passes of counter collection, a metric's row gives the size in the pass
        // that counted that metric.
        subject.size = range.payload_of_the_pass_of(&metric.name).or(range.sizes.median);
        rows.push(subject.row(&metric.name, numbers::bare(&metric.value), &metric.unit, names));
    }
    subject.size = range.sizes.median;
    for figure in judged.figures.iter().filter(|figure| figure.value.is_some()) {
        rows.push(subject.row(&figure.name(), cell(figure.value), figures::unit(figure.unit), names));
    }
    rows
}

/// The CSV rows of one timed NCCL call on one rank, whose times are `own`. Each value that is known, such as the wait
/// or a bandwidth, gets a row.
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
    // `time` is this rank's median, with its waiting for peers. `transfer` is the shortest time among the call's ranks,
    // which leaves the waiting out. `late_rank` is the rank that the others have waited for most.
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

/// The CSV of `rangeshim list`. After the header there is a row for each series, which is a call that the job makes
/// repeatedly.
pub fn listing(listing: &Listing, names: Names) -> Vec<Row> {
    let row = |series: &ListedSeries| {
        let mut row = vec![
            series.call.op.name().into(),
            cell(series.sizes.median),
            cell(series.call.dtype.map(|dtype| dtype.name())),
            series.call.nranks.to_string(),
            cell(series.call.comm_number()),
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

/// The CSV of `rangeshim status`. After the header there is a row for each set of ranks that are in the same state. The
/// last column, `world`, is left out unless the run has several separately numbered sets of ranks.
pub fn status(status: &StatusJson) -> Vec<Row> {
    let mut rows = vec![["ranks", "state", "latest", "world"].map(String::from).to_vec()];
    for alike in &status.ranks {
        rows.push(vec![
            alike.ranks.0.to_string(),
            alike.state.clone(),
            alike.latest.join("; "),
            alike.world.to_string(),
        ]);
    }
    if status.worlds.len() <= 1 {
        for row in &mut rows {
            row.pop();
        }
    }
    rows
}
