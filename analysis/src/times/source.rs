//! How the analysis asks for records that are too large to be handed over at once. The command reads the files.

use std::collections::BTreeMap;

use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::trace::Window;

use super::timed::Timed;
use super::traced::Untraced;
use crate::job::{Rank, RankId};

/// What the ranks of a run have recorded for its latest request.
pub trait Recordings {
    type Times: TimedRanks;

    /// The ranks' timed launches. With a `window`, those of other windows are left out, and its traces are attached.
    fn times(&self, window: Option<&Window>) -> Self::Times;

    /// The journal of `rank`, with the calls that it has kept.
    fn calls_of(&self, rank: &Rank) -> Option<Snapshot>;
}

/// The timed launches of all ranks, of which only a few ranks' are in memory at once.
pub trait TimedRanks {
    /// Gives each rank that has launches to `take`.
    fn first_look(&mut self, take: impl FnMut(&Timed));

    /// Gives each of those ranks to `digest`, on any thread, and the results to `take`, in the order of the first look.
    fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, take: impl FnMut(T));

    /// Whether the first look has met a rank that timed a call, in the window or outside it.
    fn has_timed_calls(&self) -> bool;

    /// The ranks whose trace of the window the first look found to be of no use, by the reason.
    fn untraced(&self) -> &BTreeMap<Untraced, Vec<RankId>>;
}
