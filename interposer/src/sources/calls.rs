//! Follows NCCL calls to the moment when NCCL launches their work, because a profiler range must hold that launch
//! (rule 3).
//!
//! An ungrouped call launches before it returns. A grouped one launches in the outermost
//! `ncclGroupEnd`, so a range around the call itself would be empty.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{Call, Dtype, Op, Reduction};

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::control::{plugin_slot, policy};
use crate::cuda::driver::{DeviceStream, Stream};
use crate::cuda::nccl::{NcclResult, Shape};
use crate::sources::journaling::{Journaled, journal_call, log_call, tally_op};
use crate::sources::{choices, comm_calls, communicators, exchanges, graphs, streams, withdrawals};
use crate::state::backend::{BatchStage, SeenCall};
use crate::state::choices::AwaitedChoice;
use crate::state::comm::{self, Comm};
use crate::state::event::{CallOrigin, CallPlace, Event};
use crate::state::process::{self, Process};
use crate::state::rank::{GroupedTransfer, Rank};
use crate::state::refusal::Refusal;
use crate::sync::{capture, gate, nonblocking};
use crate::{loader, ranges, sites};

/// The arguments of a call that enqueues work.
#[derive(Clone, Copy)]
pub struct CallArguments {
    op: Op,
    pub count: u64,
    pub dtype: Option<Dtype>,
    pub reduction: Option<Reduction>,
    pub peer: Option<u32>,
    pub handle: usize,
    pub stream: Stream,
}

impl CallArguments {
    #[inline(always)]
    pub fn new(op: Op) -> CallArguments {
        CallArguments { op, count: 0, dtype: None, reduction: None, peer: None, handle: 0, stream: Stream(0) }
    }

    #[inline(always)]
    fn on(&self, comm: &Comm, Shape { nranks, .. }: Shape) -> Call {
        let CallArguments { op, count, dtype, peer, .. } = *self;
        Call { op, size: op.size(count, dtype, nranks), dtype, comm: comm.index, nranks, peer }
    }

    #[inline(always)]
    fn origin(&self, group: u16) -> CallOrigin {
        CallOrigin::new(self.reduction, group)
    }
}

/// Returns the switch that our hook for `op` reads first: while it is 0, calls are only forwarded to NCCL. The switch
/// for sends and receives is never 0, because we must always record their CUDA streams. Such a call can stay posted for
/// long, and a profiler that is switched on meanwhile must wait for its stream before starting (rule 8).
pub const fn busy_switch(op: Op) -> &'static AtomicUsize {
    if op.is_point_to_point() { &loader::ALWAYS_BUSY } else { &switches::OBSERVING }
}

/// Returns the call's communicator if the call may take a fast path: it is a collective, on a communicator and a CUDA
/// stream that we know, outside any NCCL group and any other NCCL call, while no stream capture runs and its rank has
/// no profiler range.
#[inline(always)]
fn usual(arguments: &CallArguments, thread: &Thread) -> Option<&'static Comm> {
    if !arguments.op.is_collective() || thread.in_nccl.is_set() || thread.group_depth.get() != 0 || capture::any() {
        return None;
    }
    let comm = comm::find(arguments.handle)?;
    let place = DeviceStream { stream: arguments.stream, device: comm.device };
    // A call takes the fast path only if its rank has no profiler range, not even one that is about to open or is
    // closing, and if its CUDA stream is already in the rank's set of streams. That set is a chain of hash tables, and
    // for speed only the first is searched.
    (!comm.rank.range.is_engaged() && comm.rank.streams.has_in_first_table(place)).then_some(comm)
}

