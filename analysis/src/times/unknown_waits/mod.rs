//! Finds a kernel that waits for peers, although it is not known to communicate.
//!
//! Such a kernel starts when its rank arrives, and ends on all ranks together. A kernel that is really slower on one
//! rank does the opposite:
//!
//! ```text
//!          waiting                        slower
//! rank 0   |........................|     |========================|
//! rank 1                        |...|     |===|
//! ```
//!
//! Each rank is compared with those whose numbers are nearest, since the kernel may join only some ranks.

mod evidence;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::times::Sample;
use rangeshim_protocol::{KernelName, OperationKey};
use rangeshim_timeline::median;

use self::evidence::{Evidence, Launch, Wait, has_a_floor, pairings};
use super::cover::Cover;
use super::joins;
use super::timed::{Activity, Timed};
use crate::job::RankId;
use crate::thresholds::*;

/// All ranks together keep about this many launches, and none keeps more than [`MOST_LAUNCHES`]. This bounds the
/// memory.
const MOST_LAUNCHES_OF_ALL_RANKS: usize = 1 << 20;
const MOST_LAUNCHES: usize = 1 << 16;
/// Two ranks' clocks are compared at the ends of up to this many collectives.
const MOST_COMPARED_ENDS: usize = 256;
/// A rank is compared with this many ranks on each side of it.
const NEIGHBOURS: usize = 8;

/// A kernel that waits for peers, and is not known to communicate.
#[derive(Clone, Debug)]
pub struct WaitingKernel {
    pub name: Arc<KernelName>,
    /// The ranks that waited in it, in the order of their ids.
    pub waiting: Vec<RankId>,
    /// The ranks that those waited for, and that hardly waited in it themselves. They may have been held up elsewhere.
    pub awaited: Vec<RankId>,
    /// Each compared rank's traced time in this kernel, and in all kernels that count as compute, in order of rank.
    pub(super) times_ns: Vec<(f64, f64)>,
}

/// One rank's launches of compute kernels while all ranks were traced, on the time axis common to all.
#[derive(Default)]
pub struct TracedLaunches {
    pub rank: RankId,
    /// The launches of each kernel in order, by its mangled name.
    by_name: BTreeMap<String, (Arc<KernelName>, Vec<Launch>)>,
    /// When some of the rank's traced collectives ended.
    ends: BTreeMap<OperationKey, i64>,
    /// How long the rank was at work in the time that these launches cover. A server may have had no requests for most
    /// of it.
    active_ns: f64,
    other_processes: usize,
}

impl TracedLaunches {
    /// The launches of one of `rank_count` ranks in the time `window`. Its time 0 lies at `zero` on the common axis,
    /// and its GPU is time-sliced with `other_processes`.
    pub fn of(
        timed: &Timed,
        activity: &Activity,
        zero: i64,
        window: &Range<i64>,
        rank_count: usize,
        other_processes: usize,
    ) -> TracedLaunches {
        let traced = || timed.samples.iter().filter(|sample| sample.launch().is_some());
        let calls = traced().filter(|sample| !timed.kind_of(sample).graph).map(|sample| sample.start..sample.end());
        let communication = Cover::of(calls.chain(activity.other_nccl.iter().cloned()));
        let mut kernels = Vec::from_iter(activity.kernels.iter());
        kernels.retain(|kernel| window.contains(&kernel.during.end.saturating_add(zero)));
        kernels.sort_by_key(|kernel| kernel.during.start);
        kernels.truncate(MOST_LAUNCHES.min(MOST_LAUNCHES_OF_ALL_RANKS / rank_count.max(1)));

        let mut by_address = BTreeMap::new();
        for kernel in &kernels {
            let Range { start, end } = kernel.during;
            let beside_ns = communication.within(&kernel.during) as f64;
            let mut launch = Launch {
                start: start.saturating_add(zero),
                end: end.saturating_add(zero),
                blocks: kernel.blocks,
                is_beside_communication: beside_ns > BESIDE_NCCL_SHARE * end.abs_diff(start) as f64,
                gap_ns: 0,
            };
            // A trace holds each name once, so the name's address stands for it.
            let (_, launches) =
                by_address.entry(Arc::as_ptr(&kernel.name)).or_insert((kernel.name.clone(), Vec::<Launch>::new()));
            if let Some(previous) = launches.last_mut() {
                launch.gap_ns = launch.start.saturating_sub(previous.end);
                previous.gap_ns = launch.gap_ns;
            }
            launches.push(launch);
        }
        let end_of = |sample: &Sample| {
            let key = joins::key_if_it_ends_together(timed.kind_of(sample), sample.sequence)?;
            Some((key, sample.end().saturating_add(zero)))
        };
        let active =
            Cover::of(kernels.iter().map(|it| it.during.start..it.during.end.saturating_add(SHORTEST_IDLE_NS)));
        TracedLaunches {
            rank: timed.rank,
            by_name: by_address.into_values().map(|named| (named.0.mangled.clone(), named)).collect(),
            ends: traced().filter_map(end_of).filter(|it| window.contains(&it.1)).take(MOST_COMPARED_ENDS).collect(),
            active_ns: active.within(&(i64::MIN..i64::MAX)) as f64,
            other_processes,
        }
    }

