//! Tells whether all communicators come from one loaded copy of libnccl. They nearly always do, and our exports can then
//! forward to that copy without looking at the communicator of each call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::loader;

#[derive(Default)]
pub struct NcclCopies {
    /// The address at which the first copy of libnccl to make a communicator is loaded.
    first: Mutex<Option<usize>>,
    /// Whether a second copy has made a communicator. It is written only under the lock of `first`.
    several: AtomicBool,
}

impl NcclCopies {
    /// Notes that the copy of libnccl at `start` has made a communicator. This must come before the job has the handle.
    pub fn meet(&self, start: usize) {
        let mut first = self.first.lock();
        if *first.get_or_insert(start) != start && !self.several.swap(true, Relaxed) {
            loader::close_shortcuts();
        }
    }

    /// Runs `open`, which lets an export jump straight to NCCL's function, unless a second copy of NCCL exists or may
    /// be appearing.
    pub fn if_only_one(&self, open: impl FnOnce()) {
        if !self.several.load(Relaxed)
            && let Some(_turn) = self.first.try_lock()
            && !self.several.load(Relaxed)
        {
            open();
        }
    }
}
