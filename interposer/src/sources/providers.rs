//! Makes a call of each launch of a kernel that communicates and is not NCCL's. From here on it is counted, timed and
//! given ranges just as an ungrouped NCCL call is.

use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::{Call, KernelArguments, KernelName, LaunchFacts};

use crate::base::switches;
use crate::base::thread::Thread;
use crate::control::membership;
use crate::cuda::driver::{DeviceStream, Driver, Stream};
use crate::cuda::nccl::Shape;
use crate::sources::calls;
use crate::state::comm::Comm;
use crate::state::event::CallOrigin;
use crate::state::implied_comms::MOST_IMPLIED_COMMS;
use crate::state::process::Process;
use crate::state::rank::Rank;

/// Records the launch of the kernel `name` on `stream` as a call, if it is one. The call then awaits its launch on
/// `thread`, unless the stream is being captured.
///
/// A kernel that NCCL launches is part of NCCL's call. One that is launched while an NCCL group is open is left out
/// too, since it would be taken for a part of that group.
pub fn record(
    name: &'static KernelName,
    arguments: &dyn KernelArguments,
    stream: Stream,
    thread: &Thread,
) -> Option<()> {
    let family = name.family?;
    if !switches::watching_providers() || thread.in_nccl.is_set() || thread.group_depth.get() != 0 {
        return None;
    }
    let place = DeviceStream { stream, device: Driver::get()?.current_device()? };
    let facts = name.read_launch(arguments);
    let rank = match facts.nranks.zip(facts.member) {
        Some((nranks, rank)) => membership::rank_of_kernel(Process::existing()?, thread, place, Shape { nranks, rank }),
        None => membership::rank_on(Process::existing()?, thread, place),
    }?;
    let make = |nth, id| new_comm(rank, family.provider.implied_comm(nth), id, name, facts);
    let Some(comm) = rank.implied_comms.find_or_add(name, family.op, facts.nranks, make) else {
        rank.warn(format!(
            "over {MOST_IMPLIED_COMMS} different kernels are said to wait for peers, and the later ones are not \
             followed; narrow --comm-kernel"
        ));
        return None;
    };
    let nranks = comm.known_shape()?.nranks;
    let call = Call { op: family.op, size: facts.size, dtype: facts.dtype, comm: comm.index, nranks, peer: None };
    calls::count_or_capture(comm, call, stream, CallOrigin::new(None, 0), thread);
    Some(())
}

/// Makes the implied communicator with this `index` and `id`, at the first launch of the kernel `name`.
fn new_comm(rank: &'static Rank, index: u32, id: u64, name: &KernelName, facts: LaunchFacts) -> &'static Comm {
    let numbers = rank.register_comm(index, id, &name.base);
    // The journal gets only what the kernel has told. Within the process, a kernel that does not tell its number of
    // ranks is taken to span the job.
    let member = facts.member.unwrap_or(Communicator::UNKNOWN_RANK);
    rank.journal().set_comm_shape(numbers.slot, facts.nranks.unwrap_or(0), member);
    let shape = Shape { nranks: facts.nranks.unwrap_or_else(|| rank.process.world_size()), rank: member };
    Comm::implied(rank, numbers, id, name.qualified(), shape)
}
