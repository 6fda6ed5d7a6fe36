//! Joins the times that different ranks have taken of one operation, and so splits each into waiting and transfer.
//!
//! A collective's kernel starts when its rank arrives, and ends on all ranks at about the same moment:
//!
//! ```text
//! rank 0   |......waiting......|==transfer==|    9 ms
//! rank 1                       |==transfer==|    3 ms
//! ```
//!
//! So the shortest time is the last rank's, and is the transfer alone. No clocks need to agree for this.

use rangeshim_protocol::times::{LaunchKind, NO_SEQUENCE, Sample};
use rangeshim_protocol::{Numbering, OperationKey};
use rustc_hash::FxHashMap;

use super::timed::Timed;
use crate::job::RankId;

/// The key under which all ranks' launches of one collective, or of one all-to-all made of sends and receives, are
/// found. `None` for other launches.
fn key_of(kind: &LaunchKind, sequence: u64) -> Option<OperationKey> {
    // A CUDA graph's replay is not one collective, and an all-to-all with no sequence number cannot be matched up.
    if kind.graph || sequence == NO_SEQUENCE {
        return None;
    }
    Some(OperationKey { numbering: Numbering::of_collective(kind.call.op, kind.comm_id)?, sequence })
}

/// The key that all ranks have for a collective, if it ends on all of them together, so that its shortest time is that
/// of the whole transfer. In a rooted collective or a send, one rank may finish before another has begun.
pub fn key_if_it_ends_together(kind: &LaunchKind, sequence: u64) -> Option<OperationKey> {
    if kind.call.op.waits_for_all() && !kind.mixed { key_of(kind, sequence) } else { None }
}

/// The times of one operation, combined over the ranks that have timed it.
#[derive(Clone, Copy)]
pub struct Joined {
    rank_count: u32,
    /// The rank with the shortest time, which is the one that arrived last, as an index into `Joins::ranks`.
    last_rank: u32,
    pub shortest_ns: u64,
    pub longest_ns: u64,
    /// The sum of the ranks' sizes, or `u64::MAX` if one is not known.
    bytes: u64,
}

impl Joined {
    const NOBODY: Joined = Joined { rank_count: 0, last_rank: 0, shortest_ns: u64::MAX, longest_ns: 0, bytes: 0 };

    /// Adds one rank's launch to the times that are combined over all ranks of one operation. `rank_place` is that
    /// rank's index among the ranks that were timed.
    fn add(&mut self, rank_place: u32, sample: &Sample) {
        // The operation ends on all ranks together, so the rank with the shortest time is the one that arrived last.
        if sample.time < self.shortest_ns {
            self.shortest_ns = sample.time;
            self.last_rank = rank_place;
        }
        self.longest_ns = self.longest_ns.max(sample.time);
        // An unknown size saturates the sum, and `u64::MAX` stands for "unknown".
        self.bytes = self.bytes.saturating_add(sample.size.unwrap_or(u64::MAX));
        self.rank_count += 1;
    }

    /// The mean size over the ranks. Their sizes can differ in an all-to-all made of sends and receives.
    pub fn size(&self) -> Option<u64> {
        (self.bytes != u64::MAX).then(|| self.bytes / u64::from(self.rank_count))
    }
}

/// How long one rank's launch waited for its peers, and made them wait.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    /// How long the launch waited for its peers.
    pub own_ns: u64,
    /// The longest that one of the peers waited for this launch.
    pub caused_ns: u64,
}

/// The sender's and the receiver's launches of one point-to-point transfer.
struct JoinedTransfer {
    joined: Joined,
    ends: [LaunchEnd; 2],
    /// Whether both launches ended at about the same time, so that the shorter one began late. Otherwise it ended
    /// early, or that cannot be told.
    ended_together: bool,
}

#[derive(Clone, Copy)]
struct LaunchEnd {
    /// The launch's rank, as an index into `Joins::ranks`.
    rank_place: u32,
    /// When the launch ended, by its rank's own clock.
    time: i64,
}

/// Operations with neighbouring sequence numbers are stored together, in a page of this many. With a hash entry for
/// each, a long run would miss the processor's cache at every operation.
const PAGE: usize = 32;

/// The key of the first operation in the page of `key`, and the place of `key` in that page.
fn page_of(key: OperationKey) -> (OperationKey, usize) {
    let at = key.sequence % PAGE as u64;
    (OperationKey { sequence: key.sequence - at, ..key }, at as usize)
}

#[derive(Default)]
pub struct Joins {
    collectives: FxHashMap<OperationKey, Box<[Joined; PAGE]>>,
    transfers: FxHashMap<OperationKey, JoinedTransfer>,
    /// The ranks, in the order in which they were added.
    ranks: Vec<RankId>,
}

