//! Follows NCCL calls to the moment when NCCL launches their work (rule 3).
//!
//! An ungrouped call launches before it returns. A grouped one launches in the outermost
//! `ncclGroupEnd`, so a range around the call itself would be empty.

use std::ffi::c_int;

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{Call, Dtype, Op};

use crate::comm::{self, Comm};
use crate::driver::Stream;
use crate::graphs::{self, Node};
use crate::ranges::{self, Event, Place};
use crate::thread::Thread;
use crate::{capture, guard, lifecycle, nccl, process, timing};

/// The arguments of a call that enqueues work.
#[derive(Clone, Copy)]
pub struct Request {
    op: Op,
    pub count: u64,
    pub dtype: Option<Dtype>,
    pub peer: Option<u32>,
    pub handle: usize,
    pub stream: Stream,
}

impl Request {
    #[inline(always)]
    pub fn new(op: Op) -> Request {
        Request { op, count: 0, dtype: None, peer: None, handle: 0, stream: Stream(0) }
    }
}

/// A call that enqueues work, on its way to the function at `real`.
#[inline(always)]
pub fn enqueue(request: Request, real: usize, mut forward: impl FnMut() -> c_int) -> c_int {
    if process::observing() {
        return observe(request, real, &mut forward);
    }
    // A send or receive can stay posted for long, and the job may arm meanwhile (rule 8).
    if let Some(comm) = request.op.is_point_to_point().then(|| comm::find(request.handle)).flatten() {
        comm.rank.streams.note(Place { stream: request.stream, device: comm.device });
    }
    forward()
}

fn observe(request: Request, real: usize, forward: &mut dyn FnMut() -> c_int) -> c_int {
    Thread::with(|thread| {
        // `ncclBcast` calls `ncclBroadcast`, and that is still one call.
        if thread.in_nccl.is_set() {
            return forward();
        }
        guard::contain(|| record(&request, real, thread));
        match thread.group_depth.get() {
            0 => launch(thread, Flags::NONE, forward),
            _ => thread.in_nccl.during(forward),
        }
    })
}

fn record(request: &Request, real: usize, thread: &Thread) -> Option<()> {
    let comm = lifecycle::find_or_adopt(request.handle, real)?;
    let (Request { op, count: elements, dtype, peer, stream, .. }, nranks) = (*request, comm.shape()?.nranks);
    let call = Call { op, size: op.size(elements, dtype, nranks), dtype, comm: comm.index, nranks, peer };
    if capture::records(stream) {
        comm.rank.journal().count_captured();
        return graphs::add(stream, [Node::Call(comm, call)]);
    }
    count(comm, call, stream, thread);
    Some(())
}

/// Counts a call that is about to run, in the journal and against each selector.
#[inline]
pub fn count(comm: &Comm, call: Call, stream: Stream, thread: &Thread) {
    let (rank, sequence, place) = (comm.rank, comm.next_sequence(&call), Place { stream, device: comm.device });
    let first_use = rank.journal().tally(&call);
    if rank.store.shared {
        rank.journal().log_call(&call, sequence);
    }
    rank.streams.note(place);
    let (plan, is_first) = (rank.plan(), thread.add_calls(rank.slot, 1));
    if plan.labels_launches && is_first {
        thread.first_call.set(Some((call, sequence)));
    }
    if !plan.sees(&call, sequence, is_first) {
        return;
    }
    if plan.policy.time {
        return timing::see(comm, plan, call, sequence, thread);
    }
    for cursor in plan.cursors.iter().filter(|cursor| cursor.selector.matches(&call)) {
        ranges::count(rank, thread, plan, cursor, Event::Call { call, sequence, first_use }, place);
    }
}

/// Forwards the call in which NCCL launches this thread's waiting work.
fn launch(thread: &Thread, flags: Flags, forward: &mut dyn FnMut() -> c_int) -> c_int {
    let batch = thread.take_batch();
    ranges::around(thread, batch, flags, || {
        thread.launching.set(batch);
        thread.before_first_launch.set(true);
        let result = thread.in_nccl.during(forward);
        thread.before_first_launch.set(false);
        result
    })
}

/// Depth is followed even when idle, because a program can arm inside a group.
pub fn group_start(forward: impl FnOnce() -> c_int) -> c_int {
    Thread::with(|thread| {
        let nested = thread.in_nccl.is_set();
        let result = thread.in_nccl.during(forward);
        if !nested && nccl::accepted(result) {
            thread.group_depth.set(thread.group_depth.get().saturating_add(1));
        }
        result
    })
}

/// `ncclGroupEnd`, or `ncclGroupSimulateEnd`, which ends a group and `launches` nothing.
pub fn group_end(launches: bool, mut forward: impl FnMut() -> c_int) -> c_int {
    Thread::with(|thread| {
        if thread.in_nccl.is_set() {
            return forward();
        }
        if thread.group_depth.replace(thread.group_depth.get().saturating_sub(1)) != 1 {
            return thread.in_nccl.during(forward);
        }
        if !launches {
            let simulated = |rank| ranges::pass_over(rank, thread, Some("its group was only simulated"));
            guard::contain(|| thread.waiting().ranks().for_each(simulated));
        }
        let result = launch(thread, Flags::GROUPED, &mut forward);
        guard::contain(lifecycle::deliver);
        result
    })
}
