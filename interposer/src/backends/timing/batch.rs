//! What is timed: the calls that one thread launches together on one rank.

use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, TransferEnds};
use rangeshim_protocol::{Call, Choice, Exchange, Op, Site};

use super::overhead::HostLaunch;
use crate::base::thread::ThreadId;
use crate::cuda::driver::{Context, Stream, Timer};
use crate::state::backend::NcclWork;

/// The sends and receives of a batch that are matched with their other ends. A pipeline's stage makes up to four.
const MOST_TRANSFERS: usize = 4;

#[derive(Clone, Copy)]
pub struct BatchCalls {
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
    /// Whether the calls include a send, a receive or a one-sided call. Its kernel can stay on the GPU until a peer
    /// answers, and the peer may first need a call that this rank has yet to make. An exchange, in which every member
    /// takes part, counts as a collective and not as its sends and receives.
    pub may_stay_posted: bool,
    /// Whether they are an exchange whose shares differ in size.
    pub is_uneven: bool,
    /// Of `call`.
    pub site: Option<&'static Site>,
    pub choice: Option<&'static Choice>,
    /// One for each call, or else none.
    pub transfers: [Option<TransferEnds>; MOST_TRANSFERS],
}

impl BatchCalls {
    /// `member` is the rank's place in the communicator.
    pub fn one(call: Call, comm_id: u64, member: Option<u32>, sequence: u64, is_chosen: bool) -> BatchCalls {
        let mut transfers = [None; MOST_TRANSFERS];
        transfers[0] = member.zip(call.peer).and_then(|(member, peer)| match call.op {
            Op::Send => Some(TransferEnds(member, peer, sequence)),
            Op::Recv => Some(TransferEnds(peer, member, sequence)),
            _ => None,
        });
        BatchCalls {
            call,
            comm_id,
            sequence,
            is_chosen,
            count: 1,
            size: call.size,
            is_mixed: false,
            may_stay_posted: !call.op.is_collective(),
            is_uneven: false,
            site: None,
            choice: None,
            transfers,
        }
    }

    /// These calls, followed by the single call `next`.
    pub fn and(self, next: BatchCalls) -> BatchCalls {
        let named = if next.is_chosen && !self.is_chosen { next } else { self };
        let common_peer = if self.call.peer == next.call.peer { next.call.peer } else { None };
        let are_all_transfers =
            self.transfers[0].is_some() && next.transfers[0].is_some() && self.comm_id == next.comm_id;
        let mut transfers = self.transfers;
        match transfers.get_mut(self.count as usize) {
            Some(free) if are_all_transfers => *free = next.transfers[0],
            _ => transfers.fill(None),
        }
        BatchCalls {
            transfers,
            call: Call { peer: common_peer, ..named.call },
            count: self.count.saturating_add(1),
            size: self.size.zip(next.size).and_then(|(earlier, size)| earlier.checked_add(size)),
            is_mixed: self.is_mixed || (self.call.op, self.comm_id) != (next.call.op, next.comm_id),
            may_stay_posted: self.may_stay_posted || next.may_stay_posted,
            site: named.site.or(self.site),
            ..named
        }
    }

    /// These calls, which have turned out to be one exchange.
    pub fn as_exchange(self, Exchange { call, sequence, is_uneven }: Exchange) -> BatchCalls {
        let sequence = sequence.unwrap_or(times::NO_SEQUENCE);
        BatchCalls {
            call,
            sequence,
            size: call.size,
            is_mixed: false,
            may_stay_posted: !call.op.is_collective(),
            is_uneven,
            transfers: [None; MOST_TRANSFERS],
            ..self
        }
    }
}

/// What is kept of a batch only for a trace.
#[derive(Clone, Default)]
pub struct TracedBatch {
    /// The journal's number for its first call.
    pub number: u64,
    /// For a graph, the batches that were captured into it, each with the number of its NCCL group.
    pub parts: Vec<(u16, BatchCalls)>,
}

impl TracedBatch {
    pub fn add_replayed(&mut self, group: u16, call: BatchCalls) {
        match self.parts.last_mut().filter(|(known, _)| group != 0 && *known == group) {
            Some((_, calls)) => *calls = calls.and(call),
            None => self.parts.push((group, call)),
        }
    }
}

/// A batch that has been launched.
#[derive(Clone)]
pub struct PendingBatch {
    /// The request that had the batch timed.
    pub request: Request,
    pub calls: BatchCalls,
    pub traced: Option<TracedBatch>,
    pub launched: BatchLaunch,
}

