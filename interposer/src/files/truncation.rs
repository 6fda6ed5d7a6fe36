//! Keeps the job alive if someone truncates a journal that is mapped.
//!
//! The next write to it raises `SIGBUS`. The handler puts blank memory in the place of that one mapping, and the write is
//! then made again. Any other `SIGBUS` goes where it went before.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::race::OnceBox;

use crate::base::thread::MAX_RANKS;

/// The start and the length of each mapped journal. There is room for those that ranks have made in vain.
static MAPPINGS: [[AtomicUsize; 2]; 4 * MAX_RANKS] = [const { [const { AtomicUsize::new(0) }; 2] }; 4 * MAX_RANKS];
static MAPPED: AtomicUsize = AtomicUsize::new(0);
static EARLIER: OnceBox<libc::sigaction> = OnceBox::new();

/// The mapping must never be unmapped, and must hold only what is valid as zeros.
pub fn guard(start: usize, length: usize) {
    let number = MAPPED.fetch_add(1, SeqCst);
    let Some([its_start, its_length]) = MAPPINGS.get(number) else { return };
    its_start.store(start, SeqCst);
    its_length.store(length, SeqCst);
    if number == 0 {
        // SAFETY: a `sigaction` is valid as zeros, and the handler has the signature that `SA_SIGINFO` asks for.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGBUS, std::ptr::null(), &mut action);
            _ = EARLIER.set(Box::new(action));
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = (action.sa_flags | libc::SA_SIGINFO) & !libc::SA_RESETHAND;
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives a valid `info`, which has an address if the code is that of a fault. Only a journal's own
    // mapping is replaced. The earlier handler is called with the signature that its flags name.
    unsafe {
        let (is_fault, errno) = ((*info).si_code > 0, *libc::__errno_location());
        let mut mappings = MAPPINGS.iter().map(|[start, length]| (start.load(SeqCst), length.load(SeqCst)));
        if let Some((start, length)) =
            mappings.find(|(start, length)| is_fault && ((*info).si_addr() as usize).wrapping_sub(*start) < *length)
        {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            if libc::mmap(start as *mut c_void, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
                != libc::MAP_FAILED
            {
                *libc::__errno_location() = errno;
                return;
            }
        }
        let Some(earlier) = EARLIER.get() else { return };
        match earlier.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            // Those that end the process, or are for one use only, must be in place themselves. A fault then comes again.
            handler
                if handler == libc::SIG_DFL
                    || handler == libc::SIG_IGN
                    || earlier.sa_flags & libc::SA_RESETHAND != 0 =>
            {
                libc::sigaction(signal, earlier, std::ptr::null_mut());
                if !is_fault {
                    libc::raise(signal);
                }
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                    signal, info, context,
                );
            }
            handler => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
