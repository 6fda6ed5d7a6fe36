//! `rangeshim doctor`: checks this machine, and gives the fix for each failure.

mod accuracy;
mod check;
mod comparison;
mod conclusion;
mod counters;
mod facts;
mod gather;
mod gpus;
mod nccl;
mod range;
mod trial;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};

use self::check::{Check, Verdict};
use self::facts::Facts;
use self::gpus::Gpus;
use self::trial::Bench;
use crate::base::{embedded, output};
use crate::cli::{self, Format};
use crate::launch::supervise::Supervisor;
use crate::nvidia::cupti;
use crate::nvidia::machine::{self, Inventory};
use crate::nvidia::ncu::Ncu;
use crate::nvidia::nsys::Nsys;

/// Runs `rangeshim doctor`: checks this machine and prints the results. The exit code is a failure if any check has
/// failed.
pub fn command(doctor: &cli::Doctor) -> Result<ExitCode> {
    let inventory = Inventory::take();
    let ncu = Ncu::find(doctor.ncu.as_deref());
    let ncu_path = ncu.as_ref().ok().map(|ncu| ncu.path.clone());
    let mut checks = check_what_is_installed(doctor, &inventory, ncu);
    let inventory = inventory.ok();
    let gpus = Gpus::new(inventory.as_ref().map_or(&[], |it| &it.gpus), doctor.use_busy_gpus);
    let facts = Facts::gather(inventory.as_ref(), &gpus);
    checks.extend(check_with_the_built_in_job(doctor, &checks, &gpus, ncu_path)?);
    match doctor.format {
        Format::Json => output::json(&serde_json::json!({ "checks": checks, "machine": facts }))?,
        Format::Csv => {
            let header = ["name", "status", "found", "fix"].map(String::from).to_vec();
            output::csv([header].into_iter().chain(checks.iter().map(Check::csv_row)))?;
        }
        Format::Table => output::result(output::plain(&as_text(&checks)))?,
    }
    Ok(if checks.iter().any(|check| check.status == Verdict::Failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Checks our library, the GPUs, NVIDIA's tools, access to the counters, and NCCL. None of that runs on a GPU.
fn check_what_is_installed(doctor: &cli::Doctor, inventory: &Result<Inventory>, ncu: Result<Ncu>) -> Vec<Check> {
    let describe_ncu = |Ncu { path, version: (year, release), .. }| format!("{year}.{release} at {}", path.display());
    let gpus = inventory.as_ref().map(Inventory::describe).map_err(|error| anyhow::anyhow!("{error:#}"));
    let library_fix = "set XDG_CACHE_HOME to a folder of your own that allows execution";
    let gpu_fix =
        "check that `nvidia-smi` works here and CUDA_VISIBLE_DEVICES hides nothing; a container needs --gpus all";
    let ncu_fix = "install the CUDA toolkit's Nsight Compute, or conda-forge's `nsight-compute`";
    // This comes before we try nsys, which leaves a process behind for a moment that would look like another user's.
    let other_users = counters::check_other_users();
    vec![
        Check::from_outcome("library", try_preloading_the_library(), library_fix),
        Check::from_outcome("gpus", gpus, gpu_fix),
        Check::from_outcome("ncu", ncu.map(describe_ncu), ncu_fix),
        check_nsys(doctor.nsys.as_deref()),
        counters::check_cupti(doctor.cupti.as_deref()),
        counters::check_permission(),
        other_users,
        nccl::check_nccl(doctor),
    ]
}

/// Makes the checks that run a built-in job. Each is skipped if the `earlier` checks show that it lacks something.
fn check_with_the_built_in_job(
    doctor: &cli::Doctor,
    earlier: &[Check],
    gpus: &Gpus,
    ncu: Option<PathBuf>,
) -> Result<Vec<Check>> {
    let skipped = |name, why: &str| Check::new(name, Verdict::Skipped, why);
    if let Some(why) = what_the_job_lacks(earlier) {
        return Ok(["range", "nvlink", "pcie", "time"].map(|name| skipped(name, why)).into());
    }
    let cupti = cupti::find(doctor.cupti.as_deref()).ok();
    let bench = Bench { supervisor: Supervisor::new()?, gpus, limit: doctor.limit };
    let mut checks = vec![match ncu {
        Some(ncu) => range::check_profiling(&bench, &ncu)?,
        None => skipped("range", "it needs ncu"),
    }];
    match (what_counters_lack(earlier), cupti) {
        (None, Some(cupti)) => {
            checks.push(accuracy::check_nvlink(&bench, &cupti.path)?);
            checks.push(accuracy::check_pcie(&bench, &cupti.path)?);
        }
        (why, _) => checks.extend(["nvlink", "pcie"].map(|name| skipped(name, why.unwrap_or(NO_CUPTI)))),
    }
    checks.push(accuracy::check_time(&bench)?);
    Ok(checks)
}

const NO_CUPTI: &str = "reading the counters needs a CUPTI that works here";

fn has_status(checks: &[Check], name: &str, status: Verdict) -> bool {
    checks.iter().any(|check| check.name == name && check.status == status)
}

/// Says why no built-in job can run, if that is so.
fn what_the_job_lacks(checks: &[Check]) -> Option<&'static str> {
    if !has_status(checks, "library", Verdict::Ok) {
        Some("the built-in job needs the library")
    } else if !has_status(checks, "gpus", Verdict::Ok) {
        Some("the built-in job needs a GPU")
    } else if machine::nccl().is_err() {
        Some("the built-in job needs a libnccl.so.2 on the library path, or in python3's packages")
    } else {
        None
    }
}

/// Says why no counters can be collected, if that is known beforehand.
fn what_counters_lack(checks: &[Check]) -> Option<&'static str> {
    if has_status(checks, "permission", Verdict::Failed) {
        Some("this user has no permission to read the counters")
    } else if !has_status(checks, "cupti", Verdict::Ok) {
        Some(NO_CUPTI)
    } else {
        None
    }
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
                None => "none is needed unless you use `rangeshim nsys`",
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_tried_unless_they_are_known_to_be_forbidden() {
        let lack = |permission| {
            what_counters_lack(&[Check::new("cupti", Verdict::Ok, ""), Check::new("permission", permission, "")])
        };
        assert!(lack(Verdict::Failed).is_some_and(|why| why.contains("permission")));
        assert_eq!([Verdict::Ok, Verdict::Warning, Verdict::Skipped].map(lack), [None; 3]);
    }
}
