//! The ring buffer of a journal's latest *notes*, which are the warnings that the library has printed.
//!
//! Notes are numbered from 0, and a new note replaces the note that came 16 before it. A record's last byte holds the
//! note's kind and a stamp. The stamp is 0 while the record is being written, and otherwise tells the lap of the ring:
//!
//! ```text
//! note     0  1  ...  15  16  17  ...
//! record   0  1  ...  15   0   1  ...
//! stamp    1  1  ...   1   2   2  ...
//! ```
//!
//! A reader takes a note only if the record has that note's stamp both before and after the text is read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use super::layout::{Journal, MAX_NOTES, NoteRecord};
use crate::run::format2;
use crate::run::note::{Note, NoteKind};

const KIND_BITS: u32 = 4;
const KIND_MASK: u8 = (1 << KIND_BITS) - 1;
/// How many values a warning's stamp can have. The stamp counts how often the ring buffer of warnings had wrapped round
/// when the warning was written. It has four bits, and is never 0.
const STAMPS: usize = 15;

fn stamp_of(number: usize) -> u8 {
    (1 + number / MAX_NOTES % STAMPS) as u8
}

/// The library's warnings that a rank's journal still holds.
pub(super) struct KeptNotes {
    /// The warnings, oldest first.
    pub all: Vec<Note>,
    /// How many of the warnings were given before the rank adopted its latest profiling request.
    pub earlier: usize,
}

impl Journal {
    /// Keeps a warning for whoever reads the journal, in a ring buffer where the newest replaces the oldest. Only one
    /// thread at a time may call this.
    pub fn note(&self, kind: NoteKind, text: &str) {
        // The new warning's number is the count of warnings so far, which is the low half of `header.notes`. `as u32`
        // drops the high half, which separately counts the warnings from before the latest profiling request.
        let number = self.header.notes.fetch_add(1, Relaxed) as u32 as usize;
        let record = &self.notes[number % MAX_NOTES];
        // `record.kind` is 0 during the write, so that readers skip the record. Afterwards it has `kind` in its low
        // bits, and above them a stamp, never 0, that tells in which lap of the ring buffer the warning was written.
        record.kind.store(0, Relaxed);
        fence(Release);
        record.text.set(text);
        record.kind.store(stamp_of(number) << KIND_BITS | kind as u8, Release);
    }

    /// Records that all warnings so far belong to earlier profiling requests, and not to the one that now begins.
    pub(super) fn mark_notes_as_earlier(&self) {
        let with_mark = |word: u64| Some(word << u32::BITS | u64::from(word as u32));
        _ = self.header.notes.fetch_update(Relaxed, Relaxed, with_mark);
    }

    /// Returns the warnings that the journal's ring buffer still holds whole. A journal of format 2 has its first
    /// warnings instead of its latest, as bare text.
    pub(super) fn read_notes(&self) -> KeptNotes {
        if self.header.version.load(Acquire) == 2 {
            let texts = self.notes.iter().map(|record| record.text.get()).filter(|text| !text.is_empty());
            return KeptNotes { all: texts.map(format2::note).collect(), earlier: 0 };
        }
        // The low half counts all the warnings that the library has kept in this journal. The high half counts those
        // from before the rank adopted the user's latest profiling request.
        let both_counts = self.header.notes.load(Acquire);
        let count = both_counts as u32 as usize;
        let first_of_request = (both_counts >> u32::BITS) as usize;
        let mut kept = KeptNotes { all: Vec::new(), earlier: 0 };
        for number in count.saturating_sub(MAX_NOTES)..count {
            // The warning with this `number` may have been overwritten in the ring buffer, or may not be written yet.
            // So use its record only if that is stamped with the lap of the ring buffer in which `number` falls.
            if let Some(note) = read_whole(&self.notes[number % MAX_NOTES], stamp_of(number)) {
                kept.all.push(note);
                kept.earlier += usize::from(number < first_of_request);
            }
        }
        kept
    }
}

/// Returns the warning in `record`, unless the record is being written or has another `stamp`. A stamp tells how often
/// the ring buffer of warnings had wrapped round when the warning was written.
fn read_whole(record: &NoteRecord, stamp: u8) -> Option<Note> {
    // The rank may be overwriting this warning as we read it. It zeroes the byte `kind` during a write, and then stores
    // in its high bits the ring buffer's current lap. So the text is intact if that byte shows the expected lap
    // (`stamp`), and is the same before and after the text is read.
    let before = record.kind.load(Acquire);
    let text = record.text.get();
    fence(Acquire);
    let is_whole = before >> KIND_BITS == stamp && record.kind.load(Relaxed) == before;
    is_whole.then(|| Note { kind: NoteKind::from_code(before & KIND_MASK), text })
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;
    use crate::run::journal::{Calls, file};
    use crate::run::request::Request;

    /// A note whose kind and whose every letter follow from its number.
    fn numbered(number: usize) -> Note {
        let kind = NoteKind::from_code((number % 3) as u8);
        Note { kind, text: char::from(b'A' + (number % 57) as u8).to_string().repeat(300) }
    }

    fn add(journal: &Journal, number: usize) {
        journal.note(numbered(number).kind, &numbered(number).text);
    }

    #[test]
    fn the_latest_notes_are_kept_in_order_and_those_of_earlier_requests_are_counted() {
        let journal = Journal::in_memory(0).unwrap();
        (0..990).for_each(|number| add(&journal, number));
        journal.set_request(Request::default());
        (990..1000).for_each(|number| add(&journal, number));
        let snapshot = journal.snapshot();
        assert_eq!(snapshot.notes, Vec::from_iter((984..1000).map(numbered)));
        assert_eq!(snapshot.notes_of_request(), &snapshot.notes[6..]);
    }

    #[test]
    fn no_note_is_torn_at_whichever_byte_new_notes_interrupt_each_read() {
        for byte in (offset_of!(Journal, notes)..).step_by(61).take(26) {
            let mut written = Journal::in_memory(Journal::FEWEST_CALLS).unwrap();
            written.begin(&Default::default());
            (0..MAX_NOTES).for_each(|number| add(&written, number));
            let mut next = MAX_NOTES;
            let read_at = |bytes: &mut [u8], offset: usize| {
                let (early, late) = bytes.split_at_mut(byte.saturating_sub(offset).min(bytes.len()));
                early.copy_from_slice(&written.bytes()[offset..][..early.len()]);
                if !late.is_empty() && byte >= offset {
                    (next..next + 4).for_each(|number| add(&written, number));
                    next += 4;
                }
                late.copy_from_slice(&written.bytes()[offset + early.len()..][..late.len()]);
                Ok(())
            };
            let length = Journal::bytes_for(Journal::FEWEST_CALLS) as u64;
            let notes = file::load(length, Calls::Latest, read_at).unwrap().snapshot().notes;
            assert!(!notes.is_empty(), "{byte}");
            assert!(notes.iter().all(|note| (0..next).any(|number| *note == numbered(number))), "{byte}");
        }
    }
}
