//! The calls that manage communicators, and that have returned before their work was done. That is so inside an NCCL
//! group, and on a non-blocking communicator.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::journal::{CallStage, CommCall, CommSlot, Journal};

use crate::base::thread::ThreadId;

/// A communicator's record in its rank's journal.
#[derive(Clone, Copy)]
pub struct CommRecord {
    pub journal: &'static Journal,
    pub slot: CommSlot,
    /// The communicator's index among those of its rank.
    pub index: u32,
}

impl PartialEq for CommRecord {
    fn eq(&self, other: &CommRecord) -> bool {
        std::ptr::eq(self.journal, other.journal) && self.index == other.index
    }
}

pub struct DeferredCall {
    pub call: CommCall,
    /// The communicator on whose record the journal shows the call.
    pub comm: CommRecord,
    /// Where one communicator is made from another, the one that is not `comm`. The job may poll either.
    pub relative: Option<CommRecord>,
    /// The thread whose open NCCL group holds the call. It is `None` once NCCL has begun the work.
    pub in_group_of: Option<ThreadId>,
}

impl DeferredCall {
    pub fn concerns(&self, comm: CommRecord) -> bool {
        self.comm == comm || self.relative == Some(comm)
    }
}

#[derive(Default)]
pub struct DeferredCalls {
    calls: Mutex<Vec<DeferredCall>>,
    /// Whether `calls` is not empty. The hook of the job's polls reads this flag to avoid the lock.
    has_any: AtomicBool,
}

impl DeferredCalls {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn add(&self, deferred: DeferredCall) {
        let mut calls = self.calls.lock();
        // A job that never polls would otherwise add to the list without end.
        calls.retain(|earlier| earlier.comm != deferred.comm);
        deferred.comm.journal.advance_comm_call(deferred.comm.slot, deferred.call, CallStage::Deferred);
        calls.push(deferred);
        self.has_any.store(true, Relaxed);
    }

    /// Records in the journal that the calls for which `is_done` holds are done, and forgets them.
    pub fn finish(&self, mut is_done: impl FnMut(&mut DeferredCall) -> bool) {
        let mut calls = self.calls.lock();
        for DeferredCall { call, comm, .. } in calls.extract_if(.., |deferred| is_done(deferred)) {
            comm.journal.advance_comm_call(comm.slot, call, CallStage::Done);
        }
        self.has_any.store(!calls.is_empty(), Relaxed);
    }
}
