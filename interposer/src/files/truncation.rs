//! Keeps the job alive if someone truncates a rank's journal file while the process has it memory-mapped.
//!
//! The next write to a truncated journal raises `SIGBUS`. Our handler puts blank memory in the place of that one
//! mapping, and the write is then made again. Any other `SIGBUS` goes to the job's own action.
//!
//! Our handler stays *in front*: it remains the one installed with Linux even if the job installs a handler later, and
//! it passes other signals on to the job's. The job never sees ours: the hooks of `sigaction` and `signal` call
//! [`stay_in_front`] after a change, and show the job its own action in the place of ours. Everything here may run
//! inside a signal handler.
//!
//! If the job installs a handler without going through our hooks, it gets ours as the previous handler, and may pass
//! signals on to it. Putting ours in front again would make the two call each other for ever, so the job's handler is
//! then left in front.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::base::thread::MAX_RANKS;
use crate::loader::signal_functions;

/// The start address and the length of each memory-mapped journal file. Each rank has one journal, and the spare
/// entries are for journals that were made and then not needed.
static MAPPINGS: [[AtomicUsize; 2]; 4 * MAX_RANKS] = [const { [const { AtomicUsize::new(0) }; 2] }; 4 * MAX_RANKS];
static MAPPED: AtomicUsize = AtomicUsize::new(0);
/// The id of the process that has mapped the journal files. Only that process may install our `SIGBUS` handler: a child
/// of `vfork` shares this memory, and would overwrite the parent's `JOBS_ACTION`.
static GUARDED_PROCESS: AtomicU32 = AtomicU32::new(0);
/// The job's own action for `SIGBUS`, as a [`JobsAction`] packed into one word.
static JOBS_ACTION: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// The parts of the job's `sigaction` for `SIGBUS` that are overwritten when our handler is installed: its handler,
/// `SA_SIGINFO` and `SA_RESETHAND`. The job's signal mask and its other flags stay installed.
#[derive(Clone, Copy)]
struct JobsAction {
    handler: usize,
    takes_info: bool,
    is_for_one_use: bool,
}

impl JobsAction {
    /// No handler's address uses the top two bits, so they hold `SA_SIGINFO` and `SA_RESETHAND`. The job's action then
    /// fits in one word, which our signal handler can read without a lock.
    const TAKES_INFO: usize = 1 << 63;
    const FOR_ONE_USE: usize = 1 << 62;

    /// Returns the job's own action for `SIGBUS`, which our handler has replaced. [`JOBS_ACTION`] packs it into one
    /// word, so that a signal handler can read it without a lock. The top two bits stand for `SA_SIGINFO` and
    /// `SA_RESETHAND`, and the rest is the handler's address.
    fn load() -> JobsAction {
        let word = JOBS_ACTION.load(SeqCst);
        JobsAction {
            handler: word & !(Self::TAKES_INFO | Self::FOR_ONE_USE),
            takes_info: word & Self::TAKES_INFO != 0,
            is_for_one_use: word & Self::FOR_ONE_USE != 0,
        }
    }

    /// Packs the handler and two flags of the job's `action` into [`JOBS_ACTION`].
    fn store(action: &libc::sigaction) {
        let bit_for = |flag: c_int, bit: usize| if action.sa_flags & flag != 0 { bit } else { 0 };
        let flags = bit_for(libc::SA_SIGINFO, Self::TAKES_INFO) | bit_for(libc::SA_RESETHAND, Self::FOR_ONE_USE);
        JOBS_ACTION.store(action.sa_sigaction | flags, SeqCst);
    }
}

fn our_handler() -> usize {
    handle as *const () as usize
}

/// Protects the mapping at `start` against truncation of its file: on a `SIGBUS` there, our handler replaces it with
/// zeroed memory. So the mapping must never be unmapped, and all zeros must be valid contents for it.
pub fn guard(start: usize, length: usize) {
    // Record the mapping in the next free entry of `MAPPINGS`, the fixed table in which our `SIGBUS` handler looks up a
    // fault's address. If the table is full, the mapping is not protected against truncation.
    let Some([its_start, its_length]) = MAPPINGS.get(MAPPED.fetch_add(1, SeqCst)) else { return };
    its_start.store(start, SeqCst);
    its_length.store(length, SeqCst);
    // Install our `SIGBUS` handler if this is the first journal file that this process maps. `GUARDED_PROCESS` holds a
    // pid and not a flag, so that this is done again in a forked child that maps a journal of its own.
    if GUARDED_PROCESS.swap(std::process::id(), SeqCst) != std::process::id() {
        stay_in_front();
    }
}

/// Returns the `sigaction` that is really installed for `SIGBUS`, whether it is ours or the job's.
fn installed_action() -> libc::sigaction {
    // SAFETY: a `sigaction` is valid as zeros, and with no new action the call only fills it.
    unsafe {
        let mut action = std::mem::zeroed();
        signal_functions::sigaction(libc::SIGBUS, std::ptr::null(), &mut action);
        action
    }
}

