//! Divides the time of CUDA graphs that were timed whole, outside the trace, into compute, transfer and waiting.
//!
//! A graph with collectives ends on all its ranks together. So a rank whose host launches it late has a shorter replay,
//! and that shows in every step. A rank whose GPU is slow inside the graph shows only in the trace. So each untraced
//! step takes the work of a traced one, scaled until it fills the replay of some rank. What is left of the others'
//! replays is waiting:
//!
//! ```text
//!          traced work   replay   work, scaled by 1.1   waiting
//! rank 0   10 ms         41 ms    11 ms                 30 ms
//! rank 1   10 ms         11 ms    11 ms                  0        its host is late
//! rank 2   20 ms         41 ms    22 ms                 19 ms     its GPU is slow
//! ```
//!
//! The traced steps are used in turn, so that the ranks differ from step to step by as much as they did in the trace.

use std::collections::BTreeMap;

use super::parts::{Parts, RankSteps};
use super::picture;
use super::replay_times::RankReplays;
use super::spans::Stretch;
use crate::thresholds::{FEWEST_STEPS, MOST_GRAPH_SHARE};

/// What [`divide`] has been able to do.
#[derive(Clone, Copy, Default)]
pub struct Division {
    /// Whether much of the watched time is in replays that no trace divides.
    pub is_blind: bool,
    /// If much of it is in replays that were divided, how many traced steps that rests on.
    pub traced_steps: Option<usize>,
}

/// Moves the transfers and the waiting inside the replays of `ranks` out of their own time. If the trace cannot divide
/// a large share of the time, that share becomes communication that is not split.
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
            let transfer_ns = (exposed_ns - exposed_wait_ns).saturating_sub(added.unsplit_ns);
            let drawn =
                picture::Communication { waiting_ns: exposed_wait_ns, transfer_ns, unknown_ns: added.unsplit_ns };
            drawn.draw(&mut self.whole_picture, &stretch.during(), span);
        }
    }
}
