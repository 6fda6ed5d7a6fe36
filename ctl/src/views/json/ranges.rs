//! The part of a report's JSON about profiled ranges, and about the summaries over repeated ranges of one call.

use std::collections::BTreeMap;

use rangeshim_analysis::counters::figures::Figure;
use rangeshim_analysis::counters::figures::findings::Finding;
use rangeshim_analysis::counters::{JudgedRange, MeasuredRange, NvlinkBytes, RangeNote, Summary};
use rangeshim_protocol::journal::{Flags, RangeState, Subject};
use rangeshim_protocol::reading::Pass;
use serde::Serialize;
use serde_json::Value;

use super::calls::{FactsJson, SizesJson};
use crate::views::words::counters::{figures, ranges};
use crate::views::words::{Names, calls, flags};

#[derive(Serialize)]
pub struct RangeJson<'a> {
    label: String,
    rank: u32,
    opened_by: &'static str,
    op: Option<&'static str>,
    #[serde(flatten)]
    sizes: SizesJson,
    dtype: Option<&'static str>,
    nranks: Option<u32>,
    comm: Option<u32>,
    peer: Option<u32>,
    sequence: Option<u64>,
    members: Option<String>,
    #[serde(flatten)]
    facts: FactsJson<'a>,
    occurrence: u64,
    calls: u64,
    grouped: bool,
    graph: bool,
    in_graph: bool,
    closed: bool,
    launches: u64,
    kernels: Vec<KernelJson<'a>>,
    findings: Vec<FindingJson>,
    figures: Vec<FigureJson<'a>>,
    metrics: Vec<MetricJson<'a>>,
    passes: Option<u32>,
    ncu_report: Option<String>,
    notes: Vec<String>,
    flags: Vec<&'static str>,
    range_ns: Option<u64>,
    kernel_ns: Option<u64>,
    rates: Vec<RateJson<'a>>,
    link: Option<LinkJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    counters: Option<CountersJson<'a>>,
}

#[derive(Serialize)]
struct KernelJson<'a> {
    name: &'a str,
    launches: u64,
}

#[derive(Serialize)]
struct FindingJson {
    rule: &'static str,
    text: String,
    tested: bool,
}

#[derive(Serialize)]
struct FigureJson<'a> {
    name: String,
    label: String,
    value: Option<f64>,
    unit: &'static str,
    from: Vec<&'a str>,
}

#[derive(Serialize)]
struct MetricJson<'a> {
    name: &'a str,
    value: &'a Value,
    unit: &'a str,
}

#[derive(Serialize)]
struct RateJson<'a> {
    name: &'a str,
    gb_s: f64,
    over: &'static str,
}

#[derive(Serialize)]
struct LinkJson {
    sent_user_bytes: u64,
    sent_overhead_bytes: u64,
    ring_bytes: Option<u64>,
    received_bytes: Option<u64>,
    received_user_bytes: Option<u64>,
}

#[derive(Serialize)]
struct CountersJson<'a> {
    /// The 64-bit serial number of the selectors under which these counters were collected. It is text because
    /// JavaScript would round it.
    request: String,
    selector: &'a str,
    passes_needed: u32,
    occurrences: Vec<u64>,
    pass_times_ns: Vec<Option<u64>>,
    pass_bytes: Vec<Option<u64>>,
    pass_waits_ns: Vec<Option<u64>>,
    pass_pauses_ns: Vec<Option<u64>>,
    retakes: u32,
    late_peer: Option<LatePeerJson>,
    each: bool,
    per_step: Option<u64>,
    varies: bool,
    payloads: BTreeMap<&'a str, u64>,
    missing: &'a [String],
    left_out: &'a [String],
    flags: Vec<&'static str>,
    cupti: Option<String>,
}

#[derive(Serialize)]
struct LatePeerJson {
    rank: u32,
    late_ns: u64,
}

#[derive(Serialize)]
pub struct SummaryJson<'a> {
    label: String,
    rank: u32,
    results: Vec<String>,
    metrics: Vec<SpreadJson<'a>>,
}

#[derive(Serialize)]
struct SpreadJson<'a> {
    name: &'a str,
    median: &'a Value,
    min: &'a Value,
    max: &'a Value,
    unit: &'a str,
}

impl RangeJson<'_> {
    /// The JSON of one profiled range: what it held, its raw `metrics`, the values derived from those (`figures`), what
    /// they suggest (`findings`), and its caveats (`notes` and `flags`).
    pub fn of(judged: &JudgedRange, names: Names) -> RangeJson<'_> {
        let range = &judged.range;
        let recorded = &range.recorded;
        let call = range.call();
        RangeJson {
            label: ranges::label(range),
            rank: range.rank.number,
            opened_by: match recorded.subject {
                Subject::Call(_) => "call",
                Subject::Kernel(_) => "kernel",
                Subject::App => "app",
            },
            op: call.map(|call| call.op.name()),
            sizes: range.sizes.into(),
            dtype: call.and_then(|call| call.dtype).map(|dtype| dtype.name()),
            nranks: call.map(|call| call.nranks),
            comm: call.and_then(|call| call.comm_number()),
            peer: call.and_then(|call| call.peer),
            // `sequence` says which call on its communicator opened this profiler range. It is `None` if a kernel
            // launch or the application opened the range.
            sequence: call.map(|_| recorded.sequence),
            members: calls::members(&range.facts),
            facts: FactsJson::of(call, &range.facts, range.rank, names),
            occurrence: recorded.occurrence,
            calls: recorded.calls,
            grouped: recorded.flags.has(Flags::GROUPED),
            graph: range.is_graph(),
            in_graph: range.is_in_graph(),
            closed: recorded.state == RangeState::Closed,
            launches: recorded.launches,
            kernels: range
                .kernels
                .iter()
                .map(|it| KernelJson { name: &it.name.demangled, launches: it.launches })
                .collect(),
            findings: judged.findings.iter().map(finding).collect(),
            figures: judged.figures.iter().map(figure).collect(),
            metrics: range
                .metrics
                .iter()
                .map(|it| MetricJson { name: &it.name, value: &it.value, unit: &it.unit })
                .collect(),
            passes: range.passes(),
            ncu_report: range.ncu().map(|ncu| ncu.report.display().to_string()),
            notes: range.notes.iter().map(ranges::note).collect(),
            flags: flags::range_flag_names(judged.flags.iter().copied()),
            range_ns: judged.range_ns,
            kernel_ns: judged.kernel_ns,
            rates: judged
                .rates
                .iter()
                .map(|it| RateJson { name: &it.metric, gb_s: it.gb_s, over: "kernel's own time" })
                .collect(),
            link: judged.nvlink.as_ref().map(link),
            counters: counters(range),
        }
    }
}

