//! Whether all communicators come from one copy of NCCL. They nearly always do, and then a linked
//! call need not be asked which copy it is for.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::loader;

#[derive(Default)]
pub struct NcclCopies {
    /// Where the first copy starts.
    first: Mutex<Option<usize>>,
    /// Written under the lock of `first`.
    several: AtomicBool,
}

impl NcclCopies {
    /// The copy at `start` has made a communicator, whose handle the job does not have yet.
    pub fn meet(&self, start: usize) {
        let mut first = self.first.lock();
        if *first.get_or_insert(start) != start && !self.several.swap(true, Relaxed) {
            loader::close_shortcuts();
        }
    }

    /// Runs `open`, which opens a shortcut, unless there is a second copy or may be one by now.
    pub fn if_only_one(&self, open: impl FnOnce()) {
        if !self.several.load(Relaxed)
            && let Some(_turn) = self.first.try_lock()
            && !self.several.load(Relaxed)
        {
            open();
        }
    }
}
