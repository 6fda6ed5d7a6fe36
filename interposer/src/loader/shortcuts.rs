//! Where an export went before, so that it can go there again without asking.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// The trampolines read these by their offsets.
#[repr(C)]
struct ByCaller {
    start: usize,
    length: usize,
    target: usize,
}

static NOBODY: ByCaller = ByCaller { start: 0, length: 0, target: 0 };
const NONE: *mut ByCaller = (&raw const NOBODY).cast_mut();

#[repr(C)]
pub struct Shortcuts {
    /// Never null, and never freed: a trampoline may be reading it.
    by_caller: AtomicPtr<ByCaller>,
    /// The thunk for every caller, or 0.
    for_all: AtomicUsize,
}

impl Shortcuts {
    pub const FOR_ALL_OFFSET: usize = std::mem::offset_of!(Shortcuts, for_all);

    pub const fn new() -> Shortcuts {
        Shortcuts { by_caller: AtomicPtr::new(NONE), for_all: AtomicUsize::new(0) }
    }

    pub fn open_for_all(&self, thunk: usize) {
        self.for_all.store(thunk, SeqCst);
    }

    pub fn has_caller(&self) -> bool {
        self.by_caller.load(SeqCst) != NONE
    }

    /// Has the trampoline send `callers` to `target`, unless others were first. Whoever makes `holds`
    /// false must call [`Shortcuts::close`] after that.
    pub fn open_for(&self, callers: Range<usize>, target: usize, holds: impl FnOnce() -> bool) {
        if !self.has_caller() {
            let new = Box::into_raw(Box::new(ByCaller { start: callers.start, length: callers.len(), target }));
            self.by_caller.store(new, SeqCst);
            (!holds()).then(|| self.close());
        }
    }

    pub fn close(&self) {
        self.by_caller.store(NONE, SeqCst);
        self.for_all.store(0, SeqCst);
    }
}
