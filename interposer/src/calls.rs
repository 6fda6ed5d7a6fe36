//! Follows NCCL calls to the moment when NCCL launches their work (rule 3).
//!
//! An ungrouped call launches before it returns. A grouped one launches in the outermost
//! `ncclGroupEnd`, so a range around the call itself would be empty.

use std::ffi::c_int;

use rangeshim_protocol::{Call, Dtype, Op};

use crate::driver::Stream;
use crate::process::{self, Process};
use crate::ranges::{self, Candidate};
use crate::thread::Thread;
use crate::{capture, guard, lifecycle, nccl};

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
    if process::observing() { observe(request, real, &mut forward) } else { forward() }
}

fn observe(request: Request, real: usize, forward: &mut dyn FnMut() -> c_int) -> c_int {
    Thread::with(|thread| {
        // `ncclBcast` calls `ncclBroadcast`, and that is still one call.
        if thread.in_nccl.is_set() {
            return forward();
        }
        guard::contain(|| record(&request, real, thread));
        match thread.group_depth.get() {
            0 => launch(thread, false, forward),
            _ => thread.in_nccl.during(forward),
        }
    })
}

/// Counts the call in the journal and against each selector.
fn record(request: &Request, real: usize, thread: &Thread) -> Option<()> {
    let comm = lifecycle::find_or_adopt(request.handle, real)?;
    let (rank, nranks) = (comm.rank, comm.shape()?.nranks);
    let Request { op, count, dtype, peer, stream, .. } = *request;
    let call = Call { op, size: op.size(count, dtype, nranks), dtype, comm: comm.index, nranks, peer };
    let journal = rank.journal();
    if capture::records(stream) {
        journal.count_captured();
        return None;
    }
    let sequence = comm.next_sequence(&call);
    journal.tally(&call);
    if rank.store.shared {
        journal.log_call(&call, sequence);
    }
    thread.add_call(rank.slot);
    let plan = rank.plan();
    for cursor in plan.cursors.iter().filter(|cursor| cursor.selector.matches(&call)) {
        journal.count_match(cursor.index);
        if let Some(occurrence) = cursor.count().filter(|_| rank.is_chosen()) {
            ranges::reach(rank, thread, Candidate { plan, cursor, occurrence, call, sequence, stream });
        }
    }
    Some(())
}

/// Forwards the call in which NCCL launches this thread's waiting work, inside any range it is due.
fn launch(thread: &Thread, grouped: bool, forward: &mut dyn FnMut() -> c_int) -> c_int {
    let (batch, process) = (thread.take_batch(), Process::existing());
    let engaged = || batch.filter_map(|slot| process?.rank(slot)).filter(|rank| rank.bracket.is_engaged());
    for rank in engaged() {
        guard::contain(|| ranges::before_launch(rank, thread, grouped));
    }
    let result = thread.in_nccl.during(forward);
    for rank in engaged() {
        guard::contain(|| ranges::after_launch(rank, thread, nccl::accepted(result)));
    }
    result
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
            let ranks = thread.take_batch().filter_map(|slot| Process::existing()?.rank(slot));
            guard::contain(|| ranks.for_each(|rank| ranges::never_launched(rank, thread)));
        }
        let result = launch(thread, true, &mut forward);
        guard::contain(lifecycle::deliver);
        result
    })
}
