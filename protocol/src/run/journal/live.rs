//! Copies a journal while its rank is writing it.
//!
//! One `read` copies its bytes in no fixed order, so it can return half of an old record and half of a new one. Each
//! table is therefore read three times. The writer changes a record's version fields before and after everything else
//! in it, so a record of the second copy is whole if those fields are the same in all three.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::{self, CommRecord, Journal, MAX_COMMS, NoteRecord, RangeRecord, RingRecord, TallyRecord};

/// A journal record that keeps changing while it is read gets this many attempts. It is then left out of the copy,
/// except that a communicator's record loses only its latest call.
const ATTEMPTS: usize = 4;

/// Fills a buffer from an offset in a journal's file.
pub(super) trait ReadAt: FnMut(&mut [u8], usize) -> io::Result<()> {}
impl<F: FnMut(&mut [u8], usize) -> io::Result<()>> ReadAt for F {}

/// Copies the rank's latest NCCL calls from the ring buffer of its journal file into that of `journal`, an in-memory
/// copy whose header has been read already. The file's ring holds `capacity` calls, and the copy's may be shorter.
/// `is_live` means that the rank may still be writing; any record that may then be half-written is blanked.
pub(super) fn read_ring(
    journal: &mut Journal,
    capacity: usize,
    is_live: bool,
    read_at: &mut impl ReadAt,
) -> io::Result<()> {
    let logged = journal.logged_calls();
    let kept = journal.ring.len() as u64;
    // `wanted` is the range of the rank's latest calls that the copy has room for. It counts calls from 0, while their
    // records number them from 1. With 10 calls logged and room for 4, it is `6..10`: the numbers 7 to 10.
    let wanted = logged.saturating_sub(kept)..logged;
    read_calls(&mut journal.ring, wanted.clone(), capacity, read_at)?;
    let mut overwritten = 0;
    if is_live {
        // The rank may be writing its ring buffer of calls, so that is read twice. The rank stores a record's `number`
        // last. So a record whose number the first read saw was complete before the second read began, and one whose
        // number differs between the reads was being written.
        let numbers: Vec<_> = journal.ring.iter().map(|record| record.number.load(Relaxed)).collect();
        read_calls(&mut journal.ring, wanted.clone(), capacity, read_at)?;
        for (record, number_before) in journal.ring.iter_mut().zip(numbers) {
            if record.number.load(Relaxed) != number_before {
                record.zero();
            }
        }
        // The rank may have wrapped round its ring buffer while we read it, so read its count of calls afresh. If that
        // is 1030 and the buffer holds 1024, the calls up to number 6 may have been overwritten.
        read_at(overwritten.as_mut_bytes(), layout::CALLS_AT)?;
        overwritten = u64::saturating_sub(overwritten, capacity as u64);
    }
    // Keep a copied NCCL call only if its `number` is above `overwritten`, the last that the rank may have overwritten
    // during the copy, and is in the range `wanted`, which counts from 0 instead of 1. A blank record's number, 0,
    // fails the first test, so the subtraction cannot underflow.
    let is_sound = |number: u64| number > overwritten && wanted.contains(&(number - 1));
    for record in journal.ring.iter_mut().filter(|record| !is_sound(record.number.load(Relaxed))) {
        record.zero();
    }
    Ok(())
}

/// Copies the NCCL calls `wanted` from the journal file's ring buffer, which holds `capacity` calls, to the in-memory
/// `ring`. Either buffer may wrap, so the copy is made in pieces.
fn read_calls(
    ring: &mut [RingRecord],
    wanted: Range<u64>,
    capacity: usize,
    read_at: &mut impl ReadAt,
) -> io::Result<()> {
    let mut done = wanted.start;
    while done < wanted.end {
        // The next NCCL call to copy has the number `done + 1`. Both the file's ring buffer and the in-memory copy's
        // keep a call at its number modulo their own length.
        let slot_in_copy = (done + 1) as usize % ring.len();
        let slot_in_file = (done + 1) as usize % capacity;
        // Copy no further than the end of `ring`, the in-memory ring buffer. That cannot run past the end of the file's
        // ring buffer either, because both lengths are powers of two and the file's is at least as long.
        let count = (ring.len() - slot_in_copy).min((wanted.end - done) as usize);
        // `bytes_for(n)` is the length of a journal with `n` slots. The ring buffer ends the file, so that is also the
        // offset of slot `n`.
        read_at(ring[slot_in_copy..slot_in_copy + count].as_mut_bytes(), Journal::bytes_for(slot_in_file))?;
        done += count as u64;
    }
    Ok(())
}

