//! Handles the end of a CUDA context, which destroys the context's streams, CUDA events and profiler sessions. The
//! driver may crash if one of those is used again.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use crate::base::guard;
use crate::base::thread::Thread;
use crate::cuda::driver::{Context, CudaResult, Driver};
use crate::cuda::kernel_skip_cache;
use crate::ranges;
use crate::sources::executables;
use crate::state::backend::Release;
use crate::state::process::Process;
use crate::state::range_slot::RangeId;
use crate::state::rank::Rank;
use crate::state::refusal::EarlyEnd;
use crate::sync::gate;

/// A call of the job that may end a context.
#[derive(Clone, Copy)]
pub enum ContextCall {
    Destroy(Context),
    ResetPrimary {
        device: c_int,
    },
    /// Releasing a primary context ends it only if this was the last reference, which cannot be known beforehand.
    ReleasePrimary {
        device: c_int,
    },
}

/// Forwards a call that may end a CUDA context. If the call is sure to end it, profiler ranges on the context close
/// first. If the context has ended, we drop our handles to its streams and CUDA events.
pub fn end(call: ContextCall, forward: impl FnOnce() -> CudaResult) -> CudaResult {
    Thread::with(|thread| {
        let Some((process, driver, context)) = guard::contain(|| affected(call, thread)).flatten() else {
            return forward();
        };
        // Destroying or resetting a context is sure to end it. Releasing a primary context ends it only if that was the
        // last reference.
        if !matches!(call, ContextCall::ReleasePrimary { .. }) {
            guard::contain(|| process.ranks().for_each(|rank| close_while_it_lives(rank, thread, context)));
            guard::contain(|| executables::release_in(process, context));
        }
        // A thread that wants to start or stop a profiler first queries the job's CUDA streams, and the ending context
        // may destroy some of them. No such query is made while any thread is counted as launching NCCL work, so count
        // this thread until we have dropped our handles to the context's streams.
        let _inside = gate::enter();
        // While this count is raised, our background thread begins no query of a stream or a CUDA event, either of
        // which the ending context may destroy.
        process.contexts_ending.fetch_add(1, SeqCst);
        scopeguard::defer!(process.contexts_ending.fetch_sub(1, SeqCst););
        // Another thread may be querying the job's CUDA streams for us. Wait for that to finish, by taking the locks
        // that such a query holds. They can be dropped at once, because no query begins while a context is ending.
        drop(process.pause_questions());
        // Have the back end that times NCCL calls read its finished CUDA events in this context, which may be about to
        // destroy them. This also waits for any read of events that our background thread has begun, since both take
        // the same lock.
        guard::contain(|| {
            process.ranks().for_each(|rank| rank.release_backends(thread, Release::ContextMayEnd(context)))
        });

        let id = guard::contain(|| driver.context_id(context)).flatten();
        let result = thread.in_driver.during(forward);
        guard::contain(|| {
            // Tell whether a released primary context has survived. Ids are compared and not handles, because another
            // thread may already have created a new primary context on the device, with the same handle.
            let is_the_same = |primary: Context| driver.context_id(primary) == id;
            let lives = match call {
                ContextCall::ReleasePrimary { device } => driver.primary_context(device).is_some_and(is_the_same),
                ContextCall::Destroy(_) | ContextCall::ResetPrimary { .. } => false,
            };
            if result.is_success() && !lives {
                process.ranks().for_each(|rank| forget(rank, thread, context));
                executables::abandon_in(process, context);
                process.milestones.forget_context(context);
                // The context's kernels are gone, and other kernels may get their handles. So empty our cache of the
                // kernel handles that match no selector.
                kernel_skip_cache::forget_all();
            }
        });
        result
    })
}

/// Returns the CUDA context that `call` may end, with the process and the driver. Returns `None` if the library tracks
/// no rank and so holds nothing in any context, or if the call is not the job's own.
fn affected(call: ContextCall, thread: &Thread) -> Option<(&'static Process, &'static Driver, Context)> {
    // There is nothing to do if the process has no rank yet, or if the call comes from inside another driver call or
    // from our own measuring code.
    let process = Process::existing().filter(|process| process.rank(0).is_some() && !thread.in_driver.is_set())?;
    let driver = Driver::get()?;
    let context = match call {
        ContextCall::Destroy(context) => context,
        ContextCall::ResetPrimary { device } | ContextCall::ReleasePrimary { device } => {
            driver.primary_context(device)?
        }
    };
    Some((process, driver, context))
}

fn range_open_on(rank: &Rank, context: Context) -> Option<RangeId> {
    let range = rank.range.active()?;
    (range.placement()?.context == context).then_some(range.id)
}

/// Closes the rank's profiler range on `context`, and has the rank's back ends release what they hold in that context,
/// while it can still be used.
fn close_while_it_lives(rank: &Rank, thread: &Thread, context: Context) {
    if range_open_on(rank, context).is_some() {
        ranges::cut_short(rank, thread, EarlyEnd::ContextEnded);
    }
    // Let the measuring back ends release what they hold in the context. This is their last chance to wait for the GPU:
    // they are called again just before and after the context ends, but may not wait then.
    rank.release_backends(thread, Release::ContextWillEnd(context));
}

/// Makes `rank` drop the streams, the CUDA events and the profiler range that it had on `context`, which has ended.
fn forget(rank: &Rank, thread: &Thread, context: Context) {
    rank.streams.remove_context(context);
    rank.launchers.streams.remove_context(context);
    rank.release_backends(thread, Release::ContextEnded(context));
    if let Some(id) = range_open_on(rank, context) {
        ranges::close_without_context(rank, thread, id);
    }
}
