//! How long the steps of each phase take, and what share of the watched time that is.

use rangeshim_protocol::Op;

use crate::times::host_lines::Purpose;
use crate::times::parts::RankSteps;
use crate::times::spans::Stretch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PhaseKind {
    Training,
    Evaluation,
    Generation,
    Other,
}

#[derive(Clone, Debug)]
pub struct PhaseTimes {
    /// The phase's index in the stretch, by which a straggler names it.
    pub index: usize,
    pub kind: PhaseKind,
    /// The op and the size of the launch that ends each step.
    pub marker: (Op, u64),
    /// How many NCCL launches a step has on the rank that defines the steps.
    pub launches: usize,
    pub share: f64,
    pub count: u64,
    pub median_ns: u64,
    pub p99_ns: u64,
}

/// The phases that have watched steps, the one that takes most time first. `leader` defines the steps.
pub fn of(stretch: &Stretch, leader: Option<&RankSteps>) -> Vec<PhaseTimes> {
    let watched_ns = stretch.time_in(&stretch.watched).max(1) as f64;
    let mut all = Vec::new();
    for (index, phase) in stretch.phases.iter().enumerate() {
        let places = stretch.watched_in(Some(index));
        let mut times = Vec::from_iter(places.iter().map(|at| stretch.spans[*at].step_ns()));
        times.sort_unstable();
        let Some(last) = times.len().checked_sub(1) else { continue };
        let moments = || leader.iter().flat_map(|rank| places.iter().flat_map(|at| rank.samples.in_span(*at)));
        let is_mostly = |purpose| 2 * moments().filter(|it| it.purpose == Some(purpose)).count() > moments().count();
        let kind = if phase.trains && !is_mostly(Purpose::Evaluation) {
            PhaseKind::Training
        } else if is_mostly(Purpose::Evaluation) {
            PhaseKind::Evaluation
        } else if is_mostly(Purpose::Generation) {
            PhaseKind::Generation
        } else {
            PhaseKind::Other
        };
        all.push(PhaseTimes {
            index,
            kind,
            marker: phase.marker,
            launches: phase.launches,
            share: stretch.time_in(&places) as f64 / watched_ns,
            count: stretch.steps_in(&places),
            median_ns: times[last / 2],
            p99_ns: times[(last * 99).div_ceil(100)],
        });
    }
    all.sort_by(|one, other| other.share.total_cmp(&one.share));
    all
}
