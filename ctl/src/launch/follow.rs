//! Runs this node's part of a job for which another node does the work.

use anyhow::Result;

use super::job::Job;
use super::peers::Peers;
use super::stall::StallGuard;
use super::watcher::{self, StopReason, Watcher};
use crate::base::process_tree::ProcessTree;
use crate::rundir::task::LaunchEnd;

struct Follower<'a> {
    peers: &'a Peers<'a>,
    /// Given only if the job is to run to its end, whether or not the other nodes still need it.
    guard: Option<StallGuard>,
}

impl Watcher for Follower<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        if self.peers.is_over(self.guard.is_some())? { Ok(Some(StopReason::Peer)) } else { self.guard.check(processes) }
    }

    /// What a job prints because it or its peers are being ended would only look like a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        if stopping.is_none() && (self.guard.is_some() || !self.peers.ranged_elsewhere()) {
            watcher::show(line);
        }
    }
}

impl Peers<'_> {
    /// Runs `job` until it ends, or the others have no more use for this launch. A job that is to
    /// outlive theirs needs a guard of its own.
    pub fn follow(&self, job: &Job, guard: Option<StallGuard>) -> Result<()> {
        let outcome = self.supervisor.run_captured(job.command(), &mut Follower { peers: self, guard });
        self.supervisor.check()?;
        self.end_launch(if outcome?.has_failed() { LaunchEnd::Failed } else { LaunchEnd::Quietly })
    }
}