/// The fastest path: forwards a plain, ungrouped collective (see [`usual`]), if all we need to record is one more call
/// of its op. For any other call it returns `None`, and leaves the call to [`enqueue`]. Nothing here can panic or
/// change `errno`, and no function is called before `forward`.
#[inline(always)]
pub fn forward_counting_op(arguments: CallArguments, forward: impl FnOnce() -> NcclResult) -> Option<NcclResult> {
    Thread::with(|thread| {
        let comm = usual(&arguments, thread).filter(|comm| !comm.rank.plan().needs_full_record(arguments.op))?;
        // Get the journal's counter of this op's calls on this communicator. It is missing at the first such call,
        // which therefore falls back to the slow path, where the counter is made and cached.
        let tally = comm.by_op[arguments.op as usize].get()?;
        // Count this thread as launching, so that no profiler starts or stops meanwhile. This step fails if a start or
        // stop is already under way.
        let _inside = gate::try_enter_fast(comm)?;
        tally.fetch_add(1, Relaxed);
        // Use up the call's sequence number, so that later collectives have the same numbers as on the other ranks.
        comm.next_collective();
        // Forward the call with `in_nccl` set, which tells our hooks that any call they get meanwhile is NCCL's own.
        Some(withdrawals::after_collective(comm, thread.in_nccl.during_unset(forward)))
    })
}

/// A fast path: writes a plain, ungrouped collective (see [`usual`]) in the rank's journal and forwards it, if the call
/// must be recorded in full and no selector matches it. For any other call it returns `None`, and leaves the call to
/// [`enqueue`].
#[inline(always)]
pub fn forward_journaled(arguments: CallArguments, forward: impl FnOnce() -> NcclResult) -> Option<NcclResult> {
    Thread::with(
        #[inline(always)]
        |thread| {
            let comm = usual(&arguments, thread)?;
            let call = arguments.on(comm, comm.known_shape()?);
            let plan = comm.rank.plan();
            if !plan.needs_full_record(call.op) || call.size.is_none() || plan.may_match(&call) {
                return None;
            }
            // Count this thread as launching, so that no profiler starts or stops meanwhile. This step fails if a start
            // or stop is already under way.
            let _inside = gate::try_enter_fast(comm)?;
            // The first of some equal calls is left to the slow path, which records more of it.
            if !comm.rank.journal().tally_unless_first(&call) {
                return None;
            }
            // The group number 0 stands for a call outside any group.
            log_call(comm, &call, arguments.stream, &arguments.origin(0));
            Some(withdrawals::after_collective(comm, thread.in_nccl.during_unset(forward)))
        },
    )
}

/// A fast path: records and forwards a call inside an NCCL group, if no selector matches it and no measuring back end
/// needs to see it. For any other call it returns `None`, and leaves the call to [`enqueue`]. A grouped call launches
/// nothing, so it need not wait at `sync::gate` while a profiler starts or stops.
#[inline(always)]
pub fn forward_grouped(arguments: CallArguments, forward: impl FnOnce() -> NcclResult) -> Option<NcclResult> {
    Thread::with(
        #[inline(always)]
        |thread| {
            if thread.group_depth.get() == 0 || thread.in_nccl.is_set() || capture::any() || !switches::observing() {
                return None;
            }
            let comm = comm::find(arguments.handle)?;
            let call = arguments.on(comm, comm.known_shape()?);
            let plan = comm.rank.plan();
            let is_known =
                comm.rank.streams.has_in_first_table(DeviceStream { stream: arguments.stream, device: comm.device });
            // Leave the call to the slow path if its CUDA stream is new and must be recorded, if a measuring back end
            // must see every call, or if a selector may match it. So too for a communicator's first send or receive,
            // which must allocate the counters that give sends and receives their sequence numbers.
            if !is_known || plan.observer.is_some() || plan.may_match(&call) || !comm.can_number(call.op) {
                return None;
            }
            if plan.needs_full_record(call.op) {
                // The first of some equal calls is left to the slow path, which records more of it.
                if !comm.rank.journal().tally_unless_first(&call) {
                    return None;
                }
                log_call(comm, &call, arguments.stream, &arguments.origin(thread.group_number()));
            } else {
                // No full record of this call is needed, so only add it to the journal's count of its op on this
                // communicator.
                comm.by_op[call.op as usize].get()?.fetch_add(1, Relaxed);
                // Use up the call's sequence number, so that later calls have the same numbers as on the other ranks.
                comm.next_sequence(&call);
            }
            // Remember that the rank has one more call for `ncclGroupEnd` to launch.
            thread.add_calls(comm.rank.slot, 1);
            Some(thread.in_nccl.during_unset(forward))
        },
    )
}

