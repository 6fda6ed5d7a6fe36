//! Compares what was measured of the built-in job with what must be true of it. This is only arithmetic.
//!
//! The job is an all-gather that NCCL is made to run as a ring, in the protocol Simple. In a ring of `n` ranks, each
//! rank sends its own part and forwards `n − 2` others, and it receives `n − 1`. With 4 ranks of 10 MiB, 30 MiB leave
//! each GPU and 30 MiB enter it. NVLS would have the switch copy the data, and the protocols LL and LL128 would add
//! flags to it.

use serde::Serialize;

/// A count of bytes may be off by this share. NCCL's own signals between ranks are far less.
const BYTES_TOLERANCE: f64 = 0.02;
/// PCIe's counters include the headers of packets, the requests for what is read, and the reads of a kernel that polls
/// the host's memory. Those are taken to add at most as much again. That is a guess, so more is never a failure.
const MOST_PCIE_BYTES_PER_BYTE: u64 = 2;
/// The sum of our times may differ from the job's own by this share, and by [`TIME_AT_THE_ENDS_NS`].
const TIME_TOLERANCE: f64 = 0.05;
/// The job's clock also covers its first launch, and its waking after the last kernel.
const TIME_AT_THE_ENDS_NS: u64 = 1_000_000;
/// Where processes take turns on a GPU, the turn of another can fall between two calls, and takes up to this long.
const TURN_NS: u64 = 2_500_000;

/// The bytes that each rank of a ring all-gather sends, and as many as it receives.
pub fn ring_bytes(ranks: usize, bytes_per_rank: u64) -> u64 {
    (ranks as u64 - 1) * bytes_per_rank
}

/// The variants are in order from the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Agreement {
    Agrees,
    CannotTell,
    Disagrees,
}

/// What a measurement should be. The field names are keys of `--format json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Expectation {
    pub expected: u64,
    pub least: u64,
    pub most: u64,
    /// Outside `least` to `most`, the machine may still explain a value from this one to `most_explicable`.
    #[serde(skip)]
    least_explicable: u64,
    #[serde(skip)]
    most_explicable: u64,
}

impl Expectation {
    /// What NVLink should count when a GPU has sent or received `bytes` of user data. The count is exact, but a peer
    /// that starts first writes into the GPU before its counters run, and up to `early_bytes` are missed in that way.
    pub fn nvlink(bytes: u64, early_bytes: u64) -> Expectation {
        let tolerance = share_of(bytes, BYTES_TOLERANCE);
        let least = bytes.saturating_sub(tolerance + early_bytes);
        let most = bytes + tolerance;
        Expectation { expected: bytes, least, most, least_explicable: least, most_explicable: most }
    }

    /// What PCIe should count in one direction when `bytes` go through the host's memory. The rank's own kernel both
    /// writes and reads them there, so no byte is missed. The count is of the whole GPU, which has `ranks_on_gpu` of
    /// our ranks.
    pub fn pcie(bytes: u64, ranks_on_gpu: usize) -> Expectation {
        let least = bytes - share_of(bytes, BYTES_TOLERANCE);
        let most = bytes * MOST_PCIE_BYTES_PER_BYTE * ranks_on_gpu as u64;
        Expectation { expected: bytes, least, most, least_explicable: least, most_explicable: u64::MAX }
    }

    /// What our times of a rank's `calls` should add up to, when those ran back to back in `own_ns` by the job's clock.
    /// If the host was held up, the GPU may have idled for up to the `calling_ns` that it took to make the calls.
    pub fn time(own_ns: u64, calling_ns: u64, calls: u32, ranks_on_gpu: usize) -> Expectation {
        let tolerance = share_of(own_ns, TIME_TOLERANCE) + TIME_AT_THE_ENDS_NS;
        let turns_of_others = u64::from(calls) * (ranks_on_gpu as u64 - 1) * TURN_NS;
        let least = own_ns.saturating_sub(tolerance + turns_of_others);
        let most = own_ns + tolerance;
        Expectation {
            expected: own_ns,
            least,
            most,
            least_explicable: least.saturating_sub(calling_ns),
            most_explicable: most,
        }
    }

