//! Recognises an exchange, which is an all-to-all written as an NCCL group of sends and receives, when that group ends.

use rangeshim_protocol::Exchange;

use crate::base::thread::Thread;
use crate::cuda::driver::DeviceStream;
use crate::ranges;
use crate::state::backend::BatchStage;
use crate::state::event::Event;
use crate::state::process;
use crate::state::rank::GroupedTransfer;

/// Stores a send or a receive of an open NCCL group, to find out at the group's end whether it is part of an
/// all-to-all.
pub fn add(thread: &Thread, transfer: GroupedTransfer) {
    thread.has_transfers.set(true);
    thread.has_followed_calls.set(true);
    transfer.comm.rank.transfers.lock().push(transfer);
}

/// Finds the all-to-alls among the sends and receives of the NCCL group that `thread` has just ended, and tries each
/// all-to-all against the user's selectors.
#[inline]
pub fn end_group(thread: &Thread) {
    if thread.has_transfers.take() {
        for rank in process::ranks_in(thread.waiting_ranks()) {
            // `rank.transfers` holds the sends and receives of every thread's open NCCL group. Remove this thread's
            // from it, and look for an all-to-all among those of each communicator.
            let mut of_thread: Vec<_> = rank.transfers.lock().extract_if(.., |it| it.thread == thread.id()).collect();
            of_thread.sort_by_key(|transfer| transfer.comm.index);
            of_thread
                .chunk_by(|one, next| one.comm.index == next.comm.index)
                .for_each(|transfers| count(thread, transfers));
        }
    }
}

/// If the sends and receives in `transfers`, all of one NCCL group and one communicator, make an all-to-all, tries it
/// against the user's selectors and reports it to the back end that observes calls.
fn count(thread: &Thread, transfers: &[GroupedTransfer]) {
    // The all-to-all (`exchange`) takes its stream and call site from its first send or receive.
    let GroupedTransfer { comm, stream, sequence, origin, .. } = transfers[0];
    let calls: Vec<_> = transfers.iter().map(|transfer| (transfer.call, transfer.sequence)).collect();
    let Some(exchange) = Exchange::of(&calls, comm.known_shape().map(|shape| shape.rank)) else { return };
    let rank = comm.rank;
    let plan = comm.rank.plan();
    let (matches, place) = plan.matches(comm, &exchange.call, &origin);
    // Number this all-to-all by how many came before it on its communicator. That is worked out from the sequence
    // numbers of its sends and receives, and is unknown if the job has made unrelated ones. Then the sequence number of
    // its first send or receive is used instead.
    let sequence = exchange.sequence.unwrap_or(sequence);
    let event = Event::Call { call: exchange.call, sequence, first_use: sequence == 0, place };
    let counted = ranges::count_matches(rank, thread, matches, event, DeviceStream { stream, device: comm.device });
    rank.tell_observer(thread, BatchStage::Exchange { comm, exchange: &exchange, calls: calls.len(), counted });
}