/// If the file has changed since `journal` was copied from it, reads its tables again until no record is half-written.
/// A record that keeps changing is blanked.
pub(super) fn drop_torn_records(journal: &mut Journal, mut read_at: impl ReadAt) -> io::Result<()> {
    // Read the start of the journal file again. If it has not changed since it was copied, no record in it was copied
    // half-written. The header and all the tables that are checked below lie before the field `arrivals`.
    let mut file_start = vec![0; offset_of!(Journal, arrivals)];
    read_at(&mut file_start, 0)?;
    if journal.as_mut_bytes().starts_with(&file_start) {
        return Ok(());
    }
    // The rank zeroes `number` while it fills in a communicator's record, and `latest_number` while it stores that
    // communicator's latest call. So these two fields serve as a version: a copy of the record is not half-written if
    // they are the same before and after it is read.
    let comm_version = |comm: &CommRecord| [&comm.number, &comm.latest_number].map(|it| it.load(Relaxed));
    let used = MAX_COMMS.min(journal.header.comms.load(Relaxed) as usize);
    for index in reread(&mut journal.comms[..used], offset_of!(Journal, comms), comm_version, &mut read_at)? {
        // The rank changed this communicator's record during every attempt to read it, as happens when NCCL calls come
        // in quick succession. Keep the communicator, but mark its latest call as unknown, since that may be
        // half-written.
        journal.comms[index].latest_number.zero();
    }
    // These two hash tables count how often the rank made each distinct NCCL call. A record gets its call's arguments
    // only once, before its count rises from 0. So a copy of a record can be half-written only if the count rose from 0
    // during the read.
    for (tallies, offset) in [
        (&mut journal.tallies[..], offset_of!(Journal, tallies)),
        (&mut journal.tallies_of_other_sizes, offset_of!(Journal, tallies_of_other_sizes)),
    ] {
        for index in reread(tallies, offset, |tally: &TallyRecord| tally.calls.load(Relaxed) != 0, &mut read_at)? {
            tallies[index].zero();
        }
    }
    let range_version =
        |range: &RangeRecord| [&range.state, &range.selector, &range.occurrence].map(|it| it.load(Relaxed));
    for index in reread(&mut journal.ranges, offset_of!(Journal, ranges), range_version, &mut read_at)? {
        journal.ranges[index].zero();
    }
    let note_version = |note: &NoteRecord| note.kind.load(Relaxed);
    for index in reread(&mut journal.notes, offset_of!(Journal, notes), note_version, &mut read_at)? {
        journal.notes[index].zero();
    }
    // The journal's warnings were just read again, and may now include newer ones. So read the header's count of
    // warnings again too, or readers of the copy would miss those.
    read_at(journal.header.notes.as_mut_bytes(), offset_of!(layout::Header, notes))?;
    // Kernel names, call sites and algorithms are read last. Other records refer to them by offset, so this order
    // ensures that the copy has every text that those records name.
    read_at(journal.header.text_bytes.as_mut_bytes(), offset_of!(layout::Header, text_bytes))?;
    read_at(&mut journal.as_mut_bytes()[offset_of!(Journal, names)..layout::RING_AT], offset_of!(Journal, names))
}

/// Reads the records of `table` again from `offset` in the file. Each attempt reads them three times, and keeps the
/// middle copy of a record, which is whole if its `version` is the same in all three. Returns the indices of the
/// records that were whole in no attempt.
fn reread<Record: FromBytes + IntoBytes, Version: PartialEq>(
    table: &mut [Record],
    offset: usize,
    version: impl Fn(&Record) -> Version,
    read_at: &mut impl ReadAt,
) -> io::Result<Vec<usize>> {
    let mut copies = [(); 3].map(|()| table.iter().map(|_| Record::new_zeroed()).collect::<Vec<_>>());
    let mut torn: Vec<_> = (0..table.len()).collect();
    for _ in 0..ATTEMPTS {
        for copy in &mut copies {
            read_at(copy.as_mut_bytes(), offset)?;
        }
        let [before, middle, after] = &mut copies;
        for index in std::mem::take(&mut torn) {
            // Of three reads of the table, keep the record from the second, since the reads before and after it show
            // whether it was being written. It is swapped into `table` because records cannot be cloned.
            std::mem::swap(&mut table[index], &mut middle[index]);
            if [&before[index], &after[index]].map(&version).iter().any(|other| *other != version(&table[index])) {
                torn.push(index);
            }
        }
        if torn.is_empty() {
            break;
        }
    }
    Ok(torn)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::{Call, Op};
    use crate::run::journal::{Calls, CommSlot, Details, file};

    const RING: usize = Journal::FEWEST_CALLS;

    /// Logs a call whose size and time equal its sequence number.
    fn log(journal: &Journal, comm: CommSlot, sequence: u64) {
        let call = Call { op: Op::AllReduce, size: Some(sequence), dtype: None, comm: 0, nranks: 2, peer: None };
        journal.log_call(comm, &call, sequence, &Details { time: sequence, ..Details::default() });
    }

    #[test]
    fn no_record_is_torn_at_whichever_word_a_write_interrupts_each_read() {
        let watched = [offset_of!(Journal, comms), layout::RING_AT];
        for word in watched.into_iter().flat_map(|start| (start..).step_by(8).take(24)) {
            let mut written = Journal::in_memory(RING).unwrap();
            written.begin(&Default::default());
            let comm = written.add_comm(0, 1, "");
            let mut calls = 0..;
            for sequence in calls.by_ref().take(RING - 1) {
                log(&written, comm, sequence);
            }
            let read_at = |bytes: &mut [u8], offset: usize| {
                let (early, late) = bytes.split_at_mut(word.saturating_sub(offset).min(bytes.len()));
                early.copy_from_slice(&written.bytes()[offset..][..early.len()]);
                if !late.is_empty() && word >= offset {
                    log(&written, comm, calls.next().unwrap());
                }
                late.copy_from_slice(&written.bytes()[offset + early.len()..][..late.len()]);
                Ok(())
            };
            let snapshot = file::load(Journal::bytes_for(RING) as u64, Calls::Latest, read_at).unwrap().snapshot();
            assert!(snapshot.recent.iter().all(|recent| recent.details.time == recent.sequence));
            assert!(snapshot.recent.len() >= RING - 5);
            for recent in snapshot.recent.iter().chain([&snapshot.comms[0].latest.unwrap()]) {
                assert_eq!((recent.number - 1, recent.call.size), (recent.sequence, Some(recent.sequence)), "{word}");
            }
        }
    }
}
