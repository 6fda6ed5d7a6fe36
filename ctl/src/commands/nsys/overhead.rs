//! `rangeshim nsys --overhead`: what each feature of nsys costs this job.
//!
//! The job is launched once without nsys, and then once for each of several settings of nsys. Each launch is a *trial*.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use rangeshim_protocol::{Policy, vars};
use serde::Serialize;

use super::pace::PaceWatcher;
use super::tracer::Tracer;
use crate::base::output::{self, cell};
use crate::cli::Format;
use crate::launch::job::Job;
use crate::launch::supervise::Supervisor;
use crate::rundir::lives::Lives;
use crate::rundir::nsys::{FOLDER, REPORT, STREAM};
use crate::rundir::{self, KeptCalls, Manifest};
use crate::views::words::{Names, unseen};

/// The name of the first launch of the job, whose times are thrown away. It fills the page cache, which would otherwise
/// slow the first measured launch and make the later ones look cheap.
const WARM_UP: &str = "warm-up";
/// The name of the launch of the job without nsys, with which all other launches are compared.
const PLAIN: &str = "plain";
/// The name of the launch of the job in which nsys traces only the selected range, as under `rangeshim nsys`.
const WINDOW: &str = "window";
/// The name of the launch of the job in which nsys waits for a capture range that never opens. It shows what nsys costs
/// the untraced training steps.
const UNOPENED: &str = "unopened";

/// The name and the flags of the launch in which nsys is attached to the job, and traces nothing.
const NO_TRACING: (&str, &[&str]) = ("no-tracing", &["--trace=none"]);
/// The names and the nsys flags of the launches in which nsys traces the whole job. The first, `whole-run`, has our
/// default settings, and each of the others adds one feature to those.
const WHOLE_RUN_TRIALS: [(&str, &[&str]); 6] = [
    ("whole-run", &[]),
    ("cpu-sampling", &["--sample=process-tree", "--cpuctxsw=process-tree"]),
    ("context-switches", &["--cpuctxsw=process-tree"]),
    ("os-runtime", &["--trace=cuda,nvtx,osrt"]),
    ("cublas-cudnn", &["--trace=cuda,nvtx,cublas,cudnn"]),
    ("memory-usage", &["--cuda-memory-usage=true"]),
];

/// One launch of the job under one setting of nsys, or without nsys.
struct Trial {
    name: &'static str,
    /// The folder for the ranks' journals and nsys's report from this launch of the job.
    folder: PathBuf,
    job: Job,
}

/// How long the job took in one launch of `--overhead`. The field names are the keys of `--format json`.
#[derive(Serialize)]
struct TrialCost {
    name: &'static str,
    /// The time from the start of the job to its first NCCL call.
    start_up_s: Option<f64>,
    /// The typical time from one NCCL call to the next.
    call_ms: Option<f64>,
    /// How many times as long the job's steps take as without nsys: the ratio of the two launches' `call_ms`.
    steps_ratio: Option<f64>,
    /// How many times as long the job's steps take as without nsys, counting only those after the traced range.
    after_window_ratio: Option<f64>,
    /// The time in which nsys writes its report: from the end of the one rank whose calls we count to the end of nsys.
    export_s: Option<f64>,
    total_s: f64,
    exit_code: u8,
    /// Set if the job has failed or nsys has written no report. Holds the reason. `call_ms` and the ratios are then
    /// `None`.
    fault: Option<&'static str>,
}

/// The runs of the job (trials) that `nsys --overhead` compares, each with a folder of its own under `run`. In order:
///
/// - `PLAIN`: without nsys.
/// - `NO_TRACING`: under an nsys that traces nothing.
/// - `UNOPENED`: under an nsys that waits for a capture range (the *window*) which never comes.
/// - `WINDOW`: under an nsys that traces the selected range, as `rangeshim nsys` does.
/// - `WHOLE_RUN_TRIALS`, and one more with `--gpu-metrics`: under an nsys that records throughout, with given flags.
fn measured_trials(tracer: &Tracer, run: &Path) -> Vec<Trial> {
    // Our library is preloaded in every trial, since its count of NCCL calls gives the job's pace. Under this policy it
    // only counts, and marks no range.
    let selects_nothing = Policy::default();
    let trial = |name, job| Trial { name, folder: run.join(name), job };
    let with_flags = |(name, flags)| trial(name, tracer.job_under_nsys(&run.join(name), &selects_nothing, flags));
    let with_window = |name, policy| trial(name, tracer.job_with_window(&run.join(name), policy));

    let gpu_metrics_flags = [tracer.nsys.gpu_metrics_flag()];
    let mut trials = vec![
        trial(PLAIN, tracer.job.with_policy(&selects_nothing, &run.join(PLAIN))),
        with_flags(NO_TRACING),
        with_window(UNOPENED, &selects_nothing),
        with_window(WINDOW, &tracer.policy),
    ];
    trials.extend(WHOLE_RUN_TRIALS.map(with_flags));
    if tracer.arguments.gpu_metrics {
        trials.push(with_flags(("gpu-metrics", &gpu_metrics_flags)));
    }
    trials
}

