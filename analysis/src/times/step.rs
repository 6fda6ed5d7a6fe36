//! Where a step's time goes. The field names are keys of `--format json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rangeshim_protocol::Call;
use rangeshim_protocol::times::LaunchKind;
use rangeshim_protocol::trace::Window;
use rangeshim_timeline::series::SizeClass;
use serde::Serialize;

use super::flags::TimingFlag;
use super::step_selectors::Selectors;
use super::timings::{Bandwidth, Timing};
use crate::analysis::facts::{CallFacts, SizeRange};
use crate::analysis::times::overview::Steps;
use crate::analysis::times::parts::{Parts, RankSteps, Slice};
use crate::base::shell;

const OVERLAPS_KEPT: usize = 20;

#[derive(Serialize)]
pub struct Step {
    /// The mean of the `steps` traced steps that are nearest to the median, as all its figures are.
    pub time_ns: u64,
    pub steps: u64,
    /// Whether it had repeated for long enough to be sure.
    pub settled: bool,
    pub world: Option<usize>,
    pub ranks: Vec<RankStep>,
    /// Most exposed first.
    pub series: Vec<Series>,
    /// The kernels that take most time, of those that were seen both beside NCCL and alone.
    pub overlap: Vec<Overlap>,
    /// Of the step in the pictures.
    #[serde(skip)]
    pub pictured_ns: u64,
}

#[derive(Serialize)]
pub struct RankStep {
    pub rank: u32,
    #[serde(flatten)]
    pub parts: Parts,
    #[serde(skip)]
    pub picture: Vec<Slice>,
}

/// One series, in all the groups that make it alike. What is no time is of the group in which it is most exposed.
#[derive(Serialize)]
pub struct Series {
    pub label: String,
    #[serde(skip)]
    pub subject: String,
    pub op: Option<&'static str>,
    #[serde(flatten)]
    pub sizes: SizeRange,
    pub members: String,
    pub groups: usize,
    #[serde(flatten)]
    pub facts: CallFacts,
    /// Launches on one of its ranks.
    pub per_step: u64,
    /// Means over all ranks, so that the series add up to the mean rank's.
    pub exposed_ns: u64,
    pub exposed_wait_ns: u64,
    pub hidden_ns: u64,
    pub transfer_ns: Option<u64>,
    #[serde(flatten)]
    pub bandwidth: Bandwidth,
    pub flags: Vec<TimingFlag>,
    /// It picks one of the calls, on `rank`.
    pub selector: String,
    pub rank: u32,
}

#[derive(Serialize)]
pub struct Overlap {
    pub kernel: String,
    #[serde(skip)]
    pub short_name: String,
    /// The size of its grid.
    pub blocks: u64,
    /// Of one launch.
    pub alone_ns: u64,
    pub beside_ns: u64,
    /// For the mean rank in a step: all its time, and by how much less that would be if it always ran alone.
    pub total_ns: u64,
    pub cost_ns: i64,
}

impl Step {
    pub fn new(
        window: &Window,
        world: Option<usize>,
        steps: &Steps,
        ranks: Vec<RankSteps>,
        series: Vec<Series>,
    ) -> Step {
        let typical = || steps.typical.iter().map(|at| &steps.spans[*at]);
        Step {
            time_ns: typical().map(|span| span.step_ns() / steps.typical.len() as u64).sum(),
            steps: typical().map(|span| span.steps).sum(),
            settled: window.is_settled,
            world,
            series,
            overlap: overlaps(&ranks),
            pictured_ns: steps.spans[steps.typical[0]].step_ns(),
            ranks: ranks
                .into_iter()
                .map(|it| RankStep { rank: it.rank, parts: it.typical, picture: it.picture })
                .collect(),
        }
    }

    pub fn mean(&self) -> Parts {
        Parts::mean(self.ranks.iter().map(|rank| rank.parts))
    }
}

