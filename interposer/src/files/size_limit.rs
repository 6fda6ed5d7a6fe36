//! Keeps our files within the job's limit on the size of a file.

use std::io;

/// The process's limit on the size of a file. A write past it would kill the job with `SIGXFSZ`.
pub fn largest_file() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid to write.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// Fails if a file of this length would be larger than [`largest_file`].
pub fn check_length(length: usize) -> io::Result<()> {
    if largest_file() < length as u64 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}
