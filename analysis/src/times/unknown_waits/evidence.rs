//! Tells from the launches of one kernel on two ranks whether one rank waited in it for the other.
//!
//! Two compute kernels whose times add up to the same on all ranks also make the second end together. But that one
//! takes another time in each launch on the rank that comes last, where a kernel that waits always takes about its
//! shortest.
//!
//! A kernel that is far slower on one rank ends just before its peers' *next* launches, and so seems to have waited for
//! those. But a kernel cannot end before the launch that it waits for has run.

use std::collections::BTreeMap;

use rangeshim_timeline::median;

use crate::lateness::is_steady;
use crate::thresholds::*;

/// One launch of a kernel, on the time axis common to all ranks.
#[derive(Clone, Copy)]
pub struct Launch {
    pub start: i64,
    pub end: i64,
    pub blocks: u64,
    /// Whether a known communicating kernel ran for most of the time. A kernel that needs the SMs of that one ends only
    /// after it, and so seems to wait too.
    pub is_beside_communication: bool,
    /// The time from its end to the next launch of the same kernel on its rank. The last launch has the gap before it.
    pub gap_ns: i64,
}

impl Launch {
    pub fn time_ns(&self) -> f64 {
        self.end.abs_diff(self.start) as f64
    }
}

/// The likeliest ways to pair each of one rank's launches of a kernel with the same launch on a peer. Their traces may
/// begin at different launches, so the order is shifted until they end at about the same times.
pub fn pairings<'a>(own: &'a [Launch], peers: &'a [Launch]) -> impl Iterator<Item = Vec<(Launch, Launch)>> + 'a {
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
pub struct Wait {
    pub launch: Launch,
    /// How long the same launch took on the peer.
    pub peers_ns: f64,
    /// How long a shared GPU runs other processes between two turns of one.
    turns_ns: f64,
}

/// What the launches of one kernel on two ranks show.
#[derive(Default)]
pub struct Evidence {
    /// The differences between the two ranks' times, added up over the launches in which they differ markedly.
    difference_ns: f64,
    /// The part of that in launches where one rank waited for the other, and how many those are.
    wait_ns: f64,
    waits: usize,
    /// The part of `wait_ns` in which the first of the two ranks waited.
    pub own_wait_ns: f64,
    /// The launches that make up `own_wait_ns`.
    pub own_waits: Vec<Wait>,
    /// Whether the two ranks keep in step: most launches end nearer to their counterparts than to the next launches.
    are_in_step: bool,
}

impl Evidence {
    /// `turns_ns` is how long a shared GPU runs other processes between two turns of one, and `clock_error_ns` how far
    /// the two ranks' clocks may still differ.
    pub fn of(pairs: Vec<(Launch, Launch)>, turns_ns: f64, clock_error_ns: i64) -> Evidence {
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
            if has_waited(long, short, turns_ns) && !ran_afterwards(short, long, turns_ns, clock_error_ns) {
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

    pub fn shows_waiting(&self) -> bool {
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

/// Whether most of the launch `short` clearly ran after `long` had ended, which then cannot have waited for it.
fn ran_afterwards(short: Launch, long: Launch, turns_ns: f64, clock_error_ns: i64) -> bool {
    let later_ns = short.start.midpoint(short.end).saturating_sub(long.end) as f64;
    later_ns > COUNTERPART_GAP_SHARE * long.gap_ns as f64
        && later_ns > clock_error_ns as f64 + CLOCK_DRIFT_SHARE * long.time_ns()
        && later_ns > TURNS_BETWEEN_ENDS * turns_ns
}

/// Whether the rank that came last took about the kernel's shortest time in most of `waits`, each of which is for that
/// rank. What it took beyond the shortest time with the same grid must be slight beside the wait.
pub fn has_a_floor(waits: &[Wait]) -> bool {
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
