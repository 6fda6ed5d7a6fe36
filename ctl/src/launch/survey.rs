//! A *survey* runs a job until its NCCL calls repeat, to learn what its training step is. Nothing is profiled.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::HumanCount;
use rangeshim_analysis::job::{self, RankRecord};
use rangeshim_analysis::series::listing::Listing;
use rangeshim_protocol::journal::{self, Calls, ReadError, Snapshot};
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

/// A selector that matches every kernel launch, but skips them all. With it, our preloaded library records the kernels'
/// names in each rank's journal file, and opens no profiler range.
const EVERY_KERNEL: &str = "kernel=*,skip=18446744073709551615";

/// How many NCCL calls each rank's journal file holds while a job runs for us to find its training step. That is room
/// for three of the longest steps that we can recognise, or for over a second of calls at the fastest rate.
const JOURNAL_CALLS: usize = 1 << 17;

/// Reading the ranks' journal files takes at most 1/N of the time, where N is this number, and so does searching their
/// calls for the training step. That is more than other polling gets, because a journal is a ring buffer, and could
/// otherwise wrap between two reads.
const READING_TIME_PARTS: u32 = 4;

/// The user is warned if the calls outside the training step move more than this share of the job's bytes.
const MOST_BYTES_OUTSIDE_STEP: f64 = 0.5;

/// How long a job runs at most while we look for its training step, unless the user gives another limit.
pub const LIMIT: Duration = Duration::from_secs(900);

/// The settings of a survey, which runs a job until its NCCL calls repeat in order to find its training step.
pub struct Options {
    /// How long one pattern of NCCL calls must go on repeating to count as the training step. `None` means the default.
    pub settle: Option<Duration>,
    /// How long the job may run at most; zero for no limit.
    pub limit: Duration,
    pub stall_timeout: Option<Duration>,
    /// Whether to record the names of all the job's kernels too.
    pub kernels: bool,
}

/// What we have learnt of a job's NCCL calls by running it until they repeat, and how the job ended.
pub struct Survey {
    pub job: job::Job,
    histories: Histories,
    pub outcome: Outcome,
}

/// The NCCL calls that each rank has made so far, by the path of the rank's journal.
type Histories = BTreeMap<PathBuf, History>;

/// Returns `job` with the environment variables that make each rank record its NCCL calls in a journal file in
/// `folder`, and profile nothing.
pub fn prepare(job: Job, folder: &Path, options: &Options) -> Job {
    let mut job = job.following_nvtx();
    // The job must only record its NCCL calls, so blank the profiling variables that it might inherit from the user.
    // Our library treats an empty variable as unset.
    job.set(vars::DIR, folder)
        .set(vars::POLICY, "")
        .set(vars::METRICS, "")
        .set(vars::TIME, "")
        .set(vars::EXPLAIN, "")
        .set(vars::MARKER, "none");
    // If the user wants the job's kernels listed, we select every kernel launch with a skip count that is never
    // reached. Our library then records the kernels' names, but opens no profiler range.
    job.set(vars::SELECT, if options.kernels { EVERY_KERNEL } else { "" });
    // Unless the user has set these variables, have each rank record where in the job's code each NCCL call is made
    // (`SITES`), and keep enough calls for us to find a long training step among them (`CALLS`).
    for (name, default) in [(vars::SITES, "1".to_owned()), (vars::CALLS, JOURNAL_CALLS.to_string())] {
        job.set(name, vars::get(name).unwrap_or(default));
    }
    if options.kernels {
        // To record the kernels' names, we give our library a selector that matches every kernel but profiles none. The
        // library would warn about such a selector, so its messages are turned off.
        job.set(vars::LOG, "off");
    }
    job
}

