//! Gathers a thread's NCCL calls into the batch (one call or group) that NCCL launches, and timing measures, as a
//! whole.

use rangeshim_protocol::request::RequestKind;
use rangeshim_protocol::{Call, Choice, Exchange};

use super::batch::{BatchCalls, BatchPhase, OpenBatch, TracedBatch};
use super::{READ_EVERY, Timing, copy_engines};
use crate::base::switches::{self, WatchReason};
use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::driver::{DeviceStream, Driver};
use crate::sites::{self, Stack};
use crate::state::backend::{BatchStage, CallObserver, SeenCall};
use crate::state::event::Counted;
use crate::state::rank::Rank;
use crate::sync::nonblocking;

/// Returns the call stack that tells which line of the job made the NCCL call `seen`. A stack that has been read
/// already is reused. Otherwise one is read only for a call that may be timed, is the first of its group, and is not
/// replayed by a CUDA graph. Reading a stack costs more than timing a call, so even such calls are only sampled. The
/// exceptions are the rank's first call of its kind (`first_use`), and the calls that `explain` traces.
fn stack_for_site(thread: &Thread, seen: &SeenCall) -> Option<&'static Stack> {
    if seen.origin.place.stack.is_some() {
        return seen.origin.place.stack;
    }
    let rank = seen.comm.rank;
    // A send or a receive may begin an NCCL group that forms an all-to-all (an "exchange"). Whether a selector picks
    // that for timing is known only at `ncclGroupEnd`, when this call's stack is gone. So the stack may be needed now.
    let may_begin_timed_exchange = rank.is_chosen() && seen.plan.follows_exchanges && seen.call.op.is_point_to_point();
    let may_be_timed = seen.counted.is_to_be_timed || may_begin_timed_exchange;
    if !may_be_timed || !seen.is_first_of_batch || seen.origin.is_replayed {
        None
    } else if seen.first_use || switches::window_is_open() {
        rank.process.stacks.current()
    } else {
        rank.process.stacks.sample(thread, seen.time)
    }
}

impl CallObserver for Timing {
    /// Adds the NCCL call `seen` to its thread's batch in `queue.open` (the calls that will be launched, and timed,
    /// together), or begins a new batch with it. Calls that no selector has chosen for timing are added too, since
    /// another call of their group may be chosen.
    fn call(&self, thread: &Thread, seen: &SeenCall) {
        let &SeenCall { comm, plan, counted, call, sequence, stream, origin, .. } = seen;
        let rank = comm.rank;
        let is_traced = switches::window_is_open() && plan.policy.mode.explains();
        let is_resting = plan.policy.mode.explains() && self.rests_at(seen, is_traced);
        let is_chosen = counted.is_to_be_timed && !is_resting;
        let stack = if is_resting { None } else { stack_for_site(thread, seen) };
        let member = comm.known_shape().map(|shape| shape.rank);
        // A call whose stack has just been read can afford to have its module looked up too.
        let layer = match stack {
            Some(_) if origin.place.stack.is_none() => rank.process.layer_of(&call, &sites::open_labels()),
            _ if is_resting || !(is_chosen || plan.follows_exchanges) => origin.place.layer,
            _ => seen.layer_by_labels(),
        };
        let calls = BatchCalls {
            layer,
            site: stack.map(|stack| &stack.site),
            ..BatchCalls::one(call, comm.id, member, sequence, is_chosen)
        };
        let mut queue = self.queue.lock();
        // At the rank's first timed call, the background thread is asked to create a pool of CUDA events. NCCL often
        // has to connect to the other ranks at a first call, which leaves time for that before the first kernel.
        if is_chosen && !queue.has_seen_a_call {
            queue.has_seen_a_call = true;
            queue.short_of_events =
                Driver::get().and_then(|it| it.context_at(DeviceStream { stream, device: comm.device }));
            rank.process.wake_background_thread();
        }
        // A non-blocking communicator may launch kernels after its calls have returned, so timing keeps such calls
        // open. NCCL accepts a new call only once it has launched the earlier ones, so those can now be closed.
        queue.complete_returned(rank, |batch| batch.calls.comm_id == comm.id);
        // The NCCL calls that one thread will launch together share an entry in `queue.open`. If this thread has no
        // entry yet, `at` is the index at which one is about to be pushed.
        let at = queue.position_of(thread).unwrap_or(queue.open.len());
        match queue.open.get_mut(at) {
            Some(open) => open.add(calls, stream),
            None => {
                // `explain` needs more than the time of a launch: the number of its first NCCL call in the rank's
                // journal of calls, and for a CUDA graph's replay the calls and groups that the graph holds (`parts`).
                let traced = is_traced.then(|| TracedBatch { number: seen.number, parts: Vec::new() });
                queue.open.push(OpenBatch::new(seen, thread.id(), calls, traced));
            }
        }
        if origin.is_replayed
            && let Some(traced) = &mut queue.open[at].traced
        {
            traced.add_replayed(origin.group, calls);
        }
    }

    /// Passes each stage in the launch of an NCCL call or group to the method that handles it.
    fn batch(&self, rank: &Rank, thread: &Thread, stage: BatchStage) {
        match stage {
            BatchStage::Exchange { exchange, calls, counted, .. } => {
                self.note_exchange(thread, counted, exchange, calls)
            }
            BatchStage::GroupEnded => {}
            BatchStage::Launching(batch) => self.before_batch(rank, thread, batch),
            BatchStage::Choice { call, sequence, choice } => self.note_choice(call, sequence, choice),
            BatchStage::Launched => self.after_batch(rank, thread),
        }
    }
}

