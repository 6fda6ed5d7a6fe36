//! Runs a job, and deals with its output, the signals that we get meanwhile, and the processes that it leaves behind.
//!
//! A job can be ended in two ways, and the supervisor escalates in both:
//!
//! ```text
//! the watcher gives a reason   SIGINT ── 4 s ──► SIGKILL to every process
//! we get SIGINT, SIGTERM, …    forward it ── 8 s under a profiler, otherwise no limit ──► SIGKILL to every process
//! then, for leftovers          the same signal ── 2 s ──► SIGTERM ── 2 s ──► SIGKILL
//! ```

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, select};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::forwarding::Forwarder;
use super::output_lines::read_lines;
use super::signals::{self, ReceivedSignal, SIGNAL_EXIT_BASE};
use super::watcher::{StopReason, Watcher};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::base::process_tree::ProcessTree;

/// How often the supervisor polls a job that prints nothing.
const TICK: Duration = Duration::from_millis(25);
/// After we have forwarded a signal such as SIGTERM to a profiler, how long it gets to save its report before SIGKILL.
const PROFILER_GRACE: Duration = Duration::from_secs(8);
/// How long a job that we have decided to end gets before SIGKILL. It is short, because a stalled job will never react.
const ENDING_GRACE: Duration = Duration::from_secs(4);
/// The first signal for a job that we have decided to end. It is SIGINT, on which Nsight Compute saves its report.
const POLITE_SIGNAL: ReceivedSignal = ReceivedSignal { signal: Signal::INT, from_terminal: false };
/// How long the processes that outlive a job's first process get to exit, before they are sent the next, harder signal.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// How long the leftover processes of an interrupted job get to exit, if one of them has a handler for the signal and
/// so may be saving a checkpoint.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(30);
/// How many lines of a job's captured output may be queued for the [`Watcher`]. Beyond that, the job's writes block.
const QUEUED_LINES: usize = 256;

/// Starts jobs, passes our signals on to them, and ends their processes.
pub struct Supervisor {
    tree: ProcessTree,
    /// The signals that this process has received and not yet dealt with.
    signals: Receiver<ReceivedSignal>,
    /// The first signal that asked this process to end, such as a Ctrl-C.
    first_interrupt: Cell<Option<ReceivedSignal>>,
}

/// How a job ended.
pub struct Outcome {
    /// The exit status of the job's first process.
    pub status: ExitStatus,
    /// The signal that asked `rangeshim` to end while the job ran, if one came.
    pub interrupted: Option<ReceivedSignal>,
    /// The reason why `rangeshim` decided to end the job, or `None` if it did not.
    pub stopped: Option<StopReason>,
}

impl Outcome {
    /// The job's exit code as a shell would give it: 128 + N if signal N killed the job.
    pub fn code(&self) -> u8 {
        let code_of_signal = self.status.signal().map(|signal| i32::from(SIGNAL_EXIT_BASE) + signal);
        self.status.code().or(code_of_signal).unwrap_or(1) as u8
    }

    /// Our own exit code, for a subcommand that passes on the job's exit code. If the job died of the user's Ctrl-C,
    /// this process dies of it too: see [`ReceivedSignal::exit`].
    pub fn exit_code(&self) -> ExitCode {
        match self.interrupted {
            // Both codes are 128 + N if the job has died of the same signal N that interrupted us.
            Some(signal) if signal.code() == self.code() => signal.exit(),
            _ => self.code().into(),
        }
    }

    /// Whether the job ended with an error, and not because we ended it.
    pub fn has_failed(&self) -> bool {
        self.stopped.is_none() && !self.status.success()
    }

    pub fn has_stalled(&self) -> bool {
        self.stopped == Some(StopReason::Stalled)
    }
}

/// A job whose first process has exited. Other processes of the job may still be running.
struct EndedJob {
    outcome: Outcome,
    /// The error that the job's [`Watcher`] returned, if any. It is passed on only after the job's leftover processes
    /// have been ended.
    watcher_result: Result<()>,
}

impl Supervisor {
    /// Makes this process the subreaper of the jobs that it will start, and installs its signal handlers.
    pub fn new() -> Result<Supervisor> {
        Ok(Supervisor { tree: ProcessTree::new()?, signals: signals::listen()?, first_interrupt: Cell::new(None) })
    }

