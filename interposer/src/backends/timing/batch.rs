//! What is timed: the calls that one thread launches together on one rank.

use rangeshim_protocol::Call;

use crate::cuda::driver::{Context, Timer};
use crate::state::backend::NcclWork;

#[derive(Clone, Copy)]
pub struct Calls {
    /// The first call that a selector chose, or else the first call. It has a peer only if all have the same.
    pub call: Call,
    pub comm_id: u64,
    pub sequence: u64,
    pub is_chosen: bool,
    pub count: u32,
    /// Of all calls together.
    pub size: Option<u64>,
    /// Whether they differ in op or communicator.
    pub is_mixed: bool,
}

impl Calls {
    pub fn one(call: Call, comm_id: u64, sequence: u64, is_chosen: bool) -> Calls {
        Calls { call, comm_id, sequence, is_chosen, count: 1, size: call.size, is_mixed: false }
    }

    /// These calls, followed by the single call `next`.
    pub fn and(self, next: Calls) -> Calls {
        let named = if next.is_chosen && !self.is_chosen { next } else { self };
        Calls {
            call: Call { peer: next.call.peer.filter(|_| self.call.peer == next.call.peer), ..named.call },
            count: self.count.saturating_add(1),
            size: self.size.zip(next.size).and_then(|(earlier, size)| earlier.checked_add(size)),
            is_mixed: self.is_mixed || (self.call.op, self.comm_id) != (next.call.op, next.comm_id),
            ..named
        }
    }
}

/// A batch's work on the GPU, and the events around it.
#[derive(Clone, Copy)]
pub struct Launched {
    pub work: NcclWork,
    pub enqueued: u64,
    pub context: Context,
    pub start: Timer,
    pub end: Timer,
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Op;

    use super::*;

    #[test]
    fn a_batch_is_named_after_its_first_chosen_call_and_has_the_size_of_all() {
        let call = |op, peer, sequence, is_chosen| {
            let call = Call { op, size: Some(8), dtype: None, comm: 0, nranks: 4, peer: Some(peer) };
            Calls::one(call, 1, sequence, is_chosen)
        };
        let all = call(Op::Send, 1, 5, false).and(call(Op::Recv, 3, 6, true)).and(call(Op::Recv, 3, 7, true));
        assert_eq!((all.call.op, all.sequence, all.call.peer), (Op::Recv, 6, None));
        assert_eq!((all.count, all.size, all.is_mixed), (3, Some(24), true));
    }
}
