//! Keeps the library's panics and its changes to `errno` from reaching the job (rule 1: never harm the job).

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::base::{log, switches};

static FAULTED: AtomicBool = AtomicBool::new(false);
static CLEAN_UP: OnceBox<fn()> = OnceBox::new();

/// Registers `clean_up` to run after the library's first panic, once the hooks have been switched off.
pub fn after_fault(clean_up: fn()) {
    CLEAN_UP.get_or_init(|| Box::new(clean_up));
}

/// Runs `work` and restores `errno`. If `work` panics, the result is `None`, and from then on the library only forwards
/// calls. The job's call must not be forwarded to the real function inside `work`, because a C++ exception from that
/// function must be able to reach the job.
#[inline]
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: the C library gives every thread a valid `errno` for as long as it lives.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: `errno` points to this thread's own variable.
    let saved = unsafe { *errno };
    // `fault` warns the user and switches our hooks off.
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| fault(&*panic));
    // SAFETY: `errno` points to this thread's own variable, and `work` cannot have moved us to another thread.
    unsafe { *errno = saved };
    outcome.ok()
}

/// Handles the library's first panic: warns the user, switches the hooks off, and runs the registered clean-up.
#[cold]
fn fault(panic: &(dyn Any + Send)) {
    if FAULTED.swap(true, Relaxed) {
        return;
    }
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("unknown");
    // A second panic, while the first is being handled, must not reach the job either.
    _ = catch_unwind(|| {
        log::warn(format_args!("internal fault ({text}); from here on, calls are only forwarded. Please report this"));
        switches::turn_off();
        if let Some(clean_up) = CLEAN_UP.get() {
            clean_up();
        }
    });
}

/// Whether the library has panicked, and so only forwards calls.
pub fn faulted() -> bool {
    FAULTED.load(Relaxed)
}

/// Sends Rust's own panic message to the debug log, so that the user sees only the warning from [`contain`]. This sets
/// the panic hook of our private copy of Rust's standard library only, so a job written in Rust keeps its own panic
/// hook.
pub fn quieten_panics() {
    if !cfg!(test) {
        std::panic::set_hook(Box::new(|info| log::debug(format_args!("{info}"))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_contained_and_errno_survives_it() {
        assert!(std::fs::File::open("/nonexistent").is_err());
        let outcome: Option<()> = contain(|| {
            assert!(std::fs::create_dir("/").is_err());
            panic!("on purpose")
        });
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::ENOENT));
        assert_eq!(outcome, None);
        assert!(faulted() && !switches::observing());
    }
}
