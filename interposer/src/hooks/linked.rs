//! Where an export goes when its arguments do not tell which library it was meant for.

use std::cell::Cell;

use crate::base::guard;
use crate::base::log::warn_once;
use crate::cuda::driver::CudaResult;
use crate::cuda::nccl::NcclResult;
use crate::loader::{Hook, Route, scope};
use crate::state::comm;

/// What the job gets from a function that no loaded library has.
pub const NCCL_MISSING: NcclResult = NcclResult::INVALID_USAGE;
pub const CUDA_MISSING: CudaResult = CudaResult::NOT_FOUND;

/// The function that a linked call from `caller` was meant for. A weak reference finds our export
/// even where no library has the function, so there may be none.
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

/// The thunk for the function that [`real`] finds.
#[cold]
pub fn thunk(hook: &Hook, caller: usize) -> Option<usize> {
    real(hook, caller).map(|real| guard::contain(|| hook.wrap(real)).unwrap_or(real))
}

/// An earlier answer of [`route`], good for all callers in one object.
#[derive(Clone, Copy)]
struct CachedRoute {
    hook: *const Hook,
    callers: (usize, usize),
    generation: u64,
    thunk: usize,
}

thread_local! {
    /// Newest first.
    static CACHED_ROUTES: [Cell<Option<CachedRoute>>; 8] = const { [const { Cell::new(None) }; 8] };
}

/// Routes a linked NCCL call that has no communicator, by its caller: two plugins may each bring
/// their own NCCL. Answers are kept only while a communicator lives, as NCCL may be unloaded after.
/// The first may also become the hook's `shortcut`.
pub fn route(hook: &'static Hook, caller: usize, shortcut: bool) -> Route {
    let generation = comm::generation();
    let fits = |known: &CachedRoute| {
        std::ptr::eq(known.hook, hook)
            && Some(known.generation) == generation
            && (known.callers.0..known.callers.1).contains(&caller)
    };
    if let Some(known) = CACHED_ROUTES.with(|known| known.iter().filter_map(Cell::get).find(fits)) {
        return Route::jump(known.thunk);
    }
    let Some(real) = real(hook, caller) else { return Route::answer(NCCL_MISSING.0 as usize) };
    let thunk = guard::contain(|| {
        let (thunk, callers) = (hook.wrap(real), scope::object_extent(caller));
        let callers = if callers.is_empty() { (caller, caller + 1) } else { (callers.start, callers.end) };
        if shortcut && generation.is_some() {
            hook.shortcuts.open_for(callers.0..callers.1, thunk, || comm::generation() == generation);
        }
        let mut newer = generation.map(|generation| CachedRoute { hook, callers, generation, thunk });
        CACHED_ROUTES.with(|known| {
            for cell in known {
                newer = cell.replace(newer);
            }
        });
        thunk
    });
    Route::jump(thunk.unwrap_or(real))
}
