//! One run of ncu on this node, with all the passes that it takes.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use rangeshim_protocol::Ranks;
use serde::{Deserialize, Serialize};

use crate::base::launcher::Role;
use crate::commands::ncu::checks::NO_RELAUNCH;
use crate::commands::ncu::console::{Console, Findings};
use crate::commands::ncu::gate::Gate;
use crate::commands::ncu::session::Session;
use crate::launch::peers::{LaunchEnd, Peers};
use crate::launch::stall::StallGuard;
use crate::nvidia::ncu_csv;
use crate::rundir::ncu::Profile;

/// What one node's ncu came to.
#[derive(Default, Serialize, Deserialize)]
pub struct Attempt {
    pub findings: Findings,
    /// The timeout, if the stall guard ended it.
    pub stalled_after: Option<String>,
}

impl Attempt {
    /// What the node with most to say has found: the chosen rank's, if it got that far.
    pub fn merge(all: Vec<Attempt>) -> Attempt {
        let stalled_after = all.iter().find_map(|attempt| attempt.stalled_after.clone());
        let weight = |found: &Findings| (found.passes, found.refused.len(), found.errors.len());
        let findings = all.into_iter().map(|attempt| attempt.findings).max_by_key(weight).unwrap_or_default();
        Attempt { findings, stalled_after }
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
                self.peers.end_launch(LaunchEnd::Quietly).and_then(|()| self.peers.next_launch())?;
                self.announced += 1;
            }
            if self.gate.passed == 0 || self.peers.all_are_ready()? {
                self.gate.open()?;
            }
        }
        self.peers.is_over(to_end)
    }
}

impl Session<'_> {
    /// Nobody knows beforehand which node has the chosen rank, so each runs ncu, and the one that
    /// gets a range goes on to the other passes.
    pub(super) fn attempt(&self, peers: &Peers, turn: &Ranks, profile: &Profile) -> Result<Attempt> {
        let gate = (peers.role != Role::Alone).then(Gate::new).transpose()?;
        let report = gate.as_ref().map_or(profile.report(), |_| profile.folder.join(peers.name() + ".ncu-rep"));
        let mut job = self.job_for(turn, profile);
        job.argv.splice(..0, gate.as_ref().map(Gate::words).transpose()?.into_iter().flatten());
        job.argv.splice(..0, self.ncu_words(&report));

        let log = File::options().create(true).append(true).open(profile.log())?;
        let console = RefCell::new(Console::new(format!("rank {turn}"), log));
        let mut guard = StallGuard::for_profiler(&profile.folder, self.stall_timeout);
        let mut lockstep = gate.map(|gate| Lockstep { peers, gate, announced: 1 });
        let (mut over, mut stalled, to_end) = (Ok(false), false, self.options.to_end);
        let mut must_end = |tree: &_| {
            over = lockstep.as_mut().map_or(Ok(false), |lockstep| lockstep.must_end(to_end));
            let end = !matches!(over, Ok(false));
            console.borrow_mut().quiet = end || (!to_end && peers.ranged_elsewhere());
            stalled = !end && guard.must_end(tree);
            end || stalled
        };
        let mut on_line = |line: &[u8]| _ = console.borrow_mut().line(line).then(|| peers.note_range());
        let outcome = peers.supervisor.run_captured(job.command(), &mut must_end, &mut on_line)?;
        let mut findings = console.into_inner().finish();
        if outcome.ended_by_us {
            findings.errors.clear();
        } else if !outcome.status.success() && findings.errors.is_empty() && !report.exists() {
            findings.errors.push(format!("it ended with status {}", outcome.code()));
        }
        // Without its last passes, a report has no metric to trust.
        over?;
        let saved = report.exists() && (findings.passes != 0 || peers.role == Role::Alone);
        if saved {
            self.export(&report, profile).unwrap_or_else(|error| findings.errors.push(format!("{error:#}")));
        }
        peers.supervisor.check()?;
        peers.end_launch(match () {
            () if stalled || !findings.refused.is_empty() || (findings.passes != 0 && !(to_end && saved)) => {
                LaunchEnd::ForAll
            }
            () if !saved && !findings.errors.is_empty() => LaunchEnd::Failed,
            () => LaunchEnd::Quietly,
        })?;
        Ok(Attempt { findings, stalled_after: stalled.then(|| format!("{:?}", guard.timeout())) })
    }

    fn export(&self, report: &Path, profile: &Profile) -> Result<()> {
        fs::rename(report, profile.report())?;
        let import = [OsString::from("--import"), profile.report().into()];
        Ok(fs::write(profile.export(), self.ncu.ask(import.into_iter().chain(ncu_csv::EXPORT.map(OsString::from)))?)?)
    }
}
