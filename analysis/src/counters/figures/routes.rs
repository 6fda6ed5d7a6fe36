//! Which ways a collective's data went. Each route is judged by itself, because one GPU may use several.
//!
//! Take rings over two nodes, each with 8 GPUs and 8 network cards. For each byte that it sends, a GPU puts 7/8 on
//! NVLink and 1/8 on the network. That eighth sets the speed, and it shows like this:
//!
//! ```text
//!                            NVLink out   host memory, writes   PCIe out
//! without GPUDirect RDMA     0.875        0.125                 0.125 and headers
//! with GPUDirect RDMA        0.875        0                     0.125 and headers
//! ```
//!
//! Routes are judged by what the GPU sends, because peers also deliver the data of other calls. The one way of
//! receiving that can be told is through host memory, which the call's own kernel reads.

use super::figure::{DataPath, Figure, FigureSubject, Unit, value};
use super::rule::{Evidence, Finding, Rule, Seen};
use crate::thresholds::*;

/// A collective's figures, set against what its rank would send in a ring.
struct Shares<'a> {
    figures: &'a [Figure],
    evidence: &'a Evidence<'a>,
    /// The bytes that a ring sends for each byte of payload.
    sent_per_byte: f64,
    /// The bytes that a ring sends for the smallest of the measured calls.
    least_sent: f64,
}

/// A finding for each route that is seen to have carried data. There are none if what the rank sends is not known.
pub fn of(figures: &[Figure], evidence: &Evidence) -> Vec<Finding> {
    let Some((sent_per_byte, (least_payload, _))) = evidence.sent_per_byte.zip(evidence.payloads) else {
        return Vec::new();
    };
    let shares = Shares { figures, evidence, sent_per_byte, least_sent: least_payload as f64 * sent_per_byte };
    if evidence.holds_all_ranks
        && let Some(stayed) = shares.stayed_on_gpu()
    {
        return vec![stayed];
    }
    let through_host_memory =
        shares.route(Rule::ThroughHostMemory, &[DataPath::HostWrites]).or_else(|| shares.read_from_host());
    let over_pcie = match shares.on(DataPath::HostMemory) {
        Some(in_host_memory) => shares.direct_over_pcie(in_host_memory),
        // Writes to host memory cross PCIe too, and would account for its traffic.
        None if through_host_memory.is_some() => None,
        None => shares.over_pcie(),
    };
    let gpu_to_gpu = shares.route(Rule::GpuToGpu, &[DataPath::PeerMemory, DataPath::NvlinkIn, DataPath::NvlinkOut]);
    [through_host_memory, gpu_to_gpu, over_pcie].into_iter().flatten().collect()
}

impl Shares<'_> {
    /// The bytes on `path` for each byte that a ring sends. `None` if they are not known, or if the rank sends too
    /// little to stand out in the path's counters.
    fn on(&self, path: DataPath) -> Option<f64> {
        let fewest = if path == DataPath::PcieOut { FEWEST_BYTES_ON_PCIE } else { FEWEST_BYTES_IN_MEMORY };
        let per_payload_byte = value(self.figures, &FigureSubject::Path(path), Unit::BytesPerPayloadByte)?;
        (self.least_sent >= fewest).then_some(per_payload_byte / self.sent_per_byte)
    }

    /// Whether a path with this `share` has carried data: most of it, or a part that is too large to be anything else.
    fn is_data(&self, share: f64) -> bool {
        share >= CARRIED_SHARE || (share >= PARTLY_CARRIED_SHARE && share * self.least_sent >= FEWEST_BYTES_OF_A_PART)
    }

    /// The finding for `rule`, if the busiest of `paths` has carried data.
    fn route(&self, rule: Rule, paths: &[DataPath]) -> Option<Finding> {
        let known = paths
            .iter()
            .filter(|path| self.evidence.may_go_by(**path))
            .filter_map(|path| Some((*path, self.on(*path)?)));
        let (path, per_sent_byte) = known.max_by(|(_, one), (_, other)| one.total_cmp(other))?;
        self.is_data(per_sent_byte).then_some(Finding { rule, seen: Seen::Moved { path, per_sent_byte } })
    }

    /// The most that polling can have read from host memory, for each byte that a ring sends.
    fn most_polled(&self) -> Option<f64> {
        Some(self.evidence.most_polled_bytes? / self.least_sent)
    }

    /// The finding that the GPU has fetched what it received from host memory. A kernel also polls flags there, even
    /// with GPUDirect RDMA, so only the reads count that it had no time to make by polling.
    fn read_from_host(&self) -> Option<Finding> {
        let reads = self.on(DataPath::HostMemory)? - self.on(DataPath::HostWrites)?;
        let per_sent_byte = reads - self.most_polled()?;
        // More than the call can receive is something else, such as a copy of the next batch.
        let most = MOST_COUNTS_OF_A_SECTOR * self.evidence.most_received_per_byte? / self.sent_per_byte;
        let is_data = (CARRIED_SHARE..=most).contains(&per_sent_byte)
            && per_sent_byte * self.least_sent >= FEWEST_BYTES_OF_A_PART;
        is_data.then_some(Finding { rule: Rule::ThroughHostMemory, seen: Seen::ReadFromHost { per_sent_byte } })
    }

    /// The finding for data that left over PCIe, where host memory was not counted. A small share could be nothing but
    /// requests to read host memory.
    fn over_pcie(&self) -> Option<Finding> {
        if self.on(DataPath::PcieOut)? < CARRIED_SHARE {
            None
        } else {
            self.route(Rule::OverPcie, &[DataPath::PcieOut])
        }
    }

    /// The finding for data that left over PCIe for another device. PCIe's counters do not say where it went, so this
    /// is what remains of them after the most that the traffic `in_host_memory` can account for.
    fn direct_over_pcie(&self, in_host_memory: f64) -> Option<Finding> {
        let on_pcie = self.on(DataPath::PcieOut)?;
        let writes = self.on(DataPath::HostWrites).unwrap_or(in_host_memory);
        let reads = (in_host_memory - writes).max(0.0);
        let for_the_host = MOST_PCIE_BYTES_PER_HOST_WRITE * writes + MOST_PCIE_BYTES_PER_HOST_READ * reads;
        // PCIe and L2 are counted in different passes, and a wait that went unnoticed can swell PCIe's alone. So either
        // the kernel has hardly touched host memory, or the most that it can have polled is taken off as well.
        let has_bypassed_host = in_host_memory < MOST_HOST_SHARE_OF_PCIE * on_pcie.min(1.0);
        let polled = if has_bypassed_host { 0.0 } else { self.most_polled()? };
        let per_sent_byte = on_pcie - for_the_host - polled;
        let seen = Seen::Moved { path: DataPath::PcieOut, per_sent_byte };
        self.is_data(per_sent_byte).then_some(Finding { rule: Rule::DirectOverPcie, seen })
    }

    /// The finding that hardly anything left the GPU. It means something only if all ranks' kernels were counted.
    fn stayed_on_gpu(&self) -> Option<Finding> {
        let per_sent_byte = self.on(DataPath::HostWrites).or(self.on(DataPath::PcieOut))?;
        let finding = Finding { rule: Rule::StayedOnGpu, seen: Seen::LeftTheGpu { per_sent_byte } };
        (per_sent_byte < UNUSED_SHARE).then_some(finding)
    }
}
