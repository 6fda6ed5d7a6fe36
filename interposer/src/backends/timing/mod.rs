//! Times selected NCCL calls with CUDA events around their kernels. The job's threads record the events. The background
//! thread creates them ahead of time, and reads them once the GPU has passed them. Nothing here ever waits for the GPU.

mod batch;
mod file;
mod lines;
mod overhead;
mod queue;
mod reader;

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rangeshim_protocol::note::NoteKind;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, Header, MOST_PENDING};
use rangeshim_protocol::{Call, Choice, Exchange, journal};

use self::batch::{BatchCalls, BatchLaunch, BatchPhase, OpenBatch, TracedBatch};
use self::file::{NewFile, TimesFiles};
use self::lines::UnwrittenLines;
use self::overhead::{ASK_EVERY_NS, HostLaunch, Overhead};
use self::queue::BatchQueue;
use self::reader::EventReader;
use crate::base::profilers;
use crate::base::switches::{self, WatchReason};
use crate::base::thread::{BatchRanks, Thread};
use crate::cuda::driver::{Context, CudaEvent, DeviceStream, Driver};
use crate::files::origin;
use crate::sites::Stack;
use crate::state::backend::{
    BatchStage, CallObserver, GpuMeter, GpuProgress, KernelLaunch, NcclWork, Release, SeenCall,
};
use crate::state::event::Counted;
use crate::state::plan::{Needs, Plan};
use crate::state::rank::Rank;
use crate::sync::{capture, nonblocking};

/// The background thread is woken whenever this many more timed launches wait for their CUDA events to be read, so that
/// the events can soon be reused.
const READ_EVERY: usize = 256;
/// The background thread makes this many CUDA events whenever a rank has run out of them.
const EVENTS_AT_ONCE: usize = 4 * READ_EVERY;

pub fn needs() -> Needs {
    Needs { exchanges: true, every_call: true, deferred_kernels: true, ticks: true, ..Needs::default() }
}

/// One rank's state for timing NCCL calls. A thread that takes several of these locks takes them in the order of the
/// fields.
#[derive(Default)]
pub struct Timing {
    /// The rank's files of times. The lock is held across writes, which may be slow.
    files: Mutex<TimesFiles>,
    /// Reads finished CUDA events. Its lock is held across calls to the driver, none of which waits for the GPU.
    reader: Mutex<EventReader>,
    queue: Mutex<BatchQueue>,
}

impl Timing {
    /// Reads the CUDA events of the timed launches that the GPU has finished. With `ending_context`, it reads just
    /// those in that CUDA context, which may be about to end. A stream runs in order, so the launches behind an
    /// unfinished one are not queried.
    fn read(&self, rank: &Rank, ending_context: Option<Context>) {
        let mut reader = self.reader.lock();
        // While the job is destroying a CUDA context, that context's events may vanish at any moment. Events may then
        // be read only by the destroying thread, which passes `ending_context` before it calls the driver.
        let events_may_vanish = ending_context.is_none() && rank.process.contexts_ending.load(SeqCst) != 0;
        if events_may_vanish || capture::any() || self.queue.lock().pending.is_empty() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        // The launches that wait to be read are moved out of the queue, so that its lock is free for the job's threads
        // while their CUDA events are queried. Unfinished ones are put back afterwards, ahead of any new ones.
        let waiting = std::mem::take(&mut self.queue.lock().pending);
        let mut unread = Vec::new();
        // In the default capture mode, a query from this thread would break a stream capture that another thread begins
        // meanwhile.
        driver.beside_captures(|| {
            for batches in waiting.chunk_by(|one, next| one.launched.context == next.launched.context) {
                let context = batches[0].launched.context;
                let mut busy_streams = Vec::new();
                if ending_context.is_some_and(|ending| ending != context) {
                    unread.extend_from_slice(batches);
                    continue;
                }
                driver.within(context, || {
                    for batch in batches {
                        if busy_streams.contains(&batch.launched.stream) {
                            unread.push(batch.clone());
                        } else if !reader.try_read(rank, driver, batch) {
                            busy_streams.push(batch.launched.stream);
                            unread.push(batch.clone());
                        }
                    }
                });
            }
        });
        let mut queue = self.queue.lock();
        unread.append(&mut queue.pending);
        queue.pending = unread;
        // The CUDA events that have been read can now time other launches.
        queue.spare.append(&mut reader.spare);
    }

