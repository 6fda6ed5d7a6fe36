//! Runs a job: its output, the signals that we get meanwhile, and what it leaves behind.

use std::cell::Cell;
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, select};
use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::base::output;
use crate::base::process_tree::{Member, ProcessTree};

/// Signals that ask the job to end, and those that are only passed on.
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const OTHERS: [Signal; 2] = [Signal::USR1, Signal::USR2];

const TICK: Duration = Duration::from_millis(25);
/// How long a profiler gets to save its report, once it has been asked to end.
const PROFILER_GRACE: Duration = Duration::from_secs(8);
/// How long a job that we end gets. If it has stalled, it will not react at all.
const ENDING_GRACE: Duration = Duration::from_secs(4);
/// What such a job is sent first. Nsight Compute saves its report on SIGINT.
const POLITELY: ReceivedSignal = ReceivedSignal { signal: Signal::INT, from_terminal: false };
/// How long leftover processes get after each signal.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// The same under `run`, while one of them handles the signal and so may be saving a checkpoint.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(30);

/// Asked often while a job runs; the job is ended when it says so.
pub type MustEnd<'a> = &'a mut dyn FnMut(&ProcessTree) -> bool;

pub struct Supervisor {
    tree: ProcessTree,
    signals: Receiver<ReceivedSignal>,
    /// The first request to end.
    asked: Cell<Option<ReceivedSignal>>,
}

/// A signal. As an error, it ends the command with that signal's exit code.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it was interrupted")]
pub struct ReceivedSignal {
    signal: Signal,
    /// The terminal has sent it to the whole process group.
    from_terminal: bool,
}

pub struct Outcome {
    pub status: ExitStatus,
    /// The signal by which we were asked to end.
    pub interrupted: Option<ReceivedSignal>,
    /// Whether the caller had the job ended.
    pub ended_by_us: bool,
}

impl Outcome {
    /// The status as a shell would give it.
    pub fn code(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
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

    pub fn code(self) -> u8 {
        128 + self.signal.as_raw() as u8
    }

    /// Whether it goes to our whole process group, from the terminal or from us. We pass SIGINT on
    /// as a terminal would, because a shell script acts on it only once its child has.
    fn is_for_the_group(self) -> bool {
        self.signal == Signal::INT || (self.from_terminal && self.signal == Signal::QUIT)
    }
}

impl Supervisor {
    pub fn new() -> Result<Supervisor> {
        // A signal that `nohup` or a shell has set to be ignored stays so, for us and for the job.
        let ignored = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |status| status.sigign);
        let wanted =
            ENDING.iter().chain(&OTHERS).map(|signal| signal.as_raw()).filter(|raw| ignored >> (raw - 1) & 1 == 0);
        // With SIGCHLD ignored the kernel would discard the job's exit status, so it gets a handler.
        let mut incoming = SignalsInfo::<WithOrigin>::new(wanted.chain([Signal::CHILD.as_raw()]))?;
        let (sender, signals) = crossbeam_channel::unbounded();
        std::thread::spawn(move || {
            for origin in &mut incoming {
                let signal = Signal::from_named_raw(origin.signal);
                let from_terminal = origin.cause == Cause::Kernel;
                signal.map(|signal| sender.send(ReceivedSignal { signal, from_terminal }));
            }
        });
        Ok(Supervisor { tree: ProcessTree::new()?, signals, asked: Cell::new(None) })
    }

    /// Runs a job with our own streams. It decides by itself how long it takes to end.
    pub fn run(&self, command: Command, must_end: MustEnd) -> Result<Outcome> {
        let outcome = self.watch(command, must_end, None, &crossbeam_channel::never(), &mut |_| ())?;
        if outcome.interrupted.is_some() {
            self.sweep(outcome.interrupted, CHECKPOINT_GRACE);
        } else if outcome.ended_by_us {
            self.sweep(Some(POLITELY), LEFTOVER_GRACE);
        }
        Ok(outcome)
    }

    /// Runs a profiler, gives each line that it or its job prints to `on_line`, and leaves no process.
    pub fn run_captured(
        &self,
        mut command: Command,
        must_end: MustEnd,
        on_line: &mut dyn FnMut(&[u8]),
    ) -> Result<Outcome> {
        self.check()?;
        let (reader, writer) = std::io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        signal_when_we_end(&mut command, Signal::TERM);
        let (sender, lines) = crossbeam_channel::bounded(256);
        std::thread::spawn(move || read_lines(reader, &sender));
        let outcome = self.watch(command, must_end, Some(PROFILER_GRACE), &lines, on_line)?;
        self.sweep(outcome.interrupted, LEFTOVER_GRACE);
        while let Ok(line) = lines.recv_timeout(LEFTOVER_GRACE) {
            on_line(&line);
        }
        Ok(outcome)
    }

    /// Fails if we have been asked to end, whether or not a job was running then.
    pub fn check(&self) -> Result<(), ReceivedSignal> {
        self.interrupted();
        self.asked.get().map_or(Ok(()), Err)
    }

    /// A new request to end.
    fn interrupted(&self) -> Option<ReceivedSignal> {
        let received = self.signals.try_iter().find(|received| ENDING.contains(&received.signal));
        self.asked.set(self.asked.get().or(received));
        received
    }

