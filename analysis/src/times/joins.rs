//! Joins the times that different ranks have taken of one operation.
//!
//! A collective's kernel starts when its rank arrives, and ends on all ranks at about the same moment.
//! So the shortest time is the last rank's, and is the transfer alone; the rest of the others' is waiting.

use rangeshim_protocol::Op;
use rangeshim_protocol::times::{LaunchKind, NO_SEQUENCE, Sample, TransferEnds};
use rustc_hash::FxHashMap;

use super::timed::Timed;

/// The same on all members: the communicator, whether it is an exchange, and the sequence number.
pub type OperationId = (u64, bool, u64);

fn id_of(kind: &LaunchKind, sequence: u64) -> Option<OperationId> {
    let is_joinable = kind.call.op.is_collective() && !kind.graph && sequence != NO_SEQUENCE;
    is_joinable.then_some((kind.comm_id, kind.call.op == Op::AllToAllV, sequence))
}

/// `None` unless the launch ends on all members together, so that its shortest time is that of the whole transfer. In a
/// rooted operation or a send, a rank may finish before another has begun.
pub fn exact_id_of(kind: &LaunchKind, sequence: u64) -> Option<OperationId> {
    id_of(kind, sequence).filter(|_| kind.call.op.waits_for_all() && !kind.mixed)
}

/// One operation, over the ranks that timed it.
#[derive(Clone, Copy)]
pub struct Joined {
    ranks: u32,
    /// The shortest time, and whose it is.
    pub last_rank: u32,
    pub shortest: u64,
    pub longest: u64,
    /// Of all those ranks together; the greatest number if a size is not known.
    bytes: u64,
}

impl Joined {
    const NOBODY: Joined = Joined { ranks: 0, last_rank: 0, shortest: u64::MAX, longest: 0, bytes: 0 };

    fn add(&mut self, rank: u32, sample: &Sample) {
        (self.shortest, self.last_rank) = (self.shortest, self.last_rank).min((sample.time, rank));
        self.longest = self.longest.max(sample.time);
        self.bytes = self.bytes.saturating_add(sample.size.unwrap_or(u64::MAX));
        self.ranks += 1;
    }

    /// The mean over the ranks, whose sizes differ in an exchange.
    pub fn size(&self) -> Option<u64> {
        (self.bytes != u64::MAX).then(|| self.bytes / u64::from(self.ranks))
    }
}

/// How one rank's launch stood to its peers'.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    /// For how long it waited for them, and the longest that one of them waited for it.
    pub own_ns: u64,
    pub caused_ns: u64,
}

/// The launches at the two ends of a send.
struct Pair {
    joined: Joined,
    /// For each, the place of its rank among those that were added, and when it ended by that rank's clock.
    ends: [(usize, i64); 2],
    /// Whether the shorter one began late. Otherwise it ended early, or that cannot be told.
    ended_together: bool,
}

const PAGE: usize = 32;

/// The page that an operation lies in, and its place there.
fn place_of((comm, is_exchange, sequence): OperationId) -> (OperationId, usize) {
    let at = sequence % PAGE as u64;
    ((comm, is_exchange, sequence - at), at as usize)
}

#[derive(Default)]
pub struct Joins {
    /// By the id of a page's first operation. Neighbours lie together, or a long run would miss the cache at each one.
    collectives: FxHashMap<OperationId, Box<[Joined; PAGE]>>,
    transfers: FxHashMap<(u64, TransferEnds), Pair>,
    ranks_added: usize,
}

impl Joins {
    pub fn add(&mut self, timed: &Timed) {
        for sample in &timed.samples {
            let (kind, rank) = (timed.kind_of(sample), timed.header.rank);
            if let Some((page, at)) = id_of(kind, sample.sequence).map(place_of) {
                self.collectives.entry(page).or_insert_with(|| Box::new([Joined::NOBODY; PAGE]))[at].add(rank, sample);
            }
            for transfer in sample.transfers().iter().filter(|_| !kind.graph) {
                let end = (self.ranks_added, sample.end());
                let first = Pair { joined: Joined::NOBODY, ends: [end; 2], ended_together: false };
                let pair = self.transfers.entry((kind.comm_id, *transfer)).or_insert(first);
                pair.joined.add(rank, sample);
                pair.ends[1] = end;
            }
        }
        self.ranks_added += 1;
    }

    /// `zeros` are where the ranks' times begin on a common axis, in the order in which those were added.
    pub fn align(&mut self, zeros: &[i64]) {
        for Pair { joined, ends, ended_together } in self.transfers.values_mut() {
            let [one, other] = ends.map(|(place, end)| end.saturating_add(zeros[place]));
            *ended_together = one.abs_diff(other) < (joined.longest - joined.shortest) / 4;
        }
    }

    /// `None` unless every member has timed it: the one that is missing may be the late one.
    fn of_all(&self, kind: &LaunchKind, id: OperationId) -> Option<Joined> {
        let (page, at) = place_of(id);
        Some(self.collectives.get(&page)?[at]).filter(|joined| joined.ranks == kind.call.nranks.max(1))
    }

    /// Only where its shortest time is that of the whole transfer.
    pub fn exact(&self, kind: &LaunchKind, sequence: u64) -> Option<Joined> {
        self.of_all(kind, exact_id_of(kind, sequence)?)
    }

    /// For any launch whose peers were all timed.
    pub fn waiting(&self, kind: &LaunchKind, sample: &Sample) -> Option<Waiting> {
        let (transfer, longest) = match id_of(kind, sample.sequence) {
            Some(id) => self.of_all(kind, id).map(|joined| (joined.shortest, joined.longest))?,
            None if sample.transfers().is_empty() => return None,
            None => self.of_transfers(kind, sample)?,
        };
        Some(Waiting { own_ns: sample.time.saturating_sub(transfer), caused_ns: longest.saturating_sub(sample.time) })
    }

    /// The transfer of a launch with sends and receives, and the longest launch of its peers.
    ///
    /// It lasts as long as the slowest of them. But a peer's time may itself be waiting for a third rank, so the transfer
    /// is never more than the time of a peer that came late and ended with this launch.
    fn of_transfers(&self, kind: &LaunchKind, sample: &Sample) -> Option<(u64, u64)> {
        let (mut slowest, mut at_most, mut longest) = (0, u64::MAX, 0);
        for transfer in sample.transfers() {
            let Pair { joined, ended_together, .. } =
                self.transfers.get(&(kind.comm_id, *transfer)).filter(|pair| pair.joined.ranks == 2)?;
            (slowest, longest) = (slowest.max(joined.shortest), longest.max(joined.longest));
            if *ended_together {
                at_most = at_most.min(joined.shortest);
            }
        }
        Some((slowest.min(at_most), longest))
    }
}
