//! Findings: the few conclusions that the numbers derived from a collective's counters are enough to support.

use rangeshim_protocol::Choice;

use super::figure::{DataPath, Figure, FigureSubject, Unit, value};
use crate::counters::range::LatePeer;
use crate::thresholds::*;

/// A kind of conclusion that is drawn from a collective's counters. `docs/figures.md` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// Whether the rule has been checked on a real GPU. The unchecked rules need links or protocols that a machine with
    /// one GPU does not have.
    pub fn has_met_real_hardware(self) -> bool {
        !matches!(self, Rule::GpuToGpu | Rule::Ll128Flags | Rule::NvlinkOverhead | Rule::NearPeak)
    }
}

#[derive(Debug)]
pub struct Finding {
    pub rule: Rule,
    pub seen: Seen,
}

/// The observation that a conclusion about a collective rests on.
#[derive(Debug)]
pub enum Seen {
    Waiting(MedianPass),
    /// The collective took far too long for its size, on a GPU that is time-sliced between ranks.
    Turns,
    LatePeer(LatePeer),
    /// This many bytes went along `path` for each byte that the rank would send under the ring algorithm.
    Moved {
        path: DataPath,
        per_sent_byte: f64,
    },
    /// Only this many bytes left the GPU for each byte that the rank would send under the ring algorithm.
    LeftTheGpu {
        per_sent_byte: f64,
    },
    /// NCCL chose the protocol, or the variant of a symmetric kernel, of this name.
    Protocol(String),
    Overhead {
        percent: f64,
    },
    SendsAtMost {
        bytes: u64,
    },
    Fullest {
        subject: FigureSubject,
        percent_of_peak: f64,
    },
}

/// The pass of counter collection with the median wait for peers: its time, and how much of that time is known to be
/// waiting.
#[derive(Clone, Copy, Debug)]
pub struct MedianPass {
    pub time_ns: u64,
    pub wait_ns: u64,
}

/// What is known of a collective besides the numbers derived from its counters.
#[derive(Default)]
pub struct Evidence<'a> {
    /// Two sizes of one rank's payload, in bytes: the least that was measured, and the greatest with which the job
    /// makes this call.
    pub payloads: Option<(u64, u64)>,
    /// The bytes that a rank sends under the ring algorithm for each byte of payload.
    pub sent_per_byte: Option<f64>,
    /// The most bytes that the rank may have received, if the operation is an all-to-all made of grouped sends and
    /// receives. A rank can receive far more than it sends.
    pub received: Option<u64>,
    /// All that NCCL chose for the collective in the passes of counter collection, as far as that is known.
    pub choices: Vec<&'a Choice>,
    /// Whether the kernels of all the collective's ranks ran inside this one profiled range.
    pub holds_all_ranks: bool,
    /// Set if the collective is flagged as having waited for a peer.
    pub waiting_pass: Option<MedianPass>,
    /// Whether the collective took far too long for its size, on a GPU that is time-sliced between ranks.
    pub waited_for_turns: bool,
    pub late_peer: Option<LatePeer>,
}

/// The conclusions that the derived numbers in `figures` and the `evidence` support, the most important first.
pub fn of(figures: &[Figure], evidence: &Evidence) -> Vec<Finding> {
    let route = route(figures, evidence);
    let is_gpu_to_gpu = route.as_ref().is_some_and(|route| route.rule == Rule::GpuToGpu);
    let overhead =
        if is_gpu_to_gpu { value(figures, &FigureSubject::NvlinkOverhead, Unit::PercentOfData) } else { None };
    let is_ll128 = |choice: &Choice| choice.protocol() == Some("LL128");
    let all = [
        mostly_waited(evidence).map(|seen| Finding { rule: Rule::MostlyWaited, seen }),
        evidence.late_peer.map(|peer| Finding { rule: Rule::LatePeer, seen: Seen::LatePeer(peer) }),
        route,
        always_chosen(evidence, Choice::has_ll_flags).map(|seen| Finding { rule: Rule::LlFlags, seen }),
        always_chosen(evidence, is_ll128).map(|seen| Finding { rule: Rule::Ll128Flags, seen }),
        overhead.map(|percent| Finding { rule: Rule::NvlinkOverhead, seen: Seen::Overhead { percent } }),
        too_small(evidence).map(|seen| Finding { rule: Rule::TooSmall, seen }),
        near_peak(figures).map(|seen| Finding { rule: Rule::NearPeak, seen }),
    ];
    all.into_iter().flatten().collect()
}