/// The general path for any NCCL call that enqueues work. `real` is the address of NCCL's function, which `forward`
/// calls.
pub fn enqueue(arguments: CallArguments, real: usize, forward: &mut dyn FnMut() -> NcclResult) -> NcclResult {
    if switches::observing() {
        return forward_general(arguments, real, forward);
    }
    // Nothing is being recorded or measured, but the stream of a send or receive is noted even so. Such a call can stay
    // posted for long, and a profiler that is switched on meanwhile must wait for its stream before starting.
    if arguments.op.is_point_to_point()
        && let Some(comm) = comm::find(arguments.handle)
    {
        streams::note(comm.rank, DeviceStream { stream: arguments.stream, device: comm.device });
    }
    forward()
}

/// Records an NCCL call, and forwards it. A call outside a group launches its kernels at once, so any profiler range
/// that starts or ends at the call is opened or closed here.
fn forward_general(arguments: CallArguments, real: usize, forward: &mut dyn FnMut() -> NcclResult) -> NcclResult {
    Thread::with(|thread| {
        // NCCL is calling its own API, as `ncclBcast` calls `ncclBroadcast`. Only the outer call is recorded.
        if thread.in_nccl.is_set() {
            return forward();
        }
        let recorded = guard::contain(|| record(&arguments, real, thread)).flatten();
        if thread.group_depth.get() != 0 {
            return thread.in_nccl.during(forward);
        }
        let result = launch(thread, Flags::NONE, forward);
        if result.is_refusal()
            && let Some((comm, call)) = recorded
        {
            withdrawals::withdraw_call(comm, &call, arguments.stream);
        }
        result
    })
}

/// Records an NCCL call, and returns it with its communicator. `real` is the address of NCCL's function, and tells
/// which loaded copy of libnccl to ask about a communicator that we do not know.
fn record(arguments: &CallArguments, real: usize, thread: &Thread) -> Option<(&'static Comm, Call)> {
    let comm = communicators::find_or_adopt(arguments.handle, real)?;
    let call = arguments.on(comm, comm.shape()?);
    comm.learn_description();
    let origin = arguments.origin(if thread.group_depth.get() == 0 { 0 } else { thread.group_number() });
    count_or_capture(comm, call, arguments.stream, origin, thread);
    Some((comm, call))
}

/// Records a call and tries it against the selectors. If its stream is being captured, the call is instead added to our
/// record of the CUDA graph, and is counted at each launch of that graph.
pub fn count_or_capture(comm: &'static Comm, call: Call, stream: Stream, origin: CallOrigin, thread: &Thread) {
    if capture::records(stream) {
        let rank = comm.rank;
        let process = comm.rank.process;
        rank.journal().count_captured();
        // When the graph is replayed, the call has no stack and no labels of its own. So those are read now, at
        // capture, if the journal or a selector may want them later, also that of a policy which has yet to be set.
        let may_need_place =
            process.settings.sites || process.settings.policy_file.is_some() || rank.plan().policy.asks_anything();
        let mut origin = CallOrigin { is_replayed: true, ..origin };
        if may_need_place {
            let labels = sites::open_labels();
            origin.place = CallPlace { stack: process.stacks.current(), layer: process.layer_of(&call, &labels) };
            origin.captured_labels = process.layers.keep_labels(labels);
        }
        graphs::add_call(stream, comm, call, origin);
    } else {
        count(comm, call, stream, origin, thread);
    }
}

