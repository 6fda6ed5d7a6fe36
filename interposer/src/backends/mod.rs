//! The back ends, which act on a selected NCCL call or kernel: they mark it for a profiler, collect its hardware
//! counters, or time it. Each mode of the policy has one, behind the traits of `state::backend`, and only this file
//! names their types. `explain` uses `timing` for NCCL's calls, and `tracing` for all other GPU work.

mod batch_labels;
mod counters;
mod markers;
mod timing;
pub mod tracing;

use rangeshim_protocol::{Mode, Policy};

use crate::state::backend::Backends;
use crate::state::plan::{ObserverKind, PlanBackends, RangeBackendKind};

/// Makes a new rank's own instances of the back ends for markers, counters and timing. They are never freed.
pub fn for_new_rank() -> Backends {
    let counters: &'static counters::Counters = Box::leak(Box::default());
    let timing: &'static timing::Timing = Box::leak(Box::default());
    // The counters and timing back ends each fill several fields, one for each trait that they implement. Through
    // `*_observer` they are told of NCCL calls, and through `meters` of kernel launches.
    Backends {
        markers: Box::leak(Box::<markers::Markers>::default()),
        batch_labels: &batch_labels::BatchLabels,
        counters,
        counters_observer: counters,
        timing_observer: timing,
        meters: [counters, timing],
        gpu_progress: timing,
    }
}

/// Returns which back ends (markers, counters or timing) carry out `policy`, and what they need of the rest of the
/// library, such as an idle GPU or a report of every NCCL call.
pub fn choose(policy: &Policy) -> PlanBackends {
    match policy.mode {
        _ if policy.select.is_empty() => PlanBackends::default(),
        Mode::Markers => {
            // Under Nsight Systems, `BatchLabels` also gives each NCCL call or group inside the profiled range an NVTX
            // label of its own.
            let observer = batch_labels::are_needed(policy.marker).then_some(ObserverKind::BatchLabels);
            PlanBackends { ranges: Some(RangeBackendKind::Markers), observer, needs: markers::needs(policy.marker) }
        }
        Mode::Counters { .. } => PlanBackends {
            ranges: Some(RangeBackendKind::Counters),
            observer: Some(ObserverKind::Counters),
            needs: counters::needs(),
        },
        Mode::Time | Mode::Explain { .. } => {
            PlanBackends { ranges: None, observer: Some(ObserverKind::Timing), needs: timing::needs() }
        }
    }
}
