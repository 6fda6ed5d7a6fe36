//! Opens and closes profiler ranges, and records CUDA events, around a call that launches GPU work. Whatever is begun
//! before the call is undone by a drop guard, since a C++ exception or a thread's cancellation may unwind through the
//! call.

use std::time::Duration;

use rangeshim_protocol::journal::{self, Flags};
use rangeshim_protocol::{Call, Choice, KernelName};

use super::close::{close, close_if_due};
use super::idle_gpu::wait_limit;
use super::open::open_if_picked;
use crate::base::thread::{BatchRanks, Thread};
use crate::base::{guard, switches};
use crate::cuda::driver::{Context, CudaEvent, CudaResult, DeviceStream, Driver, Grid, Stream};
use crate::cuda::nccl::NcclResult;
use crate::state::backend::{BatchStage, GpuMeter, KernelLaunch, NcclWork};
use crate::state::process;
use crate::state::rank::Rank;
use crate::sync::{capture, common_start, gate, nonblocking, siblings};

/// The result of a function that launches work. NCCL and the driver number their errors differently.
pub trait LaunchResult: Copy {
    fn has_launched(self) -> bool;
}

impl LaunchResult for NcclResult {
    fn has_launched(self) -> bool {
        self.is_accepted()
    }
}

impl LaunchResult for CudaResult {
    fn has_launched(self) -> bool {
        self.is_success()
    }
}

/// Runs `forward`, which launches one NCCL call, group, graph or kernel for the ranks in `batch`. Profiler ranges that
/// start with this launch open before it, and those that end with it close after it.
#[inline]
pub fn around_batch<R: LaunchResult>(
    thread: &Thread,
    batch: BatchRanks,
    flags: Flags,
    forward: impl FnOnce() -> R,
) -> R {
    // Only ranks with a profiler range that is open, or about to open or close, need any work around this launch.
    let engaged = || process::ranks_in(batch).filter(|rank| rank.range.is_engaged());
    for rank in engaged() {
        guard::contain(|| before_launch(rank, thread, flags, batch.calls_of(rank.slot, thread)));
    }
    // Another thread of this process may have to start a profiler for its own rank at this collective. Wait for that
    // before launching. Starting a profiler waits for the whole GPU, so it would deadlock on our kernel, which waits
    // for that rank. `hold_after` does the same for a profiler's stop.
    siblings::hold_before(batch);
    // The work after the launch is in a drop guard, so that it also runs if a C++ exception unwinds through `forward`.
    let mut has_launched = scopeguard::guard(false, |has_launched| {
        for rank in engaged() {
            guard::contain(|| after_launch(rank, thread, has_launched));
        }
        siblings::hold_after(batch);
    });
    // Launch the work. `gate::pass` first waits for any thread that is starting or stopping a profiler, and holds off
    // such a start or stop until the launch returns. `tell_observers` notifies our code that tracks NCCL calls, as to
    // time them, before and after the launch.
    let result = gate::pass(thread, || tell_observers(thread, batch, forward));
    *has_launched = result.has_launched();
    result
}

/// Closes the rank's profiler range if that is already past its end, opens the range that starts with this launch, and
/// adds the launch's number of NCCL `calls` to the open range.
#[cold]
fn before_launch(rank: &Rank, thread: &Thread, flags: Flags, calls: u64) {
    // If an earlier profiler range is overdue to close, try that now, without waiting. Closing may need an idle GPU,
    // and the coming launch will make the GPU busy again.
    close_if_due(rank, thread, Duration::ZERO);
    open_if_picked(rank, thread, flags, calls);
    add_calls(rank, calls);
}

/// Adds `calls` to the count of NCCL calls in the rank's open profiler range, if it has one.
pub fn add_calls(rank: &Rank, calls: u64) {
    rank.range.with(|slot| {
        if let Some(placement) = slot.add_calls(calls) {
            rank.journal().add_range_calls(placement.journal_index, calls);
        }
    });
}

