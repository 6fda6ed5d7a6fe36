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
//! Two compute kernels whose times add up to the same on all ranks also make the second end together. But that one
//! takes another time in each launch on the rank that comes last, where a kernel that waits always takes about its
//! shortest.
//!
//! Each rank is compared with those whose numbers are nearest, since the kernel may join only some ranks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::times::Sample;
use rangeshim_protocol::{KernelName, OperationKey};
use rangeshim_timeline::median;

use super::cover::Cover;
use super::joins;
use super::timed::{Activity, Timed};
use crate::job::RankId;
use crate::lateness::is_steady;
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

#[derive(Clone, Copy)]
struct Launch {
    start: i64,
    end: i64,
    blocks: u64,
    /// Whether a known communicating kernel ran for most of the time. A kernel that needs the SMs of that one ends only
    /// after it, and so seems to wait too.
    is_beside_communication: bool,
}

impl Launch {
    fn time_ns(&self) -> f64 {
        self.end.abs_diff(self.start) as f64
    }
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
            let launch = Launch {
                start: start.saturating_add(zero),
                end: end.saturating_add(zero),
                blocks: kernel.blocks,
                is_beside_communication: beside_ns > BESIDE_NCCL_SHARE * end.abs_diff(start) as f64,
            };
            // A trace holds each name once, so the name's address stands for it.
            by_address.entry(Arc::as_ptr(&kernel.name)).or_insert((kernel.name.clone(), Vec::new())).1.push(launch);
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
    /// clock drifts from the trace's.
    fn lead_over(&self, other: &TracedLaunches) -> i64 {
        median(self.ends.iter().filter_map(|(key, end)| Some(end.saturating_sub(*other.ends.get(key)?)))).unwrap_or(0)
    }

    /// How this rank waited for `peer` in the kernel `name`, if that is what sets their times apart.
    fn wait_for(&self, peer: &TracedLaunches, name: &str) -> Option<Evidence> {
        let lead = self.lead_over(peer);
        let shifted =
            |it: &Launch| Launch { start: it.start.saturating_add(lead), end: it.end.saturating_add(lead), ..*it };
        let peers = Vec::from_iter(peer.launches(name).iter().map(shifted));
        let turns_ns = self.other_processes.max(peer.other_processes) as f64 * TURN_NS;
        let evidence = |pairs| Evidence::of(pairs, turns_ns);
        let likely = pairings(self.launches(name), &peers).map(evidence).filter(Evidence::shows_waiting);
        let likeliest = likely.max_by(|one, other| one.own_wait_ns.total_cmp(&other.own_wait_ns));
        likeliest.filter(|it| it.own_wait_ns >= self.least_wait_ns())
    }
}

fn total_ns(launches: &[Launch]) -> f64 {
    launches.iter().map(Launch::time_ns).sum()
}

/// The likeliest ways to pair each of one rank's launches of a kernel with the same launch on a peer. Their traces may
/// begin at different launches, so the order is shifted until they end at about the same times.
fn pairings<'a>(own: &'a [Launch], peers: &'a [Launch]) -> impl Iterator<Item = Vec<(Launch, Launch)>> + 'a {
    let shift = |(at, launch): (usize, &Launch)| peers.partition_point(|it| it.end < launch.end) as isize - at as isize;
    let usual = median(own.iter().enumerate().map(shift)).unwrap_or(0);
    // A launch ends just before or just after its counterpart, which may itself be shorter than the clocks' error.
    (usual - 2..=usual + 1).map(move |shift| {
        let pair = |(at, launch): (usize, &Launch)| Some((*launch, *peers.get(at.checked_add_signed(shift)?)?));
        own.iter().enumerate().filter_map(pair).collect()
    })
}

/// A launch in which a rank seems to have waited for a peer.
#[derive(Clone, Copy)]
struct Wait {
    launch: Launch,
    /// How long the same launch took on the peer.
    peers_ns: f64,
    /// How long a shared GPU runs other processes between two turns of one.
    turns_ns: f64,
}

