//! The unit that is timed, a "batch": the NCCL calls that one thread launches together on one rank. That is one
//! ungrouped call, one group, or one replay of a CUDA graph.

use std::ffi::c_int;

use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, TransferEnds};
use rangeshim_protocol::{Call, Choice, Exchange, Layer, Numbering, Site};

use super::overhead::HostLaunch;
use crate::base::thread::ThreadId;
use crate::cuda::driver::{Context, CudaEvent, Stream};
use crate::state::backend::{NcclWork, SeenCall};

/// A timed NCCL group keeps the sender, receiver and sequence number of at most this many sends and receives, so that
/// reports can pair each send with its receive. A stage of a pipeline-parallel job makes four.
const MOST_TRANSFERS: usize = 4;

#[derive(Clone, Copy)]
pub struct BatchCalls {
    /// The call after which reports name these jointly launched NCCL calls: the first that a selector picked, or else
    /// the first. Its `peer` is set only if all the calls have the same peer rank.
    pub call: Call,
    pub comm_id: u64,
    pub sequence: u64,
    pub is_chosen: bool,
    pub count: u32,
    /// The sizes of all the NCCL calls that are launched together, added up.
    pub size: Option<u64>,
    /// Whether the NCCL calls that are launched together differ in operation or communicator.
    pub is_mixed: bool,
    /// Whether the calls include a send, a receive or a one-sided call. Such a call's kernel can stay on the GPU until
    /// the peer rank answers, and that rank may first need a call that this rank has yet to make. Sends and receives
    /// that make an all-to-all among all ranks count as a collective instead.
    pub may_stay_posted: bool,
    /// Whether the calls make an all-to-all whose parts for the different ranks differ in size.
    pub is_uneven: bool,
    /// The line of the job's source code that made `call`.
    pub site: Option<&'static Site>,
    pub layer: Option<&'static Layer>,
    pub choice: Option<&'static Choice>,
    /// The sender, receiver and sequence number of each call, if the calls are a few sends and receives on one
    /// communicator. Otherwise all are `None`.
    pub transfers: [Option<TransferEnds>; MOST_TRANSFERS],
}

impl BatchCalls {
    /// Describes a single NCCL call, to which others of its group can be added. `member` is the caller's rank number in
    /// the communicator, and `is_chosen` says that the call is to be timed.
    pub fn one(call: Call, comm_id: u64, member: Option<u32>, sequence: u64, is_chosen: bool) -> BatchCalls {
        let mut transfers = [None; MOST_TRANSFERS];
        // A send or a receive is kept as its sender, its receiver and its sequence number, by which a report pairs it
        // with its other half.
        if let Some(Numbering::Transfers { from, to, .. }) = member.and_then(|it| Numbering::of(&call, comm_id, it)) {
            transfers[0] = Some(TransferEnds(from, to, sequence));
        }
        BatchCalls {
            call,
            comm_id,
            sequence,
            is_chosen,
            count: 1,
            size: call.size,
            is_mixed: false,
            // The kernel of any call but a collective can stay on the GPU until a peer rank answers.
            may_stay_posted: !call.op.is_collective(),
            is_uneven: false,
            site: None,
            layer: None,
            choice: None,
            transfers,
        }
    }

    /// Returns these jointly launched NCCL calls with the single call `next` added at the end. Counts and sizes add up.
    /// The op and the sequence number are those of the first call that is to be timed, or else of the very first. The
    /// peer is kept only if all calls have the same.
    pub fn and(self, next: BatchCalls) -> BatchCalls {
        let named = if next.is_chosen && !self.is_chosen { next } else { self };
        let common_peer = if self.call.peer == next.call.peer { next.call.peer } else { None };
        // Reports pair each send with its receive by the peers and sequence numbers in `transfers`. Those are kept only
        // for an NCCL group that has nothing but sends and receives on one communicator.
        let are_all_transfers =
            self.transfers[0].is_some() && next.transfers[0].is_some() && self.comm_id == next.comm_id;
        let mut transfers = self.transfers;
        // Append the new send or receive to the group's list, which has one entry for each of the `count` calls so far.
        // If the list is full or the call does not belong in it, the list is emptied, and stays empty.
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
            layer: named.layer.or(self.layer),
            ..named
        }
    }

    /// Returns this group of calls, renamed as the one all-to-all that its sends and receives have turned out to be.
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

/// What is kept of a timed NCCL call, group or graph replay only while `explain` is tracing the job.
#[derive(Clone, Default)]
pub struct TracedBatch {
    /// The number, in the rank's journal of calls, of the first NCCL call in this launch.
    pub number: u64,
    /// If this launch is the replay of a CUDA graph: the NCCL groups and ungrouped calls that were captured into the
    /// graph, each with its group's number. Otherwise it is empty.
    pub parts: Vec<(u16, BatchCalls)>,
}

impl TracedBatch {
    /// Adds a call of a graph's replay to `parts`. Calls that were captured in one NCCL `group` make one part.
    pub fn add_replayed(&mut self, group: u16, call: BatchCalls) {
        // A `group` of 0 means that the call was in no group.
        match self.parts.last_mut().filter(|(known, _)| group != 0 && *known == group) {
            Some((_, calls)) => *calls = calls.and(call),
            None => self.parts.push((group, call)),
        }
    }
}

