//! When a rank arrived at its latest operations. A peer on the same node reads this while it takes a pass of counters,
//! to start only once all have arrived, and to know afterwards whether it waited.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::IntoBytes;

use super::layout::{ArrivalRecord, Journal, MAX_ARRIVALS};

/// Times are in the unit of [`now`](super::now).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// When its stream had no earlier work left.
    pub ready: u64,
    pub launch: Launch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launch {
    /// The rank takes no pass here, so its kernel starts as soon as it is ready.
    Unhindered,
    /// It is opening a pass.
    Held,
    At(u64),
}

impl Arrival {
    /// When its kernel could start, unless it is still held.
    pub fn start(&self) -> Option<u64> {
        match self.launch {
            Launch::Unhindered => Some(self.ready),
            Launch::Held => None,
            Launch::At(time) => Some(time),
        }
    }

    /// What the journal in `file` says of the operation `key`.
    pub fn read(file: &File, key: u64) -> Option<Arrival> {
        let (mut words, offset) = ([0u64; 3], offset_of!(Journal, arrivals) + place(key) * size_of::<ArrivalRecord>());
        file.read_exact_at(words.as_mut_bytes(), offset as u64).ok()?;
        let [known, ready, launch] = words;
        let launch = match launch {
            0 => Launch::Unhindered,
            1 => Launch::Held,
            time => Launch::At(time),
        };
        (known == key).then_some(Arrival { ready, launch })
    }
}

fn place(key: u64) -> usize {
    (key % MAX_ARRIVALS as u64) as usize
}

impl Journal {
    /// `key` is equal on all members of one operation, and is not 0.
    pub fn arrive(&self, key: u64, ready: u64) {
        let record = &self.arrivals[place(key)];
        record.key.store(0, Relaxed);
        record.ready.store(ready, Release);
        record.launch.store(0, Release);
        record.key.store(key, Release);
    }

    pub fn set_launch(&self, key: u64, launch: Launch) {
        let record = &self.arrivals[place(key)];
        let word = match launch {
            Launch::Unhindered => 0,
            Launch::Held => 1,
            Launch::At(time) => time,
        };
        if record.key.load(Relaxed) == key {
            record.launch.store(word, Release);
        }
    }
}
