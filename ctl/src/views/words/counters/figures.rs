//! Words for *figures*, which are values derived from GPU counters, and for *findings*, which are what those suggest.

use rangeshim_analysis::counters::figures::findings::{Finding, Rule, Seen};
use rangeshim_analysis::counters::figures::{DataPath, Figure, FigureSource, FigureSubject, Unit};
use rangeshim_protocol::size;

use crate::base::output::{significant, time};

const UNTESTED: &str = "This diagnosis has not been tested on real hardware.";

/// What warps are doing under each of NVIDIA's stall reasons.
const STALLS: [(&str, &str); 17] = [
    ("barrier", "waiting at a barrier"),
    ("branch_resolving", "waiting for a branch"),
    ("dispatch_stall", "held by the dispatcher"),
    ("drain", "ended, with writes under way"),
    ("imc_miss", "waiting for constants"),
    ("lg_throttle", "queued for global memory"),
    ("long_scoreboard", "waiting for memory"),
    ("math_pipe_throttle", "queued for arithmetic"),
    ("membar", "waiting at a memory fence"),
    ("mio_throttle", "queued for shared memory"),
    ("no_instruction", "waiting for instructions"),
    ("not_selected", "ready, and not picked"),
    ("selected", "issuing"),
    ("short_scoreboard", "waiting for shared memory"),
    ("sleeping", "asleep"),
    ("tex_throttle", "queued for textures"),
    ("wait", "in a fixed latency"),
];

/// The name of what a value derived from counters describes, as `DRAM` or `SMs held`.
pub fn label(subject: &FigureSubject) -> String {
    let words = match subject {
        FigureSubject::Path(DataPath::Dram) => "DRAM",
        FigureSubject::Path(DataPath::L2) => "L2",
        FigureSubject::Path(DataPath::L1) => "L1",
        FigureSubject::Path(DataPath::PcieIn) => "PCIe in",
        FigureSubject::Path(DataPath::PcieOut) => "PCIe out",
        FigureSubject::Path(DataPath::NvlinkIn) => "NVLink in",
        FigureSubject::Path(DataPath::NvlinkOut) => "NVLink out",
        FigureSubject::Path(DataPath::PeerMemory) => "peer memory",
        FigureSubject::Path(DataPath::HostMemory) => "host memory",
        FigureSubject::Path(DataPath::HostWrites) => "host memory, writes",
        FigureSubject::NvlinkOverhead => "NVLink's own overhead",
        FigureSubject::Instructions => "instructions",
        FigureSubject::Sms => "SMs held",
        // `STALLS` has plain words for NVIDIA's warp stall reasons. A reason that it lacks keeps NVIDIA's name.
        FigureSubject::Stall(reason) => match STALLS.iter().find(|(known, _)| known == reason) {
            Some((_, words)) => words,
            None => return format!("stalled by {reason}"),
        },
    };
    words.into()
}

/// The text for the unit of a value derived from counters. `B/B` is bytes moved for each byte of a call's payload.
pub fn unit(unit: Unit) -> &'static str {
    match unit {
        Unit::BytesPerPayloadByte => "B/B",
        Unit::GigabytesPerSecond => "GB/s",
        Unit::PercentOfPeak => "% of peak",
        Unit::PercentOfData => "% of its data",
        Unit::InstructionsPerKib => "inst/KiB",
        Unit::Sms => "SM",
        Unit::PercentOfGpu => "% of the GPU",
        Unit::PercentOfWarps => "% of warps",
    }
}

/// The names of the raw metrics and other inputs, such as the launch's grid, from which `figure` is computed.
pub fn sources(figure: &Figure) -> Vec<&str> {
    Vec::from_iter(figure.from.iter().map(|source| match source {
        FigureSource::Metric(name) => name,
        FigureSource::DriversDramPeak => "the driver's memory clock and bus width",
        FigureSource::LaunchGrid => "the launch's grid",
        FigureSource::NcclChannels => "NCCL's channels",
    }))
}

/// The text of a value derived from counters, with its unit, as `1.50 B/B` or `62.9% of peak`. A figure
/// that is withheld has none.
pub fn with_unit(figure: &Figure) -> Option<String> {
    let number = match figure.value? {
        whole if whole.fract() == 0.0 => whole.to_string(),
        ..0.001 => "<0.001".into(),
        other => significant(other),
    };
    let unit = unit(figure.unit);
    Some(if unit.starts_with('%') { format!("{number}{unit}") } else { format!("{number} {unit}") })
}

/// The name of a diagnostic `rule` in JSON. These names are a public interface.
pub fn rule_name(rule: Rule) -> &'static str {
    match rule {
        Rule::MostlyWaited => "mostly_waited",
        Rule::LatePeer => "late_peer",
        Rule::ThroughHostMemory => "through_host_memory",
        Rule::OverPcie => "over_pcie",
        Rule::GpuToGpu => "gpu_to_gpu",
        Rule::DirectOverPcie => "direct_over_pcie",
        Rule::StayedOnGpu => "stayed_on_gpu",
        Rule::LlFlags => "ll_flags",
        Rule::Ll128Flags => "ll128_flags",
        Rule::NvlinkOverhead => "nvlink_overhead",
        Rule::TooSmall => "too_small",
        Rule::NearPeak => "near_peak",
    }
}

