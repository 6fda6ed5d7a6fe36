//! Shortcuts: an exported function remembers where it sent a call, so that later calls jump there without a lookup.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use once_cell::race::OnceRef;

/// Sends each call whose return address lies in `start..start + length` to `target`. The trampolines' assembly reads
/// these fields by their offsets.
#[repr(C)]
struct CallerShortcut {
    start: usize,
    length: usize,
    target: usize,
}

static MATCHES_NO_CALLER: CallerShortcut = CallerShortcut { start: 0, length: 0, target: 0 };
const NO_SHORTCUT: *mut CallerShortcut = (&raw const MATCHES_NO_CALLER).cast_mut();

/// The remembered targets of one exported function: one for the callers in a single library, and one for all callers.
#[repr(C)]
pub struct Shortcuts {
    /// The shortcut for one library's calls. The pointer is never null, and its target is never freed, because a
    /// trampoline may be reading it.
    by_caller: AtomicPtr<CallerShortcut>,
    /// The address of the thunk to which every caller is sent, or 0 if there is none.
    for_all: AtomicUsize,
}

impl Shortcuts {
    pub const FOR_ALL_OFFSET: usize = std::mem::offset_of!(Shortcuts, for_all);

    pub const fn new() -> Shortcuts {
        Shortcuts { by_caller: AtomicPtr::new(NO_SHORTCUT), for_all: AtomicUsize::new(0) }
    }

    /// Sends every caller to `thunk` from now on. The library to which `thunk` forwards must never be unloaded.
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

    /// Sends the calls that come from the addresses `callers` to `target`, unless other callers already have the
    /// shortcut. `holds` says whether `target` is still valid; code that makes it false must call [`close_shortcuts`]
    /// afterwards.
    pub fn open_for(&'static self, callers: Range<usize>, target: usize, holds: impl FnOnce() -> bool) {
        if !self.has_caller() && self.make_closable() {
            let new = Box::into_raw(Box::new(CallerShortcut { start: callers.start, length: callers.len(), target }));
            self.by_caller.store(new, SeqCst);
            if !holds() {
                self.close();
            }
        }
    }

    /// Adds these shortcuts to the list that [`close_shortcuts`] closes. Returns false if the list is full.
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

/// Closes the shortcuts of NCCL's exports, so that each looks up its target again. Only atomics are used, so a forked
/// child may call this.
pub fn close_shortcuts() {
    CLOSABLE.iter().map_while(OnceRef::get).for_each(Shortcuts::close);
}
