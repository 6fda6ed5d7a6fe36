//! Finds the ranks that slow a job down.
//!
//! All ranks take the same time over a step, and each spends it either by itself or in communication. Whoever waits for a
//! slow rank, through however many groups, exchanges or stages, spends the extra time waiting in NCCL. The root of those
//! waits is the rank that spends it by itself. A pipeline's bubble is waiting on every stage, and so sets none apart.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rangeshim_timeline::median;
use serde::Serialize;

use super::kernels;
use super::overview::{Span, Steps};
use super::parts::{Parts, RankSteps};

pub const FEWEST_STEPS: usize = 3;
/// The least cost that is named, as a time and as a part of the step. Without a trace, waiting beside compute looks like a
/// cost too, so the part is twice as large.
const LEAST_NS: f64 = 20_000.0;
const LEAST_PART: f64 = 0.05;
/// Processes on one GPU take turns of 2.1 ms on an H100. Their order can favour one by half a turn at each launch, and by a
/// round of the others' at each end of a step.
const TURN_NS: f64 = 2_100_000.0;
/// A steady rank is slow in so many of the spans.
const STEADY_PART: f64 = 0.75;
/// A cause accounts for so much of a rank's extra time.
const CAUSE_PART: f64 = 0.6;

/// The field names are keys of `--format json`.
#[derive(Clone, Debug, Serialize)]
pub struct Straggler {
    pub rank: u32,
    pub cause: Cause,
    /// In each step. Without a trace it is an upper bound.
    pub cost_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Its GPU has nothing to do for longer than others'.
    Host,
    /// Kernels with the same name and grid take longer on it.
    SlowKernels,
    MoreWork,
    Unknown,
}

/// A rank that held the others up in some steps only. The field names are keys of `--format json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pause {
    pub rank: u32,
    pub times: usize,
    pub longest_ns: u64,
}

#[derive(Default)]
pub struct Findings {
    /// Worst first.
    pub stragglers: Vec<Straggler>,
    pub pauses: Vec<Pause>,
    /// Whether there is no straggler, but a rank that would be one if the steps did not differ so much.
    pub is_unsure: bool,
    /// The ranks that can be the cause of waiting: the stragglers, or else those that take longer by themselves on average.
    pub suspects: BTreeSet<u32>,
}

/// A host that is as slow as the rest may still be ahead of them, and then its GPU waits in NCCL while it works.
fn own_ns(parts: &Parts) -> f64 {
    parts.apart_ns().saturating_add(parts.posted_ns).max(parts.host_ns) as f64
}

/// How long waiting for peers has held it up.
fn held_ns(parts: &Parts) -> f64 {
    parts.exposed_wait_ns.saturating_sub(parts.posted_ns) as f64
}

fn middle(values: impl Iterator<Item = f64>) -> f64 {
    median(values.map(|value| value as i64)).unwrap_or(0) as f64
}

/// How one rank differs from the usual one, in each span.
struct Excess {
    own: Vec<f64>,
    /// As much of that as others waited for it.
    cost: Vec<f64>,
}

impl Excess {
    fn of_each(ranks: &[RankSteps], spans: usize) -> Vec<Excess> {
        let usual = |span: usize| {
            let all = || ranks.iter().map(move |rank| &rank.spans[span]);
            // Of an even number of ranks, the quicker half sets the standard.
            (middle(all().map(own_ns)), -middle(all().map(|parts| -held_ns(parts))))
        };
        let usual: Vec<_> = (0..spans).map(usual).collect();
        let compare = |spans: &[Parts], at: usize| {
            let ((own, wait), parts) = (usual[at], &spans[at]);
            // A launch that ends with the step may be counted on either side of it.
            let caused = spans[at.saturating_sub(1)..spans.len().min(at + 2)].iter().map(|near| near.caused_ns).max();
            let excess = own_ns(parts) - own;
            (excess, excess.min(wait - held_ns(parts)).min(caused.unwrap_or(0) as f64))
        };
        let of = |rank: &RankSteps| (0..spans).map(|at| compare(&rank.spans, at)).unzip();
        ranks.iter().map(of).map(|(own, cost)| Excess { own, cost }).collect()
    }

