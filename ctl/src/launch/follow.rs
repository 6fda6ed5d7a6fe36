//! Runs this node's part of a job for which another node does the work.

use std::cell::Cell;
use std::io::Write;

use anyhow::Result;

use crate::launch::job::Job;
use crate::launch::peers::{LaunchEnd, Peers};
use crate::launch::stall::StallGuard;

impl Peers<'_> {
    /// Runs `job` until it ends, or the others have no more use for this launch. A job that is to
    /// outlive theirs needs a guard of its own.
    pub fn follow(&self, job: &Job, mut guard: Option<StallGuard>) -> Result<()> {
        let to_end = guard.is_some();
        let (mut over, quiet) = (Ok(false), Cell::new(false));
        let mut must_end = |tree: &_| {
            over = self.is_over(to_end);
            let end = !matches!(over, Ok(false)) || guard.as_mut().is_some_and(|guard| guard.must_end(tree));
            quiet.set(end || (!to_end && self.ranged_elsewhere()));
            end
        };
        // What a job prints because its peers were ended would only look like a failure.
        let mut show = |line: &[u8]| _ = (!quiet.get()).then(|| std::io::stderr().write_all(line));
        let outcome = self.supervisor.run_captured(job.command(), &mut must_end, &mut show)?;
        self.supervisor.check()?;
        over?;
        self.end_launch(if outcome.ended_by_us || outcome.status.success() {
            LaunchEnd::Quietly
        } else {
            LaunchEnd::Failed
        })
    }
}
