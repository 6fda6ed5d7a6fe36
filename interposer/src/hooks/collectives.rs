//! The hooks for NCCL calls that enqueue work, generated from the table in the protocol crate.

use std::ffi::c_int;

use rangeshim_protocol::{Dtype, Op};

use super::linked;
use crate::calls::{self, Request};
use crate::driver::Stream;
use crate::loader::{Hook, Route, hook, trampoline};
use crate::{comm, guard};

/// Puts one argument into the description of its call.
trait Argument: Copy {
    fn describe(self, request: &mut Request);
}

/// The argument types of the table. Enums stay integers, because a newer NCCL has more values.
macro_rules! arguments {
    ($($name:ident($type:ty) |$value:pat_param, $request:pat_param| $describe:expr;)*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($type);

        impl Argument for $name {
            #[inline(always)]
            fn describe(self, $request: &mut Request) {
                let $value = self.0;
                $describe
            }
        }
    )*};
}

arguments! {
    Ptr(usize) |_, _| ();
    Int(c_int) |_, _| ();
    Count(usize) |count, request| request.count = count as u64;
    Type(c_int) |code, request| request.dtype = Dtype::from_nccl(code);
    Peer(c_int) |peer, request| request.peer = peer.try_into().ok();
    Handle(usize) |handle, request| request.handle = handle;
    Queue(usize) |stream, request| request.stream = Stream(stream);
}

macro_rules! define_hooks {
    ($($op:ident $_name:literal $_size:ident $_partner:ident {
        $($function:ident($($argument:ident: $type:ident),*))*
    })*) => {
        #[allow(non_camel_case_types, clippy::enum_variant_names, reason = "these are NCCL's names")]
        enum EntryPoint { $($($function,)*)* ncclCommGetAsyncError }

        pub const ENTRY_POINTS: usize = EntryPoint::ncclCommGetAsyncError as usize + 1;
        pub static HOOKS: &[&Hook] = &[$($(&$function::HOOK,)*)* &async_error::HOOK];

        $($(
            #[allow(non_snake_case, reason = "this is NCCL's name")]
            mod $function {
                use super::*;

                #[inline(always)]
                #[allow(clippy::too_many_arguments, reason = "the C function has them")]
                fn request($($argument: $type),*) -> Request {
                    let mut request = Request::new(Op::$op);
                    $($argument.describe(&mut request);)*
                    request
                }

                hook!($function($($argument: $type),*) |real, forward| {
                    calls::enqueue(request($($argument),*), real, forward)
                });

                #[unsafe(export_name = stringify!($function))]
                unsafe extern "C-unwind" fn exported($($argument: $type),*) -> c_int {
                    match real_for(&HOOK, EntryPoint::$function, request($($argument),*).handle) {
                        // SAFETY: `real` has this name, and the arguments are the job's own.
                        Some(real) => unsafe { run(real, $($argument),*) },
                        None => linked::NCCL_MISSING,
                    }
                }
            }
        )*)*
    };
}

rangeshim_protocol::nccl_operations!(define_hooks);

/// NCCL calls this itself for every operation, and also on a communicator that is not in our table
/// yet, or no longer. Only the caller then tells which copy of NCCL is meant.
mod async_error {
    use super::*;

    hook!(ncclCommGetAsyncError(handle: usize, state: usize) |_, forward| crate::nonblocking::poll(forward));

    trampoline!(ncclCommGetAsyncError, route);

    extern "C" fn route(handle: usize, _: usize, caller: usize) -> Route {
        let thunk = |comm: &comm::Comm| {
            let find = || linked::real(&HOOK, comm.home).and_then(|real| guard::contain(|| HOOK.wrap(real)));
            comm.target(EntryPoint::ncclCommGetAsyncError as usize, find)
        };
        comm::find(handle).and_then(thunk).map_or_else(|| linked::route(&HOOK, caller), Route::jump)
    }
}

/// A linked call goes to the copy of NCCL that made its communicator.
#[inline(always)]
fn real_for(hook: &Hook, entry_point: EntryPoint, handle: usize) -> Option<usize> {
    match comm::find(handle) {
        Some(comm) => comm.target(entry_point as usize, || linked::real(hook, comm.home)),
        None => linked::real(hook, 0),
    }
}
