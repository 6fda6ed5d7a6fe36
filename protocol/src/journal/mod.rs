//! The journal: one fixed-size record of what a rank did.
//!
//! [`Journal`] is the file's layout. Every field is atomic, so hooks on any thread write it in
//! mapped memory with no lock and no system call, and whatever they wrote outlives the process.
//! [`Snapshot`] is the same content as ordinary values.

mod layout;
mod live;
mod read;
mod snapshot;
#[cfg(test)]
mod tests;
mod write;

pub use layout::{Journal, MAX_RANGES};
pub use read::{ReadError, copy, decode, files_in, read};
pub use snapshot::{
    Communicator, Flags, Identity, Kernel, Liveness, Origin, Progress, Range, RangeState, Recent, Snapshot, Subject,
    Tally,
};

/// The ending of a journal's file name.
pub const EXTENSION: &str = "journal";

/// Nanoseconds since the Unix epoch: the journal's unit of time.
pub fn now() -> u64 {
    let since_epoch = std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH);
    since_epoch.map_or(0, |time| time.as_nanos() as u64)
}

/// A copy that is older than this says nothing of its rank's present state.
pub const STALE_SECONDS: u64 = 90;
