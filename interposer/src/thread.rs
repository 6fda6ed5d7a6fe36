//! What each thread remembers. Nothing here allocates or needs a destructor.

use std::cell::Cell;

use crate::process::MAX_RANKS;

pub struct Thread {
    /// Inside a real NCCL call, which may call NCCL's public functions again.
    pub in_nccl: Flag,
    /// Inside a real driver call, which another tool's hook may route through us again.
    pub in_driver: Flag,
    /// Open `ncclGroupStart` calls. NCCL keeps this per thread too.
    pub group_depth: Cell<u32>,
    /// A bit for each of the process's ranks with calls that NCCL has not launched yet.
    waiting: Cell<u64>,
    calls: [Cell<u32>; MAX_RANKS],
}

/// Tells live threads apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadId(pub usize);

thread_local! {
    static THREAD: Thread = const {
        Thread {
            in_nccl: Flag(Cell::new(false)),
            in_driver: Flag(Cell::new(false)),
            group_depth: Cell::new(0),
            waiting: Cell::new(0),
            calls: [const { Cell::new(0) }; MAX_RANKS],
        }
    };
}

impl Thread {
    #[inline]
    pub fn with<T>(work: impl FnOnce(&Thread) -> T) -> T {
        THREAD.with(work)
    }

    #[inline]
    pub fn id(&self) -> ThreadId {
        ThreadId(std::ptr::from_ref(self) as usize)
    }

    /// Notes a call of the rank in `slot` that the next launch will carry.
    #[inline]
    pub fn add_call(&self, slot: usize) {
        let earlier = if self.waiting.get() & (1 << slot) == 0 { 0 } else { self.calls[slot].get() };
        self.calls[slot].set(earlier.saturating_add(1));
        self.waiting.set(self.waiting.get() | 1 << slot);
    }

    /// The slots of the ranks with calls waiting, which are now forgotten.
    #[inline]
    pub fn take_batch(&self) -> Batch {
        Batch(self.waiting.take())
    }

    /// How many calls the rank in `slot` had in the last batch that it was part of.
    pub fn calls_of(&self, slot: usize) -> u64 {
        self.calls[slot].get().into()
    }
}

/// The slots of the ranks whose work one NCCL call launches.
#[derive(Clone, Copy)]
pub struct Batch(u64);

impl Iterator for Batch {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let slot = (self.0 != 0).then(|| self.0.trailing_zeros() as usize);
        self.0 &= self.0.wrapping_sub(1);
        slot
    }
}

/// Guards against re-entry.
pub struct Flag(Cell<bool>);

impl Flag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Sets the flag while `work` runs, also if a C++ exception or a cancellation ends it.
    #[inline]
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a Cell<bool>, bool);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }
        let _restore = Restore(&self.0, self.0.replace(true));
        work()
    }
}
