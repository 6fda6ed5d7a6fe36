//! Reads journals of format 1. This file is frozen: it shares no layout with the format that is written today.

use std::cmp::Reverse;

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::details::Details;
use super::pulse::{Joining, Pause, Pulse};
use super::range::{Flags, Range, RangeKernel, RangeState, Subject};
use super::snapshot::*;
use crate::call::{Call, Dtype, Op};
use crate::run::format2;
use crate::run::request::Request;

pub const BYTES: usize = size_of::<File>();

macro_rules! records {
    ($($record:item)*) => { $(#[derive(FromBytes, Immutable, KnownLayout)] #[repr(C)] $record)* };
}

records! {
    struct File {
        header: Header,
        comms: [CommRecord; 256],
        tallies: [TallyRecord; 1024],
        ring: [RingRecord; 1024],
        ranges: [RangeRecord; 256],
        notes: [[u8; 384]; 16],
        names: [u8; 48 << 10],
    }

    struct Header {
        _magic_and_version: [u64; 2],
        pid: u64,
        started: u64,
        exited: u64,
        copied: u64,
        host: [u8; 72],
        program: [u8; 64],
        original: [u8; 256],
        rank: u64,
        local_rank: u64,
        world_size: u64,
        rank_source: [u8; 32],
        gpu: [u64; 2],
        chosen: u64,
        joining: u64,
        select: [u8; 2048],
        request: u64,
        waiting: u64,
        matches: [u64; 16],
        made: [u64; 16],
        calls: u64,
        untallied: u64,
        untimed: u64,
        captured: u64,
        comms: u64,
        ranges: u64,
        _notes: u64,
        name_bytes: u64,
    }

    struct CommRecord { id: u64, nranks: u64, rank: u64, ended: u64, collectives: u64, latest: RingRecord }

    struct TallyRecord { _hash: u64, call: [u64; 3], calls: u64 }

    struct RingRecord { number: u64, call: [u64; 3], sequence: u64 }

    struct RangeRecord {
        state: u64,
        flags: u64,
        /// What opened the profiler range: 0 for an NCCL call, 1 for the job's own call to start the profiler, and
        /// otherwise 2 plus the offset of a kernel's name.
        subject: u64,
        call: [u64; 3],
        sequence: u64,
        selector: u64,
        occurrence: u64,
        calls: u64,
        launches: u64,
        /// The kernels launched in the profiler range. Each word has the offset of a kernel's name in its high half,
        /// and that kernel's number of launches in its low half.
        kernels: [u64; 32],
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Unpacks a call from its three words, or returns `None` if they are blank or have an unknown op.
///
/// ```text
/// what   bits 0-7: the op plus one   8-15: NCCL's data type   32-63: the communicator's index
/// who    bits 0-31: the communicator's size                   32-63: the peer, or all ones
/// size   the size in bytes, or all ones
/// ```
fn call([what, who, size]: [u64; 3]) -> Option<Call> {
    Some(Call {
        op: *Op::ALL.get(usize::from(what as u8).checked_sub(1)?)?,
        dtype: Dtype::from_nccl(((what >> 8) as u8).into()),
        comm: (what >> 32) as u32,
        nranks: who as u32,
        peer: Some((who >> 32) as u32).filter(|peer| *peer != u32::MAX),
        size: Some(size).filter(|size| *size != u64::MAX),
    })
}

/// Makes up heartbeat data for a journal of format 1, which has none. That format tells only when the journal was
/// begun, by its host's time of day. So the rank is taken to have made no NCCL call for a long time, and the state of
/// its CUDA streams is left unknown.
fn pulse(header: &Header) -> Pulse {
    let clock = crc32fast::hash(&header.host).into();
    let pause = Some(Pause { length: Pause::LONG, ..Pause::default() });
    Pulse { clock, first_ns: header.started, latest_ns: header.started, pause, ..Pulse::default() }
}

/// Treats each run of consecutive sends and receives as one NCCL group. Format 1 does not record groups, and the
/// analysis of hangs could see a false deadlock if it took grouped calls for separate launches.
fn group_transfers(calls: &mut [Recent]) {
    let runs = calls.chunk_by_mut(|one, next| one.call.op.is_point_to_point() && next.call.op.is_point_to_point());
    for (group, run) in (1..).zip(runs.filter(|run| run.len() > 1)) {
        run.iter_mut().for_each(|transfer| transfer.details.group = group);
    }
}

/// Unpacks one record of the ring buffer of latest calls, or returns `None` if it is blank. Format 1 does not record
/// CUDA streams, so each communicator is given a stream of its own. That implies no order among calls beyond the one
/// that NCCL keeps within a communicator.
fn recent(record: &RingRecord) -> Option<Recent> {
    if record.number == 0 {
        return None;
    }
    let call = call(record.call)?;
    // Format 1 records neither a call's CUDA stream nor its `lane`, a number that identifies its communicator from one
    // training step to the next. The communicator's index stands in for both.
    let details = Details { lane: call.comm as u16, stream: call.comm.into(), ..Details::default() };
    Some(Recent { number: record.number, call, sequence: record.sequence, details, choice: None })
}

/// Unpacks a profiler range, or returns `None` if its record is blank or damaged. `names` is the journal's table of
/// kernel names.
fn range(record: &RangeRecord, names: &[u8]) -> Option<Range> {
    let state = [RangeState::Open, RangeState::Closed].into_iter().find(|state| *state as u64 == record.state)?;
    let name = |offset: u64| Some(text(names.get(offset as usize..)?));
    // `record.subject` tells what opened the profiler range: 0 for an NCCL call, and 1 for the job's own call to start
    // the profiler. For a kernel launch, it is 2 plus the offset of the kernel's name in `names`.
    let subject = match record.subject {
        0 => Subject::Call(call(record.call)?),
        1 => Subject::App,
        kernel => Subject::Kernel(name(kernel - 2)?),
    };
    // Each word that is not 0 describes one kernel that ran in the profiler range. Its high half is the offset of the
    // kernel's name, and its low half is how often the kernel was launched.
    let used = record.kernels.iter().filter(|word| **word != 0);
    Some(Range {
        state,
        flags: Flags(record.flags & u64::from(u32::MAX)),
        calls: record.calls,
        launches: record.launches,
        kernels: used
            .filter_map(|word| Some(RangeKernel { name: name(word >> 32)?, launches: (*word as u32).into() }))
            .collect(),
        ..Range::new(subject, record.sequence, record.selector as usize, record.occurrence)
    })
}

/// Converts a whole journal of format 1, given as `words`, to a [`Snapshot`]. Returns `None` unless it has that
/// format's length.
pub fn snapshot(words: &[u64]) -> Option<Snapshot> {
    let file = File::ref_from_bytes(zerocopy::IntoBytes::as_bytes(words)).ok()?;
    let header = &file.header;
    let select = text(&header.select);
    // Pair each of the user's selectors with how often it has matched, and how many profiler ranges it has made.
    let selectors = select.split_terminator(';').zip(header.matches.into_iter().zip(header.made));
    let mut latest_calls: Vec<_> = file.ring.iter().filter_map(recent).collect();
    latest_calls.sort_by_key(|recent| recent.number);
    group_transfers(&mut latest_calls);
    let comm = |(index, record): (u32, &CommRecord)| Communicator {
        index,
        id: record.id,
        name: None,
        nranks: record.nranks as u32,
        rank: record.rank as u32,
        ended: record.ended != 0,
        queue_family: None,
        latest_comm_call: None,
        latest_split: None,
        collectives: record.collectives,
        // If the communicator's own record of its latest call is blank, the ring buffer of calls may still have one.
        latest: recent(&record.latest).or_else(|| latest_calls.iter().rfind(|it| it.call.comm == index).copied()),
    };
    // Each of these records counts how often the rank made one distinct NCCL call. A count of 0 marks an empty slot.
    let used = file.tallies.iter().filter(|record| record.calls != 0);
    let mut tallies: Vec<_> =
        used.filter_map(|it| Some(Tally { call: call(it.call)?, calls: it.calls, first_site: None })).collect();
    // Put the NCCL calls that moved the most bytes, over all their occurrences, first.
    tallies.sort_by_key(|tally| (Reverse(tally.call.size.unwrap_or(0).saturating_mul(tally.calls)), tally.call));
    let names = file.names[..file.names.len().min(header.name_bytes as usize)].split(|byte| *byte == 0);
    Some(Snapshot {
        origin: Origin {
            host: text(&header.host),
            pid: header.pid as u32,
            program: text(&header.program),
            started: header.started,
            original: Some(text(&header.original)).filter(|path| !path.is_empty()).map(Into::into),
        },
        identity: Identity {
            rank: header.rank as u32,
            local_rank: header.local_rank as u32,
            world_size: Some(header.world_size as u32).filter(|size| *size != 0),
            source: text(&header.rank_source),
        },
        gpu: Some(u128::from(header.gpu[0]) << 64 | u128::from(header.gpu[1])).filter(|uuid| *uuid != 0),
        liveness: Liveness::of(header.exited != 0, header.copied),
        chosen: header.chosen != 0,
        request: Request::from_serial(header.request),
        selection_serial: header.request,
        pulse: pulse(header),
        waiting: header.waiting != 0,
        joining: (header.joining != 0).then(Joining::default),
        selectors: selectors
            .map(|(text, (matches, ranges))| Progress { selector: text.into(), matches, ranges })
            .collect(),
        comms: (0..).zip(file.comms.iter().take(header.comms as usize)).map(comm).collect(),
        comms_made: header.comms,
        tallies,
        recent: latest_calls,
        logged_calls: header.calls,
        ranges: file.ranges.iter().filter_map(|record| range(record, &file.names)).collect(),
        ranges_made: header.ranges,
        untallied: header.untallied,
        untimed: header.untimed,
        captured: header.captured,
        kernel_names: names.map(text).filter(|name| !name.is_empty()).collect(),
        notes: file.notes.iter().map(|note| text(note)).filter(|note| !note.is_empty()).map(format2::note).collect(),
        ..Snapshot::default()
    })
}
