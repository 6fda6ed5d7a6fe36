//! Versions 1 and 2 of the file formats stored a warning or a failure as a sentence alone, while later versions also
//! store its kind. This module works the kind out from the sentence.
//!
//! This file is frozen: it quotes what those releases wrote, whatever the library says today.

use super::note::{Failure, FailureKind, Note, NoteKind};

/// Works out the kind of a warning from its sentence, which is all that formats 1 and 2 of the journal stored.
pub fn note(text: String) -> Note {
    // A warning that a selector got too few profiler ranges starts with that selector in backquotes, and goes on with
    // "matched", "made only" or "has not begun".
    let is_about_a_selector =
        ["` matched ", "` made only ", "` has not begun "].iter().any(|words| text.contains(words));
    let kind = if text.starts_with("counters cannot be saved") {
        NoteKind::CountersUnsaved
    } else if text.starts_with('`') && is_about_a_selector {
        NoteKind::SelectorFellShort
    } else {
        NoteKind::Warning
    };
    Note { kind, text }
}

/// Works out why a collection of GPU counters failed from its error message, which is all that file formats 1 and 2
/// stored.
pub fn failure(text: String) -> Failure {
    let kind = match text.as_str() {
        "its range holds no GPU work" => FailureKind::NoGpuWork,
        "it did not come often enough" => FailureKind::TooRare,
        _ if text.starts_with("the job ended") => FailureKind::JobEnded,
        _ => FailureKind::Other,
    };
    Failure { kind, text }
}
