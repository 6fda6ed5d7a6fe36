//! What the hooks record of each call, and of the communicators that calls are made on.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::details::{Details, TextId};
use super::layout::{self, Journal, TallyRecord};
use crate::call::Call;
use crate::fast_path::rarely;

/// The search for the counter of one distinct NCCL call tries at most this many slots of the hash table.
const PROBES: usize = 16;

/// The place of a communicator's record in the journal. It is out of bounds if the journal had no room.
#[derive(Clone, Copy)]
pub struct CommSlot(pub(super) usize);

impl Journal {
    /// Records a new communicator in the journal's table of `MAX_COMMS` records, and returns its slot there. If the
    /// table is full of live communicators, the slot is out of bounds, and later writes to it do nothing.
    ///
    /// `index` is the number by which calls name the communicator, and `id` is equal on all its ranks.
    pub fn add_comm(&self, index: u32, id: u64, name: &str) -> CommSlot {
        // The journal's header counts every communicator that the rank has made, even one that finds no free slot in
        // the journal's table of communicators.
        let earlier = self.header.comms.fetch_add(1, Release) as usize;
        // Try every slot of the journal's table of communicators, beginning at the next in order and wrapping round.
        let slots = (0..layout::MAX_COMMS).map(|step| (earlier + step) % layout::MAX_COMMS);
        // Each of the rank's first `MAX_COMMS` communicators gets the next slot in order, which is
        // still unused. A later communicator claims the slot of one that has ended. That takes a compare-and-swap,
        // since another thread may be claiming the same slot.
        let try_to_claim = |slot: &usize| {
            let clear_if_ended = |flags| (flags & layout::COMM_ENDED != 0).then_some(0);
            earlier < layout::MAX_COMMS
                || self.comms[*slot].flags.fetch_update(Relaxed, Relaxed, clear_if_ended).is_ok()
        };
        let Some(slot) = slots.into_iter().find(try_to_claim) else { return CommSlot(usize::MAX) };
        let record = &self.comms[slot];
        // Readers skip a record whose `number` is 0. So that field is cleared first, and is set last, to `index + 1`.
        for word in [&record.number, &record.latest_number, &record.nranks, &record.rank, &record.collectives] {
            word.store(0, Relaxed);
        }
        fence(Release);
        record.id.store(id, Relaxed);
        record.name.set(name);
        record.number.store(u64::from(index) + 1, Release);
        CommSlot(slot)
    }

    /// Records a communicator's size, and the rank number that the journal's owner has in it.
    pub fn set_comm_shape(&self, CommSlot(slot): CommSlot, nranks: u32, rank: u32) {
        if let Some(record) = self.comms.get(slot) {
            record.rank.store(rank.into(), Relaxed);
            record.nranks.store(nranks.into(), Relaxed);
        }
    }

    /// Records the name of a communicator that had none when it was made.
    pub fn set_comm_name(&self, CommSlot(slot): CommSlot, name: &str) {
        if let Some(record) = self.comms.get(slot) {
            record.name.set(name);
        }
    }

    /// Records that a communicator has ended, which lets a later one reuse its slot in the journal's table.
    pub fn end_comm(&self, CommSlot(slot): CommSlot) {
        if let Some(record) = self.comms.get(slot) {
            record.flags.fetch_or(layout::COMM_ENDED, Relaxed);
        }
    }

    /// Adds one to the count of calls equal to `call`, and returns whether this is known to be the first such call. If
    /// the table has no room for `call`, a second table counts it by op, type, communicator and peer, ignoring its
    /// size.
    #[inline(always)]
    pub fn tally(&self, call: &Call) -> bool {
        if let Some(calls) = self.tally_of(call) {
            return calls.fetch_add(1, Release) == 0;
        }
        self.tally_without_size(call);
        false
    }

    /// Counts `call` as [`Journal::tally`] does, unless it is known to be the first such call. Returns whether it has.
    #[inline(always)]
    pub fn tally_unless_first(&self, call: &Call) -> bool {
        // Only an equal call can have put this call's hash into its first slot.
        if let Some(calls) = in_first_slot(&self.tallies, layout::hash(call)) {
            calls.fetch_add(1, Release);
            return true;
        }
        rarely();
        match self.tally_of(call) {
            Some(calls) if calls.load(Relaxed) == 0 => return false,
            Some(calls) => _ = calls.fetch_add(1, Release),
            None => self.tally_without_size(call),
        }
        true
    }

    #[inline(always)]
    fn tally_without_size(&self, call: &Call) {
        // The hash table that counts NCCL calls seldom lacks room for one. Tell the compiler so, to keep the code below
        // off the fast path.
        rarely();
        let calls = find_or_add(&self.tallies_of_other_sizes, &call.without_size());
        // If both tables of distinct calls are full, the call only adds to `untallied`, the total of such calls.
        calls.unwrap_or(&self.header.untallied).fetch_add(1, Release);
    }

    /// Returns the counter of calls equal to `call`, if the journal's hash table of distinct calls has room for it.
    #[inline(always)]
    pub fn tally_of(&self, call: &Call) -> Option<&AtomicU64> {
        find_or_add(&self.tallies, call)
    }

