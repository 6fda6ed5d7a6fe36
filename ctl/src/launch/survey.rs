//! Runs a job until its calls repeat, and keeps more of them than a journal's ring holds.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::{Call, vars};

use crate::analysis::steps;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::launch::job::Job;
use crate::launch::peers::{self, Peers};
use crate::launch::stall::StallGuard;
use crate::launch::supervise::Outcome;
use crate::rundir::journals;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Calls kept for each rank.
const KEPT: usize = 1 << 17;

/// Matches every kernel and gives none a range, so that the journal gets their names.
const EVERY_KERNEL: &str = "kernel=*,skip=18446744073709551615";

pub struct Options {
    /// How long one pattern must go on repeating.
    pub settle: Duration,
    pub limit: Duration,
    pub stall_timeout: Option<Duration>,
    pub kernels: bool,
}

/// What one rank has done.
pub struct History {
    pub journal: Snapshot,
    /// Its latest calls with no gap, and how many it made before those.
    pub calls: Vec<Call>,
    pub earlier: u64,
    /// The period that it is repeating, since when, and whether it has lasted.
    repeating: Option<(usize, Instant)>,
    settled: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Repeated,
    Limit,
    Stalled,
    JobEnded,
}

pub struct Survey {
    /// By rank.
    pub histories: Vec<History>,
    pub ending: Ending,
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
        return peers.follow(&job, None).and_then(|()| peers.barrier()).map(|()| None);
    }
    let mut over = Ok(false);
    let (mut histories, ending) = (BTreeMap::new(), Cell::new(Ending::JobEnded));
    let (mut guard, started) = (StallGuard::for_profiler(folder, options.stall_timeout), Instant::now());
    let mut next_look = started;
    let mut must_end = |tree: &ProcessTree| {
        if Instant::now() >= next_look {
            let look = Instant::now();
            _ = update(&mut histories, folder, options.settle);
            // Reading must not take the processor from a large job.
            next_look = look + LOOK_EVERY.max(look.elapsed() * 4);
        }
        let active = || histories.values().filter(|history: &&History| !history.calls.is_empty());
        ending.set(match () {
            () if active().next().is_some() && active().all(|history| history.settled) => Ending::Repeated,
            () if !options.limit.is_zero() && started.elapsed() > options.limit => Ending::Limit,
            () if guard.must_end(tree) => Ending::Stalled,
            () => Ending::JobEnded,
        });
        over = peers.is_over(false);
        ending.get() != Ending::JobEnded || !matches!(over, Ok(false))
    };
    // What a job prints because we stop it would only look like a failure.
    let mut show = |line: &[u8]| _ = (ending.get() == Ending::JobEnded).then(|| std::io::stderr().write_all(line));
    let outcome = peers.supervisor.run_captured(job.command(), &mut must_end, &mut show)?;
    over?;
    peers.end_launch(peers::LaunchEnd::ForAll)?;
    if outcome.interrupted.is_none() {
        peers.barrier()?;
    }
    update(&mut histories, folder, options.settle)?;
    Ok(Some(Survey { histories: histories.into_values().collect(), ending: ending.get(), outcome }))
}

fn update(histories: &mut BTreeMap<u32, History>, folder: &Path, settle: Duration) -> Result<()> {
    let mut newest = BTreeMap::<u32, Snapshot>::new();
    journals::each(folder, |journal| journals::keep_newest(&mut newest, journal))?;
    let mut before = std::mem::take(histories);
    histories.extend(newest.into_iter().map(|(rank, journal)| {
        let known = before.remove(&rank).filter(|known| known.journal.origin == journal.origin);
        (rank, History::extended(known, journal, settle))
    }));
    Ok(())
}

impl History {
    fn extended(known: Option<History>, mut journal: Snapshot, settle: Duration) -> History {
        let recent = std::mem::take(&mut journal.recent);
        let mut history = match known {
            Some(known) => History { journal, ..known },
            None => History { journal, calls: Vec::new(), earlier: 0, repeating: None, settled: false },
        };
        let seen = history.earlier + history.calls.len() as u64;
        for entry in recent.iter().filter(|entry| entry.number > seen) {
            // The ring has gone round since the last look.
            if entry.number != history.earlier + history.calls.len() as u64 + 1 {
                history.calls.clear();
                history.earlier = entry.number - 1;
            }
            history.calls.push(entry.call);
        }
        let excess = history.calls.len().saturating_sub(KEPT);
        history.calls.drain(..excess);
        history.earlier += excess as u64;
        // Only new calls settle it: a pause after a run of equal start-up calls is no step.
        if history.earlier + history.calls.len() as u64 != seen {
            let period = steps::find(&history.calls, 0).map(|pattern| pattern.period);
            let since = history
                .repeating
                .filter(|(known, _)| Some(*known) == period)
                .map_or_else(Instant::now, |(_, since)| since);
            history.repeating = period.map(|period| (period, since));
            history.settled = period.is_some() && since.elapsed() >= settle;
        }
        history
    }
}
