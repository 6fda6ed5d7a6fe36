//! Runs the job under ncu, once for each chosen rank.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rangeshim_protocol::journal::{Identity, Snapshot};
use rangeshim_protocol::{Marker, Policy, Ranks, vars};

use super::console::Console;
use super::metrics::Request;
use super::profile::{Profile, Summary};
use super::results;
use super::tool::Ncu;
use crate::cli::{self, Replay};
use crate::job::Job;
use crate::report;
use crate::stall::Guard;
use crate::supervise::{Received, Supervisor};

/// PyTorch's switches for ending a job whose ranks wait long, as they do for the profiled one.
const WATCHDOGS: [&str; 2] = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"];

/// Rule 7: ncu hangs if two ranks are in a range at once, so each has the job to itself. For `all`,
/// the first launch tells who else there is.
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

pub struct Session<'a> {
    pub ncu: Ncu,
    pub request: Request,
    pub policy: Policy,
    pub job: Job,
    pub options: &'a cli::Profiler,
    pub stall_timeout: Option<Duration>,
}

impl Session<'_> {
    /// Returns the signal that cut it short, if one did.
    pub fn profile_each_rank(&mut self, supervisor: &Supervisor, run: &Path) -> Result<Option<Received>> {
        let mut pending = turns(&self.policy.ranks);
        let mut first = true;
        while let Some(turn) = pending.next() {
            let profile = profile_of(run, &turn);
            if let Some(signal) = self.profile(supervisor, &turn, &profile)?.or_else(|| supervisor.interrupted()) {
                return Ok(Some(signal));
            }
            if profile.summary()?.is_some_and(|summary| summary.stalled_after.is_some()) {
                break;
            }
            if std::mem::take(&mut first) {
                let seen = report::journals::load(&profile.folder)?.snapshots;
                let failed = profile.results()?.is_empty();
                if failed && seen.iter().any(|journal| journal.ranges_made != 0) {
                    // ncu could not profile a range, and would fail for the next rank too.
                    break;
                }
                // A launch for a rank that the job lacks, or that is known to match nothing, would
                // run the job to its end in vain.
                let may_match =
                    |journal: &&Snapshot| !failed || journal.selectors.iter().any(|selector| selector.matches != 0);
                let is_in = |ranks: &Ranks, identity: &Identity| ranks.contains(identity.rank, identity.local_rank);
                let identities = seen.iter().filter(may_match).map(|journal| &journal.identity);
                let others =
                    identities.filter(|identity| is_in(&self.policy.ranks, identity) && !is_in(&turn, identity));
                pending = match Ranks::of(others.map(|identity| identity.rank)) {
                    Ranks::Global(none) if none.is_empty() => break,
                    others => turns(&others),
                };
            }
        }
        Ok(None)
    }

    /// Profiles one rank, again if ncu refuses part of a preset.
    fn profile(&mut self, supervisor: &Supervisor, turn: &Ranks, profile: &Profile) -> Result<Option<Received>> {
        loop {
            fs::create_dir(&profile.folder).with_context(|| format!("cannot make {}", profile.folder.display()))?;
            let summary = Summary {
                ranks: turn.to_string(),
                ncu_version: format!("{}.{}", self.ncu.version.0, self.ncu.version.1),
                kernel_replay: self.options.replay == Replay::Kernel,
                dropped_metrics: self.request.dropped.clone(),
                ..Summary::default()
            };
            profile.write_summary(&summary)?;
            let mut console = Console::new(format!("rank {turn}"), File::create(profile.log())?);
            let command = self.invocation(turn, profile).command();
            let mut guard = Guard::for_profiler(&profile.folder, self.stall_timeout);
            let outcome =
                supervisor.run_captured(command, &mut |tree| guard.must_end(tree), &mut |line| console.line(line))?;
            let mut findings = console.finish();
            if outcome.interrupted.is_none() && self.request.drop_refused(&findings.refused) {
                fs::remove_dir_all(&profile.folder)?;
                continue;
            }
            if outcome.ended_by_us {
                findings.errors.clear();
            } else if !outcome.status.success() && findings.errors.is_empty() && !profile.report().exists() {
                findings.errors.push(format!("it ended with status {}", outcome.code()));
            }
            if profile.report().exists() {
                let import = [OsString::from("--import"), profile.report().into()];
                match self.ncu.ask(import.into_iter().chain(results::EXPORT.map(OsString::from))) {
                    Ok(export) => fs::write(profile.export(), export)?,
                    Err(error) => findings.errors.push(format!("{error:#}")),
                }
            }
            let finished = outcome.interrupted.is_none();
            profile.write_summary(&Summary {
                finished,
                stalled_after: outcome.ended_by_us.then(|| format!("{:?}", guard.timeout())),
                passes: findings.passes,
                errors: findings.errors,
                ..summary
            })?;
            return Ok(outcome.interrupted);
        }
    }

    /// ncu goes around the whole launcher, and only the chosen rank marks a range.
    pub fn invocation(&self, turn: &Ranks, profile: &Profile) -> Job {
        let clocks = if self.options.lock_clocks { "base" } else { "none" };
        let (marker, by_kernel) = (self.policy.marker, self.options.replay == Replay::Kernel);
        let mode = if by_kernel { "kernel" } else { "app-range" };
        let mut flags = vec!["--replay-mode", mode, "--target-processes", "all", "--clock-control", clocks];
        flags.extend(marker.uses_nvtx().then_some("--nvtx"));
        if marker == Marker::Nvtx || (by_kernel && marker == Marker::Both) {
            flags.extend(["--nvtx-include", "rangeshim/"]);
        }
        if by_kernel {
            flags.extend(["--profile-from-start", if marker.uses_profiler() { "off" } else { "on" }]);
            // The selectors leave NCCL's kernels out, but a graph may bring them in.
            flags.extend(["--kernel-name", "regex:^(?!nccl)"]);
        }
        let count = self.policy.select.total_ranges().filter(|_| !self.options.to_end).map(|count| count.to_string());
        flags.extend(count.iter().flat_map(|count| ["--kill", "yes", "--launch-count", count]));
        // NCCL's machine code adds megabytes to a report. `--import-source` needs it, though.
        let decided = self.options.ncu_arg.iter().any(|argument| argument.starts_with("--import-s"));
        if !self.request.wants_source() && !decided && self.ncu.has_option("--import-sass") {
            flags.extend(["--import-sass", "no"]);
        }

        let mut argv: Vec<OsString> = vec![self.ncu.path.clone().into()];
        argv.extend(flags.into_iter().map(OsString::from));
        argv.extend(self.request.flags().into_iter().chain(self.options.ncu_arg.iter().cloned()).map(OsString::from));
        // ncu expands macros that start with `%` in this path.
        argv.extend(["--export".into(), profile.report().to_string_lossy().replace('%', "%%").into()]);
        let mut job = self.job.clone();
        job.argv.splice(..0, argv);
        for watchdog in WATCHDOGS.into_iter().filter(|name| vars::get(name).is_none()) {
            job.set(watchdog, "0");
        }
        job.set_policy(&Policy { ranks: turn.clone(), ..self.policy.clone() }).set(vars::DIR, &profile.folder);
        job
    }
}
