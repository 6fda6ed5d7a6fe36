//! Divides the time of CUDA graphs that were timed whole, outside the trace, into compute, transfer and waiting.
//!
//! A graph with collectives ends on all its ranks together. So a rank whose host launches it late has a shorter replay, and
//! that shows in every step. A rank whose GPU is slow inside the graph shows only in the trace. So each untraced step takes
//! the work of a traced one, scaled until it fills the replay of some rank. What is left of the others' replays is waiting:
//!
//! ```text
//!          traced work   replay   work, scaled by 1.1   waiting
//! rank 0   10 ms         41 ms    11 ms                 30 ms
//! rank 1   10 ms         11 ms    11 ms                  0        its host is late
//! rank 2   20 ms         41 ms    22 ms                 19 ms     its GPU is slow
//! ```
//!
//! The traced steps are used in turn, so that the ranks differ from step to step by as much as they did in the trace.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use rangeshim_protocol::times::{POLL_INTERVAL, Sample};

use super::cover::Cover;
use super::overview::Overview;
use super::parts::{Parts, RankSteps};
use super::picture;
use super::spans::{Stretch, Tracing};
use super::timed::{Activity, Timed};
use crate::lateness::Noise;
use crate::thresholds::{FEWEST_STEPS, MOST_GRAPH_SHARE, TURNS_IN_ONE_WAIT};

/// What one rank's graphs did in each span. It is empty for a rank that replays none.
#[derive(Default)]
pub struct RankReplays {
    /// The communicator of the first call in the graphs that take most of the rank's time. Ranks that have the same replay together.
    comm_id: u64,
    /// Whether that call is a send or a receive, as in a pipeline.
    is_a_stage: bool,
    /// Punctual ranks keep each other waiting for up to this long.
    brief_ns: f64,
    /// For each span, how long its mean step spent in replays that were timed whole.
    whole_ns: Vec<f64>,
    /// The insides of the replays in each traced span, by the span's index.
    traced: BTreeMap<usize, Inside>,
}

#[derive(Clone, Copy, Default)]
struct Inside {
    compute_ns: f64,
    /// Transfers and waits count only while nothing computes.
    transfer_ns: f64,
    wait_ns: f64,
    brief_wait_ns: f64,
    calls: u64,
}

/// What [`divide`] has been able to do.
#[derive(Clone, Copy, Default)]
pub struct Division {
    /// Whether much of the watched time is in replays that no trace divides.
    pub is_blind: bool,
    /// If much of it is in replays that were divided, how many traced steps that rests on.
    pub traced_steps: Option<usize>,
}

