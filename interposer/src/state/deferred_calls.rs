//! The calls that manage communicators, and that have returned before their work was done. That is so inside an NCCL
//! group, and on a non-blocking communicator.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::journal::{CallStage, CommCall};

use crate::base::thread::ThreadId;
use crate::state::comm::Comm;

pub struct DeferredCall {
    pub call: CommCall,
    /// The communicator on whose record the journal shows the call.
    pub comm: &'static Comm,
    /// Where one communicator is made from another, the one that is not `comm`. The job may poll either.
    pub relative: Option<&'static Comm>,
    /// The thread whose open NCCL group holds the call. It is `None` once NCCL has begun the work.
    pub in_group_of: Option<ThreadId>,
}

impl DeferredCall {
    pub fn concerns(&self, comm: &Comm) -> bool {
        std::ptr::eq(self.comm, comm) || self.relative.is_some_and(|relative| std::ptr::eq(relative, comm))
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
        calls.retain(|earlier| !std::ptr::eq(earlier.comm, deferred.comm));
        deferred.comm.rank.journal().advance_comm_call(deferred.comm.slot, deferred.call, CallStage::Deferred);
        calls.push(deferred);
        self.has_any.store(true, Relaxed);
    }

    /// Records in the journal that the calls for which `is_done` holds are done, and forgets them.
    pub fn finish(&self, mut is_done: impl FnMut(&mut DeferredCall) -> bool) {
        let mut calls = self.calls.lock();
        for DeferredCall { call, comm, .. } in calls.extract_if(.., |deferred| is_done(deferred)) {
            comm.rank.journal().advance_comm_call(comm.slot, call, CallStage::Done);
        }
        self.has_any.store(!calls.is_empty(), Relaxed);
    }
}
