//! Simulates the recorded calls of connected ranks against each other, as their GPUs would run them, until no more
//! calls can end.
//!
//! A launch is one call or one NCCL group. It starts when the launches before it on its streams and communicators have
//! ended, and it ends when all its operations have. An operation ends when all its ranks have started it, with calls
//! that agree. Communicators that were split with `splitShare` count as one for that order.
//!
//! ```text
//! rank 0, one stream   A#0  B#0  A#1      A#0 ends. Rank 0 then starts B#0, and rank 1 starts A#1.
//! rank 1, one stream   A#0  A#1  B#0      Each lacks the other rank, so both are blocked.
//! ```
//!
//! Whatever the ranks' journals do not show, such as a call too old to be kept there, is taken to have ended.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use rangeshim_protocol::journal::Recent;
use rangeshim_protocol::{Call, Dtype, Numbering, Op, OperationKey, Reduction};

use super::component::{CallPlace, Component};
use super::sides::{Sides, operation_of};

/// An operation that some rank has started, and that cannot end.
#[derive(Debug)]
pub struct Blocked {
    pub key: OperationKey,
    /// The calls in which ranks are waiting for this operation to end.
    pub waiting: Vec<CallPlace>,
    /// The ranks that take part in the operation and have not started it.
    pub absent: Vec<usize>,
    /// All calls that ranks have made for the operation, whether or not the GPU has started them.
    pub calls: Vec<CallPlace>,
    /// Whether the `calls` differ so that the operation could never end.
    pub is_mismatch: bool,
}

pub struct ReplayOutcome {
    pub blocked: Vec<Blocked>,
    /// The calls of operations that have ended although their calls differ. Only the first such operation is kept of
    /// each sequence, such as a communicator's collectives or the sends from one rank to another.
    pub differing: Vec<Vec<CallPlace>>,
}

/// What all calls of one operation must have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    layout: Layout,
    /// The type and the reduction of a call that reduces. If only these differ, the operation ends with wrong data.
    arithmetic: Option<(Option<Dtype>, Option<Reduction>)>,
}

/// The arguments that all calls of one operation must agree in, or else it hangs. A receive is described as a send.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Layout {
    op: Op,
    size: Option<u64>,
    root: Option<u32>,
}

impl Signature {
    /// What the call `recent` must have in common with the other ranks' calls for the same operation.
    pub fn of(recent: &Recent) -> Signature {
        // Ranks are only thought to be each other's peers in a kernel that is not NCCL's, and its size is read from
        // arguments that the kernel never promised. So neither is held against a rank.
        let Call { op, size, dtype, peer, .. } =
            if recent.call.is_nccl() { recent.call } else { Call { size: None, dtype: None, ..recent.call } };
        // `Layout` holds the arguments that must be equal on all ranks. A receive is stored as a send with no peer, so
        // that it equals its matching send. For a collective, `peer` holds the root rank.
        let layout = match op.is_point_to_point() {
            true => Layout { op: Op::Send, size, root: None },
            false => Layout { op, size, root: peer },
        };
        Signature { layout, arithmetic: op.reduces().then_some((dtype, recent.details.reduction)) }
    }
}

/// Simulates the calls of the ranks in `component`, and returns the operations that are left blocked. `has_ended` is
/// true for calls that are known to hold their rank up no longer, whatever the other ranks have done.
pub fn run(component: &Component, has_ended: impl Fn(CallPlace) -> bool) -> ReplayOutcome {
    let mut replay = Replay {
        component,
        sides: Sides::new(component),
        launches: Vec::new(),
        ready: Vec::new(),
        under_way: HashMap::new(),
        differing: BTreeMap::new(),
    };
    for member in component.members() {
        replay.add_launches(member);
    }
    while let Some(launch) = replay.ready.pop() {
        replay.start(launch, &has_ended);
    }
    let unended = std::mem::take(&mut replay.under_way).into_iter();
    // The simulation can go no further, so every NCCL operation that is still unfinished is blocked. Only those in
    // which some rank is waiting matter for the hang.
    let holding_ranks_up = unended.filter(|(_, operation)| !operation.waiting.is_empty());
    let mut blocked = Vec::from_iter(holding_ranks_up.map(|(key, operation)| replay.describe(key, operation)));
    blocked.sort_by_key(|blocked| blocked.waiting[0]);
    ReplayOutcome { blocked, differing: replay.differing.into_values().map(|(_, calls)| calls).collect() }
}

