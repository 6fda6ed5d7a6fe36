//! The library's warnings and failures. Each has a kind beside its message, so that commands can act on it without
//! parsing the message.

use serde::{Deserialize, Serialize};

/// A warning that the library has printed, and has kept in a rank's journal.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub kind: NoteKind,
    /// The sentence for the user. A journal keeps only the start of a long one.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    /// A warning that `rangeshim` commands only show to the user, and do not act on.
    Warning = 0,
    /// A selector got fewer profiler ranges than it asks for. [`silence::explain`](super::silence::explain) makes the
    /// message.
    SelectorFellShort = 1,
    /// The values of collected GPU counters could not be written to their file, so the results lack them.
    CountersUnsaved = 2,
    /// The timing of NCCL calls has stopped early, because the rank's file of timings is full or cannot be written.
    TimingStopped = 3,
}

impl NoteKind {
    /// Returns the kind that a journal stores as `code`. A code that this version does not know is a plain warning.
    pub(super) fn from_code(code: u8) -> NoteKind {
        let special = [NoteKind::SelectorFellShort, NoteKind::CountersUnsaved, NoteKind::TimingStopped];
        special.into_iter().find(|kind| *kind as u8 == code).unwrap_or(NoteKind::Warning)
    }
}

/// Why the collection of GPU counters for one call or kernel has ended without all its metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// The reason for the user, as a clause such as "its range holds no GPU work".
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The job destroyed its last communicator or its CUDA context before the last pass of counter collection.
    JobEnded,
    /// The selected NCCL calls launch no kernel, so GPU counters have nothing to measure.
    NoGpuWork,
    /// This call came too seldom: it still lacked metrics long after those of the other calls were complete. That
    /// happens only under `--each`, which collects counters for every distinct call.
    TooRare,
    /// Any other reason, which `rangeshim` commands only show to the user.
    Other,
}

impl Failure {
    pub fn new(kind: FailureKind, text: impl Into<String>) -> Failure {
        Failure { kind, text: text.into() }
    }

    pub fn other(text: impl Into<String>) -> Failure {
        Failure::new(FailureKind::Other, text)
    }
}
