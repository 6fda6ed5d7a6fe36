//! What is done with a selected event. Each mode of the policy has its back end, behind the traits of `state::backend`.
//! This file is the only one that names them. `explain` uses timing for NCCL's calls, and `tracing` for all other work.

mod batch_labels;
mod counters;
mod markers;
mod timing;
pub mod tracing;

use rangeshim_protocol::{Mode, Policy};

use crate::state::backend::Backends;
use crate::state::plan::{Needs, ObserverKind, PlanBackends, RangeBackendKind};

/// Makes the back ends of a new rank. They are never freed.
pub fn for_new_rank() -> Backends {
    let counters: &'static counters::Counters = Box::leak(Box::default());
    let timing: &'static timing::Timing = Box::leak(Box::default());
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

/// Returns what the back ends of `policy` need of the rest of the library.
pub fn needs(policy: &Policy) -> Needs {
    match policy.mode {
        _ if policy.select.is_empty() => Needs::default(),
        Mode::Markers => markers::needs(policy.marker),
        Mode::Counters { .. } => counters::needs(),
        Mode::Time | Mode::Explain { .. } => timing::needs(),
    }
}

/// Returns which back ends serve `policy`.
pub fn choose(policy: &Policy) -> PlanBackends {
    let needs = needs(policy);
    match policy.mode {
        _ if policy.select.is_empty() => PlanBackends::default(),
        Mode::Markers => {
            let observer = batch_labels::are_needed(policy.marker).then_some(ObserverKind::BatchLabels);
            PlanBackends { ranges: Some(RangeBackendKind::Markers), observer, needs }
        }
        Mode::Counters { .. } => {
            PlanBackends { ranges: Some(RangeBackendKind::Counters), observer: Some(ObserverKind::Counters), needs }
        }
        Mode::Time | Mode::Explain { .. } => PlanBackends { ranges: None, observer: Some(ObserverKind::Timing), needs },
    }
}
