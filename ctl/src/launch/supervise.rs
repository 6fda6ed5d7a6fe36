//! Runs a job: its output, the signals that we get meanwhile, and what it leaves behind.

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
use super::signals::{self, ENDING, ReceivedSignal};
use super::watcher::{StopReason, Watcher};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::base::process_tree::{JobProcess, ProcessTree};

const TICK: Duration = Duration::from_millis(25);
/// How long a profiler gets to save its report, once it has been asked to end.
const PROFILER_GRACE: Duration = Duration::from_secs(8);
/// How long a job that we end gets. If it has stalled, it will not react at all.
const ENDING_GRACE: Duration = Duration::from_secs(4);
/// What a job that we end is sent first. Nsight Compute saves its report on SIGINT.
const POLITELY: ReceivedSignal = ReceivedSignal { signal: Signal::INT, from_terminal: false };
/// How long leftover processes get after each signal.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// How long they get under `run`, while one of them handles the signal and so may be saving a checkpoint.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(30);

pub struct Supervisor {
    tree: ProcessTree,
    signals: Receiver<ReceivedSignal>,
    /// The first request to end.
    asked: Cell<Option<ReceivedSignal>>,
}

pub struct Outcome {
    pub status: ExitStatus,
    /// The signal by which we were asked to end.
    pub interrupted: Option<ReceivedSignal>,
    /// Why we ended the job, if we did.
    pub stopped: Option<StopReason>,
}

impl Outcome {
    /// The status as a shell would give it.
    pub fn code(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }

    /// Our own exit code, for a command that passes on the job's.
    pub fn exit_code(&self) -> ExitCode {
        self.interrupted.filter(|signal| signal.code() == self.code()).map_or(self.code().into(), ReceivedSignal::exit)
    }

    /// Whether the job ended with an error, and not because we ended it.
    pub fn has_failed(&self) -> bool {
        self.stopped.is_none() && !self.status.success()
    }

    pub fn has_stalled(&self) -> bool {
        self.stopped == Some(StopReason::Stalled)
    }
}

impl Supervisor {
    pub fn new() -> Result<Supervisor> {
        Ok(Supervisor { tree: ProcessTree::new()?, signals: signals::listen()?, asked: Cell::new(None) })
    }

    /// Runs a job with our own streams. It decides by itself how long it takes to end.
    pub fn run(&self, command: Command, watcher: &mut dyn Watcher) -> Result<Outcome> {
        let (outcome, checked) = self.watch(command, watcher, None, &crossbeam_channel::never())?;
        if outcome.interrupted.is_some() {
            self.sweep(outcome.interrupted, CHECKPOINT_GRACE);
        } else if outcome.stopped.is_some() {
            self.sweep(Some(POLITELY), LEFTOVER_GRACE);
        }
        checked.map(|()| outcome)
    }

    /// Runs a profiler, gives each line that it or its job prints to `watcher`, and leaves no process.
    pub fn run_captured(&self, mut command: Command, watcher: &mut dyn Watcher) -> Result<Outcome> {
        self.check()?;
        let (reader, writer) = std::io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        signals::signal_when_we_end(&mut command, Signal::TERM);
        let (sender, lines) = crossbeam_channel::bounded(256);
        std::thread::spawn(move || read_lines(reader, &sender));
        let (outcome, checked) = self.watch(command, watcher, Some(PROFILER_GRACE), &lines)?;
        self.sweep(outcome.interrupted, LEFTOVER_GRACE);
        while let Ok(line) = lines.recv_timeout(LEFTOVER_GRACE) {
            watcher.line(&line, outcome.stopped);
        }
        checked.map(|()| outcome)
    }

    /// Fails if we have been asked to end, whether or not a job was running then.
    pub fn check(&self) -> Result<(), ReceivedSignal> {
        self.interrupted(&self.signals);
        self.asked.get().map_or(Ok(()), Err)
    }

    /// A request to end that has come since the last look.
    fn interrupted(&self, signals: &Receiver<ReceivedSignal>) -> Option<ReceivedSignal> {
        let received = signals.try_iter().find(|received| ENDING.contains(&received.signal));
        self.asked.set(self.asked.get().or(received));
        received
    }

