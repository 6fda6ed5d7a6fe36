//! Runs the job under ncu, once for each rank that is chosen for profiling. The launches of the job that profile one
//! rank are that rank's *turn*.
//!
//! A job on several nodes has several `rangeshim` processes, its *tasks*. They match their barriers by counting them,
//! so every task must pass the same barriers in the same order. Under `srun` or `mpirun`, where each task is one rank:
//!
//! ```text
//! barrier               the task of the chosen rank               every other task
//!                       makes the turn's folder
//! 1. folder is ready
//!                       runs its rank under ncu                   runs its rank without ncu
//! 2. attempts have ended
//!                       writes the turn's summary
//! 3. summary is saved
//!                       prints the report (in mod.rs)
//! 4. report is printed
//! ```
//!
//! Where each task is a whole node, all tasks run ncu. They pass barriers 1 and 2 for each run of ncu (an attempt) and
//! barrier 3 for each turn. After the first turn they have one more barrier, at which they agree on the other ranks to
//! profile.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::{Policy, Ranks};

use super::attempt::Attempt;
use super::console::NcuFindings;
use super::session::{Session, job_for};
use crate::cli::Replay;
use crate::launch::job::Job;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::stall::StallGuard;
use crate::rundir;
use crate::rundir::ncu::{Profile, Summary};

/// Splits `ranks` into single ranks, which are profiled one after another. ncu hangs if two ranks are in a profiler
/// range at once, so each gets launches of the job to itself (rule 7 in `docs/architecture.md`: one rank at a time
/// under ncu).
///
/// `all` gives only rank 0, because the job's other ranks are not known until it has run once.
pub fn turns_for(ranks: &Ranks) -> Box<dyn Iterator<Item = Ranks>> {
    match ranks.clone() {
        Ranks::All => Box::new(std::iter::once(Ranks::only(0))),
        Ranks::Global(spans) => Box::new(spans.into_iter().flatten().map(Ranks::only)),
        Ranks::Local(spans) => Box::new(spans.into_iter().flatten().map(|rank| Ranks::Local(vec![rank..=rank]))),
    }
}

/// The folder in the run directory for the profile of one rank, as `rank-3` or `rank-local-0`.
pub fn profile_folder(run: &Path, profiled_rank: &Ranks) -> Profile {
    Profile { folder: run.join(format!("rank-{profiled_rank}").replace(':', "-")) }
}

/// Runs a rank of `srun` or `mpirun` that is not the one to profile, without ncu, while another `rangeshim` process
/// runs the profiled rank.
///
/// Both processes pass the same four barriers, so this one does not exit before the result is saved and printed.
/// `to_end_timeout` is the stall timeout under `--to-end`. If it is `None`, the job is ended once the profiled rank is
/// done.
pub fn follow_the_chosen_rank(
    peers: &Peers,
    job: &Job,
    policy: &Policy,
    run: &Path,
    to_end_timeout: Option<Duration>,
) -> Result<ExitCode> {
    // Barrier 1: wait until the profiled rank's `rangeshim` process has made the folder in which all ranks write their
    // journals (status files).
    peers.barrier()?;
    peers.next_launch()?;
    // Find the folder of the rank that is being profiled, which is the only rank in `policy.ranks`. Our own rank writes
    // its journal (its status file) there too.
    let profile = profile_folder(run, &policy.ranks);
    let stall_guard = to_end_timeout.map(|timeout| StallGuard::for_profiler(&profile.folder, Some(timeout)));
    peers.follow(&job_for(job, policy, &policy.ranks, &profile), stall_guard)?;
    // Barrier 2: wait until the profiled rank's `rangeshim` process has finished running ncu. Each process passes the
    // outcome of its own ncu to this barrier. This one has run no ncu, so it passes an empty outcome.
    peers.barrier_while(Attempt::default(), || Ok(()))?;
    // Barrier 3: wait until the profiled rank's `rangeshim` process has saved its summary of ncu's replay passes and
    // errors.
    peers.barrier()?;
    // Barrier 4: the profiled rank's `rangeshim` process has printed the report. We must not exit sooner, because srun
    // or mpirun may end all processes as soon as one has ended.
    peers.barrier()?;
    Ok(ExitCode::SUCCESS)
}

