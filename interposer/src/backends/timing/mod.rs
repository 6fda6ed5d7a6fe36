//! Times chosen calls with CUDA events around their kernels. The job's threads only record events; the background
//! thread makes them, and reads them once the GPU has got that far. Nothing here ever waits for the GPU.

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

/// The background thread is woken whenever this many more batches wait to be read, so that their events are soon free
/// again.
const READ_EVERY: usize = 256;
/// The background thread makes this many CUDA events whenever a rank has run out of them.
const EVENTS_AT_ONCE: usize = 4 * READ_EVERY;

pub fn needs() -> Needs {
    Needs { exchanges: true, every_call: true, deferred_kernels: true, ticks: true, ..Needs::default() }
}

/// One rank's timing. A thread that takes several of these locks takes them in the order of the fields.
#[derive(Default)]
pub struct Timing {
    /// The rank's files of times. The lock is held across writes, which may be slow.
    files: Mutex<TimesFiles>,
    /// The lock of the reader is held across calls to the driver, none of which waits for the GPU.
    reader: Mutex<EventReader>,
    queue: Mutex<BatchQueue>,
}

impl Timing {
    /// Reads the events of the batches that the GPU has finished. With `only`, it reads just the batches of that
    /// context, which may be about to end. A stream runs in order, so the batches behind an unfinished one are not
    /// asked about.
    fn read(&self, rank: &Rank, only: Option<Context>) {
        let mut reader = self.reader.lock();
        let events_may_vanish = only.is_none() && rank.process.contexts_ending.load(SeqCst) != 0;
        if events_may_vanish || capture::any() || self.queue.lock().pending.is_empty() {
            return;
        }
        let Some(driver) = Driver::get() else { return };
        let waiting = std::mem::take(&mut self.queue.lock().pending);
        let mut left = Vec::new();
        // In the default capture mode, a query from this thread would break a stream capture that another thread begins
        // meanwhile.
        driver.beside_captures(|| {
            for batches in waiting.chunk_by(|one, next| one.launched.context == next.launched.context) {
                let context = batches[0].launched.context;
                let mut busy_streams = Vec::new();
                if only.is_some_and(|only| only != context) {
                    left.extend_from_slice(batches);
                    continue;
                }
                driver.within(context, || {
                    for batch in batches {
                        if busy_streams.contains(&batch.launched.stream) {
                            left.push(batch.clone());
                        } else if !reader.try_read(rank, driver, batch) {
                            busy_streams.push(batch.launched.stream);
                            left.push(batch.clone());
                        }
                    }
                });
            }
        });
        let mut queue = self.queue.lock();
        left.append(&mut queue.pending);
        queue.pending = left;
        queue.spare.append(&mut reader.spare);
    }

    /// Reads the batches that the GPU has finished, and appends each to the file of the request that timed it.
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

