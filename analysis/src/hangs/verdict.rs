//! What the diagnosis of a hang finds, as data. The CLI puts it into words.

use std::sync::Arc;

use rangeshim_protocol::journal::CommCall;
use rangeshim_protocol::{Call, Layer, Reduction, Site};

use crate::job::{Group, RankId};

/// One root cause of a hang or a crash.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// The ranks to blame. Empty where the journals cannot tell.
    pub culprits: Vec<RankId>,
    /// The other ranks that wait for the culprits or in the blocked operation, however indirectly.
    pub waiting: Vec<RankId>,
    pub reason: Reason,
    /// Whether a rank that is alive is held up, so that the job is worth ending.
    pub holds_a_live_rank: bool,
}

impl Verdict {
    /// The culprits, and then the ranks that wait.
    pub fn ranks(&self) -> impl Iterator<Item = &RankId> {
        self.culprits.iter().chain(&self.waiting)
    }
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
    /// The ranks to blame have not reached the call in which other ranks wait.
    Absent {
        absence: Absence,
        /// One of the ranks that wait. `waited_in` says where, and is `None` if all that is seen is that the rank's GPU
        /// is busy.
        waiter: RankId,
        waited_in: Option<WaitedIn>,
        /// The culprits that the operation in `waited_in` waits for. The other culprits are awaited elsewhere.
        awaited: Vec<RankId>,
        /// Set if the ranks to blame have also missed earlier collectives on the communicator where the others wait.
        /// Holds the sequence number of the first collective missed.
        absent_since: Option<u64>,
        /// Whether `waiter` waits alone for several ranks, so that it might as well have made one call too many.
        may_be_one_call_ahead: bool,
    },
    /// The culprits have left no journal, so seem never to have called NCCL, and the other ranks wait for them.
    NeverReachedNccl(WaitedIn),
    /// All members have made a call that needs them all, such as a split, and that call does not end.
    RendezvousNeverEnds(WaitedIn),
    /// Only the ranks `present` have come to a call that needs more, and nothing tells who else should.
    RendezvousLacksRanks {
        waited_in: WaitedIn,
        present: Vec<RankId>,
    },
    Mismatch {
        sequence: u64,
        group: Option<Arc<Group>>,
        /// The ranks, in sets that have made the same call. The culprits' sets come first.
        parties: Vec<Party>,
        do_reductions_differ: bool,
        possible_slip: Option<Box<PossibleSlip>>,
    },
    Cycle {
        /// The rank from which `hops` lead round the cycle of waits.
        start: RankId,
        hops: Vec<Hop>,
        /// Whether the cycle may have more waits than `hops` lists.
        is_cut_short: bool,
        /// Whether some ranks stand out as the ones to blame. If none does, all ranks in the cycle of waits are blamed.
        has_odd_ones_out: bool,
        /// Whether the ranks have no communicator yet, and are taken for one job only because no rank number comes
        /// twice among them.
        may_be_separate_launches: bool,
    },
    /// Ranks are inside a call that manages a communicator, such as `ncclCommDestroy`, and no peer keeps them there.
    StuckInCommCall {
        ranks: Vec<RankId>,
        waited_in: WaitedIn,
        is_held_by_a_graph: bool,
    },
    /// Some ranks wait in NCCL, and those that they wait for are not free to come.
    PartedWays {
        in_nccl: Vec<RankId>,
        waited_in: Option<WaitedIn>,
        elsewhere: Vec<RankId>,
        whereabouts: Whereabouts,
        /// The side that is a minority, and so is blamed. If there is none, both sides are.
        odd_ones_out: Option<Vec<RankId>>,
    },
    /// The ranks `on_host` wait for other ranks outside NCCL, and the culprits wait for none.
    AwaitedOnHost {
        on_host: Vec<RankId>,
        place: Option<String>,
    },
    Stuck {
        inside_nccl: Vec<RankId>,
        on_the_gpu: Vec<RankId>,
        advice: StuckAdvice,
    },
}

/// Where ranks are that others wait for in NCCL. `place` is their line of source code, if that is known.
#[derive(Clone, Debug, PartialEq)]
pub enum Whereabouts {
    /// They have exited with status 0.
    Finished,
    /// They have destroyed their communicators, perhaps after an error.
    LeftNccl,
    /// They wait for other ranks on the host, as in a Gloo barrier. The processes of the ranks `out_of_sight` could not
    /// be looked at.
    WaitingOnHost { place: Option<String>, out_of_sight: Vec<RankId> },
    /// They have all stopped at one line, where they may be waiting for other ranks. It has no `place` if they run no
    /// Python.
    AtOneLine { place: Option<String> },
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
        made: Box<CallMade>,
        sequence: u64,
        group: Option<Arc<Group>>,
    },
    /// The rank waits in `ncclCommSplit`. Holds the parent communicator, if that is known.
    Split(Option<Arc<Group>>),
    /// The rank waits in a call that creates a communicator. `nranks` is that communicator's size, or 0 if unknown.
    Making {
        nranks: u32,
    },
    /// The rank waits in another call that manages a communicator.
    CommCall {
        call: CommCall,
        group: Option<Arc<Group>>,
    },
}

/// A call, and how and where a rank has made it.
#[derive(Clone, Debug, PartialEq)]
pub struct CallMade {
    pub call: Call,
    pub reduction: Option<Reduction>,
    pub site: Option<Site>,
    /// Set if `site` is unknown. Holds the site of the rank's first call with equal arguments, which may be another
    /// one.
    pub site_of_first: Option<Site>,
    pub layer: Option<Layer>,
}

/// Where ranks have made different calls for one operation: one of those calls, and the ranks that made it.
#[derive(Clone, Debug, PartialEq)]
pub struct Party {
    pub ranks: Vec<RankId>,
    pub made: CallMade,
}

/// The equal collectives just before a mismatch, among which a call too many or too few would have gone unnoticed.
#[derive(Clone, Debug, PartialEq)]
pub struct PossibleSlip {
    /// The sequence number of the first of them.
    pub since: u64,
    /// The first of them that a rank of each side made at another line or in another layer, with its sequence number.
    pub parting: Option<(u64, [Party; 2])>,
}

/// One edge in a cycle of waits: where a rank waits, and for which rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    pub waited_in: WaitedIn,
    pub waits_for: RankId,
}

/// What is left to suspect when ranks are stuck.
#[derive(Clone, Debug, PartialEq)]
pub enum StuckAdvice {
    /// Suspect a kernel that is not known to communicate, and that waits for the `free` ranks, which are held up by
    /// nothing.
    UnknownKernel { free: Vec<RankId> },
    /// Suspect the network, a GPU or an endless kernel. No call is missing from any rank that we have a journal of.
    HardwareWithAllPresent,
    /// Suspect the network, a GPU or an endless kernel. Other ranks have gone further, and wait for the stuck ones.
    Hardware,
    /// Ranks have been inside NCCL for no longer than it may need to connect to peers.
    MayBeConnecting,
    /// Suspect a peer rank whose journal is missing, so that we cannot see what it does.
    UnseenPeer,
    /// Only some ranks are stuck, all inside NCCL calls. They may be making a communicator that we do not see.
    UnseenCommunicator,
}