/// Surveys `job`: runs it until its NCCL calls repeat, which reveals its training step, or until it exits, stalls or
/// reaches the time limit. The ranks' journal files go in `folder`. The leading node reads the files of all nodes'
/// ranks, and returns what it has found. The other nodes only run their ranks, and return `None`.
pub fn run(peers: &Peers, job: Job, folder: &Path, options: &Options) -> Result<Option<Survey>> {
    std::fs::create_dir_all(folder)?;
    // Advance this node's count of the job's starts. All nodes keep that count alike, so that a message such as "end
    // the job" says which start it refers to.
    peers.next_launch()?;
    let job = prepare(job, folder, options);
    if !peers.leads() {
        output::say("this node only runs its ranks; the first node or task prints the result");
        // Another node searches the ranks' NCCL calls for the training step. This node only runs its own ranks, until
        // they exit or that node no longer needs them.
        peers.follow(&job, None)?;
        peers.barrier()?;
        return Ok(None);
    }
    // While the job runs, a `Surveyor` reads the NCCL calls that its ranks record. It ends the job once those calls
    // repeat, since the repeating pattern is the training step.
    let mut surveyor = Surveyor {
        peers,
        folder,
        options,
        histories: BTreeMap::new(),
        guard: StallGuard::for_profiler(folder, options.stall_timeout),
        started: AwakeInstant::now(),
        reading: Throttle::one_part_in(READING_TIME_PARTS),
        judging: Throttle::one_part_in(READING_TIME_PARTS),
    };
    let outcome = peers.supervisor.run_captured(job.command(), &mut surveyor)?;
    // The job has ended on this node, so tell the other nodes to end their ranks too. Unless the user has interrupted
    // us, we then wait until they have, so that the ranks' journal files are final when we read them.
    peers.end_launch(LaunchEnd::ForAll)?;
    if outcome.interrupted.is_none() {
        peers.barrier()?;
    }
    // If `folder` is on a network file system, it holds only periodic copies of the ranks' node-local journal files,
    // and a killed rank leaves its copy stale. Replace the copies of this node's ranks with their complete files.
    rundir::collect_journals(folder);
    let unreadable = read_new_calls(&mut surveyor.histories, folder)?;
    // The model of the job needs to know which ranks are alive. The job is over, so all are marked as killed, with no
    // check of their processes.
    let mut job = job_model(&surveyor.histories, |_| Life::Killed);
    job.has_unreadable_journals = !unreadable.is_empty();
    for (file, error) in &unreadable {
        output::warn(rundir::unreadable_journal(file, error));
    }
    Ok(Some(Survey { job, histories: surveyor.histories, outcome }))
}

/// Watches a job to find its training step: reads its ranks' NCCL calls, and has the job ended once they repeat.
struct Surveyor<'a> {
    peers: &'a Peers<'a>,
    folder: &'a Path,
    options: &'a Options,
    histories: Histories,
    guard: StallGuard,
    started: AwakeInstant,
    /// Limits how often the ranks' journal files are read for new NCCL calls.
    reading: Throttle,
    /// Limits how often the ranks' NCCL calls are searched for a repeating training step.
    judging: Throttle,
}

impl Watcher for Surveyor<'_> {
    /// Reads the ranks' new NCCL calls. Has the job ended once its training step is known, at the time limit (unless
    /// that is zero), after a stall, or when the job is over on another node.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        // Read the ranks' new NCCL calls, unless the last read was too recent: `reading` is a rate limiter.
        self.reading.run(|| read_new_calls(&mut self.histories, self.folder));
        // Decide how long a pattern of NCCL calls must keep repeating before we accept it as the training step. By
        // default, a pattern that may be only a micro-batch, or looks little like training, must last longer
        // (`in_doubt`). If the user has given a time (`settle`), that applies to every pattern.
        let patience = self.options.settle.map_or(Patience::USUAL, |given| Patience { least: given, in_doubt: given });
        if self.judging.look(|| is_step_known(&mut self.histories, patience)) {
            return Ok(Some(StopReason::Complete));
        }
        if !self.options.limit.is_zero() && self.started.elapsed() > self.options.limit {
            return Ok(Some(StopReason::TimeLimit));
        }
        let stalled = self.guard.check(processes)?;
        let runs_to_its_end = false;
        let ended_elsewhere = self.peers.is_over(runs_to_its_end)?.then_some(StopReason::Peer);
        Ok(stalled.or(ended_elsewhere))
    }

    /// Shows a line of the job's output, unless this node has decided to end the job. A job that is being ended prints
    /// errors, which the user would mistake for a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        if matches!(stopping, None | Some(StopReason::Peer)) {
            watcher::show(line);
        }
    }
}

