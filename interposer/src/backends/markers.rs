//! Tells a profiler where each selected range of NCCL work begins and ends: with NVTX labels, and with
//! `cuProfilerStart` and `cuProfilerStop`.

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{KernelName, Marker};

use crate::base::profilers;
use crate::base::thread::{Thread, ThreadId};
use crate::cuda::labels;
use crate::state::backend::{Closing, Opening, RangeBackend};
use crate::state::plan::{Needs, Plan};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};

/// The name of the outer NVTX range, which ncu's `--nvtx-include rangeshim/` selects.
const OUTER: &str = "rangeshim";

/// Returns what the library must arrange around a range that is shown to the profiler with this `marker`, such as an
/// idle GPU. That depends on the profiler that the job runs under.
pub fn needs(marker: Marker) -> Needs {
    // The profiler waits for the whole GPU at an NVTX push or pop under Nsight Compute, and under Nsight Systems if
    // NVTX triggers its capture. Only then must we first wait for an idle GPU; otherwise that would only disturb the
    // timeline.
    let nvtx_waits = profilers::under_ncu() || profilers::nsys_captures_by_nvtx();
    Needs {
        idle_gpu: marker.uses_profiler() || (marker.uses_nvtx() && nvtx_waits),
        // With `common_start`, a collective's kernels from ranks that share a CUDA context start together. Otherwise
        // Nsight Compute's counters would include the first kernel's spinning.
        common_start: profilers::under_ncu(),
        ..Needs::default()
    }
}

#[derive(Default)]
pub struct Markers {
    labels: Mutex<Option<PushedLabels>>,
}

/// The NVTX labels of the open range. Only the thread that has pushed them can pop them.
#[derive(Clone, Copy)]
struct PushedLabels {
    thread: ThreadId,
    count: usize,
}

impl Markers {
    /// Pops the range's NVTX labels, if `thread` is the one that pushed them.
    fn pop_labels(&self, thread: &Thread) {
        let own = self.labels.lock().take_if(|labels| labels.thread == thread.id());
        for _ in 0..own.map_or(0, |labels| labels.count) {
            labels::pop();
        }
    }
}

impl RangeBackend for Markers {
    /// Lets every selected call or kernel have its range, since NVTX labels and `cuProfilerStart` need no preparation.
    fn admit(&self, _: &Rank, _: &Opening) -> Result<(), Refusal> {
        Ok(())
    }

    /// Pushes the range's NVTX labels and then starts the profiler. The labels come first because Nsight Compute names
    /// a range by those that are pushed at its start.
    fn open(&self, rank: &Rank, opening: &Opening, write_journal: &mut dyn FnMut()) -> Result<Flags, Refusal> {
        write_journal();
        let Opening { start, record, driver, context, thread } = opening;
        let marker = start.plan.policy.marker;
        let mut labels = Vec::new();
        if marker.uses_nvtx() {
            // Up to four nested NVTX ranges are pushed: one with a fixed name, for ncu's `--nvtx-include` to select,
            // one that describes the selected call or kernel, and one each for the call's layer and line, if known.
            labels.extend([OUTER.into(), record.label(rank.identity().rank)]);
            labels.extend(record.labels_of_place());
        }
        // Only the thread that pushes NVTX labels can pop them, so the thread is remembered with their number.
        *self.labels.lock() = marker.uses_nvtx().then_some(PushedLabels { thread: thread.id(), count: labels.len() });
        let started = driver.within(*context, || {
            for label in &labels {
                labels::push(format_args!("{label}"));
            }
            if marker.uses_profiler() { driver.start_profiler() } else { Ok(()) }
        });
        let Err(code) = started else { return Ok(Flags::NONE) };
        rank.warn(format!("cuProfilerStart failed with CUDA error {code}, so the profiler may miss its range"));
        Ok(Flags::FAILED)
    }

    /// Does nothing, because the profiler sees the range's kernels by itself.
    fn kernel_in_range(&self, _: &KernelName) {}

    /// Pops the NVTX labels after the range's first launch, if `cuProfilerStart` and `cuProfilerStop` mark the range
    /// anyway. The range can then end on another thread, and its labels need not nest with the job's own.
    fn range_continues(&self, plan: &Plan, thread: &Thread) {
        if plan.policy.marker.uses_profiler() {
            self.pop_labels(thread);
        }
    }

    /// Refuses to let `thread` close a range whose NVTX labels another thread pushed, unless `cuProfilerStop` marks the
    /// range's end. Only the thread that pushed a label can pop it.
    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay> {
        let is_elsewhere = self.labels.lock().is_some_and(|labels| labels.thread != thread.id());
        if is_elsewhere && !plan.policy.marker.uses_profiler() { Err(Delay::OtherThread) } else { Ok(()) }
    }

    /// Writes in the rank's journal that the range is closed, calls `cuProfilerStop` if the range began with
    /// `cuProfilerStart`, and pops the range's NVTX labels.
    fn close(&self, rank: &Rank, closing: &Closing, write_journal: &dyn Fn()) {
        // The rank's journal is written first, because Nsight Compute's `--kill` ends the process inside
        // `cuProfilerStop`.
        write_journal();
        let Closing { plan, driver, context, thread, .. } = closing;
        // The CUDA context is safe to use only if the profiler needs an idle GPU: the job's NCCL launches are then
        // being held back, and it cannot destroy the context. If the profiler needs no idle GPU, all that is left to do
        // is to pop the NVTX labels, which needs no context.
        let context = match context {
            Some(context) if plan.needs.idle_gpu => context,
            _ => return self.pop_labels(thread),
        };
        let stopped = driver.within(*context, || {
            let stopped = if plan.policy.marker.uses_profiler() { driver.stop_profiler() } else { Ok(()) };
            self.pop_labels(thread);
            stopped
        });
        if let Err(code) = stopped {
            rank.warn(format!("cuProfilerStop failed with CUDA error {code}"));
        }
    }
}
