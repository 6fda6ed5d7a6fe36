//! The stragglers and the ranks with pauses, by their ids and with what is known of why they are late.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangeshim_protocol::KernelName;

use super::delays::{is_on_the_host, lines_of};
use super::late_ranks::{LateRanks, PhaseStragglers};
use super::lines::BlamedLine;
use super::slow_cause::{SlowCause, Standards};
use crate::job::RankId;
use crate::times::parts::RankSteps;
use crate::times::spans::{Stretch, Tracing};
use crate::times::stragglers::SteadyDelay;

/// The lines of at most this many stragglers are looked for, which are the worst.
const MOST_WITH_LINES: usize = 8;

#[derive(Clone, Debug)]
pub struct Straggler {
    pub rank: RankId,
    pub cause: SlowCause,
    /// The time that the rank adds to each step of `phase`. Without a kernel trace this is an upper bound.
    pub cost_ns: u64,
    /// The index of the phase in which it costs most, or `None` for the times between steps.
    pub phase: Option<usize>,
    /// The kernel that takes most of its extra time, if that is on its GPU.
    pub kernel: Option<Arc<KernelName>>,
    /// Where its host spends the extra time, if that is the cause.
    pub lines: Vec<BlamedLine>,
}

/// A rank that held the others up in some steps only.
#[derive(Clone, Debug, PartialEq)]
pub struct RankPauses {
    pub rank: RankId,
    pub times: usize,
    pub longest_ns: u64,
}

/// The stragglers of all phases, the one that costs most time first.
pub fn stragglers(ranks: &[RankSteps], stretch: &Stretch, late: &LateRanks, is_traced: bool) -> Vec<Straggler> {
    let total_ns =
        |phase: &PhaseStragglers, it: &SteadyDelay| (it.cost_ns * stretch.steps_in(&phase.places) as f64) as u64;
    let all = late.phases.iter().flat_map(|phase| phase.stragglers.iter().map(move |it| (phase, it)));
    let mut all = Vec::from_iter(all);
    all.sort_by_cached_key(|(phase, it)| Reverse(total_ns(phase, it)));
    let mut slow = BTreeSet::new();
    all.retain(|(_, it)| slow.insert(it.rank));

    let not_slow = Vec::from_iter((0..ranks.len()).filter(|at| !slow.contains(at)).map(|at| &ranks[at]));
    let traced_span = stretch.studied_span().filter(|span| is_traced && span.tracing == Tracing::Traced);
    let standards = traced_span.and_then(|_| Standards::new(&not_slow, &stretch.studied));
    // Slow kernels come from the GPU itself, so they also explain a busy GPU in a phase that was not traced.
    let slow_kernels_in_the_trace = |rank: usize| {
        let traced_phase = late.phases.iter().find(|it| traced_span.is_some_and(|span| span.phase == it.phase))?;
        let delay = traced_phase.stragglers.iter().find(|it| it.rank == rank)?;
        standards.as_ref()?.cause_of(&ranks[rank], delay.cost_ns).filter(|(cause, _)| *cause == SlowCause::SlowKernels)
    };
    let describe = |(place, (phase, &SteadyDelay { rank, cost_ns })): (usize, (&PhaseStragglers, &SteadyDelay))| {
        let in_the_trace = standards.as_ref().filter(|_| traced_span.is_some_and(|span| span.phase == phase.phase));
        let traced_cause = in_the_trace.and_then(|standards| standards.cause_of(&ranks[rank], cost_ns));
        let delays = phase.delays_of(rank);
        let is_among_the_worst = place < MOST_WITH_LINES;
        let (cause, kernel) = match traced_cause {
            Some((SlowCause::Unknown, None)) | None => {
                let is_its_host = if is_among_the_worst { is_on_the_host(ranks, stretch, &delays) } else { None };
                match is_its_host {
                    Some(true) => (SlowCause::Host, None),
                    Some(false) => slow_kernels_in_the_trace(rank).unwrap_or((SlowCause::Unknown, None)),
                    None => (SlowCause::Unknown, None),
                }
            }
            Some(found) => found,
        };
        let lines = if cause == SlowCause::Host && is_among_the_worst { lines_of(ranks, &delays) } else { Vec::new() };
        Straggler { rank: ranks[rank].rank, cause, cost_ns: cost_ns as u64, phase: phase.phase, kernel, lines }
    };
    all.into_iter().enumerate().map(describe).collect()
}

/// Each rank with pauses, the one with the longest first.
pub fn pauses(ranks: &[RankSteps], late: &LateRanks) -> Vec<RankPauses> {
    let mut by_rank = BTreeMap::<usize, RankPauses>::new();
    for pause in &late.pauses {
        let own =
            by_rank.entry(pause.rank).or_insert(RankPauses { rank: ranks[pause.rank].rank, times: 0, longest_ns: 0 });
        own.times += 1;
        own.longest_ns = own.longest_ns.max(pause.lost_ns as u64);
    }
    let mut all = Vec::from_iter(by_rank.into_values());
    all.sort_by_key(|pauses| Reverse(pauses.longest_ns));
    all
}
