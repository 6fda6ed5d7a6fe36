//! The record of one hooked function, and of the thunks that `dlsym` and `cuGetProcAddress` hand out in its place. A
//! thunk is an entry point that runs the hook and then forwards to one real function.
//!
//! One saved pointer per name is not enough. A profiler may export `cuLaunchKernel` and find the
//! real one through our `dlsym`, which would make a cycle, and a process may hold two copies of
//! NCCL. So each hook has several thunks, and each thunk is bound to one real function for good.

use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::scope;
use super::shortcuts::Shortcuts;
use crate::base::log::warn_once;

/// How many thunks each hook has, and so to how many different real functions of one name it can forward.
pub const THUNKS: usize = 8;

/// A switch that is never 0, for the hooks that must look at every call.
pub static ALWAYS_BUSY: AtomicUsize = AtomicUsize::new(1);

/// A function of NCCL, CUDA or CUPTI that this library intercepts.
#[repr(C)]
pub struct Hook {
    /// Where the hook's export sends calls without a lookup. This must be the first field: the exports' assembly
    /// expects it there.
    pub shortcuts: Shortcuts,
    pub name: &'static CStr,
    /// The switch that the thunks read. While it is 0, they jump straight to the real function.
    busy: &'static AtomicUsize,
    /// The address of the real function to which each thunk is bound, or 0 for a thunk that is still free.
    reals: [AtomicUsize; THUNKS],
    thunks: fn() -> [*const (); THUNKS],
}

impl Hook {
    pub const BUSY_OFFSET: usize = offset_of!(Hook, busy);

    pub const fn real_offset(index: usize) -> usize {
        offset_of!(Hook, reals) + index * size_of::<AtomicUsize>()
    }

    /// Makes the hook for the C function with this name, with no thunk bound yet. `thunks` lists the thunks' addresses.
    pub const fn new(
        name_with_nul: &'static str,
        busy: &'static AtomicUsize,
        thunks: fn() -> [*const (); THUNKS],
    ) -> Hook {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!("no final NUL") };
        Hook { shortcuts: Shortcuts::new(), name, busy, reals: [const { AtomicUsize::new(0) }; THUNKS], thunks }
    }

    /// Returns the address of the real function to which thunk `index` forwards.
    #[inline]
    pub fn real(&self, index: usize) -> usize {
        self.reals[index].load(Acquire)
    }

    /// Returns the address of a thunk that runs this hook and forwards to the function at `real`. Returns `real` itself
    /// if that is null or already ours, or if all thunks are bound to other functions.
    pub fn wrap(&self, real: usize) -> usize {
        if real == 0 || scope::is_ours(real) {
            return real;
        }
        for (slot, thunk) in self.reals.iter().zip((self.thunks)()) {
            let forwards_to_real = match slot.compare_exchange(0, real, AcqRel, Acquire) {
                Ok(_) => true,
                Err(bound_earlier) => bound_earlier == real,
            };
            if forwards_to_real {
                return thunk as usize;
            }
        }
        warn_once!("more than {THUNKS} functions are called {:?}; calls to the later ones are not seen", self.name);
        real
    }
}
