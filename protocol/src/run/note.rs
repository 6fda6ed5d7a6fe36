//! What the library tells the user, in a form on which commands can act without reading the sentence.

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
    /// A warning that commands only pass on.
    Warning = 0,
    /// A selector got fewer ranges than it asks for. [`silence::explain`](super::silence::explain) makes the sentence.
    SelectorFellShort = 1,
    /// A result of counters could not be written, so the run lacks it.
    CountersUnsaved = 2,
    /// Timing has stopped early, because the file of times is full or cannot be written.
    TimingStopped = 3,
}

impl NoteKind {
    /// Returns the kind that a journal stores as `code`. A code that this version does not know is a plain warning.
    pub(super) fn from_code(code: u8) -> NoteKind {
        let special = [NoteKind::SelectorFellShort, NoteKind::CountersUnsaved, NoteKind::TimingStopped];
        special.into_iter().find(|kind| *kind as u8 == code).unwrap_or(NoteKind::Warning)
    }
}

/// Why a reading of counters has ended without all its metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// The reason for the user, as a clause such as "its range holds no GPU work".
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The job ended its last communicator or its CUDA context before the last pass.
    JobEnded,
    /// The calls launch no kernel, so there is nothing to count.
    NoGpuWork,
    /// Under `--each`, the reading was still under way when the others had long been complete.
    TooRare,
    /// Any reason that commands only pass on.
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
