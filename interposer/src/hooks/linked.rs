//! Finds the real function to forward a *linked call* to: a call that reaches one of our exported symbols through the
//! dynamic linker. This is for calls whose arguments do not tell which loaded library they were meant for.

use std::cell::Cell;

use crate::base::guard;
use crate::base::log::warn_once;
use crate::cuda::driver::CudaResult;
use crate::cuda::nccl::NcclResult;
use crate::loader::{Hook, Route, scope};
use crate::state::comm;

/// What an NCCL function that we export returns if no loaded library has the real one.
pub const NCCL_MISSING: NcclResult = NcclResult::INVALID_USAGE;
/// What a CUDA driver function that we export returns if no loaded library has the real one.
pub const CUDA_MISSING: CudaResult = CudaResult::NOT_FOUND;

/// Passed as the caller's address by an exported function that does not know who called it. No loaded object contains
/// this address.
pub const UNKNOWN_CALLER: usize = 0;

/// Whether [`route`] may make later calls from the same library jump straight to the target that it has found, without
/// calling it again.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortcut {
    ForFirstCaller,
    Never,
}

/// Returns the real function that the code at `caller` would have reached if we did not export `hook`'s name. Code with
/// a weak reference can call our export even if no library has the function; the result is then `None`, with a warning.
#[cold]
pub fn real(hook: &Hook, caller: usize) -> Option<usize> {
    // `guard::contain` turns a panic into `None`, which the final `?` passes on.
    guard::contain(|| {
        let real = scope::linked_target(hook.name, caller);
        if real.is_none() {
            warn_once!("the job called {:?}, which no loaded library has; it gets an error code", hook.name);
        }
        real
    })?
}

/// Returns an entry point (a thunk) that runs `hook` and forwards to the real function that the code at `caller` meant
/// to call.
#[cold]
pub fn thunk(hook: &Hook, caller: usize) -> Option<usize> {
    real(hook, caller).map(|real| guard::contain(|| hook.wrap(real)).unwrap_or(real))
}

/// An earlier result of [`route`] for one hooked function. It holds for all calls from one shared library or program.
#[derive(Clone, Copy)]
struct CachedRoute {
    hook: *const Hook,
    callers_start: usize,
    callers_end: usize,
    /// The value of `comm::generation` when this was cached. That value changes when a communicator ends, after which
    /// NCCL may be unloaded, so the entry is then stale.
    generation: u64,
    thunk: usize,
}

thread_local! {
    /// The thread's latest answers from [`route`], newest first.
    static CACHED_ROUTES: [Cell<Option<CachedRoute>>; 8] = const { [const { Cell::new(None) }; 8] };
}

/// Decides where a call to our export of `hook` goes when no communicator tells which copy of NCCL is meant, as for
/// `ncclGroupStart`. Two of the job's plugins may each bring their own NCCL, so the return address `caller` decides.
/// The result is a jump to a thunk (an entry point that runs our hook and then that copy's function), or an error code
/// if no library has the function.
///
/// The thunk is cached for all calls from the caller's library, but only until any communicator ends, because NCCL may
/// be unloaded after that. `shortcut` says whether later calls may even skip this function.
pub fn route(hook: &'static Hook, caller: usize, shortcut: Shortcut) -> Route {
    // Cached addresses of NCCL's functions go stale if NCCL is unloaded, which can happen once a communicator has
    // ended. So each is valid only for one `generation`, a count of ended communicators. That is `None` while no
    // communicator is alive: NCCL may then be unloaded at any time, so nothing is cached.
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
        // Every call from the same library goes to the same copy of NCCL, so the result is cached for all return
        // addresses in the caller's library. Code that was generated at run time is in no library, and gets a range of
        // just its one address.
        let callers = if callers_object.is_empty() { caller..caller + 1 } else { callers_object };
        // Make our exported function jump straight to `thunk` (our hook's entry point) for later calls from the calling
        // library, until any communicator ends. An export caches such a jump for only one library, the first to call
        // it. Other libraries' calls come here, and are answered from the thread-local `CACHED_ROUTES`.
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
    // `thunk`, our hook's entry point, is `None` only if our code has panicked. The call then skips the hook and goes
    // straight to NCCL.
    Route::jump(thunk.unwrap_or(real))
}

/// Puts `route` at the front of this thread's `CACHED_ROUTES`, and drops the oldest entry. That array remembers which
/// copy of NCCL gets the calls from each calling library. A `route` of `None` goes in as an empty entry.
fn cache_route(route: Option<CachedRoute>) {
    let mut newer = route;
    CACHED_ROUTES.with(|routes| {
        for cell in routes {
            newer = cell.replace(newer);
        }
    });
}
