//! Tells slow NCCL work from work that may never end, by the calls that each participating rank has recorded in its
//! journal.
//!
//! An operation can end by itself once every rank that takes part has enqueued it. A rank's CUDA stream runs in order,
//! so the same must hold for whatever each of those ranks had enqueued before. Here rank 0 waits for its send:
//!
//! ```text
//! rank 0       rank 1         rank 2
//! send to 1    recv from 2    recv from 0
//!              recv from 0    send to 1
//! ```
//!
//! Rank 1 has enqueued the receive, behind its receive from rank 2. Rank 2 has enqueued that send, behind a receive
//! from rank 0, for which rank 0 has made no send. So the work cannot end until rank 0 goes on.

use std::collections::HashMap;
use std::ops::Range;

use rangeshim_protocol::journal::{Communicator, Recent, Snapshot};
use rangeshim_protocol::{Call, Numbering, OperationKey, Provider};

/// A rank's NCCL calls, as far as a snapshot of its journal shows them.
pub struct JournalledRank<'a> {
    pub journal: &'a Snapshot,
    /// How many of the rank's latest calls have not been handed to the GPU.
    pub unlaunched: u64,
}

impl JournalledRank<'_> {
    /// Returns the number, among all the rank's journalled NCCL calls, of the last one that has been handed to the GPU.
    fn last_launched(&self) -> u64 {
        self.journal.recent.last().map_or(0, |latest| latest.number).saturating_sub(self.unlaunched)
    }

    fn live_comm_of(&self, call: &Call) -> Option<&Communicator> {
        self.journal.comm(call.comm).filter(|comm| !comm.ended)
    }

    /// Returns what `call`'s sequence number counts, alike on all ranks that take part: its communicator's collectives,
    /// or the transfers from one rank to another. Returns `None` for a one-sided call, and for a call on a communicator
    /// that has ended.
    fn numbering_of(&self, call: &Call) -> Option<Numbering> {
        let comm = self.live_comm_of(call)?;
        Numbering::of(call, comm.id, comm.rank)
    }

    /// Whether the rank has made a one-sided call. No journal tells what such a call waits for.
    fn has_one_sided_calls(&self) -> bool {
        let mut calls = self.journal.tallies.iter().map(|tally| &tally.call);
        calls.any(|call| self.live_comm_of(call).is_some() && self.numbering_of(call).is_none())
    }

    /// Returns how many operations the rank had enqueued up to and including its call with the number `last`. There is
    /// a count for each `Numbering`: a communicator's collectives, or its transfers in one direction with one peer.
    ///
    /// A call's `number` is its position among all the rank's calls, and its `sequence` its position within its
    /// numbering, from 0. If calls 7 and 9 are collectives with the sequences 3 and 4, and `last` is 8, either shows
    /// that the count is 4.
    fn counts(&self, last: u64) -> HashMap<Numbering, u64> {
        let mut counts = HashMap::new();
        for tally in &self.journal.tallies {
            if let Some(numbering) = self.numbering_of(&tally.call) {
                *counts.entry(numbering).or_default() += tally.calls;
            }
        }
        // `counts` now has the journal's running totals of calls, which can be wrong: too low if the journal's table of
        // totals was full, or too high since they include calls after the call number `last`. So correct them from the
        // sequence numbers in the journal's list of the latest calls, `recent`.
        let (earlier, later): (Vec<&Recent>, Vec<&Recent>) = self
            .journal
            .recent
            .iter()
            .filter(|recent| !recent.details.is_withdrawn)
            .partition(|recent| recent.number <= last);
        // For each series of calls (a communicator's collectives, or the transfers to or from one peer), use its last
        // call up to the call number `last`, or else its first call after that. The calls are visited in this order
        // because the last insertion into `counts` wins.
        for recent in later.iter().rev().chain(&earlier) {
            if let Some(numbering) = self.numbering_of(&recent.call) {
                // A call's `sequence` starts at 0, and so is how many calls of its series came before it. The call
                // itself is added to that count unless it comes after the rank's call number `last`.
                counts.insert(numbering, recent.sequence + u64::from(recent.number <= last));
            }
        }
        counts
    }

    /// Returns the number, among all the rank's NCCL calls, of its call that takes part in `operation`. Returns 0 if
    /// that call is too old to be still listed in the journal.
    fn number_of(&self, operation: OperationKey) -> u64 {
        let is_it = |recent: &&Recent| {
            recent.sequence == operation.sequence && self.numbering_of(&recent.call) == Some(operation.numbering)
        };
        self.journal
            .recent
            .iter()
            .filter(|recent| !recent.details.is_withdrawn)
            .find(is_it)
            .map_or(0, |recent| recent.number)
    }
}

/// Returns the ranks of `comm` that must enqueue their part of an operation before this rank's part can end: all
/// members for a collective, and the peer for a send or a receive.
fn counterparts(numbering: Numbering, comm: &Communicator) -> Range<u32> {
    match numbering {
        Numbering::Collectives { .. } | Numbering::Exchanges { .. } => 0..comm.nranks,
        // NCCL accepts a send to oneself only in the same group as its receive, so no other rank is needed.
        Numbering::Transfers { from, to, .. } if from == to => 0..0,
        Numbering::Transfers { from, to, .. } => {
            let peer = if from == comm.rank { to } else { from };
            peer..peer.saturating_add(1)
        }
    }
}