    pub fn judge(&self, measured: Option<u64>) -> Agreement {
        match measured {
            None => Agreement::CannotTell,
            Some(value) if (self.least..=self.most).contains(&value) => Agreement::Agrees,
            Some(value) if (self.least_explicable..=self.most_explicable).contains(&value) => Agreement::CannotTell,
            Some(_) => Agreement::Disagrees,
        }
    }
}

fn share_of(whole: u64, share: f64) -> u64 {
    (whole as f64 * share) as u64
}

/// One measurement of one rank beside what it should be. The field names are keys of `--format json`.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub rank: usize,
    /// A metric's name, or `time_ns`.
    pub what: &'static str,
    pub measured: Option<u64>,
    #[serde(flatten)]
    pub expectation: Expectation,
    pub agreement: Agreement,
}

impl Comparison {
    pub fn new(rank: usize, what: &'static str, measured: Option<u64>, expectation: Expectation) -> Comparison {
        Comparison { rank, what, measured, expectation, agreement: expectation.judge(measured) }
    }

    /// The measured value as a percentage of the expected one.
    pub fn percent(&self) -> Option<f64> {
        Some(100.0 * self.measured? as f64 / self.expectation.expected as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::Agreement::{Agrees, CannotTell, Disagrees};
    use super::*;

    const MIB: u64 = 1 << 20;
    const MS: u64 = 1_000_000;

    fn judged<const N: usize>(expectation: Expectation, unit: u64, values: [u64; N]) -> [Agreement; N] {
        values.map(|value| expectation.judge(Some(value * unit)))
    }

    #[test]
    fn a_rank_of_a_ring_moves_all_parts_but_one() {
        assert_eq!([ring_bytes(2, 10), ring_bytes(4, 10), ring_bytes(8, 10)], [10, 30, 70]);
    }

    #[test]
    fn nvlink_must_be_exact_but_for_what_a_peer_can_deliver_early() {
        let sent = Expectation::nvlink(200 * MIB, 0);
        assert_eq!(judged(sent, MIB, [0, 190, 200, 203, 213]), [Disagrees, Disagrees, Agrees, Agrees, Disagrees]);
        let received = Expectation::nvlink(200 * MIB, 8 * MIB);
        assert_eq!(judged(received, MIB, [180, 190, 213]), [Disagrees, Agrees, Disagrees]);
        assert_eq!(sent.judge(None), CannotTell);
    }

    #[test]
    fn too_few_bytes_on_pcie_are_a_fault_and_too_many_may_be_polling() {
        assert_eq!(judged(Expectation::pcie(100 * MIB, 1), MIB, [90, 140, 300]), [Disagrees, Agrees, CannotTell]);
        assert_eq!(judged(Expectation::pcie(100 * MIB, 2), MIB, [90, 300, 500]), [Disagrees, Agrees, CannotTell]);
    }

    #[test]
    fn a_host_that_was_slow_to_call_leaves_a_short_time_open() {
        let slow_host = Expectation::time(1000 * MS, 200 * MS, 40, 1);
        assert_eq!(judged(slow_host, MS, [700, 800, 990, 1100]), [Disagrees, CannotTell, Agrees, Disagrees]);
    }

    #[test]
    fn turns_on_a_shared_gpu_excuse_only_a_time_that_is_too_short() {
        let alone = Expectation::time(1000 * MS, MS, 40, 1);
        assert_eq!(judged(alone, MS, [900, 970, 1030, 1100]), [Disagrees, Agrees, Agrees, Disagrees]);
        let shared = Expectation::time(1000 * MS, MS, 40, 2);
        assert_eq!(judged(shared, MS, [800, 900, 1100]), [Disagrees, Agrees, Disagrees]);
    }
}
