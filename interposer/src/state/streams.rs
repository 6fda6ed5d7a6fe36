//! The set of CUDA streams on which a rank has run NCCL work. Before a profiler starts or stops, we query them until
//! all are idle. So a stream must stay in the set while it exists, and must leave the set when it is destroyed.
//!
//! Hooks search the set without a lock. It is a chain of hash tables, each four times the size of the one before.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::OnceBox;
use rangeshim_protocol::fast_path::{rarely, slot_of};

use crate::cuda::driver::{Context, DeviceStream, Stream};

const FIRST_BITS: u32 = 5;
/// How many consecutive entries of a hash table are probed for a stream's key.
const PROBES: usize = 1 << FIRST_BITS;
/// Hash keys below this stand for default streams. Any other stream's key is its handle, which is never this small.
const DEFAULT_KEYS: usize = 4096;

#[derive(Default)]
pub struct StreamSet {
    /// The first of the set's chain of hash tables. It is stored inline, so that the usual search follows no pointer.
    first: [StreamEntry; 1 << FIRST_BITS],
    overflow: OnceBox<Overflow>,
}

struct Overflow {
    entries: Vec<StreamEntry>,
    next: OnceBox<Overflow>,
}

#[derive(Default)]
struct StreamEntry {
    /// The stream's handle, or for a default stream a small number made of its device and of which default stream it is
    /// (null, legacy or per-thread). It is 0 in a free entry.
    key: AtomicUsize,
    /// The address of the stream's context, or 0 if that is not known.
    context: AtomicUsize,
}

impl StreamEntry {
    fn free(&self) {
        self.context.store(0, Relaxed);
        self.key.store(0, Release);
    }
}

/// Returns the key under which a stream is stored: its handle, unless it is a default stream. A default stream has the
/// same handle on every GPU, so its key is the device plus one, with the handle (0 to 2) in the two lowest bits.
#[inline(always)]
fn key_of(DeviceStream { stream, device }: DeviceStream) -> usize {
    if !stream.is_default() {
        return stream.0;
    }
    rarely();
    // Adding 1 to the device keeps a default stream's hash key from being 0, which marks a free entry of the table. The
    // key is also kept below `DEFAULT_KEYS`, so that it cannot equal another stream's key, which is its handle.
    ((device as usize + 1) << 2 | stream.0) % DEFAULT_KEYS
}

fn candidates(table: &[StreamEntry], key: usize) -> impl Iterator<Item = &StreamEntry> {
    let first = slot_of(key, table.len().trailing_zeros());
    (0..PROBES).map(move |step| &table[(first + step) & (table.len() - 1)])
}

impl StreamSet {
    pub fn has(&self, stream: DeviceStream) -> bool {
        let key = key_of(stream);
        self.tables().any(|table| candidates(table, key).any(|entry| entry.key.load(Relaxed) == key))
    }

    /// Whether `stream` is in the first of the set's hash tables, which has room for most jobs' streams. The hooks'
    /// fast path searches only that table.
    #[inline(always)]
    pub fn has_in_first_table(&self, stream: DeviceStream) -> bool {
        let key = key_of(stream);
        let is_it = |entry: &StreamEntry| entry.key.load(Relaxed) == key;
        // Look first in the table entry to which the stream's key hashes. If the stream is not there, scan the whole
        // table, which is small.
        is_it(&self.first[slot_of(key, FIRST_BITS)]) || {
            rarely();
            self.first.iter().any(is_it)
        }
    }

    /// Returns the context of `stream`, if the stream is in the set and its context is known.
    pub fn context_of(&self, stream: Stream) -> Option<Context> {
        let mut entries = self.tables().flat_map(|table| candidates(table, stream.0));
        let entry = entries.find(|entry| !stream.is_default() && entry.key.load(Relaxed) == stream.0)?;
        Some(Context(entry.context.load(Relaxed))).filter(|context| context.address() != 0)
    }

