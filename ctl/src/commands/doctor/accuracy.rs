//! The checks `nvlink`, `pcie` and `time`: they measure an all-gather across the GPUs with `counters` and `run --time`,
//! and compare the results with what must be true of it.

use std::path::Path;

use anyhow::Result;

use super::check::{Check, Verdict};
use super::comparison::{Agreement, Comparison, Expectation};
use super::conclusion::{Wording, conclude};
use super::gather::{CALLS, CHANNELS, Gather, MIB};
use super::gpus::fully_linked;
use super::trial::{Bench, TrialResult};
use crate::base::output;

/// A host that is held up at the start or the end of its calls lengthens the job's own time. A fault of ours shows in
/// every run, so the times get this many.
const TRIES_FOR_THE_TIME: u32 = 3;

const NVLINK_SENT: &str = "nvltx__bytes_data_user.sum";
const NVLINK_RECEIVED: &str = "nvlrx__bytes_data_user.sum";
/// These count packets' headers and acknowledgements too. They are only reported.
const NVLINK_TOTALS: [&str; 2] = ["nvltx__bytes.sum", "nvlrx__bytes.sum"];
const PCIE_SENT: &str = "pcie__write_bytes.sum";
const PCIE_RECEIVED: &str = "pcie__read_bytes.sum";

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
    // The kernel waits for the sockets by polling over PCIe, which is counted too. Large buffers keep it from also
    // waiting for room to send.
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
