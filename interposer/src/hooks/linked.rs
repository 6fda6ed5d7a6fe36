//! Finds the real function for a linked call, which is one that reaches our export through the dynamic linker, when the
//! call's arguments do not tell which library it was meant for.

use std::cell::Cell;

use crate::base::guard;
use crate::base::log::warn_once;
use crate::cuda::driver::CudaResult;
use crate::cuda::nccl::NcclResult;
use crate::loader::{Hook, Route, scope};
use crate::state::comm;

/// What the job gets from an NCCL function that no loaded library has.
pub const NCCL_MISSING: NcclResult = NcclResult::INVALID_USAGE;
/// What the job gets from a function of the CUDA driver that no loaded library has.
pub const CUDA_MISSING: CudaResult = CudaResult::NOT_FOUND;

/// Stands for the caller's address in an export that does not know it. No loaded object contains this address.
pub const UNKNOWN_CALLER: usize = 0;

/// Whether [`route`] may give the export a shortcut, by which later calls from the same library bypass the router.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortcut {
    ForFirstCaller,
    Never,
}

/// Returns the real function that a linked call from the code at `caller` was meant for. A weak reference finds our
/// export even if no library has the function; the result is then `None`, with a warning.
#[cold]
pub fn real(hook: &Hook, caller: usize) -> Option<usize> {
    guard::contain(|| {
        let real = scope::linked_target(hook.name, caller);
        if real.is_none() {
            warn_once!("the job called {:?}, which no loaded library has; it gets an error code", hook.name);
        }
        real
    })?
}

/// Returns a thunk that runs `hook` and forwards to the real function that the code at `caller` meant to call.
#[cold]
pub fn thunk(hook: &Hook, caller: usize) -> Option<usize> {
    real(hook, caller).map(|real| guard::contain(|| hook.wrap(real)).unwrap_or(real))
}

/// An earlier answer of [`route`], good for all callers in one object.
#[derive(Clone, Copy)]
struct CachedRoute {
    hook: *const Hook,
    callers_start: usize,
    callers_end: usize,
    /// The value of `comm::generation` for which the answer holds.
    generation: u64,
    thunk: usize,
}

thread_local! {
    /// The thread's latest answers from [`route`], newest first.
    static CACHED_ROUTES: [Cell<Option<CachedRoute>>; 8] = const { [const { Cell::new(None) }; 8] };
}

/// Routes a linked NCCL call that has no communicator, such as `ncclGroupStart`, by its caller's address: two plugins
/// may each bring their own NCCL. An answer is cached only until a communicator ends, because NCCL may be unloaded
/// after that.
pub fn route(hook: &'static Hook, caller: usize, shortcut: Shortcut) -> Route {
    let generation = comm::generation();
    let fits = |known: &CachedRoute| {
        std::ptr::eq(known.hook, hook)
            && Some(known.generation) == generation
            && (known.callers_start..known.callers_end).contains(&caller)
    };
    if let Some(known) = CACHED_ROUTES.with(|known| known.iter().filter_map(Cell::get).find(fits)) {
        return Route::jump(known.thunk);
    }
    let Some(real) = real(hook, caller) else { return Route::answer(NCCL_MISSING.0 as usize) };
    let thunk = guard::contain(|| {
        let thunk = hook.wrap(real);
        let callers_object = scope::object_extent(caller);
        let callers = if callers_object.is_empty() { caller..caller + 1 } else { callers_object };
        if shortcut == Shortcut::ForFirstCaller && generation.is_some() {
            hook.shortcuts.open_for(callers.clone(), thunk, || comm::generation() == generation);
        }
        cache_route(generation.map(|generation| CachedRoute {
            hook,
            callers_start: callers.start,
            callers_end: callers.end,
            generation,
            thunk,
        }));
        thunk
    });
    Route::jump(thunk.unwrap_or(real))
}

/// Puts `route` at the front of the thread's cache of routes, and drops the oldest entry.
fn cache_route(route: Option<CachedRoute>) {
    let mut newer = route;
    CACHED_ROUTES.with(|routes| {
        for cell in routes {
            newer = cell.replace(newer);
        }
    });
}
