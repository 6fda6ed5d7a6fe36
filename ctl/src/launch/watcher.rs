//! How a command follows a job while it runs, and has it ended.

use std::io::Write;

use anyhow::Result;

use crate::base::process_tree::ProcessTree;

/// Why we end a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// It has given what the command wanted of it.
    Complete,
    Stalled,
    TimeLimit,
    /// Another node has no more use for this launch, or has failed.
    Peer,
    /// The watcher has failed. The supervisor returns its error once the job has ended.
    Error,
}

pub trait Watcher {
    /// Asked many times a second, until it gives a reason to end the job. Signals reach the job meanwhile, but
    /// a captured job's output waits.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>>;

    /// A line that a captured job has printed. `stopping` is the reason for which we are ending it, if we are.
    fn line(&mut self, line: &[u8], _stopping: Option<StopReason>) {
        show(line);
    }
}

/// Passes on a line of the job's output.
pub fn show(line: &[u8]) {
    _ = std::io::stderr().write_all(line);
}

/// Lets a job run to its end.
pub struct Unwatched;

impl Watcher for Unwatched {
    fn check(&mut self, _: &ProcessTree) -> Result<Option<StopReason>> {
        Ok(None)
    }
}

/// A watcher that may not be needed.
impl<W: Watcher> Watcher for Option<W> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.as_mut().map_or(Ok(None), |watcher| watcher.check(processes))
    }
}
