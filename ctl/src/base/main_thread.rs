//! What the main thread of another process is doing, as Linux shows it in `/proc`. This needs the same permission as
//! reading the process's stacks.

use procfs::process::{MMPermissions, Process};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MainThread {
    Runs,
    /// It sleeps for a fixed time, or waits for a disk.
    WaitsOnItsOwn,
    /// It waits at a barrier, a lock or a semaphore that lies at this place in shared memory.
    WaitsAt(SharedPlace),
    /// It waits in some other way, as on a socket.
    Waits,
}

/// A place in memory that processes share, which is equal for all of them wherever they have mapped it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedPlace {
    device: (i32, i32),
    inode: u64,
    offset: u64,
}

impl MainThread {
    /// Looks at the process `pid`. Returns `None` if Linux does not tell.
    pub fn of(pid: u32) -> Option<MainThread> {
        // The file holds the word `running`, or else the number of a system call and its arguments in hexadecimal.
        let text = std::fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
        let mut words = text.split_whitespace();
        let Ok(call) = words.next()?.parse::<libc::c_long>() else { return Some(MainThread::Runs) };
        let first_argument = u64::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok()?;
        let process = Process::new(pid as i32).ok()?;
        Some(match call {
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => MainThread::WaitsOnItsOwn,
            // Up to 3.10, Python sleeps in a `select` on no files.
            libc::SYS_pselect6 if first_argument == 0 => MainThread::WaitsOnItsOwn,
            libc::SYS_futex => shared_place(&process, first_argument).map_or(MainThread::Waits, MainThread::WaitsAt),
            _ if process.stat().is_ok_and(|stat| stat.state == 'D') => MainThread::WaitsOnItsOwn,
            _ => MainThread::Waits,
        })
    }
}

/// The place to which `address` leads in `process`, if that is in shared memory.
fn shared_place(process: &Process, address: u64) -> Option<SharedPlace> {
    let map = process.maps().ok()?.into_iter().find(|map| (map.address.0..map.address.1).contains(&address))?;
    let place = SharedPlace { device: map.dev, inode: map.inode, offset: map.offset + (address - map.address.0) };
    map.perms.contains(MMPermissions::SHARED).then_some(place)
}
