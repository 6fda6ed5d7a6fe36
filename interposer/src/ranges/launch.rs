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
    // A rank is engaged if it has a range that is open, or is about to open or close. `guard::contain` keeps a panic of
    // ours from reaching the job.
    let engaged = || process::ranks_in(batch).filter(|rank| rank.range.is_engaged());
    for rank in engaged() {
        guard::contain(|| before_launch(rank, thread, flags, batch.calls_of(rank.slot, thread)));
    }
    // If another rank of this process, on another thread, starts or stops a profiler at this collective, this thread
    // waits for that: for a start here, and for a stop after the launch. The profiler waits for the whole GPU, so
    // launching too soon would deadlock.
    siblings::hold_before(batch);
    // The work after the launch is in a drop guard, so that it also runs if a C++ exception unwinds through `forward`.
    let mut has_launched = scopeguard::guard(false, |has_launched| {
        for rank in engaged() {
            guard::contain(|| after_launch(rank, thread, has_launched));
        }
        siblings::hold_after(batch);
    });
    // `gate::pass` waits while any thread is starting or stopping a profiler, and keeps that from beginning during the
    // launch. `tell_observers` tells the back ends that follow NCCL calls of the launch.
    let result = gate::pass(thread, || tell_observers(thread, batch, forward));
    *has_launched = result.has_launched();
    result
}

/// Closes the rank's profiler range if that is already past its end, opens the range that starts with this launch, and
/// adds the launch's number of NCCL `calls` to the open range.
#[cold]
fn before_launch(rank: &Rank, thread: &Thread, flags: Flags, calls: u64) {
    // After the launch the GPU is busy again, so now is the better chance to close a profiler range that is already
    // past its end.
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
    // If this launch held the last selected call of a profiler range that another thread has yet to open, `launched`
    // marks that range as cut short.
    rank.range.with(|slot| slot.launched(thread.as_caller()));
    // A profiler range has a `placement` only while it is open.
    let open_range = || rank.range.active().filter(|range| range.placement().is_some());
    let Some(range) = open_range() else { return };
    if !has_launched {
        rank.update_range(|slot| slot.flag(range.id, Flags::FAILED));
    }
    if range.ends_after(thread.as_caller()) {
        close(rank, thread, &range, wait_limit(rank));
    }
    // If the range is still open, its back end is told so. The one for profilers may then pop the range's NVTX labels,
    // which only this thread can do.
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
    // A graph or a kernel can be launched inside an open NCCL group. That does not launch the group's calls, so the
    // back ends are not told.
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
    // NCCL's `work` that is launched outside any NCCL call may come from a non-blocking communicator's own thread. Such
    // launches are counted, so that the background thread does not read an end event that has yet to be recorded.
    let _launching = (work.is_some() && !thread.in_nccl.is_set()).then(nonblocking::count_launch);
    let timed = guard::contain(|| before_kernel(thread, stream, grid, work)).flatten();
    // The end event is recorded after `forward`, even if an exception unwinds through that. `meter` is the back end
    // that is timing the kernel.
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
    // A non-blocking communicator launches on a thread of its own, perhaps after the call that is being measured has
    // returned.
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
        let is_nccl = names.clone().into_iter().any(KernelName::is_nccl);
        // `is_siblings` says that this NCCL kernel is not of `rank`, but of a sibling: another rank of this process on
        // the same GPU.
        let is_siblings = is_nccl && is_stream_of_sibling(rank, stream);
        // A collective's kernels from ranks on one GPU may be held back until the last is launched. This counts the
        // present launch, and is true if that has just released them all.
        let start_together =
            is_nccl && context.is_some_and(|context| common_start::after_launch(rank, driver, context));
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
            // `skew_ns` is how far apart the profiler range's kernels started.
            let skew_ns = slot.note_kernel(now, start_together);
            // The kernels' skew is recorded only for a range that holds a kernel of another rank of this process, from
            // this launch or an earlier one. `SIBLINGS` marks such a range.
            if is_siblings || range.flags.has(Flags::SIBLINGS) {
                slot.flag(range.id, Flags::SIBLINGS);
                rank.journal().set_range_skew(placement.journal_index, skew_ns);
            }
        });
    }
}

/// Writes the algorithm that NCCL chose for `call` into the record of the profiler range that this call opened, if it
/// opened one.
pub fn record_choice(rank: &Rank, call: &Call, sequence: u64, choice: &'static Choice) {
    // The rank's journal stores each distinct choice once, and `text` is its id there. There is none if the journal is
    // full.
    let Some(text) = rank.text_id(choice) else { return };
    if !rank.range.is_engaged() {
        return;
    }
    rank.range.with(|slot| {
        if let Some(placement) = slot.note_choice(call, sequence, choice) {
            rank.journal().set_range_choice(placement.journal_index, text);
        }
    });
}

/// Whether another rank on the same GPU runs NCCL work on `stream`.
fn is_stream_of_sibling(rank: &Rank, stream: Stream) -> bool {
    let mut siblings = rank.process.ranks().filter(|other| other.slot != rank.slot && other.device == rank.device);
    siblings.any(|sibling| sibling.streams.has(DeviceStream { stream, device: rank.device }))
}