    /// About the standard deviation from span to span. The furthest fifth is left out, since that may be pauses.
    fn spread(&self) -> f64 {
        let centre = middle(self.own.iter().copied());
        let mut distances: Vec<_> = self.own.iter().map(|own| (own - centre).abs()).collect();
        distances.sort_by(f64::total_cmp);
        distances.truncate(distances.len() - distances.len() / 5);
        2.0 * distances.iter().sum::<f64>() / distances.len() as f64
    }
}

/// `ranks` are all those of one world, and up to `processes_on_a_gpu` of them take turns. There are [`FEWEST_STEPS`] spans or more.
pub fn find(ranks: &[RankSteps], steps: &Steps, is_traced: bool, processes_on_a_gpu: usize) -> Findings {
    let (count, step_ns) = (steps.spans.len() as f64, middle(steps.spans.iter().map(|span| span.step_ns() as f64)));
    let launches = ranks.iter().map(|rank| rank.typical.launches).max().unwrap_or(0) as f64;
    let others = processes_on_a_gpu.saturating_sub(1) as f64;
    let by_turns = if others > 0.0 { TURN_NS * (launches / 2.0 + 2.0 * others) } else { 0.0 };
    let least = (step_ns * LEAST_PART * if is_traced { 1.0 } else { 2.0 }).max(LEAST_NS).max(by_turns);

    let excesses = Excess::of_each(ranks, steps.spans.len());
    let variance: f64 = excesses.iter().map(|it| it.spread().powi(2)).sum();
    let common_spread = (variance / ranks.len() as f64).sqrt();
    // With few steps the spread is itself unsure, and among many ranks one is often unlucky.
    let sureness = 3.0 + 12.0 / (count - 1.0) + (ranks.len() as f64).ln() / 3.0;
    let steady_cost = |excess: &Excess| {
        let cost = middle(excess.cost.iter().copied());
        let slow_spans = excess.cost.iter().filter(|own| **own >= cost / 3.0).count() as f64;
        (cost >= least && slow_spans >= STEADY_PART * count).then_some(cost)
    };
    let is_sure = |excess: &Excess| {
        // Steps that follow each other are alike, so very many say little more than these.
        let chance = sureness * excess.spread().max(common_spread) / count.min(32.0).sqrt();
        middle(excess.own.iter().copied()) >= chance
    };
    let costs: Vec<_> = excesses.iter().map(|excess| steady_cost(excess).filter(|_| is_sure(excess))).collect();
    let worst = costs.iter().flatten().copied().fold(0.0, f64::max);
    // One that is far less slow than the worst may only wait for that one, and so cost nothing yet.
    let is_named = |cost: f64| cost >= worst / 2.0;
    let unnamed = ranks.iter().zip(&costs).filter(|(_, cost)| !cost.is_some_and(is_named));
    let standards = Standards::new(ranks, unnamed.map(|(rank, _)| rank));
    let (quick_ns, scatter_ns) = quicker_half(&steps.spans);
    let pause_of = |rank: u32, excess: &Excess| {
        // Pauses that come in every other step widen the spread. They stand out if all other steps and ranks are even.
        let others_spread = ((variance - excess.spread().powi(2)).max(0.0) / (ranks.len().max(2) - 1) as f64).sqrt();
        let measures = [(quick_ns, others_spread.max(2.0 * scatter_ns)), (step_ns, common_spread)];
        measures
            .into_iter()
            .find_map(|(usual_ns, spread)| pause(rank, excess, &steps.spans, (usual_ns, least.max(6.0 * spread))))
    };

    let is_unsure = worst == 0.0 && excesses.iter().any(|excess| steady_cost(excess).is_some());
    let mut found = Findings { is_unsure, ..Findings::default() };
    for ((rank, excess), cost) in ranks.iter().zip(&excesses).zip(costs) {
        match cost {
            Some(cost) if is_named(cost) => {
                let cause = if is_traced { cause(rank, standards.for_straggler(rank, cost)) } else { Cause::Unknown };
                found.stragglers.push(Straggler { rank: rank.rank, cause, cost_ns: cost as u64 });
            }
            Some(_) => {}
            None => found.pauses.extend(pause_of(rank.rank, excess)),
        }
    }
    found.stragglers.sort_by_key(|straggler| Reverse(straggler.cost_ns));
    found.pauses.sort_by_key(|pause| Reverse(pause.longest_ns));
    found.suspects = found.stragglers.iter().map(|straggler| straggler.rank).collect();
    if found.suspects.is_empty() {
        let totals: Vec<f64> = excesses.iter().map(|excess| excess.cost.iter().sum()).collect();
        let least = totals.iter().copied().fold(0.0, f64::max) / 4.0;
        found.suspects.extend(ranks.iter().zip(totals).filter(|(_, total)| *total > least).map(|(it, _)| it.rank));
    }
    found
}

