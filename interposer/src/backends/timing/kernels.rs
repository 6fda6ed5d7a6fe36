//! Finds the NCCL call or group that a kernel launch carries out, and puts CUDA events around that kernel.

use rangeshim_protocol::journal;
use rangeshim_protocol::request::RequestKind;
use rangeshim_protocol::times::MOST_PENDING;

use super::Timing;
use super::batch::{BatchLaunch, BatchPhase, OpenBatch};
use super::overhead::{ASK_EVERY_NS, HostLaunch, Overhead};
use super::queue::BatchQueue;
use crate::base::profilers;
use crate::base::thread::Thread;
use crate::cuda::driver::{CudaEvent, Driver};
use crate::state::backend::{KernelLaunch, NcclWork};
use crate::state::rank::Rank;

impl Timing {
    /// Records the start event before the first kernel of a timed NCCL call or group (the batch `open`). Returns the
    /// end event, which the caller records again after each of the batch's kernels. Returns `None` if this kernel is
    /// not timed, as when it is not NCCL's (`launch.work` is `None`) or not this rank's.
    pub(super) fn start_timing_kernel(&self, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<CudaEvent> {
        launch.work?;
        let mut queue = self.queue.lock();
        let at = Timing::owner(&queue, rank, thread, launch)?;
        let open = &mut queue.open[at];
        let is_first = !std::mem::replace(&mut open.has_kernel, true);
        // The kernel is "deferred" if it is not launched from inside the job's NCCL call, as with a non-blocking
        // communicator's own thread.
        open.is_deferred = !open.is_of(thread.id());
        // This is a further kernel of an NCCL call or group that is being timed, so the same end event is recorded
        // again after it. That is possible only in the CUDA context in which the event was created.
        if let Some(launched) = open.launched {
            return (launched.context == launch.context).then_some(launched.end);
        }
        // An NCCL call or group is timed only from its first kernel. It is not timed if this kernel could belong to an
        // earlier call on the same stream (`is_ambiguous`).
        if !is_first || open.is_ambiguous {
            return None;
        }
        let launched = begin_timing(&mut queue, at, rank, launch)?;
        self.set_launched(&mut queue.open[at], launched);
        Some(launched.end)
    }

    /// Notes that the events of `launched` time the batch `open`.
    pub(super) fn set_launched(&self, open: &mut OpenBatch, launched: BatchLaunch) {
        let is_of_explain = open.request.kind == Some(RequestKind::Explain);
        let rested_ns = if is_of_explain { self.bursts.lock().take_rest() } else { None };
        open.launched = Some(BatchLaunch { rested_ns, ..launched });
    }

    /// Notes the time at which the launch of a timed kernel has `returned`. `end` is the CUDA event after the kernel,
    /// and identifies the NCCL call or group.
    ///
    /// An idle GPU waits for the launch between the start and end events, and that wait is later taken off the measured
    /// time. So for the first kernel this also notes how long the launch took, and now and then whether the GPU was
    /// idle. It was idle if it has already passed the start event.
    pub(super) fn note_launch_returned(&self, driver: &Driver, end: CudaEvent, returned: u64) {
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

    /// Returns the index, in `queue.open`, of the batch (NCCL call or group) that the kernel or graph in `launch`
    /// carries out. Returns `None` if it belongs to no batch of `rank`.
    fn owner(queue: &BatchQueue, rank: &Rank, thread: &Thread, launch: &KernelLaunch) -> Option<usize> {
        if !thread.in_nccl.is_set() && matches!(launch.work?, NcclWork::Kernel(name) if name.is_nccl()) {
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

/// Records the start event of the batch at the index `at` of `queue.open`, on the stream of `launch`. Returns `None` if
/// no selector has picked the batch, or if too many earlier launches wait to be read.
pub(super) fn begin_timing(
    queue: &mut BatchQueue,
    at: usize,
    rank: &Rank,
    launch: &KernelLaunch,
) -> Option<BatchLaunch> {
    if queue.pending.len() >= MOST_PENDING || !queue.open[at].calls.is_chosen {
        return None;
    }
    let keeps_time = TimingMethod::for_batch(&queue.open[at])? == TimingMethod::TimingEvents;
    let BatchEvents { before_start, start, end } =
        if keeps_time { record_start(queue, rank, launch)? } else { record_polled_start(launch)? };
    let enqueued = journal::now();
    Some(BatchLaunch {
        rested_ns: None,
        work: launch.work?,
        enqueued,
        thread: Thread::short_id(),
        returned: enqueued,
        context: launch.context,
        stream: launch.stream,
        before_start,
        start,
        end,
        keeps_time,
        host_launch: None,
    })
}

#[derive(PartialEq)]
enum TimingMethod {
    TimingEvents,
    /// Events with timing disabled, which the sampler of `explain` polls.
    PolledEvents,
}

impl TimingMethod {
    /// How the NCCL calls in `batch` can be timed without harm, if they can.
    ///
    /// With `CUDA_DEVICE_MAX_CONNECTIONS=1` all streams share one hardware queue. An event with timing enabled then
    /// holds up every later launch until NCCL's kernel has ended. That ends all overlap, which `explain` must not
    /// change, and hangs a job whose receive needs a later send.
    fn for_batch(batch: &OpenBatch) -> Option<TimingMethod> {
        match profilers::has_one_queue() {
            true if batch.request.kind == Some(RequestKind::Explain) => Some(TimingMethod::PolledEvents),
            true if batch.calls.may_stay_posted => None,
            _ => Some(TimingMethod::TimingEvents),
        }
    }
}

/// Makes two CUDA events with timing disabled, and records the first on the stream of `launch`.
fn record_polled_start(&KernelLaunch { driver, context, stream, .. }: &KernelLaunch) -> Option<BatchEvents> {
    let [start, end] = driver.within(context, || [driver.new_untimed_event(), driver.new_untimed_event()]);
    let events = BatchEvents { before_start: None, start: start?, end: end? };
    driver.record(events.start, stream).then_some(events)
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