/// The conclusion that a diagnostic `rule` draws about any collective whose counters satisfy it.
pub fn rule_sentence(rule: Rule) -> String {
    let text = match rule {
        Rule::MostlyWaited => "The kernel mostly waited for its peers, so its counters largely measure busy-waiting.",
        Rule::LatePeer => "A peer arrives late. Run `rangeshim explain` to see why, and what that costs.",
        Rule::ThroughHostMemory => {
            "Some or all of the data went through host memory. NCCL does that between GPUs without P2P, and on the way \
             to the network without GPUDirect RDMA or under LL; NCCL_DEBUG=INFO names the transport."
        }
        Rule::OverPcie => {
            "Data left the GPU over PCIe. Use --metrics paths to see whether it went through host memory."
        }
        Rule::GpuToGpu => "Some or all of the data sent went straight from GPU to GPU.",
        Rule::DirectOverPcie => {
            "Some or all of the data sent left over PCIe and bypassed host memory: to a network card with GPUDirect \
             RDMA, or to another GPU."
        }
        Rule::StayedOnGpu => "Data stayed on the GPU that its ranks share, so this does not measure any interconnect.",
        Rule::LlFlags => {
            "The LL protocol's flags double the bytes sent. LL suits small messages. If this one is large, check \
             whether NCCL_PROTO forces LL."
        }
        Rule::Ll128Flags => "The LL128 protocol's flags add 8 bytes to each 120 sent.",
        Rule::NvlinkOverhead => {
            "NVLink's own packet headers and responses add much traffic, on top of any flags of NCCL's protocol."
        }
        Rule::TooSmall => {
            "The message is too small to be bound by bandwidth: fewer, larger calls would help, and a faster link \
             would not."
        }
        Rule::NearPeak => "The kernel runs near the peak bandwidth of one of its data paths.",
    };
    // If this diagnostic rule has never been checked on real hardware, its sentence ends in a warning to that effect.
    if rule.has_met_real_hardware() { text.into() } else { format!("{text} {UNTESTED}") }
}

/// The measurement that made a diagnostic rule apply, as a clause to follow "Evidence:".
pub fn evidence(seen: &Seen) -> String {
    // Traffic is given for each byte that the rank would send under the ring algorithm.
    let per_sent = |bytes: &f64, route: &str| format!("{bytes:.2} bytes {route}, per byte that a ring would send");
    match seen {
        Seen::Waiting(pass) => format!("{} of {}", time(pass.wait_ns), time(pass.time_ns)),
        // The ranks share a GPU, which is time-sliced between them.
        Seen::Turns => "the ranks take turns on one GPU".into(),
        Seen::LatePeer(peer) => format!("rank {}, by {}", peer.rank, time(peer.late_ns)),
        Seen::Moved { path, per_sent_byte } => match path {
            DataPath::HostWrites => per_sent(per_sent_byte, "written to host memory (counted at L2)"),
            DataPath::PeerMemory => per_sent(per_sent_byte, "of peer memory traffic (counted at L2)"),
            DataPath::NvlinkIn => per_sent(per_sent_byte, "in over NVLink"),
            DataPath::NvlinkOut => per_sent(per_sent_byte, "out over NVLink"),
            _ => per_sent(per_sent_byte, "out over PCIe"),
        },
        Seen::ReadFromHost { per_sent_byte } => {
            per_sent(per_sent_byte, "read from host memory (counted at L2, less polling)")
        }
        Seen::LeftTheGpu { per_sent_byte } => per_sent(per_sent_byte, "out of the GPU"),
        Seen::Protocol(name) => format!("NCCL chose {name}"),
        Seen::Overhead { percent } => format!("{}% more", significant(*percent)),
        Seen::SendsAtMost { bytes } => format!("it sends {} at most", size::format(*bytes)),
        // `subject` is the data path, such as DRAM, that is nearest to its peak bandwidth.
        Seen::Fullest { subject, percent_of_peak } => format!("{}, at {percent_of_peak:.0}%", label(subject)),
    }
}

/// What a range's counters suggest: the conclusion of a diagnostic rule, and then the measurement that supports it.
pub fn finding(finding: &Finding) -> String {
    format!("{} Evidence: {}.", rule_sentence(finding.rule), evidence(&finding.seen))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_that_never_met_hardware_says_so() {
        assert!(rule_sentence(Rule::GpuToGpu).ends_with("not been tested on real hardware."));
        assert!(!rule_sentence(Rule::LlFlags).contains("not been tested"));
    }
}
