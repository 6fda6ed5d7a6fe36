//! `rangeshim demo`: profiles a collective of a built-in two-rank job. Without a GPU it walks from a slow job to
//! a range over *stand-ins*, which are CPU imitations of the CUDA driver, NCCL and CUPTI.

pub mod environment;
pub mod gather_job;
pub mod gpu_job;
mod ranks;
mod stand_in_job;
mod walk;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use rangeshim_protocol::Policy;

use crate::base::output;
use crate::cli;
use crate::commands::ncu;
use crate::nvidia::machine;
use crate::nvidia::ncu::Ncu;

/// The collective of the built-in job that is profiled by default: the reduce-scatter of its third step.
pub const SELECTOR: &str = "op=reduce_scatter,skip=2";
/// The arguments of `rangeshim` for the built-in job, as `demo` and `doctor` run it.
pub const JOB: [&str; 2] = ["demo-job", "--plain"];

/// Runs `rangeshim demo`: profiles the built-in job under ncu if this machine has a GPU, NCCL and ncu. Otherwise it
/// runs our library over CPU imitations of CUDA and NCCL.
pub fn command(demo: &cli::Demo) -> Result<ExitCode> {
    let policy = Policy {
        select: demo.choice.selection()?.map_or_else(|| SELECTOR.parse(), Ok)?,
        ranks: demo.choice.ranks.clone().unwrap_or_default(),
        marker: demo.choice.marker.unwrap_or_default(),
        ..Policy::default()
    };
    let given_ncu = demo.profiler.ncu.as_deref();
    if given_ncu.is_some() {
        // If the user has given `--ncu` and no ncu is at that path, fail now. Otherwise the demo would go on as on a
        // machine without ncu, and run on CPU imitations of CUDA and NCCL.
        Ncu::find(given_ncu)?;
    }
    // `--stand-ins` asks for the CPU imitations even on a machine that has a GPU.
    if !demo.stand_ins {
        match check_gpu_nccl_and_ncu(given_ncu) {
            Ok(()) => return run_on_gpu(demo, policy),
            Err(missing) => output::say(format_args!("{missing:#}; the demo runs without a GPU instead")),
        }
    }
    walk::run(&policy, start_arguments(demo, Vec::new()), demo.profiler.format)
}

/// Checks that this machine has a GPU, NCCL and ncu. The error names the first that is missing.
fn check_gpu_nccl_and_ncu(given_ncu: Option<&Path>) -> Result<()> {
    machine::gpus()?;
    machine::nccl()?;
    Ncu::find(given_ncu)?;
    Ok(())
}

/// The arguments for launching `job`, with the demo's `--out` and `--dry-run`.
fn start_arguments(demo: &cli::Demo, job: Vec<OsString>) -> cli::Start {
    cli::Start { out: demo.out.clone(), dry_run: demo.dry_run, stall_timeout: None, comm_kernels: Vec::new(), job }
}

/// Does what `rangeshim ncu --select … -- rangeshim demo-job` does, with the selectors, ranks and marker of `policy`.
fn run_on_gpu(demo: &cli::Demo, policy: Policy) -> Result<ExitCode> {
    output::say(format_args!("the demo is: rangeshim ncu --select {} -- rangeshim {}", policy.select, JOB.join(" ")));
    let choice = cli::Choice { select: vec![policy.select], ranks: Some(policy.ranks), marker: Some(policy.marker) };
    let mut job = vec![std::env::current_exe()?.into()];
    job.extend(JOB.map(OsString::from));
    let start = start_arguments(demo, job);
    let launch = cli::PolicyAndJob { choice, policy: None, start };
    ncu::command(&cli::Ncu { launch, nodes: cli::Nodes { count: Some(1) }, profiler: demo.profiler.clone() })
}
