//! Puts a policy (the selectors, the selected ranks and the mode) into force. Each rank gets a new `Plan`, which tracks
//! its progress through the policy, and the switches that tell hooks how much to do are set.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::{Policy, Selection, journal};

use crate::base::switches::WatchedNames;
use crate::base::{guard, switches};
use crate::cuda::kernel_skip_cache;
use crate::state::agreed_start::CommStart;
use crate::state::comm::{self, Comm};
use crate::state::plan::Plan;
use crate::state::process::{Process, Registry};
use crate::state::rank::Rank;
use crate::state::refusal::EarlyEnd;
use crate::sync::nonblocking;
use crate::{backends, ranges, sites};

/// Replaces the policy's selectors, which count the calls that they match from now on. Under `explain` it does nothing,
/// and returns false.
pub fn replace_selection(process: &Process, select: Selection) -> bool {
    let mut registry = process.registry.lock();
    if registry.policy.mode.explains() {
        return false;
    }
    // Ranks stamp their journals and results with `selection_serial`, to show which selectors were in force. Selectors
    // that the job sets itself have no serial number, so the present time serves as one.
    registry.selection_serial = journal::now();
    let policy = Policy { select, ..registry.policy.clone() };
    install(process, registry, policy, &[], EarlyEnd::SelectionReplaced);
    true
}

/// Puts a policy from the policy file into force. On each communicator in `starts`, the policy's selectors count
/// matching calls only from the sequence number that is given there.
pub fn adopt(process: &Process, policy: Policy, starts: &[(&Comm, u64)]) {
    let mut registry = process.registry.lock();
    // If the policy asks for any measurement, it gets the next request number. Results carry that number, so that those
    // of successive policies are kept apart.
    registry.count_request(&policy);
    // Ranks stamp their journals and results with `selection_serial`, to show which policy's selectors were in force.
    registry.selection_serial = policy.serial;
    install(process, registry, policy, starts, EarlyEnd::PolicyReplaced);
}

/// Sets the calls that `explain` times for `request`, unless another policy has come meanwhile.
pub fn select_for_explain(process: &Process, request: Request, select: Selection) {
    let mut registry = process.registry.lock();
    if registry.request == request && registry.policy.mode.explains() {
        registry.latest_watched = Some(request);
        let policy = Policy { select, ..registry.policy.clone() };
        install(process, registry, policy, &[], EarlyEnd::PolicyReplaced);
    }
}

/// Gives each rank a `Plan` (its state of progress) for `policy`, and unlocks `registry`. A profiler range of the old
/// policy is marked to end early. One of the job's threads closes it later, because only the thread that pushed NVTX
/// labels can pop them.
fn install(
    process: &Process,
    mut registry: MutexGuard<Registry>,
    policy: Policy,
    starts: &[(&Comm, u64)],
    why: EarlyEnd,
) {
    // A policy or a `Plan` is never freed, since a hook may still be reading it. So replaced ones are kept as
    // "retired", and an equal one is reused. Otherwise a job that often changes its selectors would leak memory for
    // ever.
    let earlier = registry.policy;
    registry.retired.add(earlier);
    let policy = registry.retired.take(|retired| *retired == policy).unwrap_or_else(|| Box::leak(Box::new(policy)));
    registry.policy = policy;
    // The hooks' switches are set before any rank gets the new policy. So by the time that a new profiler range can
    // open, NCCL launches already go through the gate that holds them back while a profiler starts or stops.
    set_switches(process, &registry);
    for rank in process.ranks() {
        // So that all ranks apply a new policy from the same collective on, they may have agreed on a starting sequence
        // number for each communicator. This keeps the numbers for this rank's communicators.
        let own_starts = starts.iter().filter(|(comm, _)| comm.rank.slot == rank.slot);
        let own_starts: Vec<_> = own_starts.map(|(comm, start)| CommStart::new(comm.index, *start)).collect();
        let recording = process.recording(&registry, &rank.store);
        // A `Plan` (a rank's progress through a policy) is never freed, so one from an equal, earlier policy is reused.
        // A new one is needed if it must hold the sequence numbers from which the policy applies.
        let retired =
            if own_starts.is_empty() { rank.take_retired_plan(policy, registry.request, recording) } else { None };
        let plan = retired
            .unwrap_or_else(|| Plan::new(policy, registry.request, backends::choose(policy), own_starts, recording));
        ranges::replace_plan(rank, plan.start(registry.selection_serial), why);
    }
    // Now that no rank follows the old policy, our hooks may have less to do. So the global switches that tell them
    // whether to do more than forward each call are recomputed.
    set_switches(process, &registry);
    // The cache of kernels that match no selector was filled under the old selectors.
    kernel_skip_cache::forget_all();
    drop(registry);
    process.ranks().for_each(ranges::report_early_end);
}

/// Works out again which hooks must do more than call the real function, after something other than the policy has
/// changed.
pub fn refresh_switches(process: &Process) {
    set_switches(process, &process.registry.lock());
}

/// Sets the switches that tell each hook whether to do more than call the real function. The caller holds the
/// registry's lock, so that a thread which has seen an older policy cannot write last.
fn set_switches(process: &Process, Registry { policy, request, latest_watched, .. }: &Registry) {
    let selects = !policy.select.is_empty();
    let needs = backends::choose(policy).needs;
    // NCCL launches must pass through `sync::gate` if we may have to hold them back while we wait for an idle GPU. Such
    // a wait may be needed to start a profiler, or to end a profiler range or a CUPTI session of an earlier policy.
    let needs_gate = needs.idle_gpu || process.ranks().any(Rank::may_wait_for_gpu);
    // Our NCCL hooks do more than forward each call if calls must be logged in a run directory, matched against
    // selectors or held back for a profiler. After a panic in this library, they only forward.
    switches::set_observing((process.settings.directory.is_some() || selects || needs_gate) && !guard::faulted());
    process.selects_kernels.store(policy.select.has_kernels(), Relaxed);
    // Until we see a communicator being made, the job may have a statically linked NCCL, whose calls bypass our hooks.
    // Kernel names are the only sign of that, so they are watched.
    let may_be_static = selects && !comm::any_made();
    // A non-blocking communicator launches its kernels later, on a thread of its own. To be timed, those must be
    // recognised by their names.
    let has_deferred_kernels = needs.deferred_kernels && nonblocking::is_expected();
    let watched = WatchedNames {
        all: policy.select.has_kernels() || may_be_static || has_deferred_kernels,
        of_providers: process.settings.directory.is_some() || policy.select.reaches_beyond_nccl(),
    };
    if switches::set_watched_names(watched) {
        kernel_skip_cache::forget_all();
    }
    switches::set_gate_in_use(needs_gate);
    // `explain` selects its calls only once its watch has begun, and the labels around them may be opened before that.
    let awaits_a_watch = policy.mode.explains() && *latest_watched != Some(*request);
    let follows_labels = (selects || awaits_a_watch || process.settings.sites) && !guard::faulted();
    if follows_labels != switches::following_labels() {
        // While labels are not followed, their ends are not seen.
        sites::with_labels(|labels| labels.close_all());
    }
    switches::set_following_labels(follows_labels);
}