/// Accounts for an NCCL call that is about to run, in four steps:
///
/// 1. Records it in the rank's journal, in full or only by its op.
/// 2. Counts it for each selector that matches it, which may mark a profiler range to open or close at its launch.
/// 3. Shows it to the back end that times or labels calls, if one is in use.
/// 4. Queues it for NCCL's report of its algorithm, if it is measured or the user wants all call sites recorded.
#[inline]
pub fn count(comm: &'static Comm, call: Call, stream: Stream, origin: CallOrigin, thread: &Thread) {
    let rank = comm.rank;
    let place = DeviceStream { stream, device: comm.device };
    let plan = rank.plan();
    // Add this call to the thread's count of the rank's NCCL calls that await their launch. Those are launched together
    // as one batch: an ungrouped call, an NCCL group or a graph's replay.
    let is_first_of_batch = thread.add_calls(rank.slot, 1);
    let (matches, call_place) = plan.matches(comm, &call, &origin);
    let origin = CallOrigin { place: call_place, ..origin };
    // Record the call in the rank's journal, in full or only by its op.
    let Journaled { sequence, first_use, number, time } = if plan.needs_full_record(call.op) {
        journal_call(comm, &call, stream, &origin)
    } else {
        tally_op(comm, &call)
    };
    streams::note(rank, place);
    // Save a grouped send or receive, to check at the group's end whether it is part of an all-to-all (an exchange).
    if plan.follows_exchanges && origin.group != 0 && call.op.is_point_to_point() {
        exchanges::add(thread, GroupedTransfer { thread: thread.id(), comm, call, sequence, stream, origin });
    }
    // Ask now whether a profiler range starts or ends at this call. Once the call has been counted as a selector match,
    // the answer would be about the next match.
    let is_range_due = matches.is_range_due(comm);
    let event = Event::Call { call, sequence, first_use, place: call_place };
    let counted = ranges::count_matches(rank, thread, matches, event, place);
    if let Some(observer) = rank.backends.observer_for(plan) {
        // The measuring back end must be told when this call is launched. For a grouped call that happens in
        // `ncclGroupEnd`, whose fast path tells it nothing, so this flag turns that fast path off.
        thread.has_followed_calls.set(true);
        // A non-blocking communicator launches its kernels after the NCCL call has returned, so to time them our hooks
        // of kernel launches must recognise them by name. Switch that on if it is still off, as it can be when a
        // communicator that was created in an NCCL group has only later proved to be non-blocking.
        if plan.needs.deferred_kernels && nonblocking::is_expected() && !switches::watching_all_names() {
            policy::refresh_switches(rank.process);
        }
        let seen = SeenCall {
            comm,
            plan,
            counted,
            call,
            sequence,
            stream,
            origin,
            number,
            time,
            first_use,
            is_first_of_batch,
        };
        observer.call(thread, &seen);
    }
    let is_measured = is_range_due || counted.is_to_be_timed;
    // Decide whether we want NCCL's choice of algorithm, protocol and channels for this call. NCCL reports that only if
    // we are its profiler plugin, and never for a graph's replay, which does not enter NCCL.
    let has_a_choice = call.is_nccl() && call.op.has_algorithm() && !origin.is_replayed;
    if has_a_choice && (is_measured || rank.process.settings.sites) && plugin_slot::is_offered() {
        thread.has_followed_calls.set(true);
        choices::expect(AwaitedChoice { comm, call, sequence, number, thread: Some(thread.id()) });
    }
}

/// Runs `forward`, the NCCL function that launches the operations which this thread has enqueued: an ungrouped
/// operation, or the outermost `ncclGroupEnd` (`Flags::GROUPED`). Profiler ranges that start at those operations open
/// before it, and those that end at them close after it.
#[inline(never)]
fn launch(thread: &Thread, flags: Flags, forward: &mut dyn FnMut() -> NcclResult) -> NcclResult {
    // If a group is ending, its sends and receives can now be recognised as all-to-alls and tried on the selectors.
    guard::contain(|| exchanges::end_group(thread));
    let launching_ranks = thread.take_batch();
    // If this is the end of an NCCL group whose calls we are tracking, tell the measuring back end that the group is
    // complete. It must hear that before any profiler range opens for the group.
    if flags.has(Flags::GROUPED) && thread.has_followed_calls.get() {
        guard::contain(|| {
            process::ranks_in(launching_ranks).for_each(|rank| rank.tell_observer(thread, BatchStage::GroupEnded))
        });
    }
    // While it launches, NCCL reports each collective's algorithm to our profiler plugin, without saying which call it
    // means. If we want the algorithms of only some of a rank's calls in this launch, give up on them now, since
    // another call's report could be mistaken for theirs.
    guard::contain(|| choices::launching(thread, launching_ranks));
    ranges::around_batch(thread, launching_ranks, flags, || {
        // NCCL is about to launch its kernels, through our hooks on the driver. Tell those hooks which of this
        // process's ranks the kernels belong to.
        thread.launching.set(launching_ranks);
        // A profiler range around one of NCCL's kernels may open only at the NCCL call's first kernel launch. Our hook
        // of that launch clears this flag.
        thread.before_first_launch.set(true);
        scopeguard::defer! {
            thread.before_first_launch.set(false);
            guard::contain(|| choices::launched(thread));
        }
        nonblocking::note(thread.in_nccl.during(forward))
    })
}

