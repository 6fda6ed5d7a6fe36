//! Tells whether all communicators come from one loaded copy of libnccl. They nearly always do, and the NCCL functions
//! that we export can then forward to that copy without looking at the communicator of each call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::loader;

#[derive(Default)]
pub struct NcclCopies {
    /// The address at which the first copy of libnccl to make a communicator is loaded.
    first: Mutex<Option<usize>>,
    /// Whether a second loaded copy of libnccl has made a communicator. It is written only under the lock of `first`.
    several: AtomicBool,
}

impl NcclCopies {
    /// Notes that the copy of libnccl that is loaded at the address `start` has made a communicator. This must be
    /// called before the job has the communicator's handle.
    pub fn meet(&self, start: usize) {
        let mut first = self.first.lock();
        // Our exported NCCL functions cache a direct jump into the first loaded copy of libnccl. When a second copy
        // makes its first communicator, clear those caches, so that each call goes to its own communicator's copy.
        if *first.get_or_insert(start) != start && !self.several.swap(true, Relaxed) {
            loader::close_shortcuts();
        }
    }

    /// Runs `open`, unless a second copy of libnccl has made a communicator or may be making one now. `open` lets an
    /// NCCL function that we export forward to the first copy without looking up each call's communicator.
    pub fn if_only_one(&self, open: impl FnOnce()) {
        // Check for a second copy of libnccl (`several`) once without the lock, and again under the lock that guards
        // its writes. No second copy can then be noted while `open` caches a direct jump into the first copy. A thread
        // that notes one afterwards clears that cache.
        if !self.several.load(Relaxed)
            && let Some(_turn) = self.first.try_lock()
            && !self.several.load(Relaxed)
        {
            open();
        }
    }
}
