//! Plays the calls of a world's ranks against each other, as their GPUs would run them, until nothing more can end.
//!
//! A launch is one call or one group. It starts when the launches before it on its streams and communicators have
//! ended, and it ends when all its operations have. An operation ends when all its members have started it, and agree.
//! Whatever the journals do not show, such as a call older than the latest, is taken to have ended.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use rangeshim_protocol::journal::{Communicator, Recent, Snapshot};
use rangeshim_protocol::{Call, Op};

use super::links::Link;

/// A link, and an operation's number on it.
pub type OperationId = (Link, u64);

/// One rank's call: the rank's place in its world, and the call's among that rank's latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub member: usize,
    pub at: usize,
}

/// An operation that some rank has started, and that cannot end.
#[derive(Debug)]
pub struct Blocked {
    pub id: OperationId,
    /// Those that are held up in it.
    pub waiting: Vec<Part>,
    /// The members that have not started it.
    pub absent: Vec<usize>,
    /// All calls that have been made for it, started or not.
    pub calls: Vec<Part>,
    /// Whether those differ so that it could never end.
    pub is_mismatch: bool,
}

pub struct Outcome {
    pub blocked: Vec<Blocked>,
    /// The calls of each link's first operation that has ended although they differ.
    pub differing: Vec<Vec<Part>>,
}

/// What all calls of one operation must have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    /// If this differs, the operation hangs as a rule.
    layout: (Op, Option<u64>, Option<u32>),
    /// If only this does, it ends with wrong data.
    arithmetic: Option<(Option<rangeshim_protocol::Dtype>, Option<rangeshim_protocol::Reduction>)>,
}

impl Signature {
    pub fn of(recent: &Recent) -> Signature {
        let Call { op, size, dtype, peer, .. } = recent.call;
        let layout = if op.is_point_to_point() { (Op::Send, size, None) } else { (op, size, peer) };
        Signature { layout, arithmetic: op.reduces().then_some((dtype, recent.details.reduction)) }
    }
}

/// `has_ended` tells of calls that are known to hold their rank up no longer, whatever the other ranks have done.
pub fn run(journals: &[&Snapshot], has_ended: impl Fn(Part) -> bool) -> Outcome {
    let mut replay = Replay { journals, sides: Sides::new(journals), ..Replay::default() };
    for member in 0..journals.len() {
        replay.add_launches(member);
    }
    while let Some(launch) = replay.ready.pop() {
        replay.start(launch, &has_ended);
    }
    let blocked = std::mem::take(&mut replay.open).into_iter().filter(|(_, open)| !open.waiting.is_empty());
    let mut blocked: Vec<_> = blocked.map(|(id, open)| replay.describe(id, open)).collect();
    blocked.sort_by_key(|it| it.waiting[0]);
    Outcome { blocked, differing: replay.differing.into_values().map(|(_, calls)| calls).collect() }
}

pub fn operation_of(journal: &Snapshot, recent: &Recent) -> Option<OperationId> {
    Some((Link::of(&recent.call, journal.comm(recent.call.comm)?)?, recent.sequence))
}

/// Who takes part in each link.
#[derive(Default)]
struct Sides<'a> {
    journals: &'a [&'a Snapshot],
    /// By a communicator's id.
    members: HashMap<u64, Vec<(usize, &'a Communicator)>>,
    /// For a member and a link, and whether it receives there, the first operation among its latest calls.
    firsts: HashMap<(usize, Link, bool), u64>,
    /// Each side of a link, as the first operation that it is yet to be seen at and its member, in order.
    known: HashMap<Link, Vec<(u64, usize)>>,
}