/// Returns the indices in `members` of the ranks that the kernel of `member`'s implied communicator `comm` may wait
/// for. Unless all its peers are known, that is every rank of the job. It is `None` if some of those have left no
/// journal.
fn possible_peers(members: &[JournalledRank], member: &JournalledRank, comm: &Communicator) -> Option<Vec<usize>> {
    let all = 0..members.len();
    let known = Vec::from_iter(all.clone().filter(|at| member.journal.shares_comm(comm.id, members[*at].journal)));
    if comm.nranks != 0 && known.len() >= comm.nranks as usize {
        return Some(known);
    }
    let job_size = member.journal.identity.world_size.unwrap_or(0).max(comm.nranks);
    (members.len() >= job_size as usize).then(|| all.collect())
}

/// Whether all NCCL work that some ranks have launched can finish without any rank making a further call. `members` has
/// the journal of every rank that we can see, and `waiting` has the indices in it of the ranks in question.
///
/// An operation can finish if every rank that takes part has launched it, and if whatever those ranks enqueued before
/// it can finish too, so the search spreads from rank to rank. The answer is false as soon as a rank has not launched
/// its part, or the journals cannot tell, as when a rank's journal is missing.
pub fn can_end(members: &[JournalledRank], waiting: &[usize]) -> bool {
    let mut index_by_comm_and_rank = HashMap::new();
    for (at, member) in members.iter().enumerate() {
        for comm in member.journal.comms.iter().filter(|comm| comm.nranks != 0) {
            index_by_comm_and_rank.insert((comm.id, comm.rank), at);
        }
    }
    let launched_counts: Vec<_> = members.iter().map(|member| member.counts(member.last_launched())).collect();
    // For each rank in `members`, the call number up to which its NCCL calls have been checked, so that no check is
    // repeated. A rank that has not been visited has `None`, which compares below any number.
    let mut checked = vec![None; members.len()];
    // The work list of the search. Each entry is a rank's index in `members` and a call number, and asks whether all
    // that rank's NCCL calls up to that number can finish.
    let mut to_check: Vec<_> = waiting.iter().map(|at| (*at, members[*at].last_launched())).collect();
    while let Some((at, last)) = to_check.pop() {
        if checked[at] >= Some(last) {
            continue;
        }
        checked[at] = Some(last);
        let member = &members[at];
        // The ranks' journals do not show what a one-sided NCCL call waits for, so we cannot tell that such a rank's
        // work will finish.
        if member.has_one_sided_calls() {
            return false;
        }
        // Go through the series of operations that the rank had enqueued up to its call number `last`. A series
        // (`numbering`) is one communicator's collectives, or the transfers from one rank to another. All ranks that
        // take part in a series must have launched at least `count` of its operations.
        for (numbering, count) in member.counts(last).into_iter().filter(|(_, count)| *count != 0) {
            let Some(comm) = member.journal.all_comms().find(|comm| comm.id == numbering.comm()) else { return false };
            let others = match Provider::of_comm(comm.index) {
                Provider::Nccl => counterparts(numbering, comm)
                    .map(|rank| index_by_comm_and_rank.get(&(comm.id, rank)).copied())
                    .collect(),
                _ => possible_peers(members, member, comm),
            };
            let Some(others) = others else { return false };
            // Only the latest of the rank's `count` operations in this series of collectives or transfers need be
            // followed to the other ranks. A rank that has launched it has launched the earlier ones too.
            let latest = OperationKey { numbering, sequence: count - 1 };
            for other in others {
                if launched_counts[other].get(&numbering).is_none_or(|theirs| *theirs < count) {
                    return false;
                }
                // The rank `other` has launched its part of the operation, but that part runs only after the rank's
                // earlier NCCL calls. Queue those calls to be checked too.
                to_check.push((other, members[other].number_of(latest)));
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Op;
    use rangeshim_protocol::journal::Journal;

    use super::*;

    /// Each rank's calls on two communicators of all ranks: `a0` is an all-reduce on the first, `s1` a send to rank 1
    /// and `r1` a receive from it. Rank 0 waits, with its last `unlaunched` calls not launched.
    fn can_end(ranks: &[&str], unlaunched: u64) -> bool {
        let nranks = ranks.len() as u32;
        let journal = |(rank, calls): (u32, &&str)| {
            let journal = Journal::in_memory(Journal::FEWEST_CALLS).unwrap();
            let mut sequences = HashMap::new();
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
                let call = Call { op, size: Some(4), dtype: None, comm, nranks, peer };
                let sequence = sequences.entry(word).or_insert(0);
                journal.tally(&call);
                journal.log_call(comms[comm as usize], &call, *sequence, &Default::default());
                *sequence += 1;
            }
            journal.snapshot()
        };
        let journals: Vec<_> = (0..).zip(ranks).map(journal).collect();
        let mut members: Vec<_> = journals.iter().map(|journal| JournalledRank { journal, unlaunched: 0 }).collect();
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
