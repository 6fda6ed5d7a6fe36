//! Joins the times that the members of a communicator have taken of one operation.
//!
//! A collective's kernel starts when its rank arrives, and ends on all ranks at about the same moment.
//! So the shortest time is the last rank's, and is the transfer alone; the rest of the others' is waiting.

use std::collections::HashMap;
use std::path::PathBuf;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::{self, Kind, NO_SEQUENCE, Sample};

/// The same on all members: the communicator, whether it is an exchange, and the sequence number.
pub type OperationId = (u64, bool, u64);

/// `None` unless the times of the launch on different ranks tell who came last. In a rooted operation or a send, a
/// rank may finish before another has begun.
pub fn id_of(kind: &Kind, sequence: u64) -> Option<OperationId> {
    let is_joinable = kind.call.op.waits_for_all() && !kind.mixed && !kind.graph && sequence != NO_SEQUENCE;
    is_joinable.then_some((kind.comm_id, kind.call.op == Op::AllToAllV, sequence))
}

/// One operation, over the ranks that timed it.
#[derive(Clone, Copy)]
pub struct Joined {
    ranks: u32,
    /// The shortest time, and whose it is.
    pub shortest: (u64, u32),
    pub longest: u64,
    /// Of all those ranks together.
    bytes: Option<u128>,
}

impl Joined {
    /// The mean over the ranks, whose sizes differ in an exchange.
    pub fn size(&self) -> Option<u64> {
        self.bytes.map(|bytes| (bytes / u128::from(self.ranks)) as u64)
    }
}

#[derive(Default)]
pub struct Joins(HashMap<OperationId, Joined>);

impl Joins {
    pub fn of(files: &[PathBuf]) -> Joins {
        let mut joins = Joins::default();
        for file in files {
            _ = times::read(file, |header, kinds, sample| joins.add(header.rank, &kinds[sample.0 as usize], sample));
        }
        joins
    }

    pub fn add(&mut self, rank: u32, kind: &Kind, Sample(_, sequence, _, time, size): Sample) {
        let Some(id) = id_of(kind, sequence) else { return };
        let known = self.0.entry(id).or_insert(Joined { ranks: 0, shortest: (time, rank), longest: 0, bytes: Some(0) });
        *known = Joined {
            ranks: known.ranks + 1,
            shortest: known.shortest.min((time, rank)),
            longest: known.longest.max(time),
            bytes: known.bytes.zip(size).map(|(bytes, size)| bytes + u128::from(size)),
        };
    }

    /// `None` unless every member has timed it: the one that is missing may be the late one.
    pub fn get(&self, kind: &Kind, sequence: u64) -> Option<Joined> {
        self.0.get(&id_of(kind, sequence)?).copied().filter(|joined| joined.ranks == kind.call.nranks)
    }

    pub fn transfer_ns(&self, kind: &Kind, sequence: u64) -> Option<u64> {
        self.get(kind, sequence).map(|joined| joined.shortest.0)
    }
}
