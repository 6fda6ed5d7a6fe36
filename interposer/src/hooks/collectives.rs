//! The hooks for NCCL calls that enqueue work, generated from the table in the protocol crate.

use std::ffi::c_int;

use rangeshim_protocol::{Dtype, Op, Reduction};

use super::linked;
use crate::base::guard;
use crate::cuda::driver::Stream;
use crate::cuda::nccl::{EntryPoint, NcclResult};
use crate::loader::{Hook, Route, hook, trampoline};
use crate::sources::calls::{self, CallArguments};
use crate::sources::{comm_calls, communicators};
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

                /// Gathers the C arguments of this NCCL function into a `CallArguments`, which has the same form for
                /// every operation.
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
                        // SAFETY: each of these paths needs `HOOK.real(INDEX)` to be the address of a real NCCL
                        // function. It is, because this code is reached only through the hook's entry point number
                        // `INDEX`, which is handed out after that address is stored. The arguments are the job's own.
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
                    // SAFETY: this function's caller guarantees that `HOOK.real(INDEX)` is the address of the real NCCL
                    // function, and that the arguments are valid for it.
                    let forward = || unsafe { call(HOOK.real(INDEX), $($argument),*) };
                    let request = request($($argument),*);
                    // Try a fast path, which records the call in full or only counts it, and forwards it to NCCL. The
                    // result is `None`, and NCCL has not been called, if the call needs more than that.
                    let result = if DETAILED { calls::forward_journaled(request, forward) } else { calls::forward_counting_op(request, forward) };
                    // SAFETY: this function's caller guarantees that `HOOK.real(INDEX)` is the address of the real NCCL
                    // function, and that the arguments are valid for it.
                    result.unwrap_or_else(|| unsafe { grouped_fast_path::<INDEX>($($argument),*) })
                }

                /// Handles a call that is inside an NCCL group and matches no selector, and passes any other call on to
                /// `general_path`.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                unsafe extern "C-unwind" fn grouped_fast_path<const INDEX: usize>($($argument: $type),*) -> NcclResult {
                    // SAFETY: this function's caller guarantees that `HOOK.real(INDEX)` is the address of the real NCCL
                    // function, and that the arguments are valid for it.
                    let forward = || unsafe { call(HOOK.real(INDEX), $($argument),*) };
                    // `forward_grouped` records a call that is inside an NCCL group, and forwards it to NCCL. It does
                    // neither and returns `None` for any call that needs more, such as one that a selector may match.
                    let result = calls::forward_grouped(request($($argument),*), forward);
                    // SAFETY: this function's caller guarantees that `HOOK.real(INDEX)` is the address of the real NCCL
                    // function, and that the arguments are valid for it.
                    result.unwrap_or_else(|| unsafe { general_path::<INDEX>($($argument),*) })
                }

                /// Handles any call, including one that a selector may match.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                unsafe extern "C-unwind" fn general_path<const INDEX: usize>($($argument: $type),*) -> NcclResult {
                    let real = HOOK.real(INDEX);
                    // SAFETY: this function's caller guarantees that `HOOK.real(INDEX)` is the address of the real NCCL
                    // function, and that the arguments are valid for it.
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

    hook!(ncclCommGetAsyncError(handle: usize, state: *const NcclResult) -> NcclResult; |_, forward| {
        let result = nonblocking::poll(forward);
        if result == NcclResult::SUCCESS {
            // SAFETY: NCCL returns success only after it has written the communicator's state through `state`.
            let state = unsafe { state.read() };
            if state == NcclResult::REMOTE_ERROR {
                communicators::note_lost_peer();
            }
            comm_calls::note_poll(handle, state);
        }
        result
    });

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
        // For speed, make NCCL's own later calls of `ncclCommGetAsyncError` bypass our hook. That is not done if the
        // job has a non-blocking communicator, whose polls we must see. Nor is it done if our exported function already
        // has a cached jump for some calling library, since it has room for only one.
        if is_called_by_nccl && !HOOK.shortcuts.has_caller() && !nonblocking::is_expected() {
            // NCCL's own polls may bypass our hook only while this communicator lives and the job has no non-blocking
            // one. `open_for` checks this after caching the bypass, in case another thread has just changed either.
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
    // If we have no record of the communicator, we cannot tell which copy of NCCL made it. Forward the call to the copy
    // that the dynamic linker would have chosen.
    let Some(comm) = comm::find(handle) else { return linked::thunk(hook, linked::UNKNOWN_CALLER) };
    // Get our hook's entry point that forwards to this communicator's copy of NCCL. The communicator caches one for
    // each NCCL function, so the search in the closure runs only at that function's first call.
    let thunk = comm.target(entry_point, || linked::thunk(hook, comm.nccl_address))?;
    comm.rank.process.nccl_copies.if_only_one(|| hook.shortcuts.open_for_all(thunk));
    Some(thunk)
}
