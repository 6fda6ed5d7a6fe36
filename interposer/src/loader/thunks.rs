//! Wrappers for function pointers that a lookup hands out.
//!
//! One saved pointer per name is not enough. A profiler may export `cuLaunchKernel` and find the
//! real one through our `dlsym`, which would make a cycle, and a process may hold two copies of
//! NCCL. So each hook has several thunks, and each thunk is bound to one real function for good.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::scope;
use crate::log::warn_once;

/// Real functions that one hook can stand in for.
pub const THUNKS: usize = 8;

/// A function that we stand in for.
pub struct Hook {
    pub name: &'static CStr,
    reals: [AtomicUsize; THUNKS],
    thunks: fn() -> [*const (); THUNKS],
}

impl Hook {
    pub const fn new(name_with_nul: &'static str, thunks: fn() -> [*const (); THUNKS]) -> Hook {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!("no final NUL") };
        Hook { name, reals: [const { AtomicUsize::new(0) }; THUNKS], thunks }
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

/// Defines, in the current module, the hook for the C function `$name`:
///
/// - `HOOK`, whose thunks run `$body`;
/// - `run(real, arguments…)`, for an export to do the same.
///
/// In `$body`, `$real` is the real function's address, and `$forward` is a closure that calls it
/// with the arguments unchanged.
macro_rules! hook {
    ($name:ident($($argument:ident: $type:ty),*) |$real:pat_param, $forward:ident| $body:expr) => {
        pub static HOOK: $crate::loader::Hook = $crate::loader::Hook::new(concat!(stringify!($name), "\0"), || {
            [thunk::<0> as _, thunk::<1> as _, thunk::<2> as _, thunk::<3> as _,
             thunk::<4> as _, thunk::<5> as _, thunk::<6> as _, thunk::<7> as _]
        });

        unsafe extern "C-unwind" fn thunk<const INDEX: usize>($($argument: $type),*) -> std::ffi::c_int {
            // SAFETY: a thunk is handed out only once its slot holds a function of this name.
            unsafe { run(HOOK.real(INDEX), $($argument),*) }
        }

        /// # Safety
        /// `real` must be a function with this signature, and the arguments must be valid for it.
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "the C function has them")]
        unsafe fn run(real: usize, $($argument: $type),*) -> std::ffi::c_int {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> std::ffi::c_int;
            // SAFETY: this function's caller vouches for the address and for the arguments.
            let $forward = move || unsafe { std::mem::transmute::<usize, Real>(real)($($argument),*) };
            let $real = real;
            $body
        }
    };
}
pub(crate) use hook;
