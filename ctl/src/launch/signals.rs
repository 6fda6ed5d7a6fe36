//! The signals that we get while a job runs.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use crossbeam_channel::Receiver;
use rustix::process::{self, Signal};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

/// The signals that ask `rangeshim` and its job to end.
const ENDING_SIGNALS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// The signals that are passed on to the job, and mean nothing to `rangeshim` itself.
const PASSED_ON_SIGNALS: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// A shell reports a process that was killed by signal N as exit code 128 + N.
pub(super) const SIGNAL_EXIT_BASE: u8 = 128;

/// A signal that this process has received. Returned as an error, it ends the command with that signal's exit code.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it was interrupted")]
pub struct ReceivedSignal {
    pub(super) signal: Signal,
    /// Whether the terminal sent the signal, as for Ctrl-C. The rest of our process group has then received it too.
    pub(super) from_terminal: bool,
}

impl ReceivedSignal {
    /// Our exit code after this signal. After a Ctrl-C we die of it instead, because only then does
    /// a shell stop the script or the loop that we are part of.
    pub fn exit(self) -> ExitCode {
        if self.from_terminal {
            _ = signal_hook::low_level::emulate_default_handler(self.signal.as_raw());
        }
        ExitCode::from(self.code())
    }

    /// The exit code that a shell reports for a process that this signal has killed.
    pub fn code(self) -> u8 {
        SIGNAL_EXIT_BASE + self.signal.as_raw() as u8
    }

    pub(super) fn asks_to_end(self) -> bool {
        ENDING_SIGNALS.contains(&self.signal)
    }

    /// Whether this signal goes to every process in our process group, and not only to the job's first process. We send
    /// SIGINT to the group as a terminal would, because a shell script acts on SIGINT only after its child has.
    pub(super) fn is_for_the_group(self) -> bool {
        self.signal == Signal::INT || (self.from_terminal && self.signal == Signal::QUIT)
    }
}

/// Installs our signal handlers, and returns a channel that gets each signal that arrives.
pub(super) fn listen() -> Result<Receiver<ReceivedSignal>> {
    // A signal that `nohup` or a shell has set to be ignored stays so, for us and for the job.
    let ignored = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |status| status.sigign);
    let is_ignored = |number: i32| ignored >> (number - 1) & 1 != 0;
    let numbers = ENDING_SIGNALS.iter().chain(&PASSED_ON_SIGNALS).map(|signal| signal.as_raw());
    let wanted = numbers.filter(|number| !is_ignored(*number));
    // With SIGCHLD ignored the kernel would discard the job's exit status, so it gets a handler.
    let mut incoming = SignalsInfo::<WithOrigin>::new(wanted.chain([Signal::CHILD.as_raw()]))?;
    let (sender, signals) = crossbeam_channel::unbounded();
    std::thread::spawn(move || {
        for origin in &mut incoming {
            if let Some(signal) = Signal::from_named_raw(origin.signal) {
                _ = sender.send(ReceivedSignal { signal, from_terminal: origin.cause == Cause::Kernel });
            }
        }
    });
    Ok(signals)
}

/// Has the kernel send `signal` to the command's process if we end before it, even by SIGKILL.
pub fn signal_when_we_end(command: &mut Command, signal: Signal) {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(process::set_parent_process_death_signal(Some(signal))?)) };
}

/// Whether this process was started with SIGPIPE ignored.
static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// A constructor that notes whether this process was started with SIGPIPE ignored. It runs before Rust's runtime, which
/// sets SIGPIPE to be ignored before `main`, and resets it to the default in each child.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: a `sigaction` is valid as zeros, and with no new action the call only fills it.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action
        };
        WAS_SIGPIPE_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Has the command's process ignore SIGPIPE if whoever started us did.
pub(super) fn pass_on_sigpipe(command: &mut Command) {
    if WAS_SIGPIPE_IGNORED.load(Relaxed) {
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
}
