//! Where an export went before, so that it can go there again without asking.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use once_cell::race::OnceRef;

/// The trampolines read these by their offsets.
#[repr(C)]
struct CallerShortcut {
    start: usize,
    length: usize,
    target: usize,
}

static MATCHES_NO_CALLER: CallerShortcut = CallerShortcut { start: 0, length: 0, target: 0 };
const NO_SHORTCUT: *mut CallerShortcut = (&raw const MATCHES_NO_CALLER).cast_mut();

#[repr(C)]
pub struct Shortcuts {
    /// Never null, and never freed: a trampoline may be reading it.
    by_caller: AtomicPtr<CallerShortcut>,
    /// The thunk for every caller, or 0.
    for_all: AtomicUsize,
}

impl Shortcuts {
    pub const FOR_ALL_OFFSET: usize = std::mem::offset_of!(Shortcuts, for_all);

    pub const fn new() -> Shortcuts {
        Shortcuts { by_caller: AtomicPtr::new(NO_SHORTCUT), for_all: AtomicUsize::new(0) }
    }

    /// Sends every caller to `thunk` from now on, for a library that is never unloaded.
    pub fn open_for_good(&self, thunk: usize) {
        self.for_all.store(thunk, SeqCst);
    }

    /// Sends every caller to `thunk`, until [`close_shortcuts`].
    pub fn open_for_all(&'static self, thunk: usize) {
        if self.make_closable() {
            self.for_all.store(thunk, SeqCst);
        }
    }

    pub fn has_caller(&self) -> bool {
        self.by_caller.load(SeqCst) != NO_SHORTCUT
    }

    /// Has the trampoline send `callers` to `target`, unless others were first. Whoever makes `holds`
    /// false must call [`close_shortcuts`] after that.
    pub fn open_for(&'static self, callers: Range<usize>, target: usize, holds: impl FnOnce() -> bool) {
        if !self.has_caller() && self.make_closable() {
            let new = Box::into_raw(Box::new(CallerShortcut { start: callers.start, length: callers.len(), target }));
            self.by_caller.store(new, SeqCst);
            if !holds() {
                self.close();
            }
        }
    }

    /// Joins `CLOSABLE`, and says whether there was room.
    fn make_closable(&'static self) -> bool {
        for entry in &CLOSABLE {
            if std::ptr::eq(entry.get_or_init(|| self), self) {
                return true;
            }
        }
        false
    }

    fn close(&self) {
        self.by_caller.store(NO_SHORTCUT, SeqCst);
        self.for_all.store(0, SeqCst);
    }
}

/// The shortcuts of NCCL's exports that have ever been open.
static CLOSABLE: [OnceRef<'static, Shortcuts>; 64] = [const { OnceRef::new() }; 64];

/// Has NCCL's exports work out anew where their calls go. It only uses atomics, so a forked child may call it.
pub fn close_shortcuts() {
    CLOSABLE.iter().map_while(OnceRef::get).for_each(Shortcuts::close);
}
