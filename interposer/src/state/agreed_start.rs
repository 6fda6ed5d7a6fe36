//! Tells whether a new policy has begun on a rank. Nothing is counted against its selectors before that.
//!
//! Ranks notice a new policy at different moments. So that they pick the same calls, they agree on a sequence number for
//! each communicator, which lies ahead of them all (see `control::policy_watch`). Say that they agree on 12:
//!
//! ```text
//! event           counted?
//! allreduce #11   no        before its communicator's start
//! send, kernel    no        these have no common numbering, so they wait for the first start to be reached
//! allreduce #12   yes       the policy begins here
//! send, kernel    yes
//! ```
//!
//! A job may pause, or make no more collectives. Its starts are then waived, and every event counts from that moment.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::Call;

/// The sequence number from which the collectives of one communicator count.
pub struct CommStart {
    /// The communicator's place in its rank's order of creation.
    comm_index: u32,
    sequence: u64,
    /// Set while the communicator's latest matching call came too early to count.
    has_held_back_a_match: AtomicBool,
}

impl CommStart {
    pub fn new(comm_index: u32, sequence: u64) -> CommStart {
        CommStart { comm_index, sequence, has_held_back_a_match: false.into() }
    }
}

pub struct AgreedStart {
    comms: Vec<CommStart>,
    /// Set once a communicator has reached its start, or if there is no start to reach.
    has_begun: AtomicBool,
    is_waived: AtomicBool,
}

impl AgreedStart {
    /// Makes the start of a policy from each communicator's agreed sequence number. With no `comms`, the policy begins
    /// at once.
    pub fn new(comms: Vec<CommStart>) -> AgreedStart {
        AgreedStart { has_begun: comms.is_empty().into(), is_waived: false.into(), comms }
    }

    /// Whether the ranks have agreed on no sequence number, so that the policy began at once.
    pub fn is_immediate(&self) -> bool {
        self.comms.is_empty()
    }

    /// Whether events that have no start of their own count: sends, receives, exchanges, kernels and the job's markers.
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// Whether `call` counts. A collective that has reached its communicator's start makes the policy begin.
    #[inline]
    pub fn admits(&self, call: &Call, sequence: u64, is_match: bool) -> bool {
        let own_start = self.comms.iter().find(|start| start.comm_index == call.comm && call.op.is_collective());
        let Some(start) = own_start else { return self.has_begun() };
        let is_reached = sequence >= start.sequence || self.is_waived.load(Relaxed);
        if is_reached {
            self.has_begun.store(true, Relaxed);
        }
        if is_match {
            start.has_held_back_a_match.store(!is_reached, Relaxed);
        }
        is_reached
    }

    /// Lets every later event count, whatever the ranks have agreed on.
    pub fn waive(&self) {
        self.is_waived.store(true, Relaxed);
        self.has_begun.store(true, Relaxed);
    }

    /// Whether a selector that has counted nothing may owe that to the start, and not to a lack of matching calls.
    pub fn is_waiting(&self) -> bool {
        let holds_back = |start: &CommStart| start.has_held_back_a_match.load(Relaxed);
        !self.has_begun() || (!self.is_waived.load(Relaxed) && self.comms.iter().any(holds_back))
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Op;

    use super::*;

    fn call(op: Op, comm: u32) -> Call {
        Call { op, size: Some(4), dtype: None, comm, nranks: 2, peer: None }
    }

    #[test]
    fn a_rank_is_waiting_for_as_long_as_any_match_is_held_back() {
        let start = AgreedStart::new(vec![CommStart::new(0, 12), CommStart::new(1, 5)]);
        assert!(!start.admits(&call(Op::AllReduce, 0), 11, false) && !start.admits(&call(Op::Send, 0), 99, true));
        assert!(start.is_waiting());
        assert!(start.admits(&call(Op::AllReduce, 0), 12, false) && start.admits(&call(Op::Send, 0), 0, true));
        assert!(!start.is_waiting());
        assert!(!start.admits(&call(Op::AllGather, 1), 3, true) && start.is_waiting());
        start.waive();
        assert!(!start.is_waiting() && start.admits(&call(Op::AllGather, 1), 4, true));
    }
}
