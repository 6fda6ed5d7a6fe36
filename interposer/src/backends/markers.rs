//! Shows ranges to a profiler: with NVTX labels, and with the profiler's start and stop.

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{KernelName, Marker};

use crate::base::profilers;
use crate::base::thread::{Thread, ThreadId};
use crate::state::backend::{Closing, Opening, RangeBackend};
use crate::state::plan::{Needs, Plan};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};

/// The name of the outer NVTX range, which ncu's `--nvtx-include rangeshim/` selects.
const OUTER: &str = "rangeshim";

/// Returns what ranges with this `marker` need, which depends on the profiler that the job runs under.
pub fn needs(marker: Marker) -> Needs {
    // An NVTX range waits for the GPU under Nsight Compute, and where it opens or closes a capture window of Nsight
    // Systems. Anywhere else, our waiting would only disturb the timeline.
    let nvtx_waits = profilers::under_ncu() || profilers::nsys_captures_by_nvtx();
    Needs {
        idle_gpu: marker.uses_profiler() || (marker.uses_nvtx() && nvtx_waits),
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
            nvtx::range_pop!();
        }
    }
}

impl RangeBackend for Markers {
    /// Accepts every match, since labels and a profiler's start need no preparation.
    fn admit(&self, _: &Rank, _: &Opening) -> Result<(), Refusal> {
        Ok(())
    }

    /// Pushes the labels and then starts the profiler, since Nsight Compute names a range by what is pushed at its start.
    fn open(&self, rank: &Rank, opening: &Opening, write_journal: &mut dyn FnMut()) -> Result<Flags, Refusal> {
        write_journal();
        let Opening { start, record, driver, context, thread } = opening;
        let marker = start.plan.policy.marker;
        let mut labels = Vec::new();
        if marker.uses_nvtx() {
            labels.extend([OUTER.into(), record.label(rank.identity().rank)]);
            labels.extend(record.site_label());
        }
        *self.labels.lock() = marker.uses_nvtx().then_some(PushedLabels { thread: thread.id(), count: labels.len() });
        let started = driver.within(*context, || {
            for label in &labels {
                nvtx::range_push!("{label}");
            }
            if marker.uses_profiler() { driver.start_profiler() } else { Ok(()) }
        });
        let Err(code) = started else { return Ok(Flags::NONE) };
        rank.warn(format!("cuProfilerStart failed with CUDA error {code}, so the profiler may miss its range"));
        Ok(Flags::FAILED)
    }

    /// Does nothing, because the profiler sees the range's kernels by itself.
    fn kernel_in_range(&self, _: &KernelName) {}

    /// Pops the NVTX labels after the range's first launch, if the profiler's start and stop mark the range anyway. The
    /// range can then end on another thread, and its labels do not tangle with the job's own.
    fn range_continues(&self, plan: &Plan, thread: &Thread) {
        if plan.policy.marker.uses_profiler() {
            self.pop_labels(thread);
        }
    }

    /// Refuses to close a range that only NVTX labels mark on another thread than the one that pushed them.
    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay> {
        let is_elsewhere = self.labels.lock().is_some_and(|labels| labels.thread != thread.id());
        if is_elsewhere && !plan.policy.marker.uses_profiler() { Err(Delay::OtherThread) } else { Ok(()) }
    }

    /// Records the range as closed, stops the profiler if the policy started it, and pops the range's NVTX labels.
    fn close(&self, rank: &Rank, closing: &Closing, write_journal: &dyn Fn()) {
        // The journal comes before the profiler's stop, inside which Nsight Compute's `--kill` ends the process.
        write_journal();
        let Closing { plan, driver, context, thread, .. } = closing;
        // Only a plan that waits for an idle GPU has closed the gate, which keeps the context from ending. Any other
        // plan has no profiler that needs the context.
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
