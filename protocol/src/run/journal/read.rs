//! From a journal's bytes to a [`Snapshot`]. No count or offset in the file is trusted.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use serde::de::DeserializeOwned;

use super::comm_calls;
use super::details::{Details, TextId};
use super::layout::{self, CommRecord, Journal, RangeRecord, RingRecord, TallyRecord};
use super::range::{Flags, Range, RangeKernel, RangeState, Subject};
use super::snapshot::*;
use crate::call::Provider;
use crate::run::request::{Request, RequestKind};

fn get(cell: &AtomicU64) -> u64 {
    cell.load(Acquire)
}

/// Unpacks one record of the ring buffer of latest NCCL calls, or returns `None` if it is blank or is being written.
fn read_call(record: &RingRecord) -> Option<Recent> {
    let number = Some(get(&record.number)).filter(|number| *number != 0)?;
    // The top 16 bits of `links` tell which algorithm and protocol NCCL chose for this call, as the id of a text that
    // the journal stores. They are 0 if NCCL's choice is unknown.
    let choice = TextId::new((get(&record.links) >> layout::CHOICE_SHIFT) as u16);
    Some(Recent {
        number,
        call: record.call.get()?,
        sequence: layout::unpack_layer(get(&record.sequence)).0,
        details: record.details(),
        choice,
    })
}

/// Unpacks a communicator. Its latest call is taken from `recent`, the journal's latest calls, if it is among them,
/// since the communicator's own record lacks details such as the call's time and stream.
fn read_comm(record: &CommRecord, recent: &[Recent]) -> Option<Communicator> {
    // The record stores the communicator's index, in the rank's order of creation, plus one. 0 means that the record is
    // blank or is being written, and gives `None`.
    let index = get(&record.number).checked_sub(1)? as u32;
    let latest = match (get(&record.latest_number), record.latest.get()) {
        (number @ 1.., Some(call)) => {
            let sequence = get(&record.latest_sequence);
            let details = Details::default();
            let logged = recent.binary_search_by_key(&number, |recent| recent.number).ok();
            Some(logged.map_or(Recent { number, call, sequence, details, choice: None }, |at| recent[at]))
        }
        // The communicator's own record lacks its latest NCCL call, perhaps because the rank was just writing that.
        // Fall back on the communicator's last call in `recent`, which holds the rank's latest calls on all
        // communicators.
        _ => recent.iter().rfind(|recent| recent.call.comm == index && !recent.details.is_withdrawn).copied(),
    };
    let flags = get(&record.flags);
    Some(Communicator {
        index,
        id: get(&record.id),
        name: Some(record.name.get()).filter(|name| !name.is_empty()),
        nranks: get(&record.nranks) as u32,
        rank: get(&record.rank) as u32,
        ended: flags & layout::COMM_ENDED != 0,
        queue_family: comm_calls::queue_family_in(flags),
        latest_comm_call: comm_calls::latest_in(flags),
        latest_split: comm_calls::latest_split_in(flags),
        collectives: get(&record.collectives),
        latest,
    })
}

/// Unpacks which process wrote the journal.
fn read_origin(header: &layout::Header) -> Origin {
    Origin {
        host: header.host.get(),
        pid: get(&header.pid) as u32,
        program: header.program.get(),
        started: get(&header.started),
        // If the run directory is on a network file system, the rank writes its journal to a node-local file, and
        // copies that over periodically. `original` is that local file's path, or empty if there is no such file.
        original: Some(header.original.get()).filter(|path| !path.is_empty()).map(Into::into),
    }
}

/// Unpacks which rank the journal belongs to. A stored world size of 0 means that it is not known.
fn read_identity(header: &layout::Header) -> Identity {
    Identity {
        rank: get(&header.rank) as u32,
        local_rank: get(&header.local_rank) as u32,
        world_size: Some(get(&header.world_size) as u32).filter(|size| *size != 0),
        source: header.rank_source.get(),
    }
}

