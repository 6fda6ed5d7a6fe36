//! Creates the file or the memory that holds a rank's journal, which is its record of NCCL calls.
//!
//! If a memory-mapped page of a network file cannot be written back, the process is killed with `SIGBUS`, and merely
//! touching such a page can stall the process. So only local files are mapped. A run directory on a network file system
//! gets copies of the local file.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use rangeshim_protocol::journal::{self, Calls, Journal, Origin};
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::vars;

use super::{origin, size_limit, truncation};
use crate::base::clock;
use crate::base::log::warn_once;

/// A rank's journal (its record of NCCL calls), with the file or the memory that holds it.
pub struct Store {
    pub journal: &'static Journal,
    /// Whether the rank's journal is in a file, which other processes can read, and not only in this process's memory.
    pub shared: bool,
    /// The memory-mapped file that holds the rank's journal, or `None` if the journal is only in memory.
    file: Option<PathBuf>,
    /// Set if the run directory is on a network file system. The journal is then mapped from a local file, and copied
    /// to the run directory now and then.
    mirror: Mutex<Option<Mirror>>,
    copies_all_calls: AtomicBool,
}

/// Copies a journal from its node-local file, `original`, to the file `copy` on a network file system.
struct Mirror {
    original: PathBuf,
    copy: PathBuf,
    /// How many NCCL calls the rank's journal had recorded when it was last copied to the run directory.
    logged: u64,
    /// An `flock` on the node-local journal file `original`. It tells a `rangeshim` command that the file is still in
    /// use, even from another pid namespace, where our pid means nothing.
    _lock: File,
}

/// Returns a number that grows with each restart of the job. Slurm's restart count is in the high bits and torchrun's
/// in the low bits, because torchrun counts from 0 again when Slurm requeues the job.
fn restarts() -> u32 {
    let count = |name| vars::get(name).and_then(|text| text.parse::<u16>().ok()).map_or(0, u32::from);
    count("SLURM_RESTART_COUNT") << u16::BITS | count("TORCHELASTIC_RESTART_COUNT")
}

impl Store {
    /// Makes a rank's journal, with room to record `calls` NCCL calls, as a file in `directory`. If there is no
    /// directory or it cannot be used, the journal is kept only in memory. That still lets us tell the user why a
    /// selector matched nothing.
    pub fn open(directory: Option<&Path>, calls: usize) -> Option<Store> {
        if let Some(directory) = directory {
            match Store::on_disk(directory, calls) {
                Ok(store) => return Some(store),
                Err(error) => warn_once!("no journal can be kept in {}: {error}", directory.display()),
            }
        }
        // Fall back to a journal in this process's memory, which no other process can read. It only keeps counts of
        // NCCL calls, so it gets room for 0 records of individual calls.
        let journal = Box::leak(Journal::in_memory(0)?);
        Some(Store { journal, shared: false, file: None, mirror: Mutex::default(), copies_all_calls: false.into() })
    }

    /// Makes the file of a rank's journal, with room to record `calls` NCCL calls, and maps it. If `directory` is not
    /// on a local file system, the mapped file lies in a local scratch folder, and `directory` gets copies. A mapped
    /// network file could stall the job, or kill it with `SIGBUS`.
    fn on_disk(directory: &Path, calls: usize) -> io::Result<Store> {
        static JOURNALS: AtomicUsize = AtomicUsize::new(0);
        fs::create_dir_all(directory)?;
        let mut origin = origin::now();
        let name = origin::file_name(&origin, JOURNALS.fetch_add(1, Relaxed), journal::EXTENSION);
        let path = directory.join(&name);
        if !is_local(directory) {
            let mut folders = [PathBuf::from("/dev/shm"), std::env::temp_dir()];
            // If the journal file is larger than the default, try the temporary folder before `/dev/shm`. A container
            // may have only 64 MiB of `/dev/shm`, which NCCL needs.
            if calls > Journal::DEFAULT_CALLS {
                folders.reverse();
            }
            let scratch = folders.into_iter().find(|folder| is_local(folder));
            let scratch = scratch.ok_or_else(|| io::Error::other("this node has no local folder to map it in"))?;
            origin.original = Some(scratch.join(format!("rangeshim-{name}")));
        }
        // Choose the journal file to map. `origin.original` is a node-local path, set only if the run directory is on a
        // network file system. Otherwise the file in the run directory itself is mapped.
        let file = origin.original.as_ref().unwrap_or(&path).clone();
        let journal = create(&file, &origin, calls)?;
        let mirror = origin.original.map(|original| Mirror::new(original, path)).transpose()?;
        Ok(Store {
            journal,
            shared: true,
            file: Some(file),
            mirror: Mutex::new(mirror),
            copies_all_calls: false.into(),
        })
    }

    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Deletes the file of a journal that was made for a possible new rank, and then turned out not to be needed.
    pub fn discard(self) {
        if let Some(file) = self.file {
            _ = fs::remove_file(file);
        }
    }

