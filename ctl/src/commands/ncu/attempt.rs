//! One run of ncu on this node, with all its replay passes, each of which launches the job again.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use rangeshim_analysis::counters::ClockRange;
use rangeshim_protocol::Ranks;
use serde::{Deserialize, Serialize};

use super::checks::NO_RELAUNCH;
use super::clock_watch::ClockWatch;
use super::console::{NcuConsole, NcuFindings};
use super::pass_gate::PassGate;
use super::session::Session;
use crate::base::process_tree::ProcessTree;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::stall::StallGuard;
use crate::launch::supervise::Outcome;
use crate::launch::watcher::{StopReason, Watcher};
use crate::nvidia::ncu_csv;
use crate::rundir::ncu::Profile;
use crate::rundir::task::LaunchEnd;

/// The outcome of one run of ncu on one node. The nodes of a job exchange these as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct Attempt {
    pub findings: NcuFindings,
    /// Set if the job stalled and we ended it. Holds the stall timeout, as text for the user.
    pub stalled_after: Option<String>,
    pub sm_clock: Option<ClockRange>,
}

impl Attempt {
    /// Merges the outcomes of ncu on all nodes into one.
    ///
    /// The merged `findings` are those of the node whose ncu made most replay passes, then refused most metrics, then
    /// printed most errors. That is the profiled rank's node, if that rank reached a profiler range.
    pub fn merge(attempts: Vec<Attempt>) -> Attempt {
        let stalled_after = attempts.iter().find_map(|attempt| attempt.stalled_after.clone());
        let sm_clock = attempts.iter().find_map(|attempt| attempt.sm_clock);
        let weight = |findings: &NcuFindings| (findings.passes, findings.refused.len(), findings.errors.len());
        let findings = attempts.into_iter().map(|attempt| attempt.findings).max_by_key(weight).unwrap_or_default();
        Attempt { findings, stalled_after, sm_clock }
    }
}

/// Holds back each launch of the job that ncu makes for a further replay pass, until the job's other nodes are ready to
/// launch too. The launch waits at a [`PassGate`].
///
/// ```text
/// the node with the chosen rank                 another node
/// pass 1: the gate opens at once                runs its ranks under an ncu that sees no range
/// ncu launches pass 2, which waits at the gate
/// announces launch 2                            ends its ranks and its ncu, and announces launch 2
/// opens the gate                                runs its ranks again, without ncu
/// ```
struct Lockstep<'a> {
    peers: &'a Peers<'a>,
    gate: PassGate,
    /// How many of ncu's launches of the job the other nodes have been told of. The first is announced before ncu
    /// starts.
    announced_launches: u32,
}

impl Lockstep<'_> {
    /// Makes all nodes restart the job together. ncu starts the job anew (a *launch*) for each replay pass, and `gate`
    /// holds each launch back until this opens it. Launch 1 goes through at once. A later one is announced to the other
    /// nodes, and goes through when they are all ready for it.
    ///
    /// This is polled, so it may see the same waiting launch many times. Fails if a second launch is wanted and this
    /// process does not start a whole node's ranks (`Role::Node`), since a single rank of srun or mpirun cannot
    /// restart.
    fn admit_waiting_launch(&mut self) -> Result<()> {
        if !self.gate.has_a_launch_waiting() {
            return Ok(());
        }
        // ncu is waiting to start the job for a replay pass, and the other nodes must be told of that once. They have
        // not been told yet if every start that we have announced has already gone ahead. The very first start is
        // announced before ncu runs.
        let is_unannounced = self.gate.admitted_launches == self.announced_launches;
        if is_unannounced {
            ensure!(
                matches!(self.peers.role, Role::Node { .. }),
                "ncu needs another pass for these metrics. {NO_RELAUNCH}"
            );
            // Tell the other nodes that the job's previous run has ended on this node, and then that we are ready to
            // start it again for ncu's next replay pass.
            self.peers.end_launch(LaunchEnd::Quietly)?;
            self.peers.next_launch()?;
            self.announced_launches += 1;
        }
        // Each start of the job but the first must wait until all nodes have ended their old ranks, because a new rank
        // could connect to an old one.
        let is_first_launch = self.gate.admitted_launches == 0;
        if is_first_launch || self.peers.all_are_ready()? {
            self.gate.open()?;
        }
        Ok(())
    }
}

