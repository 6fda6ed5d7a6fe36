//! What the hooks record. Each record's marker word is stored last, so that a process which is
//! killed half-way leaves no half record behind.
//!
//! Any thread may write at any time, except that those who pass a kernel's name must take turns.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use zerocopy::{FromZeros, IntoBytes};

use super::layout::{self, Journal, RangeRecord, RingRecord};
use super::{Flags, Identity, Origin, Range, RangeState, Subject};
use crate::speed::rarely;
use crate::{Call, Selection};

/// Slots tried before a call is left out of the tallies.
const PROBES: usize = 16;

impl RingRecord {
    #[inline(always)]
    fn write(&self, number: u64, call: [u64; 3], sequence: u64) {
        self.number.store(0, Relaxed);
        std::sync::atomic::fence(Release);
        self.call.set(call);
        self.sequence.store(sequence, Relaxed);
        self.number.store(number, Release);
    }
}

impl Journal {
    /// The length of a journal file.
    pub const BYTES: usize = size_of::<Journal>();

    /// A blank journal on the heap.
    pub fn in_memory() -> Option<Box<Journal>> {
        Journal::new_box_zeroed().ok()
    }

    /// As they lie in a file.
    pub fn bytes(&mut self) -> &[u8] {
        self.as_mut_bytes()
    }

    /// Turns zeroed memory into a journal.
    pub fn begin(&self, origin: &Origin) {
        let header = &self.header;
        header.pid.store(origin.pid.into(), Relaxed);
        header.started.store(origin.started, Relaxed);
        header.host.set(&origin.host);
        header.program.set(&origin.program);
        header.original.set(origin.original.as_ref().and_then(|path| path.to_str()).unwrap_or(""));
        header.version.store(layout::VERSION, Relaxed);
        header.magic.store(layout::MAGIC, Release);
    }

    pub fn set_identity(&self, identity: &Identity, chosen: bool) {
        let header = &self.header;
        header.rank.store(identity.rank.into(), Relaxed);
        header.local_rank.store(identity.local_rank.into(), Relaxed);
        header.world_size.store(identity.world_size.unwrap_or(0).into(), Relaxed);
        header.rank_source.set(&identity.source);
        header.chosen.store(chosen.into(), Relaxed);
    }

    /// Names the selectors in force, and starts their counts afresh.
    pub fn set_selection(&self, selection: &Selection) {
        self.header.select.set(&selection.to_string());
        self.header.matches.iter().chain(&self.header.made).for_each(|count| count.store(0, Relaxed));
    }

    pub fn set_request(&self, serial: u64, waiting: bool) {
        self.header.request.store(serial, Relaxed);
        self.header.waiting.store(waiting.into(), Relaxed);
    }

    pub fn set_gpu(&self, uuid: u128) {
        self.header.gpu[0].store((uuid >> 64) as u64, Relaxed);
        self.header.gpu[1].store(uuid as u64, Relaxed);
    }

    pub fn set_joining(&self, joining: bool) {
        self.header.joining.store(joining.into(), Relaxed);
    }

    pub fn set_exited(&self) {
        self.header.exited.store(1, Release);
    }

    /// Marks `bytes`, which were read from a journal's file, as a copy taken at `time`.
    pub fn stamp_copy(bytes: &mut [u8], time: u64) {
        let at = std::mem::offset_of!(layout::Header, copied);
        if let Some(field) = bytes.get_mut(at..at + 8) {
            field.copy_from_slice(&time.to_le_bytes());
        }
    }

    pub fn add_comm(&self, index: u32, id: u64) {
        if let Some(record) = self.comms.get(index as usize) {
            record.id.store(id, Relaxed);
        }
        self.header.comms.fetch_max(u64::from(index) + 1, Release);
    }

    pub fn set_comm_shape(&self, index: u32, nranks: u32, rank: u32) {
        if let Some(record) = self.comms.get(index as usize) {
            record.rank.store(rank.into(), Relaxed);
            record.nranks.store(nranks.into(), Relaxed);
        }
    }

    pub fn end_comm(&self, index: u32) {
        if let Some(record) = self.comms.get(index as usize) {
            record.ended.store(1, Relaxed);
        }
    }

