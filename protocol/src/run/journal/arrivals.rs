//! When a rank arrived at its latest operations. A peer on the same node reads this while it takes a pass of counters,
//! to start only once all have arrived, and to know afterwards whether it waited.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::IntoBytes;

use super::layout::{ArrivalRecord, Journal, MAX_ARRIVALS};
use crate::call::{Numbering, OperationKey};

/// When a rank reached a collective, and when it launched. Times are in the unit of [`now`](super::now).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// When the rank's stream had no earlier work left.
    pub ready: u64,
    pub launch: PassLaunch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PassLaunch {
    /// The rank takes no pass of counters here, so its kernel starts as soon as its stream is ready.
    Unhindered,
    /// The rank is holding its launch back while it starts its counters.
    Held,
    At(u64),
}

impl Arrival {
    /// Returns when the rank's kernel could start, or `None` while the rank still holds its launch back.
    pub fn start(&self) -> Option<u64> {
        match self.launch {
            PassLaunch::Unhindered => Some(self.ready),
            PassLaunch::Held => None,
            PassLaunch::At(time) => Some(time),
        }
    }

    /// Reads a rank's arrival at `operation` from its journal `file`. Returns `None` if the rank has yet to arrive.
    pub fn read(file: &File, operation: OperationKey) -> Option<Arrival> {
        let key = stored_key(operation);
        let offset = offset_of!(Journal, arrivals) + place(key) * size_of::<ArrivalRecord>();
        let mut words = [0u64; 3];
        file.read_exact_at(words.as_mut_bytes(), offset as u64).ok()?;
        let [known, ready, launch] = words;
        let launch = match launch {
            0 => PassLaunch::Unhindered,
            1 => PassLaunch::Held,
            time => PassLaunch::At(time),
        };
        (known == key).then_some(Arrival { ready, launch })
    }
}

/// Folds `operation` into one word that is never 0. Consecutive operations get consecutive words, and so lie in
/// different records.
fn stored_key(operation: OperationKey) -> u64 {
    // A communicator's id is a hash already, so it needs no more mixing.
    let first = match operation.numbering {
        Numbering::Collectives { comm } => comm,
        Numbering::Exchanges { comm } => !comm,
        Numbering::Transfers { comm, from, to } => comm ^ (u64::from(from) << 32 | u64::from(!to)).rotate_left(16),
    };
    first.wrapping_add(operation.sequence).max(1)
}

fn place(key: u64) -> usize {
    (key % MAX_ARRIVALS as u64) as usize
}

impl Journal {
    /// Records that the rank's stream reached `operation` at the time `ready`.
    pub fn arrive(&self, operation: OperationKey, ready: u64) {
        let key = stored_key(operation);
        let record = &self.arrivals[place(key)];
        record.key.store(0, Relaxed);
        record.ready.store(ready, Release);
        record.launch.store(0, Release);
        record.key.store(key, Release);
    }

    /// Records when the rank launches `operation`, provided that its arrival there is still on record.
    pub fn set_launch(&self, operation: OperationKey, launch: PassLaunch) {
        let key = stored_key(operation);
        let record = &self.arrivals[place(key)];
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
