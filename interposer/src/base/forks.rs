//! Keeps the job's forks apart from our calls to libc that a forked child would not survive.
//!
//! A child has only the thread that forked, so whatever another thread was doing stays half done in it for ever:
//!
//! | Forked during our call of | The child |
//! |---|---|
//! | `dl_iterate_phdr`, or the unwinder | Finds the dynamic loader's lock held, and hangs in its next `dlopen` |
//! | `dlopen`, even of a loaded library | Finds the loader's lists half built, and can crash |
//! | `atexit` | Finds the list of exit handlers locked, and hangs in `exit` |
//!
//! Such calls are made inside [`without_forks`].

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use once_cell::race::OnceBox;

use crate::base::wait;

/// How many threads are inside [`without_forks`].
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);
static FORKS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// The longest that a `fork` waits for threads to leave [`without_forks`], and that they wait for a `fork` to end.
const TIMEOUT: Duration = Duration::from_secs(1);

static RESET_CHILD: OnceBox<fn()> = OnceBox::new();

thread_local! {
    /// Whether this thread is counted in `THREADS_INSIDE`.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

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

/// Runs `work` while no other thread forks. `work` may call this function again, as when a library that it loads calls
/// one of our hooks from a constructor.
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    /// Lets forks go on when it is dropped, also after a panic.
    struct Inside;
    impl Drop for Inside {
        fn drop(&mut self) {
            IS_INSIDE.set(false);
            THREADS_INSIDE.fetch_sub(1, SeqCst);
        }
    }
    // A nested call must not wait for a fork, since that fork is waiting for the outer call to end.
    let _inside = (!IS_INSIDE.get()).then(|| {
        install_handlers();
        wait::enter_unless(&THREADS_INSIDE, TIMEOUT, || FORKS_UNDER_WAY.load(SeqCst) != 0);
        IS_INSIDE.set(true);
        Inside
    });
    work()
}

/// Registers `handler` to run when the process calls `exit`, and keeps other threads from forking meanwhile.
pub fn register_exit_handler(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this library, which is never unloaded.
    without_forks(|| unsafe { libc::atexit(handler) });
}

/// Like [`register_exit_handler`], for a `handler` that is given the process's exit status. Its second argument is
/// null.
pub fn register_exit_status_handler(handler: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: glibc has this function, and the handler is a function of this library, which is never unloaded.
    without_forks(|| unsafe { on_exit(handler, std::ptr::null_mut()) });
}

/// Runs before each `fork`. It keeps threads from entering [`without_forks`], and waits for all other threads to leave
/// it.
extern "C" fn before_fork() {
    FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    wait::until(TIMEOUT, || THREADS_INSIDE.load(SeqCst) == usize::from(IS_INSIDE.get()));
}

extern "C" fn in_parent() {
    FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
}

/// Runs in each forked child. It stops counting the parent's other threads, which the child does not have, and runs the
/// function given to [`in_each_child`].
extern "C" fn in_child() {
    FORKS_UNDER_WAY.store(0, SeqCst);
    THREADS_INSIDE.store(usize::from(IS_INSIDE.get()), SeqCst);
    if let Some(reset) = RESET_CHILD.get() {
        reset();
    }
}
