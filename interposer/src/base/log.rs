//! Messages on the job's standard error.

use std::fmt::Arguments;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{spelling, vars};

use crate::base::signals;

/// The values of `RANGESHIM_LOG`. A level's number is its index in this list.
const LEVELS: [&str; 4] = ["off", "warn", "info", "debug"];
const WARN: u8 = 1;
const INFO: u8 = 2;
const DEBUG: u8 = 3;

/// The index in `LEVELS` of the log level in force, or `UNREAD` until the first message makes us read `RANGESHIM_LOG`.
static LEVEL: AtomicU8 = AtomicU8::new(UNREAD);
const UNREAD: u8 = u8::MAX;

pub fn warn(message: Arguments) {
    write(WARN, message);
}

pub fn info(message: Arguments) {
    write(INFO, message);
}

pub fn debug(message: Arguments) {
    write(DEBUG, message);
}

/// Logs a warning, but only the first time that the process reaches this use of the macro.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::base::log::warn(format_args!($($message)*));
        }
    }};
}
pub(crate) use warn_once;

/// Returns the log level. The first call reads `RANGESHIM_LOG`, and warns if its value names no level.
fn level() -> u8 {
    if LEVEL.load(Relaxed) == UNREAD {
        let word = vars::get(vars::LOG).unwrap_or_else(|| "warn".into());
        let known = LEVELS.iter().position(|level| level.eq_ignore_ascii_case(&word));
        LEVEL.store(known.map_or(WARN, |index| index as u8), Relaxed);
        // `warn` calls this function again, so the level must be stored before the warning.
        if known.is_none() {
            warn(format_args!("{}: `{word}` is not a level; {}", vars::LOG, spelling::suggest(&word, &LEVELS)));
        }
    }
    LEVEL.load(Relaxed)
}

/// Writes `message` to standard error if the log level is at least `needed`. The line goes out in one `write`, so that
/// the lines of different ranks do not mix. Rust's lock on standard error is avoided, because a forked child could find
/// it held.
fn write(needed: u8, message: Arguments) {
    if level() < needed {
        return;
    }
    // `spelling::plain` replaces control characters, since a message may quote text from the job.
    let line = format!("rangeshim[{}]: {}\n", std::process::id(), spelling::plain(&message.to_string()));
    // A write raises SIGPIPE if nobody reads standard error, and SIGXFSZ at the limit on file size. Neither may kill
    // the job.
    signals::blocked(|| {
        // SAFETY: the pointer and the length describe `line`.
        let written = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        if written >= 0 {
            return;
        }
        // The signal that the failed write raised is now pending. It is consumed before signals are unblocked.
        match std::io::Error::last_os_error().raw_os_error() {
            Some(libc::EPIPE) => signals::discard(libc::SIGPIPE),
            Some(libc::EFBIG) => signals::discard(libc::SIGXFSZ),
            _ => {}
        }
    });
}
