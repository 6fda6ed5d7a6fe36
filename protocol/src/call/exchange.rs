//! Recognises an *exchange*: an NCCL group of sends and receives that covers every member of one communicator. That is
//! how PyTorch does an uneven all-to-all, so the group is treated as a single `alltoallv`.
//!
//! These are groups of rank 0, in which each send has 10 bytes:
//!
//! ```text
//! ranks   sends to   receives from   verdict
//! 2       0 1        0 1             an exchange of 20 bytes
//! 4       1 2 3      1 2 3           an exchange of 40 bytes: the rank's own share is taken to be the mean
//! 2       1          1               no exchange, since a pipeline's stage does the same
//! 4       1          3               no exchange, but a step of a ring
//! ```

use std::collections::BTreeSet;

use super::op::Op;
use super::record::Call;

/// A group of sends and receives without the rank's transfer to itself counts as an all-to-all only in a communicator
/// of at least this many ranks. In a smaller one, a pipeline's transfers to its neighbours cover all other ranks too.
/// PyTorch's all-to-all always includes the transfer to self.
const FEWEST_WITHOUT_SELF: u32 = 4;

/// An NCCL group of sends and receives that covers a whole communicator, seen as one all-to-all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exchange {
    /// The group of sends and receives, as one `alltoallv` call. Its size is what the rank sends, its own share
    /// included, as nccl-tests counts an all-to-all.
    pub call: Call,
    /// How many all-to-alls of grouped sends and receives came before this one on the communicator. It is worked out
    /// from the sequence numbers of the sends and receives, and is `None` if unrelated ones have made those numbers
    /// differ.
    pub sequence: Option<u64>,
    /// Whether the sends and receives that make up this all-to-all differ in size.
    pub is_uneven: bool,
}

impl Exchange {
    /// Recognises an all-to-all ("exchange") that is written as grouped sends and receives. Returns `None` unless
    /// `transfers` both send to and receive from every rank of the communicator, or, in one of at least
    /// `FEWEST_WITHOUT_SELF` ranks, every rank but the calling one.
    ///
    /// `transfers` are the sends and receives of one NCCL group on one communicator, each with its sequence number.
    /// `member` is the calling rank's number in that communicator, if known.
    pub fn of(transfers: &[(Call, u64)], member: Option<u32>) -> Option<Exchange> {
        let &(first, _) = transfers.first()?;
        let nranks = first.nranks;
        if transfers.len() < nranks as usize {
            return None;
        }
        let calls = || transfers.iter().map(|(call, _)| call);
        let peers_of = |op| BTreeSet::from_iter(calls().filter(|call| call.op == op).filter_map(|call| call.peer));
        let destinations = peers_of(Op::Send);
        let reaches_all = destinations.len() as u32 == nranks;
        // A group that omits the rank's send to itself counts as an all-to-all only in a large enough communicator. In
        // a small one, a pipeline stage's sends to its neighbours reach all other ranks too.
        let lacks_only_self = nranks >= FEWEST_WITHOUT_SELF
            && destinations.len() as u32 == nranks - 1
            && member.is_some_and(|member| !destinations.contains(&member));
        if !(reaches_all || lacks_only_self) || destinations != peers_of(Op::Recv) {
            return None;
        }

        let mut call = Exchange::call_of(&first, calls());
        if lacks_only_self {
            // An all-to-all's size includes the share that a rank sends to itself. This group of sends and receives has
            // no such send, so estimate that share as the mean of the sends to the other ranks.
            call.size = call.size.map(|sent| sent.saturating_add(sent / u64::from(nranks - 1)));
        }
        Some(Exchange {
            call,
            sequence: exchange_sequence(transfers, member),
            is_uneven: calls().any(|call| call.size != first.size),
        })
    }

    /// The `alltoallv` call that stands for `transfers`, which begin with `first`. Its size is the sum of the sends,
    /// and is `None` if a size is unknown or the sum overflows.
    pub fn call_of<'a>(first: &Call, mut transfers: impl Iterator<Item = &'a Call> + Clone) -> Call {
        let mut sends = transfers.clone().filter(|call| call.op == Op::Send);
        let size = sends.try_fold(0u64, |sum, call| sum.checked_add(call.size?));
        let dtype = if transfers.all(|call| call.dtype == first.dtype) { first.dtype } else { None };
        Call { op: Op::AllToAllV, size, dtype, peer: None, ..*first }
    }
}

/// Works out how many all-to-all exchanges came before the one made of `transfers`, from their sequence numbers.
///
/// Sends and receives are numbered separately for each peer. The rank `member` is taken to send to itself only in
/// all-to-alls, so that send's sequence number is the answer. Without such a send, the answer is known only if all the
/// transfers have the same sequence number.
fn exchange_sequence(transfers: &[(Call, u64)], member: Option<u32>) -> Option<u64> {
    let is_send_to_self = |call: &Call| call.op == Op::Send && member.is_some() && call.peer == member;
    if let Some(&(_, sequence)) = transfers.iter().find(|(call, _)| is_send_to_self(call)) {
        return Some(sequence);
    }
    let &(_, first_sequence) = transfers.first()?;
    transfers.iter().all(|(_, sequence)| *sequence == first_sequence).then_some(first_sequence)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the size of the exchange in which rank 0 sends `10 * (peer + 1)` bytes to each peer in `to`, and
    /// receives from each in `from`. Returns `None` if those transfers are no exchange.
    fn size(nranks: u32, to: &[u32], from: &[u32]) -> Option<u64> {
        let call = |op, peer: &u32| {
            (Call { op, size: Some(10 * u64::from(peer + 1)), dtype: None, comm: 0, nranks, peer: Some(*peer) }, 7)
        };
        let transfers = to.iter().map(|peer| call(Op::Send, peer)).chain(from.iter().map(|peer| call(Op::Recv, peer)));
        let exchange = Exchange::of(&transfers.collect::<Vec<_>>(), Some(0))?;
        assert_eq!((exchange.call.op, exchange.sequence), (Op::AllToAllV, Some(7)));
        exchange.call.size
    }

    #[test]
    fn its_size_is_what_the_rank_sends_with_a_mean_share_for_itself_if_it_sends_itself_none() {
        assert_eq!(size(2, &[0, 1], &[1, 0]), Some(30));
        assert_eq!(size(4, &[1, 2, 3], &[1, 2, 3]), Some(120));
    }

    #[test]
    fn pipelines_rings_gathers_and_groups_that_miss_a_member_are_none() {
        assert_eq!([size(2, &[1], &[1]), size(3, &[1, 2], &[1, 2]), size(4, &[1], &[3])], [None; 3]);
        assert_eq!([size(4, &[0], &[0, 1, 2, 3]), size(4, &[0, 1, 2], &[0, 1, 2]), size(4, &[], &[])], [None; 3]);
    }
}