impl Joins {
    /// Files each timed launch of one rank under its collective, or under its sends and receives, with the other ranks'
    /// launches of the same.
    pub fn add(&mut self, timed: &Timed) {
        let rank_place = self.ranks.len() as u32;
        self.ranks.push(timed.rank);
        for sample in &timed.samples {
            let kind = timed.kind_of(sample);
            // Collectives with neighbouring sequence numbers are stored together in a page, which saves cache misses.
            if let Some((page, at)) = key_of(kind, sample.sequence).map(page_of) {
                let page = self.collectives.entry(page).or_insert_with(|| Box::new([Joined::NOBODY; PAGE]));
                page[at].add(rank_place, sample);
            }
            if kind.graph {
                continue;
            }
            for ends in sample.transfers() {
                let end = LaunchEnd { rank_place, time: sample.end() };
                // `ends` is to hold the end times of the sender's and the receiver's kernels, in either order. The
                // first of the two ranks to be added fills both entries, and the second overwrites `ends[1]` below.
                let first = JoinedTransfer { joined: Joined::NOBODY, ends: [end; 2], ended_together: false };
                let transfer = self.transfers.entry(ends.key(kind.comm_id)).or_insert(first);
                transfer.joined.add(rank_place, sample);
                transfer.ends[1] = end;
            }
        }
    }

    /// Works out for each send and its receive whether both kernels ended at about the same time. If so, the shorter
    /// kernel is short because its rank came late, and not because it finished early, as a buffered send does. `zeros`
    /// holds, for each rank in the order added, the offset that puts its times on the axis common to all ranks.
    pub fn align(&mut self, zeros: &[i64]) {
        for JoinedTransfer { joined, ends, ended_together } in self.transfers.values_mut() {
            let [one, other] = ends.map(|end| end.time.saturating_add(zeros[end.rank_place as usize]));
            // A send and its receive have ended together if the gap between their ends is under a quarter of the
            // difference between their durations.
            *ended_together = one.abs_diff(other) < (joined.longest_ns - joined.shortest_ns) / 4;
        }
    }

    /// The rank that arrived last at an operation.
    pub fn last_rank(&self, joined: &Joined) -> RankId {
        self.ranks[joined.last_rank as usize]
    }

    /// All ranks' times of the operation `key`, if every member has timed it. Fewer will not do, since a missing member
    /// may be the late one.
    fn of_all_members(&self, kind: &LaunchKind, key: OperationKey) -> Option<Joined> {
        let (page, at) = page_of(key);
        let joined = self.collectives.get(&page)?[at];
        (joined.rank_count == kind.call.nranks.max(1)).then_some(joined)
    }

    /// All ranks' times of the collective that a launch is part of, if the shortest is known to be that of the whole
    /// transfer.
    pub fn exact(&self, kind: &LaunchKind, sequence: u64) -> Option<Joined> {
        self.of_all_members(kind, key_if_it_ends_together(kind, sequence)?)
    }

    /// How long a launch waited and made others wait, if all its peers were timed.
    pub fn waiting(&self, kind: &LaunchKind, sample: &Sample) -> Option<Waiting> {
        let Some(key) = key_of(kind, sample.sequence) else { return self.waiting_in_transfers(kind, sample) };
        let joined = self.of_all_members(kind, key)?;
        Some(Waiting::of(sample, joined.shortest_ns, joined.longest_ns))
    }

    /// How long `sample`, one kernel of sends and receives, waited for its peers and made them wait. `None` if it has
    /// no send or receive, or if a peer has not timed its end of one.
    ///
    /// Waiting is the kernel's time less the time of moving data. One transfer is taken to last as long as the shorter
    /// of the sender's and the receiver's kernels, and the kernel to move data for as long as its slowest transfer.
    /// That can be too long, since a peer's kernel may also wait for a third rank. So any transfer whose two kernels
    /// ended together sets an upper limit: all data had moved that soon after the later of the two began.
    fn waiting_in_transfers(&self, kind: &LaunchKind, sample: &Sample) -> Option<Waiting> {
        if sample.transfers().is_empty() {
            return None;
        }
        let mut slowest_ns = 0;
        let mut at_most_ns = u64::MAX;
        let mut longest_ns = 0;
        for ends in sample.transfers() {
            let transfer = self.transfers.get(&ends.key(kind.comm_id)).filter(|it| it.joined.rank_count == 2)?;
            slowest_ns = slowest_ns.max(transfer.joined.shortest_ns);
            longest_ns = longest_ns.max(transfer.joined.longest_ns);
            if transfer.ended_together {
                at_most_ns = at_most_ns.min(transfer.joined.shortest_ns);
            }
        }
        Some(Waiting::of(sample, slowest_ns.min(at_most_ns), longest_ns))
    }
}

impl Waiting {
    /// The waiting of the launch `sample`, given that its transfer took `transfer_ns` and that the longest launch of
    /// the operation on any rank took `longest_ns`.
    fn of(sample: &Sample, transfer_ns: u64, longest_ns: u64) -> Waiting {
        Waiting { own_ns: sample.time.saturating_sub(transfer_ns), caused_ns: longest_ns.saturating_sub(sample.time) }
    }
}
