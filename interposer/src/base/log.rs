//! Messages on the job's standard error.

use std::fmt::Arguments;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{spelling, vars};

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
    without_signals(|| {
        // SAFETY: the pointer and the length describe `line`.
        let written = unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
        match std::io::Error::last_os_error().raw_os_error().filter(|_| written < 0) {
            Some(libc::EPIPE) => discard(libc::SIGPIPE),
            Some(libc::EFBIG) => discard(libc::SIGXFSZ),
            _ => {}
        }
    });
}

/// Runs `work` with signals blocked on this thread, and on any thread that it starts. `SIGBUS` is left open: blocked, it
/// would kill the process, with no chance for `files::truncation`.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` then initialises `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigdelset(all.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// Takes back the blocked signal that a failed write raised. Our message must not kill a job whose standard error nobody
/// reads, or has reached the limit on the size of a file.
fn discard(signal: libc::c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises `set`, and the zero timeout outlives the call.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::sigtimedwait(set.as_ptr(), std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
    }
}
