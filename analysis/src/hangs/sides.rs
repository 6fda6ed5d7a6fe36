//! Works out which ranks take part in each simulated operation, and how far back each rank's journal shows its calls.

use std::collections::HashMap;

use rangeshim_protocol::journal::{Communicator, Recent, Snapshot};
use rangeshim_protocol::{Numbering, Op, OperationKey};

use super::component::Component;

/// The key that all ranks have for the collective or transfer that the call `recent` is part of. `None` for a one-sided
/// call.
pub fn operation_of(journal: &Snapshot, recent: &Recent) -> Option<OperationKey> {
    let comm = journal.comm(recent.call.comm)?;
    Some(OperationKey { numbering: Numbering::of(&recent.call, comm.id, comm.rank)?, sequence: recent.sequence })
}

/// One rank's part in a sequence of operations, such as a communicator's collectives or the sends from one rank to
/// another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Side {
    /// The sequence number of the first operation at which the simulation waits for this rank. Its earlier calls are no
    /// longer in its journal, and count as made.
    pub first_needed: u64,
    pub member: usize,
}

/// A rank's record of one communicator.
#[derive(Clone, Copy)]
struct Seat<'a> {
    member: usize,
    comm: &'a Communicator,
}

impl Seat<'_> {
    /// Whether the rank knows its own rank number in the communicator. It does not if the communicator came from a
    /// split and the rank has never used it.
    fn is_placed(&self) -> bool {
        self.comm.nranks != 0
    }
}

pub struct Sides<'a> {
    component: &'a Component<'a>,
    /// The ranks' records of each communicator, by its id. Those that know their rank number in it come first, in that
    /// order.
    seats: HashMap<u64, Vec<Seat<'a>>>,
    /// The sequence number of the oldest call that a journal still has, by the rank, the sequence of operations that
    /// the call is in, and whether the call is a receive.
    oldest: HashMap<(usize, Numbering, bool), u64>,
    /// A cache of the participants that [`Sides::of`] has looked up so far.
    known: HashMap<Numbering, Vec<Side>>,
}

