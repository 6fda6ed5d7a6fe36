//! The rules, what a finding holds, and the evidence that the rules need besides figures.

use rangeshim_protocol::Choice;

use super::figure::{DataPath, FigureSubject};
use crate::counters::range::LatePeer;

/// A kind of conclusion that is drawn from a collective's counters. `docs/reference/derived-metrics.md` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    MostlyWaited,
    LatePeer,
    ThroughHostMemory,
    OverPcie,
    GpuToGpu,
    DirectOverPcie,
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
        !matches!(
            self,
            Rule::GpuToGpu | Rule::DirectOverPcie | Rule::Ll128Flags | Rule::NvlinkOverhead | Rule::NearPeak
        )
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
    /// The GPU read this many bytes of host memory, beyond what polling explains, for each byte that the rank would
    /// send under the ring algorithm.
    ReadFromHost {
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
    /// The most bytes that the call can receive for each byte of payload, with its protocol's flags.
    pub most_received_per_byte: Option<f64>,
    /// The most bytes that the kernel can have read by polling host memory, in any pass.
    pub most_polled_bytes: Option<f64>,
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

impl Evidence<'_> {
    /// Whether a finding may rest on the bytes of `path`. Peers that are not profiled run ahead, and deliver data
    /// before counting starts and for their next call, so what comes in over a link need not be this call's. NVLS is
    /// the exception: it is known to use NVLink, and an all-gather there sends too little to show how busy the link is.
    pub(super) fn may_go_by(&self, path: DataPath) -> bool {
        let is_nvls = |choice: &&Choice| choice.algorithm().starts_with("NVLS");
        match path {
            DataPath::NvlinkIn => !self.choices.is_empty() && self.choices.iter().all(is_nvls),
            DataPath::PcieIn => false,
            _ => true,
        }
    }
}
