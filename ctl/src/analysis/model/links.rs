//! What joins the calls of different ranks into operations.

use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::{Call, Op};

/// Operations of which every rank that takes part makes the same number, in the same order. Communicators are known
/// by their id, and ranks by their place in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Link {
    Collectives(u64),
    Transfers { comm: u64, from: u32, to: u32 },
}

impl Link {
    /// `None` for a one-sided call, which nobody answers.
    pub fn of(call: &Call, comm: &Communicator) -> Option<Link> {
        match (call.op, call.peer) {
            (Op::Send, Some(to)) => Some(Link::Transfers { comm: comm.id, from: comm.rank, to }),
            (Op::Recv, Some(from)) => Some(Link::Transfers { comm: comm.id, from, to: comm.rank }),
            (op, _) => op.is_collective().then_some(Link::Collectives(comm.id)),
        }
    }

    pub fn comm(self) -> u64 {
        let (Link::Collectives(comm) | Link::Transfers { comm, .. }) = self;
        comm
    }
}
