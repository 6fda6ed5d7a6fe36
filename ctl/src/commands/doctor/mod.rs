//! `rangeshim doctor`: checks this machine, and gives the fix for each failure.

mod check;
mod counters;
mod nccl;

use std::fmt::Write;
use std::path::Path;
use std::process::{Command, ExitCode, Output, Stdio};

use anyhow::{Context, Result, ensure};

use self::check::{Check, Verdict};
use crate::base::{embedded, output};
use crate::cli::{self, Format};
use crate::launch::signals;
use crate::nvidia::machine;
use crate::nvidia::ncu::Ncu;
use crate::nvidia::nsys::Nsys;

/// Runs `rangeshim doctor`: checks this machine and prints the results. The exit code is a failure if any check has
/// failed.
pub fn command(doctor: &cli::Doctor) -> Result<ExitCode> {
    let checks = run_checks(doctor)?;
    match doctor.format {
        Format::Json => output::json(&serde_json::json!({ "checks": checks }))?,
        Format::Csv => {
            let header = ["name", "status", "found", "fix"].map(String::from).to_vec();
            output::csv([header].into_iter().chain(checks.iter().map(Check::csv_row)))?;
        }
        Format::Table => output::result(output::plain(&as_text(&checks)))?,
    }
    Ok(if checks.iter().any(|check| check.status == Verdict::Failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Checks our library, the GPUs, NVIDIA's tools, access to the counters, and NCCL. Last, it profiles a real collective,
/// if the library, a GPU, ncu and NCCL are all there.
fn run_checks(doctor: &cli::Doctor) -> Result<Vec<Check>> {
    let ncu = Ncu::find(doctor.ncu.as_deref());
    let ncu_path = ncu.as_ref().ok().map(|ncu| ncu.path.clone());
    let describe_ncu = |Ncu { path, version: (year, release) }| format!("{year}.{release} at {}", path.display());
    let library_fix = "set XDG_CACHE_HOME to a folder of your own that allows execution";
    let gpu_fix =
        "check that `nvidia-smi` works here and CUDA_VISIBLE_DEVICES hides nothing; a container needs --gpus all";
    let ncu_fix = "install the CUDA toolkit's Nsight Compute, or conda-forge's `nsight-compute`";
    let mut checks = vec![
        Check::from_outcome("library", try_preloading_the_library(), library_fix),
        Check::from_outcome("gpus", machine::describe(), gpu_fix),
        Check::from_outcome("ncu", ncu.map(describe_ncu), ncu_fix),
        check_nsys(doctor.nsys.as_deref()),
        counters::check_cupti(doctor.cupti.as_deref()),
        counters::check_permission(),
        counters::check_other_users(),
        nccl::check_nccl(doctor),
    ];
    let has_passed = |name| checks.iter().any(|check| check.name == name && check.status == Verdict::Ok);
    let range_check = match ncu_path {
        Some(ncu) if has_passed("library") && has_passed("gpus") && machine::nccl().is_ok() => check_profiling(&ncu)?,
        _ => Check::new("range", Verdict::Skipped, "the built-in job needs the library, a GPU, ncu and libnccl.so.2"),
    };
    checks.push(range_check);
    Ok(checks)
}

/// The checks as aligned columns: the verdict, the name, and what was found. A fix goes on a line of its own.
fn as_text(checks: &[Check]) -> String {
    const STATUS_WIDTH: usize = 8;
    const NAME_WIDTH: usize = 11;
    let indented_newline = format!("\n{}", " ".repeat(STATUS_WIDTH + 1 + NAME_WIDTH + 1));
    let mut text = String::new();
    for check in checks {
        let details = match &check.fix {
            Some(fix) => format!("{}\nFix: {fix}", check.found),
            None => check.found.clone(),
        };
        let details = details.replace('\n', &indented_newline);
        _ = writeln!(text, "{:<STATUS_WIDTH$} {:<NAME_WIDTH$} {details}", check.status_word(), check.name);
    }
    text
}

/// Unpacks our embedded library, and runs `rangeshim --version` with it preloaded. Returns the library's path, or else
/// what the dynamic loader has complained of.
fn try_preloading_the_library() -> Result<String> {
    let library = embedded::library()?;
    let trial = Command::new(std::env::current_exe()?).arg("--version").env("LD_PRELOAD", &library).output()?;
    ensure!(trial.status.success() && trial.stderr.is_empty(), "{}", String::from_utf8_lossy(&trial.stderr).trim());
    Ok(library.display().to_string())
}

/// Checks that Nsight Systems is installed and can make a report. Only `rangeshim nsys` needs it, so a fault is just a
/// warning, unless the user has named an nsys with `given_path`.
fn check_nsys(given_path: Option<&Path>) -> Check {
    let verdict_for_a_fault = if given_path.is_some() { Verdict::Failed } else { Verdict::Warning };
    let nsys = match Nsys::find(given_path) {
        Ok(nsys) => nsys,
        Err(error) => {
            let fix = match given_path {
                Some(_) => "name the program `nsys` or its folder",
                None => "only `rangeshim nsys` needs it",
            };
            return Check::new("nsys", verdict_for_a_fault, error).with_fix(fix);
        }
    };
    match nsys.try_a_report() {
        Ok(()) => Check::new("nsys", Verdict::Ok, format!("{} at {}", nsys.version, nsys.path.display())),
        Err(error) => Check::new("nsys", verdict_for_a_fault, format!("{error:#}")).with_fix(
            "install the libraries that its QdstrmImporter needs, or a whole Nsight Systems; only `rangeshim nsys` needs it",
        ),
    }
}

/// Profiles one collective of the built-in job under `ncu`, as a user would. The check passes if the report has a count
/// of the instructions that were executed.
fn check_profiling(ncu: &Path) -> Result<Check> {
    output::say("profiling a collective of the built-in job");
    let finished = profile_the_demo_job(ncu)?;
    // If the command has failed and printed no JSON, `report` is null, and so is each value that is looked up in it.
    let report: serde_json::Value = serde_json::from_slice(&finished.stdout).unwrap_or_default();
    let range = &report["ranges"][0];
    let mut metrics = range["metrics"].as_array().into_iter().flatten();
    let instructions = metrics.find(|metric| metric["name"] == "smsp__inst_executed.sum");
    Ok(match instructions {
        Some(metric) if finished.status.success() => {
            let kernel = range["kernels"][0]["name"].as_str().unwrap_or("a kernel");
            Check::new("range", Verdict::Ok, format!("ncu counted {} instructions of {kernel}", metric["value"]))
        }
        _ => Check::new("range", Verdict::Failed, String::from_utf8_lossy(&finished.stderr).trim())
            .with_fix("see the lines above; `NCCL_DEBUG=WARN rangeshim demo-job` runs the job with no profiler"),
    })
}

/// Runs `rangeshim ncu --format json … -- rangeshim demo-job` with a temporary run directory, and returns its output.
fn profile_the_demo_job(ncu: &Path) -> Result<Output> {
    let run_folder = tempfile::tempdir()?;
    let rangeshim = std::env::current_exe()?;
    let mut command = Command::new(&rangeshim);
    command.args(["ncu", "--select", crate::commands::demo::SELECTOR, "--ranks", "0", "--marker", "both"]);
    command.args(["--format", "json", "--stall-timeout", "60", "--nodes", "1", "--ncu"]).arg(ncu);
    command.arg("--out").arg(run_folder.path()).arg("--").arg(&rangeshim).arg("demo-job").stdin(Stdio::null());
    signals::signal_when_we_end(&mut command, rustix::process::Signal::TERM);
    command.output().context("could not start the built-in job")
}
