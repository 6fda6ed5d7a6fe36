//! The warnings and errors of a report, as data. The command has a sentence for each kind.

use std::path::PathBuf;

use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::{self, Snapshot};
use rangeshim_protocol::note::{Failure, Note};
use rangeshim_protocol::reading::Reading;

use crate::counters::NoResult;
use crate::job::RankId;
use crate::times::{NoStep, TimesGap};

pub struct Problem {
    pub severity: Severity,
    pub kind: ProblemKind,
    /// Whether the library or ncu's session has already printed it, while the job ran.
    pub was_printed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Warning,
    /// The run is not the result that was asked for.
    Error,
}

pub enum ProblemKind {
    /// Holds the reader's message about a file.
    Unreadable(String),
    LibraryNote(Note),
    /// A rank has ended or fallen silent, and only an earlier copy of its journal is there.
    StaleCopy(RankId),
    /// Holds a rank's journal, with only the selectors that have made fewer ranges than they ask for.
    SelectorsFellShort(Box<Snapshot>),
    RangesUndescribed {
        rank: RankId,
        made: u64,
        described: usize,
    },
    CallsUntimed {
        rank: RankId,
        count: u64,
    },
    CallsUntallied {
        rank: RankId,
        count: u64,
        of_all: u64,
    },
    SitesLost(RankId),

    NoNccl,
    NothingMeasured,
    /// The latest policy asks for something that has not been answered yet, in a job that still runs.
    NoAnswerYet,
    /// No process had one of the numbers `asked`. The numbers `seen` came from `source`.
    NobodyChosen {
        asked: Ranks,
        seen: Ranks,
        source: String,
    },
    PolicyChoseNobody {
        seen: Ranks,
    },
    ChosenRanksMissing(Ranks),
    /// Several commands have put jobs that share no communicator in the directory. Holds each job's first world.
    SeveralJobs(Vec<usize>),

    MetricsDropped(Vec<String>),
    PassesWithoutResult(RankId),
    /// A reading is incomplete. Under `--each` it stands for `more_rows` others too.
    ReadingIncomplete {
        reading: Box<Reading>,
        shortfall: Shortfall,
        more_rows: usize,
    },
    TooFewResults {
        rank: RankId,
        selector: String,
        complete: u64,
        asked: u64,
    },

    TurnStalled {
        ranks: Ranks,
        timeout: String,
    },
    TurnUnfinished(Ranks),
    /// Holds an error that ncu has printed.
    NcuError(String),
    /// Two of ncu's passes held different work in one range of the rank with this number.
    PassesDiffer {
        number: u32,
        ranges: Box<[journal::Range; 2]>,
    },
    RangeWithoutResult {
        number: u32,
        range: Box<journal::Range>,
        why: NoResult,
        log: PathBuf,
    },

    TimesGap(TimesGap),
    NoStep(NoStep),
}

/// Why a reading is not complete.
#[derive(Clone, Debug, PartialEq)]
pub enum Shortfall {
    /// Its calls were refused a range, and a note of the library's says why.
    PassedOver,
    Failed(Failure),
    UnderWay,
    JobEnded,
}

/// The problems that have been found so far.
#[derive(Default)]
pub struct Problems(Vec<Problem>);

impl Problems {
    pub fn add(&mut self, severity: Severity, kind: ProblemKind) {
        self.0.push(Problem { severity, kind, was_printed: false });
    }

    /// Adds a problem that the user has already seen while the job ran.
    pub fn add_printed(&mut self, severity: Severity, kind: ProblemKind) {
        self.0.push(Problem { severity, kind, was_printed: true });
    }

    pub fn warn(&mut self, kind: ProblemKind) {
        self.add(Severity::Warning, kind);
    }

    pub fn fail(&mut self, kind: ProblemKind) {
        self.add(Severity::Error, kind);
    }

    pub fn has_errors(&self) -> bool {
        self.0.iter().any(|problem| problem.severity == Severity::Error)
    }
}

impl From<Problems> for Vec<Problem> {
    fn from(problems: Problems) -> Vec<Problem> {
        problems.0
    }
}
