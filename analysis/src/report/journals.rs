//! The problems that one rank's journal shows.

use rangeshim_protocol::Selection;
use rangeshim_protocol::journal::{Liveness, Progress, Snapshot};
use rangeshim_protocol::note::NoteKind;

use super::problems::{ProblemKind, Problems, Severity};
use crate::job::Rank;

/// Whether a selector that has made no range at all is an error.
#[derive(Clone, Copy, PartialEq)]
pub enum Ranges {
    AreOwed,
    AreOptional,
}

/// Adds the problems of `rank`.
pub fn check(rank: &Rank, ranges: Ranges, problems: &mut Problems) {
    let journal = &rank.journal;
    for note in journal.notes_of_request() {
        match note.kind {
            // These are made anew below, since a journal keeps only the start of a long note, and counts move on.
            NoteKind::SelectorFellShort if journal.chosen => {}
            NoteKind::CountersUnsaved => problems.add_printed(Severity::Error, ProblemKind::LibraryNote(note.clone())),
            _ => problems.add_printed(Severity::Warning, ProblemKind::LibraryNote(note.clone())),
        }
    }
    if rank.has_only_a_stale_copy() {
        problems.warn(ProblemKind::StaleCopy(rank.id));
    }
    if journal.chosen {
        check_selectors(journal, ranges, problems);
    }
    if journal.ranges_made > journal.ranges.len() as u64 {
        problems.warn(ProblemKind::RangesUndescribed {
            rank: rank.id,
            made: journal.ranges_made,
            described: journal.ranges.len(),
        });
    }
    if journal.untimed != 0 {
        problems.warn(ProblemKind::CallsUntimed { rank: rank.id, count: journal.untimed });
    }
    if journal.untallied != 0 {
        problems.warn(ProblemKind::CallsUntallied { rank: rank.id, count: journal.untallied, of_all: rank.calls() });
    }
    if journal.lost_texts != 0 {
        problems.warn(ProblemKind::SitesLost(rank.id));
    }
}

/// Adds a problem for each selector of a chosen rank that has made fewer ranges than it asks for.
fn check_selectors(journal: &Snapshot, ranges: Ranges, problems: &mut Problems) {
    let has_library_said_so = journal.notes_of_request().iter().any(|note| note.kind == NoteKind::SelectorFellShort);
    // A copy may be older than the ranges. It counts only if the library has found the same when the rank ended.
    let is_up_to_date = has_library_said_so || !matches!(journal.liveness, Liveness::Copied(_));
    for progress in journal.selectors.iter().filter(|progress| has_fallen_short(progress)) {
        let severity =
            if ranges == Ranges::AreOwed && progress.ranges == 0 { Severity::Error } else { Severity::Warning };
        if severity == Severity::Warning && !is_up_to_date {
            continue;
        }
        let kind = ProblemKind::SelectorsFellShort(Box::new(Snapshot {
            selectors: vec![progress.clone()],
            ..journal.clone()
        }));
        if has_library_said_so { problems.add_printed(severity, kind) } else { problems.add(severity, kind) }
    }
}

/// A selector with `count=all` asks for one range at least.
fn has_fallen_short(progress: &Progress) -> bool {
    progress
        .selector
        .parse::<Selection>()
        .is_ok_and(|selection| progress.ranges < selection.total_ranges().unwrap_or(1))
}
