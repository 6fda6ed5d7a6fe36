//! Runs the job under ncu, once for each chosen rank.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::{Identity, Snapshot};
use rangeshim_protocol::{Policy, Ranks};

use super::attempt::Attempt;
use super::session::{Session, job_for};
use crate::cli::Replay;
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::stall::StallGuard;
use crate::rundir;
use crate::rundir::ncu::{Profile, Summary};

/// The rank of each launch. ncu hangs if two ranks are in a range at once, so each has the job to itself (rule 7).
/// For `all`, the first launch tells who else there is.
pub fn turns(ranks: &Ranks) -> Box<dyn Iterator<Item = Ranks>> {
    match ranks.clone() {
        Ranks::All => Box::new(std::iter::once(Ranks::only(0))),
        Ranks::Global(runs) => Box::new(runs.into_iter().flatten().map(Ranks::only)),
        Ranks::Local(runs) => Box::new(runs.into_iter().flatten().map(|rank| Ranks::Local(vec![rank..=rank]))),
    }
}

pub fn profile_of(run: &Path, turn: &Ranks) -> Profile {
    Profile { folder: run.join(format!("rank-{turn}").replace(':', "-")) }
}

/// For a task of `srun` or `mpirun` that is not the chosen rank. It goes to the same barriers as
/// that rank's [`Session`], and so does not exit before the result is saved and printed. A job that is to
/// run `to_end` has that stall timeout.
pub fn follow_the_chosen_rank(
    peers: &Peers,
    job: &Job,
    policy: &Policy,
    run: &Path,
    to_end: Option<Duration>,
) -> Result<ExitCode> {
    peers.barrier()?;
    peers.next_launch()?;
    let profile = profile_of(run, &policy.ranks);
    let guard = to_end.map(|timeout| StallGuard::for_profiler(&profile.folder, Some(timeout)));
    peers.follow(&job_for(job, policy, &policy.ranks, &profile), guard)?;
    peers.barrier_while(Attempt::default(), || Ok(()))?;
    peers.barrier()?;
    peers.barrier()?;
    Ok(ExitCode::SUCCESS)
}

impl Session<'_> {
    pub fn profile_each_rank(&mut self, peers: &Peers, run: &Path) -> Result<()> {
        let mut pending = turns(&self.policy.ranks);
        let mut first = true;
        while let Some(turn) = pending.next() {
            let profile = profile_of(run, &turn);
            if self.profile(peers, &turn, &profile)?.stalled_after.is_some() {
                break;
            }
            if std::mem::take(&mut first) && !matches!(peers.role, Role::Rank { .. }) {
                let others = if peers.leads() { Some(self.worth_a_turn(&turn, &profile)?) } else { None };
                pending = Box::new(peers.agree(others)?.into_iter().flatten().map(Ranks::only));
            }
        }
        Ok(())
    }

    /// The other chosen ranks, as far as the first turn has shown them. A launch for a rank that the
    /// job lacks, or that is known to match nothing, would run the job to its end in vain.
    fn worth_a_turn(&self, first: &Ranks, profile: &Profile) -> Result<Vec<u32>> {
        let seen = Vec::from_iter(rundir::readable_journals(&profile.folder));
        let failed = profile.results()?.is_empty();
        if failed && seen.iter().any(|journal| journal.ranges_made != 0) {
            // ncu could not profile a range, and would fail for the next rank too.
            return Ok(Vec::new());
        }
        let may_match = |journal: &&Snapshot| !failed || journal.selectors.iter().any(|selector| selector.matches != 0);
        let is_in = |ranks: &Ranks, identity: &Identity| ranks.contains(identity.rank, identity.local_rank);
        let identities = seen.iter().filter(may_match).map(|journal| &journal.identity);
        let others = identities.filter(|identity| is_in(&self.policy.ranks, identity) && !is_in(first, identity));
        let mut others: Vec<_> = others.map(|identity| identity.rank).collect();
        others.dedup();
        Ok(others)
    }

    /// Profiles one rank, again if ncu refuses part of a preset.
    fn profile(&mut self, peers: &Peers, turn: &Ranks, profile: &Profile) -> Result<Summary> {
        loop {
            let summary = Summary {
                ranks: turn.to_string(),
                ncu_version: format!("{}.{}", self.ncu.version.0, self.ncu.version.1),
                kernel_replay: self.options.replay == Replay::Kernel,
                dropped_metrics: self.request.dropped.clone(),
                ..Summary::default()
            };
            if peers.leads() {
                _ = fs::remove_dir_all(&profile.folder);
                rundir::create_nsight_folder(&profile.folder)?;
                profile.write_summary(&summary)?;
            }
            peers.barrier()?;
            peers.next_launch()?;
            let own = self.attempt(peers, turn, profile)?;
            let guard = || self.options.to_end.then(|| StallGuard::for_profiler(&profile.folder, self.stall_timeout));
            let all = peers.barrier_while(own, || peers.follow(&self.job_for(turn, profile), guard()))?;
            let Attempt { findings, stalled_after, sm_clock } = Attempt::merge(all);
            if self.request.drop_refused(&findings.refused) {
                ensure!(
                    !matches!(peers.role, Role::Rank { .. }),
                    "a task cannot be launched again without those metrics; leave their preset out of --metrics"
                );
                continue;
            }
            let (passes, errors) = (findings.passes, findings.errors);
            let summary = Summary { finished: true, stalled_after, passes, errors, sm_clock, ..summary };
            if peers.leads() {
                profile.write_summary(&summary)?;
            }
            peers.barrier()?;
            return Ok(summary);
        }
    }
}