/// Adds to each rank's history the NCCL calls that are new in its journal file in `folder`. Returns each file
/// that cannot be read, with its error, unless its rank has a history from an earlier reading.
fn read_new_calls(histories: &mut Histories, folder: &Path) -> Result<Vec<(PathBuf, ReadError)>> {
    let mut unreadable = Vec::new();
    for file in rundir::journal_files(folder)? {
        let seen = histories.get(&file).map_or(0, History::seen);
        match journal::read_with(&file, Calls::After(seen)) {
            Ok(journal) => histories.entry(file).or_insert_with(History::with_routed_exchanges).extend(journal),
            Err(_) if histories.contains_key(&file) => {}
            Err(error) => unreadable.push((file, error)),
        }
    }
    Ok(unreadable)
}

/// Builds the analysis crate's model of a job from the `histories` of its ranks' NCCL calls. Given a rank's journal,
/// `life_of` tells whether that rank's process is alive, or how it ended.
fn job_model(histories: &Histories, life_of: impl Fn(&Snapshot) -> Life) -> job::Job {
    let record = |(file, history): (&PathBuf, &History)| RankRecord {
        journal: history.journal.clone(),
        life: life_of(&history.journal),
        file: file.clone(),
    };
    job::Job::new(histories.iter().map(record).collect())
}

/// Searches each rank's calls for a repeating training step, and returns whether every rank has one. Ranks that have
/// made no call do not count, nor do ranks that a restart of the job has replaced.
fn is_step_known(histories: &mut Histories, patience: Patience) -> bool {
    // If the job has restarted, the ranks of its earlier attempt will never repeat a training step, and must be
    // ignored. Telling them from the current ranks requires knowing which ranks' processes are alive.
    let lives = Lives::at_a_glance(&[]);
    let job = job_model(histories, |journal| lives.of(journal));
    let current_files: BTreeSet<_> = job.current_ranks().map(|rank| &rank.file).collect();
    let callers = histories.iter_mut().filter(|(file, history)| current_files.contains(file) && history.seen() != 0);
    let mut callers = Vec::from_iter(callers.map(|(_, history)| history));
    let now = Instant::now();
    for history in &mut callers {
        // Search this rank's NCCL calls for a repeating training step. `history.is_settled` is set once one pattern has
        // kept repeating for the time that `patience` requires.
        history.judge(patience, now);
    }
    !callers.is_empty() && callers.iter().all(|history| history.is_settled)
}

impl Survey {
    /// The calls of each rank, without the ranks that a restart of the job has replaced.
    fn current_histories(&self) -> impl Iterator<Item = &History> {
        self.job.current_ranks().map(|rank| &self.histories[&rank.file])
    }

    /// Groups the job's NCCL calls into series of like calls and into training steps, as `rangeshim list` shows them.
    pub fn listing(&self) -> Listing {
        Listing::new(&self.job, &Vec::from_iter(self.job.current_ranks().zip(self.current_histories())))
    }

    /// Whether the job failed by itself, here or on another node.
    pub fn job_failed(&self) -> bool {
        matches!(self.outcome.stopped, None | Some(StopReason::Peer)) && !self.outcome.status.success()
    }

    /// Fails, with the likeliest reason, if the job made no NCCL call.
    pub fn check_has_calls(&self, listing: &Listing) -> Result<()> {
        if !listing.series.is_empty() {
            return Ok(());
        }
        let has_only_one_rank_comms = |history: &History| history.journal.comms.iter().all(|comm| comm.nranks <= 1);
        match self.outcome.stopped {
            Some(StopReason::Stalled) => bail!("the job stalled before its first NCCL operation"),
            Some(StopReason::TimeLimit) => bail!("the time limit passed before the job's first NCCL operation"),
            _ if !self.outcome.status.success() => {
                bail!("the job ended with status {} before its first NCCL operation", self.outcome.code())
            }
            // No process has written a journal file, so our library has not seen NCCL being used at all.
            _ if self.histories.is_empty() => bail!("{NO_NCCL}, or link NCCL statically"),
            _ if self.current_histories().all(has_only_one_rank_comms) => {
                bail!("the job ran no NCCL operation: every communicator had one rank; run 2 ranks or more")
            }
            _ => bail!("the job made communicators, but ran no NCCL operation"),
        }
    }

