//! What is timed: the calls that one thread launches together on one rank.

use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, TransferEnds};
use rangeshim_protocol::{Call, Choice, Exchange, Op, Site};

use super::overhead::HostLaunch;
use crate::base::thread::ThreadId;
use crate::cuda::driver::{Context, CudaEvent, Stream};
use crate::state::backend::NcclWork;

/// A batch keeps the ends of at most this many sends and receives, so that reports can pair them up. A pipeline stage
/// makes four.
const MOST_TRANSFERS: usize = 4;

#[derive(Clone, Copy)]
pub struct BatchCalls {
    /// The call that the batch is named after: the first that a selector chose, or else the first. It has a peer only
    /// if all the batch's calls have the same peer.
    pub call: Call,
    pub comm_id: u64,
    pub sequence: u64,
    pub is_chosen: bool,
    pub count: u32,
    /// The sizes of all the batch's calls, added up.
    pub size: Option<u64>,
    /// Whether the batch's calls differ in op or communicator.
    pub is_mixed: bool,
    /// Whether the calls include a send, a receive or a one-sided call. Its kernel can stay on the GPU until a peer
    /// answers, and the peer may first need a call that this rank has yet to make. An exchange, in which every member
    /// takes part, counts as a collective and not as its sends and receives.
    pub may_stay_posted: bool,
    /// Whether the calls make an all-to-all whose shares differ in size.
    pub is_uneven: bool,
    /// The line of the job that made `call`.
    pub site: Option<&'static Site>,
    pub choice: Option<&'static Choice>,
    /// The ends of each call, if the batch is a few sends and receives on one communicator. Otherwise all are `None`.
    pub transfers: [Option<TransferEnds>; MOST_TRANSFERS],
}

impl BatchCalls {
    /// Describes a batch of one call. `member` is the rank's place in the communicator, and `is_chosen` asks for the
    /// call to be timed.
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

    /// Returns this batch with the single call `next` added at its end. The batch is named after its first chosen call,
    /// and keeps the ends of its sends and receives only while it has nothing else and they fit.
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

    /// Returns the batch, renamed as the one all-to-all that its sends and receives have turned out to be.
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

/// What is kept of a batch only while `explain` is tracing.
#[derive(Clone, Default)]
pub struct TracedBatch {
    /// The journal's number for the batch's first call.
    pub number: u64,
    /// The batches that were captured into the graph, each with the number of its NCCL group. It is empty unless the
    /// batch is a graph's replay.
    pub parts: Vec<(u16, BatchCalls)>,
}

impl TracedBatch {
    /// Adds a call of a graph's replay to `parts`. Calls that were captured in one NCCL `group` make one part.
    pub fn add_replayed(&mut self, group: u16, call: BatchCalls) {
        match self.parts.last_mut().filter(|(known, _)| group != 0 && *known == group) {
            Some((_, calls)) => *calls = calls.and(call),
            None => self.parts.push((group, call)),
        }
    }
}

/// A batch that has been launched, and whose events have yet to be read.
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
    /// The time of day just after the event `start` was recorded.
    pub enqueued: u64,
    /// The thread that launched the batch.
    pub thread: u32,
    /// When the launch of the batch's last kernel returned.
    pub returned: u64,
    pub context: Context,
    pub stream: Stream,
    /// Whether the events keep time. If they do not, `start` and `end` are one event, which only tells that the batch
    /// has finished.
    pub keeps_time: bool,
    /// An extra event just before `start`. A few samples have one, to measure how long two events with nothing between
    /// them take.
    pub before_start: Option<CudaEvent>,
    pub start: CudaEvent,
    pub end: CudaEvent,
    /// What the host saw of the first kernel's launch. It is `None` until that launch has returned, and for launches
    /// that block.
    pub host_launch: Option<HostLaunch>,
}

/// A batch remembers at most this many streams. NCCL launches on the first stream of each communicator in a group.
const MOST_STREAMS: usize = 8;

/// A batch that may still get more calls or more kernels.
pub struct OpenBatch {
    /// The request under which the batch's first call was made.
    pub request: Request,
    pub calls: BatchCalls,
    pub traced: Option<TracedBatch>,
    streams: [Option<Stream>; MOST_STREAMS],
    pub phase: BatchPhase,
    /// Whether a kernel of the batch has been launched.
    pub has_kernel: bool,
    /// Whether the batch's latest kernel was launched by a non-blocking communicator's own thread.
    pub is_deferred: bool,
    /// Whether an earlier batch may yet launch on this batch's stream, so that a kernel there could belong to either.
    pub is_ambiguous: bool,
    pub launched: Option<BatchLaunch>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BatchPhase {
    Collecting(ThreadId),
    /// The batch's thread is inside the call that launches it. With `has_siblings`, that call also launches other
    /// ranks' kernels.
    Launching {
        thread: ThreadId,
        has_siblings: bool,
    },
    /// The launching call has returned, under the plan of this `generation`. A non-blocking communicator may still
    /// launch kernels.
    Returned {
        generation: u64,
    },
}

impl OpenBatch {
    /// Begins a batch with the first call that `thread` has made for it.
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

    /// Adds another call of the batch's group, and remembers the call's stream if there is room.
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

    /// Whether this batch's call has returned with a kernel still to come, on a stream that the batch `next` uses too.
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
