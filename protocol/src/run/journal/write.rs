//! The methods by which the hooks write a rank's journal. The word that marks a record as valid is stored last, so that
//! a process which is killed half-way leaves no half record behind.
//!
//! Any thread may write at any time, except that only one thread at a time may call the methods that store a kernel's
//! name.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;

use serde::Serialize;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::details::TextId;
use super::layout::{self, Journal, RangeRecord, RingRecord};
use super::range::{Flags, Range, RangeState, Subject};
use super::snapshot::{GpuLimits, Identity, Origin};
use crate::call::Layer;
use crate::policy::Selection;
use crate::run::request::Request;
use crate::text::spelling;
use crate::text::spelling::InputError;

impl Journal {
    /// How many of its latest calls a journal holds by default. The user can ask for any number from `FEWEST_CALLS` to
    /// `MOST_CALLS`.
    pub const DEFAULT_CALLS: usize = 1 << 11;
    pub const FEWEST_CALLS: usize = 1 << 10;
    pub const MOST_CALLS: usize = 1 << 22;

    /// Parses the number of calls that a journal is to hold, and rounds it up to a power of two.
    pub fn parse_capacity(text: &str) -> Result<usize, InputError> {
        match spelling::whole(text).map_err(InputError)? {
            calls @ ..=Journal::MOST_CALLS => Ok(calls.max(Journal::FEWEST_CALLS).next_power_of_two()),
            _ => Err(InputError(format!("a journal holds at most {} calls", Journal::MOST_CALLS))),
        }
    }

    /// The length of a journal that holds `capacity` calls.
    pub const fn bytes_for(capacity: usize) -> usize {
        layout::RING_AT + capacity * size_of::<RingRecord>()
    }

    /// A blank journal on the heap. `capacity` is a power of two, or 0 if no call will be logged.
    pub fn in_memory(capacity: usize) -> Option<Box<Journal>> {
        Journal::new_box_zeroed_with_elems(capacity).ok()
    }

    /// Returns the journal that lies in `bytes`, if they are aligned and have a journal's length.
    pub fn in_bytes(bytes: &mut [u8]) -> Option<&Journal> {
        Journal::mut_from_bytes(bytes).ok().map(|journal| &*journal)
    }

