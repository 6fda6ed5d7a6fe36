//! An exchange: an NCCL group of sends and receives that covers every member of one communicator. It is how PyTorch
//! does an uneven all-to-all.

use std::collections::BTreeSet;

use super::op::Op;
use super::record::Call;

/// In a smaller communicator, a pipeline's transfers to its neighbours cover all other members too. So there an
/// exchange must include the rank itself, as PyTorch's does.
const FEWEST_WITHOUT_SELF: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exchange {
    /// Its size is what the rank sends, its own share included, as nccl-tests counts an all-to-all.
    pub call: Call,
    /// Its number among the communicator's exchanges, unless other transfers have made that unknown.
    pub sequence: Option<u64>,
    /// Whether its shares differ in size.
    pub is_uneven: bool,
}

impl Exchange {
    /// The exchange, if that is what `transfers` are: the sends and receives of one group on one communicator, with
    /// their sequence numbers. `member` is the caller's rank in that communicator.
    pub fn of(transfers: &[(Call, u64)], member: Option<u32>) -> Option<Exchange> {
        let &(first, first_sequence) = transfers.first().filter(|(call, _)| transfers.len() >= call.nranks as usize)?;
        let of = |op: Op| transfers.iter().filter(move |(call, _)| call.op == op);
        let peers = |op| of(op).filter_map(|(call, _)| call.peer).collect::<BTreeSet<_>>();
        let (receivers, nranks) = (peers(Op::Send), first.nranks);
        let lacks_only_self = nranks >= FEWEST_WITHOUT_SELF
            && receivers.len() as u32 == nranks - 1
            && member.is_some_and(|member| !receivers.contains(&member));
        if receivers != peers(Op::Recv) || !(receivers.len() as u32 == nranks || lacks_only_self) {
            return None;
        }
        let sent = of(Op::Send).try_fold(0u64, |sum, (call, _)| sum.checked_add(call.size?));
        let size =
            sent.map(|sent| if lacks_only_self { sent.saturating_add(sent / u64::from(nranks - 1)) } else { sent });
        let dtype = first.dtype.filter(|_| transfers.iter().all(|(call, _)| call.dtype == first.dtype));
        let to_self = of(Op::Send).find(|(call, _)| member.is_some() && call.peer == member);
        let shared = Some(first_sequence).filter(|first| transfers.iter().all(|(_, sequence)| sequence == first));
        Some(Exchange {
            call: Call { op: Op::AllToAllV, size, dtype, peer: None, ..first },
            sequence: to_self.map(|(_, sequence)| *sequence).or(shared),
            is_uneven: transfers.iter().any(|(call, _)| call.size != first.size),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size of rank 0's exchange. It sends `10 * (peer + 1)` bytes to each of `to`, and receives from `from`.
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
