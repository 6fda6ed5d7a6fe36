//! Puts a policy into force: a new plan for each rank, and the switches that the hooks read.

use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{Policy, Selection, journal};

use crate::backends::{counters, markers};
use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::cuda::kernel_skip_cache;
use crate::ranges;
use crate::state::comm::{self, Comm};
use crate::state::process::{Process, Registry};

/// `rangeshim_arm`: replaces the selectors, and counts their matches from here.
pub fn select(process: &Process, select: Selection) {
    install(process, Policy { select, serial: journal::now(), ..process.policy().clone() }, &[]);
    for rank in process.ranks() {
        Thread::with(|thread| {
            ranges::cut_short(rank, thread, "the selection was replaced");
            counters::tidy(rank, thread);
        });
    }
}

/// Replaces the policy. Its matches count from a sequence number on the communicators in `starts`.
pub fn install(process: &Process, policy: Policy, starts: &[(&Comm, u64)]) {
    let mut registry = process.registry.lock();
    registry.policy = Box::leak(Box::new(policy));
    // First, so that launches are at the gate by the time that a range can open.
    set_switches(process, &registry);
    for rank in process.ranks() {
        let own = starts.iter().filter(|(comm, _)| comm.rank.slot == rank.slot);
        rank.follow(registry.policy, own.map(|(comm, start)| (comm.index, *start)).collect());
    }
    kernel_skip_cache::forget_all();
}

/// Works the switches out again, after something other than the policy has changed what they depend on.
pub fn refresh_switches(process: &Process) {
    set_switches(process, &process.registry.lock());
}

/// The registry's lock is held throughout, so that a thread which has seen an older policy cannot write last.
fn set_switches(process: &Process, Registry { policy, .. }: &Registry) {
    let selects = !policy.select.is_empty();
    switches::set_observing((process.settings.directory.is_some() || selects) && !guard::faulted());
    process.selects_kernels.store(policy.select.has_kernels(), Relaxed);
    // Until a communicator is seen to be made, kernel names are the only sign of a static NCCL.
    switches::set_watching_names(policy.select.has_kernels() || (selects && !comm::any_made()));
    switches::set_gate_in_use(
        markers::synchronise(policy) || process.ranks().any(|rank| rank.collector.holds_counters()),
    );
}