    fn launches(&self, name: &str) -> &[Launch] {
        self.by_name.get(name).map_or(&[], |(_, launches)| launches)
    }

    fn least_wait_ns(&self) -> f64 {
        LEAST_COST_SHARE * self.active_ns
    }

    /// How far this rank's trace is ahead of that of `other`. The common axis goes mostly by untraced times, whose
    /// clock drifts from the trace's. `None` if the two have no traced collective in common.
    fn lead_over(&self, other: &TracedLaunches) -> Option<i64> {
        median(self.ends.iter().filter_map(|(key, end)| Some(end.saturating_sub(*other.ends.get(key)?))))
    }

    /// How this rank waited for `peer` in the kernel `name`, if that is what sets their times apart.
    fn wait_for(&self, peer: &TracedLaunches, name: &str) -> Option<Evidence> {
        let (lead, clock_error_ns) =
            self.lead_over(peer).map_or((0, UNALIGNED_CLOCKS_ERROR_NS), |lead| (lead, ALIGNED_CLOCKS_ERROR_NS));
        let shifted =
            |it: &Launch| Launch { start: it.start.saturating_add(lead), end: it.end.saturating_add(lead), ..*it };
        let peers = Vec::from_iter(peer.launches(name).iter().map(shifted));
        let turns_ns = self.other_processes.max(peer.other_processes) as f64 * TURN_NS;
        let evidence = |pairs| Evidence::of(pairs, turns_ns, clock_error_ns);
        let likely = pairings(self.launches(name), &peers).map(evidence).filter(Evidence::shows_waiting);
        let likeliest = likely.max_by(|one, other| one.own_wait_ns.total_cmp(&other.own_wait_ns));
        likeliest.filter(|it| it.own_wait_ns >= self.least_wait_ns())
    }
}

fn total_ns(launches: &[Launch]) -> f64 {
    launches.iter().map(Launch::time_ns).sum()
}

/// The unknown kernel in which `ranks`, which are in the order of their ids, wait longest, if there is one.
pub fn find(ranks: &[TracedLaunches]) -> Option<WaitingKernel> {
    // For each kernel, and each rank that waits in it, the longest wait and the indices of the ranks that it waits for.
    let mut found = BTreeMap::<&str, BTreeMap<usize, (f64, Vec<usize>)>>::new();
    // For each kernel, all launches that waited, each for the peer that came last.
    let mut waits_for_the_last = BTreeMap::<&str, Vec<Wait>>::new();
    for (at, rank) in ranks.iter().enumerate() {
        for (name, _) in rank.by_name.iter().filter(|(_, (_, launches))| total_ns(launches) >= rank.least_wait_ns()) {
            let mut by_start = BTreeMap::new();
            for peer in (at.saturating_sub(NEIGHBOURS)..ranks.len().min(at + NEIGHBOURS + 1)).filter(|it| *it != at) {
                if let Some(evidence) = rank.wait_for(&ranks[peer], name) {
                    let (longest_ns, peers) = found.entry(name).or_default().entry(at).or_default();
                    *longest_ns = longest_ns.max(evidence.own_wait_ns);
                    peers.push(peer);
                    for wait in evidence.own_waits {
                        let for_the_last = by_start.entry(wait.launch.start).or_insert(wait);
                        for_the_last.peers_ns = for_the_last.peers_ns.min(wait.peers_ns);
                    }
                }
            }
            waits_for_the_last.entry(name).or_default().extend(by_start.into_values());
        }
    }
    found.retain(|name, _| has_a_floor(&waits_for_the_last[name]));
    let all_ns = |waits: &BTreeMap<usize, (f64, _)>| waits.values().map(|(wait_ns, _)| wait_ns).sum::<f64>();
    let (name, mut waits) = found.into_iter().max_by(|one, other| all_ns(&one.1).total_cmp(&all_ns(&other.1)))?;
    let longest_ns = waits.values().map(|(wait_ns, _)| *wait_ns).fold(0.0, f64::max);
    waits.retain(|_, (wait_ns, _)| *wait_ns > SUSPECT_SHARE_OF_THE_WORST * longest_ns);
    let mut awaited = Vec::from_iter(waits.values().flat_map(|(_, peers)| peers).filter(|it| !waits.contains_key(it)));
    awaited.sort_unstable();
    awaited.dedup();
    // The kernel's other instances, for other sizes or types, wait as well.
    let kernel = ranks[*waits.keys().next()?].by_name[name].0.clone();
    let times_ns = |rank: &TracedLaunches| {
        let instances = rank.by_name.values().filter(|(name, _)| name.short() == kernel.short());
        let all_ns: f64 = rank.by_name.values().map(|(_, launches)| total_ns(launches)).sum();
        (instances.map(|(_, launches)| total_ns(launches)).sum(), all_ns)
    };
    Some(WaitingKernel {
        waiting: waits.keys().map(|at| ranks[*at].rank).collect(),
        awaited: awaited.into_iter().map(|at| ranks[*at].rank).collect(),
        times_ns: ranks.iter().map(times_ns).collect(),
        name: kernel,
    })
}
