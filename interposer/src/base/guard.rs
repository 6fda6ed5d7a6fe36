//! Keeps our own work from showing in the job (rule 1).

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use crate::base::{log, switches};

static FAULTED: AtomicBool = AtomicBool::new(false);
static CLEAN_UP: OnceBox<fn()> = OnceBox::new();

/// Names the function that runs after the first panic, once the hooks have been switched off.
pub fn after_fault(clean_up: fn()) {
    CLEAN_UP.get_or_init(|| Box::new(clean_up));
}

/// Runs `work` and leaves `errno` as it was. A panic ends here, and turns the library into a plain
/// forwarder. The job's own call must be made outside, so that its exceptions can pass.
#[inline]
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: the C library gives every thread a valid `errno` for as long as it lives.
    let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| fault(&*panic));
    // SAFETY: as above, and this is still the same thread.
    unsafe { *errno = saved };
    outcome.ok()
}

#[cold]
fn fault(panic: &(dyn Any + Send)) {
    if FAULTED.swap(true, Relaxed) {
        return;
    }
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("unknown");
    _ = catch_unwind(|| {
        log::warn(format_args!("internal fault ({text}); from here on, calls are only forwarded. Please report this"));
        switches::turn_off();
        if let Some(clean_up) = CLEAN_UP.get() {
            clean_up();
        }
    });
}

pub fn faulted() -> bool {
    FAULTED.load(Relaxed)
}

/// Leaves the one warning to [`contain`]. The hook belongs to our private copy of Rust's standard
/// library, so a job written in Rust keeps its own.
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
