//! How long the steps of each phase take, and what share of the watched time that is.

use std::collections::BTreeMap;

use rangeshim_protocol::{Op, Site};

use crate::thresholds::FEWEST_STEPS;
use crate::times::host_lines::Purpose;
use crate::times::parts::RankSteps;
use crate::times::phases::serving::Launching;
use crate::times::spans::{ServedSteps, Stretch, Tracing};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PhaseKind {
    Training,
    Evaluation,
    Generation,
    /// A server's steps that replay one graph.
    Graph,
    /// A server's steps that are launched eagerly or in pieces.
    Prompts,
    /// A server captures a graph after its start-up.
    Capture,
    Other,
}

/// The graph that a server replays in each step of a phase.
#[derive(Clone, Debug)]
pub struct GraphPhase {
    /// The sizes of its calls added up, if all are known.
    pub size: Option<u64>,
    /// Where its first call was captured.
    pub site: Option<Site>,
    /// Counts the graphs of this size from 1, in the order of their first replays.
    pub number: usize,
}

#[derive(Clone, Debug)]
pub struct PhaseTimes {
    /// The phase's index in the stretch, by which a straggler names it. All graphs of a server have the same.
    pub index: usize,
    /// The index of this phase's kind of step in `Stretch::served`. It is `None` unless the job is a server.
    pub(crate) step_kind: Option<usize>,
    pub kind: PhaseKind,
    /// The op and the size of the launch that ends each step.
    pub marker: (Op, u64),
    /// How many timed launches a step has on the rank that defines the steps.
    pub launches: usize,
    pub share: f64,
    /// How many communicating calls one step makes, inside graphs and outside. It is `None` unless the job is a server.
    pub calls: Option<usize>,
    pub graph: Option<GraphPhase>,
    /// How many steps `share` is of.
    pub watched_count: u64,
    /// The same, but for a server it also has the steps that tracing has disturbed, and so is the count in its own log.
    pub count: u64,
    pub median_ns: u64,
    pub p99_ns: u64,
}

/// The phases that have watched steps, the one that takes most time first. `leader` defines the steps.
pub fn of(stretch: &Stretch, leader: Option<&RankSteps>) -> Vec<PhaseTimes> {
    let mut all = if stretch.is_of_a_server() { of_a_server(stretch) } else { of_a_pattern(stretch, leader) };
    all.sort_by(|one, other| other.share.total_cmp(&one.share));
    all
}

/// The median and the 99th percentile.
fn median_and_tail(times: impl Iterator<Item = u64>) -> Option<(u64, u64)> {
    let mut times = Vec::from_iter(times);
    times.sort_unstable();
    let last = times.len().checked_sub(1)?;
    Some((times[last / 2], times[(last * 99).div_ceil(100)]))
}

fn of_a_server(stretch: &Stretch) -> Vec<PhaseTimes> {
    let watched_ns = stretch.time_in(&stretch.watched).max(1) as f64;
    let watches_traced_steps = stretch.watched.iter().any(|at| stretch.spans[*at].tracing == Tracing::Traced);
    let is_watched = |tracing| tracing == Tracing::Untraced || (tracing == Tracing::Traced && watches_traced_steps);
    let mut graphs_by_size = BTreeMap::<_, usize>::new();
    let phase = |(step_kind, ServedSteps { kind, phase, steps }): (usize, &ServedSteps)| {
        let watched =
            Vec::from_iter(steps.iter().filter(|(_, tracing)| is_watched(*tracing)).map(|(time_ns, _)| *time_ns));
        // A rare graph may have been replayed only while the job was traced, which is better than no time at all.
        let (median_ns, p99_ns) = match watched.len() {
            count if count >= FEWEST_STEPS || 2 * count >= steps.len() => median_and_tail(watched.iter().copied())?,
            _ => median_and_tail(steps.iter().map(|(time_ns, _)| *time_ns))?,
        };
        let (phase_kind, graph) = match kind.launching {
            Launching::Graph(_) => {
                let number = graphs_by_size.entry(kind.size).or_default();
                *number += 1;
                (PhaseKind::Graph, Some(GraphPhase { size: kind.size, site: kind.site.clone(), number: *number }))
            }
            Launching::Prompts => (PhaseKind::Prompts, None),
            Launching::Capture => (PhaseKind::Capture, None),
        };
        Some(PhaseTimes {
            index: *phase,
            step_kind: Some(step_kind),
            kind: phase_kind,
            marker: kind.marker,
            launches: kind.launches,
            share: watched.iter().map(|time_ns| *time_ns as f64 / watched_ns).fold(0.0, |sum, share| sum + share),
            calls: Some(kind.calls),
            graph,
            watched_count: watched.len() as u64,
            count: steps.len() as u64,
            median_ns,
            p99_ns,
        })
    };
    stretch.served.iter().enumerate().filter_map(phase).collect()
}

fn of_a_pattern(stretch: &Stretch, leader: Option<&RankSteps>) -> Vec<PhaseTimes> {
    let watched_ns = stretch.time_in(&stretch.watched).max(1) as f64;
    let mut all = Vec::new();
    for (index, phase) in stretch.phases.iter().enumerate() {
        let places = stretch.watched_in(Some(index));
        let times = places.iter().map(|at| stretch.spans[*at].step_ns());
        let Some((median_ns, p99_ns)) = median_and_tail(times) else { continue };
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
            step_kind: None,
            kind,
            marker: phase.marker,
            launches: phase.launches,
            share: stretch.time_in(&places) as f64 / watched_ns,
            calls: None,
            graph: None,
            watched_count: stretch.steps_in(&places),
            count: stretch.steps_in(&places),
            median_ns,
            p99_ns,
        });
    }
    all
}
