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

/// Whether a rank holds a collective's kernel launch back in order to collect GPU counters for it, and when it then
/// launches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PassLaunch {
    /// The rank collects no GPU counters for this collective, so its kernel starts as soon as its stream is ready.
    Unhindered,
    /// The rank is holding the collective's kernel launch back while it starts collecting GPU counters.
    Held,
    /// The rank collects GPU counters for this collective, and went on to launch its kernel at this time.
    At(u64),
}

impl Arrival {
    /// Returns when the collective's kernel could start on this rank, in nanoseconds since the Unix epoch. Returns
    /// `None` while the rank still holds the launch back to start its GPU counters.
    pub fn start(&self) -> Option<u64> {
        match self.launch {
            // The rank does not hold this collective's kernel back to start GPU counters. So the kernel can start at
            // `ready`, when its CUDA stream has finished all earlier work.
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
        // The sends from rank `from` to rank `to` need a base key other than `comm`, which is that of the
        // communicator's collectives. Inverting `to` ensures that even if both ranks are 0. The rotation moves `to` out
        // of the lowest bits, to which each send's sequence number is added. Otherwise the second send to one peer
        // could get the same key as the first send to another.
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
        // 0, in place of the time of the kernel's launch, means that the rank does not hold that launch back to start
        // GPU counters. `set_launch` overwrites it if the rank does.
        record.launch.store(0, Release);
        record.key.store(key, Release);
    }

    /// Records when the rank launches `operation`, unless a later operation has taken over the entry that
    /// [`Journal::arrive`] wrote for it.
    pub fn set_launch(&self, operation: OperationKey, launch: PassLaunch) {
        let key = stored_key(operation);
        let record = &self.arrivals[place(key)];
        // The journal has one word for the time at which the rank launched the operation's kernel. Two values are not
        // times: 0 means that the rank does not hold the launch back, and 1 that it is now holding it back to start its
        // GPU counters.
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
