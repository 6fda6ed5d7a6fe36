//! Finds long untraced steps in which ranks may have waited in a kernel that is not known to communicate.
//!
//! The trace has few steps, and misses a rare pause. The hosts' samples still show its shape: one rank's GPU is idle
//! for the step's extra time, and its peers' GPUs are busy for just as long, outside all known communication.
//!
//! ```text
//! rank 0   |=====|==============================|    busy: computing, or spinning in a kernel
//! rank 1                                  |=====|    idle
//! ```
//!
//! Only a trace could tell whether the busy GPUs computed, so their extra time is unknown and nobody is blamed.

use crate::thresholds::{LEAST_PAUSE_SHARE, LEAST_SHARE_OF_PAUSES, LONG_PAUSE_NS, UNTRACED_WAIT_SLACK_SHARE};
use crate::times::parts::RankSteps;
use crate::times::spans::{Stretch, Tracing};
use crate::times::stragglers::{Delay, median_ns};

/// By how much ranks' own time, outside communication, exceeded the usual in long untraced steps that may hide a wait.
#[derive(Default)]
pub struct UntracedWaits {
    /// The delays of the ranks whose GPUs were idle during their extra time.
    pub idle: Vec<Delay>,
    /// The delays of the ranks whose GPUs were busy during their extra time, and so may have been spinning.
    pub busy: Vec<Delay>,
}

/// How a rank spends its own time, outside communication, in a usual step of one phase.
struct UsualStep {
    own_ns: f64,
    idle_ns: f64,
}

impl UsualStep {
    fn of(rank: &RankSteps, stretch: &Stretch, places: &[usize]) -> UsualStep {
        let own_ns_in = |at: &usize| rank.spans[*at].own_on_the_gpu_ns();
        let own_ns = median_ns(places.iter().map(own_ns_in));
        let is_usual = |at: &usize| own_ns_in(at) <= (1.0 + LEAST_PAUSE_SHARE) * own_ns;
        let usual = Vec::from_iter(places.iter().copied().filter(is_usual));
        let sampled_ns = usual.iter().map(|at| stretch.spans[*at].steps as f64 * own_ns_in(at)).sum();
        UsualStep { own_ns, idle_ns: own_ns * rank.samples.count_in(&usual).idle_share(sampled_ns).unwrap_or(0.0) }
    }
}

impl UntracedWaits {
    /// `None` unless such steps cost as much as pauses must to be reported.
    pub fn find(ranks: &[RankSteps], stretch: &Stretch) -> Option<UntracedWaits> {
        let mut all = UntracedWaits::default();
        let mut losses_ns = Vec::new();
        for phase in (0..stretch.phases.len()).map(Some).chain([None]) {
            let places = stretch.watched_in(phase);
            if places.is_empty() {
                continue;
            }
            let usual = Vec::from_iter(ranks.iter().map(|rank| UsualStep::of(rank, stretch, &places)));
            for span in places.into_iter().filter(|at| stretch.spans[*at].tracing != Tracing::Traced) {
                let Some(found) = UntracedWaits::in_span(ranks, stretch, span, &usual) else { continue };
                losses_ns.push(found.busy.iter().map(|delay| delay.lost_ns).fold(0.0, f64::max));
                all.idle.extend(found.idle);
                all.busy.extend(found.busy);
            }
        }
        let least_ns = LEAST_SHARE_OF_PAUSES * stretch.time_in(&stretch.watched) as f64;
        let is_worth_telling =
            losses_ns.iter().sum::<f64>() > least_ns || losses_ns.iter().any(|lost_ns| *lost_ns >= LONG_PAUSE_NS);
        is_worth_telling.then_some(all)
    }

    /// `usual` has the usual step of each of `ranks` in the phase of `span`.
    fn in_span(ranks: &[RankSteps], stretch: &Stretch, span: usize, usual: &[UsualStep]) -> Option<UntracedWaits> {
        let steps = stretch.spans[span].steps as f64;
        let mut found = UntracedWaits::default();
        for (at, (rank, usual)) in ranks.iter().zip(usual).enumerate() {
            let own_ns = steps * rank.spans[span].own_on_the_gpu_ns();
            let extra_ns = own_ns - steps * usual.own_ns;
            // In a step that is less than twice as long, the samples cannot tell the extra time from the usual.
            if extra_ns <= steps * usual.own_ns {
                continue;
            }
            let samples = rank.samples.count_in(&[span]);
            let Some(idle_share) = samples.idle_share(own_ns) else { continue };
            let idle_share_of_the_extra = (idle_share * own_ns - steps * usual.idle_ns) / extra_ns;
            // A host that is in one of Gloo's collectives waits for its peers, which then have real work.
            let awaits_peers = samples.share_of(samples.awaiting_peers as f64) > UNTRACED_WAIT_SLACK_SHARE;
            let delay = Delay { rank: at, span, lost_ns: extra_ns };
            if idle_share_of_the_extra <= UNTRACED_WAIT_SLACK_SHARE {
                found.busy.push(delay);
            } else if idle_share_of_the_extra >= 1.0 - UNTRACED_WAIT_SLACK_SHARE && !awaits_peers {
                found.idle.push(delay);
            }
        }
        let pause_ns = found.idle.iter().map(|delay| delay.lost_ns).reduce(f64::max)?;
        found.busy.retain(|delay| (delay.lost_ns - pause_ns).abs() <= UNTRACED_WAIT_SLACK_SHARE * pause_ns);
        (!found.busy.is_empty()).then_some(found)
    }
}