    /// Runs a job without capturing its output. After we have forwarded it a signal, the job's first process may take
    /// as long as it likes to exit. Processes that outlive it are ended only if a signal interrupted the job, or
    /// `watcher` stopped it.
    pub fn run(&self, command: Command, watcher: &mut dyn Watcher) -> Result<Outcome> {
        let no_lines = crossbeam_channel::never();
        let EndedJob { outcome, watcher_result } = self.spawn_and_watch(command, watcher, None, &no_lines)?;
        if outcome.interrupted.is_some() {
            // A signal such as SIGTERM has interrupted us, and the job's first process has exited. Send the same signal
            // to the job's remaining processes, and give them long to exit, since they may be saving a checkpoint.
            self.end_leftovers(outcome.interrupted, CHECKPOINT_GRACE);
        } else if outcome.stopped.is_some() {
            // We have ended the job ourselves, with SIGINT. Its leftover processes get that signal too, and only a
            // short time to exit.
            self.end_leftovers(Some(POLITE_SIGNAL), LEFTOVER_GRACE);
        }
        watcher_result.map(|()| outcome)
    }

    /// Runs a profiler or a job, gives each line of its output to `watcher`, and then ends every process that is left.
    pub fn run_captured(&self, mut command: Command, watcher: &mut dyn Watcher) -> Result<Outcome> {
        // Nothing is started if a signal such as Ctrl-C has already asked us to end.
        self.check()?;
        let (reader, writer) = std::io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        signals::signal_when_we_end(&mut command, Signal::TERM);
        let (sender, lines) = crossbeam_channel::bounded(QUEUED_LINES);
        std::thread::spawn(move || read_lines(reader, &sender));

        let ended = self.spawn_and_watch(command, watcher, Some(PROFILER_GRACE), &lines)?;
        let EndedJob { outcome, watcher_result } = ended;
        self.end_leftovers(outcome.interrupted, LEFTOVER_GRACE);
        // The job has ended, but its last lines of output may still be in the pipe, so pass those to `watcher`. The
        // timeout keeps us from waiting for ever if a process that we could not kill holds the pipe open.
        while let Ok(line) = lines.recv_timeout(LEFTOVER_GRACE) {
            watcher.line(&line, outcome.stopped);
        }
        watcher_result.map(|()| outcome)
    }

    /// Fails if a signal has ever asked this process to end, whether or not a job was running then.
    pub fn check(&self) -> Result<(), ReceivedSignal> {
        self.take_interrupt(&self.signals);
        self.first_interrupt.get().map_or(Ok(()), Err)
    }

    /// Takes queued signals from `signals` until one asks this process to end, and returns that one. Those before it
    /// are dropped.
    fn take_interrupt(&self, signals: &Receiver<ReceivedSignal>) -> Option<ReceivedSignal> {
        let received = signals.try_iter().find(|received| received.asks_to_end())?;
        self.remember_interrupt(received);
        Some(received)
    }

    fn remember_interrupt(&self, received: ReceivedSignal) {
        self.first_interrupt.set(self.first_interrupt.get().or(Some(received)));
    }

    /// Starts the job and watches it until its first process has exited, while a thread forwards our signals to it.
    /// `watcher` is polled for whether to end the job, and is given the `lines` of the job's output. With a
    /// `kill_after`, the job is killed that long after a signal that asks it to end.
    fn spawn_and_watch(
        &self,
        mut command: Command,
        watcher: &mut dyn Watcher,
        kill_after: Option<Duration>,
        lines: &Receiver<Vec<u8>>,
    ) -> Result<EndedJob> {
        let child = command.spawn().with_context(|| format!("could not start {}", command.get_program().display()))?;
        // If the job's output is captured, `command` holds a copy of the pipe's write end. Until that is closed, our
        // reader never sees end-of-file.
        drop(command);
        let forwarder = Forwarder { tree: &self.tree, root: Pid::from_child(&child), kills_at_interrupt: false.into() };
        let (sender, forwarded) = crossbeam_channel::unbounded();
        let mut ended = std::thread::scope(|scope| {
            // Dropping this channel's sender, at the end of the closure, stops the thread that forwards our signals to
            // the job. Otherwise `thread::scope` would wait for that thread for ever.
            let (_stops_when_dropped, stop) = crossbeam_channel::bounded(0);
            let forwarder = &forwarder;
            let signals = &self.signals;
            scope.spawn(move || forwarder.run(signals, &sender, &stop));
            let job = RunningJob {
                supervisor: self,
                forwarder,
                forwarded: &forwarded,
                kill_after,
                interrupt: None,
                stopped: None,
                stopping_since: None,
                watcher_result: Ok(()),
            };
            job.watch_until_exit(watcher, lines.clone())
        });

        // A signal such as SIGTERM may have been forwarded to the job just as it exited, after our last check for
        // signals. Check once more, so that the job is still reported as interrupted.
        let outcome = &mut ended.outcome;
        outcome.interrupted = outcome.interrupted.or_else(|| self.take_interrupt(&forwarded));
        // A terminal signals the job and us at once, so the job can die of a Ctrl-C before our handler has queued ours.
        // Wait a moment for it, so that an interrupted job is not reported as failed.
        if outcome.interrupted.is_none() && !outcome.status.success() {
            std::thread::sleep(TICK);
            outcome.interrupted = self.take_interrupt(&self.signals);
        }
        Ok(ended)
    }

