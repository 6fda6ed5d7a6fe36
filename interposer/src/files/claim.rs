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

use parking_lot::Mutex;
use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::vars;

use crate::base::log;
use crate::files::{origin, size_limit};

/// The right to act as one rank, which is held while the lock file is open. There is no file if the directory cannot
/// hold locks.
pub struct Claim(#[allow(dead_code, reason = "dropping it releases the lock")] Option<File>);

impl Claim {
    /// Claims the rank `identity`, or with `by_node` its local rank on this host. If another process has the claim, the
    /// error is a sentence that names both processes.
    pub fn take(directory: &Path, identity: &Identity, by_node: bool) -> Result<Claim, String> {
        let origin = origin::now();
        let (rank, name) = match by_node {
            true => (
                format!("local rank {}", identity.local_rank),
                format!("{}-local-{}", origin.host, identity.local_rank),
            ),
            false => (format!("rank {}", identity.rank), format!("rank-{}", identity.rank)),
        };
        let me = format!("{} (pid {} on {}, by {})", origin.program, origin.pid, origin.host, identity.source);
        match lock(&directory.join(format!(".{name}.claim")), &me) {
            Ok(LockAttempt::Taken(file)) => Ok(Claim(Some(file))),
            Ok(LockAttempt::HeldByAnother(file)) => Err(format!(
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
}

/// The GPUs whose counters a rank of this process has claimed. A record lock does not keep threads of one process
/// apart.
static CLAIMED_GPUS: Mutex<Vec<Option<u128>>> = Mutex::new(Vec::new());

/// The right to use a GPU's counters, which one rank at a time can have.
pub struct GpuClaim {
    uuid: Option<u128>,
    file: Option<File>,
}

impl GpuClaim {
    /// Claims the counters of the GPU with this `uuid`. Returns `None` if another rank of this run has them.
    pub fn take(directory: &Path, uuid: Option<u128>) -> Option<GpuClaim> {
        let mut claimed = CLAIMED_GPUS.lock();
        if claimed.contains(&uuid) {
            return None;
        }
        claimed.push(uuid);
        drop(claimed);
        let mut claim = GpuClaim { uuid, file: None };
        match uuid.map(|uuid| lock(&directory.join(format!(".gpu-{uuid:032x}.claim")), "")) {
            Some(Ok(LockAttempt::Taken(file))) => claim.file = Some(file),
            Some(Ok(LockAttempt::HeldByAnother(_))) => return None,
            // Without a UUID, or on a file system without locks, only this process's ranks are kept apart.
            Some(Err(_)) | None => {}
        }
        Some(claim)
    }
}

impl Drop for GpuClaim {
    /// Releases the GPU's counters: first for other processes, and then for the other ranks of this process.
    fn drop(&mut self) {
        // The file is closed first. Closing it later would also release the lock of another rank of this process that
        // had just taken it.
        self.file = None;
        CLAIMED_GPUS.lock().retain(|uuid| *uuid != self.uuid);
    }
}

enum LockAttempt {
    Taken(File),
    HeldByAnother(File),
}

/// Tries to lock the file at `path` without waiting. On success it writes `me`, a description of this process, into the
/// file for others to read.
fn lock(path: &Path, me: &str) -> io::Result<LockAttempt> {
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    // SAFETY: `flock` is plain data, and its zeros mean the whole file.
    let whole = libc::flock { l_type: libc::F_WRLCK as _, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the descriptor is open, and `F_SETLK` takes a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &whole) } == 0 {
        _ = file.set_len(0).and(size_limit::check_length(me.len())).and_then(|()| file.write_all(me.as_bytes()));
        return Ok(LockAttempt::Taken(file));
    }
    let error = io::Error::last_os_error();
    if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
        Ok(LockAttempt::HeldByAnother(file))
    } else {
        Err(error)
    }
}

/// Returns the description that the holder of a claim has written into its `file`.
fn holder(file: File) -> String {
    /// Ranks reach a collective together, so the holder may need this long to write its name.
    const TIME_TO_WRITE: Duration = Duration::from_millis(100);
    const LONGEST_DESCRIPTION: u64 = 512;
    std::thread::sleep(TIME_TO_WRITE);
    let mut holder = String::new();
    _ = file.take(LONGEST_DESCRIPTION).read_to_string(&mut holder);
    if holder.is_empty() { "another process".into() } else { holder }
}