/// What one rank hands to the GPU at once: one call, or one NCCL group of calls.
struct ReplayedLaunch {
    member: usize,
    /// The indices of this launch's calls among the recent calls in the rank's journal.
    calls: Range<usize>,
    /// Before this launch starts, how many earlier launches it still waits for. Afterwards, how many of its operations
    /// have not ended.
    pending: usize,
    /// The launches that cannot start before this one has ended.
    followers: Vec<usize>,
}

/// An operation that has been started and has not ended.
#[derive(Default)]
struct OperationUnderWay {
    started: Vec<CallPlace>,
    /// The calls in `started` that the operation holds up, each with the index of its launch.
    waiting: Vec<(CallPlace, usize)>,
}

/// A CUDA stream or a communicator. On either, a rank's launches run in order.
#[derive(PartialEq, Eq, Hash)]
enum LaunchQueue {
    Stream(u64),
    /// The index of a communicator. Those that share a queue all have the index of the first of them.
    Comm(u32),
}

struct Replay<'a> {
    component: &'a Component<'a>,
    sides: Sides<'a>,
    launches: Vec<ReplayedLaunch>,
    /// The launches that can start.
    ready: Vec<usize>,
    under_way: HashMap<OperationKey, OperationUnderWay>,
    /// The first mismatch in each numbered sequence of operations, such as one communicator's collectives. It holds the
    /// operation's sequence number, and its ranks' calls.
    differing: BTreeMap<Numbering, (u64, Vec<CallPlace>)>,
}

