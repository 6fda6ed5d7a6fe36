//! The hook by which we learn that the job traces itself with CUPTI. Every such tracer first registers its buffers.
//!
//! `cuptiActivityRegisterCallbacks_v2` has no hook, because an export of that name would tell a job that its CUPTI has it.

use std::ffi::c_int;

use rangeshim_cupti::{Give, Successor, Take};

use super::linked;
use crate::backends::tracing;
use crate::base::guard;
use crate::loader::{Hook, Route, hook, trampoline};

pub static HOOKS: &[&Hook] = &[&HOOK];

hook!(cuptiActivityRegisterCallbacks(give: Option<Give>, take: Option<Take>) -> c_int; |register, forward| {
    // CUPTI refuses a null callback.
    let (Some(give), Some(take)) = (give, take) else { return forward() };
    // SAFETY: the job is registering these callbacks itself.
    let relay = guard::contain(|| unsafe { tracing::give_way(Successor { register, give, take }) }).flatten();
    // SAFETY: `register` is the real function, and the relay has the signature of `take`.
    unsafe { call(register, Some(give), Some(relay.unwrap_or(take))) }
});

trampoline!(cuptiActivityRegisterCallbacks, route, HOOK);

/// By its caller, since a process may hold two versions of CUPTI.
extern "C" fn route(_: usize, _: usize, caller: usize) -> Route {
    linked::thunk(&HOOK, caller).map_or(Route::answer(NOT_INITIALIZED), Route::jump)
}

/// What the job gets if no loaded library has the function.
const NOT_INITIALIZED: usize = 15;
