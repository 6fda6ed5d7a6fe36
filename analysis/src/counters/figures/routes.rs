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

use super::figure::{DataPath, Figure, FigureSubject, Unit, value};
use super::rule::{Evidence, Finding, Rule, Seen};
use crate::thresholds::*;

/// A collective's figures, set against what its rank would send in a ring.
struct Shares<'a> {
    figures: &'a [Figure],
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
    let shares = Shares { figures, sent_per_byte, least_sent: least_payload as f64 * sent_per_byte };
    if evidence.holds_all_ranks
        && let Some(stayed) = shares.stayed_on_gpu()
    {
        return vec![stayed];
    }
    let through_host_memory = shares.route(Rule::ThroughHostMemory, &[DataPath::HostWrites]);
    // Writes to host memory cross PCIe too, and would account for its traffic.
    let over_pcie = if through_host_memory.is_none() { shares.over_pcie() } else { None };
    // Under NVLS a GPU may send only its own share and receive all the others, so either direction counts.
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
        let known = paths.iter().filter_map(|path| Some((*path, self.on(*path)?)));
        let (path, per_sent_byte) = known.max_by(|(_, one), (_, other)| one.total_cmp(other))?;
        self.is_data(per_sent_byte).then_some(Finding { rule, seen: Seen::Moved { path, per_sent_byte } })
    }

    /// The finding for data that left over PCIe. PCIe's counters do not say where it went, and they also count the
    /// requests with which the GPU reads host memory. So it takes L2's count of host memory to tell that the data went
    /// to another device.
    fn over_pcie(&self) -> Option<Finding> {
        let on_pcie = self.on(DataPath::PcieOut)?;
        let rule = match self.on(DataPath::HostMemory) {
            // A small share could be requests alone.
            None if on_pcie >= CARRIED_SHARE => Rule::OverPcie,
            // A wait that went unnoticed can swell PCIe's pass and not L2's, so more than a ring sends does not count.
            Some(in_host_memory) if in_host_memory < MOST_HOST_SHARE_OF_PCIE * on_pcie.min(1.0) => Rule::DirectOverPcie,
            _ => return None,
        };
        self.route(rule, &[DataPath::PcieOut])
    }

    /// The finding that hardly anything left the GPU. It means something only if all ranks' kernels were counted.
    fn stayed_on_gpu(&self) -> Option<Finding> {
        let per_sent_byte = self.on(DataPath::HostWrites).or(self.on(DataPath::PcieOut))?;
        let finding = Finding { rule: Rule::StayedOnGpu, seen: Seen::LeftTheGpu { per_sent_byte } };
        (per_sent_byte < UNUSED_SHARE).then_some(finding)
    }
}
