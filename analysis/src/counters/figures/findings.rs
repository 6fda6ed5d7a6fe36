//! Findings: the few conclusions that the numbers derived from a collective's counters are enough to support.

use rangeshim_protocol::Choice;

use super::figure::{Figure, FigureSubject, Unit, value};
use super::routes;
pub use super::rule::{Evidence, Finding, MedianPass, Rule, Seen};
use crate::thresholds::*;

/// The conclusions that the derived numbers in `figures` and the `evidence` support, the most important first.
pub fn of(figures: &[Figure], evidence: &Evidence) -> Vec<Finding> {
    let routes = routes::of(figures, evidence);
    let is_gpu_to_gpu = routes.iter().any(|route| route.rule == Rule::GpuToGpu);
    let overhead = value(figures, &FigureSubject::NvlinkOverhead, Unit::PercentOfData)
        .filter(|percent| is_gpu_to_gpu && *percent >= HIGH_NVLINK_OVERHEAD_PERCENT);
    let is_ll128 = |choice: &Choice| choice.protocol() == Some("LL128");
    let of_waiting = [
        mostly_waited(evidence).map(|seen| Finding { rule: Rule::MostlyWaited, seen }),
        evidence.late_peer.map(|peer| Finding { rule: Rule::LatePeer, seen: Seen::LatePeer(peer) }),
    ];
    let others = [
        always_chosen(evidence, Choice::has_ll_flags).map(|seen| Finding { rule: Rule::LlFlags, seen }),
        always_chosen(evidence, is_ll128).map(|seen| Finding { rule: Rule::Ll128Flags, seen }),
        overhead.map(|percent| Finding { rule: Rule::NvlinkOverhead, seen: Seen::Overhead { percent } }),
        too_small(evidence).map(|seen| Finding { rule: Rule::TooSmall, seen }),
        near_peak(figures, evidence).map(|seen| Finding { rule: Rule::NearPeak, seen }),
    ];
    of_waiting.into_iter().flatten().chain(routes).chain(others.into_iter().flatten()).collect()
}

fn mostly_waited(evidence: &Evidence) -> Option<Seen> {
    let waiting = evidence.waiting_pass.filter(|pass| pass.wait_ns > pass.time_ns / 2).map(Seen::Waiting);
    waiting.or(evidence.waited_for_turns.then_some(Seen::Turns))
}

/// `Some` if NCCL's choice is known, and `fits` in every pass of counter collection.
fn always_chosen(evidence: &Evidence, fits: fn(&Choice) -> bool) -> Option<Seen> {
    let first = evidence.choices.first()?;
    let name = first.protocol().unwrap_or(first.algorithm());
    evidence.choices.iter().copied().all(fits).then(|| Seen::Protocol(name.into()))
}

/// `Some` if even the largest instance of this recurring call moves too little to be bound by bandwidth. It holds the
/// most bytes that a rank sends. `None` if the call is larger, or if what it sends is not known.
fn too_small(evidence: &Evidence) -> Option<Seen> {
    let (_, greatest_payload) = evidence.payloads?;
    // `sent_per_byte` is NCCL's bus bandwidth factor, such as 2(n-1)/n for an all-reduce on n ranks.
    let most_sent = greatest_payload as f64 * evidence.sent_per_byte?;
    // `received` is set only for an uneven all-to-all, which can receive far more than it sends.
    let most_moved = most_sent.max(evidence.received.unwrap_or(0) as f64);
    (most_moved <= LATENCY_BOUND_BYTES).then_some(Seen::SendsAtMost { bytes: most_sent as u64 })
}

/// `Some` if the data path that comes closest to its peak bandwidth reaches [`NEAR_PEAK_PERCENT`] of that peak.
fn near_peak(figures: &[Figure], evidence: &Evidence) -> Option<Seen> {
    let is_its_own = |figure: &Figure| matches!(figure.subject, FigureSubject::Path(path) if evidence.may_go_by(path));
    let shares_of_peaks = figures.iter().filter(|figure| figure.unit == Unit::PercentOfPeak && is_its_own(figure));
    let known = shares_of_peaks.filter_map(|figure| Some((&figure.subject, figure.value?)));
    let (subject, percent_of_peak) = known.max_by(|(_, one), (_, other)| one.total_cmp(other))?;
    (percent_of_peak >= NEAR_PEAK_PERCENT).then(|| Seen::Fullest { subject: subject.clone(), percent_of_peak })
}