    /// Sets whether the journal's copies on a network file system must hold all the NCCL calls that it has recorded.
    /// Otherwise they hold only the latest `Journal::DEFAULT_CALLS`.
    pub fn set_copying_all_calls(&self, is_needed: bool) {
        self.copies_all_calls.store(is_needed, Relaxed);
    }

    /// Copies the rank's node-local journal file to the run directory, if that directory is on a network file system.
    pub fn publish(&self) {
        // Choose which NCCL calls the journal's copy will hold: all that are still in its ring buffer, or only the
        // latest `Journal::DEFAULT_CALLS`.
        let calls = if self.copies_all_calls.load(Relaxed) { Calls::After(0) } else { Calls::Latest };
        // `self.mirror`, which makes the copies of the node-local journal file, is set only if the run directory is on
        // a network file system.
        if let Some(mirror) = self.mirror.lock().as_mut()
            && let Err(error) = mirror.publish(calls)
        {
            warn_once!("the journal could not be copied to {}: {error}", mirror.copy.display());
        }
    }

    /// Copies the rank's journal to a run directory on a network file system ahead of schedule, before its ring buffer
    /// overwrites NCCL calls that have not been copied. Does nothing if the run directory is local.
    ///
    /// This is done only for a journal that is longer than the default, and whose copies must hold all its calls. A
    /// default one is meant for the latest calls only, and copying it that often could slow a file server.
    pub fn publish_if_filling(&self) {
        let capacity = self.journal.capacity();
        let calls_so_far = self.journal.logged_calls();
        // Copying as soon as an eighth of the ring buffer holds uncopied calls leaves a wide margin for a burst of
        // calls.
        let most_uncopied = capacity as u64 / 8;
        let is_filling = |mirror: &Mirror| calls_so_far.saturating_sub(mirror.logged) >= most_uncopied;
        let is_read_whole = capacity > Journal::DEFAULT_CALLS && self.copies_all_calls.load(Relaxed);
        if is_read_whole && self.mirror.lock().as_ref().is_some_and(is_filling) {
            self.publish();
        }
    }

    /// Records in the rank's journal that its process has exited. If the run directory gets only copies, the node-local
    /// file is copied there a last time, and then removed.
    pub fn finish(&self) {
        self.journal.set_exited();
        // If the run directory is on a network file system, copy the node-local journal file there a last time, with
        // every call that it still holds. `take` empties `self.mirror`, so no later copy is made. If the copy fails,
        // the node-local file is kept, since it alone is complete.
        if let Some(mut mirror) = self.mirror.lock().take()
            && mirror.publish(Calls::After(0)).is_ok()
        {
            _ = fs::remove_file(&mirror.original);
        }
    }
}

impl Mirror {
    /// Prepares to copy the mapped file `original` to `copy`, and locks the original for as long as this process lives.
    /// The lock tells a `rangeshim` command that the file is still in use, even from another pid namespace.
    fn new(original: PathBuf, copy: PathBuf) -> io::Result<Mirror> {
        let lock = File::open(&original)?;
        // SAFETY: the descriptor is open. Nobody else has a lock on a file that is this new.
        unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) };
        Ok(Mirror { original, copy, logged: 0, _lock: lock })
    }

    /// Replaces the run directory's copy of the journal with a fresh one, atomically by rename. `calls` says which of
    /// the recorded NCCL calls the copy holds.
    fn publish(&mut self, calls: Calls) -> io::Result<()> {
        let mut journal = journal::copy_with(&self.original, calls).map_err(io::Error::other)?;
        // The copy is stamped with the time, so that readers know that it says nothing about later events.
        journal.set_copied(journal::now());
        let partial = self.copy.with_extension("partial");
        write_sparse(&partial, journal.bytes())?;
        fs::rename(partial, &self.copy)?;
        self.logged = journal.logged_calls();
        Ok(())
    }
}

