//! Runs this node's ranks of a job while another node does the profiling.

use anyhow::Result;

use super::job::Job;
use super::peers::Peers;
use super::stall::StallGuard;
use super::watcher::{self, StopReason, Watcher};
use crate::base::process_tree::ProcessTree;
use crate::rundir::task::LaunchEnd;

/// Watches this node's ranks of a job while another node does the profiling, and has them ended when that node is done.
struct Follower<'a> {
    peers: &'a Peers<'a>,
    /// Watches the job for a stall. It is set only if the job is to run to its own end, even after the profiling node
    /// is done.
    guard: Option<StallGuard>,
}

impl Watcher for Follower<'_> {
    /// Has this node's ranks ended once the node that does the profiling no longer needs them, or the job has failed on
    /// another node, or the stall guard finds that it has stalled.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        // Under `--to-end`, this node's ranks run to their own end even after ncu on another node is done. Only then
        // are we given a guard that watches them for a stall.
        let runs_to_its_end = self.guard.is_some();
        if self.peers.is_over(runs_to_its_end)? {
            return Ok(Some(StopReason::Peer));
        }
        self.guard.check(processes)
    }

    /// Shows a line of the job's output, unless we or another node's profiler are ending the job. A job that is being
    /// ended prints errors, which the user would mistake for a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        // A guard against stalls is given only under `--to-end`, which lets the job finish after ncu has profiled it.
        let runs_to_its_end = self.guard.is_some();
        // Hide the job's output while we are ending it, and once another node's ncu has reached the range to profile
        // (`ranged_elsewhere`). Unless the job runs to its end, that ncu then kills its node's ranks, which makes this
        // node's ranks print errors.
        if stopping.is_none() && (runs_to_its_end || !self.peers.ranged_elsewhere()) {
            watcher::show(line);
        }
    }
}

impl Peers<'_> {
    /// Runs this node's part of `job` until it exits or the other nodes no longer need it, and tells those nodes how it
    /// ended. If a stall `guard` is given, this part runs on even after the other nodes are ready to start the job
    /// again.
    pub fn follow(&self, job: &Job, guard: Option<StallGuard>) -> Result<()> {
        let outcome = self.supervisor.run_captured(job.command(), &mut Follower { peers: self, guard });
        self.supervisor.check()?;
        self.end_launch(if outcome?.has_failed() { LaunchEnd::Failed } else { LaunchEnd::Quietly })
    }
}