    fn watch(
        &self,
        mut command: Command,
        must_end: MustEnd,
        grace: Option<Duration>,
        lines: &Receiver<Vec<u8>>,
        on_line: &mut dyn FnMut(&[u8]),
    ) -> Result<Outcome> {
        let child = command.spawn().with_context(|| format!("could not start {}", command.get_program().display()))?;
        // It holds the pipe's writing end, and the reader would never see the end of the output.
        drop(command);
        let (root, mut lines) = (Pid::from_child(&child), lines.clone());
        let (mut interrupted, mut hinted): (Option<(ReceivedSignal, Instant)>, bool) = (None, false);
        let mut ending: Option<Instant> = None;
        loop {
            select! {
                recv(self.signals) -> received => {
                    let received = received?;
                    if hinted && received.signal == Signal::INT {
                        self.signal_all(Signal::KILL);
                    } else if received.signal != Signal::CHILD {
                        self.forward(root, received);
                    }
                    if ENDING.contains(&received.signal) {
                        interrupted.get_or_insert((received, Instant::now()));
                        self.asked.set(self.asked.get().or(Some(received)));
                    }
                }
                recv(lines) -> line => match line {
                    Ok(line) => on_line(&line),
                    Err(_) => lines = crossbeam_channel::never(),
                },
                default(TICK) => {}
            }
            if let Some(status) = reap(Some(root)) {
                // A terminal's signal may have ended the job before it has reached our channel.
                let late = || (!status.success()).then(|| std::thread::sleep(TICK)).and_then(|()| self.interrupted());
                let interrupted = interrupted.map(|(received, _)| received).or_else(late);
                return Ok(Outcome { status, interrupted, ended_by_us: ending.is_some() });
            }
            if ending.is_some_and(|since| since.elapsed() > ENDING_GRACE) {
                self.signal_all(Signal::KILL);
            } else if ending.is_none() && interrupted.is_none() && must_end(&self.tree) {
                self.forward(root, POLITELY);
                ending = Some(Instant::now());
            }
            let Some((ReceivedSignal { signal, .. }, since)) = interrupted else { continue };
            if grace.is_some_and(|grace| since.elapsed() > grace) {
                self.signal_all(Signal::KILL);
            } else if !hinted && signal == Signal::INT && since.elapsed() > LEFTOVER_GRACE {
                output::say("waiting for the job to end; press Ctrl-C again to kill it");
                hinted = true;
            }
        }
    }

    /// Nobody gets a signal twice: a second one would break into the handling of the first.
    fn forward(&self, root: Pid, received: ReceivedSignal) {
        let wants = |member: &&Member| match received.is_for_the_group() && member.shares_our_group() {
            true => !received.from_terminal,
            false => member.pid() == root.as_raw_pid(),
        };
        self.tree.members().iter().filter(wants).for_each(|member| member.signal(received.signal));
    }

    fn signal_all(&self, signal: Signal) {
        self.tree.members().iter().for_each(|member| member.signal(signal));
    }

    /// Ends what is left of a job whose first process is gone, politely first.
    fn sweep(&self, cause: Option<ReceivedSignal>, handling: Duration) {
        let mut signals: Vec<_> =
            cause.map(|cause| cause.signal).into_iter().chain([Signal::TERM, Signal::KILL]).collect();
        signals.dedup();
        for signal in signals {
            let had_it = |member: &Member| {
                member.shares_our_group()
                    && cause.is_some_and(|cause| cause.signal == signal && cause.is_for_the_group())
            };
            self.tree.members().iter().filter(|member| !had_it(member)).for_each(|member| member.signal(signal));
            let (start, mut hinted) = (Instant::now(), false);
            loop {
                let members = self.tree.members();
                if members.is_empty() {
                    reap(None);
                    return;
                }
                if start.elapsed() > LEFTOVER_GRACE {
                    if start.elapsed() > handling || !members.iter().any(|member| member.handles(signal)) {
                        break;
                    }
                    if !std::mem::replace(&mut hinted, true) {
                        output::say(format_args!(
                            "waiting up to {handling:?} for the rest of the job to end; Ctrl-C kills it"
                        ));
                    }
                }
                if signal == Signal::KILL
                    || self.interrupted().is_some_and(|again| hinted && again.signal == Signal::INT)
                {
                    self.signal_all(Signal::KILL);
                }
                std::thread::sleep(TICK);
            }
        }
        let pids: Vec<_> = self.tree.members().iter().map(|member| member.pid().to_string()).collect();
        output::warn(format_args!(
            "these processes of the job were killed but have not ended yet: {}",
            pids.join(", ")
        ));
    }
}

/// Has the kernel send `signal` to the command's process if we end before it, even by SIGKILL.
pub fn signal_when_we_end(command: &mut Command, signal: Signal) {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || Ok(process::set_parent_process_death_signal(Some(signal))?)) };
}

/// Collects every child that has ended, orphans too, and returns the status of `root` if it is one.
fn reap(root: Option<Pid>) -> Option<ExitStatus> {
    let ended = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
    ended.filter(|(pid, _)| Some(*pid) == root).map(|(_, status)| ExitStatus::from_raw(status.as_raw())).last()
}

/// A carriage return ends a line too, so that progress bars keep moving.
fn read_lines(pipe: PipeReader, lines: &Sender<Vec<u8>>) -> Option<()> {
    const LONGEST: usize = 64 << 10;
    let (mut reader, mut line) = (BufReader::new(pipe), Vec::new());
    while let Some(available) = reader.fill_buf().ok().filter(|bytes| !bytes.is_empty()) {
        let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = end.map_or(available.len(), |end| end + 1);
        (&mut reader).take(length as u64).read_to_end(&mut line).ok()?;
        if end.is_some() || line.len() > LONGEST {
            lines.send(std::mem::take(&mut line)).ok()?;
        }
    }
    (!line.is_empty()).then(|| _ = lines.send(line))
}