/// The JSON of one conclusion that a diagnostic rule has drawn from a range's counters. `tested` says whether that rule
/// has been checked on a real GPU.
fn finding(finding: &Finding) -> FindingJson {
    let rule = finding.rule;
    FindingJson {
        rule: figures::rule_name(rule),
        text: figures::finding(finding),
        tested: rule.has_met_real_hardware(),
    }
}

/// The JSON of one value that is derived from a range's counters. `from` names the metrics and other inputs that it is
/// computed from.
fn figure(figure: &Figure) -> FigureJson<'_> {
    FigureJson {
        name: figure.name(),
        label: figures::label(&figure.subject),
        value: figure.value,
        unit: figures::unit(figure.unit),
        from: figures::sources(figure),
    }
}

/// The JSON of a profiled range's NVLink traffic. `ring_bytes` is what the rank should send under the ring algorithm.
fn link(bytes: &NvlinkBytes) -> LinkJson {
    LinkJson {
        sent_user_bytes: bytes.sent_user_data,
        sent_overhead_bytes: bytes.sent_overhead,
        ring_bytes: bytes.sent_by_a_ring,
        received_bytes: bytes.received,
        received_user_bytes: bytes.received_user_data,
    }
}

/// How our library has collected the metrics of `range` through CUPTI. `None` for a range that ncu has measured.
///
/// A GPU counts only some metrics at once, so it takes several `passes`, each on another occurrence of the same call.
/// `occurrences` and the `pass_…` lists have an entry for each pass.
fn counters(range: &MeasuredRange) -> Option<CountersJson<'_>> {
    let reading = range.reading()?;
    let of_each_pass = |field: fn(&Pass) -> Option<u64>| reading.passes.iter().map(field).collect();
    let names = range.metrics.iter().map(|metric| metric.name.as_str());
    Some(CountersJson {
        // This serial number tells results apart if the user changed the selection of NCCL calls while the job ran.
        request: reading.selection_serial.to_string(),
        selector: &reading.selector,
        passes_needed: reading.passes_needed,
        occurrences: reading.passes.iter().map(|pass| pass.occurrence).collect(),
        pass_times_ns: of_each_pass(|pass| pass.time_ns),
        pass_bytes: of_each_pass(|pass| pass.bytes),
        pass_waits_ns: of_each_pass(|pass| pass.wait_ns),
        pass_pauses_ns: of_each_pass(|pass| pass.pause_ns),
        // This counts the passes of counter collection that were repeated, because the NCCL kernel had waited for a
        // late rank.
        retakes: reading.series.retakes,
        late_peer: range.late_peer().map(|peer| LatePeerJson { rank: peer.rank, late_ns: peer.late_ns }),
        // This is true if the range was profiled by `rangeshim counters --each`, which measures every distinct NCCL
        // call in a training step.
        each: reading.series.is_one_of_each,
        // This is how often one training step makes the profiled call.
        per_step: reading.series.per_step,
        varies: reading.series.varies,
        // Different metrics are collected on different occurrences of the profiled NCCL call. If its message size
        // varies, this maps each metric to the size of the occurrence on which it was collected.
        payloads: names.filter_map(|name| Some((name, range.payload_of_the_pass_of(name)?))).collect(),
        // These metrics still need another pass of counter collection.
        missing: &reading.pending,
        // These metrics were not collected. Each needs several passes over identical work, which is impossible because
        // the profiled NCCL call's message size varies.
        left_out: &reading.series.left_out,
        flags: flags::range_flag_names(range.notes.iter().filter_map(RangeNote::flag)),
        cupti: reading.cupti.as_ref().map(|path| path.display().to_string()),
    })
}

impl<'a> SummaryJson<'a> {
    /// The JSON of a `summary` over several profiled ranges, whose `members` are indices into `all_ranges`.
    pub fn of(summary: &'a Summary, all_ranges: &[JudgedRange]) -> SummaryJson<'a> {
        let spreads = summary.metrics.iter();
        SummaryJson {
            label: ranges::label_of_summary(summary, all_ranges),
            rank: all_ranges[summary.members[0]].range.rank.number,
            results: summary.members.iter().map(|at| ranges::label(&all_ranges[*at].range)).collect(),
            metrics: spreads
                .map(|it| SpreadJson { name: &it.name, median: &it.median, min: &it.min, max: &it.max, unit: &it.unit })
                .collect(),
        }
    }
}
