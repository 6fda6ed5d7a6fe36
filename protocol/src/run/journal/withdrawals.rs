//! Takes back calls that were recorded and then launched nothing, because NCCL refused them or only simulated them.
//!
//! Such a call keeps its record in the ring buffer, so that the calls' numbers have no gap. The record is flagged, and
//! the communicator's next call gets its sequence number.

use std::sync::atomic::Ordering::Relaxed;

use super::calls::CommSlot;
use super::layout::{self, Journal};
use crate::call::Call;

/// A thread's NCCL groups have different numbers for at least this many calls.
const CALLS_WITH_DISTINCT_GROUPS: u64 = 1 << 15;

impl Journal {
    /// Withdraws the latest call on a communicator, if the journal lists single calls.
    pub fn withdraw_latest_call(&self, slot: CommSlot) {
        if let Some(comm) = self.comms.get(slot.0) {
            self.withdraw_call(slot, comm.latest_number.load(Relaxed));
        }
    }

    /// The number and the arguments of each recent call of the NCCL group `group`, latest first.
    pub fn calls_of_group(&self, group: u16) -> impl Iterator<Item = (u64, Call)> {
        let latest = self.logged_calls();
        let oldest = latest.saturating_sub(CALLS_WITH_DISTINCT_GROUPS.min(self.ring.len() as u64)) + 1;
        (oldest..=latest).rev().filter_map(move |number| {
            let record = self.record_of_call(number).filter(|record| record.details().group == group)?;
            Some((number, record.call.get()?))
        })
    }

    /// Withdraws the call with this `number`, which must be the latest that is left on the communicator in `slot`.
    pub fn withdraw_call(&self, slot: CommSlot, number: u64) {
        let Some(record) = self.record_of_call(number) else { return };
        let Some(call) = record.call.get() else { return };
        record.set_withdrawn();
        if let Some(calls) = self.tally_of(&call) {
            _ = calls.fetch_update(Relaxed, Relaxed, |calls| calls.checked_sub(1));
        }
        if let Some(comm) = self.comms.get(slot.0) {
            // Readers then look for the communicator's latest call in the ring buffer.
            comm.latest_number.store(0, Relaxed);
            if call.op.is_collective() {
                comm.collectives.store(layout::unpack_layer(record.sequence.load(Relaxed)).0, Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Op;
    use crate::run::journal::Details;

    #[test]
    fn withdrawn_calls_keep_their_numbers_and_count_for_nothing() {
        let journal = Journal::in_memory(Journal::FEWEST_CALLS).unwrap();
        let slot = journal.add_comm(0, 7, "");
        for (sequence, group) in [(0, 0), (1, 9), (2, 9), (3, 0)] {
            let call = Call { op: Op::AllReduce, size: Some(4), dtype: None, comm: 0, nranks: 2, peer: None };
            journal.tally(&call);
            journal.log_call(slot, &call, sequence, &Details { group, ..Details::default() });
        }
        journal.withdraw_latest_call(slot);
        journal.calls_of_group(9).for_each(|(number, _)| journal.withdraw_call(slot, number));
        let read = journal.snapshot();
        let calls = Vec::from_iter(read.recent.iter().map(|recent| (recent.number, recent.details.is_withdrawn)));
        assert_eq!(calls, [(1, false), (2, true), (3, true), (4, true)]);
        assert_eq!((read.comms[0].collectives, read.comms[0].latest.unwrap().number, read.tallies[0].calls), (1, 1, 1));
    }
}
