//! Shortcuts: each function that we export caches the address to which it sent a call, so that later calls jump there
//! without looking up the real function again.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use once_cell::race::OnceRef;

/// A cached jump for one exported function: each call whose return address lies in `start..start + length` goes to
/// `target`. The assembly in `trampoline!` reads these fields by their offsets.
#[repr(C)]
struct CallerShortcut {
    start: usize,
    length: usize,
    target: usize,
}

static MATCHES_NO_CALLER: CallerShortcut = CallerShortcut { start: 0, length: 0, target: 0 };
const NO_SHORTCUT: *mut CallerShortcut = (&raw const MATCHES_NO_CALLER).cast_mut();

/// The cached jump targets of one function that we export: one for the callers in a single library, and one for all
/// callers.
#[repr(C)]
pub struct Shortcuts {
    /// The cached jump for the calls from one library. The pointer is never null, and what it points to is never freed,
    /// because an export's assembly may be reading it on another thread.
    by_caller: AtomicPtr<CallerShortcut>,
    /// The address of the hook's entry point (thunk) to which the export sends every caller, or 0 if none is cached.
    for_all: AtomicUsize,
}

impl Shortcuts {
    pub const FOR_ALL_OFFSET: usize = std::mem::offset_of!(Shortcuts, for_all);

    pub const fn new() -> Shortcuts {
        Shortcuts { by_caller: AtomicPtr::new(NO_SHORTCUT), for_all: AtomicUsize::new(0) }
    }

    /// Makes the exported function send every caller to the hook's entry point `thunk`, permanently. The library to
    /// which `thunk` forwards must never be unloaded.
    pub fn open_for_good(&self, thunk: usize) {
        self.for_all.store(thunk, SeqCst);
    }

    /// Makes the exported function send every caller to the hook's entry point `thunk`, until [`close_shortcuts`] is
    /// called.
    pub fn open_for_all(&'static self, thunk: usize) {
        if self.make_closable() {
            self.for_all.store(thunk, SeqCst);
        }
    }

    pub fn has_caller(&self) -> bool {
        self.by_caller.load(SeqCst) != NO_SHORTCUT
    }

    /// Makes the exported function send calls from the addresses `callers` straight to `target`. Only one such address
    /// range is cached, so this does nothing if there is one already. `holds` says whether `target` is still valid;
    /// code that makes it false must call [`close_shortcuts`] afterwards.
    pub fn open_for(&'static self, callers: Range<usize>, target: usize, holds: impl FnOnce() -> bool) {
        // An exported function has room for one calling library's cached jump, so do nothing if it has one. Also do
        // nothing if the list that `close_shortcuts` clears is full, since a stale jump could then never be removed.
        if !self.has_caller() && self.make_closable() {
            self.set_caller(callers, target);
            // `holds` says whether `target` is still valid, and must be asked after the jump to `target` is cached. If
            // it were asked before, another thread could invalidate `target` and clear all cached jumps just ahead of
            // our store, which would leave a stale jump.
            if !holds() {
                self.close();
            }
        }
    }

    /// Makes the exported function send calls from the addresses `callers` straight to `target`, permanently. The
    /// library to which `target` forwards must never be unloaded.
    pub fn open_for_callers_for_good(&self, callers: Range<usize>, target: usize) {
        self.set_caller(callers, target);
    }

    fn set_caller(&self, callers: Range<usize>, target: usize) {
        // The box is never freed, because the export's assembly may be reading it on another thread.
        let new = Box::into_raw(Box::new(CallerShortcut { start: callers.start, length: callers.len(), target }));
        self.by_caller.store(new, SeqCst);
    }

    /// Adds this export's cached jump targets to the list that [`close_shortcuts`] clears. Returns false if the list is
    /// full.
    fn make_closable(&'static self) -> bool {
        // Find `self` in `CLOSABLE`, or append it, without a lock. The array fills from the front, and `get_or_init`
        // stores `self` only in an empty entry.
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

/// The cached jump targets that [`close_shortcuts`] clears: those of each NCCL function that we export and that has
/// ever cached one.
static CLOSABLE: [OnceRef<'static, Shortcuts>; 64] = [const { OnceRef::new() }; 64];

/// Clears the cached jump targets of the NCCL functions that we export, so that each looks up the real function again.
/// Only atomics are used, so a forked child may call this.
pub fn close_shortcuts() {
    CLOSABLE.iter().map_while(OnceRef::get).for_each(Shortcuts::close);
}
