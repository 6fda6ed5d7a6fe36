//! Under Nsight Systems, gives each NCCL call or group (a "batch") inside a profiled range an NVTX label of its own.
//!
//! The range's own labels do not suffice. They are pushed before the capture window of nsys opens, so nsys drops them,
//! and they would name only the range's first call anyway.

use std::cell::Cell;

use rangeshim_protocol::{Call, Layer, Marker};

use crate::base::profilers;
use crate::base::thread::Thread;
use crate::cuda::labels;
use crate::state::backend::{BatchStage, CallObserver, SeenCall};
use crate::state::rank::Rank;

#[derive(Clone, Copy)]
struct FirstCall {
    call: Call,
    sequence: u64,
    layer: Option<&'static Layer>,
}

thread_local! {
    /// The first of the NCCL calls that this thread will launch together.
    static FIRST_CALL: Cell<Option<FirstCall>> = const { Cell::new(None) };
    static BATCH_IS_LABELLED: Cell<bool> = const { Cell::new(false) };
}

pub fn are_needed(marker: Marker) -> bool {
    marker.uses_nvtx() && profilers::under_nsys()
}

pub struct BatchLabels;

impl CallObserver for BatchLabels {
    fn call(&self, _: &Thread, seen: &SeenCall) {
        if seen.is_first_of_batch {
            // Reading the thread's frames for a layer would show in the timeline, so only labels are looked at.
            let layer = seen.layer_by_labels();
            FIRST_CALL.set(Some(FirstCall { call: seen.call, sequence: seen.sequence, layer }));
        }
    }

    /// Pushes an NVTX label just before an NCCL call or group is launched, and pops the label when the launch has
    /// returned.
    fn batch(&self, rank: &Rank, thread: &Thread, stage: BatchStage) {
        match stage {
            BatchStage::Launching(batch) => push_label(rank, batch.calls_of(rank.slot, thread)),
            BatchStage::Launched => {
                // `FIRST_CALL` keeps the first NCCL call of a launch, to name that launch's NVTX label. A launch that
                // got no label has left it set, so it is cleared here.
                FIRST_CALL.set(None);
                if BATCH_IS_LABELLED.take() {
                    labels::pop();
                }
            }
            BatchStage::Exchange { .. } | BatchStage::GroupEnded | BatchStage::Choice { .. } => {}
        }
    }
}

/// Pushes an NVTX label for the NCCL call or group that is about to be launched, if `rank` has a profiled range open.
/// `calls` is how many of the launch's NCCL calls are that rank's.
fn push_label(rank: &Rank, calls: u64) {
    // A rank's profiler range also counts as `active` while it waits to open. It has a `placement` (its journal index
    // and CUDA context) only while it is open.
    let is_open = || rank.range.active().is_some_and(|range| range.placement().is_some());
    // `is_engaged` tells without a lock whether the rank has a profiler range at all, so it is tested before `is_open`,
    // which locks. Taking `FIRST_CALL` empties it, so that an NCCL group with calls of several ranks gets only one NVTX
    // label.
    if calls != 0
        && rank.range.is_engaged()
        && is_open()
        && let Some(FirstCall { call, sequence, layer }) = FIRST_CALL.take()
    {
        let others = if calls > 1 { format!(" and {} more", calls - 1) } else { String::new() };
        let layer = layer.map(|layer| format!(", layer {layer}")).unwrap_or_default();
        labels::push(format_args!("{call} seq={sequence}{others}{layer}"));
        BATCH_IS_LABELLED.set(true);
    }
}
