//! Tells whether a new policy (the selectors, ranks and mode that the user asks for) has taken effect on a rank. Until
//! it has, nothing counts as a match of its selectors.
//!
//! Ranks notice a new policy at different moments. So that they pick the same calls, they agree for each communicator
//! on a starting sequence number that none of them has reached yet (see `control::policy_watch`). Say that they agree
//! on 12:
//!
//! ```text
//! event           counted?
//! allreduce #11   no        before its communicator's start
//! send, kernel    no        these have no common numbering, so they wait for the first start to be reached
//! allreduce #12   yes       the policy begins here
//! send, kernel    yes
//! ```
//!
//! A job may pause, or make no more collectives. The agreed sequence numbers are then dropped, and every call and
//! kernel counts from that moment.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::Call;

/// The sequence number, agreed among the ranks, from which one communicator's collectives count as matches of a new
/// policy's selectors.
pub struct CommStart {
    /// The communicator's index among its rank's communicators, in order of creation.
    comm_index: u32,
    sequence: u64,
    /// Set while the communicator's latest call that a selector matched was ignored, because it came before the agreed
    /// sequence number.
    has_held_back_a_match: AtomicBool,
}

impl CommStart {
    pub fn new(comm_index: u32, sequence: u64) -> CommStart {
        CommStart { comm_index, sequence, has_held_back_a_match: false.into() }
    }
}

pub struct AgreedStart {
    comms: Vec<CommStart>,
    /// Set once any communicator has reached the sequence number at which the ranks agreed to begin the new policy, or
    /// if there is none to reach.
    has_begun: AtomicBool,
    is_waived: AtomicBool,
}

impl AgreedStart {
    /// Takes, for each communicator, the sequence number at which the ranks have agreed that a new policy takes effect.
    /// With no `comms`, the policy takes effect at once.
    pub fn new(comms: Vec<CommStart>) -> AgreedStart {
        AgreedStart { has_begun: comms.is_empty().into(), is_waived: false.into(), comms }
    }

    /// Whether the policy took effect at once, with no sequence number agreed among the ranks to wait for.
    pub fn is_immediate(&self) -> bool {
        self.comms.is_empty()
    }

    /// Whether the new policy's selectors apply yet to things that have no agreed sequence number to wait for: sends,
    /// receives, all-to-alls made of those, kernels and the job's own profiler calls.
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// Whether a new policy's selectors apply yet to `call`, whose sequence number is `sequence`. `is_match` says that
    /// one of them matches it.
    ///
    /// Ranks notice a new policy at different moments. So that they pick the same calls, they agree on a starting
    /// sequence number for each communicator. The first collective to reach such a number makes the policy take effect
    /// on this rank.
    #[inline]
    pub fn admits(&self, call: &Call, sequence: u64, is_match: bool) -> bool {
        // Look up the sequence number from which the ranks have agreed to apply the new selectors on this call's
        // communicator. There is none for a send or a receive, and some communicators have none either. The selectors
        // apply to such calls as soon as any communicator has reached its number.
        let own_start = self.comms.iter().find(|start| start.comm_index == call.comm && call.op.is_collective());
        let Some(start) = own_start else { return self.has_begun() };
        // The new selectors apply to this collective once it has reached the sequence number on which the ranks agreed.
        // That wait is waived if the job pauses, or makes no more collectives, before it gets there.
        let is_reached = sequence >= start.sequence || self.is_waived.load(Relaxed);
        if is_reached {
            self.has_begun.store(true, Relaxed);
        }
        // Remember whether a call that a selector matches was ignored for coming before the sequence number on which
        // the ranks agreed. The user can then be told why the selector has had no match.
        if is_match {
            start.has_held_back_a_match.store(!is_reached, Relaxed);
        }
        is_reached
    }

    /// Makes the new policy's selectors apply to every later call and kernel, without waiting for the sequence numbers
    /// that the ranks agreed on.
    pub fn waive(&self) {
        self.is_waived.store(true, Relaxed);
        self.has_begun.store(true, Relaxed);
    }

    /// Whether a new policy is still waiting for a collective at which the ranks have agreed to begin it. If so, a
    /// selector may have counted no match for that reason alone, and not for lack of matching calls.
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
