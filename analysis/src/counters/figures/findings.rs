//! The few things that a collective's figures are enough to say.

use rangeshim_protocol::size;
use serde::Serialize;

use super::{Figure, OF_PEAK, value};
use crate::base::output::{significant, time};

/// A path has carried the data if it moved this much of what the rank had to send, and has not if it moved under this.
const CARRIED: f64 = 0.5;
const UNUSED: f64 = 0.1;
/// With less to send, a kernel's own flags could pass for data, and on PCIe so could the launch and the profiler.
const FEWEST_BYTES_IN_MEMORY: f64 = 64.0 * 1024.0;
const FEWEST_BYTES_ON_PCIE: f64 = 1024.0 * 1024.0;
/// So many bytes cross a link of 25 GB/s in under half of the least latency that NCCL's own model gives a ring.
const SMALL_BYTES: f64 = 64.0 * 1024.0;
const NEAR_PEAK_PERCENT: f64 = 70.0;

const UNTESTED: &str = "This rule has never met real hardware.";

/// The names are a public interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    MostlyWaited,
    LatePeer,
    ThroughHostMemory,
    OverPcie,
    GpuToGpu,
    StayedOnGpu,
    LlFlags,
    Ll128Flags,
    NvlinkOverhead,
    TooSmall,
    NearPeak,
}

impl Rule {
    /// What it says of any collective that it holds for.
    pub fn sentence(self) -> String {
        let text = match self {
            Rule::MostlyWaited => "It mostly waited for its peers, so its counts are largely of spinning.",
            Rule::LatePeer => "A peer arrives late; `rangeshim explain` tells why, and what that costs.",
            Rule::ThroughHostMemory => {
                "Data went through host memory, and not from GPU to GPU; NCCL_DEBUG=INFO names the transport."
            }
            Rule::OverPcie => "Data left the GPU over PCIe; --metrics paths tells whether through host memory.",
            Rule::GpuToGpu => "Data went straight from GPU to GPU.",
            Rule::StayedOnGpu => "Data stayed on the GPU that its ranks share, so this says nothing of any link.",
            Rule::LlFlags => {
                "The LL protocol's flags double the bytes sent. It suits small messages; NCCL_PROTO can force it on large ones."
            }
            Rule::Ll128Flags => "The LL128 protocol's flags add 8 bytes to each 120 sent.",
            Rule::NvlinkOverhead => {
                "NVLink's own packets add to the bytes sent, on top of any flags of NCCL's protocol."
            }
            Rule::TooSmall => {
                "It is too small to be bound by bandwidth: fewer, larger calls would help, and a faster link would not."
            }
            Rule::NearPeak => "It runs near the peak of one of its paths.",
        };
        if self.is_tested() { text.into() } else { format!("{text} {UNTESTED}") }
    }

    fn is_tested(self) -> bool {
        !matches!(self, Rule::GpuToGpu | Rule::Ll128Flags | Rule::NvlinkOverhead | Rule::NearPeak)
    }
}

/// The field names are keys of `--format json`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub rule: Rule,
    /// The rule's sentence, and then the evidence.
    pub text: String,
    /// Whether the rule has met real hardware.
    pub tested: bool,
    #[serde(skip)]
    pub evidence: String,
}

/// What is known of a collective besides its figures.
#[derive(Default)]
pub struct Evidence<'a> {
    /// The least payload of one rank that was measured, and the greatest that its series has.
    pub payloads: Option<(u64, u64)>,
    /// What a ring sends for each byte of payload.
    pub sent_per_byte: Option<f64>,
    /// The most that it may have taken in, if it is an exchange, which can receive far more than it sends.
    pub received: Option<u64>,
    /// As NCCL has told it, if it was the same in every pass.
    pub protocol: Option<&'a str>,
    /// Whether all its ranks have their kernels in this range.
    pub holds_all_ranks: bool,
    /// Its time, and how much of that it is known to have waited, in the median pass.
    pub waited_ns: Option<(u64, u64)>,
    /// Whether it took far too long for its size, on a GPU where ranks take turns.
    pub waited_for_turns: bool,
    pub late_peer: Option<(u32, u64)>,
}

