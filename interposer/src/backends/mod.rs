//! What is done with a selected event. Each mode of the policy has one back end, behind `state::backend::Backend`.
//! This file is the only one that names them. `explain` uses timing for NCCL's calls, and `tracing` for all other work.

mod counters;
mod markers;
mod timing;
pub mod tracing;

use rangeshim_protocol::{Mode, Policy};

use crate::state::backend::{Backend, Needs};

/// The back ends of a new rank, in the order that `position_and_needs` counts in. They are never freed.
pub fn for_new_rank() -> &'static [&'static dyn Backend] {
    fn new<B: Backend + Default + 'static>() -> &'static dyn Backend {
        Box::leak(Box::new(B::default()))
    }
    Box::leak(Box::new([new::<markers::Markers>(), new::<counters::Counters>(), new::<timing::Timing>()]))
}

fn position_and_needs(policy: &Policy) -> (usize, Needs) {
    match policy.mode {
        _ if policy.select.is_empty() => (0, Needs::default()),
        Mode::Markers => (0, markers::needs(policy.marker)),
        Mode::Counters { .. } => (1, counters::needs()),
        Mode::Time | Mode::Explain { .. } => (2, timing::needs()),
    }
}

pub fn needs(policy: &Policy) -> Needs {
    position_and_needs(policy).1
}

/// The one of a rank's `backends` that serves `policy`, and what it needs.
pub fn choose(backends: &[&'static dyn Backend], policy: &Policy) -> (&'static dyn Backend, Needs) {
    let (position, needs) = position_and_needs(policy);
    (backends[position], needs)
}
