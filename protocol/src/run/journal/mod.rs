//! The journal: one preallocated record of what a rank did.
//!
//! [`Journal`] is the file's layout. Every field is atomic, so hooks on any thread write it in
//! mapped memory with no lock and no system call, and whatever they wrote outlives the process.
//! [`Snapshot`] is the same content as ordinary values.

mod arrivals;
mod calls;
mod comm_calls;
mod details;
mod file;
mod format1;
mod layout;
mod live;
mod notes;
mod pulse;
mod range;
mod read;
mod snapshot;
#[cfg(test)]
mod tests;
mod withdrawals;
mod write;

pub use arrivals::{Arrival, PassLaunch};
pub use calls::CommSlot;
pub use comm_calls::{CallStage, CommCall, LatestCommCall};
pub use details::{Details, TextId};
pub use file::{Calls, EXTENSION, ReadError, copy, copy_with, count_calls, decode, files_in, read, read_with};
pub use layout::{Journal, MAX_COMMS, MAX_RANGES};
pub use pulse::{Joining, Pause, Pulse, Streams};
pub use range::{Flags, Range, RangeKernel, RangeState, Subject};
pub use snapshot::{
    Communicator, GpuLimits, Identity, Liveness, Origin, Progress, Recent, STALE_SECONDS, Snapshot, Tally,
};

/// Returns the nanoseconds since the Unix epoch, which are the journal's unit of time.
pub fn now() -> u64 {
    let since_epoch = std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH);
    since_epoch.map_or(0, |time| time.as_nanos() as u64)
}