impl<'a> Sides<'a> {
    /// Builds the two indexes that tell which ranks of `component` an operation needs:
    ///
    /// - `seats`: by communicator id, each member's record of it. Members that know their rank in it (`is_placed`) come
    ///   first, in the order of those ranks.
    /// - `oldest`: the first sequence number that a rank's journal still holds, for each sequence of operations
    ///   (`numbering`), such as a communicator's collectives. A journal keeps only the latest calls.
    pub fn new(component: &'a Component<'a>) -> Sides<'a> {
        let mut seats = HashMap::<_, Vec<_>>::new();
        let mut oldest = HashMap::new();
        for (member, rank) in component.ranks.iter().enumerate() {
            for comm in rank.journal.all_comms() {
                seats.entry(comm.id).or_default().push(Seat { member, comm });
            }
            for recent in &rank.journal.recent {
                if let Some(key) = operation_of(&rank.journal, recent) {
                    // Keep the sequence number of the rank's oldest recorded call for each communicator's collectives,
                    // and for each sender and receiver pair. Sends and receives are kept apart, since a send and its
                    // receive have the same `numbering`.
                    oldest.entry((member, key.numbering, recent.call.op == Op::Recv)).or_insert(key.sequence);
                }
            }
        }
        // Under `NCCL_COMM_ID` different communicators have one id, and nothing tells whose calls belong together. So
        // an id under which two ranks have the same rank number is dropped.
        seats.retain(|_, seats| {
            seats.sort_by_key(|seat| (!seat.is_placed(), seat.comm.rank));
            !seats.windows(2).any(|pair| pair[1].is_placed() && pair[0].comm.rank == pair[1].comm.rank)
        });
        Sides { component, seats, oldest, known: HashMap::new() }
    }

    /// The ranks that must start the operation `key` before it can end.
    pub fn of(&mut self, key: OperationKey) -> &[Side] {
        // All collectives of one communicator have the same participants, and so do all sends from one rank to another.
        // So participants are looked up once for each such sequence (`numbering`), and cached.
        if !self.known.contains_key(&key.numbering) {
            let mut sides = self.find(key.numbering);
            sides.sort_unstable();
            self.known.insert(key.numbering, sides);
        }
        let sides = &self.known[&key.numbering];
        // Leave out the ranks whose journals no longer reach back to this operation: their calls are assumed to have
        // been made. `sides` is sorted by `first_needed`, the first sequence number at which a rank is waited for.
        &sides[..sides.partition_point(|side| side.first_needed <= key.sequence)]
    }

    /// The ranks that take part in the sequence of operations `numbering`. For a communicator's collectives they are
    /// its members. For sends they are the sender and the receiver, each of which is left out if it is not known.
    ///
    /// A journal keeps only the latest calls. So the simulation waits for a rank only from the oldest call of this
    /// sequence that its journal still holds. If the journal holds none, it waits from the rank's next call on.
    fn find(&self, numbering: Numbering) -> Vec<Side> {
        let seats = self.seats.get(&numbering.comm()).map_or(&[][..], Vec::as_slice);
        let Numbering::Transfers { from, to, .. } = numbering else {
            let side = |seat: &Seat| {
                // Look up the sequence number of the oldest collective on this communicator that the rank's journal
                // still holds. `false` in the key means "not a receive".
                let oldest = self.oldest.get(&(seat.member, numbering, false)).copied();
                Side { first_needed: oldest.unwrap_or(seat.comm.collectives), member: seat.member }
            };
            return seats.iter().map(side).collect();
        };
        let side = |op: Op, own_rank_in_comm: u32, peer_rank_in_comm: u32| {
            let Seat { member, comm } = seat_at(seats, own_rank_in_comm)?;
            let oldest = self.oldest.get(&(member, numbering, op == Op::Recv)).copied();
            let made = || transfers_made(&self.component.ranks[member].journal, op, comm.index, peer_rank_in_comm);
            Some(Side { first_needed: oldest.or_else(made)?, member })
        };
        side(Op::Send, from, to).into_iter().chain(side(Op::Recv, to, from)).collect()
    }
}

/// Finds the member of a communicator whose rank in it is `place`. `seats` holds each member's record of the
/// communicator: first those that know their rank (`placed`), sorted by it, and then the `unplaced`, which got the
/// communicator from a split and have never used it.
///
/// If no placed member has that rank, it is inferred where possible, and otherwise the result is `None`.
fn seat_at<'a>(seats: &[Seat<'a>], place: u32) -> Option<Seat<'a>> {
    let (placed, unplaced) = seats.split_at(seats.partition_point(Seat::is_placed));
    if let Ok(at) = placed.binary_search_by_key(&place, |seat| seat.comm.rank) {
        return Some(placed[at]);
    }
    // No member has recorded that it has the rank `place` in this communicator. Inferring that member by elimination
    // needs a record from every member, so give up if one is missing.
    if seats.len() != placed.first()?.comm.nranks as usize {
        return None;
    }
    // If just one member does not know its rank in the communicator, it must have the one rank that is left.
    if let [only] = unplaced {
        return Some(*only);
    }
    // Several members have not recorded their rank in the communicator. Guess that its members are in the order of
    // their global ranks. The guess is used only if it matches every member that has recorded its rank.
    let mut by_number = seats.to_vec();
    by_number.sort_by_key(|seat| seat.member);
    let is_in_order = (0..).zip(&by_number).all(|(at, seat)| !seat.is_placed() || seat.comm.rank == at);
    if is_in_order { by_number.get(place as usize).copied() } else { None }
}

/// How many sends or receives a rank has made with `peer`, unless its journal has had no room to count some calls.
fn transfers_made(journal: &Snapshot, op: Op, comm: u32, peer: u32) -> Option<u64> {
    let own = journal.tallies.iter().filter(|it| (it.call.op, it.call.comm, it.call.peer) == (op, comm, Some(peer)));
    (journal.untallied == 0).then(|| own.fold(0, |sum: u64, tally| sum.saturating_add(tally.calls)))
}