/// The series that have a part in the step of so many `ranks`.
pub fn series(timings: &[Timing], ranks: usize, selectors: &mut Selectors) -> Vec<Series> {
    let mut alike = BTreeMap::<_, Vec<&Timing>>::new();
    for timing in timings.iter().filter(|timing| timing.share != Parts::default()) {
        let (kind, sizes) = &timing.id;
        let sizes = if let SizeClass::Assorted(band) = *sizes { SizeClass::Varying(band) } else { *sizes };
        let kind = LaunchKind { call: Call { comm: timing.comm, peer: None, ..kind.call }, comm_id: 0, ..kind.clone() };
        alike.entry((kind, sizes)).or_default().push(timing);
    }
    let mut all: Vec<_> =
        alike.into_values().filter_map(|timings| Series::of(&timings, ranks as u64, selectors)).collect();
    all.sort_by_key(|series| Reverse((series.exposed_ns, series.hidden_ns)));
    all
}

impl Series {
    fn of(timings: &[&Timing], ranks: u64, selectors: &mut Selectors) -> Option<Series> {
        let worst = timings.iter().max_by_key(|timing| timing.share.exposed_ns)?;
        let (mut sum, mut facts, mut sizes) = (Parts::default(), worst.facts.clone(), worst.sizes);
        for timing in timings {
            sum += timing.share;
            facts.merge(timing.facts.clone());
            sizes.widen(timing.sizes);
        }
        let Parts { exposed_ns, exposed_wait_ns, hidden_ns, .. } = sum.over(ranks);
        let per_step = worst.share.launches.div_ceil(worst.ranks.len() as u64);
        let groups = timings.iter().map(|timing| timing.id.0.comm_id).collect::<std::collections::BTreeSet<_>>();
        // One series of sends has a timing for each peer.
        let peer = worst.peer.filter(|_| timings.iter().all(|timing| timing.peer == worst.peer));
        let kind = LaunchKind { call: Call { comm: worst.comm, peer, ..worst.id.0.call }, ..worst.id.0.clone() };
        Some(Series {
            label: super::timings::label(&kind, sizes.text()),
            subject: super::timings::subject(&kind, sizes),
            op: worst.op,
            sizes,
            members: worst.members.clone(),
            groups: groups.len(),
            facts,
            per_step,
            exposed_ns,
            exposed_wait_ns,
            hidden_ns,
            transfer_ns: worst.transfer_ns,
            bandwidth: worst.bandwidth,
            flags: worst.flags.clone(),
            selector: selectors.of(worst, per_step).to_string(),
            rank: worst.ranks[0].rank,
        })
    }

    /// The shell line that profiles it in `job`.
    pub fn command(&self, job: &[Vec<u8>]) -> String {
        let job = Vec::from_iter(job.iter().map(|word| shell::quote(word))).join(" ");
        let ranks = if self.rank == 0 { String::new() } else { format!(" --ranks {}", self.rank) };
        format!("rangeshim counters --select {}{ranks} -- {}", self.selector, if job.is_empty() { "JOB" } else { &job })
    }
}

fn overlaps(ranks: &[RankSteps]) -> Vec<Overlap> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for kernel in ranks.iter().flat_map(|rank| &rank.kernels.detailed) {
        if let Some((alone, beside)) = kernel.alone.zip(kernel.beside) {
            alike.entry(kernel.key()).or_default().push((kernel, alone.median_ns as f64, beside));
        }
    }
    let mut all = Vec::new();
    for seen in alike.into_values() {
        let launches: f64 = seen.iter().map(|(.., beside)| beside.launches).sum();
        let alone: f64 = seen.iter().map(|(_, alone_ns, beside)| alone_ns * beside.launches).sum();
        let beside: f64 = seen.iter().map(|(.., beside)| beside.median_ns as f64 * beside.launches).sum();
        all.push(Overlap {
            kernel: seen[0].0.name.demangled.clone(),
            short_name: seen[0].0.name.short().into(),
            blocks: seen[0].0.blocks,
            alone_ns: (alone / launches) as u64,
            beside_ns: (beside / launches) as u64,
            total_ns: (seen.iter().map(|(kernel, ..)| kernel.total_ns).sum::<f64>() / ranks.len() as f64) as u64,
            cost_ns: ((beside - alone) / ranks.len() as f64) as i64,
        });
    }
    all.sort_by_key(|overlap| Reverse(overlap.total_ns));
    all.truncate(OVERLAPS_KEPT);
    all
}
