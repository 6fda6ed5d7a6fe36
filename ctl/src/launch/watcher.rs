//! The trait by which a `rangeshim` subcommand monitors its job while that runs, and asks for the job to be ended.

use std::io::Write;

use anyhow::Result;

use crate::base::process_tree::ProcessTree;

/// Why we end a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// The job has produced all that the `rangeshim` subcommand needed from it.
    Complete,
    /// No rank has made progress for the stall timeout.
    Stalled,
    /// The job has reached the time limit of the `rangeshim` subcommand.
    TimeLimit,
    /// Another node no longer needs this node's ranks to keep running, or the job has failed on that node.
    Peer,
    /// [`Watcher::check`] has returned an error. The caller that ran the job gets that error once the job has ended.
    Error,
}

/// Monitors a running job for a `rangeshim` subcommand. The job's supervisor polls the watcher, and ends the job when
/// the watcher gives a reason to.
pub trait Watcher {
    /// Returns a reason to end the job, or `None` to let it run. This is called many times a second, until it gives a
    /// reason. While a call is in progress, signals still reach the job, but the job's captured output is not read.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>>;

    /// Handles one line of the job's captured output. `stopping` is set once we are ending the job, and holds the
    /// reason.
    fn line(&mut self, line: &[u8], _stopping: Option<StopReason>) {
        show(line);
    }
}

/// Writes a line of the job's output to our standard error.
pub fn show(line: &[u8]) {
    _ = std::io::stderr().write_all(line);
}

/// A watcher that never ends the job.
pub struct Unwatched;

impl Watcher for Unwatched {
    fn check(&mut self, _: &ProcessTree) -> Result<Option<StopReason>> {
        Ok(None)
    }
}

/// An optional watcher is a watcher too: `None` never ends the job.
impl<W: Watcher> Watcher for Option<W> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.as_mut().map_or(Ok(None), |watcher| watcher.check(processes))
    }
}
