//! The hooks for groups, and for every way to make or end a communicator.
//!
//! `ncclCommFinalize` and `ncclCommRevoke` need none: the handle lives on until it is destroyed.

use std::ffi::c_int;

use super::linked;
use crate::cuda::nccl::{NcclResult, Shape};
use crate::loader::{Hook, Route, hook, trampoline};
use crate::sources::calls;
use crate::sources::communicators::{self, CommOrigin};
use crate::state::pending_comms::HandleSlot;

/// `ncclUniqueId`, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Handle = usize;
type Ptr = usize;

macro_rules! define_hooks {
    ($($function:ident($($argument:ident: $type:ty),*) |$real:pat_param, $forward:ident| $body:expr;)*) => {
        pub static HOOKS: &[&Hook] = &[$(&$function::HOOK),*];

        $(
            #[allow(non_snake_case, reason = "this is NCCL's name")]
            mod $function {
                use super::*;

                hook!($function($($argument: $type),*) -> NcclResult; |$real, $forward| $body);
                trampoline!($function, route, HOOK);

                extern "C" fn route(_: usize, _: usize, caller: usize) -> Route {
                    linked::route(&HOOK, caller, true)
                }
            }
        )*
    };
}

define_hooks! {
    ncclGroupStart() |_, forward| calls::group_start(forward);
    ncclGroupEnd() |_, forward| calls::group_end(true, forward);
    ncclGroupSimulateEnd(info: Ptr) |_, forward| calls::group_end(false, forward);

    ncclCommInitRank(out: HandleSlot, nranks: c_int, id: UniqueId, rank: c_int) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::from_id(&id.0, Shape::new(nranks, rank)))
    };
    ncclCommInitRankConfig(out: HandleSlot, nranks: c_int, id: UniqueId, rank: c_int, config: Ptr) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::from_id(&id.0, Shape::new(nranks, rank)))
    };
    ncclCommInitRankScalable(out: HandleSlot, nranks: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId, config: Ptr)
    |real, forward| {
        // SAFETY: NCCL is about to read the same list, unless it refuses it as null or empty.
        let first = if id_count > 0 { unsafe { ids.as_ref() } } else { None };
        communicators::create(out, real, forward, CommOrigin::from_id(first.map_or(&[], |id| &id.0), Shape::new(nranks, rank)))
    };
    ncclCommInitAll(out: HandleSlot, count: c_int, devices: *const c_int) |real, forward| {
        // SAFETY: the closure runs only after NCCL has accepted the list, with an index below `count`.
        let device = |index: usize| if devices.is_null() { index as c_int } else { unsafe { *devices.add(index) } };
        communicators::create_all(out, count, real, forward, device)
    };
    ncclCommSplit(parent: Handle, color: c_int, key: c_int, out: HandleSlot, config: Ptr) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::Child { parent, color })
    };
    ncclCommShrink(parent: Handle, excluded: Ptr, count: c_int, out: HandleSlot, config: Ptr, flags: c_int) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::Child { parent, color: 0 })
    };
    ncclCommGrow(parent: Handle, nranks: c_int, id: Ptr, rank: c_int, out: HandleSlot, config: Ptr) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::Grown { parent, nranks, rank })
    };

    ncclCommDestroy(handle: Handle) |_, forward| communicators::end(handle, forward);
    ncclCommAbort(handle: Handle) |_, forward| communicators::end(handle, forward);
}
