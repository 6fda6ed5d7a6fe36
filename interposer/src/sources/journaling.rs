//! Writes a call in its rank's journal, in full or only by its op, and gives the call its sequence number.

use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::Call;
use rangeshim_protocol::journal::Details;

use crate::base::clock;
use crate::cuda::driver::Stream;
use crate::state::comm::Comm;
use crate::state::event::CallOrigin;

/// What was learnt about an NCCL call while recording it in the rank's journal.
#[derive(Default)]
pub struct Journaled {
    pub sequence: u64,
    /// Whether this is the rank's first call with this op, size, type and communicator.
    pub first_use: bool,
    /// The call's number among all calls of its rank, or 0 if the rank's journal is only in memory and so lists no
    /// single calls.
    pub number: u64,
    /// When the call was made, or 0 if the rank's journal is only in memory and so keeps no times.
    pub time: u64,
}

/// Records an NCCL call in full in its rank's journal: adds it to the count of equal calls and, if the journal is a
/// file (`store.shared`), appends it to the ring buffer of the latest calls.
///
/// In the result, `sequence` is the call's sequence number, which is the same on all ranks that take part. `number` is
/// its position among all this rank's logged calls, and `time` is in nanoseconds since the Unix epoch; those two are 0
/// if the journal is not a file.
pub fn journal_call(comm: &Comm, call: &Call, stream: Stream, origin: &CallOrigin) -> Journaled {
    let rank = comm.rank;
    let first_use = rank.journal().tally(call);
    // Reading a stack is too slow for every call. With the line of the first among equal calls, a hang's verdict can
    // name lines even if nothing was asked of the job.
    if first_use && rank.store.shared {
        let stack = if origin.is_replayed { origin.place.stack } else { rank.process.stacks.current_in_python() };
        if let Some(site) = stack.and_then(|stack| rank.text_id(&stack.site)) {
            rank.journal().set_first_site(call, site);
        }
    }
    Journaled { first_use, ..log_call(comm, call, stream, origin) }
}

/// Does what [`journal_call`] does, for a call that has already been added to the count of equal calls.
#[inline(always)]
pub fn log_call(comm: &Comm, call: &Call, stream: Stream, origin: &CallOrigin) -> Journaled {
    let rank = comm.rank;
    let &CallOrigin { reduction, group, is_replayed, place, .. } = origin;
    // The call's site and its layer are each stored once in the journal, and then named by an id.
    let site = place.stack.and_then(|stack| rank.text_id(&stack.site));
    let layer = place.layer.and_then(|layer| rank.layer_id(layer));
    let time = if rank.store.shared { clock::now() } else { 0 };
    let journal = rank.journal();
    let sequence = comm.next_sequence(call);
    let mut journaled = Journaled { sequence, first_use: false, number: 0, time };
    if rank.store.shared {
        // `lane` is a small, reused number that tells the rank's live communicators apart. A communicator that the job
        // makes anew in each training step gets the same one each time.
        let details = Details {
            time,
            stream: stream.0 as u64,
            reduction,
            is_replayed,
            group,
            lane: comm.lane,
            site,
            layer,
            is_withdrawn: false,
        };
        journaled.number = journal.log_call(comm.slot, call, sequence, &details);
    }
    journaled
}

/// Gives an NCCL call its sequence number, and counts it in the journal by its op alone. That is cheaper than a full
/// record, and if the selectors match nothing, it is enough to tell the user which ops the job ran instead.
pub fn tally_op(comm: &Comm, call: &Call) -> Journaled {
    if let Some(tally) = comm.by_op[call.op as usize].get() {
        tally.fetch_add(1, Relaxed);
    } else {
        // This is the first call of its op on this communicator, or the journal had no room to count the earlier ones.
        // Count it in the rank's journal without its size, type and peer, so that all such calls share one counter. The
        // communicator caches that counter in `by_op` for later calls.
        let journal = comm.rank.journal();
        let without_details = Call { size: None, dtype: None, peer: None, ..*call };
        journal.tally(&without_details);
        if let Some(tally) = journal.tally_of(&without_details) {
            _ = comm.by_op[call.op as usize].set(tally);
        }
    }
    Journaled { sequence: comm.next_sequence(call), ..Journaled::default() }
}