/// A batch's work on the GPU, and the events around it.
#[derive(Clone, Copy)]
pub struct BatchLaunch {
    pub work: NcclWork,
    /// When `start` had been recorded.
    pub enqueued: u64,
    /// The thread that launched it, and when the launch of its last kernel returned.
    pub thread: u32,
    pub returned: u64,
    pub context: Context,
    pub stream: Stream,
    /// If not, `start` and `end` are one mark, which only tells when the GPU is done with the batch.
    pub keeps_time: bool,
    /// An event just before `start`, in the samples that measure what events cost.
    pub before_start: Option<Timer>,
    pub start: Timer,
    pub end: Timer,
    /// `None` until the launch of the first kernel has returned, and where that tells nothing.
    pub host_launch: Option<HostLaunch>,
}

/// Streams of one batch that are remembered. NCCL launches on the first of each communicator.
const MOST_STREAMS: usize = 8;

/// A batch whose time is not yet known to be complete.
pub struct OpenBatch {
    /// The request under which the batch's first call was made.
    pub request: Request,
    pub calls: BatchCalls,
    pub traced: Option<TracedBatch>,
    streams: [Option<Stream>; MOST_STREAMS],
    pub phase: BatchPhase,
    /// Whether a kernel of it has been seen, and whether that was on a thread of NCCL's own.
    pub has_kernel: bool,
    pub is_deferred: bool,
    /// Whether an earlier batch may yet launch on its stream, so that a kernel there could be either's.
    pub is_ambiguous: bool,
    pub launched: Option<BatchLaunch>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BatchPhase {
    Collecting(ThreadId),
    /// Its thread is inside the call that launches it. With `has_siblings`, that also launches other ranks' kernels.
    Launching {
        thread: ThreadId,
        has_siblings: bool,
    },
    /// That call has returned, and a non-blocking communicator may still launch for it, under the plan `generation`.
    Returned {
        generation: u64,
    },
}

impl OpenBatch {
    pub fn new(
        request: Request,
        thread: ThreadId,
        calls: BatchCalls,
        traced: Option<TracedBatch>,
        stream: Stream,
    ) -> OpenBatch {
        let mut streams = [None; MOST_STREAMS];
        streams[0] = Some(stream);
        let phase = BatchPhase::Collecting(thread);
        OpenBatch {
            request,
            calls,
            traced,
            streams,
            phase,
            has_kernel: false,
            is_deferred: false,
            is_ambiguous: false,
            launched: None,
        }
    }

    pub fn add(&mut self, calls: BatchCalls, stream: Stream) {
        self.calls = self.calls.and(calls);
        if let Some(slot) = self.streams.iter_mut().find(|slot| slot.is_none_or(|known| known == stream)) {
            *slot = Some(stream);
        }
    }

    pub fn is_of(&self, thread: ThreadId) -> bool {
        matches!(self.phase, BatchPhase::Collecting(own) | BatchPhase::Launching { thread: own, .. } if own == thread)
    }

    pub fn uses(&self, stream: Stream) -> bool {
        self.streams.contains(&Some(stream))
    }

    /// Whether this batch has returned and may still owe a kernel, on a stream that `next` uses too.
    pub fn may_launch_into(&self, next: &OpenBatch) -> bool {
        let Call { op, nranks, .. } = self.calls.call;
        let needs_kernel = self.calls.size != Some(0) && (nranks > 1 || op.is_point_to_point());
        matches!(self.phase, BatchPhase::Returned { .. })
            && needs_kernel
            && (!self.has_kernel || self.is_ambiguous)
            && next.streams.iter().flatten().any(|stream| self.uses(*stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_named_after_its_first_chosen_call_and_has_the_size_of_all() {
        let call = |op, peer, sequence, is_chosen| {
            let call = Call { op, size: Some(8), dtype: None, comm: 0, nranks: 4, peer: Some(peer) };
            BatchCalls::one(call, 1, Some(2), sequence, is_chosen)
        };
        let all = call(Op::Send, 1, 5, false).and(call(Op::Recv, 3, 6, true)).and(call(Op::Recv, 3, 7, true));
        assert_eq!((all.call.op, all.sequence, all.call.peer), (Op::Recv, 6, None));
        assert_eq!((all.count, all.size, all.is_mixed), (3, Some(24), true));
        assert_eq!(
            all.transfers,
            [Some(TransferEnds(2, 1, 5)), Some(TransferEnds(3, 2, 6)), Some(TransferEnds(3, 2, 7)), None]
        );
        for too_much in
            [all.and(call(Op::Reduce, 0, 0, true)), all.and(call(Op::Send, 1, 6, true)).and(call(Op::Send, 1, 7, true))]
        {
            assert_eq!(too_much.and(call(Op::Send, 1, 8, true)).transfers, [None; MOST_TRANSFERS]);
        }
    }
}
