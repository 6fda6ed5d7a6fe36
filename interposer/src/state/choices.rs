//! The calls that wait to hear how NCCL runs them, and the answers that have come so far.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::{Call, Choice};

use crate::base::thread::ThreadId;
use crate::state::comm::Comm;

/// More than one group is likely to hold. Past that, the oldest call waits no longer.
const MOST_AWAITED: usize = 4096;

#[derive(Clone, Copy)]
pub struct AwaitedChoice {
    pub comm: &'static Comm,
    pub call: Call,
    pub sequence: u64,
    /// Its number in the journal.
    pub number: u64,
    /// `None` once its launch has returned, so that only a non-blocking communicator's thread can still tell of it.
    pub thread: Option<ThreadId>,
}

#[derive(Default)]
pub struct Choices {
    /// Whether `awaited` has any, for hooks to read without its lock.
    has_awaited: AtomicBool,
    /// Oldest first.
    awaited: Mutex<Vec<AwaitedChoice>>,
    known: Mutex<HashSet<&'static Choice>>,
}

impl Choices {
    #[inline]
    pub fn has_awaited(&self) -> bool {
        self.has_awaited.load(Relaxed)
    }

    pub fn with_awaited<T>(&self, work: impl FnOnce(&mut Vec<AwaitedChoice>) -> T) -> T {
        let mut awaited = self.awaited.lock();
        let result = work(&mut awaited);
        let excess = awaited.len().saturating_sub(MOST_AWAITED);
        awaited.drain(..excess);
        self.has_awaited.store(!awaited.is_empty(), Relaxed);
        result
    }

    /// There are few choices, and each is kept for good.
    pub fn intern(&self, choice: Choice) -> &'static Choice {
        let mut known = self.known.lock();
        let choice = known.get(&choice).copied().unwrap_or_else(|| Box::leak(Box::new(choice)));
        known.insert(choice);
        choice
    }
}