/// The longest step in the quicker half of the spans, and by how much it is longer than the shortest.
fn quicker_half(spans: &[Span]) -> (f64, f64) {
    let mut lengths = Vec::from_iter(spans.iter().map(Span::step_ns));
    lengths.sort_unstable();
    let longest = lengths[(lengths.len() / 2).max(2) - 1];
    (longest as f64, (longest - lengths[0]) as f64)
}

/// The spans that were longer than usual by half a step or more, because of one rank.
fn pause(rank: u32, excess: &Excess, spans: &[Span], (step_ns, least): (f64, f64)) -> Option<Pause> {
    let length = |(cost, span): (&f64, &Span)| {
        let lost = cost.min(span.step_ns() as f64 - step_ns);
        (lost >= least && lost * span.steps as f64 >= step_ns / 2.0).then_some((lost * span.steps as f64) as u64)
    };
    let lengths = excess.cost.iter().zip(spans).filter_map(length);
    Some(Pause { rank, times: lengths.clone().count(), longest_ns: lengths.max()? })
}

fn usual_own_ns(rank: &RankSteps) -> f64 {
    middle(rank.spans.iter().map(own_ns))
}

/// The ranks with which slow ones are compared.
struct Standards<'a> {
    usual: &'a RankSteps,
    /// By [`KernelTimes::work`](kernels::KernelTimes::work).
    alike: HashMap<u64, &'a RankSteps>,
}

impl<'a> Standards<'a> {
    fn new(all: &'a [RankSteps], not_slow: impl Iterator<Item = &'a RankSteps>) -> Standards<'a> {
        let usual_among = |ranks: Vec<&'a RankSteps>| {
            let by_own_time = ranks.iter().enumerate().map(|(at, rank)| (usual_own_ns(rank) as u64, at));
            ranks[median(by_own_time).map_or(0, |(_, at)| at)]
        };
        let mut alike = HashMap::<_, Vec<_>>::new();
        not_slow.for_each(|rank| alike.entry(rank.kernels.work).or_default().push(rank));
        let alike = alike.into_iter().map(|(work, ranks)| (work, usual_among(ranks))).collect();
        Standards { usual: usual_among(all.iter().collect()), alike }
    }

    /// One that launches the same kernels, if that is quicker by half of `cost_ns` or more.
    fn for_straggler(&self, rank: &RankSteps, cost_ns: f64) -> &'a RankSteps {
        let alike = self.alike.get(&rank.kernels.work).copied();
        alike.filter(|alike| usual_own_ns(rank) - usual_own_ns(alike) >= cost_ns / 2.0).unwrap_or(self.usual)
    }
}

fn cause(rank: &RankSteps, usual: &RankSteps) -> Cause {
    let more = |part: fn(&Parts) -> f64| {
        middle(rank.spans.iter().zip(&usual.spans).map(|(own, usual)| part(own) - part(usual)))
    };
    let (extra, on_gpu) = (more(own_ns), more(|parts| parts.compute_ns as f64 + parts.copies_ns as f64));
    let by_slowness = kernels::slowness_ns(&rank.kernels, &usual.kernels);
    let causes = [
        (Cause::Host, extra - on_gpu),
        (Cause::SlowKernels, by_slowness.min(on_gpu)),
        (Cause::MoreWork, on_gpu - by_slowness.max(0.0)),
    ];
    causes.into_iter().find(|(_, time)| *time > CAUSE_PART * extra.abs()).map_or(Cause::Unknown, |(cause, _)| cause)
}
