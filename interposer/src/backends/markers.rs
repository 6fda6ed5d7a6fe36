//! Shows ranges to a profiler: with NVTX labels, and with the profiler's start and stop.

use std::cell::Cell;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{Call, Marker};

use crate::base::profilers;
use crate::base::thread::{Batch, Thread, ThreadId};
use crate::state::backend::{Backend, Closing, Needs, Opening, SeenCall};
use crate::state::rank::Rank;
use crate::state::refusal::Delay;
use crate::state::schedule::Plan;

/// The outer NVTX range, which `--nvtx-include rangeshim/` selects.
const OUTER: &str = "rangeshim";

thread_local! {
    /// The first call of the batch that this thread is putting together, and its sequence number.
    static FIRST_CALL: Cell<Option<(Call, u64)>> = const { Cell::new(None) };
    static BATCH_IS_LABELLED: Cell<bool> = const { Cell::new(false) };
}

pub fn needs(marker: Marker) -> Needs {
    // NVTX ranges wait for the GPU under Nsight Compute, and where they open and close a window of Nsight Systems.
    // Otherwise waiting would only disturb the timeline.
    let nvtx_waits = profilers::under_ncu() || profilers::nsys_captures_by_nvtx();
    Needs {
        ranges: true,
        idle_gpu: marker.uses_profiler() || (marker.uses_nvtx() && nvtx_waits),
        common_start: profilers::under_ncu(),
        // nsys drops the labels that were pushed before its window opened, and those name only the first call
        // anyway. So under nsys each batch inside a range gets a label of its own.
        calls: marker.uses_nvtx() && profilers::under_nsys(),
        ..Needs::default()
    }
}

#[derive(Default)]
pub struct Markers {
    /// The thread whose NVTX stack holds the open range's labels, and their number. No other can pop them.
    labelled_on: Mutex<Option<(ThreadId, usize)>>,
}

impl Markers {
    fn pop_labels(&self, thread: &Thread) {
        let own = self.labelled_on.lock().take_if(|(owner, _)| *owner == thread.id());
        for _ in 0..own.map_or(0, |(_, labels)| labels) {
            nvtx::range_pop!();
        }
    }
}

impl Backend for Markers {
    /// Labels come first: Nsight Compute names a range by what is pushed when the profiler starts.
    fn after_open(&self, rank: &Rank, Opening { start, record, driver, context, thread }: &Opening) -> Flags {
        let marker = start.plan.policy.marker;
        let labels: Vec<_> =
            [OUTER.into(), record.label(rank.identity().rank)].into_iter().chain(record.site_label()).collect();
        *self.labelled_on.lock() = marker.uses_nvtx().then_some((thread.id(), labels.len()));
        let started = driver.within(*context, || {
            for label in labels.iter().filter(|_| marker.uses_nvtx()) {
                nvtx::range_push!("{label}");
            }
            if marker.uses_profiler() { driver.start_profiler() } else { Ok(()) }
        });
        let Err(code) = started else { return Flags::NONE };
        rank.warn(format!("cuProfilerStart failed with CUDA error {code}, so the profiler may miss its range"));
        Flags::FAILED
    }

    /// Where the profiler marks a span, the labels end after its first launch, so that it may go on to another
    /// thread, and so that they do not tangle with the job's own.
    fn range_continues(&self, plan: &Plan, thread: &Thread) {
        if plan.policy.marker.uses_profiler() {
            self.pop_labels(thread);
        }
    }

    fn may_close(&self, plan: &Plan, thread: &Thread) -> Result<(), Delay> {
        let is_elsewhere = self.labelled_on.lock().is_some_and(|(owner, _)| owner != thread.id());
        if is_elsewhere && !plan.policy.marker.uses_profiler() { Err(Delay::OtherThread) } else { Ok(()) }
    }

    fn after_close(&self, rank: &Rank, Closing { plan, driver, context, thread, .. }: &Closing) {
        // Only where the gate is closed is the context sure to live on, and only there does a profiler need it.
        let Some(context) = context.as_ref().filter(|_| plan.needs.idle_gpu) else { return self.pop_labels(thread) };
        let stopped = driver.within(*context, || {
            let stopped = if plan.policy.marker.uses_profiler() { driver.stop_profiler() } else { Ok(()) };
            self.pop_labels(thread);
            stopped
        });
        if let Err(code) = stopped {
            rank.warn(format!("cuProfilerStop failed with CUDA error {code}"));
        }
    }

    fn call(&self, _: &Thread, seen: &SeenCall) -> bool {
        if seen.is_first_of_batch {
            FIRST_CALL.set(Some((seen.call, seen.sequence)));
        }
        false
    }

    fn before_batch(&self, rank: &Rank, thread: &Thread, batch: Batch) {
        let calls = batch.calls_of(rank.slot, thread);
        let is_open = || rank.range.active().is_some_and(|range| range.placement().is_some());
        if calls != 0
            && rank.range.is_engaged()
            && is_open()
            && let Some((call, sequence)) = FIRST_CALL.take()
        {
            match calls - 1 {
                0 => nvtx::range_push!("{call} seq={sequence}"),
                others => nvtx::range_push!("{call} seq={sequence} and {others} more"),
            };
            BATCH_IS_LABELLED.set(true);
        }
    }

    fn after_batch(&self, _: &Rank, _: &Thread) {
        FIRST_CALL.set(None);
        if BATCH_IS_LABELLED.take() {
            nvtx::range_pop!();
        }
    }
}
