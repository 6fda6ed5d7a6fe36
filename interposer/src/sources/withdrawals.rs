//! Takes back the record of NCCL calls that have launched nothing, because NCCL refused them or only simulated them.
//!
//! A call is recorded before it is forwarded, since it may never return. If a refused call stayed counted, each later
//! call of its rank would be paired with the wrong call of the other ranks.

use rangeshim_protocol::Call;

use crate::base::guard;
use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::driver::Stream;
use crate::cuda::nccl::NcclResult;
use crate::sources::graphs;
use crate::state::comm::{self, Comm};
use crate::state::process::{self, Process};
use crate::sync::{capture, nonblocking};

/// Returns NCCL's `result` for an ungrouped collective on `comm` that has taken a fast path, after acting on it.
#[inline(always)]
pub fn after_collective(comm: &Comm, result: NcclResult) -> NcclResult {
    // The results that need action are numbered from `ncclInvalidArgument` up. A test for success instead would make
    // the compiler build the result anew, which costs the fast paths two instructions.
    if result.0 < NcclResult::INVALID_ARGUMENT.0 { result } else { after_unusual_collective(comm, result) }
}

#[cold]
#[inline(never)]
fn after_unusual_collective(comm: &Comm, result: NcclResult) -> NcclResult {
    if nonblocking::note(result).is_refusal() {
        comm.take_back_collective();
        comm.rank.journal().withdraw_latest_call(comm.slot);
    }
    // If the compiler sees that this returns its argument, it keeps that in a register, which each fast path must then
    // save and restore.
    std::hint::black_box(result)
}

/// Withdraws `call`, the latest on `comm`, which was made on `stream` outside a group.
#[cold]
pub fn withdraw_call(comm: &Comm, call: &Call, stream: Stream) {
    guard::contain(|| {
        if capture::records(stream) {
            return graphs::drop_call(stream);
        }
        comm.take_back_sequence(call);
        comm.rank.journal().withdraw_latest_call(comm.slot);
    });
}

/// Withdraws the calls of the NCCL group that `thread` has just ended, which `ranks` have made. NCCL drops a whole
/// group if it has refused one of its calls.
#[cold]
pub fn withdraw_group(thread: &Thread, ranks: BatchRanks) {
    let group = thread.number_of_ended_group();
    guard::contain(|| {
        if capture::any()
            && let Some(process) = Process::existing()
        {
            process.graphs.drop_latest_group(group);
        }
        for rank in process::ranks_in(ranks) {
            let comms = Vec::from_iter(comm::alive().map(|(comm, _)| comm).filter(|comm| comm.rank.slot == rank.slot));
            for (number, call) in rank.journal().calls_of_group(group).take(thread.calls_of(rank.slot) as usize) {
                if let Some(comm) = comms.iter().find(|comm| comm.index == call.comm) {
                    comm.take_back_sequence(&call);
                    rank.journal().withdraw_call(comm.slot, number);
                }
            }
        }
    });
}