    /// Returns the journal's bytes, as they lie in a file.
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
        // If the run directory is on a network file system, the rank writes its journal to a node-local file, and
        // copies that over periodically. `original` is that local file's path, or empty if there is no such file.
        header.original.set(origin.original.as_ref().and_then(|path| path.to_str()).unwrap_or(""));
        header.capacity.store(self.ring.len() as u64, Relaxed);
        header.version.store(layout::VERSION, Relaxed);
        // The magic number is stored last, so that no reader accepts the journal before these fields are filled in.
        header.magic.store(layout::MAGIC, Release);
    }

    /// Records which rank the journal belongs to, and whether that rank is among those to be profiled.
    pub fn set_identity(&self, identity: &Identity, chosen: bool) {
        let header = &self.header;
        header.rank.store(identity.rank.into(), Relaxed);
        header.local_rank.store(identity.local_rank.into(), Relaxed);
        header.world_size.store(identity.world_size.unwrap_or(0).into(), Relaxed);
        header.rank_source.set(&identity.source);
        header.chosen.store(chosen.into(), Relaxed);
    }

    /// Records the selectors in force, and resets their counts of matches and of profiler ranges.
    pub fn set_selection(&self, selection: &Selection) {
        self.header.select.set(&selection.to_string());
        self.header.has_collected.store(0, Relaxed);
        self.header.matches.iter().chain(&self.header.made).for_each(|count| count.store(0, Relaxed));
    }

    /// Records that the rank has adopted a new policy which asks it to profile, time or trace something.
    pub fn set_request(&self, request: Request) {
        // The warnings (notes) that the library has given so far must not be reported as those of the new profiling
        // request.
        self.mark_notes_as_earlier();
        let record = &self.header.request;
        record.serial.store(request.serial, Relaxed);
        record.ordinal.store(request.ordinal, Relaxed);
        record.kind.store(request.kind.map_or(0, |kind| kind as u64), Release);
    }

    /// Records the `serial` that identifies the selectors in force, and whether they are still `waiting` for the
    /// collective at which all ranks agreed to start using them.
    pub fn set_selection_state(&self, serial: u64, waiting: bool) {
        self.header.selection_serial.store(serial, Relaxed);
        self.header.waiting.store(waiting.into(), Relaxed);
    }

    pub fn set_gpu(&self, uuid: u128) {
        self.header.gpu[0].store((uuid >> 64) as u64, Relaxed);
        self.header.gpu[1].store(uuid as u64, Relaxed);
    }

    pub fn set_gpu_limits(&self, limits: GpuLimits) {
        self.header.gpu_sms.store(limits.sms.unwrap_or(0), Relaxed);
        self.header.gpu_dram_peak.store(limits.dram_bytes_a_second.unwrap_or(0), Relaxed);
    }

    pub fn set_collected(&self) {
        self.header.has_collected.store(1, Relaxed);
    }

    pub fn set_exited(&self) {
        self.header.exited.store(1, Release);
    }

    /// Marks this journal as a copy that was taken at `time`.
    pub fn set_copied(&self, time: u64) {
        self.header.copied.store(time, Relaxed);
    }

    /// Counts one more match, such as an NCCL call or a kernel launch, for the user's selector with the index
    /// `selector`.
    #[inline]
    pub fn count_match(&self, selector: usize) {
        if let Some(count) = self.header.matches.get(selector) {
            count.fetch_add(1, Relaxed);
        }
    }

    /// Counts one more NCCL call that the user's selector with the index `selector` has picked for timing. Timing makes
    /// no profiler ranges, so this uses the selector's count of ranges.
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

    /// How many calls the rank has captured into CUDA graphs so far.
    pub fn captured_calls(&self) -> u64 {
        self.header.captured.load(Relaxed)
    }

    /// Records a profiler range as open, and returns the index by which other methods name it. Once the table of ranges
    /// is full, the index lies beyond it, and the range is only counted.
    ///
    /// A range with the flag `PASS` is one pass of GPU counter collection. It overwrites the previous range's record if
    /// that was a pass too, since a long job has many, and the files of counter results describe them anyway.
    pub fn open_range(&self, range: &Range) -> usize {
        let is_pass = |record: &RangeRecord| Flags(record.flags.load(Relaxed)).has(Flags::PASS);
        let last = (self.header.ranges.load(Relaxed) as usize).checked_sub(1);
        // GPU counters are collected in many passes, and each pass is a profiler range. To save room in the journal, a
        // pass reuses the record of the previous range, `last`, if that was a pass too. If the previous range got no
        // record because the table was full, its index is reused whatever kind of range it was.
        let reused = last.filter(|last| range.flags.has(Flags::PASS) && self.ranges.get(*last).is_none_or(is_pass));
        let index = reused.unwrap_or_else(|| self.header.ranges.fetch_add(1, Relaxed) as usize);
        // Add one to the number of profiler ranges made for the selector, such as `op=allreduce,count=3`, that asked
        // for this one.
        if let Some(made) = self.header.made.get(range.selector) {
            made.fetch_add(1, Relaxed);
        }
        self.with_range(index, |record| {
            // The record may be a reused one. Its `state` is cleared first and set last, so readers skip it meanwhile.
            [&record.state, &record.calls, &record.launches, &record.choice]
                .into_iter()
                .chain(&record.kernels)
                .for_each(|word| word.store(0, Relaxed));
            fence(Release);
            // Encode what opened the profiler range as one word. A kernel launch is `KERNEL` plus the offset of the
            // kernel's name in the journal's table of names. If the name does not fit there, the offset of the table's
            // end is used, which reads back as an empty name.
            let subject = match &range.subject {
                Subject::Call(call) => {
                    record.call.set(layout::pack(call));
                    layout::CALL
                }
                Subject::Kernel(name) => layout::KERNEL + self.intern(name).unwrap_or(layout::NAME_BYTES as u64),
                Subject::App => layout::APP,
            };
            record.subject.store(subject, Relaxed);
            // The call site is stored as the id of a text, or 0 if it is unknown or does not fit.
            let site = range.site.as_ref().and_then(|site| self.add_text(site));
            let layer = range.layer.as_ref().and_then(|layer| self.add_layer(layer));
            record.site.store(layout::pack_layer(site.map_or(0, TextId::get).into(), layer), Relaxed);
            record.flags.store(range.flags.0, Relaxed);
            record.sequence.store(range.sequence, Relaxed);
            record.selector.store(range.selector as u64, Relaxed);
            record.occurrence.store(range.occurrence, Relaxed);
            record.state.store(RangeState::Open as u64, Release);
        });
        index
    }

    pub fn has_ranges(&self) -> bool {
        self.header.ranges.load(Relaxed) != 0
    }

    pub fn flag_range(&self, index: usize, flag: Flags) {
        self.with_range(index, |record| _ = record.flags.fetch_or(flag.0, Relaxed));
    }

    /// Records the host's time from the first kernel launch of the range at `index` to its last. Only one thread at a
    /// time may call this or `flag_range`.
    pub fn set_range_skew(&self, index: usize, skew_ns: u32) {
        self.with_range(index, |record| {
            // The time between the range's first and last kernel launch shares a word with the range's flags, which are
            // the low half and must be kept.
            let flags = record.flags.load(Relaxed) & u64::from(u32::MAX);
            record.flags.store(u64::from(skew_ns) << 32 | flags, Relaxed);
        });
    }

    pub fn set_range_choice(&self, index: usize, choice: TextId) {
        self.with_range(index, |record| record.choice.store(choice.get().into(), Relaxed));
    }

    pub fn add_range_calls(&self, index: usize, calls: u64) {
        self.with_range(index, |record| _ = record.calls.fetch_add(calls, Relaxed));
    }

    /// Counts a launch of the kernel `name` into the range at `index`.
    pub fn add_range_kernel(&self, index: usize, name: &str) {
        self.with_range(index, |record| {
            record.launches.fetch_add(1, Relaxed);
            // `intern` finds or adds the name in the journal's table of kernel names, and fails if that table is full.
            let Some(offset) = self.intern(name) else { return };
            let fits = |word: u64| word == 0 || word >> 32 == offset;
            // A profiler range's record has a word for each distinct kernel launched in it. The high half is the offset
            // of the kernel's name, and the low half counts its launches. Find this kernel's word, or else an unused
            // one.
            if let Some(cell) = record.kernels.iter().find(|cell| fits(cell.load(Relaxed))) {
                let launches = (cell.load(Relaxed) as u32).saturating_add(1);
                cell.store(offset << 32 | u64::from(launches), Release);
            }
        });
    }

    /// Keeps a kernel's name, to suggest to the user if a selector matches nothing. It stops once the table of names is
    /// half full, to leave room for the kernels in profiler ranges.
    pub fn see_kernel(&self, name: &str) {
        if (self.header.name_bytes.load(Relaxed) as usize) < layout::SUGGESTED_NAME_BYTES {
            self.intern(name);
        }
    }

    /// Records the range at `index` as closed. Returns how many kernels were launched in it, if the journal had room
    /// for the range.
    pub fn close_range(&self, index: usize) -> Option<u64> {
        let record = self.ranges.get(index)?;
        record.state.store(RangeState::Closed as u64, Release);
        Some(record.launches.load(Relaxed))
    }

    /// Stores a call site, or an algorithm that NCCL chose, as JSON unless it is there already, and returns its id.
    /// This searches all stored texts, so callers should remember the id.
    pub fn add_text(&self, value: &impl Serialize) -> Option<TextId> {
        self.add_text_within(value, layout::TEXT_BYTES).or_else(|| {
            self.header.lost_texts.fetch_add(1, Relaxed);
            None
        })
    }

    /// Stores a layer as [`Journal::add_text`] stores a site. A job that labels each step with its number has new
    /// layers without end, so layers leave the last quarter of the table to other texts.
    pub fn add_layer(&self, layer: &Layer) -> Option<TextId> {
        self.add_text_within(layer, layout::TEXT_BYTES / 4 * 3)
    }

    /// Finds `value` among the stored texts, or adds it if they then take fewer than `most_bytes`.
    fn add_text_within(&self, value: &impl Serialize, most_bytes: usize) -> Option<TextId> {
        let text = serde_json::to_string(value).ok()?;
        if let Some((known, _)) = self.texts().find(|(_, known)| *known == text) {
            return Some(known);
        }
        // Reserve room in the journal's table of texts atomically, since other threads may be adding texts too. Each
        // text is preceded by a zero byte, which terminates the one before. So a text's offset, which serves as its id,
        // is never 0.
        let used_with_text = |used: u64| Some(used + 1 + text.len() as u64).filter(|end| *end < most_bytes as u64);
        let used = self.header.text_bytes.fetch_update(Relaxed, Relaxed, used_with_text).ok()?;
        for (cell, byte) in self.texts[used as usize + 1..].iter().zip(text.bytes()) {
            cell.store(byte, Relaxed);
        }
        TextId::new(used as u16 + 1)
    }

    /// Applies `change` to the record of the profiler range at `index`. It does nothing if the journal had no room for
    /// that range.
    fn with_range(&self, index: usize, change: impl FnOnce(&RangeRecord)) {
        if let Some(record) = self.ranges.get(index) {
            change(record);
        }
    }

    /// Returns the offset of `name` among the kernel names. A new name is added if it fits.
    fn intern(&self, name: &str) -> Option<u64> {
        let used = (self.header.name_bytes.load(Relaxed) as usize).min(layout::NAME_BYTES);
        let mut offset = 0;
        // Look for `name` among the kernel names that the journal already stores. They lie one after another, and each
        // ends in a zero byte, which the slice `known` includes.
        for known in self.names[..used].split_inclusive(|cell| cell.load(Relaxed) == 0) {
            if known.len() == name.len() + 1 && known.iter().zip(name.bytes()).all(|(a, b)| a.load(Relaxed) == b) {
                return Some(offset as u64);
            }
            offset += known.len();
        }
        // Append the new kernel name to the journal's table, if it fits with one byte to spare. That byte is still
        // zero, and so terminates the name.
        let room = self.names.get(used..=used + name.len())?;
        room.iter().zip(name.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
        self.header.name_bytes.store((used + room.len()) as u64, Release);
        Some(used as u64)
    }
}
