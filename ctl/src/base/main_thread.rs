//! What the main thread of another process is doing, as Linux shows it in `/proc`. This needs the same permission as
//! reading the process's stacks.

use procfs::process::{MMPermissions, Process};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MainThread {
    Runs,
    /// It sleeps for a fixed time, or waits for a disk.
    WaitsOnItsOwn,
    /// It waits at a barrier, a lock or a semaphore that lies in this shared memory.
    WaitsIn(SharedMemory),
    /// It waits in some other way, as on a socket.
    Waits,
}

/// Identifies memory that processes share, by its device and inode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedMemory((i32, i32), u64);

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
            libc::SYS_futex => {
                let mut mappings = shared_mappings(&process);
                let holding_it = mappings.find(|((start, end), _)| (*start..*end).contains(&first_argument));
                holding_it.map_or(MainThread::Waits, |(_, memory)| MainThread::WaitsIn(memory))
            }
            _ if process.stat().is_ok_and(|stat| stat.state == 'D') => MainThread::WaitsOnItsOwn,
            _ => MainThread::Waits,
        })
    }
}

impl SharedMemory {
    pub fn is_mapped_by(self, pid: u32) -> bool {
        Process::new(pid as i32).is_ok_and(|process| shared_mappings(&process).any(|(_, memory)| memory == self))
    }
}

/// The addresses at which `process` has mapped each piece of shared memory.
fn shared_mappings(process: &Process) -> impl Iterator<Item = ((u64, u64), SharedMemory)> + use<> {
    let shared = process.maps().into_iter().flatten().filter(|map| map.perms.contains(MMPermissions::SHARED));
    shared.map(|map| (map.address, SharedMemory(map.dev, map.inode)))
}
