//! The hooks for NCCL's group calls, for every way to make or end a communicator, and for the other calls that manage
//! one and can block.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;

use rangeshim_protocol::journal::CommCall;

use super::linked;
use crate::cuda::nccl::{NcclResult, Shape};
use crate::loader::{Hook, Route, hook, trampoline};
use crate::sources::calls::{self, GroupEnd};
use crate::sources::comm_calls;
use crate::sources::communicators::{self, CommConfig, CommOrigin};
use crate::state::pending_comms::HandleSlot;
use crate::state::shared_queue::Shares;

/// `ncclUniqueId`, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`, up to the fields that NCCL 2.27 added.
#[repr(C)]
struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    others: [usize; 3],
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
    collnet_and_cta_policy: [c_int; 2],
    shrink_share: c_int,
}

/// The `ncclConfig_t *` that the job has passed to NCCL, which may be null. Only hooks make this type, from the job's
/// own argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct ConfigPointer(*const NcclConfig);

impl ConfigPointer {
    /// Returns what we use of the job's `ncclConfig_t`, or `None` if the job passed null. The name is read only if the
    /// structure is from a version of NCCL that has one.
    fn read(self) -> Option<CommConfig> {
        // `NCCL_CONFIG_INITIALIZER` writes this number and NCCL's version. The field `name` came with 2.27.0.
        const MAGIC: u32 = 0xcafe_beef;
        const NAMED_SINCE: u32 = 22_700;
        let config = Some(self.0).filter(|config| !config.is_null())?;
        // SAFETY: the job has passed this pointer to NCCL, which is about to read the same structure, up to its `size`,
        // and its `name` as a C string.
        let name = unsafe {
            let has_name = (*config).size >= offset_of!(NcclConfig, collnet_and_cta_policy)
                && (*config).magic == MAGIC
                && (*config).version >= NAMED_SINCE;
            (has_name && !(*config).name.is_null()).then(|| CStr::from_ptr((*config).name))
        };
        let name = name.filter(|name| !name.is_empty()).map(|name| name.to_string_lossy().into_owned());
        let is_on = |offset: usize| {
            // SAFETY: as above, the structure can be read up to its `size`, and `offset` is that of an `int` in it.
            unsafe {
                let has_field = (*config).size >= offset + size_of::<c_int>() && (*config).magic == MAGIC;
                has_field && config.byte_add(offset).cast::<c_int>().read() == 1
            }
        };
        let shares = Shares {
            with_splits: is_on(offset_of!(NcclConfig, split_share)),
            with_shrinks: is_on(offset_of!(NcclConfig, shrink_share)),
        };
        Some(CommConfig { name, shares })
    }
}

type Handle = usize;
type Ptr = usize;

/// Defines a module for each listed NCCL function, with our hook for it and an exported symbol of its name. The export
/// uses the caller's address to find which loaded copy of NCCL must get the call.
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
                    linked::route(&HOOK, caller, linked::Shortcut::ForFirstCaller)
                }
            }
        )*
    };
}

define_hooks! {
    ncclGroupStart() |_, forward| calls::group_start(forward);
    ncclGroupEnd() |_, forward| calls::group_end(GroupEnd::Launch, forward);
    ncclGroupSimulateEnd(info: Ptr) |_, forward| calls::group_end(GroupEnd::Simulate, forward);

    ncclCommInitRank(out: HandleSlot, nranks: c_int, id: UniqueId, rank: c_int) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::from_id(&id.0, Shape::new(nranks, rank)), None)
    };
    ncclCommInitRankConfig(out: HandleSlot, nranks: c_int, id: UniqueId, rank: c_int, config: ConfigPointer) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::from_id(&id.0, Shape::new(nranks, rank)), config.read())
    };
    ncclCommInitRankScalable(out: HandleSlot, nranks: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId, config: ConfigPointer)
    |real, forward| {
        // SAFETY: the job has passed `ids` to NCCL, which reads it too. We read it only if it is not null or empty.
        let first = if id_count > 0 { unsafe { ids.as_ref() } } else { None };
        let origin = CommOrigin::from_id(first.map_or(&[], |id| &id.0), Shape::new(nranks, rank));
        communicators::create(out, real, forward, origin, config.read())
    };
    ncclCommInitAll(out: HandleSlot, count: c_int, devices: *const c_int) |real, forward| {
        // SAFETY: the closure runs only after NCCL has accepted the array `devices`, and with an index below `count`.
        let device = |index: usize| if devices.is_null() { index as c_int } else { unsafe { *devices.add(index) } };
        communicators::create_all(out, count, real, forward, device)
    };
    ncclCommSplit(parent: Handle, color: c_int, key: c_int, out: HandleSlot, config: ConfigPointer) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::Split { parent, color }, config.read())
    };
    ncclCommShrink(parent: Handle, excluded: *const c_int, count: c_int, out: HandleSlot, config: ConfigPointer, flags: c_int) |real, forward| {
        let is_list = !excluded.is_null() && count > 0;
        // SAFETY: the job has passed `excluded` to NCCL as an array of `count` ranks, and it is not null or empty.
        let excluded = if is_list { unsafe { std::slice::from_raw_parts(excluded, count as usize) }.to_vec() } else { Vec::new() };
        const SHRINK_ABORT: c_int = 1;
        let origin = CommOrigin::Shrunk { parent, excluded: &excluded, aborts_parent: flags & SHRINK_ABORT != 0 };
        communicators::create(out, real, forward, origin, config.read())
    };
    ncclCommGrow(parent: Handle, nranks: c_int, id: Ptr, rank: c_int, out: HandleSlot, config: ConfigPointer) |real, forward| {
        communicators::create(out, real, forward, CommOrigin::Grown { parent, nranks, rank }, config.read())
    };

    ncclCommWindowRegister(handle: Handle, buffer: Ptr, size: usize, window: Ptr, flags: c_int) |_, forward| {
        comm_calls::handle(CommCall::WindowRegister, handle, forward)
    };
    ncclCommWindowDeregister(handle: Handle, window: Ptr) |_, forward| comm_calls::handle(CommCall::WindowDeregister, handle, forward);
    ncclDevCommCreate(handle: Handle, needs: Ptr, out: Ptr) |_, forward| comm_calls::handle(CommCall::DevCommCreate, handle, forward);
    ncclCommSuspend(handle: Handle, flags: c_int) |_, forward| comm_calls::handle(CommCall::Suspend, handle, forward);
    ncclCommResume(handle: Handle) |_, forward| comm_calls::handle(CommCall::Resume, handle, forward);
    ncclCommRevoke(handle: Handle, flags: c_int) |_, forward| comm_calls::handle(CommCall::Revoke, handle, forward);
    ncclCommFinalize(handle: Handle) |_, forward| comm_calls::handle(CommCall::Finalize, handle, forward);

    ncclCommDestroy(handle: Handle) |_, forward| communicators::end(CommCall::Destroy, handle, forward);
    ncclCommAbort(handle: Handle) |_, forward| communicators::end(CommCall::Abort, handle, forward);
}
