//! Messages on the job's standard error.

use std::fmt::Arguments;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{spelling, vars};

use crate::base::signals;

const LEVELS: [&str; 4] = ["off", "warn", "info", "debug"];
static LEVEL: AtomicU8 = AtomicU8::new(UNREAD);
const UNREAD: u8 = u8::MAX;

pub fn warn(message: Arguments) {
    write(1, message);
}

pub fn info(message: Arguments) {
    write(2, message);
}

pub fn debug(message: Arguments) {
    write(3, message);
}

/// Warns the first time that this line is reached.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::base::log::warn(format_args!($($message)*));
        }
    }};
}
pub(crate) use warn_once;

fn level() -> u8 {
    if LEVEL.load(Relaxed) == UNREAD {
        let word = vars::get(vars::LOG).unwrap_or_else(|| "warn".into());
        let known = LEVELS.iter().position(|level| level.eq_ignore_ascii_case(&word));
        LEVEL.store(known.unwrap_or(1) as u8, Relaxed);
        if known.is_none() {
            warn(format_args!("{}: `{word}` is not a level; {}", vars::LOG, spelling::suggest(&word, &LEVELS)));
        }
    }
    LEVEL.load(Relaxed)
}

/// One `write` for the line, so that ranks do not interleave, and without Rust's lock on standard
/// error, which a forked child could find held.
fn write(needed: u8, message: Arguments) {
    if level() < needed {
        return;
    }
    let line = format!("rangeshim[{}]: {}\n", std::process::id(), spelling::plain(&message.to_string()));
    // Our message must not kill a job whose standard error nobody reads, or has reached the limit on the size of a file.
    signals::blocked(|| {
        // SAFETY: the pointer and the length describe `line`.
        let written = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        match std::io::Error::last_os_error().raw_os_error().filter(|_| written < 0) {
            Some(libc::EPIPE) => signals::discard(libc::SIGPIPE),
            Some(libc::EFBIG) => signals::discard(libc::SIGXFSZ),
            _ => {}
        }
    });
}