    /// Reads the times of the launches that the GPU has finished, and appends each to the file for the user's request
    /// under which it was timed.
    fn read_and_save(&self, rank: &Rank) {
        self.read(rank, None);
        let mut files = self.files.lock();
        let unwritten = self.reader.lock().take_unwritten();
        for lines in unwritten {
            if let Err(error) = files.append(lines.request.ordinal, &lines.bytes, || new_file(rank, &lines)) {
                stop_timing(rank, lines.request, &error);
            }
        }
    }

    /// Creates CUDA events for a context that has run out of them, unless enough used ones have been read and freed
    /// since.
    fn make_events(&self, rank: &Rank) {
        // A thread of the job that destroys a CUDA context first raises `contexts_ending`, and then waits for this
        // lock. So once that count is seen to be 0, no context can end while the lock is held.
        let _reader = self.reader.lock();
        // No CUDA event is created while the job is in a call that may destroy a context, or is capturing a stream.
        if rank.process.contexts_ending.load(SeqCst) != 0 || capture::any() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        let mut queue = self.queue.lock();
        let Some(context) = queue.short_of_events.take() else { return };
        let missing = EVENTS_AT_ONCE.saturating_sub(queue.spare.iter().filter(|(of, _)| *of == context).count());
        drop(queue);
        let make = || (0..missing).map_while(|_| driver.new_timing_event()).map(|timer| (context, timer)).collect();
        let mut made: Vec<_> = driver.beside_captures(|| driver.within(context, make));
        self.queue.lock().spare.append(&mut made);
    }

