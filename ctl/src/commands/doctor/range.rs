//! The check `range`: profiles one collective of the built-in job under ncu.

use std::path::Path;

use anyhow::Result;

use super::check::{Check, Verdict};
use super::gpus::{ALL_ARE_BUSY, Occupancy};
use super::trial::{Bench, Ending, Trial};
use crate::base::output;
use crate::commands::demo;
use crate::nvidia::machine::Gpu;
use crate::nvidia::nvml::uuid_text;

/// Runs `rangeshim ncu … -- rangeshim demo-job` on GPUs that are not known to be busy. The check passes if the report has
/// a count of the instructions that were executed.
pub fn check_profiling(bench: &Bench, ncu: &Path) -> Result<Check> {
    let gpus = bench.gpus;
    let is_allowed = |gpu: &&Gpu| gpus.may_use_busy || gpus.occupancy(gpu) != Occupancy::Busy;
    let allowed = Vec::from_iter(gpus.all.iter().filter(is_allowed));
    let rank_gpus = match allowed[..] {
        [] => return Ok(Check::new("range", Verdict::Skipped, ALL_ARE_BUSY)),
        [only] => [only, only],
        [first, second, ..] => [first, second],
    };
    let mut variables = Vec::new();
    if allowed.len() < gpus.all.len() {
        // The job takes the first two GPUs that it sees.
        let name = |gpu: &&Gpu| Some(uuid_text(if gpu.is_mig { "MIG" } else { "GPU" }, gpu.uuid?));
        variables.push(("CUDA_VISIBLE_DEVICES", Vec::from_iter(allowed.iter().filter_map(name)).join(",")));
    }
    let flags = ["ncu", "--select", demo::SELECTOR, "--ranks", "0", "--marker", "both"];
    let flags = flags.into_iter().chain(["--stall-timeout", "60", "--nodes", "1", "--ncu"]);
    let command = flags.map(Into::into).chain([ncu.into()]).collect();
    output::say("profiling a collective of the built-in job");
    // The trial does not give way, since ncu may have a process of its own on the GPU.
    let trial = Trial { command, job: vec!["demo-job".into()], variables, rank_gpus: &rank_gpus, gives_way: false };
    let result = bench.run(&trial)?;

    let range = &result.report["ranges"][0];
    let mut metrics = range["metrics"].as_array().into_iter().flatten();
    if let Some(metric) = metrics.find(|metric| metric["name"] == "smsp__inst_executed.sum")
        && result.ending == Ending::Succeeded
    {
        let kernel = range["kernels"][0]["name"].as_str().unwrap_or("a kernel");
        let found = format!("ncu counted {} instructions of {kernel}", metric["value"]);
        return Ok(Check::new("range", Verdict::Ok, found));
    }
    let mut lines = Vec::from_iter(result.nccl_log.warnings.iter().chain(&result.lines).cloned());
    if result.ending == Ending::TimedOut {
        lines.push(format!("it was ended after {:?}, which --limit sets", bench.limit));
    }
    Ok(Check::new("range", Verdict::Failed, lines.join("\n").trim())
        .with_fix("see the lines above; `NCCL_DEBUG=WARN rangeshim demo-job` runs the job with no profiler"))
}
