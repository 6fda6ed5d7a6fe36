//! Forwards to the job the signals that this `rangeshim` process receives.
//!
//! Forwarding runs on a thread of its own, because the main thread can spend minutes reading a large job's files. A
//! scheduler's signal that tells the job to save its checkpoint cannot wait so long.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, Sender, select};
use rustix::process::{Pid, Signal};

use super::signals::ReceivedSignal;
use crate::base::process_tree::ProcessTree;

/// Sends a running job the signals that this process receives.
pub(super) struct Forwarder<'a> {
    pub tree: &'a ProcessTree,
    /// The job's first process, which is the one that we have spawned.
    pub root: Pid,
    /// Set once the user has been told that another Ctrl-C kills the job.
    pub kills_at_interrupt: AtomicBool,
}

impl Forwarder<'_> {
    /// Passes each of the `signals` that this process receives, except SIGCHLD, on to the job. Once
    /// `kills_at_interrupt` is set, which means that the user has been told that a second Ctrl-C kills the job, a
    /// SIGINT kills it instead. Every signal is then also sent on the channel `forwarded`. Returns when the sender of
    /// `stop` is dropped.
    pub fn run(&self, signals: &Receiver<ReceivedSignal>, forwarded: &Sender<ReceivedSignal>, stop: &Receiver<()>) {
        loop {
            let received = select! {
                recv(signals) -> received => received.ok(),
                recv(stop) -> _ => None,
            };
            let Some(received) = received else { return };
            if received.signal == Signal::INT && self.kills_at_interrupt.load(Relaxed) {
                self.tree.signal_all(Signal::KILL);
            } else if received.signal != Signal::CHILD {
                // SIGCHLD is not forwarded, because it only tells us that a child of ours has changed its state.
                self.forward(received);
            }
            // The thread that supervises the job waits on this channel, to learn of an interrupt or to wake at a
            // child's exit.
            _ = forwarded.send(received);
        }
    }

    /// Passes a signal on to the job's first process, `root`. If the signal `is_for_the_group`, as SIGINT and the
    /// terminal's SIGQUIT are, it is also meant for all the job's processes in our process group. No process gets the
    /// signal twice, because a second one would interrupt the handling of the first.
    pub fn forward(&self, received: ReceivedSignal) {
        for process in self.tree.members() {
            let must_signal = match received.is_for_the_group() && process.shares_our_group() {
                // The terminal signals our whole process group by itself, so we signal the group's members only if the
                // signal came from elsewhere.
                true => !received.from_terminal,
                false => process.pid() == self.root.as_raw_pid(),
            };
            if must_signal {
                process.signal(received.signal);
            }
        }
    }
}
