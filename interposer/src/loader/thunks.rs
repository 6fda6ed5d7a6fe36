//! Wrappers for function pointers that a lookup hands out.
//!
//! One saved pointer per name is not enough. A profiler may export `cuLaunchKernel` and find the
//! real one through our `dlsym`, which would make a cycle, and a process may hold two copies of
//! NCCL. So each hook has several thunks, and each thunk is bound to one real function for good.

use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::{Shortcuts, scope};
use crate::base::log::warn_once;

/// Real functions that one hook can stand in for.
pub const THUNKS: usize = 8;

/// The `busy` of a hook that looks at every call.
pub static ALWAYS: AtomicUsize = AtomicUsize::new(1);

/// A function that we stand in for.
#[repr(C)]
pub struct Hook {
    /// First, where the exports look for it.
    pub shortcuts: Shortcuts,
    pub name: &'static CStr,
    /// While this is 0, calls only need forwarding.
    busy: &'static AtomicUsize,
    reals: [AtomicUsize; THUNKS],
    thunks: fn() -> [*const (); THUNKS],
}

impl Hook {
    pub const BUSY_OFFSET: usize = offset_of!(Hook, busy);

    pub const fn real_offset(index: usize) -> usize {
        offset_of!(Hook, reals) + index * size_of::<AtomicUsize>()
    }

    pub const fn new(
        name_with_nul: &'static str,
        busy: &'static AtomicUsize,
        thunks: fn() -> [*const (); THUNKS],
    ) -> Hook {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!("no final NUL") };
        Hook { shortcuts: Shortcuts::new(), name, busy, reals: [const { AtomicUsize::new(0) }; THUNKS], thunks }
    }

    /// The function that thunk `index` forwards to.
    #[inline]
    pub fn real(&self, index: usize) -> usize {
        self.reals[index].load(Acquire)
    }

    /// A function that runs this hook and forwards to `real`.
    pub fn wrap(&self, real: usize) -> usize {
        if real == 0 || scope::is_ours(real) {
            return real;
        }
        for (slot, thunk) in self.reals.iter().zip((self.thunks)()) {
            if slot.compare_exchange(0, real, AcqRel, Acquire).map_or_else(|bound| bound == real, |_| true) {
                return thunk as usize;
            }
        }
        warn_once!("more than {THUNKS} functions are called {:?}; calls to the later ones are not seen", self.name);
        real
    }
}

/// Defines, in the current module, `HOOK` for the C function `$name`, whose `$result` wraps a C `int`.
/// Its thunks run `$body`, where
/// `$real` is the real function's address, and `$forward` is a closure that calls it with the
/// arguments unchanged. While the word `$busy` is 0, they jump straight to the real function.
///
/// With `exported(|$hook, $call| $find)` the function is also exported. Until the hook has a shortcut
/// for all callers, `$find` must find a thunk and pass it to `$call`.
macro_rules! hook {
    (
        $name:ident($($argument:ident: $type:ty),*) -> $result:ty;
        $(busy($busy:expr))? $(exported(|$hook:ident, $call:ident| $find:expr))?
        |$real:pat_param, $forward:ident| $body:expr
    ) => {
        pub static HOOK: $crate::loader::Hook = $crate::loader::Hook::new(
            concat!(stringify!($name), "\0"),
            [$($busy,)? &$crate::loader::ALWAYS][0],
            || [thunk::<0> as _, thunk::<1> as _, thunk::<2> as _, thunk::<3> as _,
                thunk::<4> as _, thunk::<5> as _, thunk::<6> as _, thunk::<7> as _],
        );

        /// # Safety
        /// `target` must be a function with this signature, and the arguments must be valid for it.
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "the C function has them")]
        unsafe fn call(target: usize, $($argument: $type),*) -> $result {
            type Target = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: this function's caller vouches for the address and for the arguments.
            unsafe { std::mem::transmute::<usize, Target>(target)($($argument),*) }
        }

        /// It is handed out only once its slot holds a function of this name.
        #[unsafe(naked)]
        unsafe extern "C" fn thunk<const INDEX: usize>() {
            $crate::loader::stubs::thunk_stub!(HOOK, INDEX, attend::<INDEX>)
        }

        unsafe extern "C-unwind" fn attend<const INDEX: usize>($($argument: $type),*) -> $result {
            let real = HOOK.real(INDEX);
            // SAFETY: only its thunk leads here, so `real` has this name, and the arguments are the job's own.
            let $forward = move || unsafe { call(real, $($argument),*) };
            let $real = real;
            $body
        }

        $crate::loader::hook!(@export $name($($argument: $type),*) -> $result; $(|$hook, $call| $find)?);
    };
    (@export $name:ident $signature:tt -> $result:ty;) => {};
    (@export $name:ident($($argument:ident: $type:ty),*) -> $result:ty; |$hook:ident, $call:ident| $find:expr) => {
        #[unsafe(naked)]
        #[unsafe(export_name = stringify!($name))]
        unsafe extern "C" fn exported() {
            $crate::loader::stubs::export_stub!(HOOK, find_and_call)
        }

        unsafe extern "C-unwind" fn find_and_call($($argument: $type),*) -> $result {
            // SAFETY: it is given only what `HOOK.wrap` has returned, and the arguments are the job's own.
            let ($hook, $call) = (&HOOK, move |thunk| unsafe { call(thunk, $($argument),*) });
            $find
        }
    };
}
pub(crate) use hook;