    /// Records the `site` where the rank has made its first call equal to `call`, unless one is recorded already.
    pub fn set_first_site(&self, call: &Call, site: TextId) {
        let hash = layout::hash(call);
        if let Some(record) = self.tallies.iter().find(|record| record.hash.load(Relaxed) == hash)
            && record.first_site().is_none()
        {
            record.set_first_site(site);
        }
    }

    /// Puts an NCCL call into the ring buffer of latest calls, and makes it its communicator's latest call. Returns the
    /// call's number among all the rank's calls, from 1.
    ///
    /// `slot` locates the communicator's record, and `sequence` is the call's number on that communicator, from 0.
    #[inline(always)]
    pub fn log_call(&self, CommSlot(slot): CommSlot, call: &Call, sequence: u64, details: &Details) -> u64 {
        let number = self.header.calls.fetch_add(1, Relaxed) + 1;
        let words = layout::pack(call);
        if let Some(record) = self.ring_record(number) {
            // Readers skip a record whose call number is 0. Here and in the communicator's record below, that number is
            // cleared first and set last, so that a half-written call is never taken for a whole one.
            record.number.store(0, Relaxed);
            fence(Release);
            // `words` are the NCCL call's packed arguments. Spare bits of the first also get the call's reduction
            // operator, and whether a CUDA graph replayed the call.
            record.call.set([words[0] | layout::pack_manner(details), words[1], words[2]]);
            record.sequence.store(layout::pack_layer(sequence, details.layer), Relaxed);
            record.time.store(details.time, Relaxed);
            record.stream.store(details.stream, Relaxed);
            // One word packs three 16-bit ids: of the call's NCCL group, of its communicator, and of the place in the
            // job's code that made it.
            record.links.store(layout::pack_links(details), Relaxed);
            record.number.store(number, Release);
        }
        if let Some(comm) = self.comms.get(slot) {
            comm.latest_number.store(0, Relaxed);
            fence(Release);
            comm.latest.set(words);
            comm.latest_sequence.store(sequence, Relaxed);
            comm.latest_number.store(number, Release);
            if call.op.is_collective() {
                comm.collectives.store(sequence + 1, Relaxed);
            }
        }
        number
    }

    /// Stores the algorithm that NCCL chose for the call with this `number`, if the ring buffer of latest calls still
    /// has that call.
    pub fn set_call_choice(&self, number: u64, choice: TextId) {
        if let Some(record) = self.record_of_call(number) {
            record.links.fetch_or(u64::from(choice.get()) << layout::CHOICE_SHIFT, Relaxed);
        }
    }

    /// How many calls [`Journal::log_call`] has been given.
    pub fn logged_calls(&self) -> u64 {
        self.header.calls.load(Relaxed)
    }

    /// How many NCCL calls the journal's ring buffer has room for.
    pub fn capacity(&self) -> usize {
        self.ring.len()
    }

    /// The record of the call with this `number`, if the ring buffer still has it.
    pub(super) fn record_of_call(&self, number: u64) -> Option<&layout::RingRecord> {
        self.ring_record(number).filter(|record| number != 0 && record.number.load(Relaxed) == number)
    }

    #[inline(always)]
    pub(super) fn ring_record(&self, number: u64) -> Option<&layout::RingRecord> {
        self.ring.get(number as usize & self.ring.len().wrapping_sub(1))
    }
}

/// A call's slot in a hash table is chosen by its hash's highest bits, which are the best mixed. Ten bits are enough
/// for the largest table.
const INDEX_SHIFT: u32 = u64::BITS - 10;

/// Returns the counter of the call with this `hash`, if that lies in the first slot of `table` in which it may lie.
#[inline(always)]
fn in_first_slot<const N: usize>(table: &[TallyRecord; N], hash: u64) -> Option<&AtomicU64> {
    let first = &table[(hash >> INDEX_SHIFT) as usize % N];
    (first.hash.load(Relaxed) == hash).then_some(&first.calls)
}

/// Returns the counter for `call` in the hash `table`, and claims a free slot for it if it is new. It takes no lock.
#[inline(always)]
fn find_or_add<'a, const N: usize>(table: &'a [TallyRecord; N], call: &Call) -> Option<&'a AtomicU64> {
    // This table treats NCCL calls with equal 64-bit hashes as equal, and never compares their arguments. No call's
    // hash is 0, so 0 marks a free slot.
    let hash = layout::hash(call);
    if let Some(calls) = in_first_slot(table, hash) {
        return Some(calls);
    }
    // An NCCL call is usually found in the first slot that its hash points to. Tell the compiler so, to keep the search
    // of further slots off the fast path.
    rarely();
    for probe in 0..PROBES {
        let record = &table[((hash >> INDEX_SHIFT) as usize + probe) % N];
        let mut slot_hash = record.hash.load(Relaxed);
        if slot_hash == 0 {
            // Claim this free slot of the hash table for the call. If another thread claims it first, go on with the
            // hash that it has stored, which may be that of an equal call.
            slot_hash = record.hash.compare_exchange(0, hash, Relaxed, Relaxed).map_or_else(|other| other, |_| hash);
            if slot_hash == hash {
                record.call.set(layout::pack(call));
            }
        }
        if slot_hash == hash {
            return Some(&record.calls);
        }
    }
    None
}
