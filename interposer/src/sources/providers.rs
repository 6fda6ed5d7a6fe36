//! Makes a call of each launch of a kernel that communicates and is not NCCL's. From here on it is counted, timed and
//! given ranges just as an ungrouped NCCL call is.

use rangeshim_protocol::{Call, KernelArguments, KernelName};

use crate::base::switches;
use crate::base::thread::Thread;
use crate::control::membership;
use crate::cuda::driver::{DeviceStream, Driver, Stream};
use crate::sources::calls;
use crate::state::event::CallOrigin;
use crate::state::implied_comms::MOST_IMPLIED_COMMS;
use crate::state::process::Process;

/// Records the launch of the kernel `name` on `stream` as a call, if it is one. The call then awaits its launch on
/// `thread`, unless the stream is being captured.
///
/// A kernel that NCCL launches is part of NCCL's call. One that is launched while an NCCL group is open is left out too,
/// since it would be taken for a part of that group.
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
    let rank = membership::rank_on(Process::existing()?, thread, place)?;
    let facts = name.read_launch(arguments);
    let Some(comm) = rank.implied_comms.find_or_add(rank, name, family, facts) else {
        rank.warn(format!(
            "over {MOST_IMPLIED_COMMS} different kernels are said to wait for peers, and the later ones are not \
             followed; narrow --comm-kernel"
        ));
        return None;
    };
    let nranks = comm.known_shape()?.nranks;
    let call = Call { op: family.op, size: facts.size, dtype: facts.dtype, comm: comm.index, nranks, peer: None };
    let origin = CallOrigin { reduction: None, group: 0, is_replayed: false, stack: None };
    calls::count_or_capture(comm, call, stream, origin, thread);
    Some(())
}
