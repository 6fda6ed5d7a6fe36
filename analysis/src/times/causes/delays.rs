//! What late ranks did during their delays, beside what quick ranks did meanwhile.

use std::collections::BTreeMap;

use rangeshim_protocol::Site;

use super::lines::{BlamedLine, LineTally};
use crate::thresholds::{CAUSE_SHARE, QUICK_RANKS_PART};
use crate::times::host_samples::SampleCounts;
use crate::times::parts::RankSteps;
use crate::times::spans::Stretch;
use crate::times::stragglers::Delay;

/// The lines at which the late ranks of `delays` spent more time than quick ranks did meanwhile.
pub fn lines_of(ranks: &[RankSteps], delays: &[Delay]) -> Vec<BlamedLine> {
    let mut tally = LineTally::new(ranks);
    for &Delay { rank, span, .. } in delays {
        tally.add(rank, span, 1.0);
        tally.add(quick_rank(ranks, span), span, -1.0);
    }
    tally.finish()
}

/// The lines that the late ranks of `pauses` run only in those, as when one rank evaluates the model by itself.
///
/// A host whose GPU is at work waits for it at some usual line, which is not to blame. So only lines that the ranks do
/// not run in their usual steps count, and only if they fill half of the pauses.
pub fn lines_only_in(ranks: &[RankSteps], pauses: &[Delay]) -> Vec<BlamedLine> {
    let mut tally = LineTally::new(ranks);
    for &Delay { rank, span, .. } in pauses {
        tally.add_at(|moment| moment.occasional_line, rank, span, 1.0);
        tally.add_at(|moment| moment.occasional_line, quick_rank(ranks, span), span, -1.0);
    }
    let lines = tally.finish_as_shares_of(pauses.iter().map(|pause| pause.lost_ns).sum());
    if lines.iter().map(|line| line.share).sum::<f64>() >= 0.5 { lines } else { Vec::new() }
}

/// The line at which the late ranks of `delays` lose most time, unless their GPUs are at work meanwhile.
pub fn main_line(ranks: &[RankSteps], stretch: &Stretch, delays: &[Delay]) -> Option<Site> {
    let is_on_the_gpu = is_on_the_host(ranks, stretch, delays) == Some(false);
    lines_of(ranks, delays).into_iter().next().filter(|_| !is_on_the_gpu).map(|blamed| blamed.line.site)
}

/// The index of the rank that a late one is compared with in a span: the one a quarter of the way from the quickest.
fn quick_rank(ranks: &[RankSteps], span: usize) -> usize {
    let mut by_time = Vec::from_iter(ranks.iter().map(|rank| rank.spans[span].own_ns() as u64).zip(0..));
    by_time.select_nth_unstable((ranks.len() - 1) / QUICK_RANKS_PART).1.1
}

/// How much longer the late rank of `delay` spends by itself in its span than a quick rank does.
pub fn excess_ns(ranks: &[RankSteps], stretch: &Stretch, &Delay { rank, span, .. }: &Delay) -> f64 {
    let more_ns = ranks[rank].spans[span].own_ns() - ranks[quick_rank(ranks, span)].spans[span].own_ns();
    more_ns * stretch.spans[span].steps as f64
}

/// Whether the late ranks of `delays` spent most of their extra time with idle GPUs, by the samples of their hosts.
/// `None` if the samples cannot tell.
pub fn is_on_the_host(ranks: &[RankSteps], stretch: &Stretch, delays: &[Delay]) -> Option<bool> {
    let mut late = SampledTime::default();
    let mut quick = SampledTime::default();
    let mut quick_ranks = BTreeMap::new();
    for &Delay { rank, span, .. } in delays {
        late.add(&ranks[rank], stretch, span);
        quick.add(&ranks[*quick_ranks.entry(span).or_insert_with(|| quick_rank(ranks, span))], stretch, span);
    }
    let late_idle_ns = late.own_ns * late.counts.idle_share(late.own_ns)?;
    // A quick rank that mostly waits has few samples in its own time, and little of that time to be idle in.
    let quick_idle_ns = quick.own_ns * quick.counts.idle_share(quick.own_ns).unwrap_or(1.0);
    Some(late_idle_ns - quick_idle_ns > CAUSE_SHARE * (late.own_ns - quick.own_ns))
}

/// The time that some ranks spent by themselves in some spans, and the samples of it.
#[derive(Default)]
struct SampledTime {
    own_ns: f64,
    counts: SampleCounts,
}

impl SampledTime {
    fn add(&mut self, rank: &RankSteps, stretch: &Stretch, span: usize) {
        self.own_ns += rank.spans[span].own_on_the_gpu_ns() * stretch.spans[span].steps as f64;
        self.counts += rank.samples.count_in(&[span]);
    }
}