    /// Makes events for a context that has run out of them, unless reading has freed enough.
    fn make_events(&self, rank: &Rank) {
        // The reader's lock keeps a context from ending meanwhile.
        let _reader = self.reader.lock();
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

    /// Returns the index, in `queue.open`, of the batch of NCCL calls for which the kernel `launch` is being launched.
    /// Returns `None` if the kernel belongs to no batch of `rank`.
    fn owner(queue: &BatchQueue, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<usize> {
        if !thread.in_nccl.is_set() && matches!(launch.work?, NcclWork::Kernel(_)) {
            // A non-blocking communicator's own thread is launching, so only the stream tells for which batch.
            let at = queue.deferred_on(launch.stream, rank.plan().generation())?;
            return is_on_gpu_of(rank, launch).then_some(at);
        }
        let at = queue.position_of(thread)?;
        let BatchPhase::Launching { has_siblings, .. } = queue.open[at].phase else { return None };
        // Old NCCLs launch a group on streams of their own, but never have two ranks on one GPU.
        let is_alone_on_gpu =
            || rank.process.ranks().all(|other| other.slot == rank.slot || other.device != rank.device);
        let is_own = || match queue.open[at].uses(launch.stream) {
            true => is_on_gpu_of(rank, launch),
            false => is_alone_on_gpu() && device_of(launch) == Some(rank.device),
        };
        (!has_siblings || is_own()).then_some(at)
    }
}

/// Times nothing more for `request`, whose file has failed with `error`.
fn stop_timing(rank: &Rank, request: Request, error: &io::Error) {
    rank.stop_timing(request);
    let plan = rank.plan();
    if plan.request == request {
        if !plan.policy.mode.explains() {
            plan.stop_reading_sites();
        }
        rank.note(NoteKind::TimingStopped, format!("timing has stopped, and the job runs on: {error}"));
    }
}

/// Describes the file with which `rank` answers the request of `lines`.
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

/// Whether `batch` must do without events that keep time. If all streams share one hardware queue, such an event holds
/// up every later launch until NCCL's kernel has ended. That ends all overlap, and hangs a job whose receive needs a
/// later send. So with one queue, events never time a send or a receive, and time nothing while CUPTI records the
/// times.
fn must_not_keep_time(batch: &OpenBatch) -> bool {
    profilers::has_one_queue() && (batch.calls.may_stay_posted || (batch.traced.is_some() && switches::tracing()))
}

/// The CUDA events around one timed batch. A few batches also get `before_start`, to measure the events' own cost.
struct BatchEvents {
    before_start: Option<CudaEvent>,
    start: CudaEvent,
    end: CudaEvent,
}

/// Takes the events for a batch, and records the one at which the batch's time starts.
fn record_start(queue: &mut BatchQueue, rank: &Rank, launch: &KernelLaunch) -> Option<BatchEvents> {
    let &KernelLaunch { driver, context, stream, .. } = launch;
    let measures_overhead = Overhead::is_measured_at(queue.samples);
    queue.samples += 1;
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
    // An event that could not be recorded would still hold the time of its last use.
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

/// Returns the stack from which a timed call gets its call site. Reading a stack takes longer than timing a call, so
/// stacks are only sampled, except at a call's first use and under `explain`. A group has the site of its first call.
fn stack_for_site(thread: &Thread, seen: &SeenCall) -> Option<&'static Stack> {
    if seen.origin.stack.is_some() {
        return seen.origin.stack;
    }
    let rank = seen.comm.rank;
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
    /// Adds an NCCL call to the batch that its thread is putting together, or begins a new batch with the call.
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
        // NCCL spends the first call connecting to its peers, which gives the background thread time to make events.
        if is_chosen && !queue.has_seen_a_call {
            queue.has_seen_a_call = true;
            queue.short_of_events =
                Driver::get().and_then(|it| it.context_at(DeviceStream { stream, device: comm.device }));
            rank.process.wake_background_thread();
        }
        // NCCL takes a call only once it has launched the communicator's earlier ones.
        queue.complete_returned(rank, |batch| batch.calls.comm_id == comm.id);
        let at = queue.position_of(thread).unwrap_or(queue.open.len());
        match queue.open.get_mut(at) {
            Some(open) => open.add(calls, stream),
            None => {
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

    /// Passes each stage of a batch's launch to the method that handles it.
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
    /// Renames the thread's open batch as the all-to-all `exchange`, if the `calls` sends and receives that make the
    /// all-to-all are all that the batch has. In a graph's replay, the latest captured group is renamed in the same
    /// way.
    fn note_exchange(&self, thread: &Thread, counted: Counted, exchange: &Exchange, calls: usize) {
        let mut queue = self.queue.lock();
        let Some(open) = queue.position_of(thread).map(|at| &mut queue.open[at]) else { return };
        open.calls.is_chosen |= counted.is_to_be_timed;
        let last_part = open.traced.as_mut().and_then(|traced| traced.parts.last_mut()).map(|(_, calls)| calls);
        for whole in last_part.into_iter().chain([&mut open.calls]).filter(|it| it.count as usize == calls) {
            *whole = whole.as_exchange(*exchange);
        }
    }

    /// Notes the algorithm that NCCL chose for `call`. The calls of a group may each be run in another way, so only a
    /// batch of one call keeps it.
    fn note_choice(&self, call: &Call, sequence: u64, choice: &'static Choice) {
        let mut queue = self.queue.lock();
        let is_it =
            |open: &&mut OpenBatch| (open.calls.call, open.calls.sequence, open.calls.count) == (*call, sequence, 1);
        if let Some(open) = queue.open.iter_mut().find(is_it) {
            open.calls.choice = Some(choice);
        }
    }

    /// Notes that `thread` is about to launch its open batch. If the batch is to be timed, kernel launches are watched
    /// from now on.
    fn before_batch(&self, thread: &Thread, batch: BatchRanks) {
        let mut queue = self.queue.lock();
        let Some(at) = queue.position_of(thread) else { return };
        let is_ambiguous = queue.open.iter().any(|earlier| earlier.may_launch_into(&queue.open[at]));
        let open = &mut queue.open[at];
        open.is_ambiguous = is_ambiguous;
        open.phase = BatchPhase::Launching { thread: thread.id(), has_siblings: batch.has_several() };
        if open.calls.is_chosen {
            switches::watch_launches(WatchReason::Measuring);
        }
    }

    /// Notes that the call which launches the thread's batch has returned. The batch then waits to be read, unless a
    /// non-blocking communicator may still launch kernels for it.
    fn after_batch(&self, rank: &Rank, thread: &Thread) {
        let mut queue = self.queue.lock();
        let Some(at) = queue.position_of(thread) else { return };
        let open = &mut queue.open[at];
        if open.calls.is_chosen && matches!(open.phase, BatchPhase::Launching { .. }) {
            switches::unwatch_launches(WatchReason::Measuring);
        }
        if nonblocking::is_expected() && (open.is_deferred || !open.has_kernel) {
            open.phase = BatchPhase::Returned { generation: rank.plan().generation() };
        } else {
            queue.complete(rank, at);
        }
        let is_time_to_read = queue.pending.len() % READ_EVERY == READ_EVERY - 1;
        drop(queue);
        if is_time_to_read {
            rank.process.wake_background_thread();
        }
    }
}

impl GpuMeter for Timing {
    /// Records the start event before a batch's first kernel. Returns the end event, which is recorded again after each
    /// kernel.
    fn before_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent> {
        let &KernelLaunch { driver, context, stream, .. } = launch;
        let work = launch.work?;
        let mut queue = self.queue.lock();
        let at = Timing::owner(&queue, rank, thread, launch)?;
        let has_room = queue.pending.len() < MOST_PENDING;
        let open = &mut queue.open[at];
        let is_first = !std::mem::replace(&mut open.has_kernel, true);
        open.is_deferred = !open.is_of(thread.id());
        if let Some(launched) = open.launched {
            return (launched.context == context).then_some(launched.end);
        }
        if !(is_first && has_room && open.calls.is_chosen) || open.is_ambiguous {
            return None;
        }
        let keeps_time = !must_not_keep_time(open);
        // Under `explain`, a launch that events do not time gets its time from CUPTI. Under `--time` it stays untimed.
        if !keeps_time && open.traced.is_none() {
            return None;
        }
        // The queue's lock is kept meanwhile, so that the batch stays at its place.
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

    /// Notes how long the launch of a batch's first kernel took, and now and then whether the GPU was idle. A GPU that
    /// has passed the start event by now had nothing else to do, and so waited for the launch.
    fn after_kernel(&self, driver: &Driver, end: CudaEvent, returned: u64) {
        let BatchQueue { open, asked, .. } = &mut *self.queue.lock();
        let mut launches = open.iter_mut().filter_map(|open| open.launched.as_mut());
        let Some(launched) = launches.find(|it| it.end == end) else { return };
        launched.returned = returned;
        // If the launch is a graph's or blocks, the GPU may be at work long before the launch returns.
        if launched.host_launch.is_some()
            || !launched.keeps_time
            || matches!(launched.work, NcclWork::Graph { .. })
            || profilers::launches_block()
        {
            return;
        }
        let mut was_idle = None;
        if returned.abs_diff(*asked) >= ASK_EVERY_NS {
            *asked = returned;
            was_idle = Some(driver.beside_captures(|| driver.has_passed(launched.start)));
        }
        launched.host_launch = Some(HostLaunch { took_ns: returned.saturating_sub(launched.enqueued), was_idle });
    }

    /// Does the periodic work of timing: completes old batches of non-blocking communicators, saves the times that the
    /// GPU has finished, and makes spare CUDA events.
    fn tick(&self, rank: &Rank) {
        // A batch whose launch is stuck has yet to record its end event, so it must not be completed.
        if !nonblocking::is_launching() {
            self.queue.lock().complete_old(rank);
        }
        self.read_and_save(rank);
        self.make_events(rank);
    }

    /// Reads and saves the times that can still be had, before a context, the rank's last communicator or the process
    /// ends. CUDA events that have ended with their context are forgotten.
    fn release(&self, rank: &Rank, why: Release) {
        if matches!(why, Release::LastCommunicatorEnded | Release::ContextWillEnd(_) | Release::Exit) {
            self.queue.lock().complete_returned(rank, |_| true);
        }
        match why {
            Release::PolicyReplaced | Release::ContextWillEnd(_) => {}
            Release::LastCommunicatorEnded => self.read_and_save(rank),
            Release::ContextMayEnd(context) => self.read(rank, Some(context)),
            Release::ContextEnded(context) => {
                self.reader.lock().forget_context(context);
                self.queue.lock().forget(rank, |of| of == context);
            }
            Release::Exit => {
                self.read_and_save(rank);
                let _no_event_is_being_made = self.reader.lock();
                self.queue.lock().forget(rank, |_| true);
            }
        }
    }

    /// Always false: a timed batch refers to its request, and not to its plan.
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
