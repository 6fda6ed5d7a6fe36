//! The collective calls whose algorithm, protocol and channels NCCL has yet to report through its profiler plugin, and
//! the distinct combinations that it has reported so far.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::{Call, Choice};

use crate::base::thread::ThreadId;
use crate::state::comm::Comm;

/// At most this many calls wait for NCCL to report their algorithm, which is more than one NCCL group is likely to
/// hold. Beyond that, the oldest call is forgotten.
const MOST_AWAITED: usize = 4096;

#[derive(Clone, Copy)]
pub struct AwaitedChoice {
    pub comm: &'static Comm,
    pub call: Call,
    pub sequence: u64,
    /// The call's number among all NCCL calls in its rank's journal.
    pub number: u64,
    /// The thread that made the call. It is `None` once NCCL's launching call has returned, after which only NCCL's own
    /// thread for a non-blocking communicator can still report the call's algorithm.
    pub thread: Option<ThreadId>,
}

#[derive(Default)]
pub struct Choices {
    /// Whether `awaited` is not empty. Hooks read this flag to avoid the lock.
    has_awaited: AtomicBool,
    /// The calls whose algorithm NCCL has yet to report, oldest first.
    awaited: Mutex<Vec<AwaitedChoice>>,
    known: Mutex<HashSet<&'static Choice>>,
}

impl Choices {
    #[inline]
    pub fn has_awaited(&self) -> bool {
        self.has_awaited.load(Relaxed)
    }

    /// Runs `work` on the list of calls whose algorithm NCCL has yet to report, under its lock. Then drops the oldest
    /// calls if the list is too long, and updates `has_awaited`.
    pub fn with_awaited<T>(&self, work: impl FnOnce(&mut Vec<AwaitedChoice>) -> T) -> T {
        let mut awaited = self.awaited.lock();
        let result = work(&mut awaited);
        let excess = awaited.len().saturating_sub(MOST_AWAITED);
        awaited.drain(..excess);
        self.has_awaited.store(!awaited.is_empty(), Relaxed);
        result
    }

    /// Returns a permanent copy of `choice`. NCCL uses few different combinations of algorithm, protocol and channels,
    /// so each is kept for good.
    pub fn intern(&self, choice: Choice) -> &'static Choice {
        let mut known = self.known.lock();
        let choice = known.get(&choice).copied().unwrap_or_else(|| Box::leak(Box::new(choice)));
        known.insert(choice);
        choice
    }
}
