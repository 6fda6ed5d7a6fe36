//! The checks `nvlink`, `pcie` and `time`: they measure an all-gather across the GPUs with `counters` and `run --time`,
//! and compare the results with what must be true of it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::check::{Check, Verdict};
use super::comparison::{Agreement, Comparison, Expectation, ring_bytes};
use super::conclusion::{Wording, conclude};
use super::gpus::fully_linked;
use super::trial::{Bench, Trial, TrialResult};
use crate::base::output;
use crate::nvidia::machine::Gpu;

const MIB: u64 = 1 << 20;
/// How many all-gathers follow the first. That is enough for all passes of counters and their retakes, even where two
/// ranks have to take turns at them.
const CALLS: u32 = 40;
/// NCCL is held to this many channels. Few make its buffers small, and its kernels long enough to time on the host.
const CHANNELS: u64 = 2;
/// A host that is held up at the start or the end of its calls lengthens the job's own time. A fault of ours shows in
/// every run, so the times get this many.
const TRIES_FOR_THE_TIME: u32 = 3;

/// These make NCCL run a plain ring on this machine, whatever the user has set.
const FIXED_VARIABLES: [(&str, &str); 8] = [
    ("NCCL_ALGO", "Ring"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_MNNVL_ENABLE", "0"),
    // The sender writes, as it does by default on all GPUs but the A100.
    ("NCCL_P2P_READ_ENABLE", "0"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_TUNER_PLUGIN", "none"),
];

const NVLINK_SENT: &str = "nvltx__bytes_data_user.sum";
const NVLINK_RECEIVED: &str = "nvlrx__bytes_data_user.sum";
/// These count packets' headers and acknowledgements too. They are only reported.
const NVLINK_TOTALS: [&str; 2] = ["nvltx__bytes.sum", "nvlrx__bytes.sum"];
const PCIE_SENT: &str = "pcie__write_bytes.sum";
const PCIE_RECEIVED: &str = "pcie__read_bytes.sum";

/// How the all-gather is run for one check.
struct Gather<'a> {
    /// The GPU of each rank.
    gpus: Vec<&'a Gpu>,
    bytes_per_rank: u64,
    /// The size of NCCL's buffer for each channel.
    buffer_bytes: u64,
    /// Whether all data is made to go through the host's memory.
    is_through_host: bool,
}

impl<'a> Gather<'a> {
    /// A rank on each of the `gpus`, or two if there is only one. Each rank sends at least `least_sent` bytes.
    fn across(mut gpus: Vec<&'a Gpu>, least_sent: u64, buffer_bytes: u64) -> Gather<'a> {
        let is_shared = gpus.len() == 1;
        if is_shared {
            gpus.push(gpus[0]);
        }
        let bytes_per_rank = least_sent.div_ceil(gpus.len() as u64 - 1).next_multiple_of(MIB);
        Gather { gpus, bytes_per_rank, buffer_bytes, is_through_host: is_shared }
    }

    fn ranks_on_each_gpu(&self) -> usize {
        self.gpus.iter().filter(|gpu| gpu.index == self.gpus[0].index).count()
    }

    fn sent_bytes(&self) -> u64 {
        ring_bytes(self.gpus.len(), self.bytes_per_rank)
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        let channels = ["NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"];
        let mut variables = Vec::from(FIXED_VARIABLES.map(|(name, value)| (name, value.to_owned())));
        variables.extend(channels.map(|name| (name, CHANNELS.to_string())));
        variables.push(("NCCL_BUFFSIZE", self.buffer_bytes.to_string()));
        variables
    }

    /// Runs the job under `rangeshim COMMAND`, with `job_flags` for it.
    fn run(&self, bench: &Bench, command: Vec<OsString>, job_flags: &[&str]) -> Result<TrialResult> {
        let gpus = Vec::from_iter(self.gpus.iter().map(|gpu| gpu.index.to_string())).join(",");
        let mut job = vec![
            "gather-job".into(),
            format!("--gpus={gpus}"),
            format!("--bytes={}", self.bytes_per_rank),
            format!("--calls={CALLS}"),
        ];
        job.extend(job_flags.iter().map(|flag| flag.to_string()));
        job.extend(self.is_through_host.then(|| "--as-separate-hosts".into()));
        let gives_way = !bench.gpus.may_use_busy;
        bench.run(&Trial { command, job, variables: self.variables(), rank_gpus: &self.gpus, gives_way })
    }

    /// Collects the `metrics` of one call on every rank. The calls are made one by one, so that no peer's data for the
    /// next call can arrive while a rank still counts.
    fn count(&self, bench: &Bench, cupti: &Path, metrics: &[&str]) -> Result<TrialResult> {
        let metrics = metrics.join(",");
        let flags =
            ["counters", "--select", "op=allgather,skip=2", "--ranks", "all", "--nodes", "1", "--metrics", &metrics];
        let command = flags.into_iter().map(Into::into).chain(["--cupti".into(), cupti.into()]).collect();
        self.run(bench, command, &["--one-by-one"])
    }

    /// Compares each rank's count of each metric with what is expected of that metric.
    fn compare_counts(&self, result: &TrialResult, expected: [(&'static str, Expectation); 2]) -> Vec<Comparison> {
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
    fn compare_times(&self, result: &TrialResult) -> Vec<Comparison> {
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
    fn place(&self) -> String {
        if self.ranks_on_each_gpu() > 1 { "two ranks on one GPU".into() } else { format!("{} GPUs", self.gpus.len()) }
    }

    /// Adds to `check` all that was asked of the job and measured of it.
    fn with_details(&self, check: Check, result: &TrialResult, comparisons: &[Comparison]) -> Check {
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

/// Says why the expected bytes do not hold, if NCCL has not run the ring that it was asked for, or has connected ranks
/// in a way that `is_expected_transport` refuses.
fn doubt_about_the_route(result: &TrialResult, is_expected_transport: fn(&str) -> bool) -> Option<String> {
    let transports = &result.nccl_log.transports;
    if transports.is_empty() {
        return Some("NCCL's log does not say how it connected the ranks".into());
    }
    if let Some(other) = transports.iter().find(|transport| !is_expected_transport(transport)) {
        return Some(format!("NCCL connected ranks through {other}"));
    }
    // NCCL tells its choice only from version 2.27 on.
    result.report["ranges"].as_array()?.iter().find_map(|range| {
        let algorithm = range["algorithm"].as_str()?;
        let protocol = range["protocol"].as_str()?;
        let is_as_asked = algorithm.eq_ignore_ascii_case("ring") && protocol.eq_ignore_ascii_case("simple");
        (!is_as_asked).then(|| format!("NCCL chose {algorithm} {protocol}"))
    })
}

/// Checks NVLink's counts of user data, on free GPUs that all have NVLink to each other.
pub fn check_nvlink(bench: &Bench, cupti: &Path) -> Result<Check> {
    let skipped = |why| Ok(Check::new("nvlink", Verdict::Skipped, why));
    let usable = match bench.gpus.for_measuring() {
        Err(why) => return skipped(why),
        Ok(_) if bench.gpus.all.len() == 1 => return skipped("there is only one GPU"),
        Ok(usable) if usable.len() == 1 => return skipped("only one GPU is free"),
        Ok(usable) => usable,
    };
    let linked = fully_linked(&usable, |one, other| bench.gpus.have_nvlink_between(one, other));
    if linked.len() < 2 {
        return skipped("NVML shows no NVLink between the free GPUs");
    }
    // A peer can fill NCCL's buffers before this rank counts, so they are kept below a hundredth of the data.
    let gather = Gather::across(linked, 256 * MIB, MIB);
    output::say(format_args!("counting NVLink's bytes of an all-gather on {}", gather.place()));
    let result = gather.count(bench, cupti, &[[NVLINK_SENT, NVLINK_RECEIVED], NVLINK_TOTALS].concat())?;
    let sent = Expectation::nvlink(gather.sent_bytes(), 0);
    let received = Expectation::nvlink(gather.sent_bytes(), CHANNELS * gather.buffer_bytes);
    let comparisons = gather.compare_counts(&result, [(NVLINK_SENT, sent), (NVLINK_RECEIVED, received)]);
    let doubt = doubt_about_the_route(&result, |it| it.starts_with("P2P/") && it != "P2P/indirect");
    let subject = format!("on {}, NVLink's user data in both directions", gather.place());
    let wording = Wording { name: "nvlink", subject, reference: "the bytes that moved", excuse: "" };
    let check = conclude(wording, &result, &comparisons, doubt);
    Ok(gather.with_details(check, &result, &comparisons))
}

/// Checks PCIe's counts, with all data sent through the host's memory. Unlike access between peers, that route exists
/// on every machine, and is sure to use each GPU's PCIe link in both directions.
pub fn check_pcie(bench: &Bench, cupti: &Path) -> Result<Check> {
    let skipped = |why| Ok(Check::new("pcie", Verdict::Skipped, why));
    let usable = match bench.gpus.for_measuring() {
        Err(why) => return skipped(why),
        Ok(usable) => usable,
    };
    if usable.iter().any(|gpu| gpu.is_coherent_with_host) {
        return skipped("these GPUs do not reach the host's memory over PCIe");
    }
    // A rank's part fits NCCL's buffers at once. So its kernel seldom waits, which it does by polling over PCIe.
    let gather = Gather { bytes_per_rank: 8 * MIB, is_through_host: true, ..Gather::across(usable, 0, 16 * MIB) };
    output::say(format_args!("counting PCIe's bytes of an all-gather on {}", gather.place()));
    let result = gather.count(bench, cupti, &[PCIE_SENT, PCIE_RECEIVED])?;
    let expectation = Expectation::pcie(gather.sent_bytes(), gather.ranks_on_each_gpu());
    let comparisons = gather.compare_counts(&result, [(PCIE_SENT, expectation), (PCIE_RECEIVED, expectation)]);
    let doubt = doubt_about_the_route(&result, |it| it == "NET/Socket");
    let wording = Wording {
        name: "pcie",
        subject: format!("on {}, PCIe's count in both directions, with its overhead,", gather.place()),
        reference: "the bytes that moved",
        excuse: "a kernel that polls while it waits may explain that",
    };
    let check = conclude(wording, &result, &comparisons, doubt);
    Ok(gather.with_details(check, &result, &comparisons))
}

/// Checks `run --time` against the job's own clock, over whichever links NCCL chooses.
pub fn check_time(bench: &Bench) -> Result<Check> {
    let gather = match bench.gpus.for_measuring() {
        Err(why) => return Ok(Check::new("time", Verdict::Skipped, why)),
        // Two ranks on one GPU talk over sockets and take turns, so they are given less to move.
        Ok(usable) if usable.len() == 1 => Gather::across(usable, 32 * MIB, 16 * MIB),
        Ok(usable) => Gather::across(usable, 128 * MIB, 16 * MIB),
    };
    output::say(format_args!("timing all-gathers on {}", gather.place()));
    let mut tries = 1;
    loop {
        let result = gather.run(bench, vec!["run".into(), "--time".into()], &[])?;
        let comparisons = gather.compare_times(&result);
        let is_out_of_bounds = |it: &Comparison| it.measured.is_some() && it.agreement != Agreement::Agrees;
        if !comparisons.iter().any(is_out_of_bounds) || !result.had_gpus_alone || tries == TRIES_FOR_THE_TIME {
            let wording = Wording {
                name: "time",
                subject: format!("on {}, the sum of --time over {CALLS} calls", gather.place()),
                reference: "the job's own clock",
                excuse: "the host was slow to make the calls, so a GPU may have idled between them",
            };
            let check = conclude(wording, &result, &comparisons, None);
            return Ok(gather.with_details(check, &result, &comparisons));
        }
        tries += 1;
    }
}
