//! Waits, in a way that can be given up, for all work of the process's GPUs: on any stream, and whoever launched it.
//!
//! The wait is for an event that keeps no time. While it is pending, it holds up no later launch on another stream, not
//! even under `CUDA_DEVICE_MAX_CONNECTIONS=1`.
//!
//! The caller blocks the calls that would destroy a context, and keeps captures out, as closing `sync::gate` does.

use crate::cuda::driver::{Context, Driver};
use crate::state::process::Process;

/// Returns each GPU's primary context, and any other context in which NCCL has run.
pub fn contexts_of(process: &Process, driver: &Driver) -> Vec<Context> {
    let primary = (0..driver.count_devices()).filter_map(|device| driver.primary_context(device));
    let mut contexts: Vec<_> = primary.chain(process.ranks().flat_map(|rank| rank.streams.contexts())).collect();
    contexts.sort_by_key(|context| context.address());
    contexts.dedup();
    contexts
}

/// Whether the work that is now in `context` has ended, after `wait` has polled the given test for as long as it likes.
/// It is `None` if the driver cannot tell, as before CUDA 12.5.
pub fn await_end(driver: &Driver, context: Context, wait: impl FnOnce(&dyn Fn() -> bool) -> bool) -> Option<bool> {
    driver.within(context, || {
        // We poll an event, because a synchronising CUDA call has no timeout.
        let mark = driver.mark_all_work(context)?;
        scopeguard::defer!(driver.destroy_event(mark));
        Some(wait(&|| driver.has_passed(mark)))
    })
}