impl Session<'_> {
    /// Profiles the ranks of `--ranks` one after another, each in runs of the job of its own (a *turn*), and gives up
    /// if the job stalls. `peers` is our link to the job's other `rangeshim` processes, which all do the same.
    ///
    /// Only the first turn shows which ranks the job has, and which of them make selected calls. So after it,
    /// `pending_ranks` is replaced by those that are worth a turn.
    pub fn profile_each_rank(&mut self, peers: &Peers, run: &Path) -> Result<()> {
        let mut pending_ranks = turns_for(&self.policy.ranks);
        // If this process runs a single rank of srun or mpirun, the job cannot be restarted to profile a further rank.
        let can_launch_again = !matches!(peers.role, Role::Rank { .. });
        let mut is_first_turn = true;
        while let Some(rank) = pending_ranks.next() {
            let profile = profile_folder(run, &rank);
            let summary = self.profile_one_rank(peers, &rank, &profile)?;
            if summary.stalled_after.is_some() {
                break;
            }
            if is_first_turn && can_launch_again {
                let proposal = if peers.leads() { Some(self.ranks_worth_profiling(&rank, &profile)?) } else { None };
                // Only the job's leading `rangeshim` process has worked out which ranks to profile next. `agree` is a
                // barrier that gives its list to all nodes, so that they all restart the job the same number of times.
                let remaining_ranks = peers.agree(proposal)?.unwrap_or_default();
                pending_ranks = Box::new(remaining_ranks.into_iter().map(Ranks::only));
            }
            is_first_turn = false;
        }
        Ok(())
    }

    /// The ranks of `--ranks` that are worth profiling after `first_rank`, judged by the journals in its `profile`.
    ///
    /// Launching the job to profile a rank that it lacks, or whose calls match no selector, would run it to its end in
    /// vain.
    fn ranks_worth_profiling(&self, first_rank: &Ranks, profile: &Profile) -> Result<Vec<u32>> {
        let journals = Vec::from_iter(rundir::readable_journals(&profile.folder));
        let has_result = !profile.results()?.is_empty();
        if !has_result && journals.iter().any(|journal| journal.ranges_made != 0) {
            // Our library has marked a range for ncu on the first rank to be profiled, but ncu gave no result for it.
            // ncu would fail for the other ranks too, so none is worth profiling.
            return Ok(Vec::new());
        }
        // Each of ncu's replay passes restarts the job, and so adds another journal (a rank's status file) for every
        // rank. The set keeps each rank once.
        let mut ranks = BTreeSet::new();
        for journal in &journals {
            let Identity { rank, local_rank, .. } = journal.identity;
            let is_pending = self.policy.ranks.contains(rank, local_rank) && !first_rank.contains(rank, local_rank);
            // A rank is not worth profiling if none of its calls or kernels matches a `--select` selector. But if ncu
            // has a result for the first profiled rank, it may have killed the job before this rank reached its first
            // match. So a count of 0 rules the rank out only if ncu has no result.
            let may_match = has_result || journal.selectors.iter().any(|selector| selector.matches != 0);
            if is_pending && may_match {
                ranks.insert(rank);
            }
        }
        Ok(ranks.into_iter().collect())
    }

    /// Profiles one `rank`, and saves a summary of how that went in its folder `profile`. Each of the job's `rangeshim`
    /// processes (`peers`) runs this, and only the one that `leads` writes the summary.
    ///
    /// The loop repeats only if ncu refuses metrics that a preset of `--metrics` has asked for: ncu is then run again
    /// without them. That fails for a single rank of srun or mpirun (`Role::Rank`), which cannot be restarted.
    fn profile_one_rank(&mut self, peers: &Peers, rank: &Ranks, profile: &Profile) -> Result<Summary> {
        loop {
            // Before ncu starts, a summary of this rank's profile is saved that is marked as unfinished. If we are
            // killed while ncu runs, a later `rangeshim report` can tell so from it.
            let unfinished = self.unfinished_summary(rank);
            if peers.leads() {
                _ = fs::remove_dir_all(&profile.folder);
                rundir::create_nsight_folder(&profile.folder)?;
                profile.write_summary(&unfinished)?;
            }
            // Barrier 1: no node may start its ranks until the leading `rangeshim` process has emptied and remade the
            // folder in which they write their journals (status files).
            peers.barrier()?;
            // This runs ncu on every node, and ends with a barrier at which all nodes get the same merged outcome. So
            // they all decide alike whether to run ncu again without any metrics that it has refused.
            let Attempt { findings, stalled_after, sm_clock } = self.attempt_on_all_nodes(peers, rank, profile)?;
            let should_retry = self.request.drop_refused(&findings.refused);
            if should_retry {
                ensure!(
                    !matches!(peers.role, Role::Rank { .. }),
                    "rangeshim cannot launch this job again to retry without those metrics; leave their preset out of \
                     --metrics"
                );
                continue;
            }
            let NcuFindings { passes, errors, .. } = findings;
            let summary = Summary { finished: true, stalled_after, passes, errors, sm_clock, ..unfinished };
            if peers.leads() {
                profile.write_summary(&summary)?;
            }
            // Barrier 3: the job's other `rangeshim` processes wait until the leading one has saved its summary of
            // ncu's run, so that none of them reads this rank's results too early.
            peers.barrier()?;
            return Ok(summary);
        }
    }

    /// The summary of the profile of `rank` that is saved before ncu starts, and that remains if we are interrupted or
    /// killed.
    fn unfinished_summary(&self, rank: &Ranks) -> Summary {
        let (year, release) = self.ncu.version;
        Summary {
            ranks: rank.to_string(),
            ncu_version: format!("{year}.{release}"),
            kernel_replay: self.options.replay == Replay::Kernel,
            dropped_metrics: self.request.dropped.clone(),
            ..Summary::default()
        }
    }

    /// Runs ncu on this node, waits until it has ended on all nodes, and returns their merged outcomes.
    fn attempt_on_all_nodes(&self, peers: &Peers, rank: &Ranks, profile: &Profile) -> Result<Attempt> {
        peers.next_launch()?;
        let own_attempt = self.run_attempt(peers, rank, profile)?;
        // The nodes now meet at barrier 2, to exchange the outcomes of their ncu. Before the profiled rank's node gets
        // there, its ncu may restart the whole job for more replay passes. Each time, a node that is waiting at the
        // barrier calls this closure to run its own ranks again.
        let run_without_ncu = || {
            let stall_guard =
                self.options.to_end.then(|| StallGuard::for_profiler(&profile.folder, self.stall_timeout));
            peers.follow(&self.job_for(rank, profile), stall_guard)
        };
        let all_attempts = peers.barrier_while(own_attempt, run_without_ncu)?;
        Ok(Attempt::merge(all_attempts))
    }
}