impl<'a> Sides<'a> {
    fn new(journals: &'a [&'a Snapshot]) -> Sides<'a> {
        let mut sides = Sides { journals, ..Sides::default() };
        for (member, journal) in journals.iter().enumerate() {
            for comm in &journal.comms {
                sides.members.entry(comm.id).or_default().push((member, comm));
            }
            for recent in &journal.recent {
                if let Some((link, sequence)) = operation_of(journal, recent) {
                    sides.firsts.entry((member, link, recent.call.op == Op::Recv)).or_insert(sequence);
                }
            }
        }
        // Under `NCCL_COMM_ID` different communicators have one id, and nothing tells whose calls belong together.
        sides.members.retain(|_, members| {
            members.sort_by_key(|(_, comm)| (comm.nranks == 0, comm.rank));
            !members.windows(2).any(|pair| pair[1].1.nranks != 0 && pair[0].1.rank == pair[1].1.rank)
        });
        sides
    }

    fn of(&mut self, link: Link) -> &[(u64, usize)] {
        if !self.known.contains_key(&link) {
            let found = self.find(link);
            self.known.insert(link, found);
        }
        &self.known[&link]
    }

    fn find(&self, link: Link) -> Vec<(u64, usize)> {
        let members = self.members.get(&link.comm()).map_or(&[][..], Vec::as_slice);
        let first = |member: usize, receives: bool| self.firsts.get(&(member, link, receives)).copied();
        let mut sides: Vec<_> = match link {
            Link::Collectives(_) => members
                .iter()
                .map(|(member, comm)| (first(*member, false).unwrap_or(comm.collectives), *member))
                .collect(),
            Link::Transfers { from, to, .. } => {
                let side = |(op, own, peer): (Op, u32, u32)| {
                    let (member, comm) = member_at(members, own)?;
                    let made = || transfers_made(self.journals[member], op, comm.index, peer);
                    Some((first(member, op == Op::Recv).or_else(made)?, member))
                };
                [(Op::Send, from, to), (Op::Recv, to, from)].into_iter().filter_map(side).collect()
            }
        };
        sides.sort_unstable();
        sides
    }
}

/// A member that has never used a communicator from a split does not know its place there. Places are taken to follow
/// the order of ranks if all that are known do. Otherwise only a lone such member has one: the one that is left.
fn member_at<'a>(members: &[(usize, &'a Communicator)], place: u32) -> Option<(usize, &'a Communicator)> {
    let (placed, unplaced) = members.split_at(members.partition_point(|(_, comm)| comm.nranks != 0));
    if let Ok(at) = placed.binary_search_by_key(&place, |(_, comm)| comm.rank) {
        return Some(placed[at]);
    }
    let mut by_rank = members.to_vec();
    by_rank.sort_by_key(|(member, _)| *member);
    let is_in_order = (0..).zip(&by_rank).all(|(at, (_, comm))| comm.nranks == 0 || comm.rank == at);
    match unplaced {
        _ if members.len() != placed.first()?.1.nranks as usize => None,
        [only] => Some(*only),
        _ => by_rank.get(place as usize).copied().filter(|_| is_in_order),
    }
}

fn transfers_made(journal: &Snapshot, op: Op, comm: u32, peer: u32) -> Option<u64> {
    let own = journal.tallies.iter().filter(|it| (it.call.op, it.call.comm, it.call.peer) == (op, comm, Some(peer)));
    (journal.untallied == 0).then(|| own.fold(0, |sum: u64, tally| sum.saturating_add(tally.calls)))
}

struct Launch {
    member: usize,
    calls: Range<usize>,
    /// Before it starts, the launches that it still follows. Then its operations that have not ended.
    left: usize,
    followers: Vec<usize>,
}

/// An operation that has been started and has not ended.
#[derive(Default)]
struct Open {
    started: Vec<Part>,
    /// Those of them that it holds up, with their launches.
    waiting: Vec<(Part, usize)>,
}

#[derive(Default)]
struct Replay<'a> {
    journals: &'a [&'a Snapshot],
    sides: Sides<'a>,
    launches: Vec<Launch>,
    ready: Vec<usize>,
    open: HashMap<OperationId, Open>,
    differing: BTreeMap<Link, (u64, Vec<Part>)>,
}

