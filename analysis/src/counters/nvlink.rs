//! A rank's bytes on NVLink as totals. The figures give the same counts for each byte of payload, and the totals are
//! withheld when those are.

use rangeshim_protocol::Choice;

use super::evidence;
use super::figures::findings::{Finding, Rule};
use super::figures::misleading::Circumstances;
use super::range::MeasuredRange;

#[derive(Debug, PartialEq)]
pub struct NvlinkBytes {
    pub sent_user_data: u64,
    /// The headers of what was sent, and the answers to what was received.
    pub sent_overhead: u64,
    /// What the rank would send if NCCL used a ring in the protocol Simple, and every neighbour were on NVLink.
    pub sent_by_a_ring: Option<u64>,
    /// Whether NCCL has said that it chose such a ring, and NVLink is the only route that was seen.
    pub is_plain_ring: bool,
    /// All bytes received, with their headers and the answers to what was sent.
    pub received: Option<u64>,
    /// A peer that reached the call first may have delivered more than this before counting began.
    pub received_user_data: Option<u64>,
}

impl NvlinkBytes {
    /// `None` if NVLink was not counted, if its counts could only mislead, or if the calls' sizes vary, since the
    /// metrics may then be of different calls.
    pub(super) fn of(range: &MeasuredRange, circumstances: Circumstances, findings: &[Finding]) -> Option<NvlinkBytes> {
        if range.varies() || circumstances.distorts_nvlink() {
            return None;
        }
        let sent = range.metric("nvltx__bytes.sum")?;
        let user_data = range.metric("nvltx__bytes_data_user.sum")?;
        let received =
            |name| if circumstances.holds_other_calls_data { None } else { range.metric(name).map(|it| it as u64) };
        // In a rooted collective, what a rank sends depends on its place in the ring, so no expected amount is given.
        // Nor is one for a kernel that is not NCCL's, which seldom uses a ring.
        let evenly_shared = range.lone_call().filter(|call| call.op.waits_for_all() && call.is_nccl());
        Some(NvlinkBytes {
            sent_user_data: user_data as u64,
            sent_overhead: (sent - user_data) as u64,
            sent_by_a_ring: evenly_shared
                .and_then(|call| Some((call.size? as f64 * call.op.bus_factor(call.nranks)) as u64)),
            is_plain_ring: is_plain_ring(&evidence::choices(range), findings),
            received: received("nvlrx__bytes.sum"),
            received_user_data: received("nvlrx__bytes_data_user.sum"),
        })
    }
}

fn is_plain_ring(choices: &[&Choice], findings: &[Finding]) -> bool {
    let was_found = |rule| findings.iter().any(|finding| finding.rule == rule);
    let has_other_route = [Rule::ThroughHostMemory, Rule::OverPcie, Rule::DirectOverPcie].into_iter().any(was_found);
    let is_simple_ring = |choice: &&Choice| choice.algorithm() == "RING" && choice.protocol() == Some("SIMPLE");
    let is_chosen = !choices.is_empty() && choices.iter().all(is_simple_ring);
    is_chosen && was_found(Rule::GpuToGpu) && !has_other_route
}
