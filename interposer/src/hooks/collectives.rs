//! The hooks for NCCL calls that enqueue work, generated from the table in the protocol crate.

use std::ffi::c_int;

use rangeshim_protocol::{Dtype, Op, Reduction};

use super::linked;
use crate::base::guard;
use crate::cuda::driver::Stream;
use crate::cuda::nccl::{EntryPoint, NcclResult};
use crate::loader::{Hook, Route, hook, trampoline};
use crate::sources::calls::{self, CallArguments};
use crate::state::{comm, plan};
use crate::sync::nonblocking;

/// An argument of an NCCL call, which knows which field of [`CallArguments`] it fills.
trait Argument: Copy {
    fn describe(self, request: &mut CallArguments);
}

/// Defines a wrapper for each type of argument that the table of NCCL calls names, with the code that stores it in
/// [`CallArguments`]. NCCL's enums stay integers, because a newer NCCL may have values that a Rust enum would lack.
macro_rules! arguments {
    ($($name:ident($type:ty) |$value:pat_param, $request:pat_param| $describe:expr;)*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($type);

        impl Argument for $name {
            #[inline(always)]
            fn describe(self, $request: &mut CallArguments) {
                let $value = self.0;
                $describe
            }
        }
    )*};
}

arguments! {
    Ptr(usize) |_, _| ();
    Int(c_int) |_, _| ();
    Operator(c_int) |code, request| request.reduction = Some(Reduction::from_nccl(code));
    Count(usize) |count, request| request.count = count as u64;
    Type(c_int) |code, request| request.dtype = Dtype::from_nccl(code);
    Peer(c_int) |peer, request| request.peer = peer.try_into().ok();
    Handle(usize) |handle, request| request.handle = handle;
    Queue(usize) |stream, request| request.stream = Stream(stream);
}

/// Defines a module for each function in the table of NCCL calls, with its hook and its export. A call tries
/// `fast_path`, then `grouped_fast_path`, and then `general_path`, which can handle any call.
macro_rules! define_hooks {
    ($($op:ident $_name:literal $_size:ident $_partner:ident {
        $($function:ident($($argument:ident: $type:ident),*))*
    })*) => {
        pub static HOOKS: &[&Hook] = &[$($(&$function::HOOK,)*)* &async_error::HOOK];

        $($(
            #[allow(non_snake_case, reason = "this is NCCL's name")]
            mod $function {
                use super::*;

                #[inline(always)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                fn request($($argument: $type),*) -> CallArguments {
                    let mut request = CallArguments::new(Op::$op);
                    $($argument.describe(&mut request);)*
                    request
                }

                hook!($function($($argument: $type),*) -> NcclResult;
                    busy(calls::busy_switch(Op::$op))
                    exported(|hook, call| {
                        let handle = request($($argument),*).handle;
                        thunk_for(hook, EntryPoint::$function, handle).map_or(linked::NCCL_MISSING, call)
                    })
                    |_, _forward| {
                        // SAFETY: only the hook's entry point (thunk) number `INDEX` leads here, so that thunk is bound
                        // to a real NCCL function. The arguments are the job's own.
                        unsafe {
                            // Try a fast path first. `INDEX` says which loaded copy of NCCL gets the call, and only the
                            // first two copies get fast paths. More are seldom loaded, and fast paths for them would
                            // double this library's size.
                            match (INDEX, plan::likely_needs_full_record(Op::$op)) {
                                (0, true) => fast_path::<0, true>($($argument),*),
                                (0, false) => fast_path::<0, false>($($argument),*),
                                (1, true) => fast_path::<1, true>($($argument),*),
                                (1, false) => fast_path::<1, false>($($argument),*),
                                _ => general_path::<INDEX>($($argument),*),
                            }
                        }
                    }
                );

                /// Handles an ungrouped NCCL call that no selector matches, and passes any other call to
                /// `grouped_fast_path`. `DETAILED` says whether the call is recorded in full in the rank's journal, or
                /// only counted by its kind of operation. The two cases are compiled separately, so that mere counting
                /// does not pay to save the registers that full recording needs.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                unsafe extern "C-unwind" fn fast_path<const INDEX: usize, const DETAILED: bool>($($argument: $type),*) -> NcclResult {
                    // SAFETY: our caller vouches that `HOOK.real(INDEX)` is the real function, and for the arguments.
                    let forward = || unsafe { call(HOOK.real(INDEX), $($argument),*) };
                    let request = request($($argument),*);
                    // Either function returns `None`, without calling `forward`, if the call is not one that it can
                    // handle.
                    let result = if DETAILED { calls::forward_journaled(request, forward) } else { calls::forward_counting_op(request, forward) };
                    // SAFETY: our caller vouches that `HOOK.real(INDEX)` is the real function, and for the arguments.
                    result.unwrap_or_else(|| unsafe { grouped_fast_path::<INDEX>($($argument),*) })
                }

                /// Handles a call that is inside an NCCL group and matches no selector, and passes any other call on to
                /// `general_path`.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                unsafe extern "C-unwind" fn grouped_fast_path<const INDEX: usize>($($argument: $type),*) -> NcclResult {
                    // SAFETY: our caller vouches that `HOOK.real(INDEX)` is the real function, and for the arguments.
                    let forward = || unsafe { call(HOOK.real(INDEX), $($argument),*) };
                    // Record the grouped call and forward it to NCCL. The result is `None`, and neither is done, if the
                    // call needs the general path.
                    let result = calls::forward_grouped(request($($argument),*), forward);
                    // SAFETY: our caller vouches that `HOOK.real(INDEX)` is the real function, and for the arguments.
                    result.unwrap_or_else(|| unsafe { general_path::<INDEX>($($argument),*) })
                }

                /// Handles any call, including one that a selector may match.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                unsafe extern "C-unwind" fn general_path<const INDEX: usize>($($argument: $type),*) -> NcclResult {
                    let real = HOOK.real(INDEX);
                    // SAFETY: our caller vouches that `HOOK.real(INDEX)` is the real function, and for the arguments.
                    calls::enqueue(request($($argument),*), real, &mut || unsafe { call(real, $($argument),*) })
                }
            }
        )*)*
    };
}

