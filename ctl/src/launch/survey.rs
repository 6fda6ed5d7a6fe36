//! Runs a job until its calls repeat, to learn what they are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::HumanCount;
use rangeshim_analysis::job::{self, RankRecord};
use rangeshim_analysis::series::listing::Listing;
use rangeshim_protocol::journal::{self, Calls, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::vars;
use rangeshim_timeline::history::{History, Patience};
use rangeshim_timeline::steps;

use super::job::Job;
use super::peers::Peers;
use super::stall::StallGuard;
use super::supervise::Outcome;
use super::watcher::{self, StopReason, Watcher};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::base::throttle::Throttle;
use crate::rundir;
use crate::rundir::lives::Lives;
use crate::rundir::task::LaunchEnd;
use crate::views::words::problems::NO_NCCL;

/// Matches every kernel and gives none a range, so that the journal gets their names.
const EVERY_KERNEL: &str = "kernel=*,skip=18446744073709551615";

/// Three steps of the greatest length that is followed, or over a second of calls at the fastest pace.
const CALLS: usize = 1 << 17;

pub const LIMIT: Duration = Duration::from_secs(900);

pub struct Options {
    /// How long one pattern must go on repeating, if the user has said.
    pub settle: Option<Duration>,
    /// How long the job may run at most; zero for no limit.
    pub limit: Duration,
    pub stall_timeout: Option<Duration>,
    pub kernels: bool,
}

pub struct Survey {
    pub job: job::Job,
    /// The calls of each rank, by its journal's file.
    histories: BTreeMap<PathBuf, History>,
    pub outcome: Outcome,
}

/// `job`, set to keep journals in `folder` and to make no range.
pub fn prepare(mut job: Job, folder: &Path, options: &Options) -> Job {
    job.set(vars::DIR, folder)
        .set(vars::POLICY, "")
        .set(vars::METRICS, "")
        .set(vars::TIME, "")
        .set(vars::EXPLAIN, "")
        .set(vars::MARKER, "none");
    job.set(vars::SELECT, if options.kernels { EVERY_KERNEL } else { "" });
    for (name, value) in [(vars::SITES, "1".to_owned()), (vars::CALLS, CALLS.to_string())] {
        job.set(name, vars::get(name).unwrap_or(value));
    }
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
        started: AwakeInstant::now(),
        // More often than other looks, or a journal's ring would go round between two.
        reading: Throttle::one_part_in(4),
        judging: Throttle::one_part_in(4),
    };
    let outcome = peers.supervisor.run_captured(job.command(), &mut surveyor)?;
    peers.end_launch(LaunchEnd::ForAll)?;
    if outcome.interrupted.is_none() {
        peers.barrier()?;
    }
    rundir::collect_journals(folder);
    update(&mut surveyor.histories, folder)?;
    let job = job_of(&surveyor.histories, |_| Life::Killed);
    Ok(Some(Survey { job, histories: surveyor.histories, outcome }))
}

struct Surveyor<'a> {
    peers: &'a Peers<'a>,
    folder: &'a Path,
    options: &'a Options,
    /// By their journal's file.
    histories: BTreeMap<PathBuf, History>,
    guard: StallGuard,
    started: AwakeInstant,
    reading: Throttle,
    judging: Throttle,
}