    /// Returns the index, in `queue.open`, of the batch (NCCL call or group) that the kernel or graph in `launch`
    /// carries out. Returns `None` if it belongs to no batch of `rank`.
    fn owner(queue: &BatchQueue, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<usize> {
        if !thread.in_nccl.is_set() && matches!(launch.work?, NcclWork::Kernel(_)) {
            // Only a non-blocking communicator's own thread launches an NCCL kernel outside any NCCL call. That thread
            // made none of the calls, so the kernel is matched to them by its CUDA stream. Calls that returned under an
            // earlier policy (another `generation`) are left out.
            let at = queue.deferred_on(launch.stream, rank.plan().generation())?;
            return is_on_gpu_of(rank, launch).then_some(at);
        }
        // A kernel or graph that one of the job's own threads launches can only belong to the NCCL call or group that
        // the same thread is launching.
        let at = queue.position_of(thread)?;
        let BatchPhase::Launching { has_siblings, .. } = queue.open[at].phase else { return None };
        // Old NCCL versions launch a group on internal streams, which no call names. Only the device then tells whose
        // kernel it is, and only if no other rank of the process is on that device.
        let is_alone_on_gpu =
            || rank.process.ranks().all(|other| other.slot == rank.slot || other.device != rank.device);
        // Of the ranks in this process, a kernel belongs to this one if it runs on this rank's GPU, and either its
        // stream was passed to this rank's NCCL calls or no other rank uses that GPU.
        let is_this_ranks_kernel = || match queue.open[at].uses(launch.stream) {
            true => is_on_gpu_of(rank, launch),
            false => is_alone_on_gpu() && device_of(launch) == Some(rank.device),
        };
        // One NCCL group can have calls of several ranks of this process (`has_siblings`). Only then can its kernel be
        // another rank's.
        (!has_siblings || is_this_ranks_kernel()).then_some(at)
    }
}

/// Stops timing calls for the user's `request`, because writing its file of times has failed with `error`.
fn stop_timing(rank: &Rank, request: Request, error: &io::Error) {
    rank.stop_timing(request);
    let plan = rank.plan();
    // The file that could not be written may belong to an earlier request of the user's to time calls. The present
    // request is then unaffected, and the user is not warned.
    if plan.request == request {
        // The rank may be reading the stack at each NCCL call, since calls' source lines help to find the training
        // step. That is costly, and useless once timing has stopped, except to `explain`, which traces that step.
        if !plan.policy.mode.explains() {
            plan.stop_reading_sites();
        }
        rank.note(NoteKind::TimingStopped, format!("timing has stopped, and the job runs on: {error}"));
    }
}

/// Returns the path and the header for a new file in which `rank` saves the measured times in `lines`.
fn new_file(rank: &Rank, lines: &UnwrittenLines) -> io::Result<NewFile> {
    let directory = rank.process.settings.directory.as_ref().ok_or(io::Error::other("RANGESHIM_DIR is not set"))?;
    let origin = origin::now();
    let path = directory.join(times::FOLDER).join(origin::file_name(&origin, rank.slot, times::EXTENSION));
    let header = Header {
        format: times::FORMAT,
        host: origin.host,
        pid: origin.pid,
        rank: rank.identity().rank,
        journal: Some(rank.journal().started()),
        request: Some(lines.request),
        began: lines.began,
    };
    Ok(NewFile { path, header })
}

/// Whether the NCCL calls in `batch` must do without CUDA events that have timing enabled. If all streams share one
/// hardware queue, such an event holds up every later launch until NCCL's kernel has ended. That ends all overlap, and
/// hangs a job whose receive needs a later send. So with one hardware queue, events never time a send or a receive, and
/// time nothing while CUPTI records the times.
fn must_not_keep_time(batch: &OpenBatch) -> bool {
    profilers::has_one_queue() && (batch.calls.may_stay_posted || (batch.traced.is_some() && switches::tracing()))
}

/// The CUDA events around one timed NCCL call or group. A few also get `before_start`, to measure the events' own cost.
struct BatchEvents {
    before_start: Option<CudaEvent>,
    start: CudaEvent,
    end: CudaEvent,
}

/// Takes free CUDA events for timing an NCCL call or group, and records the start event on the stream of `launch`.
fn record_start(queue: &mut BatchQueue, rank: &Rank, launch: &KernelLaunch) -> Option<BatchEvents> {
    let &KernelLaunch { driver, context, stream, .. } = launch;
    // A few launches get a third event, `before_start`. Nothing runs between that and `start`, so the two show what an
    // event itself costs.
    let measures_overhead = Overhead::is_measured_at(queue.samples);
    queue.samples += 1;
    // `take` gets a CUDA event from the pool. If the pool is empty, one is created on the job's thread, which is slow,
    // so the background thread is asked (through `short_of_events`) to refill the pool.
    let mut take = || {
        queue.take_spare(context).or_else(|| {
            if queue.short_of_events.replace(context).is_none() {
                rank.process.wake_background_thread();
            }
            driver.within(context, || driver.new_timing_event())
        })
    };
    let start = take()?;
    let end = take()?;
    let before_start = if measures_overhead { take().filter(|it| driver.record(*it, stream)) } else { None };
    // If the start event cannot be recorded, nothing is timed: the event would still hold the time of its last use.
    driver.record(start, stream).then_some(BatchEvents { before_start, start, end })
}

/// Whether `launch`, which is on one of the streams of `rank`, is on that rank's GPU. Only a default stream's handle
/// can also be another GPU's.
fn is_on_gpu_of(rank: &Rank, launch: &KernelLaunch) -> bool {
    !launch.stream.is_default() || !rank.process.has_several_ranks() || device_of(launch) == Some(rank.device)
}

fn device_of(launch: &KernelLaunch) -> Option<std::ffi::c_int> {
    launch.driver.within(launch.context, || launch.driver.current_device())
}

/// Returns the call stack that tells which line of the job made the NCCL call `seen`. A stack that has been read
/// already is reused. Otherwise one is read only for a call that may be timed, is the first of its group, and is not
/// replayed by a CUDA graph. Reading a stack costs more than timing a call, so even such calls are only sampled. The
/// exceptions are the rank's first call of its kind (`first_use`), and all such calls under `explain`.
fn stack_for_site(thread: &Thread, seen: &SeenCall) -> Option<&'static Stack> {
    if seen.origin.stack.is_some() {
        return seen.origin.stack;
    }
    let rank = seen.comm.rank;
    // A send or a receive may begin an NCCL group that forms an all-to-all (an "exchange"). Whether a selector picks
    // that for timing is known only at `ncclGroupEnd`, when this call's stack is gone. So the stack may be needed now.
    let may_begin_timed_exchange = rank.is_chosen() && seen.plan.follows_exchanges && seen.call.op.is_point_to_point();
    let may_be_timed = seen.counted.is_to_be_timed || may_begin_timed_exchange;
    if !may_be_timed || !seen.is_first_of_batch || seen.origin.is_replayed {
        None
    } else if seen.first_use || seen.plan.policy.mode.explains() {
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
        let is_chosen = counted.is_to_be_timed;
        let is_traced = plan.policy.mode.explains();
        let stack = stack_for_site(thread, seen);
        let member = comm.known_shape().map(|shape| shape.rank);
        let calls = BatchCalls {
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
                queue.open.push(OpenBatch::new(plan.request, thread.id(), calls, traced, stream));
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
            BatchStage::Launching(batch) => self.before_batch(thread, batch),
            BatchStage::Choice { call, sequence, choice } => self.note_choice(call, sequence, choice),
            BatchStage::Launched => self.after_batch(rank, thread),
        }
    }
}