/// Adds to `steps` what the graphs of its rank, `timed`, did. The other arguments are as for [`super::parts::measure`].
pub fn measure(
    steps: &mut RankSteps,
    timed: &Timed,
    activity: Option<&Activity>,
    overview: &Overview,
    stretch: &Stretch,
    other_processes: usize,
) {
    let replays = timed.samples.iter().chain(&timed.split_replays).filter(|sample| timed.kind_of(sample).graph);
    let mut by_communicator = BTreeMap::new();
    for (replay, kind) in replays.map(|sample| (sample, timed.kind_of(sample))) {
        by_communicator.entry(kind.comm_id).or_insert((kind, 0.0)).1 += replay.time as f64;
    }
    let Some((usual, _)) = by_communicator.into_values().max_by(|one, other| one.1.total_cmp(&other.1)) else { return };
    let zero = overview.zero_of(timed);
    let by_own_clock = |during: &Range<i64>| during.start.saturating_sub(zero)..during.end.saturating_sub(zero);
    let is_whole = |it: &&Sample| timed.kind_of(it).graph && (activity.is_none() || it.launch().is_none());
    let whole = Cover::of(timed.samples.iter().filter(is_whole).map(|sample| sample.start..sample.end()));
    steps.samples.mark_replays(|time| whole.contains(time));

    let noise = Noise { negligible_ns: 0.0, turns: TURNS_IN_ONE_WAIT * other_processes as f64 };
    let polling_error_ns = if usual.polled { 2.0 * POLL_INTERVAL.as_nanos() as f64 } else { 0.0 };
    let traced_spans = stretch.spans.iter().enumerate().filter(|(_, span)| span.tracing == Tracing::Traced);
    let traced_spans = traced_spans.map(|(at, span)| (at, by_own_clock(&span.during)));
    let whole_ns = stretch.spans.iter().map(|span| (whole.within(&by_own_clock(&span.during)) / span.steps) as f64);
    steps.replays = RankReplays {
        comm_id: usual.comm_id,
        is_a_stage: usual.call.op.is_point_to_point(),
        brief_ns: noise.floor_ns() + polling_error_ns,
        whole_ns: whole_ns.collect(),
        traced: activity.map(|it| insides(timed, it, overview, noise, traced_spans)).unwrap_or_default(),
    };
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

/// Moves the transfers and the waiting inside the replays of `ranks` out of their own time. If the trace cannot divide a
/// large share of the time, that share becomes communication that is not split.
pub fn divide(ranks: &mut [RankSteps], stretch: &Stretch) -> Division {
    let mut groups = BTreeMap::<u64, Vec<&mut RankSteps>>::new();
    for rank in ranks.iter_mut().filter(|rank| !rank.replays.whole_ns.is_empty()) {
        groups.entry(rank.replays.comm_id).or_default().push(rank);
    }
    let mut division = Division::default();
    for group in groups.values_mut() {
        let in_replays_ns = |rank: &&mut RankSteps| {
            stretch.watched.iter().map(|at| rank.replays.whole_ns[*at] * stretch.spans[*at].steps as f64).sum::<f64>()
        };
        let most_ns = group.iter().map(in_replays_ns).fold(0.0, f64::max);
        let is_much = most_ns > MOST_GRAPH_SHARE * stretch.time_in(&stretch.watched) as f64;
        let mut traced = Vec::from_iter(group[0].replays.traced.keys().copied());
        traced.retain(|at| group.iter().all(|rank| rank.replays.traced.contains_key(at)));
        if traced.len() >= FEWEST_STEPS {
            divide_like(&traced, group, stretch);
            if is_much {
                division.traced_steps = Some(division.traced_steps.unwrap_or(usize::MAX).min(traced.len()));
            }
        } else if is_much {
            group.iter_mut().for_each(|rank| leave_unsplit(rank, stretch));
            division.is_blind = true;
        }
    }
    division
}

/// Divides the replays of a `group` of ranks as those in the spans at the indices `traced` were.
fn divide_like(traced: &[usize], group: &mut [&mut RankSteps], stretch: &Stretch) {
    let kind_of = |at: usize| (stretch.spans[at].phase, stretch.spans[at].step_kind);
    let mut by_kind = BTreeMap::<_, Vec<usize>>::new();
    traced.iter().for_each(|at| by_kind.entry(kind_of(*at)).or_default().push(*at));
    by_kind.retain(|_, alike| alike.len() >= FEWEST_STEPS);
    let mut added = vec![Vec::new(); group.len()];
    for span in 0..stretch.spans.len() {
        let models = by_kind.get(&kind_of(span)).map_or(traced, Vec::as_slice);
        let replays = Vec::from_iter(group.iter().map(|rank| &rank.replays));
        let parts = communication(&replays, span, models[span % models.len()]);
        added.iter_mut().zip(parts).for_each(|(all, parts)| all.push(parts));
    }
    group.iter_mut().zip(added).for_each(|(rank, added)| book(rank, stretch, &added));
}

/// Each rank's communication inside its replays in the span at the index `span`, if those are like the ones in `model`.
fn communication(group: &[&RankReplays], span: usize, model: usize) -> Vec<Parts> {
    let least = |value: &dyn Fn(&RankReplays) -> f64| group.iter().map(|it| value(it)).fold(f64::INFINITY, f64::min);
    let work_ns = |rank: &RankReplays| rank.traced[&model].compute_ns + rank.traced[&model].transfer_ns;
    // Ranks that are last in turn, or that all wait for another group, have some waiting in common.
    let common_wait_ns = least(&|rank| rank.traced[&model].wait_ns);
    let scale = least(&|rank| rank.whole_ns[span] / (work_ns(rank) + common_wait_ns));
    let shortest_ns = least(&|rank| rank.whole_ns[span]);
    let wait_ns = |rank: &RankReplays| rank.whole_ns[span] - scale * work_ns(rank);
    let longest_wait_ns = -least(&|rank| -wait_ns(rank));
    let parts = |rank: &&RankReplays| {
        let inside = rank.traced[&model];
        let for_hosts_ns = rank.whole_ns[span] - shortest_ns;
        let brief_ns = scale * inside.brief_wait_ns + if for_hosts_ns <= rank.brief_ns { for_hosts_ns } else { 0.0 };
        let exposed_wait_ns = wait_ns(rank) as u64;
        let brief_wait_ns = exposed_wait_ns.min(brief_ns as u64);
        Parts {
            exposed_ns: exposed_wait_ns.saturating_add((scale * inside.transfer_ns) as u64),
            exposed_wait_ns,
            brief_wait_ns,
            stage_wait_ns: if rank.is_a_stage { exposed_wait_ns - brief_wait_ns } else { 0 },
            caused_ns: (longest_wait_ns - wait_ns(rank)) as u64,
            launches: if rank.whole_ns[span] > 0.0 { inside.calls } else { 0 },
            ..Parts::default()
        }
    };
    group.iter().map(parts).collect()
}

fn leave_unsplit(rank: &mut RankSteps, stretch: &Stretch) {
    let unsplit = |ns: &f64| Parts { exposed_ns: *ns as u64, unsplit_ns: *ns as u64, ..Parts::default() };
    book(rank, stretch, &Vec::from_iter(rank.replays.whole_ns.iter().map(unsplit)));
}

/// Adds the communication inside the replays of each span to `rank`, for which it has counted as its own time so far.
fn book(rank: &mut RankSteps, stretch: &Stretch, communication: &[Parts]) {
    rank.add_communication(stretch, communication);
    let share = |span: usize| communication[span].exposed_ns as f64 / rank.replays.whole_ns[span].max(1.0);
    rank.samples.count_replays_as_communication(share);
}

impl RankSteps {
    /// Takes some `communication` for each span out of the rank's idle time.
    pub(super) fn add_communication(&mut self, stretch: &Stretch, communication: &[Parts]) {
        for ((parts, added), span) in self.spans.iter_mut().zip(communication).zip(&stretch.spans) {
            // Eager calls on other streams may have been counted for the same time.
            let exposed_ns = added.exposed_ns.min(parts.idle_ns);
            let exposed_wait_ns = added.exposed_wait_ns.min(exposed_ns);
            let added = Parts { exposed_ns, exposed_wait_ns, unsplit_ns: added.unsplit_ns.min(exposed_ns), ..*added };
            *parts += added;
            parts.idle_ns -= exposed_ns;
            picture::draw_communication(&mut self.whole_picture, &stretch.during(), span, &added);
        }
    }
}