/// What the launches of one kernel on two ranks show.
#[derive(Default)]
struct Evidence {
    /// The differences between the two ranks' times, added up over the launches in which they differ markedly.
    difference_ns: f64,
    /// The part of that in launches where one rank waited for the other, and how many those are.
    wait_ns: f64,
    waits: usize,
    /// The part of `wait_ns` in which the first of the two ranks waited.
    own_wait_ns: f64,
    /// The launches that make up `own_wait_ns`.
    own_waits: Vec<Wait>,
    /// Whether the two ranks keep in step: most launches end nearer to their counterparts than to the next launches.
    are_in_step: bool,
}

impl Evidence {
    /// `turns_ns` is how long a shared GPU runs other processes between two turns of one.
    fn of(pairs: Vec<(Launch, Launch)>, turns_ns: f64) -> Evidence {
        let is_in_step = |two: &&[(Launch, Launch)]| {
            let [(own, peers), (next, _)] = [two[0], two[1]];
            own.end.abs_diff(peers.end) as f64
                <= next.end.abs_diff(own.end) as f64 / 2.0 + TURNS_BETWEEN_ENDS * turns_ns
        };
        let are_in_step = is_steady(pairs.windows(2).filter(is_in_step).count() as f64, pairs.windows(2).len() as f64);
        let mut evidence = Evidence { are_in_step, ..Evidence::default() };
        for (own, peers) in pairs {
            let is_own_longer = own.time_ns() > peers.time_ns();
            let (long, short) = if is_own_longer { (own, peers) } else { (peers, own) };
            let difference_ns = long.time_ns() - short.time_ns();
            if long.time_ns() < LEAST_WAITING_KERNEL_RATIO * short.time_ns()
                || difference_ns <= TURNS_IN_ONE_WAIT * turns_ns
            {
                continue;
            }
            evidence.difference_ns += difference_ns;
            if has_waited(long, short, turns_ns) {
                evidence.waits += 1;
                evidence.wait_ns += difference_ns;
                if is_own_longer {
                    evidence.own_wait_ns += difference_ns;
                    evidence.own_waits.push(Wait { launch: own, peers_ns: peers.time_ns(), turns_ns });
                }
            }
        }
        evidence
    }

    fn shows_waiting(&self) -> bool {
        self.waits >= FEWEST_WAITS_IN_A_KERNEL && is_steady(self.wait_ns, self.difference_ns) && self.are_in_step
    }
}

/// Whether the launch `long` began well before `short`, and lasted just until that had run.
fn has_waited(long: Launch, short: Launch, turns_ns: f64) -> bool {
    let head_start_ns = short.start.saturating_sub(long.start) as f64;
    long.blocks == short.blocks
        && !long.is_beside_communication
        && head_start_ns > TURNS_IN_ONE_WAIT * turns_ns
        && long.end.abs_diff(short.end) as f64 <= END_SLACK_SHARE * head_start_ns + TURNS_BETWEEN_ENDS * turns_ns
}

/// Whether the rank that came last took about the kernel's shortest time in most of `waits`, each of which is for that
/// rank. What it took beyond the shortest time with the same grid must be slight beside the wait.
fn has_a_floor(waits: &[Wait]) -> bool {
    let mut floors_ns = BTreeMap::new();
    for wait in waits {
        let floor_ns = floors_ns.entry(wait.launch.blocks).or_insert(wait.peers_ns);
        *floor_ns = wait.peers_ns.min(*floor_ns);
    }
    let wait_ns = |wait: &Wait| wait.launch.time_ns() - wait.peers_ns;
    let is_at_the_floor = |wait: &&Wait| {
        wait.peers_ns - floors_ns[&wait.launch.blocks]
            <= FLOOR_SLACK_SHARE * wait_ns(wait) + TURNS_BETWEEN_ENDS * wait.turns_ns
    };
    is_steady(waits.iter().filter(is_at_the_floor).map(wait_ns).sum(), waits.iter().map(wait_ns).sum())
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
