//! The all-gather that `doctor` measures: how it is run, and how its report is read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::check::Check;
use super::comparison::{Comparison, Expectation, ring_bytes};
use super::trial::{Bench, Trial, TrialResult};
use crate::commands::demo::environment;
use crate::nvidia::machine::Gpu;

pub const MIB: u64 = 1 << 20;
/// How many all-gathers follow the first. That is enough for all passes of counters and their retakes, even where two
/// ranks have to take turns at them.
pub const CALLS: u32 = 40;
/// NCCL is held to this many channels. Few make its buffers small, and its kernels long enough to time on the host.
pub const CHANNELS: u64 = 2;

/// How the all-gather is run for one check.
pub struct Gather<'a> {
    /// The GPU of each rank.
    pub gpus: Vec<&'a Gpu>,
    pub bytes_per_rank: u64,
    /// The size of NCCL's buffer for each channel.
    pub buffer_bytes: u64,
    /// Whether all data is made to go through the host's memory.
    pub is_through_host: bool,
}

impl<'a> Gather<'a> {
    /// A rank on each of the `gpus`, or two if there is only one. Each rank sends at least `least_sent` bytes.
    pub fn across(mut gpus: Vec<&'a Gpu>, least_sent: u64, buffer_bytes: u64) -> Gather<'a> {
        let is_shared = gpus.len() == 1;
        if is_shared {
            gpus.push(gpus[0]);
        }
        let bytes_per_rank = least_sent.div_ceil(gpus.len() as u64 - 1).next_multiple_of(MIB);
        Gather { gpus, bytes_per_rank, buffer_bytes, is_through_host: is_shared }
    }

    pub fn ranks_on_each_gpu(&self) -> usize {
        self.gpus.iter().filter(|gpu| gpu.index == self.gpus[0].index).count()
    }

    pub fn sent_bytes(&self) -> u64 {
        ring_bytes(self.gpus.len(), self.bytes_per_rank)
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        let channels = ["NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"];
        let mut variables =
            Vec::from_iter(environment::plain_ring("Simple").map(|(name, value)| (name, value.to_owned())));
        // The sender writes, as it does by default on all GPUs but the A100.
        variables.push(("NCCL_P2P_READ_ENABLE", "0".into()));
        variables.extend(channels.map(|name| (name, CHANNELS.to_string())));
        variables.push(("NCCL_BUFFSIZE", self.buffer_bytes.to_string()));
        variables
    }

    /// Runs the job under `rangeshim COMMAND`, with `job_flags` for it.
    pub fn run(&self, bench: &Bench, command: Vec<OsString>, job_flags: &[&str]) -> Result<TrialResult> {
        let gpus = Vec::from_iter(self.gpus.iter().map(|gpu| gpu.index.to_string())).join(",");
        let mut job = vec![
            "gather-job".into(),
            format!("--gpus={gpus}"),
            format!("--bytes={}", self.bytes_per_rank),
            format!("--calls={CALLS}"),
        ];
        job.extend(job_flags.iter().map(|flag| flag.to_string()));
        job.extend(self.is_through_host.then(|| "--as-separate-hosts".into()));
        bench.run(&Trial {
            command,
            job,
            variables: self.variables(),
            rank_gpus: &self.gpus,
            own_processes: self.gpus.len(),
        })
    }

    /// Collects the `metrics` of one call on every rank. The calls are made one by one, so that no peer's data for the
    /// next call can arrive while a rank still counts.
    pub fn count(&self, bench: &Bench, cupti: &Path, metrics: &[&str]) -> Result<TrialResult> {
        let metrics = metrics.join(",");
        let flags =
            ["counters", "--select", "op=allgather,skip=2", "--ranks", "all", "--nodes", "1", "--metrics", &metrics];
        let command = flags.into_iter().map(Into::into).chain(["--cupti".into(), cupti.into()]).collect();
        self.run(bench, command, &["--one-by-one"])
    }

    /// Compares each rank's count of each metric with what is expected of that metric.
    pub fn compare_counts(&self, result: &TrialResult, expected: [(&'static str, Expectation); 2]) -> Vec<Comparison> {
        let mut comparisons = Vec::new();
        for rank in 0..self.gpus.len() {
            let range = element_with(&result.report["ranges"], "rank", rank);
            for (metric, expectation) in expected {
                let value = element_with(&range["metrics"], "name", metric)["value"].as_f64();
                comparisons.push(Comparison::new(rank, metric, value.map(|bytes| bytes as u64), expectation));
            }
        }
        comparisons
    }

    /// Compares the sum of each rank's times with what the rank has printed. Both leave out the first call.
    pub fn compare_times(&self, result: &TrialResult) -> Vec<Comparison> {
        let own_times = result.own_times().into_iter();
        let mut comparisons = Vec::from_iter(own_times.map(|own| {
            let timing = element_with(&result.report["timings"][0]["ranks"], "rank", own.rank);
            // A sum that lacks some calls cannot be compared.
            let total_ns = if timing["samples"] == CALLS { timing["total_ns"].as_u64() } else { None };
            let expectation = Expectation::time(own.elapsed_ns, own.calling_ns, CALLS, self.ranks_on_each_gpu());
            Comparison::new(own.rank, "time_ns", total_ns, expectation)
        }));
        comparisons.sort_by_key(|comparison| comparison.rank);
        if comparisons.len() == self.gpus.len() { comparisons } else { Vec::new() }
    }

    /// Where the job ran, as in `4 GPUs`.
    pub fn place(&self) -> String {
        if self.ranks_on_each_gpu() > 1 { "two ranks on one GPU".into() } else { format!("{} GPUs", self.gpus.len()) }
    }

    /// Adds to `check` all that was asked of the job and measured of it.
    pub fn with_details(&self, check: Check, result: &TrialResult, comparisons: &[Comparison]) -> Check {
        let keep = |list: &Value, keys: &[&'static str]| {
            let kept_of = |element: &Value| BTreeMap::from_iter(keys.iter().map(|key| (*key, element[key].clone())));
            Vec::from_iter(list.as_array().into_iter().flatten().map(kept_of))
        };
        let range_keys =
            ["rank", "algorithm", "protocol", "channels", "metrics", "kernel_ns", "flags", "notes", "counters"];
        let timing_keys = ["algorithm", "protocol", "channels", "transfer_ns", "busbw_gb_s", "flags", "ranks"];
        let details = json!({
            "gpus": Vec::from_iter(self.gpus.iter().map(|gpu| gpu.index)),
            "bytes_per_rank": self.bytes_per_rank,
            "calls": CALLS,
            "variables": BTreeMap::from_iter(self.variables()),
            "transports": result.nccl_log.transports,
            "had_gpus_alone": result.had_gpus_alone,
            "comparisons": comparisons,
            "own_times": result.own_times(),
            "ranges": keep(&result.report["ranges"], &range_keys),
            "timings": keep(&result.report["timings"], &timing_keys),
            "messages": result.messages(),
        });
        Check { details: Some(details), ..check }
    }
}

/// The first element of the JSON array `list` whose `key` has the `wanted` value, or else null.
fn element_with<'a, T: Copy>(list: &'a Value, key: &str, wanted: T) -> &'a Value
where
    Value: PartialEq<T>,
{
    list.as_array().into_iter().flatten().find(|element| element[key] == wanted).unwrap_or(&Value::Null)
}
