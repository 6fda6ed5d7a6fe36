//! The one way in which subcommands find a job's training step: each rank's own repeating pattern of calls, lengthened
//! until the ranks that communicate with each other agree.
//!
//! The search for one rank's pattern is in the `timeline` crate, since the library runs it too.

mod agreement;

use std::collections::{BTreeSet, VecDeque};

use rangeshim_protocol::journal::Snapshot;
use rangeshim_timeline::history::{History, Stretch};

use crate::job::{Job, Rank};

/// How many ranks' calls are read, at most, to find the training step of one rank. This bounds the time and the memory
/// in a large job.
const MOST_NEIGHBOURS: usize = 16;

/// For each rank's recorded calls, the consecutive ones that show its training step best, with that step and the
/// recurring calls in it.
pub fn find<'a>(histories: &[&'a History]) -> Vec<Stretch<'a>> {
    let mut stretches = Vec::from_iter(histories.iter().map(|history| history.stretch()));
    // A rank's own repeating pattern of calls may be only a micro-batch. So count the collectives, sends and receives
    // in each rank's pattern. Each rank's step is then lengthened to as many repeats as make those counts equal to its
    // peers'.
    let traffic_of =
        |(stretch, history): (&Stretch, &&History)| agreement::traffic(&stretch.timeline, &history.journal);
    let traffic = Vec::from_iter(stretches.iter().zip(histories).map(traffic_of));
    for (stretch, times) in stretches.iter_mut().zip(agreement::multiples(&traffic)) {
        stretch.timeline.lengthen_step(times);
    }
    stretches
}

/// The recorded calls of `rank`, and then those of the nearest ranks with which its step must agree. `read_calls` gives
/// a rank's journal with its calls. The result is empty if it gives none for `rank`.
pub fn histories_around(job: &Job, rank: &Rank, read_calls: impl Fn(&Rank) -> Option<Snapshot>) -> Vec<History> {
    neighbours(job, rank).into_iter().map_while(read_calls).map(history_of).collect()
}

/// The call history of a rank, from a single snapshot of its journal.
pub fn history_of(journal: Snapshot) -> History {
    let mut history = History::default();
    history.extend(journal);
    history
}

/// `rank`, then another member of each of its communicators, then another member of each of theirs, and so on.
fn neighbours<'a>(job: &'a Job, rank: &'a Rank) -> Vec<&'a Rank> {
    let mut found = Vec::new();
    let mut known = BTreeSet::from([rank.id]);
    let mut pending = VecDeque::from([rank]);
    while found.len() < MOST_NEIGHBOURS
        && let Some(rank) = pending.pop_front()
    {
        found.push(rank);
        for group in rank.journal.all_comms().filter_map(|comm| job.group_by_id(rank.id, comm.id)) {
            if let Some(&next) = group.seen.iter().find(|member| !known.contains(member)) {
                known.insert(next);
                pending.extend(job.rank(next));
            }
        }
    }
    found
}
