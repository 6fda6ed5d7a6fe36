//! How a command follows a job while it runs, and has it ended.

use std::io::Write;

use anyhow::Result;

use crate::base::process_tree::ProcessTree;

/// Why we end a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// The job has given what the command wanted of it.
    Complete,
    /// No rank has made progress for the stall timeout.
    Stalled,
    /// The job has run for as long as the command allows.
    TimeLimit,
    /// Another node no longer needs this run of the job, or the job has failed there.
    Peer,
    /// The watcher has failed. The supervisor returns its error once the job has ended.
    Error,
}

/// A command's view of its running job. The supervisor polls the watcher, and ends the job when it says so.
pub trait Watcher {
    /// Returns a reason to end the job, or `None` to let it run. The supervisor calls this many times a second, until it
    /// gets a reason. During a slow call, signals still reach the job, but captured output is not read.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>>;

    /// Handles one line of the job's captured output. `stopping` is set once we are ending the job, and holds the reason.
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
