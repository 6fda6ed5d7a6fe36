//! The part of a report's JSON with the times of one recurring NCCL call on the ranks of its communicator.

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::times::{Bandwidth, RankTiming, Timing};
use serde::Serialize;

use super::calls::{FactsJson, SizesJson};
use crate::views::words::{Names, calls, flags, numbers_of};

#[derive(Serialize)]
pub struct TimingJson<'a> {
    label: String,
    op: Option<&'static str>,
    #[serde(flatten)]
    sizes: SizesJson,
    dtype: Option<&'static str>,
    nranks: u32,
    comm: Option<u32>,
    peer: Option<u32>,
    calls: u32,
    kernels: Vec<&'a str>,
    members: String,
    #[serde(flatten)]
    facts: FactsJson<'a>,
    transfer_ns: Option<u64>,
    #[serde(flatten)]
    bandwidth: BandwidthJson,
    late_rank: Option<u32>,
    late_world: Option<usize>,
    late_share: Option<f64>,
    late_ranks: Option<String>,
    flags: Vec<&'static str>,
    ranks: Vec<RankTimingJson>,
}

#[derive(Serialize)]
struct RankTimingJson {
    rank: u32,
    world: Option<usize>,
    samples: usize,
    time_ns: u64,
    min_ns: u64,
    max_ns: u64,
    total_ns: u64,
    wait_ns: Option<u64>,
    #[serde(flatten)]
    bandwidth: BandwidthJson,
}

#[derive(Serialize)]
pub struct BandwidthJson {
    algbw_gb_s: Option<f64>,
    busbw_gb_s: Option<f64>,
}

impl From<Bandwidth> for BandwidthJson {
    fn from(bandwidth: Bandwidth) -> BandwidthJson {
        BandwidthJson { algbw_gb_s: bandwidth.algorithm_gb_s, busbw_gb_s: bandwidth.bus_gb_s }
    }
}

/// The numbers of those `ranks` that are of `world` (a set of ranks that are numbered together), as `0-3`. A rank list
/// in our JSON never mixes worlds, and a separate key names its world.
fn list_of_one_world(ranks: impl Iterator<Item = RankId>, world: usize) -> String {
    numbers_of(ranks.filter(|rank| rank.world == world)).to_string()
}

/// The ranks that have timed this recurring call, as `0-3`. It leaves out any that are not in the first rank's world
/// (set of ranks that are numbered together).
pub fn members_of(timing: &Timing) -> String {
    list_of_one_world(timing.ranks.iter().map(|own| own.rank), timing.ranks[0].rank.world)
}

impl TimingJson<'_> {
    /// The JSON of one timed NCCL call on one communicator, with each rank's times. `transfer_ns` and `bandwidth` leave
    /// out the waiting for peers.
    pub fn of(timing: &Timing, names: Names) -> TimingJson<'_> {
        let call = timing.key.call;
        // Of the ranks that steadily come late to this call, this is the one that the others have waited for most.
        let latest = timing.latest_rank();
        let late_ranks = || timing.late_ranks.iter().map(|late| late.rank);
        TimingJson {
            label: calls::label(&timing.key, timing.sizes),
            op: calls::op_name(&timing.key),
            sizes: timing.sizes.into(),
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm_number(),
            peer: call.peer,
            calls: timing.calls,
            kernels: timing.kernels.iter().map(|name| name.demangled.as_str()).collect(),
            members: members_of(timing),
            facts: FactsJson::of(Some(call), &timing.facts, timing.ranks[0].rank, names),
            transfer_ns: timing.transfer_ns,
            bandwidth: timing.bandwidth.into(),
            late_rank: latest.map(|late| late.rank.number),
            late_world: latest.and_then(|late| names.world(late.rank)),
            late_share: latest.map(|late| late.share),
            // Rank numbers are unique only within a world (a set of ranks that are numbered together), so the list
            // keeps to the world of `late_rank`.
            late_ranks: latest.map(|late| list_of_one_world(late_ranks(), late.rank.world)),
            flags: flags::timing_flag_names(&timing.flags),
            ranks: timing.ranks.iter().map(|own| rank_timing(own, names)).collect(),
        }
    }
}

/// The JSON of one rank's times for a timed NCCL call. `time_ns` is the median of its launches, waiting included, and
/// `wait_ns` is its mean wait for peers.
fn rank_timing(own: &RankTiming, names: Names) -> RankTimingJson {
    RankTimingJson {
        rank: own.rank.number,
        world: names.world(own.rank),
        samples: own.samples,
        time_ns: own.median_ns,
        min_ns: own.min_ns,
        max_ns: own.max_ns,
        total_ns: own.total_ns,
        wait_ns: own.wait_ns,
        bandwidth: own.bandwidth.into(),
    }
}
