//! `rangeshim ncu`: profiles the selection under `ncu --replay-mode app-range`.

pub mod advice;
mod console;
pub mod metrics;
pub mod profile;
pub mod results;
pub mod tool;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rangeshim_protocol::journal::{Identity, Snapshot};
use rangeshim_protocol::{Marker, Policy, Ranks, Target, vars};

use self::console::Console;
use self::metrics::Request;
use self::profile::{Profile, Summary};
use self::tool::Ncu;
use crate::cli::Replay;
use crate::job::Job;
use crate::report::{self, Report};
use crate::rundir::{Manifest, RunDir};
use crate::stall::Guard;
use crate::supervise::{Received, Supervisor};
use crate::{cli, list, output};

/// ncu's options that we write, and what to use in their place.
const RESERVED: [(&[&str], &str); 6] = [
    (&["--clock-control"], "clocks are left alone unless you give --lock-clocks"),
    (&["--replay-mode"], "use --replay"),
    (&["-o", "--export", "--log-file"], "the report and the log go to the run directory; use --out"),
    (&["--kill", "-c", "--launch-count"], "use count= in the selector, and --to-end"),
    (&["--metrics", "--set", "--section"], "use --metrics"),
    (&["--target-processes", "--nvtx"], "rangeshim sets it"),
];

/// PyTorch's switches for ending a job whose ranks wait long, as they do for the profiled one.
const WATCHDOGS: [&str; 2] = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"];

pub fn command(cli::Ncu { launch, profiler }: &cli::Ncu) -> Result<ExitCode> {
    let mut policy = launch.policy()?;
    ensure!(
        !(policy.select.is_empty() && (launch.start.dry_run || profiler.replay == Replay::Kernel)),
        "nothing is selected, which --dry-run and --replay kernel need; `rangeshim list` shows selectors"
    );
    ensure!(
        policy.marker != Marker::None,
        "with the marker `none`, ncu would see no range; use profiler, nvtx or both"
    );
    for argument in &profiler.ncu_arg {
        let option = argument.split(['=', ' ']).next().unwrap_or(argument);
        if let Some((_, advice)) = RESERVED.iter().find(|(options, _)| options.contains(&option)) {
            bail!("--ncu-arg cannot give {option}: {advice}");
        }
    }
    if profiler.replay == Replay::Kernel {
        policy = for_kernel_replay(policy)?;
    }
    let tasks = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().find_map(vars::get);
    ensure!(
        tasks.as_ref().is_none_or(|tasks| tasks == "1"),
        "this is one of several tasks, which ncu cannot relaunch together; put it around the launcher on one node, as in \
         `rangeshim ncu … -- mpirun -np 2 app`"
    );
    let job = Job::preloaded(&launch.start.job)?;
    job.check_is_within_reach("ncu")?;
    let ncu = Ncu::find(profiler.ncu.as_deref())?;
    let request = Request::new(&profiler.metrics, &ncu)?;
    if profiler.replay == Replay::Kernel && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Between passes ncu restores GPU memory, which can undo what peers write \
             to it meanwhile, and a kernel that waits for a peer can hang. The presets default, dram and pcie each take one",
        );
    }
    if profiler.replay == Replay::AppRange && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Each launches the job again, so it may write or resume checkpoints",
        );
    }
    let supervisor = Supervisor::new()?;
    if policy.select.is_empty() {
        RunDir::check_is_free(launch.start.out.as_deref())?;
        policy.select = match list::choose(&supervisor, &job, &policy.ranks, launch.start.stall_timeout)? {
            Ok(selection) => selection,
            Err(signal) => return Ok(signal.exit()),
        };
    }
    let manifest = Manifest::new("ncu", &launch.start.job, &policy);
    let mut session =
        Session { ncu, request, policy, job, options: profiler, stall_timeout: launch.start.stall_timeout };
    if launch.start.dry_run {
        let run = RunDir::planned(launch.start.out.as_deref(), &manifest)?;
        for turn in turns(&session.policy.ranks) {
            session.invocation(&turn, &profile_of(&run, &turn)).print()?;
        }
        return Ok(ExitCode::SUCCESS);
    }

    let run = RunDir::open(launch.start.out.as_deref(), &manifest)?;
    let interrupted = session.profile_each_rank(&supervisor, &run.path)?;
    let path = run.path.clone();
    drop(run);
    if let Some(signal) = interrupted {
        output::say(format_args!("interrupted; what was finished is in {}", path.display()));
        return Ok(signal.exit());
    }
    report::conclude(&Report::load(&path)?, profiler.format)
}

/// Kernel replay runs a kernel by itself, so one of NCCL's would wait for its peers for ever.
fn for_kernel_replay(policy: Policy) -> Result<Policy> {
    for selector in policy.select.selectors() {
        let Target::Kernels { any, .. } = &selector.target else {
            bail!("--replay kernel needs kernel= selectors, and `{selector}` is none; collectives hang in that mode");
        };
        ensure!(
            selector.span == 1,
            "--replay kernel profiles kernels one by one; in `{selector}`, use count= instead of span="
        );
        let is_nccl = |glob: &String| glob.to_lowercase().trim_start_matches('*').starts_with("nccl");
        ensure!(
            !any.iter().any(is_nccl),
            "NCCL's kernels hang under --replay kernel; profile `{selector}` without that flag"
        );
    }
    Ok(Policy { select: policy.select.except_kernels("nccl*"), ..policy })
}

/// Rule 7: ncu hangs if two ranks are in a range at once, so each has the job to itself. For `all`,
/// the first launch tells who else there is.
fn turns(ranks: &Ranks) -> Box<dyn Iterator<Item = Ranks>> {
    match ranks.clone() {
        Ranks::All => Box::new(std::iter::once(Ranks::only(0))),
        Ranks::Global(runs) => Box::new(runs.into_iter().flatten().map(Ranks::only)),
        Ranks::Local(runs) => Box::new(runs.into_iter().flatten().map(|rank| Ranks::Local(vec![rank..=rank]))),
    }
}

fn profile_of(run: &Path, turn: &Ranks) -> Profile {
    Profile { folder: run.join(format!("rank-{turn}").replace(':', "-")) }
}

struct Session<'a> {
    ncu: Ncu,
    request: Request,
    policy: Policy,
    job: Job,
    options: &'a cli::Profiler,
    stall_timeout: Option<Duration>,
}

impl Session<'_> {
    /// Returns the signal that cut it short, if one did.
    fn profile_each_rank(&mut self, supervisor: &Supervisor, run: &Path) -> Result<Option<Received>> {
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
    fn invocation(&self, turn: &Ranks, profile: &Profile) -> Job {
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
        job.set(vars::SELECT, self.policy.select.to_string())
            .set(vars::RANKS, turn.to_string())
            .set(vars::MARKER, self.policy.marker.to_string())
            .set(vars::DIR, &profile.folder);
        job
    }
}
