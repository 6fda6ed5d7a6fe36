//! The record of one hooked function, and of the thunks that `dlsym` and `cuGetProcAddress` hand out in its place. A
//! thunk is an entry point that runs the hook and then forwards to one real function.
//!
//! Saving one pointer to the real function per name is not enough, for two reasons. A process may hold two copies of
//! NCCL. And a profiler may export its own `cuLaunchKernel` and find the driver's through our `dlsym`; with one
//! pointer, our hook and the profiler would then call each other for ever. So each hook has several thunks, and each
//! thunk is bound to one real function for good.

use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::scope;
use super::shortcuts::Shortcuts;
use crate::base::log::warn_once;

/// How many entry points (thunks) each hook has. Each forwards to one real function, so this many different functions
/// of one name can be hooked, as in several copies of NCCL.
pub const THUNKS: usize = 8;

/// The value of `Hook::busy` for hooks that must look at every call. It is never 0, so their code is never bypassed.
pub static ALWAYS_BUSY: AtomicUsize = AtomicUsize::new(1);

/// A function of NCCL, CUDA, CUPTI, NVTX or PyTorch that this library intercepts.
#[repr(C)]
pub struct Hook {
    /// The cached targets to which the exported symbol of this name jumps without looking up the real function. This
    /// must be the first field: the exports' assembly expects it there.
    pub shortcuts: Shortcuts,
    pub name: &'static CStr,
    /// While this word is 0, the hook's entry points (thunks) skip our code and jump straight to the real function.
    busy: &'static AtomicUsize,
    /// For each of the hook's entry points (thunks), the address of the real function that it forwards to, or 0 if the
    /// thunk is still unused.
    reals: [AtomicUsize; THUNKS],
    thunks: fn() -> [*const (); THUNKS],
}

impl Hook {
    pub const BUSY_OFFSET: usize = offset_of!(Hook, busy);

    pub const fn real_offset(index: usize) -> usize {
        offset_of!(Hook, reals) + index * size_of::<AtomicUsize>()
    }

    /// Makes the hook for the C function with this name. `thunks` lists the addresses of the hook's entry points, none
    /// of which is bound to a real function yet. While the word `busy` is 0, the entry points skip our code and jump
    /// straight to the real function.
    pub const fn new(
        name_with_nul: &'static str,
        busy: &'static AtomicUsize,
        thunks: fn() -> [*const (); THUNKS],
    ) -> Hook {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else { panic!("no final NUL") };
        Hook { shortcuts: Shortcuts::new(), name, busy, reals: [const { AtomicUsize::new(0) }; THUNKS], thunks }
    }

    /// Returns the address of the real function to which the hook's entry point (thunk) number `index` forwards.
    #[inline]
    pub fn real(&self, index: usize) -> usize {
        self.reals[index].load(Acquire)
    }

    /// Returns the address of an entry point (a thunk) that runs this hook and forwards to the function at `real`.
    /// Returns `real` itself if that is null or lies in this library, or if all thunks are bound to other functions.
    pub fn wrap(&self, real: usize) -> usize {
        if real == 0 || scope::is_ours(real) {
            return real;
        }
        self.thunk_for(real).unwrap_or(real)
    }

    /// Returns the thunk that runs this hook and forwards to the function at `real`, which may be one of our own.
    /// Returns `None` if all thunks are bound to other functions.
    pub fn thunk_for(&self, real: usize) -> Option<usize> {
        // Find an entry point (thunk) that already forwards to `real`, or else bind the first unused one to it,
        // permanently. `reals` has each thunk's target, or 0 if the thunk is unused. A hook has several thunks because
        // a process may have several functions of one name, as with two copies of NCCL.
        for (slot, thunk) in self.reals.iter().zip((self.thunks)()) {
            let forwards_to_real = match slot.compare_exchange(0, real, AcqRel, Acquire) {
                Ok(_) => true,
                Err(bound_earlier) => bound_earlier == real,
            };
            if forwards_to_real {
                return Some(thunk as usize);
            }
        }
        warn_once!("more than {THUNKS} functions are called {:?}; calls to the later ones are not seen", self.name);
        None
    }
}