    /// Ends the processes that have outlived a job's first process. They are sent ever harder signals until all have
    /// exited: first `cause`, the signal that ended the job, if there was one, then SIGTERM, and then SIGKILL. After
    /// each they get a short time, or up to `handler_grace` while one of them has a handler for that signal. If some
    /// outlast even SIGKILL, the user is warned.
    fn end_leftovers(&self, cause: Option<ReceivedSignal>, handler_grace: Duration) {
        let mut escalation = Vec::from_iter(cause.map(|cause| cause.signal));
        escalation.extend([Signal::TERM, Signal::KILL]);
        escalation.dedup();
        for signal in escalation {
            // We or the terminal send a signal such as SIGINT to the job's whole process group. If such a signal ended
            // the job, the group's surviving processes are not sent it again, which would interrupt their handlers.
            let has_reached_our_group = cause.is_some_and(|cause| cause.signal == signal && cause.is_for_the_group());
            for process in self.tree.members() {
                let has_had_it = has_reached_our_group && process.shares_our_group();
                if !has_had_it {
                    process.signal(signal);
                }
            }
            if self.await_leftovers(signal, handler_grace) {
                return;
            }
        }
        let pids: Vec<_> = self.tree.members().iter().map(|process| process.pid().to_string()).collect();
        output::warn(format_args!(
            "these processes of the job were killed but have not ended yet: {}",
            pids.join(", ")
        ));
    }

    /// Waits for a job's leftover processes to exit after `signal`, and returns whether all have. The wait lasts
    /// [`LEFTOVER_GRACE`], or up to `handler_grace` while some process has a handler for the signal.
    fn await_leftovers(&self, signal: Signal, handler_grace: Duration) -> bool {
        let start = AwakeInstant::now();
        let mut has_offered_ctrl_c = false;
        loop {
            let leftovers = self.tree.members();
            if leftovers.is_empty() {
                reap_children(None);
                return true;
            }
            if start.elapsed() > LEFTOVER_GRACE {
                if start.elapsed() > handler_grace || !leftovers.iter().any(|process| process.handles(signal)) {
                    return false;
                }
                if !has_offered_ctrl_c {
                    has_offered_ctrl_c = true;
                    output::say(format_args!(
                        "waiting up to {handler_grace:?} for the rest of the job to end; Ctrl-C kills it"
                    ));
                }
            }
            // While we wait for the job's remaining processes to exit, Ctrl-C kills them, but only after we have
            // printed that it will. A Ctrl-C before that message is discarded.
            let user_asks_to_kill = || {
                let interrupt = self.take_interrupt(&self.signals);
                interrupt.is_some_and(|interrupt| has_offered_ctrl_c && interrupt.signal == Signal::INT)
            };
            // SIGKILL is sent again in each round, because a process may have forked since the job's processes were
            // last listed.
            if signal == Signal::KILL || user_asks_to_kill() {
                self.tree.signal_all(Signal::KILL);
            }
            std::thread::sleep(TICK);
        }
    }
}

/// A signal that has asked this process and its job to end, and when the supervisor saw it.
#[derive(Clone, Copy)]
struct Interrupt {
    received: ReceivedSignal,
    seen_at: AwakeInstant,
}

impl Interrupt {
    fn seen_now(received: ReceivedSignal) -> Interrupt {
        Interrupt { received, seen_at: AwakeInstant::now() }
    }
}

/// The supervisor's state for one job, from its start until its first process exits.
struct RunningJob<'a> {
    supervisor: &'a Supervisor,
    forwarder: &'a Forwarder<'a>,
    /// The signals that the forwarding thread has passed on to the job.
    forwarded: &'a Receiver<ReceivedSignal>,
    /// How long after a signal that asks the job to end it is killed. With `None`, only the user's second Ctrl-C kills
    /// it.
    kill_after: Option<Duration>,
    interrupt: Option<Interrupt>,
    /// The reason for ending the job, once the job's [`Watcher`] has given one.
    stopped: Option<StopReason>,
    /// When the job was sent [`POLITE_SIGNAL`], because its [`Watcher`] asked to end it.
    stopping_since: Option<AwakeInstant>,
    watcher_result: Result<()>,
}

