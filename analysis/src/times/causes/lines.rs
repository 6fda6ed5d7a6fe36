//! Finds the lines at which hosts were while their GPUs were idle.

use std::collections::BTreeMap;

use rangeshim_protocol::Site;

use crate::thresholds::LEAST_LINE_SHARE;
use crate::times::host_lines::{DataLoaderUse, HostLine};
use crate::times::parts::RankSteps;

const MOST_LINES: usize = 5;

#[derive(Clone, Debug)]
pub struct BlamedLine {
    /// Its `inside` is set only if most of its time was at that one inner line.
    pub line: HostLine,
    /// The line's share of the sampled time of its cause.
    pub share: f64,
}

/// Counts the samples at each line of each rank.
pub struct LineTally<'a> {
    ranks: &'a [RankSteps],
    /// For each rank and each of its lines, the samples in which its GPU was idle, and all samples.
    counts: Vec<Vec<[f64; 2]>>,
}

impl<'a> LineTally<'a> {
    pub fn new(ranks: &'a [RankSteps]) -> LineTally<'a> {
        LineTally { ranks, counts: vec![Vec::new(); ranks.len()] }
    }

    /// Counts the samples of the rank at the index `rank` in one span, each with this `weight`. A negative weight takes
    /// off what a punctual rank does too.
    pub fn add(&mut self, rank: usize, span: usize, weight: f64) {
        let samples = &self.ranks[rank].samples;
        let counts = &mut self.counts[rank];
        counts.resize(samples.lines.len(), [0.0; 2]);
        for moment in samples.in_span(span) {
            if let Some(line) = moment.line {
                let [idle, all] = &mut counts[line as usize];
                *idle += if moment.is_idle == Some(true) { weight } else { 0.0 };
                *all += weight;
            }
        }
    }

    /// The lines with most samples of an idle GPU, most first. If no sample has found one idle, as in a job so short
    /// that all its steps were traced, all samples count.
    pub fn finish(self) -> Vec<BlamedLine> {
        let has_idle_samples = self.counts.iter().flatten().any(|[idle, _]| *idle > 0.0);
        let mut by_line = BTreeMap::<&HostLine, f64>::new();
        for (rank, counts) in self.ranks.iter().zip(&self.counts) {
            for (line, [idle, all]) in rank.samples.lines.iter().zip(counts) {
                *by_line.entry(line).or_default() += if has_idle_samples { idle } else { all };
            }
        }
        by_line.retain(|_, count| *count > 0.0);
        let all: f64 = by_line.values().sum();
        let mut by_site = BTreeMap::<(&Site, Option<DataLoaderUse>), Vec<(&HostLine, f64)>>::new();
        for (line, count) in by_line {
            by_site.entry((&line.site, line.data_loader)).or_default().push((line, count));
        }
        let blamed = |lines: Vec<(&HostLine, f64)>| {
            let count: f64 = lines.iter().map(|(_, count)| count).sum();
            let inside = lines.iter().find(|(_, own)| 2.0 * own > count).and_then(|(line, _)| line.inside.clone());
            BlamedLine { line: HostLine { inside, ..lines[0].0.clone() }, share: count / all }
        };
        let mut lines = Vec::from_iter(by_site.into_values().map(blamed).filter(|it| it.share >= LEAST_LINE_SHARE));
        lines.sort_by(|one, other| other.share.total_cmp(&one.share));
        lines.truncate(MOST_LINES);
        lines
    }
}
