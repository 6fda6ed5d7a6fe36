//! Notices a world (a set of ranks that are numbered together) that hangs while another goes on working, as a trainer
//! can beside its inference server.
//!
//! Such a hang is reported, and the job is left running. Ending it would lose the other world's work, and the wait may
//! be for that very work.

use std::path::Path;
use std::time::Duration;

use rangeshim_analysis::job::{Job, Rank};

use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::rundir::lives::Lives;
use crate::rundir::{self, KeptCalls};
use crate::status::{Findings, Inspection, ReadStacks};
use crate::views::text;

pub struct WorldWatch {
    timeout: Duration,
    last_look: AwakeInstant,
    /// What was last printed, so that the same diagnosis is not printed again.
    reported: Option<Findings>,
}

impl WorldWatch {
    /// Starts to watch for a world that makes no progress for `timeout`.
    pub fn new(timeout: Duration) -> WorldWatch {
        WorldWatch { timeout, last_look: AwakeInstant::now(), reported: None }
    }

    /// Looks for a hung world in a job that is making progress. That takes a read of all journals in `folder`, so it is
    /// done only once in each timeout.
    pub fn look_if_due(&mut self, folder: &Path, lives: &Lives) {
        if self.last_look.elapsed() < self.timeout {
            return;
        }
        self.last_look = AwakeInstant::now();
        let Ok(loaded) = rundir::load_job(folder, KeptCalls::None, lives) else { return };
        let stalled = self.stalled_worlds(&loaded.job);
        if stalled.is_empty() {
            return;
        }
        let Ok(inspection) = Inspection::of(folder, &[std::process::id()], lives, ReadStacks::AtAHang) else { return };
        if inspection.findings.shows_a_hang_in(&stalled) && self.reported.as_ref() != Some(&inspection.findings) {
            self.reported = Some(inspection.findings);
            output::say(format_args!(
                "part of the job has been stalled for {:?}; the job is left running, since its other ranks are at work\n{}",
                self.timeout,
                text::status(&inspection.status)
            ));
        }
    }

    /// The worlds of `job` in which no rank has done anything for the timeout, and some rank may be waiting in NCCL. It
    /// is empty unless another world is at work.
    fn stalled_worlds(&self, job: &Job) -> Vec<usize> {
        let is_still = |rank: &Rank| !rank.life.is_running() || rank.has_been_still_for(self.timeout);
        let current = (0..job.worlds().len()).filter(|world| !job.worlds()[*world].is_replaced);
        let (mut stalled, at_work): (Vec<usize>, Vec<usize>) =
            current.partition(|world| job.ranks_of_world(*world).iter().all(is_still));
        stalled.retain(|world| !at_work.is_empty() && job.ranks_of_world(*world).iter().any(Rank::may_be_waiting));
        stalled
    }
}