impl Replay<'_> {
    /// Sets up the simulation of the rank `member`. Its calls are cut into launches (one call or one NCCL group), and
    /// each launch must wait for the previous one on every CUDA stream and communicator (`queue`) that it uses.
    ///
    /// A launch's `pending` counts the launches that it waits for, and each of those lists it among its `followers`. A
    /// launch that waits for none is `ready` to start.
    fn add_launches(&mut self, member: usize) {
        // For each stream and communicator, this holds the index of the rank's latest launch on it.
        let mut latest_on = HashMap::new();
        let journal = &self.component.ranks[member].journal;
        let families: HashMap<u32, u32> =
            journal.comms.iter().filter_map(|comm| Some((comm.index, comm.queue_family?))).collect();
        let queue_of = |comm: u32| LaunchQueue::Comm(families.get(&comm).copied().unwrap_or(comm));
        let mut at = 0;
        for group in journal.recent.chunk_by(Recent::is_grouped_with) {
            let this_launch = self.launches.len();
            let mut pending = 0;
            let queues = |it: &Recent| [LaunchQueue::Stream(it.details.stream), queue_of(it.call.comm)];
            for queue in group.iter().flat_map(queues) {
                // Get the rank's previous launch on this stream or communicator, which must end before this launch
                // starts. Two calls of one NCCL group may share a stream or communicator, and the group must not wait
                // for itself.
                let Some(before) = latest_on.insert(queue, this_launch).filter(|before| *before != this_launch) else {
                    continue;
                };
                let followers = &mut self.launches[before].followers;
                // One earlier launch may precede this one on several streams or communicators, and is counted only
                // once.
                if followers.last() != Some(&this_launch) {
                    followers.push(this_launch);
                    pending += 1;
                }
            }
            self.launches.push(ReplayedLaunch { member, calls: at..at + group.len(), pending, followers: Vec::new() });
            if pending == 0 {
                self.ready.push(this_launch);
            }
            at += group.len();
        }
    }

    /// Simulates the start of `launch`, which is one call or one NCCL group of one rank. Each of its calls joins the
    /// `operation` that it shares with other ranks' calls, and the last rank to join tries to end that operation.
    ///
    /// `pending` counts the operations that the launch still waits in. It does not wait in one for which `has_ended`
    /// says that the real rank got past the call.
    fn start(&mut self, launch: usize, has_ended: &impl Fn(CallPlace) -> bool) {
        let member = self.launches[launch].member;
        let journal = &self.component.ranks[member].journal;
        // `pending` counts the launch's unfinished operations. It starts at 1, so that the launch cannot end before all
        // its calls have started. `count_down` at the end of this function takes that 1 off.
        self.launches[launch].pending = 1;
        for at in self.launches[launch].calls.clone() {
            let place = CallPlace { member, at };
            // The key is equal for all ranks' calls of one operation. A one-sided call has none, and waits for nobody.
            let Some(key) = operation_of(journal, &journal.recent[at]) else { continue };
            let mut operation = match self.under_way.entry(key) {
                Entry::Occupied(known) => known,
                Entry::Vacant(entry) => entry.insert_entry(OperationUnderWay::default()),
            };
            operation.get_mut().started.push(place);
            // NCCL launches nothing for a call of no bytes.
            if journal.recent[at].call.size != Some(0) && !has_ended(place) {
                operation.get_mut().waiting.push((place, launch));
                self.launches[launch].pending += 1;
            }
            // `sides` gives the ranks that must start the operation before it can end.
            if operation.get().started.len() >= self.sides.of(key).len() {
                let operation = operation.remove();
                self.try_to_end(key, operation);
            }
        }
        self.count_down(launch);
    }

    /// Ends an operation that all its ranks have started, unless their calls differ so that it hangs.
    fn try_to_end(&mut self, key: OperationKey, operation: OperationUnderWay) {
        // If the ranks' calls disagree in op, size or root, the operation hangs. The exception is when no rank waits in
        // it, as when all are known to have got past their calls.
        if !operation.waiting.is_empty() && self.do_layouts_differ(&operation.started) {
            self.under_way.insert(key, operation);
            return;
        }
        // From here on the operation counts as completed, even if its ranks' calls disagree, as in their data type.
        // Such a mismatch is saved for the report, but only the earliest among a communicator's collectives, or among
        // the sends from one rank to another.
        let signature = |place: &CallPlace| Signature::of(self.component.call(*place));
        let first = signature(&operation.started[0]);
        let is_earliest = self.differing.get(&key.numbering).is_none_or(|(known, _)| key.sequence < *known);
        if is_earliest && operation.started.iter().any(|place| signature(place) != first) {
            self.differing.insert(key.numbering, (key.sequence, operation.started));
        }
        for (_, launch) in operation.waiting {
            self.count_down(launch);
        }
    }

    fn do_layouts_differ(&self, calls: &[CallPlace]) -> bool {
        let layout = |place: &CallPlace| Signature::of(self.component.call(*place)).layout;
        calls.iter().any(|place| layout(place) != layout(&calls[0]))
    }

    /// Notes that one operation of a started `launch` has ended. After the last, the launches that follow it may start.
    fn count_down(&mut self, launch: usize) {
        // `pending` is the number of this launch's NCCL operations that are unfinished. At 0 the launch has ended.
        self.launches[launch].pending -= 1;
        if self.launches[launch].pending != 0 {
            return;
        }
        for follower in std::mem::take(&mut self.launches[launch].followers) {
            // `follower` is a later launch that has not started, so its `pending` counts the earlier launches that it
            // still waits for.
            self.launches[follower].pending -= 1;
            if self.launches[follower].pending == 0 {
                self.ready.push(follower);
            }
        }
    }

    /// Says which ranks wait in an operation that is still unfinished when the simulation ends, and which have not
    /// started it.
    fn describe(&mut self, key: OperationKey, operation: OperationUnderWay) -> Blocked {
        let present: HashSet<_> = operation.started.iter().map(|place| place.member).collect();
        let needed = self.sides.of(key).iter().map(|side| side.member);
        let absent = Vec::from_iter(needed.filter(|member| !present.contains(member)));
        // Collect all ranks' calls for this blocked operation, to compare their arguments. That includes ranks that
        // have not started it on the GPU, since their call may have been made on the host and be queued behind a
        // blocked one.
        let mut calls = operation.started;
        for &member in &absent {
            let journal = &self.component.ranks[member].journal;
            let is_its_call = |it: &Recent| it.sequence == key.sequence && operation_of(journal, it) == Some(key);
            calls.extend(journal.recent.iter().position(is_its_call).map(|at| CallPlace { member, at }));
        }
        let mut waiting = Vec::from_iter(operation.waiting.into_iter().map(|(place, _)| place));
        waiting.sort_unstable();
        calls.sort_unstable();
        Blocked { key, waiting, absent, is_mismatch: self.do_layouts_differ(&calls), calls }
    }
}
