//! The JSON that `rangeshim list` prints.

use rangeshim_analysis::job::{RankId, UnseenRanks};
use rangeshim_analysis::series::listing::{ListedSeries, ListedStep, Listing};
use serde::Serialize;

use super::calls::{FactsJson, SizesJson};
use super::unseen::UnseenRanksJson;
use crate::views::words::{Names, calls};

#[derive(Serialize)]
pub struct ListingJson<'a> {
    collectives: Vec<RowJson<'a>>,
    steps: Vec<WholeStepJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernels: Option<Vec<ListedKernelJson<'a>>>,
    unseen_ranks: Vec<UnseenRanksJson>,
}

#[derive(Serialize)]
struct RowJson<'a> {
    op: &'static str,
    #[serde(flatten)]
    sizes: SizesJson,
    dtype: Option<&'static str>,
    nranks: u32,
    comm: Option<u32>,
    peer: Option<u32>,
    members: Option<String>,
    #[serde(flatten)]
    facts: FactsJson<'a>,
    calls: u64,
    per_step: Option<u64>,
    share: f64,
    ranks: Vec<u32>,
    selector: String,
}

#[derive(Serialize)]
struct WholeStepJson {
    calls: u64,
    repeats: usize,
    time_ns: Option<u64>,
    ranks: Vec<u32>,
    world: Option<usize>,
    selector: String,
}

#[derive(Serialize)]
struct ListedKernelJson<'a> {
    name: &'a str,
    selector: String,
}

impl ListingJson<'_> {
    /// The JSON of `rangeshim list`: the job's distinct NCCL calls, its training steps, and any listed kernels, each
    /// with the selector that picks it.
    pub fn of<'a>(listing: &'a Listing, unseen: &[UnseenRanks], names: Names) -> ListingJson<'a> {
        let kernels = listing.kernels.as_ref().map(|kernels| {
            kernels.iter().map(|name| ListedKernelJson { name, selector: calls::selector_of_kernel(name) }).collect()
        });
        ListingJson {
            collectives: listing.series.iter().map(|series| row(series, names)).collect(),
            steps: listing.steps.iter().map(|step| whole_step(step, names)).collect(),
            kernels,
            unseen_ranks: unseen.iter().map(|it| UnseenRanksJson::of(it, names)).collect(),
        }
    }
}

fn numbers(ranks: &[RankId]) -> Vec<u32> {
    ranks.iter().map(|rank| rank.number).collect()
}

/// The JSON of one NCCL call that the job makes repeatedly (a series). `share` is its part of the bytes that a training
/// step moves, and `members` are the ranks of its process group.
fn row(series: &ListedSeries, names: Names) -> RowJson<'_> {
    RowJson {
        op: series.call.op.name(),
        sizes: series.sizes.into(),
        dtype: series.call.dtype.map(|dtype| dtype.name()),
        nranks: series.call.nranks,
        comm: series.call.comm_number(),
        peer: series.call.peer,
        members: calls::members(&series.facts),
        facts: FactsJson::of(Some(series.call), &series.facts, series.ranks[0], names),
        calls: series.calls,
        per_step: series.per_step,
        share: series.share,
        ranks: numbers(&series.ranks),
        selector: series.selector.to_string(),
    }
}

/// The JSON of a training step that some ranks repeat, with the selector for one profiler range around all its calls.
/// `world` says which separately numbered set the ranks are in, if the job has several.
fn whole_step(step: &ListedStep, names: Names) -> WholeStepJson {
    WholeStepJson {
        calls: step.calls,
        repeats: step.repeats,
        time_ns: step.time_ns,
        ranks: numbers(&step.ranks),
        world: names.world(step.ranks[0]),
        selector: calls::selector_of_step(step),
    }
}