    /// Warns the user of every reason why `listing` may be an incomplete or wrong account of the job's training step.
    pub fn warn_of_gaps(&self, listing: &Listing) {
        if listing.steps.is_empty() {
            self.warn_of_no_step();
        }
        // `listing.kernels` is `Some` only if the user has asked `rangeshim list` to show the job's kernels too.
        // Otherwise it does not matter if kernel names are missing.
        if listing.kernels.is_some() && self.current_histories().any(|history| history.journal.may_lack_kernel_names())
        {
            output::warn("a journal's room for names of kernels ran out, so the kernels that came last are not listed");
        }
        self.warn_of_early_end();
        warn_of_doubtful_steps(listing);
        self.warn_of_lost_calls();
        // For each NCCL call that we list, we print a selector with which the user can profile it. A selector's `skip=`
        // counts from the rank's first call, so it may be too low if the earliest calls are no longer recorded.
        if !listing.is_exact && !listing.steps.is_empty() {
            output::warn("the step was not seen among the first calls, so a row's selector may pick a call before it");
        }
        // `lost_texts` counts the texts, such as call sites, that did not fit in a rank's journal file.
        if self.current_histories().any(|history| history.journal.lost_texts != 0) {
            output::warn("the job calls NCCL from more lines than a journal has room for, so some sites are missing");
        }
    }

    /// Warns that no repeating pattern of NCCL calls was found.
    fn warn_of_no_step(&self) {
        // If we no longer have a rank's earliest NCCL calls, we may have found no training step just because it has too
        // many calls. The warning then says how many calls a step may have at most for us to find it.
        let limit = match self.current_histories().any(History::is_partial) {
            true => format!(" within {} calls", HumanCount(steps::LONGEST as u64)),
            false => String::new(),
        };
        output::warn(format_args!(
            "no pattern of calls repeated{limit}, so no step is known and a selector may fall in warm-up"
        ));
    }

    /// Warns if the search for the training step was cut short by its time limit, by a stall, or by the job's failure.
    fn warn_of_early_end(&self) {
        match self.outcome.stopped {
            Some(StopReason::TimeLimit) => output::warn("the job was stopped at the time limit"),
            Some(StopReason::Stalled) => output::warn("the job stalled, and was ended"),
            _ if self.job_failed() && self.outcome.interrupted.is_none() => {
                output::warn(format_args!("the job ended with status {}", self.outcome.code()));
            }
            _ => {}
        }
    }

    /// Warns if NCCL calls were overwritten in a rank's ring buffer before we read them, and names the rank that lost
    /// most.
    fn warn_of_lost_calls(&self) {
        if let Some(worst) = self.current_histories().max_by_key(|history| history.lost)
            && worst.lost != 0
        {
            let lost = HumanCount(worst.lost);
            let rank = worst.journal.identity.rank;
            output::warn(format_args!(
                "{lost} calls of rank {rank} came faster than they could be read; raise {}",
                vars::CALLS
            ));
        }
    }
}

/// Warns if the repeating pattern of calls that `listing` takes for the training step may be too short or too long.
fn warn_of_doubtful_steps(listing: &Listing) {
    if listing.steps.iter().any(|step| step.may_be_part) {
        output::warn(
            "the real step may be longer than the one shown: other calls came between its repeats, too seldom to tell",
        );
    }
    if let Some(parts) = listing.steps.iter().find_map(|step| step.doubtful_parts) {
        output::say(format_args!(
            "the step is {parts} equal parts and a few more calls, taken for micro-batches and the optimizer; \
             if those few are for logging or a checkpoint, each part is a step"
        ));
    }
    if let Some(step) = listing.steps.iter().find(|step| step.share_outside > MOST_BYTES_OUTSIDE_STEP) {
        let percent = 100.0 * step.share_outside;
        output::warn(format_args!("calls between the steps, which are listed apart, moved {percent:.0}% of the bytes"));
    }
}
