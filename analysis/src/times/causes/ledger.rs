//! Adds up where all the watched time went.
//!
//! Every rank takes the same time over a span, so it is divided as the punctual ranks spend it. What a late rank does
//! beyond that lies inside their waiting, and is counted there. So a cause's time is about what mending it would gain.

use super::late_ranks::LateRanks;
use super::lines::LineTally;
use super::own_time::OwnTime;
use super::waits::{self, Culprits, Waits};
use crate::times::parts::{Parts, RankSteps};
use crate::times::spans::{Stretch, Tracing};
use crate::times::stragglers::Delay;

/// Nanoseconds of the watched time. They add up to all of it.
pub struct Ledger<'a> {
    pub waits: Waits,
    pub own: OwnTime,
    pub transfer_ns: f64,
    /// Communication that could not be split into waiting and transfer.
    pub unsplit_ns: f64,
    /// The extra time of busy GPUs in the steps of [`LateRanks::untraced_waits`]. It is no part of `own`.
    pub beside_an_idle_rank_ns: f64,
    /// The samples of the punctual ranks.
    pub lines: LineTally<'a>,
}

impl<'a> Ledger<'a> {
    pub fn of(ranks: &'a [RankSteps], stretch: &Stretch, late: &LateRanks, is_traced: bool) -> Ledger<'a> {
        let culprits = late.culprits(stretch);
        let mut ledger = Ledger {
            waits: Waits::default(),
            own: OwnTime::default(),
            transfer_ns: 0.0,
            unsplit_ns: 0.0,
            beside_an_idle_rank_ns: 0.0,
            lines: LineTally::new(ranks),
        };
        for phase in &late.phases {
            let mut shares_of_ranks = vec![Vec::new(); ranks.len()];
            for &span in &phase.places {
                let punctual = culprits[span].punctual(ranks.len());
                let steps = stretch.spans[span].steps as f64;
                ledger.add_waits(&Waits::of(ranks, span, &culprits[span], &punctual), steps);
                let total = |part: fn(&Parts) -> f64| steps * waits::mean(ranks, &punctual, span, part);
                let unsplit_ns = total(|parts| parts.unsplit_ns as f64);
                ledger.unsplit_ns += unsplit_ns;
                ledger.transfer_ns += total(|it| it.exposed_ns.saturating_sub(it.exposed_wait_ns) as f64) - unsplit_ns;
                let share = 1.0 / punctual.len() as f64;
                for rank in punctual {
                    shares_of_ranks[rank].push((span, share));
                    ledger.lines.add(rank, span, share);
                }
            }
            let traced = traced_spans(stretch, phase.phase, is_traced);
            for (rank, shares) in ranks.iter().zip(&shares_of_ranks) {
                ledger.own.add(rank, stretch, shares, &traced);
            }
        }
        ledger.take_untraced_waits_off_compute(&late.untraced_waits.busy, &culprits, ranks.len());
        ledger
    }

    /// Moves the time in which GPUs may have been spinning for an idle rank from compute to `beside_an_idle_rank_ns`.
    /// `busy` has that time for each rank and span, sorted by span. `culprits` has an entry for each span.
    fn take_untraced_waits_off_compute(&mut self, busy: &[Delay], culprits: &[Culprits], rank_count: usize) {
        let mean_ns = |of_one_span: &[Delay]| {
            let punctual = culprits[of_one_span[0].span].punctual(rank_count);
            let counted = of_one_span.iter().filter(|delay| punctual.binary_search(&delay.rank).is_ok());
            counted.map(|delay| delay.lost_ns).sum::<f64>() / punctual.len() as f64
        };
        let all_ns: f64 = busy.chunk_by(|one, next| one.span == next.span).map(mean_ns).sum();
        self.beside_an_idle_rank_ns = all_ns.min(self.own.compute_ns);
        self.own.compute_ns -= self.beside_an_idle_rank_ns;
    }

    fn add_waits(&mut self, waits: &Waits, steps: f64) {
        self.waits.for_pauses_ns += steps * waits.for_pauses_ns;
        self.waits.for_stragglers_ns += steps * waits.for_stragglers_ns;
        self.waits.brief_ns += steps * waits.brief_ns;
        self.waits.for_stages_ns += steps * waits.for_stages_ns;
        self.waits.left_over_ns += steps * waits.left_over_ns;
        self.waits.bound_by_host_ns += steps * waits.bound_by_host_ns;
    }
}

/// The indices of the spans of `phase` that have a trace. The times between steps are not alike, so a trace of one says
/// nothing of another, and they get none.
fn traced_spans(stretch: &Stretch, phase: Option<usize>, is_traced: bool) -> Vec<usize> {
    let has_a_trace = |at: &usize| {
        let span = &stretch.spans[*at];
        is_traced && span.tracing == Tracing::Traced && span.phase.is_some() && span.phase == phase
    };
    (0..stretch.spans.len()).filter(has_a_trace).collect()
}

/// The share of the watched time in which the GPU of `rank` computes, estimated from its trace and its host's samples
/// as for the cause `compute`.
pub fn computing_share(rank: &RankSteps, stretch: &Stretch, late: &LateRanks, is_traced: bool) -> f64 {
    let mut own = OwnTime::default();
    for phase in &late.phases {
        let whole_spans = Vec::from_iter(phase.places.iter().map(|span| (*span, 1.0)));
        own.add(rank, stretch, &whole_spans, &traced_spans(stretch, phase.phase, is_traced));
    }
    own.compute_ns / stretch.time_in(&stretch.watched).max(1) as f64
}
