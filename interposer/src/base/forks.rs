//! Keeps a forked child from inheriting a lock that one of our hooks holds.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use once_cell::race::OnceBox;

use crate::base::wait;

/// How many threads are walking over the loaded shared objects or their own stack, which holds the dynamic loader's
/// lock. A child that is forked during such a walk finds the lock held, and hangs in its next `dlopen`. So forks and
/// walks wait for each other.
static LOADER_WALKS: AtomicUsize = AtomicUsize::new(0);
static FORKS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// The longest that a `fork` waits for our threads to leave code that holds the dynamic loader's lock, and that such
/// code waits for a `fork` to end.
const TIMEOUT: Duration = Duration::from_secs(1);

static RESET_CHILD: OnceBox<fn()> = OnceBox::new();

/// Registers `reset` to run in each forked child. `reset` must take no lock and must not allocate.
pub fn in_each_child(reset: fn()) {
    RESET_CHILD.get_or_init(|| Box::new(reset));
    install_handlers();
}

/// Registers our `pthread_atfork` handlers, which must happen before the library takes any lock. Threads that get here
/// together each register the handlers, which does no harm. A `Once` is avoided because a child that was forked during
/// the registration would wait on it for ever.
fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(SeqCst) {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        INSTALLED.store(true, SeqCst);
    }
}

/// Runs `walk`, which takes the dynamic loader's lock, while no thread forks. A child that was forked meanwhile would
/// find that lock held, and hang in its next `dlopen`.
pub fn without_forks<T>(walk: impl FnOnce() -> T) {
    install_handlers();
    // This waits up to `TIMEOUT` for any fork to end, and then adds 1 to `LOADER_WALKS`. Our `pthread_atfork` handler
    // makes a new fork wait for that count to be 0.
    wait::enter_unless(&LOADER_WALKS, TIMEOUT, || FORKS_UNDER_WAY.load(SeqCst) != 0);
    walk();
    LOADER_WALKS.fetch_sub(1, SeqCst);
}

/// Runs before each `fork`. It keeps threads from entering [`without_forks`], and waits for those inside to leave,
/// since they may hold the dynamic loader's lock.
extern "C" fn before_fork() {
    FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    wait::until(TIMEOUT, || LOADER_WALKS.load(SeqCst) == 0);
}

extern "C" fn in_parent() {
    FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
}

/// Runs in each forked child. It zeroes the counters of the parent's threads, which the child does not have, and runs
/// the function given to [`in_each_child`].
extern "C" fn in_child() {
    // The child has none of its parent's other threads, so none is inside `fork`, or holding the dynamic loader's lock
    // for us.
    FORKS_UNDER_WAY.store(0, SeqCst);
    LOADER_WALKS.store(0, SeqCst);
    if let Some(reset) = RESET_CHILD.get() {
        reset();
    }
}
