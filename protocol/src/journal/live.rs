//! Copies a journal while its rank is writing it.
//!
//! One `read` copies its bytes in no fixed order, so it can return half of an old record and half of a new one.
//! Each table is therefore read three times. A record of the second copy is whole if its version, which the writer
//! changes before and after everything else, is the same in all three.

use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::{CommRecord, Journal, RangeRecord, RingRecord, TallyRecord};

/// Tries at a record that keeps changing, before it is left out.
const ATTEMPTS: usize = 4;

/// Makes every record of `journal` whole or blank. `read_at` fills a buffer from an offset in the journal's file.
pub(super) fn drop_torn_records(
    journal: &mut Journal,
    mut read_at: impl FnMut(&mut [u8], usize) -> io::Result<()>,
) -> io::Result<()> {
    let mut again = vec![0; Journal::BYTES];
    read_at(&mut again, 0)?;
    if again == journal.as_mut_bytes() {
        return Ok(());
    }
    let comm_version = |comm: &CommRecord| comm.latest.number.load(Relaxed);
    for index in reread(&mut journal.comms, offset_of!(Journal, comms), ATTEMPTS, comm_version, &mut read_at)? {
        journal.comms[index].latest.zero();
    }
    let is_filled = |tally: &TallyRecord| tally.calls.load(Relaxed) != 0;
    for index in reread(&mut journal.tallies, offset_of!(Journal, tallies), ATTEMPTS, is_filled, &mut read_at)? {
        journal.tallies[index].zero();
    }
    // A second try would mix calls of later laps into the ring.
    let call_number = |call: &RingRecord| call.number.load(Relaxed);
    for index in reread(&mut journal.ring, offset_of!(Journal, ring), 1, call_number, &mut read_at)? {
        journal.ring[index].zero();
    }
    let range_version =
        |range: &RangeRecord| [&range.state, &range.selector, &range.occurrence].map(|it| it.load(Relaxed));
    for index in reread(&mut journal.ranges, offset_of!(Journal, ranges), ATTEMPTS, range_version, &mut read_at)? {
        journal.ranges[index].zero();
    }
    // Last, because ranges refer to kernel names by offset.
    read_at(journal.names.as_mut_bytes(), offset_of!(Journal, names))
}

/// Reads `table` again from `offset`, and returns the indices of the records that changed during every attempt.
fn reread<Record: FromBytes + IntoBytes, Version: PartialEq>(
    table: &mut [Record],
    offset: usize,
    attempts: usize,
    version: impl Fn(&Record) -> Version,
    read_at: &mut impl FnMut(&mut [u8], usize) -> io::Result<()>,
) -> io::Result<Vec<usize>> {
    let mut copies = [(); 3].map(|()| table.iter().map(|_| Record::new_zeroed()).collect::<Vec<_>>());
    let mut torn: Vec<_> = (0..table.len()).collect();
    for _ in 0..attempts {
        for copy in &mut copies {
            read_at(copy.as_mut_bytes(), offset)?;
        }
        let [before, middle, after] = &mut copies;
        for index in std::mem::take(&mut torn) {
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
    use crate::journal::layout::RING;
    use crate::{Call, Op};

    /// Logs a call whose size equals its sequence number.
    fn log(journal: &Journal, sequence: u64) {
        let call = Call { op: Op::AllReduce, size: Some(sequence), dtype: None, comm: 0, nranks: 2, peer: None };
        journal.log_call(&call, sequence);
    }

    #[test]
    fn no_record_is_torn_at_whichever_word_a_write_interrupts_each_read() {
        let watched = [offset_of!(Journal, comms), offset_of!(Journal, ring)];
        for word in watched.into_iter().flat_map(|start| (start..).step_by(8).take(12)) {
            let mut written = Journal::in_memory().unwrap();
            written.add_comm(0, 1);
            let mut calls = 0..;
            for sequence in calls.by_ref().take(RING - 1) {
                log(&written, sequence);
            }
            let mut read_at = |bytes: &mut [u8], offset: usize| {
                let (early, late) = bytes.split_at_mut(word.saturating_sub(offset).min(bytes.len()));
                early.copy_from_slice(&written.bytes()[offset..][..early.len()]);
                if !late.is_empty() && word >= offset {
                    log(&written, calls.next().unwrap());
                }
                late.copy_from_slice(&written.bytes()[offset + early.len()..][..late.len()]);
                Ok(())
            };
            let mut copy = Journal::in_memory().unwrap();
            read_at(copy.as_mut_bytes(), 0).unwrap();
            drop_torn_records(&mut copy, read_at).unwrap();

            let snapshot = copy.snapshot();
            assert!(snapshot.recent.len() >= RING - 3);
            for recent in snapshot.recent.iter().chain([&snapshot.comms[0].latest.unwrap()]) {
                assert_eq!((recent.number - 1, recent.call.size), (recent.sequence, Some(recent.sequence)), "{word}");
            }
        }
    }
}
