//! `rangeshim nsys --overhead`: what each feature of nsys costs this job. The field names are the
//! keys of `--format json`.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rangeshim_protocol::journal::{Calls, RangeState};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::{Policy, vars};
use serde::Serialize;

use super::tracer::Tracer;
use crate::base::output::{self, cell};
use crate::base::process_tree::ProcessTree;
use crate::cli::Format;
use crate::launch::job::Job;
use crate::launch::stall::StallGuard;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::{StopReason, Watcher};
use crate::rundir;
use crate::rundir::nsys::{FOLDER, REPORT, STREAM};

const WARM_UP: &str = "warm-up";
const PLAIN: &str = "plain";
const WINDOW: &str = "window";
/// nsys waits for a window, and nothing is selected. That is its own cost for the steps outside one.
const UNOPENED: &str = "unopened";

/// The other launches. From `whole-run` on, all trace the whole run, and each later one adds one feature to that.
const TRACED: [(&str, &[&str]); 7] = [
    ("no-tracing", &["--trace=none"]),
    ("whole-run", &[]),
    ("cpu-sampling", &["--sample=process-tree", "--cpuctxsw=process-tree"]),
    ("context-switches", &["--cpuctxsw=process-tree"]),
    ("os-runtime", &["--trace=cuda,nvtx,osrt"]),
    ("cublas-cudnn", &["--trace=cuda,nvtx,cublas,cudnn"]),
    ("memory-usage", &["--cuda-memory-usage=true"]),
];

/// The job's calls are cut into this many parts, whose median is its pace. The first holds warm-up,
/// and one holds the window.
const PARTS: usize = 10;

#[derive(Serialize)]
struct Cost {
    name: &'static str,
    /// Until the first NCCL call.
    start_up_s: Option<f64>,
    /// The median time from one NCCL call to the next, and that over the plain launch's.
    call_ms: Option<f64>,
    steps_ratio: Option<f64>,
    /// The same ratio for the calls after the window alone.
    after_window_ratio: Option<f64>,
    /// From the end of the watched rank to the end of nsys.
    export_s: Option<f64>,
    total_s: f64,
    exit_code: u8,
    /// Why it has no figure for its steps.
    fault: Option<&'static str>,
}

fn launches(tracer: &Tracer, run: &Path) -> Vec<(&'static str, PathBuf, Job)> {
    let idle = Policy::default();
    let plain = tracer.job.with_policy(&idle, &run.join(PLAIN));
    let sampling = [tracer.nsys.gpu_metrics_flag()];
    let wanted = TRACED.into_iter().chain(tracer.arguments.gpu_metrics.then_some(("gpu-metrics", &sampling[..])));
    let mut jobs: Vec<_> = wanted.map(|(name, flags)| (name, tracer.traced(&run.join(name), &idle, flags))).collect();
    let windows = [(UNOPENED, &idle), (WINDOW, &tracer.policy)];
    jobs.splice(1..1, windows.map(|(name, policy)| (name, tracer.window(&run.join(name), policy))));
    [(PLAIN, plain)].into_iter().chain(jobs).map(|(name, job)| (name, run.join(name), job)).collect()
}

pub fn jobs(tracer: &Tracer, run: &Path) -> Vec<Job> {
    launches(tracer, run).into_iter().map(|(.., job)| job).collect()
}