/// Returns each distinct NCCL call in `table` with its count, those that moved the most bytes in all first.
fn read_tallies(table: &[TallyRecord]) -> Vec<Tally> {
    let used = table.iter().filter(|record| get(&record.calls) != 0);
    let mut tallies: Vec<_> = used
        .filter_map(|record| {
            Some(Tally { call: record.call.get()?, calls: get(&record.calls), first_site: record.first_site() })
        })
        .collect();
    tallies.sort_by_key(|tally| (Reverse(tally.call.size.unwrap_or(0).saturating_mul(tally.calls)), tally.call));
    tallies
}

impl Journal {
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_after(0)
    }

    /// Unpacks the whole journal into ordinary values. Of the rank's latest NCCL calls, only those with a number
    /// greater than `seen` are included.
    pub fn snapshot_after(&self, seen: u64) -> Snapshot {
        let header = &self.header;
        let select = header.select.get();
        // Pair each of the user's selectors with how often it has matched, and how many profiler ranges it has made.
        let selectors = select.split_terminator(';').zip(header.matches.iter().zip(&header.made));
        let recent = self.read_ring(seen);
        let used = self.comms.iter().take(get(&header.comms) as usize);
        let (mut comms, implied_comms): (Vec<_>, Vec<_>) = used
            .filter_map(|record| read_comm(record, &recent))
            .partition(|comm| Provider::of_comm(comm.index) == Provider::Nccl);
        comms.sort_by_key(|comm| comm.index);
        let names = &self.names[..self.names.len().min(get(&header.name_bytes) as usize)];
        let notes = self.read_notes();
        Snapshot {
            origin: read_origin(header),
            identity: read_identity(header),
            gpu: Some(u128::from(get(&header.gpu[0])) << 64 | u128::from(get(&header.gpu[1])))
                .filter(|uuid| *uuid != 0),
            gpu_limits: GpuLimits {
                sms: Some(get(&header.gpu_sms)).filter(|sms| *sms != 0),
                dram_bytes_a_second: Some(get(&header.gpu_dram_peak)).filter(|peak| *peak != 0),
            },
            has_collected: get(&header.has_collected) != 0,
            liveness: Liveness::of(get(&header.exited) != 0, get(&header.copied)),
            chosen: get(&header.chosen) != 0,
            request: self.request(),
            selection_serial: get(&header.selection_serial),
            waiting: get(&header.waiting) != 0,
            joining: self.read_joining(),
            machine: Some(get(&header.pulse.machine)).filter(|machine| *machine != 0),
            pulse: self.read_pulse(),
            nccl_launches: get(&header.pulse.nccl_launches),
            selectors: selectors
                .map(|(text, (matches, made))| Progress {
                    selector: text.into(),
                    matches: get(matches),
                    ranges: get(made),
                })
                .collect(),
            comms,
            implied_comms,
            comms_made: get(&header.comms),
            // Both hash tables count how often the rank made each distinct NCCL call. Calls that found no room in the
            // first are counted in the second, with their sizes ignored.
            tallies: [&self.tallies[..], &self.tallies_of_other_sizes].map(read_tallies).concat(),
            recent,
            logged_calls: get(&header.calls),
            // The journal stores call sites, layers, and the algorithms that NCCL chose, as JSON texts in one shared
            // table. `read_texts` tells them apart by keeping the texts that parse as the type that it is to return.
            sites: self.read_texts(),
            layers: self.read_texts(),
            choices: self.read_texts(),
            lost_texts: get(&header.lost_texts),
            ranges: self.ranges.iter().filter_map(|record| self.read_range(record)).collect(),
            ranges_made: get(&header.ranges),
            untallied: get(&header.untallied),
            untimed: get(&header.untimed),
            captured: get(&header.captured),
            kernel_names: names
                .split(|cell| cell.load(Acquire) == 0)
                .map(layout::text_at)
                .filter(|name| !name.is_empty())
                .collect(),
            notes: notes.all,
            earlier_notes: notes.earlier,
        }
    }

    /// Returns when the journal was started. A process has a journal for each of its ranks, and this time tells them
    /// apart.
    pub fn started(&self) -> u64 {
        get(&self.header.started)
    }

    /// Identifies the latest policy that asked the rank to profile, time or trace anything. Format 2 recorded only that
    /// policy's serial number.
    pub fn request(&self) -> Request {
        let header = &self.header;
        if get(&header.version) == 2 {
            return Request::from_serial(get(&header.selection_serial));
        }
        let kind = RequestKind::from_code(get(&header.request.kind));
        // A profiling request has two ids. `serial` is the time at which the user's settings were written to a policy
        // file, and is equal on all ranks. `ordinal` is the request's position among those that this process has
        // adopted.
        Request { serial: get(&header.request.serial), ordinal: get(&header.request.ordinal), kind }
    }

    /// Returns each text that the journal stores, with its id. A text is the JSON of a call site, a layer, or an
    /// algorithm that NCCL chose.
    pub(super) fn texts(&self) -> impl Iterator<Item = (TextId, String)> {
        let used = &self.texts[..self.texts.len().min(get(&self.header.text_bytes) as usize)];
        let starts = (1..used.len()).filter(|at| used[at - 1].load(Acquire) == 0 && used[*at].load(Acquire) != 0);
        starts.filter_map(|at| Some((TextId::new(at as u16)?, layout::text_at(&used[at..]))))
    }

    fn read_texts<T: DeserializeOwned>(&self) -> BTreeMap<TextId, T> {
        self.texts().filter_map(|(id, text)| Some((id, serde_json::from_str(&text).ok()?))).collect()
    }

    fn read_text<T: DeserializeOwned>(&self, id: u64) -> Option<T> {
        serde_json::from_str(&layout::text_at(self.texts.get(id as usize..)?)).ok()
    }

    /// Returns the NCCL calls in the journal's ring buffer that have numbers greater than `seen`, oldest first.
    fn read_ring(&self, seen: u64) -> Vec<Recent> {
        let new = self.ring.iter().filter(|record| get(&record.number) > seen);
        let mut recent: Vec<_> = new.filter_map(read_call).collect();
        recent.sort_by_key(|entry| entry.number);
        recent
    }

    /// Unpacks a profiler range, or returns `None` if the record is blank, is being written or is damaged.
    fn read_range(&self, record: &RangeRecord) -> Option<Range> {
        let state =
            [RangeState::Open, RangeState::Closed].into_iter().find(|state| *state as u64 == get(&record.state))?;
        // Each word that is not 0 describes one kernel that ran in the profiler range. Its high half is the offset of
        // the kernel's name, and its low half is how often the kernel was launched.
        let kernels = record.kernels.iter().map(get).filter(|word| *word != 0).filter_map(|word| {
            let name = layout::text_at(self.names.get((word >> 32) as usize..)?);
            Some(RangeKernel { name, launches: (word as u32).into() })
        });
        let (site, layer) = layout::unpack_layer(get(&record.site));
        Some(Range {
            state,
            flags: Flags(get(&record.flags) & u64::from(u32::MAX)),
            // The high half of the flags' word is the host's time from the range's first kernel launch to its last.
            skew_ns: (get(&record.flags) >> 32) as u32,
            // `record.subject` tells what opened the profiler range: an NCCL call, the job's own call to start the
            // profiler, or a kernel launch. A launch is stored as `KERNEL` plus the offset of the kernel's name in
            // `self.names`.
            subject: match get(&record.subject) {
                layout::CALL => Subject::Call(record.call.get()?),
                layout::APP => Subject::App,
                kernel => Subject::Kernel(layout::text_at(self.names.get((kernel - layout::KERNEL) as usize..)?)),
            },
            sequence: get(&record.sequence),
            selector: get(&record.selector) as usize,
            occurrence: get(&record.occurrence),
            calls: get(&record.calls),
            launches: get(&record.launches),
            kernels: kernels.collect(),
            site: self.read_text(site),
            layer: layer.and_then(|id| self.read_text(id.get().into())),
            choice: self.read_text(get(&record.choice)),
        })
    }
}