impl RunningJob<'_> {
    /// Handles signals and `lines` of output, and polls `watcher`, until the job's first process has exited.
    fn watch_until_exit(mut self, watcher: &mut dyn Watcher, mut lines: Receiver<Vec<u8>>) -> EndedJob {
        loop {
            self.await_signal_or_line(watcher, &mut lines);
            if let Some(status) = reap_children(Some(self.forwarder.root)) {
                let interrupted = self.interrupt.map(|interrupt| interrupt.received);
                let outcome = Outcome { status, interrupted, stopped: self.stopped };
                return EndedJob { outcome, watcher_result: self.watcher_result };
            }
            // If we have sent the job SIGINT to end it (`stopping_since`) and it has outlasted the grace period, kill
            // it. If neither we nor an outside signal (`interrupt`) is ending it yet, ask `watcher` whether to end it.
            if self.stopping_since.is_some_and(|since| since.elapsed() > ENDING_GRACE) {
                self.supervisor.tree.signal_all(Signal::KILL);
            } else if self.stopping_since.is_none() && self.interrupt.is_none() {
                self.poll_watcher(watcher);
            }
            if let Some(interrupt) = self.interrupt {
                // If the job is slow to end, this kills it, or tells the user that a second Ctrl-C will.
                self.escalate_interrupt(interrupt);
            }
        }
    }

    /// Waits up to one [`TICK`] for a line of the job's output or for a signal that was forwarded to the job. A line
    /// goes to `watcher`, and a signal is recorded if it asks the job to end.
    fn await_signal_or_line(&mut self, watcher: &mut dyn Watcher, lines: &mut Receiver<Vec<u8>>) {
        select! {
            recv(self.forwarded) -> received => {
                if let Ok(received) = received
                    && received.asks_to_end()
                {
                    // Remember the first signal that asks us to end, such as Ctrl-C. The supervisor remembers it too,
                    // beyond the end of this job, so that its `check` fails from now on.
                    self.interrupt.get_or_insert(Interrupt::seen_now(received));
                    self.supervisor.remember_interrupt(received);
                }
            }
            recv(lines) -> line => match line {
                Ok(line) => watcher.line(&line, self.stopped),
                // The job's output has ended. Its channel is replaced, because a disconnected one is always ready, and
                // would make the caller's loop spin.
                Err(_) => *lines = crossbeam_channel::never(),
            },
            default(TICK) => {}
        }
    }

    /// Asks `watcher` whether to end the job, and records its reason in `stopped`. If it gives one, or returns an
    /// error, the job is sent SIGINT (`POLITE_SIGNAL`), and `stopping_since` starts the countdown to SIGKILL.
    fn poll_watcher(&mut self, watcher: &mut dyn Watcher) {
        match watcher.check(&self.supervisor.tree) {
            Ok(reason) => self.stopped = reason,
            Err(error) => {
                self.stopped = Some(StopReason::Error);
                self.watcher_result = Err(error);
            }
        }
        // While `watcher` was deciding whether to end the job, a signal such as SIGTERM may have reached the job from
        // outside. The job may then be saving a checkpoint and must not be killed, so we cancel that decision, unless
        // `watcher` has failed with an error.
        self.interrupt = self.supervisor.take_interrupt(self.forwarded).map(Interrupt::seen_now);
        if self.interrupt.is_some() && self.watcher_result.is_ok() {
            self.stopped = None;
        } else if self.stopped.is_some() {
            self.forwarder.forward(POLITE_SIGNAL);
            self.stopping_since = Some(AwakeInstant::now());
        }
    }

    /// Deals with a job that still runs after a signal has asked it to end. Kills the job once `kill_after` has passed.
    /// Until then, if the job is slow to react to Ctrl-C, tells the user once that a second Ctrl-C kills it.
    fn escalate_interrupt(&self, interrupt: Interrupt) {
        if self.kill_after.is_some_and(|limit| interrupt.seen_at.elapsed() > limit) {
            self.supervisor.tree.signal_all(Signal::KILL);
        } else if interrupt.received.signal == Signal::INT && interrupt.seen_at.elapsed() > LEFTOVER_GRACE {
            // Setting this flag also makes the thread that forwards signals answer the next SIGINT with SIGKILL.
            let has_told_the_user = self.forwarder.kills_at_interrupt.swap(true, Relaxed);
            if !has_told_the_user {
                output::say("waiting for the job to end; press Ctrl-C again to kill it");
            }
        }
    }
}

/// Reaps every child process that has exited, adopted orphans too. Returns the exit status of `root`, the job's first
/// process, if it is among them.
fn reap_children(root: Option<Pid>) -> Option<ExitStatus> {
    let mut root_status = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if Some(pid) == root {
            root_status = Some(ExitStatus::from_raw(status.as_raw()));
        }
    }
    root_status
}
