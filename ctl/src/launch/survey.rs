//! Runs a job until its calls repeat, to learn what they are.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::vars;

use super::job::Job;
use super::peers::Peers;
use super::stall::StallGuard;
use super::supervise::Outcome;
use super::watcher::{self, StopReason, Watcher};
use crate::analysis::history::History;
use crate::analysis::listing::Listing;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::base::throttle::Throttle;
use crate::report;
use crate::rundir::journals;
use crate::rundir::task::LaunchEnd;

/// Matches every kernel and gives none a range, so that the journal gets their names.
const EVERY_KERNEL: &str = "kernel=*,skip=18446744073709551615";

pub const SETTLE: Duration = Duration::from_secs(5);
pub const LIMIT: Duration = Duration::from_secs(900);

pub struct Options {
    /// How long one pattern must go on repeating.
    pub settle: Duration,
    /// How long the job may run at most; zero for no limit.
    pub limit: Duration,
    pub stall_timeout: Option<Duration>,
    pub kernels: bool,
}

pub struct Survey {
    /// One for each rank, in order.
    pub histories: Vec<History>,
    pub outcome: Outcome,
}

/// `job`, set to keep journals in `folder` and to make no range.
pub fn prepare(mut job: Job, folder: &Path, options: &Options) -> Job {
    job.set(vars::DIR, folder)
        .set(vars::POLICY, "")
        .set(vars::METRICS, "")
        .set(vars::TIME, "")
        .set(vars::MARKER, "none");
    job.set(vars::SELECT, if options.kernels { EVERY_KERNEL } else { "" });
    if options.kernels {
        job.set(vars::LOG, "off");
    }
    job
}

/// One node reads the journals of all. The others only run their part, and get `None`.
pub fn run(peers: &Peers, job: Job, folder: &Path, options: &Options) -> Result<Option<Survey>> {
    std::fs::create_dir_all(folder)?;
    peers.next_launch()?;
    let job = prepare(job, folder, options);
    if !peers.leads() {
        output::say("the first node or task prints what is found");
        peers.follow(&job, None)?;
        peers.barrier()?;
        return Ok(None);
    }
    let mut surveyor = Surveyor {
        peers,
        folder,
        options,
        histories: BTreeMap::new(),
        guard: StallGuard::for_profiler(folder, options.stall_timeout),
        started: Instant::now(),
        // More often than other looks, or a journal's ring would go round between two.
        throttle: Throttle::one_part_in(4),
    };
    let outcome = peers.supervisor.run_captured(job.command(), &mut surveyor)?;
    peers.end_launch(LaunchEnd::ForAll)?;
    if outcome.interrupted.is_none() {
        peers.barrier()?;
    }
    update(&mut surveyor.histories, folder, options.settle)?;
    Ok(Some(Survey { histories: surveyor.histories.into_values().collect(), outcome }))
}

struct Surveyor<'a> {
    peers: &'a Peers<'a>,
    folder: &'a Path,
    options: &'a Options,
    histories: BTreeMap<u32, History>,
    guard: StallGuard,
    started: Instant,
    throttle: Throttle,
}

impl Watcher for Surveyor<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.throttle.run(|| update(&mut self.histories, self.folder, self.options.settle));
        let active = || self.histories.values().filter(|history| !history.calls.is_empty());
        if active().next().is_some() && active().all(|history| history.settled) {
            return Ok(Some(StopReason::Complete));
        }
        if !self.options.limit.is_zero() && self.started.elapsed() > self.options.limit {
            return Ok(Some(StopReason::TimeLimit));
        }
        Ok(self.guard.check(processes)?.or(self.peers.is_over(false)?.then_some(StopReason::Peer)))
    }

    /// What a job prints because we stop it would only look like a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        if matches!(stopping, None | Some(StopReason::Peer)) {
            watcher::show(line);
        }
    }
}

fn update(histories: &mut BTreeMap<u32, History>, folder: &Path, settle: Duration) -> Result<()> {
    let mut newest = BTreeMap::<u32, Snapshot>::new();
    journals::each(folder, |journal| journals::keep_newest(&mut newest, journal))?;
    let mut before = std::mem::take(histories);
    for (rank, journal) in newest {
        let known = before.remove(&rank).filter(|known| known.journal.origin == journal.origin);
        histories.insert(rank, History::extended(known, journal, settle));
    }
    Ok(())
}

impl Survey {
    /// Whether the job failed by itself, here or on another node.
    pub fn job_failed(&self) -> bool {
        matches!(self.outcome.stopped, None | Some(StopReason::Peer)) && !self.outcome.status.success()
    }

    /// Fails, with the likeliest reason, if the job made no NCCL call.
    pub fn check_has_calls(&self, listing: &Listing) -> Result<()> {
        let lone = |history: &History| history.journal.comms.iter().all(|comm| comm.nranks <= 1);
        match self.outcome.stopped {
            _ if !listing.collectives.is_empty() => Ok(()),
            Some(StopReason::Stalled) => bail!("the job stalled before its first NCCL operation"),
            Some(StopReason::TimeLimit) => bail!("the time limit passed before the job's first NCCL operation"),
            _ if !self.outcome.status.success() => {
                bail!("the job ended with status {} before its first NCCL operation", self.outcome.code())
            }
            _ if self.histories.is_empty() => bail!("{}, or link NCCL statically", report::NO_NCCL),
            _ if self.histories.iter().all(lone) => {
                bail!("the job ran no NCCL operation: every communicator had one rank; run 2 ranks or more")
            }
            _ => bail!("the job made communicators, but ran no NCCL operation"),
        }
    }

    /// Warns of whatever makes the listing less than a whole picture of the job's step.
    pub fn warn_of_gaps(&self, listing: &Listing) {
        if listing.steps.is_empty() {
            output::warn("no pattern of calls repeated, so no step is known and a selector may fall in warm-up");
        }
        match self.outcome.stopped {
            Some(StopReason::TimeLimit) => output::warn("the job was stopped at the time limit"),
            Some(StopReason::Stalled) => output::warn("the job stalled, and was ended"),
            _ if self.job_failed() && self.outcome.interrupted.is_none() => {
                output::warn(format_args!("the job ended with status {}", self.outcome.code()));
            }
            _ => {}
        }
        if let Some(calls @ 1..) = self.histories.iter().map(|history| history.journal.untallied).max() {
            output::warn(format_args!(
                "there are too many distinct calls to list: {calls} calls of one rank are left out"
            ));
        }
    }
}