pub fn is_our_handler(handler: usize) -> bool {
    handler == our_handler()
}

/// Whether our handler is the one installed for `SIGBUS`, and so gets the signal before any handler of the job's.
pub fn is_in_front() -> bool {
    MAPPED.load(SeqCst) != 0 && is_our_handler(installed_action().sa_sigaction)
}

/// Installs our `SIGBUS` handler, and saves the action that it replaces so that other signals can be passed on to that.
/// Does nothing unless this process has mapped a journal file.
pub fn stay_in_front() {
    // Only the process that mapped the journal files may install our `SIGBUS` handler. A child of `vfork` shares this
    // memory, and would overwrite the parent's saved copy of the job's `SIGBUS` action.
    if GUARDED_PROCESS.load(SeqCst) != std::process::id() {
        return;
    }
    let mut action = installed_action();
    if action.sa_sigaction != our_handler() {
        JobsAction::store(&action);
        action.sa_sigaction = our_handler();
        // Our handler needs the fault's address, and must stay installed after a signal. The job's signal mask and its
        // other flags are kept.
        action.sa_flags = (action.sa_flags | libc::SA_SIGINFO) & !libc::SA_RESETHAND;
        // SAFETY: the handler has the signature that `SA_SIGINFO` asks for.
        unsafe { signal_functions::sigaction(libc::SIGBUS, &action, std::ptr::null_mut()) };
    }
}

/// Returns the job's own handler for `SIGBUS`. Ours passes it each signal that a truncated journal file did not cause.
pub fn jobs_handler() -> usize {
    JobsAction::load().handler
}

/// If `action` names our `SIGBUS` handler, rewrites it with the job's own handler and flags, so that the job sees what
/// it would without us.
pub fn show_jobs_action(action: &mut libc::sigaction) {
    if action.sa_sigaction == our_handler() {
        let jobs = JobsAction::load();
        action.sa_sigaction = jobs.handler;
        // Installing our handler set `SA_SIGINFO` and cleared `SA_RESETHAND`, so both are put back as the job had them.
        action.sa_flags &= if jobs.takes_info { !0 } else { !libc::SA_SIGINFO };
        action.sa_flags |= if jobs.is_for_one_use { libc::SA_RESETHAND } else { 0 };
    }
}

/// Maps zeroed memory over the mapped journal file that contains `address`. Returns false if no journal contains it, or
/// if the mapping fails. Our `SIGBUS` handler calls this after the file has been truncated, so that the faulting access
/// succeeds when it is retried.
fn blank_journal_at(address: usize) -> bool {
    let mut mappings = MAPPINGS.iter().map(|[start, length]| (start.load(SeqCst), length.load(SeqCst)));
    // An address below `start` wraps to a huge number, so one comparison checks both bounds.
    let Some((start, length)) = mappings.find(|(start, length)| address.wrapping_sub(*start) < *length) else {
        return false;
    };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: only the mapping of one of our journal files is replaced, and all zeros are a valid `Journal`. Every
    // thread has an `errno`.
    unsafe {
        // A signal handler must leave `errno` as the interrupted code had it.
        let errno = *libc::__errno_location();
        let blank = libc::mmap(start as *mut c_void, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        *libc::__errno_location() = errno;
        blank != libc::MAP_FAILED
    }
}

/// Our handler for `SIGBUS`. After a fault inside a truncated journal file, it maps zeroed memory there, and the thread
/// goes on. Any other `SIGBUS` is treated as the job's own `sigaction` says: ignored, fatal, or passed to the job's
/// handler.
extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: Linux gives a valid `info`. A positive `si_code` means a memory fault, for which `si_addr` is set.
    let fault = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    if fault.is_some_and(blank_journal_at) {
        return;
    }
    let jobs = JobsAction::load();
    // SAFETY: the job's handler is called with the signature that its `SA_SIGINFO` flag calls for. The only handler
    // that is installed here is the job's own `SIG_DFL` or `SIG_IGN`.
    unsafe {
        match jobs.handler {
            libc::SIG_IGN if fault.is_none() => {}
            // The job has no handler, and this `SIGBUS` must end the process, so the job's action is installed in place
            // of ours. A memory fault then recurs when this handler returns, and is fatal even if ignored. A signal
            // that was sent, as by `kill`, is raised again.
            libc::SIG_DFL | libc::SIG_IGN => {
                let action = libc::sigaction { sa_sigaction: jobs.handler, sa_flags: 0, ..installed_action() };
                signal_functions::sigaction(signal, &action, std::ptr::null_mut());
                if fault.is_none() {
                    libc::raise(signal);
                }
            }
            handler => {
                // Linux resets a handler that has `SA_RESETHAND` to `SIG_DFL` before it runs. Do the same to our saved
                // copy of the job's `SIGBUS` action.
                if jobs.is_for_one_use {
                    JOBS_ACTION.store(libc::SIG_DFL, SeqCst);
                }
                type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                match jobs.takes_info {
                    true => std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context),
                    false => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
                }
            }
        }
    }
}