/// Writes `bytes` as a sparse file. Most of a journal is zeros, which need not cross the network.
fn write_sparse(path: &Path, bytes: &[u8]) -> io::Result<()> {
    const BLOCK: usize = 4 << 10;
    // A file longer than `RLIMIT_FSIZE` would kill the job with `SIGXFSZ`.
    size_limit::check_length(bytes.len())?;
    let file = File::create(path)?;
    file.set_len(bytes.len() as u64)?;
    let mut used = bytes.chunks(BLOCK).enumerate().filter(|(_, block)| block.iter().any(|byte| *byte != 0));
    used.try_for_each(|(at, block)| file.write_all_at(block, (at * BLOCK) as u64))
}

/// Creates a rank's journal file and maps it. The file gets the name `path` only once its header is written, so that no
/// reader sees a blank journal. The journal has room to record `calls` NCCL calls.
fn create(path: &Path, origin: &Origin, calls: usize) -> io::Result<&'static Journal> {
    let partial = path.with_extension("partial");
    let file = File::options().read(true).write(true).create_new(true).open(&partial)?;
    let made = map(&file, Journal::bytes_for(calls)).and_then(|journal| {
        // Write the journal's header, and then a first heartbeat: a timestamp that the process keeps renewing, so that
        // readers can tell that it is alive. The job's restart count is stored beside the heartbeat.
        journal.begin(origin);
        journal.begin_pulse(Machine::this().id, restarts(), clock::uptime());
        fs::rename(&partial, path).map(|()| journal)
    });
    if made.is_err() {
        _ = fs::remove_file(&partial);
    }
    made
}

/// Gives the empty `file` this `length`, and maps it as a rank's journal. The mapping is never unmapped.
fn map(file: &File, length: usize) -> io::Result<&'static Journal> {
    // A file longer than `RLIMIT_FSIZE` would kill the job with `SIGXFSZ`.
    size_limit::check_length(length)?;
    // Disk blocks are reserved now. Otherwise, if the disk filled up later, a hook's write to the mapping would raise
    // `SIGBUS`.
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, length as i64) } {
        0 => {}
        code => return Err(io::Error::from_raw_os_error(code)),
    }
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: this makes a new mapping, of a file that has just been given this length.
    match unsafe { libc::mmap(std::ptr::null_mut(), length, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => {
            // If someone truncates the file, our `SIGBUS` handler puts zeroed memory here, and the job lives on.
            truncation::guard(address as usize, length);
            // SAFETY: the mapping has `length` bytes, is never unmapped, and has no other reference. A `Journal`
            // consists only of atomics, so any thread may write it.
            let bytes = unsafe { std::slice::from_raw_parts_mut(address.cast(), length) };
            Journal::in_bytes(bytes).ok_or(io::ErrorKind::InvalidInput.into())
        }
    }
}

/// Whether `folder` is on a file system that is known to be this node's own.
fn is_local(folder: &Path) -> bool {
    const LOCAL: [libc::c_long; 8] = [
        libc::EXT4_SUPER_MAGIC,
        libc::XFS_SUPER_MAGIC,
        libc::BTRFS_SUPER_MAGIC,
        libc::TMPFS_MAGIC,
        libc::OVERLAYFS_SUPER_MAGIC,
        libc::F2FS_SUPER_MAGIC,
        0x2fc1_2fc1, // ZFS
        0x8584_58f6, // ramfs
    ];
    let Ok(folder) = File::open(folder) else { return false };
    let mut facts = std::mem::MaybeUninit::uninit();
    // SAFETY: the descriptor is open, and `facts` is read only after `fstatfs` has filled it.
    unsafe { libc::fstatfs(folder.as_raw_fd(), facts.as_mut_ptr()) == 0 && LOCAL.contains(&facts.assume_init().f_type) }
}