impl Replay<'_> {
    fn call(&self, Part { member, at }: Part) -> &Recent {
        &self.journals[member].recent[at]
    }

    fn add_launches(&mut self, member: usize) {
        #[derive(PartialEq, Eq, Hash)]
        enum Queue {
            Stream(u64),
            Comm(u32),
        }
        let (mut latest, mut at) = (HashMap::new(), 0);
        for group in self.journals[member].recent.chunk_by(Recent::is_grouped_with) {
            let (own, mut left) = (self.launches.len(), 0);
            let streams = group.iter().map(|it| Queue::Stream(it.details.stream));
            for queue in streams.chain(group.iter().map(|it| Queue::Comm(it.call.comm))) {
                let Some(before) = latest.insert(queue, own).filter(|before| *before != own) else { continue };
                let followers: &mut Vec<_> = &mut self.launches[before].followers;
                if followers.last() != Some(&own) {
                    followers.push(own);
                    left += 1;
                }
            }
            self.launches.push(Launch { member, calls: at..at + group.len(), left, followers: Vec::new() });
            self.ready.extend((left == 0).then_some(own));
            at += group.len();
        }
    }

    fn start(&mut self, launch: usize, has_ended: &impl Fn(Part) -> bool) {
        let (member, calls) = (self.launches[launch].member, self.launches[launch].calls.clone());
        // One more, so that the launch cannot end before all its calls have started.
        self.launches[launch].left = 1;
        for part in calls.map(|at| Part { member, at }) {
            let Some(id @ (link, sequence)) = operation_of(self.journals[member], self.call(part)) else { continue };
            // NCCL launches nothing for a collective of no bytes.
            let is_empty = self.call(part).call.size == Some(0);
            let needed = self.sides.of(link).partition_point(|(first, _)| *first <= sequence);
            let mut open = match self.open.entry(id) {
                Entry::Occupied(known) => known,
                Entry::Vacant(entry) => entry.insert_entry(Open::default()),
            };
            open.get_mut().started.push(part);
            if !is_empty && !has_ended(part) {
                open.get_mut().waiting.push((part, launch));
                self.launches[launch].left += 1;
            }
            if open.get().started.len() >= needed {
                let open = open.remove();
                self.try_to_end(id, open);
            }
        }
        self.end_one_part(launch);
    }

    fn try_to_end(&mut self, id @ (link, sequence): OperationId, open: Open) {
        if !open.waiting.is_empty() && self.cannot_end(&open.started) {
            self.open.insert(id, open);
            return;
        }
        let first = Signature::of(self.call(open.started[0]));
        let is_earliest = self.differing.get(&link).is_none_or(|(known, _)| sequence < *known);
        if is_earliest && open.started.iter().any(|part| Signature::of(self.call(*part)) != first) {
            self.differing.insert(link, (sequence, open.started));
        }
        for (_, launch) in open.waiting {
            self.end_one_part(launch);
        }
    }

    fn cannot_end(&self, calls: &[Part]) -> bool {
        let layout = |part: &Part| Signature::of(self.call(*part)).layout;
        calls.iter().any(|part| layout(part) != layout(&calls[0]))
    }

    fn end_one_part(&mut self, launch: usize) {
        self.launches[launch].left -= 1;
        if self.launches[launch].left == 0 {
            for follower in std::mem::take(&mut self.launches[launch].followers) {
                self.launches[follower].left -= 1;
                self.ready.extend((self.launches[follower].left == 0).then_some(follower));
            }
        }
    }

    fn describe(&mut self, id @ (link, sequence): OperationId, Open { started: mut calls, waiting }: Open) -> Blocked {
        let started: HashSet<_> = calls.iter().map(|part| part.member).collect();
        let sides =
            self.sides.of(link).iter().filter(|(first, member)| *first <= sequence && !started.contains(member));
        let absent: Vec<_> = sides.map(|(_, member)| *member).collect();
        for (member, journal) in absent.iter().map(|member| (*member, self.journals[*member])) {
            let is_its_call = |it: &Recent| it.sequence == sequence && operation_of(journal, it) == Some(id);
            calls.extend(journal.recent.iter().position(is_its_call).map(|at| Part { member, at }));
        }
        let mut waiting: Vec<_> = waiting.into_iter().map(|(part, _)| part).collect();
        waiting.sort_unstable();
        calls.sort_unstable();
        Blocked { id, waiting, absent, is_mismatch: self.cannot_end(&calls), calls }
    }
}
