//! `rangeshim doctor`: checks this machine, and gives the fix for each failure.

mod counters;
mod nccl;

use std::fmt::Write;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::base::{embedded, output};
use crate::cli::{self, Format};
use crate::launch::signals;
use crate::nvidia::machine;
use crate::nvidia::ncu::Ncu;
use crate::nvidia::nsys::Nsys;

/// The field names are the keys of `--format json`.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Verdict,
    found: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// It may get in the way, or only some commands need it.
    Warning,
    Failed,
    Skipped,
}

impl Check {
    fn new(name: &'static str, status: Verdict, found: impl ToString) -> Check {
        Check { name, status, found: found.to_string(), fix: None }
    }

    fn fix(self, fix: impl ToString) -> Check {
        Check { fix: Some(fix.to_string()), ..self }
    }

    fn of(name: &'static str, outcome: Result<String>, fix: &str) -> Check {
        match outcome {
            Ok(found) => Check::new(name, Verdict::Ok, found),
            Err(error) => Check::new(name, Verdict::Failed, format!("{error:#}")).fix(fix),
        }
    }

    fn cells(&self) -> Vec<String> {
        let status = format!("{:?}", self.status).to_lowercase();
        vec![self.name.into(), status, self.found.clone(), output::cell(self.fix.as_ref())]
    }
}

pub fn command(doctor: &cli::Doctor) -> Result<ExitCode> {
    let ncu = Ncu::find(doctor.ncu.as_deref());
    let path = ncu.as_ref().ok().map(|ncu| ncu.path.clone());
    let ncu = ncu.map(|Ncu { path, version: (year, release) }| format!("{year}.{release} at {}", path.display()));
    let mut checks = vec![
        Check::of("library", library(), "set XDG_CACHE_HOME to a folder of your own that allows execution"),
        Check::of(
            "gpus",
            machine::describe(),
            "check that `nvidia-smi` works here and CUDA_VISIBLE_DEVICES hides nothing; a container needs --gpus all",
        ),
        Check::of("ncu", ncu, "install the CUDA toolkit's Nsight Compute, or conda-forge's `nsight-compute`"),
        nsys(doctor.nsys.as_deref()),
        counters::cupti(doctor.cupti.as_deref()),
        counters::permission(),
        counters::holders(),
        nccl::check(doctor),
    ];
    let is_ok = |name| checks.iter().any(|check| check.name == name && check.status == Verdict::Ok);
    checks.push(match path.filter(|_| is_ok("library") && is_ok("gpus")) {
        Some(ncu) if machine::nccl().is_ok() => range(&ncu)?,
        _ => Check::new("range", Verdict::Skipped, "the built-in job needs the library, a GPU, ncu and libnccl.so.2"),
    });
    match doctor.format {
        Format::Json => output::json(&serde_json::json!({ "checks": checks }))?,
        Format::Csv => {
            let header = ["name", "status", "found", "fix"].map(String::from).to_vec();
            output::csv([header].into_iter().chain(checks.iter().map(Check::cells)))?;
        }
        Format::Table => output::result(output::plain(&text(&checks)))?,
    }
    Ok(if checks.iter().any(|check| check.status == Verdict::Failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn text(checks: &[Check]) -> String {
    let mut text = String::new();
    for check in checks {
        let said = check.found.clone() + &check.fix.as_ref().map(|fix| format!("\nFix: {fix}")).unwrap_or_default();
        _ = writeln!(
            text,
            "{:<8} {:<11} {}",
            check.cells()[1],
            check.name,
            said.replace('\n', &format!("\n{:21}", ""))
        );
    }
    text
}

fn library() -> Result<String> {
    let library = embedded::library()?;
    let trial = Command::new(std::env::current_exe()?).arg("--version").env("LD_PRELOAD", &library).output()?;
    ensure!(trial.status.success() && trial.stderr.is_empty(), "{}", String::from_utf8_lossy(&trial.stderr).trim());
    Ok(library.display().to_string())
}

fn nsys(given: Option<&Path>) -> Check {
    match Nsys::find(given) {
        Ok(nsys) => match nsys.try_a_report() {
            Ok(()) => Check::new("nsys", Verdict::Ok, format!("{} at {}", nsys.version, nsys.path.display())),
            Err(error) => Check::new("nsys", if given.is_some() { Verdict::Failed } else { Verdict::Warning }, format!("{error:#}"))
                .fix("install the libraries that its QdstrmImporter needs, or a whole Nsight Systems; only `rangeshim nsys` needs it"),
        },
        Err(error) if given.is_some() => {
            Check::new("nsys", Verdict::Failed, error).fix("name the program `nsys` or its folder")
        }
        Err(error) => Check::new("nsys", Verdict::Warning, error).fix("only `rangeshim nsys` needs it"),
    }
}

/// Profiles one collective of the built-in job, as a user would.
fn range(ncu: &Path) -> Result<Check> {
    output::say("profiling a collective of the built-in job");
    let (folder, program) = (tempfile::tempdir()?, std::env::current_exe()?);
    let mut command = Command::new(&program);
    command.args(["ncu", "--select", crate::commands::demo::SELECTOR, "--ranks", "0", "--marker", "both"]);
    command.args(["--format", "json", "--stall-timeout", "60", "--nodes", "1", "--ncu"]).arg(ncu);
    command.arg("--out").arg(folder.path()).arg("--").arg(&program).arg("demo-job").stdin(Stdio::null());
    signals::signal_when_we_end(&mut command, rustix::process::Signal::TERM);
    let done = command.output().context("could not start the built-in job")?;
    let report: serde_json::Value = serde_json::from_slice(&done.stdout).unwrap_or_default();
    let range = &report["ranges"][0];
    let mut metrics = range["metrics"].as_array().into_iter().flatten();
    Ok(match metrics.find(|metric| metric["name"] == "smsp__inst_executed.sum").filter(|_| done.status.success()) {
        Some(metric) => {
            let kernel = range["kernels"][0]["name"].as_str().unwrap_or("a kernel");
            Check::new("range", Verdict::Ok, format!("ncu counted {} instructions of {kernel}", metric["value"]))
        }
        None => Check::new("range", Verdict::Failed, String::from_utf8_lossy(&done.stderr).trim())
            .fix("see the lines above; `NCCL_DEBUG=WARN rangeshim demo-job` runs the job with no profiler"),
    })
}
