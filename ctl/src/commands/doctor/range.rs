//! The check `range`: profiles one collective of the built-in job under ncu.

use std::path::Path;

use anyhow::Result;

use super::check::{Check, Verdict};
use super::conclusion::gave_way;
use super::trial::{Bench, Ending, Trial};
use crate::base::output;
use crate::commands::demo;
use crate::nvidia::machine::Gpu;
use crate::nvidia::nvml::uuid_text;

/// Runs `rangeshim ncu … -- rangeshim demo-job` on GPUs that are not known to be busy. The check passes if the report
/// has a count of the instructions that were executed.
pub fn check_profiling(bench: &Bench, ncu: &Path) -> Result<Check> {
    let gpus = bench.gpus;
    let allowed = match gpus.for_profiling() {
        Ok(allowed) => allowed,
        Err(why) => return Ok(Check::new("range", Verdict::Skipped, why)),
    };
    let rank_gpus = [allowed[0], *allowed.get(1).unwrap_or(&allowed[0])];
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
    // ncu may have a process of its own on the GPU.
    let own_processes = rank_gpus.len() + 1;
    let job = demo::JOB.map(String::from).into();
    let result = bench.run(&Trial { command, job, variables, rank_gpus: &rank_gpus, own_processes })?;
    if result.ending == Ending::GaveWay {
        return Ok(gave_way("range"));
    }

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
        lines.push(format!("the built-in job was ended after {:?}; --limit allows it longer", bench.limit));
    }
    Ok(Check::new("range", Verdict::Failed, lines.join("\n").trim())
        .with_fix("see the lines above; `NCCL_DEBUG=WARN rangeshim demo-job --plain` runs the job with no profiler"))
}