pub fn of(figures: &[Figure], evidence: &Evidence) -> Vec<Finding> {
    let sent = evidence
        .payloads
        .zip(evidence.sent_per_byte)
        .map(|((least, greatest), part)| [least, greatest].map(|bytes| bytes as f64 * part));
    let waited = evidence.waited_ns.filter(|(whole, wait)| *wait > whole / 2);
    let fullest =
        figures.iter().filter(|figure| figure.unit == OF_PEAK).max_by(|one, other| one.value.total_cmp(&other.value));
    let route = route(figures, evidence, sent.map_or(0.0, |[least, _]| least));
    let overhead = value(figures, "nvlink_overhead").filter(|_| route.0 == Rule::GpuToGpu);
    let protocol = |name: &str| (evidence.protocol == Some(name)).then(|| format!("NCCL chose {name}"));
    let all = [
        (Rule::MostlyWaited, waited.map(|(whole, wait)| format!("{} of {}", time(wait), time(whole)))),
        (
            Rule::MostlyWaited,
            (waited.is_none() && evidence.waited_for_turns).then(|| "they take turns on its GPU".into()),
        ),
        (Rule::LatePeer, evidence.late_peer.map(|(rank, late_ns)| format!("rank {rank}, by {}", time(late_ns)))),
        route,
        (Rule::LlFlags, protocol("LL")),
        (Rule::Ll128Flags, protocol("LL128")),
        (Rule::NvlinkOverhead, overhead.map(|percent| format!("{}% more", significant(percent)))),
        (
            Rule::TooSmall,
            sent.filter(|[_, most]| most.max(evidence.received.unwrap_or(0) as f64) <= SMALL_BYTES)
                .map(|[_, most]| format!("it sends {} at most", size::format(most as u64))),
        ),
        (
            Rule::NearPeak,
            fullest.filter(|it| it.value >= NEAR_PEAK_PERCENT).map(|it| format!("{}, at {:.0}%", it.label, it.value)),
        ),
    ];
    let finding = |(rule, evidence): (Rule, Option<String>)| {
        let evidence = evidence?;
        Some(Finding {
            rule,
            text: format!("{} Seen: {evidence}.", rule.sentence()),
            tested: rule.is_tested(),
            evidence,
        })
    };
    all.into_iter().filter_map(finding).collect()
}

/// Which way the data went, if that can be told. It goes by writes, since a kernel that waits only reads.
fn route(figures: &[Figure], evidence: &Evidence, least_sent: f64) -> (Rule, Option<String>) {
    let per_sent = |path: &str, fewest: f64| {
        Some(value(figures, &format!("{path}_bytes_per_byte"))? / evidence.sent_per_byte?)
            .filter(|_| least_sent >= fewest)
    };
    let [host, peer, nvlink] =
        ["host_writes", "peer_memory", "nvlink_out"].map(|path| per_sent(path, FEWEST_BYTES_IN_MEMORY));
    let pcie = per_sent("pcie_out", FEWEST_BYTES_ON_PCIE);
    let moved =
        |part: Option<f64>, how: &str| part.map(|part| format!("{part:.2} bytes {how}, for each that a ring sends"));
    match () {
        () if host >= Some(CARRIED) => (Rule::ThroughHostMemory, moved(host, "of writes to it in L2's counts")),
        () if nvlink >= Some(CARRIED) => (Rule::GpuToGpu, moved(nvlink, "out over NVLink")),
        () if peer >= Some(CARRIED) => (Rule::GpuToGpu, moved(peer, "of peer memory in L2's counts")),
        () if host.is_none() && pcie >= Some(CARRIED) => (Rule::OverPcie, moved(pcie, "out over PCIe")),
        () => (
            Rule::StayedOnGpu,
            moved(host.or(pcie).filter(|part| evidence.holds_all_ranks && *part < UNUSED), "out of the GPU"),
        ),
    }
}