/// Closes the rank's profiler range if the launch that has just returned was the range's last. `has_launched` is false
/// if that launch failed.
#[cold]
fn after_launch(rank: &Rank, thread: &Thread, has_launched: bool) {
    // If this launch held the last selected call of a profiler range that another thread has yet to open, the range has
    // missed that call. `launched` then flags the range as cut short.
    rank.range.with(|slot| slot.launched(thread.as_caller()));
    // Returns the rank's profiler range only if that is open: `placement` is `None` while a range is still opening, or
    // already closing.
    let open_range = || rank.range.active().filter(|range| range.placement().is_some());
    let Some(range) = open_range() else { return };
    if !has_launched {
        rank.update_range(|slot| slot.flag(range.id, Flags::FAILED));
    }
    if range.ends_after(thread.as_caller()) {
        close(rank, thread, &range, wait_limit(rank));
    }
    // If the profiler range stays open after this launch, tell the back end that measures it. The back end for external
    // profilers may pop the range's NVTX labels now, since only the thread that pushed them can, and the range may
    // close on another.
    if let Some(range) = open_range()
        && let Some(backend) = rank.backends.ranges_for(range.start.plan)
    {
        backend.range_continues(range.start.plan, thread);
    }
}

/// Runs `forward`, which launches NCCL calls of the ranks in `batch`. If some back end was told of those calls as they
/// were made, every `CallObserver` of those ranks is told before the launch and after it.
#[inline]
fn tell_observers<R>(thread: &Thread, batch: BatchRanks, forward: impl FnOnce() -> R) -> R {
    // Notify nobody unless this is the launch of NCCL calls that some of our code is tracking. A graph or a kernel that
    // is launched while an NCCL group is still open, or from inside an NCCL call, is not that launch.
    if !thread.has_followed_calls.get() || thread.group_depth.get() != 0 || thread.in_nccl.is_set() {
        return forward();
    }
    let tell_all = |stage: BatchStage| {
        for rank in process::ranks_in(batch) {
            for observer in rank.backends.observers() {
                observer.batch(rank, thread, stage);
            }
        }
    };
    guard::contain(|| tell_all(BatchStage::Launching(batch)));
    scopeguard::defer! {
        thread.has_followed_calls.set(false);
        guard::contain(|| tell_all(BatchStage::Launched));
    }
    forward()
}

/// Runs `forward`, the driver's launch of one kernel or graph. If a back end is timing that work, its CUDA events are
/// recorded before and after the launch.
pub fn around_kernel(
    thread: &Thread,
    stream: Stream,
    grid: Grid,
    work: Option<NcclWork>,
    forward: impl FnOnce() -> CudaResult,
) -> CudaResult {
    // An NCCL kernel or graph that is launched outside any NCCL call may come from a non-blocking communicator's own
    // thread. Mark such a launch as under way until this function returns, so that our background thread does not read
    // the kernel's time before the CUDA event at its end has been recorded.
    let _launching = (work.is_some() && !thread.in_nccl.is_set()).then(nonblocking::count_launch);
    let timed = guard::contain(|| before_kernel(thread, stream, grid, work)).flatten();
    // If the kernel is being timed, record the CUDA event that marks its end once `forward` has launched it. A drop
    // guard does so, because a C++ exception may unwind through `forward`.
    scopeguard::defer! {
        if let Some(TimedKernel { driver, meter, end }) = timed {
            guard::contain(|| {
                let returned = journal::now();
                driver.record(end, stream);
                meter.after_kernel(driver, end, returned);
            });
        }
    }
    forward()
}

/// A kernel that `meter` is timing. The event `end` is to be recorded after it.
struct TimedKernel {
    driver: &'static Driver,
    meter: &'static dyn GpuMeter,
    end: CudaEvent,
}

