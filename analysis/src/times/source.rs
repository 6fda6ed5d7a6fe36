//! How the analysis asks for records that are too large to be handed over at once. The CLI reads the files.

use std::collections::BTreeMap;

use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::trace::Window;

use super::timed::Timed;
use super::traced::Untraced;
use crate::job::{Rank, RankId};

/// What the ranks of a run have recorded for the latest request to time or trace them.
pub trait Recordings {
    type Times: TimedRanks;

    /// The ranks' timed launches. With a `window` of `explain`, its kernel traces are attached, and the launches of
    /// other windows are left out.
    fn times(&self, window: Option<&Window>) -> Self::Times;

    /// The journal of `rank`, with the calls that it has kept.
    fn calls_of(&self, rank: &Rank) -> Option<Snapshot>;
}

/// The timed launches of all ranks, of which only a few ranks' are in memory at once.
pub trait TimedRanks {
    /// Calls `take` with the timed launches of each rank that has any.
    fn first_look(&mut self, take: impl FnMut(&Timed));

    /// Reads the same ranks as `first_look` again. Gives each to `digest`, on any thread, and the results to `take`, in
    /// the same order as `first_look`.
    fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, take: impl FnMut(T));

    /// Whether `first_look` has met a rank that timed a call, within the steps that `explain` traced or outside them.
    fn has_timed_calls(&self) -> bool;

    /// The ranks whose kernel trace `first_look` found to be of no use, grouped by the reason.
    fn untraced(&self) -> &BTreeMap<Untraced, Vec<RankId>>;
}
