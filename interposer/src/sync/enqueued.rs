//! Tells slow NCCL work from work that may never end, by what the journals of its members show.
//!
//! Work can end by itself once every member has enqueued it. A member's stream runs in order, so the same must hold
//! for whatever that member had enqueued before.

use std::collections::HashMap;

use rangeshim_protocol::journal::{Recent, Snapshot};
use rangeshim_protocol::{Call, Op};

/// A rank, as far as its journal shows it.
pub struct Member<'a> {
    pub journal: &'a Snapshot,
    /// How many of its latest calls have not been handed to the GPU.
    pub unlaunched: u64,
}

/// The calls that one rank numbers in one sequence: a communicator's id, and which of its calls.
type Sequence = (u64, Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Collective,
    SendTo(u32),
    ReceiveFrom(u32),
    /// One-sided calls, whose counterparts a journal does not tell.
    Unpaired,
}

impl Member<'_> {
    /// The number of its last call that was launched.
    fn launched(&self) -> u64 {
        self.journal.recent.last().map_or(0, |latest| latest.number).saturating_sub(self.unlaunched)
    }

    /// `None` for a call on a communicator that has ended.
    fn sequence_of(&self, call: &Call) -> Option<Sequence> {
        let comm = self.journal.comm(call.comm).filter(|comm| !comm.ended)?;
        let kind = match (call.op, call.peer) {
            (op, _) if op.is_collective() => Kind::Collective,
            (Op::Send, Some(peer)) => Kind::SendTo(peer),
            (Op::Recv, Some(peer)) => Kind::ReceiveFrom(peer),
            _ => Kind::Unpaired,
        };
        Some((comm.id, kind))
    }

    /// How many calls of each sequence it had made, up to its call numbered `last`.
    fn counts(&self, last: u64) -> HashMap<Sequence, u64> {
        let mut counts = HashMap::new();
        for tally in &self.journal.tallies {
            if let Some(sequence) = self.sequence_of(&tally.call) {
                *counts.entry(sequence).or_default() += tally.calls;
            }
        }
        // Tallies can run out of room, so the latest calls decide wherever there are any.
        let (earlier, later): (Vec<&Recent>, Vec<&Recent>) =
            self.journal.recent.iter().partition(|recent| recent.number <= last);
        for recent in later.iter().rev().chain(&earlier) {
            if let Some(sequence) = self.sequence_of(&recent.call) {
                counts.insert(sequence, recent.sequence + u64::from(recent.number <= last));
            }
        }
        counts
    }

    /// The number of its call that is `count`th in `sequence`; 0 if that is older than its latest calls.
    fn number_of(&self, sequence: Sequence, count: u64) -> u64 {
        let mut calls = self.journal.recent.iter();
        let found =
            calls.find(|recent| recent.sequence + 1 == count && self.sequence_of(&recent.call) == Some(sequence));
        found.map_or(0, |recent| recent.number)
    }
}

