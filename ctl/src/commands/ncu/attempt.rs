//! One run of ncu on this node, with all the passes that it takes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use rangeshim_analysis::counters::ClockRange;
use rangeshim_protocol::Ranks;
use serde::{Deserialize, Serialize};

use super::checks::NO_RELAUNCH;
use super::clock_watch::ClockWatch;
use super::console::{Console, Findings};
use super::pass_gate::Gate;
use super::session::Session;
use crate::base::process_tree::ProcessTree;
use crate::launch::peers::Peers;
use crate::launch::role::Role;
use crate::launch::stall::StallGuard;
use crate::launch::watcher::{StopReason, Watcher};
use crate::nvidia::ncu_csv;
use crate::rundir::ncu::Profile;
use crate::rundir::task::LaunchEnd;

/// What one node's ncu came to.
#[derive(Default, Serialize, Deserialize)]
pub struct Attempt {
    pub findings: Findings,
    /// The timeout, if the stall guard ended it.
    pub stalled_after: Option<String>,
    pub sm_clock: Option<ClockRange>,
}

impl Attempt {
    /// What the node with most to say has found: the chosen rank's, if it got that far.
    pub fn merge(all: Vec<Attempt>) -> Attempt {
        let stalled_after = all.iter().find_map(|attempt| attempt.stalled_after.clone());
        let sm_clock = all.iter().find_map(|attempt| attempt.sm_clock);
        let weight = |found: &Findings| (found.passes, found.refused.len(), found.errors.len());
        let findings = all.into_iter().map(|attempt| attempt.findings).max_by_key(weight).unwrap_or_default();
        Attempt { findings, stalled_after, sm_clock }
    }
}

/// Lets each pass begin once every node is ready for it.
struct Lockstep<'a> {
    peers: &'a Peers<'a>,
    gate: Gate,
    announced: u32,
}

impl Lockstep<'_> {
    /// Whether ncu is to be ended, because another node has taken over or given up.
    fn must_end(&mut self, to_end: bool) -> Result<bool> {
        if self.gate.has_a_launch_waiting() {
            if self.gate.passed == self.announced {
                ensure!(
                    matches!(self.peers.role, Role::Node { .. }),
                    "ncu needs another pass for these metrics. {NO_RELAUNCH}"
                );
                self.peers.end_launch(LaunchEnd::Quietly)?;
                self.peers.next_launch()?;
                self.announced += 1;
            }
            if self.gate.passed == 0 || self.peers.all_are_ready()? {
                self.gate.open()?;
            }
        }
        self.peers.is_over(to_end)
    }
}

struct NcuWatcher<'a> {
    peers: &'a Peers<'a>,
    console: Console,
    guard: StallGuard,
    clock: ClockWatch<'a>,
    /// `None` on a single node.
    lockstep: Option<Lockstep<'a>>,
    to_end: bool,
}

impl Watcher for NcuWatcher<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        if let Some(lockstep) = &mut self.lockstep
            && lockstep.must_end(self.to_end)?
        {
            return Ok(Some(StopReason::Peer));
        }
        self.clock.look();
        self.guard.check(processes)
    }

    /// What a job prints because another node has taken over would only look like a failure.
    fn line(&mut self, line: &[u8], stopping: Option<StopReason>) {
        let is_taken_over = matches!(stopping, Some(StopReason::Peer | StopReason::Error));
        self.console.quiet = is_taken_over || (!self.to_end && self.peers.ranged_elsewhere());
        if self.console.line(line) {
            self.peers.note_range();
        }
    }
}

impl Session<'_> {
    /// Nobody knows beforehand which node has the chosen rank, so each runs ncu, and the one that
    /// gets a range goes on to the other passes.
    pub(super) fn attempt(&self, peers: &Peers, turn: &Ranks, profile: &Profile) -> Result<Attempt> {
        let gate = if peers.role == Role::Alone { None } else { Some(Gate::new()?) };
        let report = gate.as_ref().map_or(profile.report(), |_| profile.folder.join(peers.name() + ".ncu-rep"));
        let mut job = self.job_for(turn, profile);
        job.argv.splice(..0, gate.as_ref().map(Gate::words).transpose()?.into_iter().flatten());
        job.argv.splice(..0, self.ncu_words(&report));

        let log = File::options().create(true).append(true).open(profile.log())?;
        let mut watcher = NcuWatcher {
            peers,
            console: Console::new(format!("rank {turn}"), log),
            guard: StallGuard::for_profiler(&profile.folder, self.stall_timeout),
            clock: ClockWatch::new(&profile.folder),
            lockstep: gate.map(|gate| Lockstep { peers, gate, announced: 1 }),
            to_end: self.options.to_end,
        };
        let outcome = peers.supervisor.run_captured(job.command(), &mut watcher);
        let mut findings = watcher.console.finish();
        // After an error the last passes are missing, and a report without them has no metric to trust.
        let outcome = outcome?;
        if outcome.stopped.is_some() {
            findings.errors.clear();
        } else if !outcome.status.success() && findings.errors.is_empty() && !report.exists() {
            findings.errors.push(format!("it ended with status {}", outcome.code()));
        }
        let saved = report.exists() && (findings.passes != 0 || peers.role == Role::Alone);
        if saved {
            self.export(&report, profile).unwrap_or_else(|error| findings.errors.push(format!("{error:#}")));
        }
        peers.supervisor.check()?;
        let needs_no_peer = findings.passes != 0 && !(self.options.to_end && saved);
        peers.end_launch(if outcome.has_stalled() || !findings.refused.is_empty() || needs_no_peer {
            LaunchEnd::ForAll
        } else if !saved && !findings.errors.is_empty() {
            LaunchEnd::Failed
        } else {
            LaunchEnd::Quietly
        })?;
        Ok(Attempt {
            findings,
            sm_clock: watcher.clock.seen,
            stalled_after: outcome.has_stalled().then(|| format!("{:?}", watcher.guard.timeout())),
        })
    }

    fn export(&self, report: &Path, profile: &Profile) -> Result<()> {
        fs::rename(report, profile.report())?;
        let import = [OsString::from("--import"), profile.report().into()];
        Ok(fs::write(profile.export(), self.ncu.ask(import.into_iter().chain(ncu_csv::EXPORT.map(OsString::from)))?)?)
    }
}
