//! The second of two passes over a run's timed launches. It sums up each rank's times, for each recurring call and for
//! each span that the first pass has cut.

use std::collections::BTreeMap;

use super::first_look::{FirstLook, StudiedComponent};
use super::overview::Overview;
use super::parts::{self, RankSteps};
use super::replay_times;
use super::source::TimedRanks;
use super::timed::{GroupSeries, Timed};
use super::timings::PartialTiming;
use super::unknown_waits::TracedLaunches;
use crate::job::{Job, RankId};

/// What the second pass over all ranks' timed launches gives.
pub struct SecondLook {
    pub partial_timings: BTreeMap<GroupSeries, PartialTiming>,
    /// What each rank did in the steps. There is one list for each studied set of ranks that communicators connect,
    /// and its ranks are in the order of their ids.
    pub ranks_of_components: Vec<Vec<RankSteps>>,
    /// The traced launches of each rank in the first of those sets, in the same order.
    pub launches: Vec<TracedLaunches>,
}

impl SecondLook {
    /// Reads each rank's timed launches a second time, and merges the ranks' summaries. `first` holds the result of the
    /// first reading: the operations matched across ranks, and the steps.
    pub fn after(job: &Job, first: &mut FirstLook<impl TimedRanks>) -> SecondLook {
        let FirstLook { times, overview, components, component_of_world, .. } = first;
        let mut look = SecondLook {
            partial_timings: BTreeMap::new(),
            ranks_of_components: components.iter().map(|_| Vec::new()).collect(),
            launches: Vec::new(),
        };
        let component_of = |rank: RankId| component_of_world.get(&rank.world).copied();
        // The first closure below sums up one rank's timed NCCL launches, and may run for several ranks in parallel.
        // The second merges those summaries into `look`, one rank at a time.
        times.second_look(
            |timed| digest(job, &timed, overview, component_of(timed.rank).map(|at| &components[at])),
            |RankDigest { partial_timings, steps, launches }| {
                for (series, partial) in partial_timings {
                    look.partial_timings.entry(series).or_default().merge(partial);
                }
                if let Some(steps) = steps
                    && let Some(at) = component_of(steps.rank)
                {
                    look.ranks_of_components[at].push(steps);
                    look.launches.extend(launches.filter(|_| at == 0));
                }
            },
        );
        look.ranks_of_components.iter_mut().for_each(|ranks| ranks.sort_by_key(|rank| rank.rank));
        look.launches.sort_by_key(|launches| launches.rank);
        look
    }
}

/// The summary of one rank's timed launches that is kept once they are dropped from memory.
struct RankDigest {
    partial_timings: Vec<(GroupSeries, PartialTiming)>,
    steps: Option<RankSteps>,
    launches: Option<TracedLaunches>,
}

/// Sums up the rank of `timed` for each of its recurring calls. If it belongs to a studied set of connected ranks
/// (`component`), also divides up the time of its steps.
fn digest(job: &Job, timed: &Timed, overview: &Overview, component: Option<&StudiedComponent>) -> RankDigest {
    let series = timed.series();
    let samples_of_series = Vec::from_iter(series.iter().map(|(_, samples)| samples.as_slice()));
    let mut launches = None;
    let mut steps = component.filter(|it| it.coverage.has(timed.rank)).and_then(|component| {
        // Ranks can be compared only if they were measured alike. So if one rank has no CUPTI kernel trace, the compute
        // kernels and copies (`activity`) in the other ranks' traces are ignored too.
        let activity = if component.coverage.lacks_a_trace() { None } else { timed.activity.as_ref() };
        let other_processes = job.rank(timed.rank).map_or(0, |rank| rank.gpu.other_processes);
        let stretch = component.stretch.as_ref()?;
        let mut steps = parts::measure(timed, activity, &samples_of_series, overview, stretch, other_processes);
        let replays = replay_times::measure(&mut steps.samples, timed, activity, overview, stretch, other_processes);
        steps.replays = replays.unwrap_or_default();
        if let Some((activity, window)) = activity.zip(stretch.window.as_ref()) {
            let zero = overview.zero_of(timed);
            launches = Some(TracedLaunches::of(timed, activity, zero, window, component.ranks.len(), other_processes));
        }
        Some(steps)
    });
    // `steps.series` says how much of a training step's time this rank spends in each recurring NCCL call. It is moved
    // out, to become part of each call's timing.
    let shares = steps.as_mut().map(|steps| std::mem::take(&mut steps.series)).unwrap_or_default();
    let partial = |(at, (series, samples)): (usize, &(GroupSeries, Vec<_>))| {
        let share = shares.get(at).cloned().unwrap_or_default();
        (*series, PartialTiming::of(timed, &series.key, samples, &overview.joins, share))
    };
    RankDigest { partial_timings: series.iter().enumerate().map(partial).collect(), steps, launches }
}
