//! The part of a report's JSON that says where a training step's time goes.

use rangeshim_analysis::times::{Overlap, RankParts, StepSeries, TimesResult, Timing};
use rangeshim_protocol::LayerNames;
use serde::Serialize;

use super::calls::{FactsJson, SizesJson};
use super::timings::{self, BandwidthJson};
use crate::views::words::{Names, calls, flags};

#[derive(Serialize)]
pub struct StepJson<'a> {
    time_ns: u64,
    traced_time_ns: u64,
    share: f64,
    steps: u64,
    settled: bool,
    world: Option<usize>,
    ranks: Vec<RankPartsJson>,
    series: Vec<SeriesJson<'a>>,
    overlap: Vec<OverlapJson<'a>>,
}

#[derive(Serialize)]
struct RankPartsJson {
    rank: u32,
    world: Option<usize>,
    compute_ns: u64,
    exposed_ns: u64,
    exposed_wait_ns: u64,
    hidden_ns: u64,
    copies_ns: u64,
    idle_ns: u64,
}

#[derive(Serialize)]
struct SeriesJson<'a> {
    label: String,
    op: Option<&'static str>,
    #[serde(flatten)]
    sizes: SizesJson,
    members: String,
    groups: usize,
    #[serde(flatten)]
    facts: FactsJson<'a>,
    per_step: u64,
    exposed_ns: u64,
    exposed_by_layer: Vec<LayerTimeJson>,
    exposed_wait_ns: u64,
    hidden_ns: u64,
    transfer_ns: Option<u64>,
    #[serde(flatten)]
    bandwidth: BandwidthJson,
    flags: Vec<&'static str>,
    selector: String,
    rank: u32,
}

#[derive(Serialize)]
struct LayerTimeJson {
    layers: LayerNames,
    exposed_ns: u64,
}

#[derive(Serialize)]
struct OverlapJson<'a> {
    kernel: &'a str,
    blocks: u64,
    alone_ns: u64,
    beside_ns: u64,
    total_ns: u64,
    cost_ns: i64,
}

impl StepJson<'_> {
    /// The JSON of the training step in `times`, if `explain` has traced all ranks.
    pub fn of(times: &TimesResult, names: Names) -> Option<StepJson<'_>> {
        let step = times.step.as_ref()?;
        Some(StepJson {
            time_ns: step.time_ns,
            traced_time_ns: step.traced_ns,
            share: step.share,
            steps: step.steps,
            settled: step.is_settled,
            // A job can have several separately numbered sets of ranks (worlds). The training step's world is that of
            // `leader`, the rank whose NCCL calls were used to find where steps begin and end.
            world: names.world(step.leader),
            ranks: step.ranks.iter().map(|it| rank_parts(it, names)).collect(),
            series: times.step_series.iter().map(|it| series(it, &times.timings[it.most_exposed], names)).collect(),
            overlap: step.overlaps.iter().map(overlap).collect(),
        })
    }
}

/// The JSON of how one rank spends a training step. Communication is `hidden` while compute runs too, and otherwise
/// `exposed`. `exposed_wait_ns` is the part of the latter in which NCCL's kernels only wait for peers.
fn rank_parts(RankParts { rank, parts, .. }: &RankParts, names: Names) -> RankPartsJson {
    RankPartsJson {
        rank: rank.number,
        world: names.world(*rank),
        compute_ns: parts.compute_ns,
        exposed_ns: parts.exposed_ns,
        exposed_wait_ns: parts.exposed_wait_ns,
        hidden_ns: parts.hidden_ns,
        copies_ns: parts.copies_ns,
        idle_ns: parts.idle_ns,
    }
}

/// The JSON of one NCCL call that recurs in each training step. `most_exposed` is its timing in the process group where
/// it has the most time that compute does not hide.
fn series<'a>(series: &'a StepSeries, most_exposed: &Timing, names: Names) -> SeriesJson<'a> {
    let of_layer = |(layer, exposed_ns)| LayerTimeJson { layers: LayerNames::from_iter([layer]), exposed_ns };
    SeriesJson {
        label: calls::label(&series.key, series.sizes),
        op: calls::op_name(&series.key),
        sizes: series.sizes.into(),
        members: timings::members_of(most_exposed),
        groups: series.group_count,
        facts: FactsJson::of(Some(series.key.call), &series.facts, series.rank, names),
        per_step: series.per_step,
        exposed_ns: series.parts.exposed_ns,
        exposed_by_layer: series.exposed_by_layer.largest_first().into_iter().map(of_layer).collect(),
        exposed_wait_ns: series.parts.exposed_wait_ns,
        hidden_ns: series.parts.hidden_ns,
        transfer_ns: most_exposed.transfer_ns,
        bandwidth: most_exposed.bandwidth.into(),
        flags: flags::timing_flag_names(&most_exposed.flags),
        selector: series.selector.to_string(),
        rank: series.rank.number,
    }
}

fn overlap(overlap: &Overlap) -> OverlapJson<'_> {
    let &Overlap { blocks, alone_ns, beside_ns, total_ns, cost_ns, .. } = overlap;
    OverlapJson { kernel: &overlap.name.demangled, blocks, alone_ns, beside_ns, total_ns, cost_ns }
}