    #[inline]
    pub fn count_match(&self, selector: usize) {
        if let Some(count) = self.header.matches.get(selector) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub fn count_timed(&self, selector: usize) {
        if let Some(count) = self.header.made.get(selector) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub fn count_untimed(&self) {
        self.header.untimed.fetch_add(1, Relaxed);
    }

    pub fn count_captured(&self) {
        self.header.captured.fetch_add(1, Relaxed);
    }

    /// Adds one to the count of calls like this one, and says whether it is known to be the first.
    #[inline(always)]
    pub fn tally(&self, call: &Call) -> bool {
        let Some(calls) = self.tally_of(call) else {
            self.header.untallied.fetch_add(1, Relaxed);
            return false;
        };
        calls.fetch_add(1, Release) == 0
    }

    /// The count of calls like this one, if there is room for it.
    #[inline(always)]
    pub fn tally_of(&self, call: &Call) -> Option<&AtomicU64> {
        let hash = layout::hash(call);
        let first = &self.tallies[(hash >> 54) as usize % layout::MAX_TALLIES];
        if first.hash.load(Relaxed) == hash {
            return Some(&first.calls);
        }
        rarely();
        for probe in 0..PROBES {
            let record = &self.tallies[((hash >> 54) as usize + probe) % layout::MAX_TALLIES];
            let mut owner = record.hash.load(Relaxed);
            if owner == 0 {
                owner = record.hash.compare_exchange(0, hash, Relaxed, Relaxed).map_or_else(|other| other, |_| hash);
                if owner == hash {
                    record.call.set(layout::pack(call));
                }
            }
            if owner == hash {
                return Some(&record.calls);
            }
        }
        None
    }

    /// Puts a call into the ring of latest calls, and makes it its communicator's latest.
    #[inline(always)]
    pub fn log_call(&self, call: &Call, sequence: u64) {
        let (number, words) = (self.header.calls.fetch_add(1, Relaxed) + 1, layout::pack(call));
        self.ring[number as usize % layout::RING].write(number, words, sequence);
        if let Some(comm) = self.comms.get(call.comm as usize) {
            comm.latest.write(number, words, sequence);
            if call.op.is_collective() {
                comm.collectives.store(sequence + 1, Relaxed);
            }
        }
    }

    /// Records a range as open, and returns its number for the calls below. Passes of counters
    /// follow each other in one record: a long job has many, and its readings describe them.
    pub fn open_range(&self, range: &Range) -> usize {
        let is_pass = |record: &RangeRecord| Flags(record.flags.load(Relaxed)).has(Flags::PASS);
        let last = (self.header.ranges.load(Relaxed) as usize).checked_sub(1);
        let reused = last.filter(|last| range.flags.has(Flags::PASS) && self.ranges.get(*last).is_none_or(is_pass));
        let index = reused.unwrap_or_else(|| self.header.ranges.fetch_add(1, Relaxed) as usize);
        if let Some(made) = self.header.made.get(range.selector) {
            made.fetch_add(1, Relaxed);
        }
        self.with_range(index, |record| {
            [&record.state, &record.calls, &record.launches]
                .into_iter()
                .chain(&record.kernels)
                .for_each(|word| word.store(0, Relaxed));
            let subject = match &range.subject {
                Subject::Call(call) => {
                    record.call.set(layout::pack(call));
                    layout::CALL
                }
                Subject::Kernel(name) => layout::KERNEL + self.intern(name).unwrap_or(layout::NAME_BYTES as u64),
                Subject::App => layout::APP,
            };
            record.subject.store(subject, Relaxed);
            record.flags.store(range.flags.0, Relaxed);
            record.sequence.store(range.sequence, Relaxed);
            record.selector.store(range.selector as u64, Relaxed);
            record.occurrence.store(range.occurrence, Relaxed);
            record.state.store(RangeState::Open as u64, Release);
        });
        index
    }

    /// How many calls [`Journal::log_call`] has been given.
    pub fn logged_calls(&self) -> u64 {
        self.header.calls.load(Relaxed)
    }

    pub fn has_ranges(&self) -> bool {
        self.header.ranges.load(Relaxed) != 0
    }

    pub fn flag_range(&self, index: usize, flag: Flags) {
        self.with_range(index, |record| _ = record.flags.fetch_or(flag.0, Relaxed));
    }

    /// Callers take turns, with each other and with `flag_range`.
    pub fn set_range_skew(&self, index: usize, skew_ns: u32) {
        self.with_range(index, |record| {
            let flags = record.flags.load(Relaxed) & u64::from(u32::MAX);
            record.flags.store(u64::from(skew_ns) << 32 | flags, Relaxed);
        });
    }

    pub fn add_range_calls(&self, index: usize, calls: u64) {
        self.with_range(index, |record| _ = record.calls.fetch_add(calls, Relaxed));
    }

    /// Records a launch inside a range.
    pub fn add_range_kernel(&self, index: usize, name: &str) {
        self.with_range(index, |record| {
            record.launches.fetch_add(1, Relaxed);
            let Some(offset) = self.intern(name) else { return };
            let fits = |word: u64| word == 0 || word >> 32 == offset;
            if let Some(cell) = record.kernels.iter().find(|cell| fits(cell.load(Relaxed))) {
                let launches = (cell.load(Relaxed) as u32).saturating_add(1);
                cell.store(offset << 32 | u64::from(launches), Release);
            }
        });
    }

    /// Keeps a kernel's name to suggest, as long as that leaves most of the room to ranges.
    pub fn see_kernel(&self, name: &str) {
        if (self.header.name_bytes.load(Relaxed) as usize) < layout::NAME_BYTES / 8 {
            self.intern(name);
        }
    }

    /// Returns the range's launches, if the journal had room for it.
    pub fn close_range(&self, index: usize) -> Option<u64> {
        let record = self.ranges.get(index)?;
        record.state.store(RangeState::Closed as u64, Release);
        Some(record.launches.load(Relaxed))
    }

    /// Keeps a warning for whoever reads the journal. Only the first few are kept.
    pub fn note(&self, text: &str) {
        if let Some(slot) = self.notes.get(self.header.notes.fetch_add(1, Relaxed) as usize) {
            slot.set(text);
        }
    }

    fn with_range(&self, index: usize, change: impl FnOnce(&RangeRecord)) {
        if let Some(record) = self.ranges.get(index) {
            change(record);
        }
    }

    /// The offset of `name` among the kernel names, where it is added if it is new and fits.
    fn intern(&self, name: &str) -> Option<u64> {
        let used = (self.header.name_bytes.load(Relaxed) as usize).min(layout::NAME_BYTES);
        let mut offset = 0;
        for known in self.names[..used].split_inclusive(|cell| cell.load(Relaxed) == 0) {
            if known.len() == name.len() + 1 && known.iter().zip(name.bytes()).all(|(a, b)| a.load(Relaxed) == b) {
                return Some(offset as u64);
            }
            offset += known.len();
        }
        let room = self.names.get(used..=used + name.len())?;
        room.iter().zip(name.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
        self.header.name_bytes.store((used + room.len()) as u64, Release);
        Some(used as u64)
    }
}
