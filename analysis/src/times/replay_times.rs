//! Measures one rank's replays of CUDA graphs in each span: their length outside the trace, and their insides within
//! it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use rangeshim_protocol::times::{POLL_INTERVAL, Sample};

use super::cover::Cover;
use super::host_samples::RankSamples;
use super::overview::Overview;
use super::spans::{Stretch, Tracing};
use super::timed::{Activity, Timed};
use crate::lateness::Noise;
use crate::thresholds::TURNS_IN_ONE_WAIT;

/// What one rank's graphs did in each span. It is empty for a rank that replays none.
#[derive(Default)]
pub struct RankReplays {
    /// The communicator of the first call in the graphs that take most of the rank's time. Ranks that have the same
    /// replay together.
    pub comm_id: u64,
    /// Whether that call is a send or a receive, as in a pipeline.
    pub is_a_stage: bool,
    /// Punctual ranks keep each other waiting for up to this long.
    pub brief_ns: f64,
    /// The time that each span's mean step spent in graph replays that were timed whole, by the span's index.
    pub whole_ns: Vec<f64>,
    /// The insides of the replays in each traced span, by the span's index.
    pub traced: BTreeMap<usize, Inside>,
}

#[derive(Clone, Copy, Default)]
pub struct Inside {
    pub compute_ns: f64,
    /// Transfers and waits count only while nothing computes.
    pub transfer_ns: f64,
    pub wait_ns: f64,
    pub brief_wait_ns: f64,
    pub calls: u64,
}

/// What the graphs of the rank `timed` did in `stretch`. Marks those of its `samples` that fall in whole replays.
/// `activity` is its trace, and its GPU is time-sliced with `other_processes`.
pub fn measure(
    samples: &mut RankSamples,
    timed: &Timed,
    activity: Option<&Activity>,
    overview: &Overview,
    stretch: &Stretch,
    other_processes: usize,
) -> Option<RankReplays> {
    let replays = timed.samples.iter().chain(&timed.split_replays).filter(|sample| timed.kind_of(sample).graph);
    let mut by_communicator = BTreeMap::new();
    for (replay, kind) in replays.map(|sample| (sample, timed.kind_of(sample))) {
        by_communicator.entry(kind.comm_id).or_insert((kind, 0.0)).1 += replay.time as f64;
    }
    let (usual, _) = by_communicator.into_values().max_by(|one, other| one.1.total_cmp(&other.1))?;
    let zero = overview.zero_of(timed);
    let by_own_clock = |during: &Range<i64>| during.start.saturating_sub(zero)..during.end.saturating_sub(zero);
    let is_whole = |it: &&Sample| timed.kind_of(it).graph && (activity.is_none() || it.launch().is_none());
    let whole = Cover::of(timed.samples.iter().filter(is_whole).map(|sample| sample.start..sample.end()));
    samples.mark_replays(|time| whole.contains(time));

    let noise = Noise { negligible_ns: 0.0, turns: TURNS_IN_ONE_WAIT * other_processes as f64 };
    let polling_error_ns = if usual.polled { 2.0 * POLL_INTERVAL.as_nanos() as f64 } else { 0.0 };
    let traced_spans = stretch.spans.iter().enumerate().filter(|(_, span)| span.tracing == Tracing::Traced);
    let traced_spans = traced_spans.map(|(at, span)| (at, by_own_clock(&span.during)));
    let whole_ns = stretch.spans.iter().map(|span| (whole.within(&by_own_clock(&span.during)) / span.steps) as f64);
    Some(RankReplays {
        comm_id: usual.comm_id,
        is_a_stage: usual.call.op.is_point_to_point(),
        brief_ns: noise.floor_ns() + polling_error_ns,
        whole_ns: whole_ns.collect(),
        traced: activity.map(|it| insides(timed, it, overview, noise, traced_spans)).unwrap_or_default(),
    })
}

/// The insides of the replays in each of the traced `spans` that has any whose calls were told apart.
fn insides(
    timed: &Timed,
    activity: &Activity,
    overview: &Overview,
    noise: Noise,
    spans: impl Iterator<Item = (usize, Range<i64>)>,
) -> BTreeMap<usize, Inside> {
    let number = |sample: &Sample| sample.launch().map(|launch| launch.number);
    let split: HashSet<_> = timed.split_replays.iter().filter_map(number).collect();
    let calls = timed.samples.iter().filter(|sample| number(sample).is_some_and(|it| split.contains(&it)));
    // For each call, when it waited and when it transferred.
    let states = |call: &Sample| {
        let peers_came = call.start.saturating_add_unsigned(overview.waiting(timed, call)?.own_ns);
        Some((call.start..peers_came, peers_came..call.end()))
    };
    let calls = Vec::from_iter(calls.filter_map(states));
    let mut ends = Vec::from_iter(calls.iter().map(|(_, transfer)| transfer.end));
    ends.sort_unstable();

    // Each cover holds the one before it, since a moment counts for the first part that is under way in it.
    let kernels = || activity.kernels.iter().filter(|kernel| kernel.is_replayed).map(|kernel| kernel.during.clone());
    let working = || kernels().chain(calls.iter().map(|(_, transfer)| transfer.clone()));
    let waits = || calls.iter().map(|(wait, _)| wait.clone());
    let long_waits = waits().filter(|wait| wait.end.abs_diff(wait.start) as f64 > noise.floor_ns());
    let covers = [
        Cover::of(kernels()),
        Cover::of(working()),
        Cover::of(working().chain(long_waits)),
        Cover::of(working().chain(waits())),
    ];
    let inside = |(at, span): (usize, Range<i64>)| {
        let [compute_ns, working_ns, with_long_waits_ns, all_ns] = covers.each_ref().map(|it| it.within(&span) as f64);
        let calls = ends.partition_point(|end| *end <= span.end) - ends.partition_point(|end| *end <= span.start);
        let inside = Inside {
            compute_ns,
            transfer_ns: working_ns - compute_ns,
            wait_ns: all_ns - working_ns,
            brief_wait_ns: all_ns - with_long_waits_ns,
            calls: calls as u64,
        };
        (calls != 0 && working_ns > 0.0).then_some((at, inside))
    };
    spans.filter_map(inside).collect()
}
