//! Catches the signals that this `rangeshim` process receives while a job runs.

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

/// A signal that this process has received. If it is returned as an error, `rangeshim` exits with 128 + the signal's
/// number.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it was interrupted")]
pub struct ReceivedSignal {
    pub(super) signal: Signal,
    /// Whether the terminal sent the signal, as for Ctrl-C. The rest of our process group has then received it too.
    pub(super) from_terminal: bool,
}

impl ReceivedSignal {
    /// Returns our exit code after this signal. If the terminal sent the signal, as for Ctrl-C, this process dies of it
    /// instead, because only then does a shell stop the script or the loop that has run us.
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

    /// Whether this signal should reach all the job's processes in our process group, and not only the job's first
    /// process. We send SIGINT to the group as a terminal would, because a shell script acts on SIGINT only after its
    /// child has.
    pub(super) fn is_for_the_group(self) -> bool {
        self.signal == Signal::INT || (self.from_terminal && self.signal == Signal::QUIT)
    }
}

/// Installs our signal handlers, and returns a channel that gets each signal that arrives.
pub(super) fn listen() -> Result<Receiver<ReceivedSignal>> {
    // Find the signals that we were started with ignored, as under `nohup`. We install no handler for those, so that
    // they stay ignored both for us and for the job.
    let ignored = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |status| status.sigign);
    // `ignored` is a bit mask, in which bit N - 1 stands for signal N.
    let is_ignored = |number: i32| ignored >> (number - 1) & 1 != 0;
    let numbers = ENDING_SIGNALS.iter().chain(&PASSED_ON_SIGNALS).map(|signal| signal.as_raw());
    let wanted = numbers.filter(|number| !is_ignored(*number));
    // SIGCHLD always gets a handler, because Linux would discard the job's exit status if that signal were ignored.
    let mut incoming = SignalsInfo::<WithOrigin>::new(wanted.chain([Signal::CHILD.as_raw()]))?;
    let (sender, signals) = crossbeam_channel::unbounded();
    std::thread::spawn(move || {
        for origin in &mut incoming {
            if let Some(signal) = Signal::from_named_raw(origin.signal) {
                // The signals of a terminal, such as Ctrl-C, come from the kernel, whereas those of `kill` come from a
                // process.
                _ = sender.send(ReceivedSignal { signal, from_terminal: origin.cause == Cause::Kernel });
            }
        }
    });
    Ok(signals)
}

/// Has Linux send `signal` to the process that `command` spawns if this process ends first, even by SIGKILL.
pub fn signal_when_we_end(command: &mut Command, signal: Signal) {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(process::set_parent_process_death_signal(Some(signal))?)) };
}

/// Whether this process was started with SIGPIPE ignored.
static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// A constructor that records whether this process was started with SIGPIPE ignored. It must run before Rust's runtime,
/// which ignores SIGPIPE before `main`, and resets it to the default in each child process.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    /// Records whether this process was started with SIGPIPE ignored, so that the job can be started in the same way.
    /// This runs before `main`, because by then Rust's runtime has set SIGPIPE to be ignored in any case.
    extern "C" fn note() {
        // SAFETY: all zeros is a valid `sigaction` struct, and with a null new action the call only fills in `action`.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action
        };
        WAS_SIGPIPE_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note
};

/// Has the process that `command` spawns ignore SIGPIPE, if this process was started with SIGPIPE ignored.
pub(super) fn pass_on_sigpipe(command: &mut Command) {
    if WAS_SIGPIPE_IGNORED.load(Relaxed) {
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // Rust has reset SIGPIPE to its default action in the child by now, so the child must be told again to
                // ignore it.
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
}