/// Makes the warm-up launch of the job, which runs before the measured ones. It is a copy of `plain`, the launch
/// without nsys, with a folder of its own.
fn warm_up_trial(plain: &Trial, run: &Path) -> Trial {
    let folder = run.join(WARM_UP);
    let mut job = plain.job.clone();
    job.set(vars::DIR, &folder);
    Trial { name: WARM_UP, folder, job }
}

/// The job of each measured launch, for `--dry-run` to print.
pub fn dry_run_jobs(tracer: &Tracer, run: &Path) -> Vec<Job> {
    measured_trials(tracer, run).into_iter().map(|trial| trial.job).collect()
}

/// Launches the job without nsys and under each setting of nsys, and prints what each launch has cost. The exit code is
/// a failure if any launch has a fault.
pub fn measure(tracer: &Tracer, supervisor: &Supervisor, run: &Path) -> Result<ExitCode> {
    let mut costs = Vec::new();
    let outcome = run_all_trials(tracer, supervisor, run, &mut costs);
    // Each run of the job under one setting of nsys can take many minutes of a whole node. So the costs of the finished
    // runs are printed even if a later run has failed.
    if outcome.is_err() && !costs.is_empty() {
        output::warn("not every launch of the job has finished; the result shows only those that did");
    }
    let printed = if costs.is_empty() { Ok(()) } else { print_costs(&costs, tracer.arguments.format) };
    outcome.and(printed)?;
    Ok(if costs.iter().all(|cost| cost.fault.is_none()) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Warns of the ranks that have left no journal in `folder`, which is that of one launch of `run`.
fn warn_of_unseen_ranks(folder: &Path, run: &Path) -> Result<()> {
    let job = rundir::load_job(folder, KeptCalls::None, &Lives::at_a_glance(&[]))?.job;
    unseen::sentences(&job.unseen_ranks(), Names::of(&job), Manifest::read(run)?.as_ref())
        .iter()
        .for_each(output::warn);
    Ok(())
}

/// Launches the job once to warm up and then once for each setting of nsys, and adds each cost to `costs` as soon as it
/// is known. Fails if the job fails without nsys, or is too short to be timed.
fn run_all_trials(tracer: &Tracer, supervisor: &Supervisor, run: &Path, costs: &mut Vec<TrialCost>) -> Result<()> {
    let mut trials = measured_trials(tracer, run);
    trials.insert(0, warm_up_trial(&trials[0], run));
    let count = trials.len();
    output::warn(format_args!("the job runs to its end {count} times, so it may write or resume checkpoints"));
    for (number, trial) in (1..).zip(&trials) {
        output::say(format_args!("launch {number} of {count}: {}", trial.name));
        rundir::create_nsight_folder(&trial.folder.join(FOLDER))?;
        let mut watcher = PaceWatcher::new(&trial.folder, tracer.arguments.launch.start.stall_timeout);
        let mut command = trial.job.command();
        // The job's output goes to standard error, so that standard output holds only the table of costs.
        command.stdout(Stdio::from(std::io::stderr()));
        let outcome = supervisor.run(command, &mut watcher)?;
        supervisor.check()?;

        // Each run of the job is compared with the measured run without nsys. That is the first in `costs`, because the
        // warm-up run before it is not recorded.
        let plain_cost = costs.first();
        let cost = TrialCost::new(trial, &watcher, outcome.code(), plain_cost);
        let is_without_nsys = [WARM_UP, PLAIN].contains(&trial.name);
        if is_without_nsys {
            ensure!(outcome.status.success(), "the job ended with status {} without nsys", outcome.code());
            ensure!(
                cost.call_ms.is_some(),
                "the job made too few NCCL calls, or ran too briefly, to be timed; give it more steps"
            );
        }
        if trial.name == WARM_UP {
            warn_of_unseen_ranks(&trial.folder, run)?;
        } else {
            costs.push(cost);
        }
    }
    Ok(())
}

impl Trial {
    /// Why the times of this launch of the job, which has ended with `exit_code`, say nothing about nsys's cost. It is
    /// `None` if the times are usable.
    fn fault(&self, exit_code: u8) -> Option<&'static str> {
        // nsys must have written a report in this run of the job, unless the run was without nsys (`PLAIN`, `WARM_UP`)
        // or had a capture range that never opens (`UNOPENED`).
        let owes_a_report = ![PLAIN, UNOPENED, WARM_UP].contains(&self.name);
        // nsys's raw `.qdstrm` trace (`STREAM`) is accepted in place of its `.nsys-rep` report (`REPORT`).
        let has_files = |extension: &&str| !rundir::nsys::files(&self.folder, extension).is_empty();
        if exit_code != 0 {
            Some("it failed")
        } else if owes_a_report && ![REPORT, STREAM].iter().any(has_files) {
            Some("nsys wrote no report")
        } else {
            None
        }
    }
}

impl TrialCost {
    const COLUMNS: [&str; 8] = [
        "launch",
        "start-up (s)",
        "per call (ms)",
        "steps / plain",
        "after the window",
        "export (s)",
        "total (s)",
        "fault",
    ];

    /// What one run of the job (`trial`) has cost, from the NCCL calls that `watcher` has counted on one rank. `plain`
    /// is the cost of the run without nsys, or `None` if this is that run, whose `steps_ratio` is then 1.
    ///
    /// A `fault`, such as a failed job, makes the times between calls meaningless, so those and the ratios are `None`.
    fn new(trial: &Trial, watcher: &PaceWatcher, exit_code: u8, plain: Option<&TrialCost>) -> TrialCost {
        let fault = trial.fault(exit_code);
        let total = watcher.elapsed();
        let call_ms = if fault.is_none() { watcher.ms_per_call() } else { None };
        let after_window_ms = if fault.is_none() { watcher.ms_per_call_after_window() } else { None };
        let ratio = |own_ms: Option<f64>, plain_ms: Option<f64>| Some(own_ms? / plain_ms?);
        let start_up = watcher.first_call_at();
        // Estimate how long nsys took to write its report, as the time from the exit of the one rank that we follow to
        // the exit of nsys.
        let export = total - watcher.rank_ended_at().unwrap_or(total);
        TrialCost {
            name: trial.name,
            start_up_s: start_up.as_ref().map(Duration::as_secs_f64),
            call_ms,
            // `call_ms` is the typical time between NCCL calls. Its ratio to that of the run without nsys (`plain`)
            // says how much nsys slows the training steps.
            steps_ratio: ratio(call_ms, plain.map_or(call_ms, |plain| plain.call_ms)),
            // This says how much slower than without nsys the training steps are once nsys has stopped tracing.
            after_window_ratio: ratio(after_window_ms, plain.and_then(|plain| plain.call_ms)),
            // The time that nsys takes to write its report is measured from a rank's exit. If we have seen no NCCL call
            // (`start_up` is `None`), no rank is known to have run, so that time is unknown.
            export_s: start_up.is_some().then_some(export.as_secs_f64()),
            total_s: total.as_secs_f64(),
            exit_code,
            fault,
        }
    }

    /// The table's row for this launch of the job, in the order of [`TrialCost::COLUMNS`]. A missing value is an empty
    /// cell.
    fn cells(&self) -> Vec<String> {
        let with_decimals = |figure: Option<f64>, decimals| cell(figure.map(|figure| format!("{figure:.decimals$}")));
        vec![
            self.name.into(),
            with_decimals(self.start_up_s, 1),
            with_decimals(self.call_ms, 3),
            with_decimals(self.steps_ratio, 2),
            with_decimals(self.after_window_ratio, 2),
            with_decimals(self.export_s, 1),
            with_decimals(Some(self.total_s), 1),
            cell(self.fault),
        ]
    }
}

/// Prints a row for each launch of the job. The table and the JSON also say whether this is a virtual machine, where
/// nsys costs more.
fn print_costs(costs: &[TrialCost], format: Format) -> Result<()> {
    let header = TrialCost::COLUMNS.map(String::from);
    let rows = costs.iter().map(TrialCost::cells);
    match format {
        Format::Json => {
            output::json(&serde_json::json!({ "launches": costs, "virtual_machine": is_virtual_machine() }))
        }
        Format::Csv => output::csv([header.to_vec()].into_iter().chain(rows)),
        Format::Table => {
            let mut table = output::table();
            table.set_header(header).add_rows(rows);
            let machine = match is_virtual_machine() {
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

fn is_virtual_machine() -> bool {
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu_info.split_whitespace().any(|flag| flag == "hypervisor") || Path::new("/sys/hypervisor/type").exists()
}