/// Whether all that the members at `waiting` have launched can end with no further call by anybody. It is false
/// wherever the journals cannot tell.
pub fn can_end(members: &[Member], waiting: &[usize]) -> bool {
    let mut places = HashMap::new();
    for (at, member) in members.iter().enumerate() {
        for comm in member.journal.comms.iter().filter(|comm| comm.nranks != 0) {
            places.insert((comm.id, comm.rank), at);
        }
    }
    let launched: Vec<_> = members.iter().map(|member| member.counts(member.launched())).collect();
    // For each member, up to which of its calls everything has been checked.
    let mut checked = vec![None; members.len()];
    let mut needed: Vec<_> = waiting.iter().map(|at| (*at, members[*at].launched())).collect();
    while let Some((at, last)) = needed.pop() {
        if checked[at] >= Some(last) {
            continue;
        }
        checked[at] = Some(last);
        for ((id, kind), count) in members[at].counts(last).into_iter().filter(|(_, count)| *count != 0) {
            let Some(comm) = members[at].journal.comms.iter().find(|comm| comm.id == id) else { return false };
            let (ranks, counterpart) = match kind {
                Kind::Collective => (0..comm.nranks, Kind::Collective),
                Kind::SendTo(peer) => (peer..peer.saturating_add(1), Kind::ReceiveFrom(comm.rank)),
                Kind::ReceiveFrom(peer) => (peer..peer.saturating_add(1), Kind::SendTo(comm.rank)),
                Kind::Unpaired => return false,
            };
            for rank in ranks {
                let Some(&other) = places.get(&(id, rank)) else { return false };
                if launched[other].get(&(id, counterpart)).is_none_or(|theirs| *theirs < count) {
                    return false;
                }
                needed.push((other, members[other].number_of((id, counterpart), count)));
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use rangeshim_protocol::journal::Journal;

    /// Each rank's calls on two communicators of all ranks: `a0` is an all-reduce on the first, `s1` a send to rank 1
    /// and `r1` a receive from it. Rank 0 waits, with so many calls not launched.
    fn can_end(ranks: &[&str], unlaunched: u64) -> bool {
        let nranks = ranks.len() as u32;
        let journal = |(rank, calls): (u32, &&str)| {
            let (journal, mut sequences) = (Journal::in_memory(Journal::FEWEST_CALLS).unwrap(), HashMap::new());
            let comms = [0, 1].map(|comm| journal.add_comm(comm, comm.into(), ""));
            for comm in comms {
                journal.set_comm_shape(comm, nranks, rank);
            }
            for word in calls.split_whitespace() {
                let number = word[1..].parse().unwrap();
                let (op, comm, peer) = match &word[..1] {
                    "a" => (Op::AllReduce, number, None),
                    "s" => (Op::Send, 0, Some(number)),
                    _ => (Op::Recv, 0, Some(number)),
                };
                let (call, sequence) =
                    (Call { op, size: Some(4), dtype: None, comm, nranks, peer }, sequences.entry(word).or_insert(0));
                journal.tally(&call);
                journal.log_call(comms[comm as usize], &call, *sequence, &Default::default());
                *sequence += 1;
            }
            journal.snapshot()
        };
        let journals: Vec<_> = (0..).zip(ranks).map(journal).collect();
        let mut members: Vec<_> = journals.iter().map(|journal| Member { journal, unlaunched: 0 }).collect();
        members[0].unlaunched = unlaunched;
        super::can_end(&members, &[0])
    }

    #[test]
    fn work_that_every_member_has_enqueued_can_end_even_if_some_have_run_ahead() {
        assert!(can_end(&["a0 a0", "a0 a0", "a0 a0 a1 r0"], 0));
        assert!(can_end(&["s1 a0", "r0 a0"], 0));
    }

    #[test]
    fn work_that_a_member_has_yet_to_enqueue_cannot() {
        assert!(!can_end(&["a0 a0", "a0 a0", "a0"], 0));
        assert!(!can_end(&["r1 a0", "a0"], 0));
    }

    #[test]
    fn nor_can_work_that_lies_behind_such_work_on_any_member() {
        assert!(!can_end(&["a0", "a1 a0"], 0));
        assert!(!can_end(&["s1", "r2 r0", "r0 s1"], 0));
        assert!(can_end(&["s1", "r2 r0", "s1 r0"], 0));
    }

    #[test]
    fn a_call_that_is_not_launched_neither_waits_nor_counts_as_enqueued() {
        assert!(can_end(&["a0 a0", "a0"], 1));
        assert!(!can_end(&["a0 a1", "a1 a0"], 1));
    }

    #[test]
    fn calls_that_have_left_the_ring_are_still_counted() {
        let later = "a0 ".repeat(2000);
        assert!(!can_end(&[&format!("r1 {later}"), &later], 0));
        assert!(can_end(&[&format!("r1 {later}"), &format!("s0 {later}")], 0));
    }
}