impl Watcher for Surveyor<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.reading.run(|| update(&mut self.histories, self.folder));
        let patience = self.options.settle.map_or(Patience::USUAL, |given| Patience { least: given, in_doubt: given });
        if self.judging.run(|| have_settled(&mut self.histories, patience)) == Some(true) {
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

fn update(histories: &mut BTreeMap<PathBuf, History>, folder: &Path) -> Result<()> {
    for file in rundir::journal_files(folder)? {
        let seen = histories.get(&file).map_or(0, History::seen);
        if let Ok(journal) = journal::read_with(&file, Calls::After(seen)) {
            histories.entry(file).or_default().extend(journal);
        }
    }
    Ok(())
}

/// The job whose ranks have these `histories`. `life_of` tells the life of a journal's process.
fn job_of(histories: &BTreeMap<PathBuf, History>, life_of: impl Fn(&Snapshot) -> Life) -> job::Job {
    let record = |(file, history): (&PathBuf, &History)| RankRecord {
        journal: history.journal.clone(),
        life: life_of(&history.journal),
        file: file.clone(),
    };
    job::Job::new(histories.iter().map(record).collect())
}

/// Whether the step is known on every rank that has made a call, apart from those of earlier attempts.
fn have_settled(histories: &mut BTreeMap<PathBuf, History>, patience: Patience) -> bool {
    let lives = Lives::at_a_glance(&[]);
    let job = job_of(histories, |journal| lives.of(journal));
    let current: BTreeSet<_> = job.current_ranks().map(|rank| &rank.file).collect();
    let callers = histories.iter_mut().filter(|(file, history)| current.contains(file) && history.seen() != 0);
    let mut callers = Vec::from_iter(callers.map(|(_, history)| history));
    let now = Instant::now();
    callers.iter_mut().for_each(|history| history.judge(patience, now));
    !callers.is_empty() && callers.iter().all(|history| history.is_settled)
}

impl Survey {
    /// The calls of the ranks that no later attempt has replaced.
    fn current_histories(&self) -> impl Iterator<Item = &History> {
        self.job.current_ranks().map(|rank| &self.histories[&rank.file])
    }

    pub fn listing(&self) -> Listing {
        Listing::new(&self.job, &Vec::from_iter(self.job.current_ranks().zip(self.current_histories())))
    }

    /// Whether the job failed by itself, here or on another node.
    pub fn job_failed(&self) -> bool {
        matches!(self.outcome.stopped, None | Some(StopReason::Peer)) && !self.outcome.status.success()
    }

    /// Fails, with the likeliest reason, if the job made no NCCL call.
    pub fn check_has_calls(&self, listing: &Listing) -> Result<()> {
        let lone = |history: &History| history.journal.comms.iter().all(|comm| comm.nranks <= 1);
        match self.outcome.stopped {
            _ if !listing.series.is_empty() => Ok(()),
            Some(StopReason::Stalled) => bail!("the job stalled before its first NCCL operation"),
            Some(StopReason::TimeLimit) => bail!("the time limit passed before the job's first NCCL operation"),
            _ if !self.outcome.status.success() => {
                bail!("the job ended with status {} before its first NCCL operation", self.outcome.code())
            }
            _ if self.histories.is_empty() => bail!("{NO_NCCL}, or link NCCL statically"),
            _ if self.current_histories().all(lone) => {
                bail!("the job ran no NCCL operation: every communicator had one rank; run 2 ranks or more")
            }
            _ => bail!("the job made communicators, but ran no NCCL operation"),
        }
    }

    /// Warns of whatever makes the listing less than a whole picture of the job's step.
    pub fn warn_of_gaps(&self, listing: &Listing) {
        if listing.steps.is_empty() {
            let limit = match self.current_histories().any(History::is_partial) {
                true => format!(" within {} calls", HumanCount(steps::LONGEST as u64)),
                false => String::new(),
            };
            output::warn(format_args!(
                "no pattern of calls repeated{limit}, so no step is known and a selector may fall in warm-up"
            ));
        }
        if listing.kernels.is_some() && self.current_histories().any(|history| history.journal.may_lack_kernel_names())
        {
            output::warn("a journal's room for names of kernels ran out, so the kernels that came last are not listed");
        }
        match self.outcome.stopped {
            Some(StopReason::TimeLimit) => output::warn("the job was stopped at the time limit"),
            Some(StopReason::Stalled) => output::warn("the job stalled, and was ended"),
            _ if self.job_failed() && self.outcome.interrupted.is_none() => {
                output::warn(format_args!("the job ended with status {}", self.outcome.code()));
            }
            _ => {}
        }
        if listing.steps.iter().any(|step| step.may_be_part) {
            output::warn("other calls came between the steps too seldom to tell whether they belong to a longer one");
        }
        if let Some(parts) = listing.steps.iter().find_map(|step| step.doubtful_parts) {
            output::say(format_args!(
                "the step is {parts} equal parts and a few more calls, taken for micro-batches and the optimizer; \
                 if those few are for logging or a checkpoint, each part is a step"
            ));
        }
        if let Some(step) = listing.steps.iter().find(|step| step.share_outside > 0.5) {
            let percent = 100.0 * step.share_outside;
            output::warn(format_args!(
                "calls between the steps, which are listed apart, moved {percent:.0}% of the bytes"
            ));
        }
        if let Some(most) = self.current_histories().max_by_key(|history| history.lost).filter(|most| most.lost != 0) {
            let (lost, rank) = (HumanCount(most.lost), most.journal.identity.rank);
            output::warn(format_args!(
                "{lost} calls of rank {rank} came faster than they could be read; raise {}",
                vars::CALLS
            ));
        }
        if !listing.is_exact && !listing.steps.is_empty() {
            output::warn("the step was not seen among the first calls, so a row's selector may pick a call before it");
        }
        if self.current_histories().any(|history| history.journal.lost_texts != 0) {
            output::warn("the job calls NCCL from more lines than a journal has room for, so some sites are missing");
        }
    }
}
