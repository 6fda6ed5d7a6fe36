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

use crate::base::log;
use crate::files::store;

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
            Ok(Err(file)) => Err(format!(
                "{me} gets no range: {} has already claimed {rank}. Give each process its own {}",
                holder(file),
                vars::RANK
            )),
            Err(error) => {
                log::info(format_args!("{rank} could not be claimed: {error}"));
                Ok(Claim(None))
            }
        }
    }

    /// The turn at a GPU's counters, unless another rank of this run has it.
    pub fn of_gpu(directory: &Path, uuid: Option<u128>) -> Option<Claim> {
        match uuid.and_then(|uuid| lock(&directory.join(format!(".gpu-{uuid:032x}.claim")), "").ok()) {
            Some(attempt) => attempt.ok().map(|file| Claim(Some(file))),
            None => Some(Claim(None)),
        }
    }
}

/// The locked file with `me` in it, or the file that another process has locked.
fn lock(path: &Path, me: &str) -> io::Result<Result<File, File>> {
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    // SAFETY: `flock` is plain data, and its zeros mean the whole file.
    let whole = libc::flock { l_type: libc::F_WRLCK as _, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the descriptor is open, and `F_SETLK` takes a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &whole) } == 0 {
        _ = file.set_len(0).and_then(|()| file.write_all(me.as_bytes()));
        return Ok(Ok(file));
    }
    let error = io::Error::last_os_error();
    if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) { Ok(Err(file)) } else { Err(error) }
}

fn holder(file: File) -> String {
    // Ranks reach a collective together, so the holder may be about to write its name.
    std::thread::sleep(Duration::from_millis(100));
    let mut holder = String::new();
    _ = file.take(512).read_to_string(&mut holder);
    if holder.is_empty() { "another process".into() } else { holder }
}
