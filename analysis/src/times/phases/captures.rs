//! Finds the part of a job's start-up in which it captures CUDA graphs.
//!
//! Before each capture a job runs the same work eagerly, as a warm-up. With 50 graphs that goes on for a minute, and
//! looks just like steps. Some jobs also capture later, whenever a new size comes up, and that is part of their work:
//!
//! ```text
//! eager, capture   eager, capture   replay replay replay … replay   eager, capture   replay replay
//! start-up                        | steady state
//! ```

use rangeshim_protocol::times::Sample;
use rustc_hash::FxHashMap;

use crate::thresholds::{MOST_CALLS_AFTER_A_WARM_UP, MOST_WARM_UP_REPLAYS, MOST_WARM_UP_REPLAYS_OF_A_GRAPH};
use crate::times::timed::Timed;

/// The moments, in order, by which the rank had just captured a communicating call.
pub fn moments(timed: &Timed) -> Vec<i64> {
    let mut all = Vec::from_iter(timed.host.samples.iter().filter(|it| it.state.has_captured).map(|it| it.time));
    all.sort_unstable();
    all
}

/// When the last capture of the start-up ended, if there was one. The start-up is over once the job has gone back to an
/// older graph, or has replayed graphs more often than a warm-up does.
pub fn end_of_start_up(timed: &Timed) -> Option<i64> {
    let captures = moments(timed);
    if captures.is_empty() {
        return None;
    }
    let launches = timed.launches_by_events();
    let mut eager = Vec::new();
    let mut counts = FxHashMap::<_, usize>::default();
    let mut replays = 0;
    let steady = launches.into_iter().find(|sample| {
        let kind = timed.kind_of(sample);
        if !kind.graph {
            eager.push(*sample);
            return false;
        }
        let count = counts.entry((sample.graph(), sample.size)).or_default();
        *count += 1;
        replays += 1;
        *count > MOST_WARM_UP_REPLAYS_OF_A_GRAPH
            || replays > MOST_WARM_UP_REPLAYS
            || !may_be_newest(sample, kind.calls, &eager, timed)
    });
    let steady_from = steady.map_or(i64::MAX, |sample| sample.start);
    captures.into_iter().take_while(|time| *time < steady_from).last()
}

/// Whether `replay`, which has so many `calls`, may be of the graph that was captured last, and so be part of its
/// warm-up. It is not if it has another size than the latest of the `eager` launches before it.
fn may_be_newest(replay: &Sample, calls: u32, eager: &[&Sample], timed: &Timed) -> bool {
    let size_before = |skipped: usize| {
        let mut missing = calls;
        let own = eager.iter().rev().skip(skipped).take_while(|sample| {
            let is_needed = missing > 0;
            missing = missing.saturating_sub(timed.kind_of(sample).calls);
            is_needed
        });
        let size = own.map(|sample| sample.size).try_fold(0u64, |sum, size| sum.checked_add(size?));
        size.filter(|_| missing == 0)
    };
    let sizes = Vec::from_iter((0..=MOST_CALLS_AFTER_A_WARM_UP).filter_map(size_before));
    replay.size.is_none_or(|size| sizes.is_empty() || sizes.contains(&size))
}