/// Follows ncu and the job under it while they run: their output, the GPU's clock, stalls, and the job's other nodes.
struct NcuWatcher<'a> {
    peers: &'a Peers<'a>,
    console: NcuConsole,
    stall_guard: StallGuard,
    clock: ClockWatch<'a>,
    /// `None` if this is the job's only `rangeshim` process, so that there is no other to launch the job together with.
    lockstep: Option<Lockstep<'a>>,
    /// Whether `--to-end` lets the job run to its end in each of ncu's replay passes.
    to_end: bool,
}

impl Watcher for NcuWatcher<'_> {
    /// Polled while ncu runs. Returns a reason to end this node's ncu and job: `Peer` if another node has ended this
    /// start of the job (`is_over`), or whatever `stall_guard` finds. `None` lets them run on.
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        // `lockstep` is set if the job has other `rangeshim` processes (`peers`). ncu restarts the job for each replay
        // pass, and they must restart their ranks at the same time.
        if let Some(lockstep) = &mut self.lockstep {
            lockstep.admit_waiting_launch()?;
            // End this node's ncu and ranks if another node has asked all nodes to stop, or has failed. Do so too if
            // another node is ready to restart the job for ncu's next replay pass, unless `--to-end` lets the job
            // finish in each pass.
            if self.peers.is_over(self.to_end)? {
                return Ok(Some(StopReason::Peer));
            }
        }
        // This poll also samples the GPU's SM clock, which the report needs to turn a kernel's cycles into time.
        self.clock.sample_if_due();
        self.stall_guard.check(processes)
    }

    /// Logs and shows a line that ncu or the job has printed, and tells the other nodes when ncu reaches a profiler
    /// range on this node.
    ///
    /// Lines are hidden once another node is doing the profiling: ncu ends the job there, and what this node's ranks
    /// then print would only look like a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        // A job that is being killed prints errors that would mislead the user. So its output is hidden while we are
        // ending it because of another node, or because of an error in `rangeshim` itself.
        let is_being_ended = matches!(stopping, Some(StopReason::Peer | StopReason::Error));
        // The job's output is also hidden once another node's ncu has reached a range to profile. That ncu will then
        // kill its node's ranks, which makes this node's ranks fail. Under `--to-end` it does not kill them.
        self.console.is_quiet = is_being_ended || (!self.to_end && self.peers.ranged_elsewhere());
        let has_begun_a_pass = self.console.take_line(line);
        if has_begun_a_pass {
            self.peers.note_range();
        }
    }
}

