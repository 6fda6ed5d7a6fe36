//! Turns a rank's calls into operations. Each call is one operation, except in an *exchange*: a group of sends and
//! receives that covers a whole communicator, as PyTorch's uneven all-to-all does. Those calls are one operation
//! together. So are those of an all-to-all that leaves out empty transfers, which `routing` finds.
//!
//! On a communicator of two ranks, with brackets for NCCL groups:
//!
//! ```text
//! calls        allreduce   [ send 0, recv 0, send 1, recv 1 ]   [ send 1, recv 1 ]
//! operations   allreduce   alltoallv                            send, recv
//! ```

use rangeshim_protocol::journal::{Recent, Snapshot, TextId};
use rangeshim_protocol::{Call, Dtype, Exchange, Op};

use super::routing::{Place, RoutedPlaces};
use super::thresholds::SCALAR_BYTES;

/// One NCCL call of a rank, or one of its exchanges: a group of sends and receives that makes an all-to-all.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub call: Call,
    /// What the operation is, apart from its size. Only operations of equal kinds can count as the same recurring work.
    pub kind: OperationKind,
    /// The number of the operation's first call, among all the calls that the rank has made.
    pub number: u64,
    /// When the operation was made, in nanoseconds.
    pub time: u64,
    /// Whether this is an all-to-all of grouped sends and receives that differ in size, so that its total size differs
    /// between ranks.
    pub is_uneven: bool,
    /// Whether this is a routed exchange: an all-to-all whose peers change from call to call, because it leaves out
    /// empty transfers.
    pub is_routed: bool,
    /// Whether this routed exchange has left out a peer, so that the selector `op=alltoallv` does not count it.
    pub omits_peers: bool,
    /// Whether this operation is in the same NCCL group as the operation before it.
    pub joins_group: bool,
    /// The id, in the rank's journal, of the place in the job's code that made the call.
    pub site: Option<TextId>,
    /// The id, in the rank's journal, of the call's layer.
    pub layer: Option<TextId>,
    /// The id, in the rank's journal, of the algorithm, protocol and number of channels that NCCL chose for the call.
    pub choice: Option<TextId>,
}

/// What two NCCL operations must have in common, apart from their sizes, to count as the same recurring work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationKind {
    pub op: Op,
    dtype: Option<Dtype>,
    nranks: u32,
    peer: Option<u32>,
    /// A number that stands for the communicator, and for anything else by which the caller wants operations kept
    /// apart.
    class: u32,
}

impl Operation {
    /// Makes an operation of `call`, outside any NCCL group. `class` stands for its communicator: operations of
    /// different classes never count as the same recurring work.
    pub fn new(call: Call, class: u32, number: u64, time: u64) -> Operation {
        let kind = OperationKind { op: call.op, dtype: call.dtype, nranks: call.nranks, peer: call.peer, class };
        Operation {
            call,
            kind,
            number,
            time,
            is_uneven: false,
            is_routed: false,
            omits_peers: false,
            joins_group: false,
            site: None,
            layer: None,
            choice: None,
        }
    }

    /// Makes an operation of `call`, with the communicator, number, time, call site, layer and NCCL algorithm of the
    /// journal's `entry`.
    fn from_entry(entry: &Recent, call: Call) -> Operation {
        let plain = Operation::new(call, entry.details.lane.into(), entry.number, entry.details.time);
        Operation { site: entry.details.site, layer: entry.details.layer, choice: entry.choice, ..plain }
    }

    /// Whether this is a reduction of a few bytes: a loss, a norm, a flag or a barrier.
    pub fn reduces_scalars(&self) -> bool {
        reduces_scalars(&self.call)
    }

    /// Whether each rank's share of this operation is only a few bytes, such as a flag or some timings.
    pub fn moves_scalars(&self) -> bool {
        self.call.size.is_some_and(|size| size / u64::from(self.call.nranks.max(1)) <= SCALAR_BYTES)
    }

    /// Whether this is a reduction of more than a few bytes, such as gradients or activations.
    pub fn reduces_tensors(&self) -> bool {
        self.call.op.reduces() && !self.reduces_scalars()
    }
}

/// Whether `call` is a reduction of a few bytes: a loss, a norm, a flag or a barrier.
pub fn reduces_scalars(call: &Call) -> bool {
    call.op.reduces() && call.size.is_some_and(|size| size <= SCALAR_BYTES)
}

/// Turns `calls` into operations, by joining the sends and receives of each all-to-all exchange into one. The calls
/// must be consecutive calls of the rank that wrote `journal`. Groups from the `routed` places are exchanges whichever
/// peers they have.
pub(crate) fn of(calls: &[Recent], journal: &Snapshot, routed: &RoutedPlaces) -> Vec<Operation> {
    let mut operations = Vec::with_capacity(calls.len());
    for group in calls.chunk_by(Recent::is_grouped_with) {
        match group {
            [lone] if !lone.call.op.is_point_to_point() => operations.push(Operation::from_entry(lone, lone.call)),
            _ => add_group(group, journal, routed, &mut operations),
        }
    }
    operations
}

/// Whether the sends and receives of one NCCL group on the communicator `comm` have turned out to make an all-to-all.
struct GroupTransfers {
    comm: u32,
    are_exchange: bool,
}

/// Appends the calls of one NCCL `group` to `operations`. Sends and receives that make an all-to-all exchange on a
/// communicator become a single operation, in the place of the first of them.
fn add_group(group: &[Recent], journal: &Snapshot, routed: &RoutedPlaces, operations: &mut Vec<Operation>) {
    let group_start = operations.len();
    // In an NCCL group, the sends and receives on one communicator may together make an all-to-all, which becomes a
    // single operation. That is decided at the first of them, and is remembered here for each communicator, so that the
    // all-to-all's other sends and receives are not added again.
    let mut examined_comms = Vec::<GroupTransfers>::new();
    for entry in group {
        let comm = entry.call.comm;
        let alone = Operation::from_entry(entry, entry.call);
        if !entry.call.op.is_point_to_point() {
            operations.push(alone);
        } else if let Some(transfers) = examined_comms.iter().find(|transfers| transfers.comm == comm) {
            if !transfers.are_exchange {
                operations.push(alone);
            }
        } else {
            let exchange = journal.exchange_in(group, comm);
            let place = routed.routed_place(group, comm);
            examined_comms.push(GroupTransfers { comm, are_exchange: exchange.is_some() || place.is_some() });
            operations.push(match (place, exchange) {
                (Some(place), _) => routed_exchange(group, entry, place, exchange),
                (None, Some(it)) => Operation { is_uneven: it.is_uneven, ..Operation::from_entry(entry, it.call) },
                (None, None) => alone,
            });
        }
    }
    // `joins_group` says that an operation is in the same NCCL group as the one before it.
    for later in &mut operations[group_start + 1..] {
        later.joins_group = true;
    }
}

/// The routed exchange that `group` makes at `place`. `first` is its first transfer, and `whole` is set if the
/// transfers happen to cover every member.
fn routed_exchange(group: &[Recent], first: &Recent, place: Place, whole: Option<Exchange>) -> Operation {
    let transfers =
        group.iter().map(|it| &it.call).filter(|it| it.comm == first.call.comm && it.op.is_point_to_point());
    let call = whole.map_or_else(|| Exchange::call_of(&first.call, transfers), |whole| whole.call);
    let plain = Operation::from_entry(first, call);
    Operation { is_uneven: true, is_routed: true, omits_peers: whole.is_none(), site: place.site, ..plain }
}
