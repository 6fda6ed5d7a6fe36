//! Passes the signals that we get on to the job.
//!
//! That has a thread of its own. A watcher can take minutes over a large job's files, and a scheduler's warning that the
//! job must save its checkpoint cannot wait for that.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, Sender, select};
use rustix::process::{Pid, Signal};

use super::signals::ReceivedSignal;
use crate::base::process_tree::{JobProcess, ProcessTree};

pub(super) struct Forwarder<'a> {
    pub tree: &'a ProcessTree,
    /// The job's first process.
    pub root: Pid,
    /// Set once the user has been told that another Ctrl-C kills the job.
    pub kills_at_interrupt: AtomicBool,
}

impl Forwarder<'_> {
    /// Forwards each of the `signals` and then sends it to `forwarded`, until the sender of `stop` is dropped.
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
                self.forward(received);
            }
            _ = forwarded.send(received);
        }
    }

    /// Passes a signal on to the job. Nobody gets it twice: a second one would break into the handling of the first.
    pub fn forward(&self, received: ReceivedSignal) {
        let wants = |member: &&JobProcess| match received.is_for_the_group() && member.shares_our_group() {
            true => !received.from_terminal,
            false => member.pid() == self.root.as_raw_pid(),
        };
        self.tree.members().iter().filter(wants).for_each(|member| member.signal(received.signal));
    }
}