/// Whether this thread's outermost `ncclGroupEnd` may take the fast path, which only forwards it. That needs all of
/// these:
///
/// - None of our code is tracking a call of the group.
/// - Our hooks of kernel launches need not know NCCL's kernels by their names.
/// - The process has at most one rank, and that rank has no profiler range, not even one that is about to open.
#[inline(always)]
fn is_plain_batch(thread: &Thread) -> bool {
    let is_plain = |rank: &Rank| !rank.range.is_engaged() && !rank.process.has_several_ranks();
    !thread.has_followed_calls.get()
        && !switches::watching_all_names()
        && Process::existing().and_then(|process| process.rank(0)).is_none_or(is_plain)
}

/// Handles `ncclGroupStart`. The nesting depth of groups is tracked even while nothing is selected, because the job can
/// select calls with `rangeshim_arm` inside a group.
pub fn group_start(forward: impl FnOnce() -> NcclResult) -> NcclResult {
    Thread::with(|thread| {
        // NCCL also opens groups inside its own calls. Only the job's groups are counted.
        let nested = thread.in_nccl.is_set();
        let result = thread.in_nccl.during(forward);
        if !nested && result.is_accepted() {
            thread.group_depth.set(thread.group_depth.get().saturating_add(1));
        }
        result
    })
}

/// Which of NCCL's functions ends a group.
#[derive(Clone, Copy, PartialEq)]
pub enum GroupEnd {
    /// `ncclGroupEnd`, which launches the group's calls.
    Launch,
    /// `ncclGroupSimulateEnd`, which launches nothing.
    Simulate,
}

/// Forwards the end of an NCCL group. The end of the outermost group launches all the group's calls, so profiler ranges
/// open and close around it.
#[inline(always)]
pub fn group_end(end: GroupEnd, mut forward: impl FnMut() -> NcclResult) -> NcclResult {
    Thread::with(|thread| {
        if thread.in_nccl.is_set() {
            return forward();
        }
        let depth = thread.group_depth.get();
        thread.group_depth.set(depth.saturating_sub(1));
        // Only the end of the outermost group launches anything. A `depth` of 0 means that we saw no matching start.
        if depth != 1 {
            return thread.in_nccl.during(forward);
        }
        // The rank's journal marks the calls of one NCCL group with a common number. Advance it for this thread's next
        // group.
        thread.next_group();
        // `ncclGroupSimulateEnd` launches nothing. So a profiler range that was to open at this group is cancelled, and
        // a later call that matches its selector gets the range instead.
        if end == GroupEnd::Simulate {
            let simulated = |rank| ranges::pass_over(rank, thread, Refusal::Simulated);
            guard::contain(|| {
                exchanges::end_group(thread);
                process::ranks_in(thread.waiting_ranks()).for_each(simulated);
            });
        }
        let ranks_with_calls = thread.waiting_ranks();
        // If we are recording nothing, and this group has no call that we have recorded, just forward its end. `note`
        // watches for the result `ncclInProgress`, which shows that the job has a non-blocking communicator.
        let result = if !switches::observing() && ranks_with_calls.is_empty() {
            nonblocking::note(thread.in_nccl.during_unset(forward))
        } else if is_plain_batch(thread)
            && let Some(_inside) = gate::try_enter()
        {
            // The group's calls are about to be launched, so clear this thread's count of NCCL calls that await their
            // launch.
            thread.take_batch();
            nonblocking::note(thread.in_nccl.during_unset(forward))
        } else {
            // The slow path opens and closes profiler ranges around the group's launch. It is taken if the group may be
            // measured, if the process has several ranks, or if another thread is starting or stopping a profiler.
            launch(thread, Flags::GROUPED, &mut forward)
        };
        if end == GroupEnd::Simulate || result.is_refusal() {
            withdrawals::withdraw_group(thread, ranks_with_calls);
        }
        if thread.has_deferred_calls.get() {
            comm_calls::group_has_ended(thread, result);
        }
        // NCCL may write the handle of a communicator that was created inside the group only at the group's end.
        if communicators::has_pending() {
            guard::contain(communicators::register_pending);
        }
        result
    })
}
