//! Keeps two processes from acting as one chosen rank, which would hang Nsight Compute (rule 6).
//!
//! A claim is a POSIX record lock on a file in the run directory. The kernel drops it when the
//! process ends, however that happens, so each replay pass starts clean; and forked workers do not
//! inherit it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::vars;

use crate::{log, store};

/// Held while the file is open. There is no file where the directory cannot hold locks.
pub struct Claim(#[allow(dead_code, reason = "dropping it releases the lock")] Option<File>);

impl Claim {
    /// The claim, or a sentence that names both processes.
    pub fn take(directory: &Path, identity: &Identity, by_node: bool) -> Result<Claim, String> {
        let origin = store::origin();
        let (rank, name) = match by_node {
            true => (
                format!("local rank {}", identity.local_rank),
                format!("{}-local-{}", origin.host, identity.local_rank),
            ),
            false => (format!("rank {}", identity.rank), format!("rank-{}", identity.rank)),
        };
        let me = format!("{} (pid {} on {}, by {})", origin.program, origin.pid, origin.host, identity.source);
        match lock(&directory.join(format!(".{name}.claim")), &me) {
            Ok(Ok(file)) => Ok(Claim(Some(file))),
            Ok(Err(holder)) => Err(format!(
                "{me} gets no range: {holder} has already claimed {rank}. Give each process its own {}",
                vars::RANK
            )),
            Err(error) => {
                log::info(format_args!("{rank} could not be claimed: {error}"));
                Ok(Claim(None))
            }
        }
    }
}

/// The locked file with `me` in it, or what its holder wrote.
fn lock(path: &Path, me: &str) -> io::Result<Result<File, String>> {
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    // SAFETY: `flock` is plain data, and its zeros mean the whole file.
    let whole = libc::flock { l_type: libc::F_WRLCK as _, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the descriptor is open, and `F_SETLK` takes a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &whole) } == 0 {
        _ = file.set_len(0).and_then(|()| file.write_all(me.as_bytes()));
        return Ok(Ok(file));
    }
    let error = io::Error::last_os_error();
    if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
        return Err(error);
    }
    // Ranks reach a collective together, so the holder may be about to write its name.
    std::thread::sleep(Duration::from_millis(100));
    let mut holder = String::new();
    _ = file.take(512).read_to_string(&mut holder);
    Ok(Err(if holder.is_empty() { "another process".into() } else { holder }))
}
