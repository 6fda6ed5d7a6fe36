//! When a rank's CUDA stream reached its latest NCCL operations. Another rank on the same node reads these times when
//! it collects GPU counters for one of the operations. It can then launch only once all ranks have arrived, and know
//! afterwards whether its kernel waited for any.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::IntoBytes;

use super::layout::{ArrivalRecord, Journal, MAX_ARRIVALS};
use crate::call::{Numbering, OperationKey};

/// When a rank's CUDA stream reached a collective, and when the rank launched its kernel. Times are in the unit of
/// [`now`](super::now).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// When the rank's stream had no earlier work left.
    pub ready: u64,
    pub launch: PassLaunch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PassLaunch {
    /// The rank collects no GPU counters for this collective, so its kernel starts as soon as its stream is ready.
    Unhindered,
    /// The rank is holding the collective's kernel launch back while it starts collecting GPU counters.
    Held,
    At(u64),
}

impl Arrival {
    /// Returns when the rank's kernel could start, or `None` while the rank still delays the launch to start its GPU
    /// counters.
    /// The time is in nanoseconds since the Unix epoch.
    pub fn start(&self) -> Option<u64> {
        match self.launch {
            // The rank does not delay this launch, so the kernel starts once its stream has finished earlier work.
            PassLaunch::Unhindered => Some(self.ready),
            PassLaunch::Held => None,
            PassLaunch::At(time) => Some(time),
        }
    }

    /// Reads from a rank's journal `file` when its CUDA stream reached `operation`. Returns `None` if it has yet to.
    pub fn read(file: &File, operation: OperationKey) -> Option<Arrival> {
        let key = stored_key(operation);
        // The journal has a small hash table of the times at which the rank reached its operations. Operations share
        // its entries, so the entry at this offset counts only if the key stored in it is this operation's.
        let offset = offset_of!(Journal, arrivals) + place(key) * size_of::<ArrivalRecord>();
        let mut words = [0u64; 3];
        file.read_exact_at(words.as_mut_bytes(), offset as u64).ok()?;
        let [known, ready, launch] = words;
        // The stored `launch` is the time of the kernel's launch. Two values are special: 0 means that the rank does
        // not delay the launch, and 1 that it is holding the launch back to start its GPU counters.
        let launch = match launch {
            0 => PassLaunch::Unhindered,
            1 => PassLaunch::Held,
            time => PassLaunch::At(time),
        };
        (known == key).then_some(Arrival { ready, launch })
    }
}

/// Returns the 64-bit key under which the journal's hash table stores when the rank reached `operation`.
///
/// The key is the operation's sequence number plus a base that depends on what that number counts, such as the
/// collectives of one communicator. So consecutive operations use different entries of the table.
fn stored_key(operation: OperationKey) -> u64 {
    // A communicator's operations are numbered from 0 in several separate sequences: its collectives, its all-to-alls
    // of grouped sends and receives, and the sends from each rank to each other. An operation's key is its number plus
    // a base key, which must be far from those of the other sequences. The communicator's id, `comm`, is a hash
    // already, so flipping some of its bits is enough.
    let base_key = match operation.numbering {
        Numbering::Collectives { comm } => comm,
        Numbering::Exchanges { comm } => !comm,
        // Inverting `to` keeps sends from rank 0 to rank 0 from getting the keys of the collectives, which start at
        // `comm`. The rotation moves `to` out of the lowest bits, to which the sequence number is added. Otherwise a
        // send to the next peer could get the key of the next send to this peer.
        Numbering::Transfers { comm, from, to } => comm ^ (u64::from(from) << 32 | u64::from(!to)).rotate_left(16),
    };
    // The key is at least 1, because 0 marks an empty entry in the journal's table of arrival times.
    base_key.wrapping_add(operation.sequence).max(1)
}

fn place(key: u64) -> usize {
    (key % MAX_ARRIVALS as u64) as usize
}

impl Journal {
    /// Records that the rank's stream reached `operation` at the time `ready`.
    /// The time is in nanoseconds since the Unix epoch. Other ranks on the node read it from the journal's file.
    pub fn arrive(&self, operation: OperationKey, ready: u64) {
        let key = stored_key(operation);
        let record = &self.arrivals[place(key)];
        // An entry in the table of arrival times is reused by later operations. Its key is cleared first and set last,
        // so that it never names an entry that is half-written.
        record.key.store(0, Relaxed);
        record.ready.store(ready, Release);
        // A `launch` of 0 says that the rank does not delay the kernel's launch to start GPU counters.
        record.launch.store(0, Release);
        record.key.store(key, Release);
    }

    /// Records when the rank launches `operation`, unless a later operation has taken over the entry that
    /// [`Journal::arrive`] wrote for it.
    pub fn set_launch(&self, operation: OperationKey, launch: PassLaunch) {
        let key = stored_key(operation);
        let record = &self.arrivals[place(key)];
        // One word holds the launch's time, or else 0 if the rank does not delay the launch, or 1 while the rank holds
        // the launch back to start its GPU counters.
        let word = match launch {
            PassLaunch::Unhindered => 0,
            PassLaunch::Held => 1,
            PassLaunch::At(time) => time,
        };
        if record.key.load(Relaxed) == key {
            record.launch.store(word, Release);
        }
    }
}