impl Timing {
    /// Whether the call `seen` falls between two of the bursts in which `explain` times a rank that makes very many.
    fn rests_at(&self, seen: &SeenCall, is_traced: bool) -> bool {
        let is_eager_collective = seen.call.op.is_collective() && !seen.origin.is_replayed;
        let mut bursts = self.bursts.lock();
        bursts.note(seen.time, is_eager_collective.then_some((seen.comm.id, seen.sequence)), is_traced);
        bursts.is_resting()
    }

    /// Renames the thread's current NCCL group as the all-to-all `exchange`, if the group has nothing but the sends and
    /// receives that make the all-to-all. `calls` is their number. In a graph's replay, the latest captured group is
    /// renamed in the same way.
    fn note_exchange(&self, thread: &Thread, counted: Counted, exchange: &Exchange, calls: usize) {
        let mut queue = self.queue.lock();
        let Some(open) = queue.position_of(thread).map(|at| &mut queue.open[at]) else { return };
        // A selector may pick an all-to-all for timing although it picked none of the sends and receives that form it.
        let is_resting = open.request.kind == Some(RequestKind::Explain) && self.bursts.lock().is_resting();
        open.calls.is_chosen |= counted.is_to_be_timed && !is_resting;
        // Under `explain`, a CUDA graph's replay also lists each NCCL group that was captured into the graph. The
        // all-to-all may be the latest of those groups, as well as the whole launch (`open.calls`).
        let last_replayed_group =
            open.traced.as_mut().and_then(|traced| traced.parts.last_mut()).map(|(_, calls)| calls);
        for group in last_replayed_group.into_iter().chain([&mut open.calls]).filter(|it| it.count as usize == calls) {
            *group = group.as_exchange(*exchange);
        }
    }

    /// Notes the algorithm that NCCL chose for `call`. The calls of a group may each be run in another way, so it is
    /// kept only for a call that is launched by itself.
    fn note_choice(&self, call: &Call, sequence: u64, choice: &'static Choice) {
        let mut queue = self.queue.lock();
        let is_it =
            |open: &&mut OpenBatch| (open.calls.call, open.calls.sequence, open.calls.count) == (*call, sequence, 1);
        if let Some(open) = queue.open.iter_mut().find(is_it) {
            open.calls.choice = Some(choice);
        }
    }

    /// Notes that `thread` is about to launch the NCCL call or group that it has made. If that is to be timed, our
    /// hooks watch kernel launches from now on.
    fn before_batch(&self, rank: &Rank, thread: &Thread, batch: BatchRanks) {
        let mut queue = self.queue.lock();
        let Some(at) = queue.position_of(thread) else { return };
        // A non-blocking communicator may have yet to launch an earlier call's kernel on a stream that the new calls
        // use too. The next kernel there could belong to either, so the new calls will not be timed.
        let is_ambiguous = queue.open.iter().any(|earlier| earlier.may_launch_into(&queue.open[at]));
        let open = &mut queue.open[at];
        open.is_ambiguous = is_ambiguous;
        open.phase = BatchPhase::Launching { thread: thread.id(), has_siblings: batch.has_several() };
        if open.calls.is_chosen {
            switches::watch_launches(WatchReason::Measuring);
        }
        copy_engines::before_call(&mut queue, at, rank);
    }

    /// Notes that the NCCL function which launches the thread's batch (one call or group) has returned. The batch moves
    /// from `queue.open` to `queue.pending`, where its CUDA events wait to be read, if it has any. But it stays open,
    /// as `Returned`, if a non-blocking communicator may still launch kernels for it.
    fn after_batch(&self, rank: &Rank, thread: &Thread) {
        let mut queue = self.queue.lock();
        let Some(at) = queue.position_of(thread) else { return };
        self.after_call(&mut queue, at);
        let open = &mut queue.open[at];
        // Our hooks intercept kernel launches while a timed NCCL call launches, to record CUDA events around its
        // kernels. `before_batch` switched that on, and this undoes it.
        if open.calls.is_chosen && matches!(open.phase, BatchPhase::Launching { .. }) {
            switches::unwatch_launches(WatchReason::Measuring);
        }
        // A non-blocking communicator launches kernels from NCCL's own thread, even after the job's call has returned.
        // So more may come if these calls have had no kernel yet, or had their latest from that thread.
        if nonblocking::is_expected() && (open.is_deferred || !open.has_kernel) {
            // The calls stay open for later kernels. They note which policy is in force (`generation`), so that a
            // kernel that is launched under a later policy is not attributed to them.
            open.phase = BatchPhase::Returned { generation: rank.plan().generation() };
        } else {
            queue.complete(rank, at);
        }
        // The background thread reads the CUDA events of timed launches, after which they can be reused. It is woken
        // each time that another `READ_EVERY` launches are waiting to be read.
        let is_time_to_read = queue.pending.len() % READ_EVERY == READ_EVERY - 1;
        drop(queue);
        if is_time_to_read {
            rank.process.wake_background_thread();
        }
    }
}