/// An NCCL call, group or graph replay that has been launched, and whose timing CUDA events have yet to be read.
#[derive(Clone)]
pub struct PendingBatch {
    /// The user's request (one policy, from when the process adopted it) under which these calls were timed.
    pub request: Request,
    pub calls: BatchCalls,
    pub traced: Option<TracedBatch>,
    pub launched: BatchLaunch,
}

/// The GPU work of a timed NCCL call, group or graph replay, and the CUDA events around that work.
#[derive(Clone, Copy)]
pub struct BatchLaunch {
    pub work: NcclWork,
    /// For how long `explain` had timed no calls before this launch, if it is the first of a burst.
    pub rested_ns: Option<u64>,
    /// The time of day just after the event `start` was recorded.
    pub enqueued: u64,
    /// The id of the thread that launched the first of the timed kernels.
    pub thread: u32,
    /// The time of day at which the launch of the last of the timed kernels returned.
    pub returned: u64,
    pub context: Context,
    pub stream: Stream,
    /// Whether the CUDA events have timing enabled. If they do not, they are polled to learn when the GPU passes them.
    pub keeps_time: bool,
    /// An extra CUDA event just before `start`. A few timed launches have one, to measure the time between two events
    /// with nothing between them.
    pub before_start: Option<CudaEvent>,
    pub start: CudaEvent,
    pub end: CudaEvent,
    /// How long the first kernel's launch took on the host, and whether the GPU was idle then. It is `None` until that
    /// launch has returned, and for launches that block.
    pub host_launch: Option<HostLaunch>,
}

/// At most this many CUDA streams are remembered for one NCCL group. NCCL launches on the first stream of each
/// communicator in a group.
const MOST_STREAMS: usize = 8;

/// An NCCL call, group or graph replay that may still get more calls or launch more kernels, and so cannot be read yet.
pub struct OpenBatch {
    /// The user's request (one policy, from when the process adopted it) under which the first of these calls was made.
    pub request: Request,
    pub calls: BatchCalls,
    pub traced: Option<TracedBatch>,
    streams: [Option<Stream>; MOST_STREAMS],
    pub phase: BatchPhase,
    /// Whether NCCL has launched a kernel for these calls.
    pub has_kernel: bool,
    /// Whether the latest kernel for these calls was launched by a non-blocking communicator's own thread.
    pub is_deferred: bool,
    /// Whether NCCL may yet launch a kernel for earlier calls on a stream that these calls use, so that a kernel there
    /// could belong to either.
    pub is_ambiguous: bool,
    pub launched: Option<BatchLaunch>,
    /// The events that time the whole call, in case it launches no kernel. See [`super::copy_engines`].
    pub around_call: Option<BatchLaunch>,
    /// The GPU of the first call.
    pub device: c_int,
    pub is_replayed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BatchPhase {
    Collecting(ThreadId),
    /// The thread that made the NCCL calls is inside the function that launches them, such as `ncclGroupEnd`. With
    /// `has_siblings`, that function also launches kernels of other ranks of this process.
    Launching {
        thread: ThreadId,
        has_siblings: bool,
    },
    /// The function that launches the NCCL calls has returned, but a non-blocking communicator may still launch their
    /// kernels. `generation` tells which policy's `Plan` the rank had then.
    Returned {
        generation: u64,
    },
}

impl OpenBatch {
    /// Begins to gather NCCL calls that will be launched together, with the first one that `thread` has made.
    pub fn new(seen: &SeenCall, thread: ThreadId, calls: BatchCalls, traced: Option<TracedBatch>) -> OpenBatch {
        let mut streams = [None; MOST_STREAMS];
        streams[0] = Some(seen.stream);
        let phase = BatchPhase::Collecting(thread);
        OpenBatch {
            request: seen.plan.request,
            calls,
            traced,
            streams,
            phase,
            has_kernel: false,
            is_deferred: false,
            is_ambiguous: false,
            launched: None,
            around_call: None,
            device: seen.comm.device,
            is_replayed: seen.origin.is_replayed,
        }
    }

    /// Adds another call of the same NCCL group, and remembers the call's CUDA stream if there is room.
    pub fn add(&mut self, calls: BatchCalls, stream: Stream) {
        self.calls = self.calls.and(calls);
        if let Some(slot) = self.streams.iter_mut().find(|slot| slot.is_none_or(|known| known == stream)) {
            *slot = Some(stream);
        }
    }

    pub fn is_of(&self, thread: ThreadId) -> bool {
        matches!(self.phase, BatchPhase::Collecting(own) | BatchPhase::Launching { thread: own, .. } if own == thread)
    }

    pub fn first_stream(&self) -> Option<Stream> {
        self.streams[0]
    }

    pub fn uses(&self, stream: Stream) -> bool {
        self.streams.contains(&Some(stream))
    }

    /// Whether these NCCL calls have returned with a kernel still to come, on a CUDA stream that the calls in `next`
    /// use too.
    pub fn may_launch_into(&self, next: &OpenBatch) -> bool {
        let Call { op, nranks, .. } = self.calls.call;
        // NCCL needs no kernel for calls with no data, or for a collective on a communicator of one rank.
        let needs_kernel = self.calls.size != Some(0) && (nranks > 1 || op.is_point_to_point());
        // These calls may still launch a kernel if they have had none. They also may if the kernel that was attributed
        // to them could have belonged to earlier calls on the same stream (`is_ambiguous`).
        matches!(self.phase, BatchPhase::Returned { .. })
            && needs_kernel
            && (!self.has_kernel || self.is_ambiguous)
            && next.streams.iter().flatten().any(|stream| self.uses(*stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rangeshim_protocol::Op;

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