    /// Runs the job until its first process has ended. An error of `watcher` is returned beside the outcome, because
    /// the rest of the job must be ended first. After a signal, the job is killed once `grace` has passed.
    fn watch(
        &self,
        mut command: Command,
        watcher: &mut dyn Watcher,
        grace: Option<Duration>,
        lines: &Receiver<Vec<u8>>,
    ) -> Result<(Outcome, Result<()>)> {
        let child = command.spawn().with_context(|| format!("could not start {}", command.get_program().display()))?;
        // It holds the pipe's writing end, and the reader would never see the end of the output.
        drop(command);
        let forwarder = Forwarder { tree: &self.tree, root: Pid::from_child(&child), kills_at_interrupt: false.into() };
        let (sender, forwarded) = crossbeam_channel::unbounded();
        let (mut outcome, checked) = std::thread::scope(|scope| {
            let (_stops_when_dropped, stop) = crossbeam_channel::bounded(0);
            let (forwarder, signals) = (&forwarder, &self.signals);
            scope.spawn(move || forwarder.run(signals, &sender, &stop));
            self.watch_until_it_ends(forwarder, &forwarded, watcher, grace, lines.clone())
        });
        outcome.interrupted = outcome.interrupted.or_else(|| self.interrupted(&forwarded));
        // A terminal's signal may have ended the job before it has reached our channel.
        if outcome.interrupted.is_none() && !outcome.status.success() {
            std::thread::sleep(TICK);
            outcome.interrupted = self.interrupted(&self.signals);
        }
        Ok((outcome, checked))
    }

    /// `forwarded` has the signals that the job has been sent.
    fn watch_until_it_ends(
        &self,
        forwarder: &Forwarder,
        forwarded: &Receiver<ReceivedSignal>,
        watcher: &mut dyn Watcher,
        grace: Option<Duration>,
        mut lines: Receiver<Vec<u8>>,
    ) -> (Outcome, Result<()>) {
        let mut interrupted: Option<(ReceivedSignal, AwakeInstant)> = None;
        let (mut ending, mut stopped, mut checked) = (None::<AwakeInstant>, None, Ok(()));
        loop {
            select! {
                recv(forwarded) -> received => {
                    if let Some(received) = received.ok().filter(|received| ENDING.contains(&received.signal)) {
                        interrupted.get_or_insert((received, AwakeInstant::now()));
                        self.asked.set(self.asked.get().or(Some(received)));
                    }
                }
                recv(lines) -> line => match line {
                    Ok(line) => watcher.line(&line, stopped),
                    Err(_) => lines = crossbeam_channel::never(),
                },
                default(TICK) => {}
            }
            if let Some(status) = reap(Some(forwarder.root)) {
                return (Outcome { status, interrupted: interrupted.map(|(received, _)| received), stopped }, checked);
            }
            if ending.is_some_and(|since| since.elapsed() > ENDING_GRACE) {
                self.tree.signal_all(Signal::KILL);
            } else if ending.is_none() && interrupted.is_none() {
                match watcher.check(&self.tree) {
                    Ok(reason) => stopped = reason,
                    Err(error) => (stopped, checked) = (Some(StopReason::Error), Err(error)),
                }
                // A job that was asked to end during the check may be saving a checkpoint, and is left to that.
                interrupted = self.interrupted(forwarded).map(|received| (received, AwakeInstant::now()));
                if interrupted.is_some() && checked.is_ok() {
                    stopped = None;
                } else if stopped.is_some() {
                    forwarder.forward(POLITELY);
                    ending = Some(AwakeInstant::now());
                }
            }
            let Some((ReceivedSignal { signal, .. }, since)) = interrupted else { continue };
            if grace.is_some_and(|grace| since.elapsed() > grace) {
                self.tree.signal_all(Signal::KILL);
            } else if signal == Signal::INT
                && since.elapsed() > LEFTOVER_GRACE
                && !forwarder.kills_at_interrupt.swap(true, Relaxed)
            {
                output::say("waiting for the job to end; press Ctrl-C again to kill it");
            }
        }
    }

    /// Ends what is left of a job whose first process is gone, politely first.
    fn sweep(&self, cause: Option<ReceivedSignal>, handling: Duration) {
        let mut signals: Vec<_> =
            cause.map(|cause| cause.signal).into_iter().chain([Signal::TERM, Signal::KILL]).collect();
        signals.dedup();
        for signal in signals {
            let had_it = |member: &JobProcess| {
                member.shares_our_group()
                    && cause.is_some_and(|cause| cause.signal == signal && cause.is_for_the_group())
            };
            self.tree.members().iter().filter(|member| !had_it(member)).for_each(|member| member.signal(signal));
            let (start, mut hinted) = (AwakeInstant::now(), false);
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
                    if !hinted {
                        hinted = true;
                        output::say(format_args!(
                            "waiting up to {handling:?} for the rest of the job to end; Ctrl-C kills it"
                        ));
                    }
                }
                if signal == Signal::KILL
                    || self.interrupted(&self.signals).is_some_and(|again| hinted && again.signal == Signal::INT)
                {
                    self.tree.signal_all(Signal::KILL);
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

/// Collects every child that has ended, orphans too, and returns the status of `root` if it is one.
fn reap(root: Option<Pid>) -> Option<ExitStatus> {
    let mut of_root = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if Some(pid) == root {
            of_root = Some(ExitStatus::from_raw(status.as_raw()));
        }
    }
    of_root
}