pub fn measure(tracer: &Tracer, supervisor: &Supervisor, run: &Path) -> Result<ExitCode> {
    let mut costs = Vec::new();
    let ending = launch_each(tracer, supervisor, run, &mut costs);
    // Each launch can take many minutes of a whole node, so those that have ended are shown whatever came after.
    if ending.is_err() && !costs.is_empty() {
        output::warn("not every launch has ended; the result has those that have");
    }
    let printed = if costs.is_empty() { Ok(()) } else { print(&costs, tracer.arguments.format) };
    ending.and(printed)?;
    Ok(if costs.iter().all(|cost| cost.fault.is_none()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn launch_each(tracer: &Tracer, supervisor: &Supervisor, run: &Path, costs: &mut Vec<Cost>) -> Result<()> {
    let launches = launches(tracer, run);
    let count = launches.len() + 1;
    output::warn(format_args!("the job runs to its end {count} times, so it may write or resume checkpoints"));
    // The first launch fills the page cache, and would make every later one look cheap.
    let mut warm_up = launches[0].2.clone();
    warm_up.set(vars::DIR, run.join(WARM_UP));
    for (number, (name, folder, job)) in (1..).zip([(WARM_UP, run.join(WARM_UP), warm_up)].into_iter().chain(launches))
    {
        output::say(format_args!("launch {number} of {count}: {name}"));
        rundir::create_nsight_folder(&folder.join(FOLDER))?;
        let mut watch = PaceWatcher::new(&folder, tracer.arguments.launch.start.stall_timeout);
        let mut command = job.command();
        command.stdout(Stdio::from(std::io::stderr()));
        let outcome = supervisor.run(command, &mut watch)?;
        supervisor.check()?;
        let cost = watch.cost(name, outcome.code(), costs.first());
        if [WARM_UP, PLAIN].contains(&name) {
            ensure!(outcome.status.success(), "the job ended with status {} without nsys", outcome.code());
            ensure!(
                cost.call_ms.is_some(),
                "the job's NCCL calls are too few or too soon over to be timed; give it more steps"
            );
        }
        if name != WARM_UP {
            costs.push(cost);
        }
    }
    Ok(())
}

fn print(costs: &[Cost], format: Format) -> Result<()> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let is_virtual =
        cpus.split_whitespace().any(|flag| flag == "hypervisor") || Path::new("/sys/hypervisor/type").exists();
    let header = [
        "launch",
        "start-up (s)",
        "per call (ms)",
        "steps / plain",
        "after the window",
        "export (s)",
        "total (s)",
        "fault",
    ]
    .map(String::from);
    let cells = |it: &Cost| {
        let figures = [
            (it.start_up_s, 1),
            (it.call_ms, 3),
            (it.steps_ratio, 2),
            (it.after_window_ratio, 2),
            (it.export_s, 1),
            (Some(it.total_s), 1),
        ];
        let figures = figures.map(|(figure, decimals)| cell(figure.map(|figure| format!("{figure:.decimals$}"))));
        [&[it.name.into()], &figures[..], &[cell(it.fault)]].concat()
    };
    match format {
        Format::Json => output::json(&serde_json::json!({ "launches": costs, "virtual_machine": is_virtual })),
        Format::Csv => output::csv([header.to_vec()].into_iter().chain(costs.iter().map(cells))),
        Format::Table => {
            let mut table = output::table();
            table.set_header(header).add_rows(costs.iter().map(cells));
            let machine = match is_virtual {
                true => "This is a virtual machine, where sampling and reading the clock can cost much more.",
                false => "Nothing shows this to be a virtual machine.",
            };
            output::result(format!(
                "{}\n\nEach row is one launch, so a small difference may be noise.\n{machine}\n",
                table.trim_fmt()
            ))
        }
    }
}

/// Follows one rank's journal from outside, which costs the job nothing.
struct PaceWatcher<'a> {
    folder: &'a Path,
    guard: StallGuard,
    file: Option<PathBuf>,
    began: Instant,
    /// When its count of calls was seen to have changed, and to what.
    calls: Vec<(Duration, u64)>,
    /// How many of those came before its window had closed.
    window: Option<usize>,
    ended: Option<Duration>,
}

impl PaceWatcher<'_> {
    fn new(folder: &Path, stall_timeout: Option<Duration>) -> PaceWatcher<'_> {
        let guard = StallGuard::for_job(folder, stall_timeout);
        PaceWatcher { folder, guard, file: None, began: Instant::now(), calls: Vec::new(), window: None, ended: None }
    }

    fn look(&mut self) {
        if self.file.is_none() {
            self.file = rundir::journal_files(self.folder).unwrap_or_default().into_iter().min();
        }
        let (Some(file), None) = (&self.file, self.ended) else { return };
        let here = Machine::this();
        let Ok(journal) = rundir::read_freshest(file, Calls::None, &here) else { return };
        let (now, calls) = (self.began.elapsed(), journal.logged_calls);
        if calls > self.calls.last().map_or(0, |(_, known)| *known) {
            self.calls.push((now, calls));
        }
        if self.window.is_none() && journal.ranges.iter().any(|range| range.state == RangeState::Closed) {
            self.window = Some(self.calls.len());
        }
        if Life::of(&journal, &here).has_ended() {
            self.ended = Some(now);
        }
    }

    fn cost(&self, name: &'static str, exit_code: u8, plain: Option<&Cost>) -> Cost {
        let has_traced =
            [REPORT, STREAM].iter().any(|extension| !rundir::nsys::files(self.folder, extension).is_empty());
        let fault = match () {
            () if exit_code != 0 => Some("it failed"),
            () if ![PLAIN, UNOPENED, WARM_UP].contains(&name) && !has_traced => Some("nsys wrote no report"),
            () => None,
        };
        let (total, call_ms) = (self.began.elapsed(), pace(&self.calls).filter(|_| fault.is_none()));
        let after = self.window.filter(|_| fault.is_none()).and_then(|at| pace(&self.calls[at..]));
        Cost {
            name,
            start_up_s: self.calls.first().map(|(when, _)| when.as_secs_f64()),
            call_ms,
            steps_ratio: call_ms.zip(plain.map_or(call_ms, |plain| plain.call_ms)).map(|(own, plain)| own / plain),
            export_s: (!self.calls.is_empty()).then(|| (total - self.ended.unwrap_or(total)).as_secs_f64()),
            total_s: total.as_secs_f64(),
            exit_code,
            fault,
            after_window_ratio: after.zip(plain.and_then(|plain| plain.call_ms)).map(|(own, plain)| own / plain),
        }
    }
}

impl Watcher for PaceWatcher<'_> {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        self.look();
        self.guard.check(processes)
    }
}

/// Milliseconds for each call.
fn pace(seen: &[(Duration, u64)]) -> Option<f64> {
    let length = Some(seen.len().saturating_sub(1) / PARTS).filter(|length| *length != 0)?;
    let marks: Vec<_> = seen.iter().step_by(length).collect();
    let part = |pair: &[&(Duration, u64)]| (pair[1].0 - pair[0].0).as_secs_f64() * 1e3 / (pair[1].1 - pair[0].1) as f64;
    let mut paces: Vec<_> = marks.windows(2).map(part).collect();
    paces.sort_by(f64::total_cmp);
    Some(paces[paces.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_leaves_out_warm_up_and_the_windows_pause() {
        let pause = |look: u64| 5000 * u64::from(look > 1) + 3000 * u64::from(look > 40);
        let seen: Vec<_> =
            (0..100).map(|look| (Duration::from_millis(25 * look + pause(look)), 1 + 10 * look)).collect();
        assert_eq!((pace(&seen), pace(&seen[..10])), (Some(2.5), None));
    }
}
