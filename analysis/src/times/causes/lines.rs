//! Finds the lines at which hosts were while their GPUs were idle, or while others waited for them.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use rangeshim_protocol::Site;

use crate::thresholds::{LEAST_LINE_SHARE, MOST_LAUNCHING_IN_A_STALL};
use crate::times::host_lines::HostLine;
use crate::times::host_samples::{INTERVAL_NS, SampledMoment};
use crate::times::parts::RankSteps;

const MOST_LINES: usize = 5;

#[derive(Clone, Debug)]
pub struct BlamedLine {
    /// The line of the job's code. It names a line inside a package that it calls (`inside`) only if most of the blamed
    /// time was at that one.
    pub line: HostLine,
    /// The line's share of the sampled time of its cause.
    pub share: f64,
    /// Whether the host launches next to nothing there, as when it sleeps, reads or waits.
    pub is_a_stall: bool,
}

/// Weighted counts of the samples at one line.
#[derive(Clone, Copy, Default)]
struct LineCounts {
    all: f64,
    with_an_idle_gpu: f64,
    launching: f64,
}

impl AddAssign for LineCounts {
    fn add_assign(&mut self, other: LineCounts) {
        self.all += other.all;
        self.with_an_idle_gpu += other.with_an_idle_gpu;
        self.launching += other.launching;
    }
}

/// Counts the samples at each line of each rank.
pub struct LineTally<'a> {
    ranks: &'a [RankSteps],
    /// The counts of samples, indexed by the rank's place in `ranks` and then by the line's place in that rank's lines.
    counts: Vec<Vec<LineCounts>>,
}

impl<'a> LineTally<'a> {
    pub fn new(ranks: &'a [RankSteps]) -> LineTally<'a> {
        LineTally { ranks, counts: vec![Vec::new(); ranks.len()] }
    }

    /// Counts the samples of the rank at the index `rank` in one span, each with this `weight`. A negative weight takes
    /// off what a punctual rank does too.
    pub fn add(&mut self, rank: usize, span: usize, weight: f64) {
        self.add_at(|moment| moment.line, rank, span, weight);
    }

    /// Like [`LineTally::add`], but counts each sample at the line that `line_of` gives.
    pub fn add_at(&mut self, line_of: fn(&SampledMoment) -> Option<u32>, rank: usize, span: usize, weight: f64) {
        let samples = &self.ranks[rank].samples;
        let counts = &mut self.counts[rank];
        counts.resize(samples.lines.len(), LineCounts::default());
        let weight_if = |holds: bool| if holds { weight } else { 0.0 };
        for moment in samples.in_span(span) {
            if let Some(line) = line_of(moment) {
                counts[line as usize] += LineCounts {
                    all: weight,
                    with_an_idle_gpu: weight_if(moment.is_idle == Some(true)),
                    launching: weight_if(moment.is_launching),
                };
            }
        }
    }

    /// The lines with most samples of an idle GPU, most first. If no sample has found one idle, as in a job so short
    /// that all its steps were traced, all samples count.
    pub fn finish(self) -> Vec<BlamedLine> {
        let has_idle_samples = self.counts.iter().flatten().any(|counts| counts.with_an_idle_gpu > 0.0);
        self.blamed(|counts| if has_idle_samples { counts.with_an_idle_gpu } else { counts.all }, 0.0)
    }

    /// The lines with most samples, whatever the GPU did, with their shares of `time_ns`.
    pub fn finish_as_shares_of(self, time_ns: f64) -> Vec<BlamedLine> {
        self.blamed(|counts| counts.all, time_ns / INTERVAL_NS)
    }

    /// The lines with most `blame`. Their shares are of the blame of all lines, or of `least_of_all` if that is more.
    fn blamed(self, blame: impl Fn(&LineCounts) -> f64, least_of_all: f64) -> Vec<BlamedLine> {
        let mut by_line = BTreeMap::<&HostLine, LineCounts>::new();
        for (rank, counts) in self.ranks.iter().zip(&self.counts) {
            for (line, counts) in rank.samples.lines.iter().zip(counts) {
                *by_line.entry(line).or_default() += *counts;
            }
        }
        by_line.retain(|_, counts| blame(counts) > 0.0);
        let all = by_line.values().map(&blame).sum::<f64>().max(least_of_all);
        // A comprehension is a function of its own on the same line. Only a native site is told by its function.
        let mut by_site = BTreeMap::<_, Vec<(&HostLine, LineCounts)>>::new();
        for (line, counts) in by_line {
            let Site { file, line: number, function, .. } = &line.site;
            by_site.entry((file, number.ok_or(function), line.data_loader)).or_default().push((line, counts));
        }
        let blamed = |lines: Vec<(&HostLine, LineCounts)>| {
            let mut sum = LineCounts::default();
            lines.iter().for_each(|(_, counts)| sum += *counts);
            let (line, most) = lines.into_iter().max_by(|one, other| blame(&one.1).total_cmp(&blame(&other.1)))?;
            let inside = line.inside.clone().filter(|_| 2.0 * blame(&most) > blame(&sum));
            let is_a_stall = sum.launching < MOST_LAUNCHING_IN_A_STALL * sum.all;
            Some(BlamedLine { line: HostLine { inside, ..line.clone() }, share: blame(&sum) / all, is_a_stall })
        };
        let mut lines = Vec::from_iter(by_site.into_values().filter_map(blamed));
        lines.retain(|line| line.share >= LEAST_LINE_SHARE);
        lines.sort_by(|one, other| other.share.total_cmp(&one.share));
        lines.truncate(MOST_LINES);
        lines
    }
}