impl Timing {
    /// Renames the thread's current NCCL group as the all-to-all `exchange`, if the group has nothing but the sends and
    /// receives that make the all-to-all. `calls` is their number. In a graph's replay, the latest captured group is
    /// renamed in the same way.
    fn note_exchange(&self, thread: &Thread, counted: Counted, exchange: &Exchange, calls: usize) {
        let mut queue = self.queue.lock();
        let Some(open) = queue.position_of(thread).map(|at| &mut queue.open[at]) else { return };
        // A selector may pick an all-to-all for timing although it picked none of the sends and receives that form it.
        open.calls.is_chosen |= counted.is_to_be_timed;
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
    fn before_batch(&self, thread: &Thread, batch: BatchRanks) {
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
    }

    /// Notes that the NCCL function which launches the thread's batch (one call or group) has returned. The batch moves
    /// from `queue.open` to `queue.pending`, where its CUDA events wait to be read, if it has any. But it stays open,
    /// as `Returned`, if a non-blocking communicator may still launch kernels for it.
    fn after_batch(&self, rank: &Rank, thread: &Thread) {
        let mut queue = self.queue.lock();
        let Some(at) = queue.position_of(thread) else { return };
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

impl GpuMeter for Timing {
    /// Records the start event before the first kernel of a timed NCCL call or group (the batch `open`). Returns the
    /// end event, which the caller records again after each of the batch's kernels. Returns `None` if this kernel is
    /// not timed, as when it is not NCCL's (`launch.work` is `None`) or not this rank's.
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent> {
        let &KernelLaunch { driver, context, stream, .. } = launch;
        let work = launch.work?;
        let mut queue = self.queue.lock();
        let at = Timing::owner(&queue, rank, thread, launch)?;
        let has_room = queue.pending.len() < MOST_PENDING;
        let open = &mut queue.open[at];
        let is_first = !std::mem::replace(&mut open.has_kernel, true);
        // The kernel is "deferred" if it is not launched from inside the job's NCCL call, as with a non-blocking
        // communicator's own thread.
        open.is_deferred = !open.is_of(thread.id());
        // This is a further kernel of an NCCL call or group that is being timed, so the same end event is recorded
        // again after it. That is possible only in the CUDA context in which the event was created.
        if let Some(launched) = open.launched {
            return (launched.context == context).then_some(launched.end);
        }
        // An NCCL call or group is timed only from its first kernel, only if a selector picked it, and only while few
        // enough earlier launches wait to be read. It is not timed if this kernel could belong to an earlier call on
        // the same stream (`is_ambiguous`).
        if !(is_first && has_room && open.calls.is_chosen) || open.is_ambiguous {
            return None;
        }
        // With `CUDA_DEVICE_MAX_CONNECTIONS=1`, a CUDA event with timing enabled can stall or hang the job. An event
        // with timing disabled is then used, which tells only whether the GPU has finished the kernel.
        let keeps_time = !must_not_keep_time(open);
        // A CUDA event with timing disabled is of use only to `explain` (`traced`), which gets the kernel's duration
        // from CUPTI. Under `--time`, the calls get no event and stay untimed.
        if !keeps_time && open.traced.is_none() {
            return None;
        }
        // The lock on `queue` is kept while the CUDA events are taken, so that the index `at` stays valid.
        let BatchEvents { before_start, start, end } = if keeps_time {
            record_start(&mut queue, rank, launch)?
        } else {
            let mark = driver.within(context, || driver.new_untimed_event())?;
            BatchEvents { before_start: None, start: mark, end: mark }
        };
        let enqueued = journal::now();
        let thread = Thread::short_id();
        queue.open[at].launched = Some(BatchLaunch {
            work,
            enqueued,
            thread,
            returned: enqueued,
            context,
            stream,
            before_start,
            start,
            end,
            keeps_time,
            host_launch: None,
        });
        Some(end)
    }

    /// Notes the time at which the launch of a timed kernel has `returned`. `end` is the CUDA event after the kernel,
    /// and identifies the NCCL call or group.
    ///
    /// An idle GPU waits for the launch between the start and end events, and that wait is later taken off the measured
    /// time. So for the first kernel this also notes how long the launch took, and now and then whether the GPU was
    /// idle. It was idle if it has already passed the start event.
    fn after_kernel(&self, driver: &Driver, end: CudaEvent, returned: u64) {
        let BatchQueue { open, asked, .. } = &mut *self.queue.lock();
        let mut launches = open.iter_mut().filter_map(|open| open.launched.as_mut());
        let Some(launched) = launches.find(|it| it.end == end) else { return };
        launched.returned = returned;
        // The duration of the launch call (`host_launch`) later serves to estimate how long the GPU idled between two
        // timing events. So it is needed only for the first kernel after such an event. It is useless for a graph or
        // under `CUDA_LAUNCH_BLOCKING`, where the GPU may be at work long before the call returns.
        if launched.host_launch.is_some()
            || !launched.keeps_time
            || matches!(launched.work, NcclWork::Graph { .. })
            || profilers::launches_block()
        {
            return;
        }
        // The GPU was idle if it has passed the start event by the time that the launch returns. Querying the event is
        // slow, so it is done at most once in `ASK_EVERY_NS`, and `was_idle` is otherwise `None`.
        let mut was_idle = None;
        if returned.abs_diff(*asked) >= ASK_EVERY_NS {
            *asked = returned;
            was_idle = Some(driver.beside_captures(|| driver.has_passed(launched.start)));
        }
        launched.host_launch = Some(HostLaunch { took_ns: returned.saturating_sub(launched.enqueued), was_idle });
    }

    /// Does the periodic work of timing: stops expecting more kernels for old calls on non-blocking communicators,
    /// saves the times of the work that the GPU has finished, and creates spare CUDA events.
    fn tick(&self, rank: &Rank) {
        // Old calls on non-blocking communicators are assumed to have had all their kernels, and are queued to have
        // their CUDA events read. That must wait while NCCL's thread is inside a kernel launch, since that kernel's end
        // event has yet to be recorded.
        if !nonblocking::is_launching() {
            self.queue.lock().complete_old(rank);
        }
        self.read_and_save(rank);
        self.make_events(rank);
    }

    /// Reads and saves the times that can still be had, before a context, the rank's last communicator or the process
    /// ends. CUDA events that have ended with their context are forgotten.
    fn release(&self, rank: &Rank, why: Release) {
        // Timed calls on a non-blocking communicator are kept open in case NCCL launches more kernels for them. This
        // may be the last chance to read their CUDA events, so they are closed and queued for reading.
        if matches!(why, Release::LastCommunicatorEnded | Release::ContextWillEnd(_) | Release::Exit) {
            self.queue.lock().complete_returned(rank, |_| true);
        }
        match why {
            // These two need no CUDA events read. A context that is about to be destroyed has its events read at
            // `ContextMayEnd`, which always follows `ContextWillEnd`.
            Release::PolicyReplaced | Release::ContextWillEnd(_) => {}
            Release::LastCommunicatorEnded => self.read_and_save(rank),
            Release::ContextMayEnd(context) => self.read(rank, Some(context)),
            Release::ContextEnded(context) => {
                self.reader.lock().forget_context(context);
                self.queue.lock().forget(rank, |of| of == context);
            }
            Release::Exit => {
                self.read_and_save(rank);
                // The CUDA driver's exit handlers may run next, so all events are given up, and launches that are still
                // unread count as untimed. The background thread holds this lock while it creates or reads events.
                let _no_event_is_being_made = self.reader.lock();
                self.queue.lock().forget(rank, |_| true);
            }
        }
    }

    /// Always false: timing keeps no reference to a `Plan` (the rank's state for one policy), only a copy of its
    /// `Request`.
    fn holds_plan(&self, _: &Plan) -> bool {
        false
    }

    /// Always false: CUDA events can be given up without waiting for the GPU.
    fn holds_gpu(&self) -> bool {
        false
    }
}

impl GpuProgress for Timing {
    fn poll(&self, rank: &Rank) {
        self.read(rank, None);
    }

    fn backlog(&self) -> Option<u64> {
        let finished = self.reader.lock().latest_call;
        (!self.queue.lock().pending.is_empty()).then_some(finished)
    }
}