rangeshim_protocol::nccl_operations!(define_hooks);

/// The hook for `ncclCommGetAsyncError`. NCCL calls that function itself for every operation, and also on communicators
/// that we have not yet recorded, or have already forgotten. For those, only the return address tells which loaded copy
/// of NCCL must get the call.
mod async_error {
    use super::*;

    hook!(ncclCommGetAsyncError(handle: usize, state: usize) -> NcclResult; |_, forward| nonblocking::poll(forward));

    trampoline!(ncclCommGetAsyncError, route, HOOK);

    /// Decides where a call to our exported `ncclCommGetAsyncError` goes, given its communicator `handle` and its
    /// return address `caller`. The call goes to our hook, which must see the job's polls of non-blocking
    /// communicators. But NCCL also calls the function itself in every operation. For speed, NCCL's own later calls are
    /// made to skip the hook, for as long as the job shows no sign of a non-blocking communicator.
    extern "C" fn route(handle: usize, _: usize, caller: usize) -> Route {
        // For a communicator that we do not know, only the return address `caller` tells which copy of NCCL is meant.
        let Some(comm) = comm::find(handle) else { return linked::route(&HOOK, caller, linked::Shortcut::Never) };
        // `comm.copy` is the address range of the libnccl that made the communicator.
        let is_called_by_nccl = comm.copy.contains(&caller);
        // Make NCCL's own later calls of `ncclCommGetAsyncError` jump straight to the real function. This is not done
        // if the job has a non-blocking communicator, or if the export already has such a jump, since it has room for
        // only one calling library.
        if is_called_by_nccl && !HOOK.shortcuts.has_caller() && !nonblocking::is_expected() {
            // The direct jump to NCCL is valid only while the communicator lives and the job has no non-blocking one.
            // This is checked after the jump is stored, in case another thread has just changed either.
            let holds = || comm::find(handle).is_some() && !nonblocking::is_expected();
            if let Some(real) = linked::real(&HOOK, comm.nccl_address) {
                guard::contain(|| HOOK.shortcuts.open_for(comm.copy.clone(), real, holds));
            }
        }
        // Jump to the entry point of our hook that forwards to this communicator's copy of libnccl. The communicator
        // caches that address. If no library has the real function, the caller gets an error code.
        let thunk = comm.target(EntryPoint::ncclCommGetAsyncError, || linked::thunk(&HOOK, comm.nccl_address));
        thunk.map_or(Route::answer(linked::NCCL_MISSING.0 as usize), Route::jump)
    }
}

/// For a call to one of our exported NCCL functions, returns the hook's entry point (thunk) that forwards to the copy
/// of NCCL that made the communicator `handle`. If the process has only one copy, later calls to the export are set to
/// jump straight to that thunk.
fn thunk_for(hook: &'static Hook, entry_point: EntryPoint, handle: usize) -> Option<usize> {
    // A communicator that we do not know goes to the NCCL that the dynamic linker would have chosen.
    let Some(comm) = comm::find(handle) else { return linked::thunk(hook, linked::UNKNOWN_CALLER) };
    // The communicator caches our hook's entry point for each NCCL function, so the lookup in the closure runs only at
    // the function's first call.
    let thunk = comm.target(entry_point, || linked::thunk(hook, comm.nccl_address))?;
    comm.rank.process.nccl_copies.if_only_one(|| hook.shortcuts.open_for_all(thunk));
    Some(thunk)
}
