//! The warnings and errors of a report, as data. The CLI has a sentence for each kind.

use std::path::PathBuf;

use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::{self, Snapshot};
use rangeshim_protocol::note::{Failure, Note};
use rangeshim_protocol::reading::Reading;

use super::records::StartedBy;
use crate::counters::NoResult;
use crate::job::{Membership, RankId, UnseenRanks};
use crate::times::{NoStep, TimesGap};

pub struct Problem {
    pub severity: Severity,
    pub kind: ProblemKind,
    /// Whether the preloaded library or `rangeshim ncu` has already printed this problem, while the job ran.
    pub was_printed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Warning,
    /// The run is not the result that was asked for.
    Error,
}

pub enum ProblemKind {
    /// A file could not be read, or is missing. Holds the error message.
    Unreadable(String),
    LibraryNote(Note),
    /// A rank has ended or fallen silent, and only an earlier copy of its journal is there.
    StaleCopy(RankId),
    /// Selectors have opened fewer profiler ranges than they ask for. Holds the rank's journal, with only those
    /// selectors.
    SelectorsFellShort(Box<Snapshot>),
    /// A selector of a rank that still runs has matched calls, but not yet more than its `skip=`.
    SelectorStillSkips {
        rank: RankId,
        selector: String,
        matches: u64,
    },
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
    /// It is not sure which ranks the kernel with this name waits for.
    PeersInDoubt {
        kernel: String,
        membership: Membership,
    },
    /// Holds a glob of `--comm-kernel` that has matched no kernel on any rank.
    CommKernelUnmatched(String),

    NoNccl,
    NothingMeasured,
    /// The job is still running, and has not yet produced the results that its latest profiling policy asks for.
    NoAnswerYet,
    /// No process had one of the rank numbers `asked` for. `seen` are the rank numbers that there were, and `source`
    /// says where they came from.
    NobodyChosen {
        asked: Ranks,
        seen: Ranks,
        source: String,
    },
    PolicyChoseNobody {
        seen: Ranks,
    },
    ChosenRanksMissing(Ranks),
    /// Several `rangeshim` processes have put jobs that share no communicator in one run directory. Holds an index into
    /// [`Job::worlds`](crate::job::Job::worlds) for the first ranks of each job.
    SeveralJobs(Vec<usize>),
    /// Communicators show ranks that have left no journal.
    RanksUnseen {
        unseen: UnseenRanks,
        started_by: StartedBy,
    },

    MetricsDropped(Vec<String>),
    PassesWithoutResult(RankId),
    /// The collection of counters for one result is incomplete. Under `--each`, `more_rows` other rows of the table are
    /// incomplete too.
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
    /// One profiler range of the rank `number` held different work in two of ncu's passes.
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
    /// The answer of `explain` is from the part of its watch that has passed.
    StillWatching,
    /// The stall guard ended the job before the watch of `explain` was over.
    WatchCutShortByHang,
    /// The job ended before the watch of `explain` did. It has crashed if some ranks were `killed`, or if it has failed
    /// with an `exit_code`.
    WatchCutShort {
        killed: Vec<RankId>,
        exit_code: Option<i32>,
    },
}

/// Why the collection of counters for one result is not complete.
#[derive(Clone, Debug, PartialEq)]
pub enum Shortfall {
    /// The library refused to open a profiler range around the selected calls, and has said why in a warning of its
    /// own.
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
