//! A rank's calls as operations: each call is one, except that the sends and receives of an exchange are one together.

use rangeshim_protocol::journal::{Recent, Snapshot, TextId};
use rangeshim_protocol::{Call, Dtype, Op};

/// A reduction of no more bytes is of a loss, a norm or a flag, or is a barrier.
const SCALAR_BYTES: u64 = 64;

/// One rank's part in an operation.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub call: Call,
    /// Equal for operations that can be in one series.
    pub kind: OperationKind,
    /// The number of its first call on the rank.
    pub number: u64,
    /// When it was made, in nanoseconds.
    pub time: u64,
    /// Whether it is an exchange whose shares differ, so that its size differs between ranks.
    pub is_uneven: bool,
    /// Whether it is in one NCCL group with the one before.
    pub joins_group: bool,
    pub site: Option<TextId>,
    pub choice: Option<TextId>,
}

/// All that tells an operation from another, but its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationKind {
    pub op: Op,
    dtype: Option<Dtype>,
    nranks: u32,
    peer: Option<u32>,
    /// Stands for the communicator, and for whatever else must be the same.
    class: u32,
}

impl Operation {
    /// Operations with another `class` are never in one series.
    pub fn new(call: Call, class: u32, number: u64, time: u64) -> Operation {
        let kind = OperationKind { op: call.op, dtype: call.dtype, nranks: call.nranks, peer: call.peer, class };
        Operation { call, kind, number, time, is_uneven: false, joins_group: false, site: None, choice: None }
    }

    /// `call`, made where and when `recent` was.
    fn at(recent: &Recent, call: Call) -> Operation {
        let plain = Operation::new(call, recent.details.lane.into(), recent.number, recent.details.time);
        Operation { site: recent.details.site, choice: recent.choice, ..plain }
    }

    pub fn reduces_scalars(&self) -> bool {
        reduces_scalars(&self.call)
    }

    /// Whether each rank gives no more than a flag or a few timings.
    pub fn moves_scalars(&self) -> bool {
        self.call.size.is_some_and(|size| size / u64::from(self.call.nranks.max(1)) <= SCALAR_BYTES)
    }

    pub fn reduces_tensors(&self) -> bool {
        self.call.op.reduces() && !self.reduces_scalars()
    }
}

pub fn reduces_scalars(call: &Call) -> bool {
    call.op.reduces() && call.size.is_some_and(|size| size <= SCALAR_BYTES)
}

/// `calls` are some of those that the rank of `journal` has made, with no gap.
pub fn of(calls: &[Recent], journal: &Snapshot) -> Vec<Operation> {
    let mut operations = Vec::with_capacity(calls.len());
    // The communicators of the group at hand, and whether their transfers are an exchange.
    let mut comms = Vec::<(u32, bool)>::new();
    for group in calls.chunk_by(Recent::is_grouped_with) {
        comms.clear();
        let first = operations.len();
        for recent in group {
            let comm = recent.call.comm;
            if recent.call.op.is_point_to_point() && group.len() > 1 && !comms.iter().any(|(known, _)| *known == comm) {
                let exchange = journal.exchange_in(group, comm);
                comms.push((comm, exchange.is_some()));
                operations
                    .extend(exchange.map(|it| Operation { is_uneven: it.is_uneven, ..Operation::at(recent, it.call) }));
            }
            if !(recent.call.op.is_point_to_point() && comms.contains(&(comm, true))) {
                operations.push(Operation::at(recent, recent.call));
            }
        }
        for later in &mut operations[first + 1..] {
            later.joins_group = true;
        }
    }
    operations
}