impl Session<'_> {
    /// Runs this node's part of the job under ncu to profile `rank`, saves ncu's report in the folder `profile`, and
    /// returns what ncu's output has told (`findings`: its replay passes, refused metrics and errors). `peers` is our
    /// link to the job's other `rangeshim` processes, if any.
    ///
    /// Nobody knows beforehand which node has that rank. So every node runs ncu, and the one whose ncu reaches a
    /// profiler range goes on to the further replay passes.
    pub(super) fn run_attempt(&self, peers: &Peers, rank: &Ranks, profile: &Profile) -> Result<Attempt> {
        let is_alone = peers.role == Role::Alone;
        // ncu restarts the job for each replay pass. The gate is a wrapper around the job that holds back each restart
        // until the other nodes are ready too.
        let gate = if is_alone { None } else { Some(PassGate::new()?) };
        // On several nodes, each node's ncu writes its report under a name of its own, because they all share one
        // folder. The report of the node that has the profiled rank is renamed afterwards.
        let report = if is_alone { profile.report() } else { profile.folder.join(peers.name() + ".ncu-rep") };
        // The command line is `ncu FLAGS [rangeshim pass-gate … --] JOB`.
        let mut job = self.job_for(rank, profile);
        if let Some(gate) = &gate {
            job.argv.splice(..0, gate.argv()?);
        }
        job.argv.splice(..0, self.ncu_argv(&report));

        let log = File::options().create(true).append(true).open(profile.log())?;
        let mut watcher = NcuWatcher {
            peers,
            console: NcuConsole::new(format!("rank {rank}"), log),
            stall_guard: StallGuard::for_profiler(&profile.folder, self.stall_timeout),
            clock: ClockWatch::new(&profile.folder),
            lockstep: gate.map(|gate| Lockstep { peers, gate, announced_launches: 1 }),
            to_end: self.options.to_end,
        };
        let outcome = peers.supervisor.run_captured(job.command(), &mut watcher);
        let mut findings = watcher.console.finish();
        // `outcome` is an error if we could not run ncu, or had to stop watching it before it ended. We then return
        // without saving ncu's report, because it lacks the last replay passes, and so none of its metrics can be
        // trusted.
        let outcome = outcome?;
        correct_errors(&mut findings, &outcome, &report);

        // Every node runs ncu, but only one report is kept. On several nodes, it is that of the node whose ncu has
        // profiled something, and so has made at least one replay pass.
        let has_report = report.exists() && (findings.passes != 0 || is_alone);
        if has_report && let Err(error) = self.save_report(&report, profile) {
            findings.errors.push(format!("{error:#}"));
        }
        // Return an error if we have received a signal such as Ctrl-C.
        peers.supervisor.check()?;
        // Tell the other nodes how ncu has ended here, which decides whether they end their ranks too.
        peers.end_launch(self.launch_end(&outcome, &findings, has_report))?;
        Ok(Attempt {
            findings,
            sm_clock: watcher.clock.seen,
            stalled_after: outcome.has_stalled().then(|| format!("{:?}", watcher.stall_guard.timeout())),
        })
    }

    /// What to tell the job's other nodes when ncu has ended on this one. After `ForAll` they end their ranks at once,
    /// after `Failed` they end them some seconds later, and after `Quietly` they let them run on.
    fn launch_end(&self, outcome: &Outcome, findings: &NcuFindings, has_report: bool) -> LaunchEnd {
        let has_profiled = findings.passes != 0;
        let others_may_finish = self.options.to_end && has_report;
        // All nodes must end their ranks if this run of the job is of no more use: it has stalled, ncu has refused a
        // metric, or ncu has done its profiling. In the last case, `--to-end` lets them finish if ncu has made a
        // report.
        if outcome.has_stalled() || !findings.refused.is_empty() || (has_profiled && !others_may_finish) {
            LaunchEnd::ForAll
        } else if !has_report && !findings.errors.is_empty() {
            LaunchEnd::Failed
        } else {
            LaunchEnd::Quietly
        }
    }

    /// Moves ncu's `report` to its final name in `profile`, and has ncu export its metrics as CSV beside it.
    fn save_report(&self, report: &Path, profile: &Profile) -> Result<()> {
        fs::rename(report, profile.report())?;
        let mut arguments = vec![OsString::from("--import"), profile.report().into()];
        arguments.extend(ncu_csv::EXPORT.map(OsString::from));
        let csv = self.ncu.ask(arguments)?;
        Ok(fs::write(profile.export(), csv)?)
    }
}

/// Makes the errors in `findings` fit the way in which ncu has ended. If we have ended ncu, its errors are our doing
/// and are dropped. If it has failed with neither an error message nor a report, its exit status becomes the error.
fn correct_errors(findings: &mut NcuFindings, outcome: &Outcome, report: &Path) {
    if outcome.stopped.is_some() {
        findings.errors.clear();
    } else if !outcome.status.success() && findings.errors.is_empty() && !report.exists() {
        findings.errors.push(format!("it ended with status {}", outcome.code()));
    }
}
