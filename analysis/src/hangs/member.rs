//! A rank as a diagnosis sees it: its journal, and whether its process lives.

use std::time::Duration;

use rangeshim_protocol::journal::{Communicator, Pause, Recent, Snapshot, Streams};
use serde::{Deserialize, Serialize};

/// A rank that has made a call within this time is taken to be on its way.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Life {
    Alive,
    /// Its process exists and its pulse has stopped, as under a debugger or after `SIGSTOP`.
    Frozen,
    Killed,
    Exited,
    /// Its journal is no longer brought up to date, or is on another machine.
    Unknown,
}

pub struct Member {
    pub journal: Snapshot,
    pub life: Life,
}

impl Member {
    pub fn rank(&self) -> u32 {
        self.journal.identity.rank
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.life, Life::Killed | Life::Exited)
    }

    /// For a process that has ended, the one that it was in at the end.
    pub fn pause(&self) -> Option<Pause> {
        self.journal.pulse.pause
    }

    fn has_paused(&self) -> bool {
        self.pause().is_some_and(|it| it.length >= SHORTEST_PAUSE)
    }

    /// Whether it is not about to make its next call, as far as its journal tells.
    pub fn is_at_rest(&self) -> bool {
        self.life != Life::Alive || self.has_paused()
    }

    /// Whether it is known to wait for nothing of NCCL's.
    pub fn is_idle(&self) -> bool {
        self.pause().is_some_and(|it| !it.is_inside_nccl && it.streams == Streams::Idle)
            && self.journal.joining.is_none()
            && !self.had_been_waiting()
    }

    /// Whether it is, or was at its end, at rest with something of NCCL's that may be unfinished.
    pub fn may_be_waiting(&self) -> bool {
        self.is_at_rest() && !self.is_idle() && self.has_paused()
    }

    /// Whether it has ended after a long wait, as a rank does that its watchdog aborts.
    pub fn had_been_waiting(&self) -> bool {
        let is_long = |it: Pause| it.was_held_long || (it.length >= Pause::LONG && it.streams != Streams::Idle);
        self.has_ended() && self.pause().is_some_and(is_long)
    }

    /// Whether NCCL or the GPU holds it up. Streams are also busy while a job computes on them, but then it launches.
    pub fn is_held(&self) -> bool {
        let is_held = |it: Pause| it.is_inside_nccl || (it.streams == Streams::Busy && !it.launches_kernels);
        self.is_at_rest() && self.pause().is_some_and(is_held)
    }

    /// Whether it is held, or had been for long when it ended.
    pub fn is_stuck(&self) -> bool {
        self.is_held() && (!self.has_ended() || self.had_been_waiting())
    }

    /// Whether it has gone over to a newer communicator since its latest call on `comm`, as after a shrink.
    pub fn has_left(&self, comm: &Communicator) -> bool {
        let latest = comm.latest.map_or(0, |it| it.number);
        let is_successor = |index: u32| {
            let first = self.journal.recent.iter().find(|it| it.call.comm == index);
            index > comm.index && first.is_some_and(|it| it.number > latest)
        };
        comm.ended || self.journal.recent.last().is_some_and(|it| is_successor(it.call.comm))
    }

    /// Whether one of its calls is known to hold it up no longer. Ending a communicator ends its work, unless the rank
    /// is waiting for just that.
    pub fn is_past(&self, recent: &Recent) -> bool {
        let is_latest = || self.journal.recent.last().is_some_and(|it| it.call.comm == recent.call.comm);
        let is_waiting_for_it = || (self.is_held() || self.had_been_waiting()) && is_latest();
        self.is_idle() || (self.journal.comm(recent.call.comm).is_some_and(|comm| comm.ended) && !is_waiting_for_it())
    }
}
