//! Wrappers for function pointers that a lookup hands out.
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

/// Real functions that one hook can stand in for.
pub const THUNKS: usize = 8;

/// The `busy` of a hook that looks at every call.
pub static ALWAYS_BUSY: AtomicUsize = AtomicUsize::new(1);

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