/// Prepares for the launch of a kernel while something is being measured. An NCCL kernel may be made to wait for the
/// same collective's kernels of other ranks on this GPU. Then each back end that records CUDA events is asked, and the
/// first that wants to time the kernel is returned.
fn before_kernel(thread: &Thread, stream: Stream, grid: Grid, work: Option<NcclWork>) -> Option<TimedKernel> {
    // Even if no measurement is under way, NCCL work may have to be timed if the job has a non-blocking communicator.
    // That launches on a thread of its own, perhaps after the measured NCCL call has returned.
    let may_be_measured = switches::measuring() || (work.is_some() && nonblocking::is_expected());
    if !may_be_measured || capture::records(stream) {
        return None;
    }
    let driver = Driver::get()?;
    let launch = KernelLaunch { driver, context: context_of(driver, stream)?, stream, grid, work };
    for rank in process::all_ranks().filter(|rank| work.is_some() && rank.range.is_engaged()) {
        common_start::before_launch(rank, driver, launch.context, stream);
    }
    for rank in process::all_ranks() {
        for meter in rank.backends.meters {
            if let Some(end) = meter.before_kernel(rank, thread, &launch) {
                return Some(TimedKernel { driver, meter, end });
            }
        }
    }
    None
}

/// Returns the CUDA context of `stream`. Asking the driver takes a lock that all threads of the context share, so the
/// stream is first looked up among those that each rank is known to use.
fn context_of(driver: &Driver, stream: Stream) -> Option<Context> {
    process::all_ranks().find_map(|rank| rank.streams.context_of(stream)).or_else(|| driver.context_of(stream))
}

/// Adds the `names` of the kernels that one launch has put on `stream` (several, for a graph) to the record of each
/// profiler range that is open in the stream's CUDA context. A profiler sees all kernels of a context, so that includes
/// the ranges of other ranks of this process.
pub fn record_kernels(names: impl IntoIterator<Item = &'static KernelName> + Clone, stream: Stream) {
    if !switches::measuring() {
        return;
    }
    let Some(driver) = Driver::get() else { return };
    for rank in process::all_ranks().filter(|rank| rank.range.is_engaged()) {
        let now = journal::now();
        let context = context_of(driver, stream);
        let communicates = names.clone().into_iter().any(KernelName::communicates);
        let is_kernel_of_sibling = communicates && is_stream_of_sibling(rank, stream);
        // While GPU counters are collected, a collective's kernels from ranks that share a GPU are held back until all
        // have been launched. Count this launch. The result is true if it was the last, and so has released those
        // kernels to start together.
        let start_together =
            communicates && context.is_some_and(|context| common_start::after_launch(rank, driver, context));
        rank.update_range(|slot| {
            let Some(range) = slot.active() else { return };
            let Some(placement) = range.placement().filter(|placement| Some(placement.context) == context) else {
                return;
            };
            for name in names.clone() {
                rank.journal().add_range_kernel(placement.journal_index, &name.mangled);
                if let Some(backend) = rank.backends.ranges_for(range.start.plan) {
                    backend.kernel_in_range(name);
                }
            }
            // The skew is the time from the profiler range's first kernel launch to this one, or 0 if the kernels were
            // made to start together.
            let skew_ns = slot.note_kernel(now, start_together);
            // Write the skew (the delay between the kernels' starts) in the journal only if the profiler range holds an
            // NCCL kernel of another rank of this process. The flag `SIBLINGS` remembers that for later launches.
            if is_kernel_of_sibling || range.flags.has(Flags::SIBLINGS) {
                slot.flag(range.id, Flags::SIBLINGS);
                rank.journal().set_range_skew(placement.journal_index, skew_ns);
            }
        });
    }
}

/// Writes the algorithm that NCCL chose for `call` into the record of the profiler range that this call opened, if it
/// opened one.
pub fn record_choice(rank: &Rank, call: &Call, sequence: u64, choice: &'static Choice) {
    // The rank's journal stores each distinct choice of algorithm once, and range records refer to it by id. If the
    // journal has no room for a new one, nothing is recorded.
    let Some(choice_id) = rank.text_id(choice) else { return };
    if !rank.range.is_engaged() {
        return;
    }
    rank.range.with(|slot| {
        if let Some(placement) = slot.note_choice(call, sequence, choice) {
            rank.journal().set_range_choice(placement.journal_index, choice_id);
        }
    });
}

/// Whether another rank on the same GPU runs NCCL work on `stream`.
fn is_stream_of_sibling(rank: &Rank, stream: Stream) -> bool {
    let mut siblings = rank.process.ranks().filter(|other| other.slot != rank.slot && other.device == rank.device);
    siblings.any(|sibling| sibling.streams.has(DeviceStream { stream, device: rank.device }))
}
