//! The hook by which we learn that the job traces itself with CUPTI. Every such tracer first registers its buffers.
//!
//! `cuptiActivityRegisterCallbacks_v2` has no hook, because an export of that name would tell a job that its CUPTI has it.

use std::ffi::c_int;

use super::linked;
use crate::backends::tracing;
use crate::base::guard;
use crate::loader::{Hook, Route, hook, trampoline};

pub static HOOKS: &[&Hook] = &[&HOOK];

hook!(cuptiActivityRegisterCallbacks(give: usize, take: usize) -> c_int; |_, forward| {
    guard::contain(tracing::give_way);
    forward()
});

trampoline!(cuptiActivityRegisterCallbacks, route, HOOK);

/// By its caller, since a process may hold two versions of CUPTI.
extern "C" fn route(_: usize, _: usize, caller: usize) -> Route {
    linked::thunk(&HOOK, caller).map_or(Route::answer(NOT_INITIALIZED), Route::jump)
}

/// What the job gets if no loaded library has the function.
const NOT_INITIALIZED: usize = 15;
