//! What a rank's journal and the state of its process say about it now: whether it has stopped making calls, waits for
//! NCCL work, or is held up.

use std::time::Duration;

use rangeshim_protocol::journal::{CallStage, CommCall, Communicator, LatestCommCall, Pause, Recent, Streams};
use rangeshim_protocol::life::Life;

use super::rank::Rank;
use crate::thresholds::{LONGEST_TEARDOWN, SHORTEST_PAUSE};

impl Rank {
    /// The time without calls that the rank is in, or was in when its process ended.
    pub(crate) fn pause(&self) -> Option<Pause> {
        self.journal.pulse.pause
    }

    fn has_paused(&self) -> bool {
        self.pause().is_some_and(|pause| pause.length >= SHORTEST_PAUSE)
    }

    /// Whether the rank has made no NCCL call for `time`, and launches no kernels.
    pub fn has_been_still_for(&self, time: Duration) -> bool {
        self.pause().is_some_and(|pause| pause.length >= time && !pause.launches_kernels)
    }

    /// Whether the rank is not about to make its next call, as far as its journal tells.
    pub fn is_at_rest(&self) -> bool {
        let is_in_a_fresh_call = || self.awaited_comm_calls().any(|(_, latest)| !self.is_overdue(latest));
        self.life != Life::Alive || (self.has_paused() && !is_in_a_fresh_call())
    }

    /// Whether a thread of the rank is inside a call that launches NCCL's work, or keeps polling a non-blocking
    /// communicator for the end of such a call.
    pub(crate) fn is_inside_nccl(&self) -> bool {
        self.pause().is_some_and(|pause| pause.is_inside_nccl || pause.is_polling)
    }

    /// The calls that manage communicators, such as `ncclCommFinalize`, whose work the job has not seen the end of.
    pub fn unfinished_comm_calls(&self) -> impl Iterator<Item = (&Communicator, LatestCommCall)> {
        let latest_calls = self.journal.comms.iter().filter_map(|comm| Some((comm, comm.latest_comm_call?)));
        latest_calls.filter(|(_, latest)| latest.stage != CallStage::Done)
    }

    /// The unfinished calls that the rank is waiting for. A job that has begun to make a non-blocking communicator may
    /// well do other things meanwhile, and waits only once it polls.
    pub fn awaited_comm_calls(&self) -> impl Iterator<Item = (&Communicator, LatestCommCall)> {
        self.unfinished_comm_calls().filter(|(_, latest)| latest.stage == CallStage::Inside || self.is_inside_nccl())
    }

    /// The calls that the rank has been waiting for longer than they usually take.
    pub(crate) fn overdue_comm_calls(&self) -> impl Iterator<Item = (&Communicator, LatestCommCall)> {
        self.awaited_comm_calls().filter(|(_, latest)| self.is_overdue(*latest))
    }

    fn is_overdue(&self, latest: LatestCommCall) -> bool {
        self.time_in(latest) >= if latest.call.is_teardown() { LONGEST_TEARDOWN } else { SHORTEST_PAUSE }
    }

    fn time_in(&self, latest: LatestCommCall) -> Duration {
        Duration::from_nanos(self.journal.pulse.latest_ns.saturating_sub(latest.began_ns))
    }

    /// Whether the rank has left NCCL of its own accord, and not straight after a long wait.
    pub(crate) fn has_left_cleanly(&self) -> bool {
        self.has_left_of_its_own_accord() && !self.ended_while_waiting()
    }

    /// Whether the rank has, with no sign of a failure, exited or destroyed all its communicators. The latter also
    /// covers a forked worker, which leaves without `exit`.
    fn has_left_of_its_own_accord(&self) -> bool {
        let is_destroyed = |comm: &Communicator| {
            comm.latest_comm_call.is_some_and(|it| it.call == CommCall::Destroy && it.stage == CallStage::Done)
        };
        let comms = &self.journal.comms;
        let has_destroyed_all = !comms.is_empty() && comms.iter().all(is_destroyed) && self.journal.joining.is_none();
        let has_failed = self.journal.pulse.has_failed || self.journal.pulse.has_lost_a_peer;
        (self.life == Life::Exited || has_destroyed_all) && !has_failed
    }

