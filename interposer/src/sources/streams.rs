//! Updates each rank's set of the CUDA streams on which it has run NCCL work.

use crate::base::guard;
use crate::cuda::driver::{DeviceStream, Driver, Stream};
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::sync::capture;

/// Adds `stream` to the streams of `rank`, since the job is about to run NCCL work on it.
#[inline]
pub fn note(rank: &Rank, stream: DeviceStream) {
    if !rank.streams.has_in_first_table(stream) && !rank.streams.has(stream) {
        add(rank, stream);
    }
}

/// Adds a new CUDA stream, with its context, to the rank's set. The driver is asked for the context now, because a
/// stream's handle is sure to be valid only while the job is using it.
#[cold]
fn add(rank: &Rank, stream: DeviceStream) {
    guard::contain(|| {
        // No context is stored for a default stream, which belongs to whichever context is current, or for a stream
        // that is being captured, which we do not query.
        let may_ask = !stream.stream.is_default() && !capture::records(stream.stream);
        let context = if may_ask { Driver::get().and_then(|driver| driver.context_of(stream.stream)) } else { None };
        rank.streams.add(stream, context);
    });
}

/// Removes `stream` from every rank. The job is about to destroy it, and querying it afterwards could crash the driver.
pub fn forget(stream: Stream) {
    let Some(process) = Process::existing() else { return };
    // Another thread may be querying the job's CUDA streams for us. Wait for that to finish, and block new queries
    // until no rank lists this stream, which the job is about to destroy.
    let _no_query = process.pause_questions();
    for rank in process.ranks() {
        rank.streams.remove(stream);
        rank.launchers.streams.remove(stream);
    }
}
