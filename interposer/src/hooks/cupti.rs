//! The hooks by which we learn that the job uses CUPTI itself. They cover each function that a profiler may call first.
//! A setting made through such a function would be lost when we detach CUPTI to end our own tracing, so we must detach
//! before the job's first call.
//!
//! The `_v2` activity functions of CUPTI 13.2 all need a subscriber, so our hook of `cuptiSubscribe_v2` sees their
//! users first. We do not export those activity functions, because a job that tests for them by a weak reference would
//! then conclude that its CUPTI has them.

use std::ffi::c_int;

use rangeshim_cupti::{Give, Successor, Take};

use super::linked;
use crate::backends::tracing;
use crate::base::guard;
use crate::loader::{Hook, Route, hook, trampoline};

/// What a CUPTI function that we export returns if no loaded library has the real one: `CUPTI_ERROR_NOT_SUPPORTED`.
const NOT_SUPPORTED: usize = 27;

/// What the job's CUPTI call returns if we cannot detach from CUPTI first:
/// `CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED`.
const IN_USE: c_int = 39;

/// Ends our own tracing with CUPTI, and then forwards the job's CUPTI call. If we cannot detach, the call fails with
/// `IN_USE`.
fn after_giving_way(forward: impl FnOnce() -> c_int) -> c_int {
    if guard::contain(tracing::give_way) == Some(false) { IN_USE } else { forward() }
}

/// Exports the `HOOK` of the current module as `$function`. The caller's address decides which CUPTI gets each call,
/// since a process may hold two versions of CUPTI.
macro_rules! export {
    ($function:ident) => {
        trampoline!($function, route, HOOK);

        extern "C" fn route(_: usize, _: usize, caller: usize) -> Route {
            linked::thunk(&HOOK, caller).map_or(Route::answer(NOT_SUPPORTED), Route::jump)
        }
    };
}

/// Defines a hook for each listed CUPTI function. The hook ends our own tracing and then forwards the call. None of
/// these functions has more than four arguments, and all are passed in integer registers, so one signature serves them
/// all.
macro_rules! define_hooks {
    (exported: $($exported:ident),*; found_by_dlsym: $($looked_up:ident),*;) => {
        pub static HOOKS: &[&Hook] = &[&HOOK, $(&$exported::HOOK,)* $(&$looked_up::HOOK,)*];
        $(define_hooks!(@one $exported export!($exported););)*
        $(define_hooks!(@one $looked_up);)*
    };
    (@one $function:ident $($export:item)?) => {
        #[allow(non_snake_case, reason = "this is CUPTI's name")]
        mod $function {
            use super::*;

            hook!($function(first: usize, second: usize, third: usize, fourth: usize) -> c_int; |_, forward| {
                after_giving_way(forward)
            });
            $($export)?
        }
    };
}

define_hooks! {
    exported:
        cuptiSubscribe, cuptiSubscribe_v2, cuptiActivityEnable, cuptiActivityEnableContext, cuptiActivitySetAttribute,
        cuptiActivityFlushPeriod, cuptiActivityRegisterTimestampCallback, cuptiSetThreadIdType, cuptiProfilerInitialize,
        cuptiPCSamplingEnable;
    found_by_dlsym:
        cuptiActivityRegisterCallbacks_v2, cuptiActivityEnable_v2, cuptiActivityEnableHWTrace;
}

hook!(cuptiActivityRegisterCallbacks(give: Option<Give>, take: Option<Take>) -> c_int; |register, forward| {
    // CUPTI refuses a null callback, so such a call starts no profiler, and is forwarded without ending our tracing.
    let (Some(give), Some(take)) = (give, take) else { return forward() };
    after_giving_way(|| {
        // SAFETY: `give` and `take` are what the job itself is passing to `cuptiActivityRegisterCallbacks`.
        let relay = guard::contain(|| unsafe { Successor { register, give, take }.callback_to_register() });
        // SAFETY: `register` is the real `cuptiActivityRegisterCallbacks`, and `relay` has the same signature as
        // `take`.
        unsafe { call(register, Some(give), Some(relay.unwrap_or(take))) }
    })
});

export!(cuptiActivityRegisterCallbacks);