    /// Adds a stream to the set, with its CUDA context if that is known. The set is a chain of hash tables. If a table
    /// has no free entry for the stream, the next one is tried, and if there is no next one, a table four times as
    /// large is made. Two threads may add the same stream at once. It then has two entries, which does no harm.
    pub fn add(&self, stream: DeviceStream, context: Option<Context>) {
        let key = key_of(stream);
        let mut table = &self.first[..];
        let mut next = &self.overflow;
        loop {
            for entry in candidates(table, key) {
                // Store the stream in this entry if its key is 0, which marks it as free. A context that is unknown is
                // stored as 0.
                if entry.key.compare_exchange(0, key, Acquire, Relaxed).is_ok() {
                    return entry.context.store(context.map_or(0, Context::address), Relaxed);
                }
            }
            let entries = || (0..4 * table.len()).map(|_| StreamEntry::default()).collect();
            let larger = next.get_or_init(|| Box::new(Overflow { entries: entries(), next: OnceBox::new() }));
            table = &larger.entries;
            next = &larger.next;
        }
    }

    /// Returns every stream in the set. Only a default stream needs its device to identify it, so `device` is 0 for any
    /// other stream.
    pub fn all(&self) -> impl Iterator<Item = DeviceStream> {
        let keys = self.tables().flatten().map(|entry| entry.key.load(Relaxed));
        // The key 0 marks a free entry. A default stream's small key has the handle in its two lowest bits, and the
        // device plus one above those. Any other key is the stream's handle.
        keys.filter(|key| *key != 0).map(|key| match key {
            ..DEFAULT_KEYS => DeviceStream { stream: Stream(key & 3), device: (key >> 2) as i32 - 1 },
            handle => DeviceStream { stream: Stream(handle), device: 0 },
        })
    }

    /// The context of each stream whose context is known.
    pub fn contexts(&self) -> impl Iterator<Item = Context> {
        let addresses = self.tables().flatten().map(|entry| entry.context.load(Relaxed));
        addresses.filter(|address| *address != 0).map(Context)
    }

    /// Removes every entry of `stream`.
    pub fn remove(&self, stream: Stream) {
        for entry in self.tables().flat_map(|table| candidates(table, stream.0)) {
            if entry.key.load(Relaxed) == stream.0 {
                entry.free();
            }
        }
    }

    /// Removes the streams that were destroyed with `context`, and those whose context is not known, since they may
    /// have been too. Default streams stay.
    pub fn remove_context(&self, context: Context) {
        for entry in self.tables().flatten() {
            // Skip free entries and default streams, whose keys lie below `DEFAULT_KEYS`. A stored context of 0 means
            // that the stream's context is unknown.
            if entry.key.load(Relaxed) >= DEFAULT_KEYS && [0, context.address()].contains(&entry.context.load(Relaxed))
            {
                entry.free();
            }
        }
    }

    /// Removes every stream from the set.
    pub fn clear(&self) {
        for entry in self.tables().flatten() {
            entry.free();
        }
    }

    fn tables(&self) -> impl Iterator<Item = &[StreamEntry]> {
        let overflows = std::iter::successors(self.overflow.get(), |overflow| overflow.next.get());
        std::iter::once(&self.first[..]).chain(overflows.map(|overflow| &overflow.entries[..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(number: usize) -> DeviceStream {
        DeviceStream { stream: Stream(0x7f00_0000_0000 + 0x1c0 * number), device: 0 }
    }

    #[test]
    fn every_stream_is_kept_until_it_is_removed() {
        let streams = StreamSet::default();
        for number in 0..5000 {
            streams.add(stream(number), None);
        }
        for number in (0..5000).step_by(2) {
            streams.remove(stream(number).stream);
        }
        assert!((0..5000).all(|number| streams.has(stream(number)) == (number % 2 == 1)));
        assert_eq!(streams.all().count(), 2500);
    }

    #[test]
    fn a_context_takes_only_its_own_streams_and_those_of_unknown_context() {
        let streams = StreamSet::default();
        let default = DeviceStream { stream: Stream(0), device: 3 };
        streams.add(stream(0), Some(Context(0x10)));
        streams.add(stream(1), Some(Context(0x20)));
        streams.add(stream(2), None);
        streams.add(default, None);
        streams.remove_context(Context(0x10));
        assert_eq!([stream(0), stream(1), stream(2), default].map(|it| streams.has(it)), [false, true, false, true]);
        assert!(streams.all().any(|known| known == default));
    }
}
