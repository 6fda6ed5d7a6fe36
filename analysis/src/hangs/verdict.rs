//! What a diagnosis finds, as data. The command makes the sentence.

use std::sync::Arc;

use rangeshim_protocol::{Call, Reduction, Site};

use crate::job::{Group, RankId};

/// One root cause of a hang or a crash.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// The ranks to blame. Empty where the journals cannot tell.
    pub culprits: Vec<RankId>,
    /// The other ranks that wait for those, however indirectly.
    pub waiting: Vec<RankId>,
    pub reason: Reason,
    /// Whether a rank that is alive is held up, so that the job is worth ending.
    pub holds_a_live_rank: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VerdictKind {
    /// Some ranks never came to an operation.
    Missing,
    /// Ranks made different calls for one operation.
    Mismatch,
    /// Ranks wait for each other in a ring.
    Cycle,
    /// The making of a communicator does not end.
    Joining,
    /// Ranks are held up although nobody is missing.
    Stuck,
}

/// The evidence for a verdict.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    /// The culprits ended first, and all other ranks afterwards.
    EndedFirst {
        were_killed: bool,
    },
    /// The culprits have not come to where others wait.
    Absent {
        absence: Absence,
        /// One of the ranks that wait, and where it waits. That is not known if only its GPU is seen to be busy.
        waiter: RankId,
        waited_in: Option<WaitedIn>,
        /// Those of the culprits that are awaited there. The others are awaited elsewhere.
        awaited: Vec<RankId>,
        /// Set if they also lack earlier collectives of that group. Holds the sequence number of the first.
        absent_since: Option<u64>,
        /// Whether the waiter is alone, and might as well have made one call too many.
        may_be_one_call_ahead: bool,
    },
    /// The culprits have no journal, and the others wait for them.
    NeverReachedNccl(WaitedIn),
    /// All members have come to make a communicator, and that does not end.
    JoiningNeverEnds(WaitedIn),
    /// Only the ranks `present` have come to make a communicator, and nothing tells who else should.
    JoiningLacksRanks {
        waited_in: WaitedIn,
        present: Vec<RankId>,
    },
    Mismatch {
        sequence: u64,
        group: Option<Arc<Group>>,
        /// The culprits' parties come first.
        parties: Vec<Party>,
        do_reductions_differ: bool,
    },
    Cycle {
        /// The rank from which `hops` lead round.
        start: RankId,
        hops: Vec<Hop>,
        /// Whether the ring has more hops than those.
        is_cut_short: bool,
        /// Whether the culprits stand out. Otherwise they are simply all ranks of the ring.
        has_odd_ones_out: bool,
        /// Whether the ranks have no communicator yet, and are taken for one job only because their numbers fit.
        may_be_separate_launches: bool,
    },
    Stuck {
        inside_nccl: Vec<RankId>,
        on_the_gpu: Vec<RankId>,
        advice: StuckAdvice,
    },
}

/// What has become of ranks that others wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Absence {
    RunningOutsideNccl,
    Frozen,
    NoLongerHeardFrom,
    OutsideNcclUntilTheEnd,
    Died,
    Exited,
}

/// Where a rank waits.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitedIn {
    Operation {
        made: CallMade,
        sequence: u64,
        group: Option<Arc<Group>>,
    },
    /// In a split of the communicator of this group.
    Split(Option<Arc<Group>>),
    /// In the making of a communicator. `nranks` is 0 if it is not known.
    Making {
        nranks: u32,
    },
}

/// A call, and how and where a rank has made it.
#[derive(Clone, Debug, PartialEq)]
pub struct CallMade {
    pub call: Call,
    pub reduction: Option<Reduction>,
    pub site: Option<Site>,
}

/// The ranks that have made one and the same call, in a mismatch.
#[derive(Clone, Debug, PartialEq)]
pub struct Party {
    pub ranks: Vec<RankId>,
    pub made: CallMade,
}

/// One wait in a cycle.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    pub waited_in: WaitedIn,
    pub waits_for: RankId,
}

/// What is left to suspect when ranks are stuck.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StuckAdvice {
    /// The network, a GPU or an endless kernel, since nobody waits for a rank that has a journal.
    HardwareWithAllPresent,
    /// The same, where other ranks have gone further and wait for the stuck ones.
    Hardware,
    /// A peer that has no journal.
    UnseenPeer,
    /// A part of the ranks is inside NCCL, and may be making a communicator that we do not see.
    UnseenCommunicator,
}
