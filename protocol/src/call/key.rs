//! Identifies an operation across ranks. Every rank that takes part works out the same key from its own call.
//!
//! Take a communicator of two ranks, with the id 7:
//!
//! ```text
//! rank 0          rank 1          key
//! allreduce       allreduce       Collectives { comm: 7 }, #0
//! send to 1       recv from 0     Transfers { comm: 7, from: 0, to: 1 }, #0
//! allgather       allgather       Collectives { comm: 7 }, #1
//! ```

use super::op::Op;
use super::record::Call;

/// A sequence of operations that all their ranks make in the same order, so that counting them gives each operation the
/// same number on every rank. The collectives of one communicator are an example. To support a communication library
/// other than NCCL, this module needs only a new variant here.
///
/// `comm` is the id that a communicator has on all its members. `from` and `to` are ranks within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Numbering {
    Collectives {
        comm: u64,
    },
    /// The all-to-alls on one communicator that are made of grouped sends and receives. See
    /// [`Exchange`](super::Exchange).
    Exchanges {
        comm: u64,
    },
    /// The sends from one rank to another, and the receives that match them.
    Transfers {
        comm: u64,
        from: u32,
        to: u32,
    },
}

impl Numbering {
    /// Returns the operations among which `call` gets its sequence number: the collectives of its communicator, for
    /// example, or the sends from one rank to another. `comm` is the communicator's id, and `member` is the caller's
    /// rank in it. A one-sided call gives `None`, since no peer makes a matching call.
    pub fn of(call: &Call, comm: u64, member: u32) -> Option<Numbering> {
        match (call.op, call.peer) {
            (Op::Send, Some(to)) => Some(Numbering::Transfers { comm, from: member, to }),
            (Op::Recv, Some(from)) => Some(Numbering::Transfers { comm, from, to: member }),
            (op, _) => Numbering::of_collective(op, comm),
        }
    }

    /// Returns the operations among which a collective `op` on the communicator `comm` gets its sequence number, or
    /// `None` if `op` is no collective.
    pub fn of_collective(op: Op, comm: u64) -> Option<Numbering> {
        match op {
            // An `alltoallv` is really a group of sends and receives, so it is counted apart from NCCL's collectives.
            Op::AllToAllV => Some(Numbering::Exchanges { comm }),
            _ => op.is_collective().then_some(Numbering::Collectives { comm }),
        }
    }

    /// Returns the id of the communicator on which these operations run.
    pub fn comm(self) -> u64 {
        let (Numbering::Collectives { comm } | Numbering::Exchanges { comm } | Numbering::Transfers { comm, .. }) =
            self;
        comm
    }
}

/// Identifies one collective, or one send and its receive, by a key that is equal on all the ranks that take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationKey {
    pub numbering: Numbering,
    /// How many operations with the same `numbering` came before this one.
    pub sequence: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbering(op: Op, peer: Option<u32>, member: u32) -> Option<Numbering> {
        Numbering::of(&Call { op, size: Some(4), dtype: None, comm: member, nranks: 2, peer }, 7, member)
    }

    #[test]
    fn both_ends_of_a_send_name_it_alike_and_the_way_back_is_numbered_apart() {
        assert_eq!(numbering(Op::Send, Some(1), 0), numbering(Op::Recv, Some(0), 1));
        assert_ne!(numbering(Op::Send, Some(1), 0), numbering(Op::Send, Some(0), 1));
    }

    #[test]
    fn collectives_of_all_kinds_share_one_numbering_and_exchanges_have_their_own() {
        assert_eq!(numbering(Op::AllReduce, None, 0), numbering(Op::Broadcast, Some(0), 1));
        assert_eq!(numbering(Op::AllToAllV, None, 0), Some(Numbering::Exchanges { comm: 7 }));
        assert_eq!(numbering(Op::PutSignal, Some(1), 0), None);
    }
}
