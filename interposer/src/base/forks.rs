//! Keeps a forked child from inheriting a lock that one of our hooks holds.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::state::process;
use crate::sync::gate;

/// A child that is forked during a walk over the loaded objects finds the loader's lock held, and hangs
/// in its next `dlopen`. So forks and walks wait for each other, though not for long.
static WALKS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);
const TIMEOUT: Duration = Duration::from_secs(1);

/// Must come before anything that takes a lock. Threads that get here together each install the
/// handlers, which does no harm; waiting for the first could hang a child.
pub fn expect() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(SeqCst) {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        INSTALLED.store(true, SeqCst);
    }
}

/// Runs `walk`, which holds the loader's lock, while no thread forks.
pub fn hold_off<T>(walk: impl FnOnce() -> T) {
    expect();
    gate::enter_unless(&WALKS, TIMEOUT, || FORKS.load(SeqCst) != 0);
    walk();
    WALKS.fetch_sub(1, SeqCst);
}

extern "C" fn before() {
    FORKS.fetch_add(1, SeqCst);
    gate::poll(TIMEOUT, || (WALKS.load(SeqCst) == 0).then_some(()));
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    WALKS.store(0, SeqCst);
    process::abandon();
}
