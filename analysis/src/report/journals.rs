//! The warnings and errors that follow from one rank's journal, the file in which it records what it did.

use rangeshim_protocol::Selection;
use rangeshim_protocol::journal::{Liveness, Progress, Snapshot};
use rangeshim_protocol::note::NoteKind;

use super::problems::{ProblemKind, Problems, Severity};
use crate::job::{Job, Rank};

/// Whether it is an error if a selector has not opened a single profiler range.
#[derive(Clone, Copy, PartialEq)]
pub enum Ranges {
    AreOwed,
    AreOptional,
    /// Another error has kept ranges from opening, so nothing is said of the selectors.
    WerePrevented,
}

/// Adds to `problems` the warnings and errors that the journal of `rank` shows. `ranges` says whether a selector that
/// has opened no profiler range is an error.
pub fn check(rank: &Rank, ranges: Ranges, problems: &mut Problems) {
    let journal = &rank.journal;
    for note in journal.notes_of_request() {
        match note.kind {
            // The library's warnings about selectors with too few ranges are skipped, and `check_selectors` makes them
            // anew: a journal keeps only the start of a long message, and the counts may have changed since.
            NoteKind::SelectorFellShort if journal.chosen => {}
            NoteKind::CountersUnsaved => problems.add_printed(Severity::Error, ProblemKind::LibraryNote(note.clone())),
            _ => problems.add_printed(Severity::Warning, ProblemKind::LibraryNote(note.clone())),
        }
    }
    if rank.has_only_a_stale_copy() {
        problems.warn(ProblemKind::StaleCopy(rank.id));
    }
    // Only on ranks that the user asked to profile are the selectors expected to have opened profiler ranges.
    if journal.chosen && ranges != Ranges::WerePrevented {
        check_selectors(rank, ranges, problems);
    }
    // A rank's journal has a fixed size, so it may have had no room to describe every profiler range that was opened.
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

/// Warns of each kernel whose launches may have been matched with those of the wrong ranks, or with none.
pub fn check_peers_of_kernels(job: &Job, problems: &mut Problems) {
    for (kernel, membership) in job.kernels_with_doubtful_peers() {
        problems.warn(ProblemKind::PeersInDoubt { kernel: kernel.into(), membership });
    }
}

/// Adds a problem for each selector that has opened fewer profiler ranges than it asks for, on a rank that was to be
/// profiled.
fn check_selectors(rank: &Rank, ranges: Ranges, problems: &mut Problems) {
    let journal = &rank.journal;
    let has_library_said_so = journal.notes_of_request().iter().any(|note| note.kind == NoteKind::SelectorFellShort);
    // A periodic copy of a journal may be too old to show all profiler ranges that were opened. So a warning of too few
    // ranges needs the journal itself, or else the preloaded library's own report that there were too few.
    let is_up_to_date = has_library_said_so || !matches!(journal.liveness, Liveness::Copied(_));
    for progress in journal.selectors.iter().filter(|progress| has_fallen_short(progress)) {
        let severity =
            if ranges == Ranges::AreOwed && progress.ranges == 0 { Severity::Error } else { Severity::Warning };
        if severity == Severity::Warning && !is_up_to_date {
            continue;
        }
        // More calls may come, so it is too early to advise a lower `skip=`.
        if rank.life.is_running() && !has_library_said_so && has_skipped_every_match(progress) {
            let (selector, matches) = (progress.selector.clone(), progress.matches);
            problems.add(severity, ProblemKind::SelectorStillSkips { rank: rank.id, selector, matches });
            continue;
        }
        // The CLI words this problem from a rank's journal, and names every selector in that. So it gets a copy of the
        // journal with only the one selector that opened too few profiler ranges.
        let kind = ProblemKind::SelectorsFellShort(Box::new(Snapshot {
            selectors: vec![progress.clone()],
            ..journal.clone()
        }));
        // If the preloaded library printed this problem while the job ran, mark it as already seen by the user.
        if has_library_said_so { problems.add_printed(severity, kind) } else { problems.add(severity, kind) }
    }
}

/// Whether a selector has matched calls, but no more than its `skip=`.
fn has_skipped_every_match(progress: &Progress) -> bool {
    let selection = progress.selector.parse::<Selection>();
    selection.is_ok_and(|selection| (1..=selection.selectors()[0].skip).contains(&progress.matches))
}

/// Whether a selector has opened fewer profiler ranges than it asks for. With `count=all` it asks for at least one.
fn has_fallen_short(progress: &Progress) -> bool {
    progress
        .selector
        .parse::<Selection>()
        .is_ok_and(|selection| progress.ranges < selection.total_ranges().unwrap_or(1))
}