fn mostly_waited(evidence: &Evidence) -> Option<Seen> {
    let waiting = evidence.waiting_pass.filter(|pass| pass.wait_ns > pass.time_ns / 2).map(Seen::Waiting);
    waiting.or(evidence.waited_for_turns.then_some(Seen::Turns))
}

/// `Some` if NCCL's choice is known, and `fits` in every pass of counter collection.
fn always_chosen(evidence: &Evidence, fits: fn(&Choice) -> bool) -> Option<Seen> {
    let first = evidence.choices.first()?;
    let name = first.protocol().unwrap_or(first.algorithm());
    evidence.choices.iter().copied().all(fits).then(|| Seen::Protocol(name.into()))
}

/// `Some` if even the largest instance of this recurring call moves too little to be bound by bandwidth. It holds the
/// most bytes that a rank sends. `None` if the call is larger, or if what it sends is not known.
fn too_small(evidence: &Evidence) -> Option<Seen> {
    let (_, greatest_payload) = evidence.payloads?;
    // `sent_per_byte` is NCCL's bus bandwidth factor, such as 2(n-1)/n for an all-reduce on n ranks.
    let most_sent = greatest_payload as f64 * evidence.sent_per_byte?;
    // `received` is set only for an uneven all-to-all, which can receive far more than it sends.
    let most_moved = most_sent.max(evidence.received.unwrap_or(0) as f64);
    (most_moved <= LATENCY_BOUND_BYTES).then_some(Seen::SendsAtMost { bytes: most_sent as u64 })
}

/// `Some` if the data path that comes closest to its peak bandwidth reaches [`NEAR_PEAK_PERCENT`] of that peak.
fn near_peak(figures: &[Figure]) -> Option<Seen> {
    let shares_of_peaks = figures.iter().filter(|figure| figure.unit == Unit::PercentOfPeak);
    let fullest = shares_of_peaks.max_by(|one, other| one.value.total_cmp(&other.value))?;
    let seen = Seen::Fullest { subject: fullest.subject.clone(), percent_of_peak: fullest.value };
    (fullest.value >= NEAR_PEAK_PERCENT).then_some(seen)
}

/// Which way the collective's data went, if that can be told. Only writes are used for this, since a kernel that waits
/// for a peer adds reads but no writes.
fn route(figures: &[Figure], evidence: &Evidence) -> Option<Finding> {
    let sent_per_byte = evidence.sent_per_byte?;
    let least_sent = evidence.payloads?.0 as f64 * sent_per_byte;
    // The bytes on a path for each byte that the rank would send under the ring algorithm. `None` if the rank sends too
    // little to stand out in the path's counters.
    let per_sent_byte = |path: DataPath| {
        let fewest = if path == DataPath::PcieOut { FEWEST_BYTES_ON_PCIE } else { FEWEST_BYTES_IN_MEMORY };
        let per_payload_byte = value(figures, &FigureSubject::Path(path), Unit::BytesPerPayloadByte)?;
        (least_sent >= fewest).then_some(per_payload_byte / sent_per_byte)
    };
    // A path counts as the route if it moved a large enough share of what the rank had to send.
    let carried = |rule: Rule, path: DataPath| {
        let per_sent_byte = per_sent_byte(path).filter(|share| *share >= CARRIED_SHARE)?;
        Some(Finding { rule, seen: Seen::Moved { path, per_sent_byte } })
    };
    let to_the_host = per_sent_byte(DataPath::HostWrites);
    // PCIe's counters cannot tell traffic to the host from traffic to a peer GPU. So "over PCIe" is concluded only if
    // there is no count of writes to host memory, which would be more specific.
    let over_pcie = || if to_the_host.is_none() { carried(Rule::OverPcie, DataPath::PcieOut) } else { None };
    // The data stayed on the GPU if hardly any left, and the kernels of all ranks ran in this one profiled range.
    let stayed = || {
        let per_sent_byte = to_the_host.or(per_sent_byte(DataPath::PcieOut))?;
        let finding = Finding { rule: Rule::StayedOnGpu, seen: Seen::LeftTheGpu { per_sent_byte } };
        (evidence.holds_all_ranks && per_sent_byte < UNUSED_SHARE).then_some(finding)
    };
    carried(Rule::ThroughHostMemory, DataPath::HostWrites)
        .or_else(|| carried(Rule::GpuToGpu, DataPath::NvlinkOut))
        .or_else(|| carried(Rule::GpuToGpu, DataPath::PeerMemory))
        .or_else(over_pcie)
        .or_else(stayed)
}
