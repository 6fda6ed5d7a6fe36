//! Keeps two processes from both acting as the same rank that the user chose to profile, which would hang Nsight
//! Compute (rule 6: one process alone may act as such a rank).
//!
//! A process *claims* a rank by taking a POSIX record lock on a file in the run directory. Linux drops the lock when
//! the process ends, however that happens, so none is left when Nsight Compute starts the job again for its next replay
//! pass. Forked workers do not inherit the lock.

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

/// The file lock that lets only this process be profiled as a given rank. The lock is held while the file is open.
/// There is no file if the run directory does not support locks.
pub struct Claim(#[allow(dead_code, reason = "dropping it releases the lock")] Option<File>);

impl Claim {
    /// Takes the file lock for the rank number in `identity`, or with `by_node` for its local rank on this host. If
    /// another process has the lock, the error is a sentence that names both processes. The lock keeps two processes
    /// from both being profiled as one rank, which would hang Nsight Compute. It is held until the result is dropped.
    pub fn take(directory: &Path, identity: &Identity, by_node: bool) -> Result<Claim, String> {
        let origin = origin::now();
        let (rank, name) = match by_node {
            true => (
                format!("local rank {}", identity.local_rank),
                format!("{}-local-{}", origin.host, identity.local_rank),
            ),
            false => (format!("rank {}", identity.rank), format!("rank-{}", identity.rank)),
        };
        // Describe this process, for the lock file and for error messages. `identity.source` says where its rank number
        // came from, such as a launcher's environment variable.
        let me = format!("{} (pid {} on {}, by {})", origin.program, origin.pid, origin.host, identity.source);
        match lock(&directory.join(format!(".{name}.claim")), &me) {
            Ok(LockAttempt::Taken(file)) => Ok(Claim(Some(file))),
            Ok(LockAttempt::HeldByAnother(file)) => Err(format!(
                "{me} is not profiled: {} has already claimed {rank}. Give each process its own {}",
                holder(file),
                vars::RANK
            )),
            // The lock file could not be opened or locked, as on a file system without locks. Profile the rank anyway,
            // although a second process could then act as the same rank.
            Err(error) => {
                log::info(format_args!("{rank} could not be claimed: {error}"));
                Ok(Claim(None))
            }
        }
    }
}

/// The UUIDs of the GPUs whose counters a rank of this process has reserved. The lock files cannot keep those ranks
/// apart, because a POSIX record lock belongs to the whole process.
static CLAIMED_GPUS: Mutex<Vec<Option<u128>>> = Mutex::new(Vec::new());

/// The right to use a GPU's counters, which one rank at a time can have.
pub struct GpuClaim {
    uuid: Option<u128>,
    file: Option<File>,
}

impl GpuClaim {
    /// Reserves the counters of the GPU with this `uuid`, through a lock file in `directory`. Returns `None` if another
    /// rank that uses the same directory has them.
    pub fn take(directory: &Path, uuid: Option<u128>) -> Option<GpuClaim> {
        // Reserve the GPU in `CLAIMED_GPUS` first, to exclude this process's other ranks. The lock file that is taken
        // afterwards excludes only other processes, because a POSIX record lock belongs to the whole process.
        let mut claimed = CLAIMED_GPUS.lock();
        if claimed.contains(&uuid) {
            return None;
        }
        claimed.push(uuid);
        drop(claimed);
        // Build the `GpuClaim` before trying the lock file. If another process has the lock, returning drops the claim,
        // and its `Drop` removes the GPU from `CLAIMED_GPUS` again.
        let mut claim = GpuClaim { uuid, file: None };
        match uuid.map(|uuid| lock(&directory.join(format!(".gpu-{uuid:032x}.claim")), "")) {
            Some(Ok(LockAttempt::Taken(file))) => claim.file = Some(file),
            Some(Ok(LockAttempt::HeldByAnother(_))) => return None,
            // The GPU has no UUID, or its lock file cannot be opened or locked. The rank gets the GPU's counters
            // anyway. `CLAIMED_GPUS` still excludes this process's other ranks, but nothing excludes other processes.
            Some(Err(_)) | None => {}
        }
        Some(claim)
    }
}

impl Drop for GpuClaim {
    /// Releases the GPU's counters: first for other processes, and then for the other ranks of this process.
    fn drop(&mut self) {
        // The lock file is closed before the GPU leaves `CLAIMED_GPUS`. Otherwise another rank of this process could
        // lock the file in between, and our close would release its lock too: record locks are per process.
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
        // Write this process's description into the lock file, in place of an earlier holder's. `check_length` skips a
        // write past `RLIMIT_FSIZE`, whose `SIGXFSZ` would kill the job. The lock holds even if the write fails.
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

/// Returns the description of itself that the process which has locked `file` has written into it.
fn holder(file: File) -> String {
    /// How long to wait before reading the file. Ranks reach a collective together, so the other process may have only
    /// just locked the file, and not yet written its description.
    const TIME_TO_WRITE: Duration = Duration::from_millis(100);
    const LONGEST_DESCRIPTION: u64 = 512;
    std::thread::sleep(TIME_TO_WRITE);
    let mut holder = String::new();
    _ = file.take(LONGEST_DESCRIPTION).read_to_string(&mut holder);
    if holder.is_empty() { "another process".into() } else { holder }
}