    /// Whether the rank is known to wait for nothing of NCCL's.
    pub(crate) fn is_idle(&self) -> bool {
        self.pause().is_some_and(|pause| pause.streams == Streams::Idle)
            && !self.is_inside_nccl()
            && self.journal.joining.is_none()
            && self.overdue_comm_calls().next().is_none()
            && !self.ended_while_waiting()
    }

    /// Whether the rank has stopped making calls, or had when it ended, with NCCL work that may be unfinished.
    pub fn may_be_waiting(&self) -> bool {
        self.has_paused() && !self.is_idle()
    }

    /// Whether the rank's process has ended after a long wait, as one does that its watchdog aborts.
    pub(crate) fn ended_while_waiting(&self) -> bool {
        let is_long_wait =
            |pause: Pause| pause.was_held_long || (pause.length >= Pause::LONG && pause.streams != Streams::Idle);
        let was_long_in_a_call = || self.awaited_comm_calls().any(|(_, latest)| self.time_in(latest) >= Pause::LONG);
        self.life.has_ended() && (self.pause().is_some_and(is_long_wait) || was_long_in_a_call())
    }

    /// Whether NCCL or the GPU holds the rank up. Busy streams count only if the rank launches no kernels, since
    /// streams are also busy while a job computes.
    pub fn is_held(&self) -> bool {
        let is_held_by_gpu =
            self.pause().is_some_and(|pause| pause.streams == Streams::Busy && !pause.launches_kernels);
        self.is_at_rest() && (is_held_by_gpu || self.is_inside_nccl() || self.overdue_comm_calls().next().is_some())
    }

    /// Whether the rank is held up now, or had been for long when its process ended. The library looks at a rank only
    /// a few times a second, so one that has left of its own accord may have been freed since the last look.
    pub(crate) fn is_stuck(&self) -> bool {
        let was_held_to_the_end = || self.ended_while_waiting() && !self.has_left_of_its_own_accord();
        self.is_held() && (!self.life.has_ended() || was_held_to_the_end())
    }

    /// Whether the rank's GPU has work left on a stream that has carried no call.
    pub(crate) fn has_other_gpu_work(&self) -> bool {
        self.life == Life::Alive && self.pause().is_some_and(|pause| pause.has_other_gpu_work)
    }

    /// Whether the rank has ended `comm`, or has gone over to a newer communicator since its latest call there, as it
    /// does after a shrink.
    pub(crate) fn has_left(&self, comm: &Communicator) -> bool {
        // The position of the rank's last call on `comm` among all its NCCL calls, from 1. It is 0 if there was none.
        let latest_there = comm.latest.map_or(0, |recent| recent.number);
        // Whether the rank has switched from `comm` to the communicator `index`: it created that one later, and first
        // used it after its last call on `comm`.
        let is_successor = |index: u32| {
            let first_call = self.journal.recent.iter().find(|recent| recent.call.comm == index);
            index > comm.index && first_call.is_some_and(|recent| recent.number > latest_there)
        };
        let latest_nccl_call = self.journal.recent.iter().rfind(|recent| recent.call.is_nccl());
        comm.ended || latest_nccl_call.is_some_and(|latest| is_successor(latest.call.comm))
    }

    /// Whether this rank is known to have got past its call `recent`, whatever its peers have done. It has if it waits
    /// for nothing of NCCL's at all (`is_idle`), or if it has destroyed or aborted the call's communicator. But a
    /// communicator is marked `ended` before its teardown finishes, so the rank must not still be waiting on it.
    pub(crate) fn is_past(&self, recent: &Recent) -> bool {
        if self.is_idle() {
            return true;
        }
        let has_comm_ended = self.journal.comm(recent.call.comm).is_some_and(|comm| comm.ended);
        let is_on_the_latest_comm = self.journal.recent.last().is_some_and(|last| last.call.comm == recent.call.comm);
        // A rank that is held up, or that died after a long wait, is taken to wait on the communicator of its last
        // call.
        let is_waiting_for_it = is_on_the_latest_comm && (self.is_held() || self.ended_while_waiting());
        has_comm_ended && !is_waiting_for_it
    }
}
