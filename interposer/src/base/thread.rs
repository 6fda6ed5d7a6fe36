//! What each thread remembers. Nothing here allocates or needs a destructor.

use std::cell::Cell;

/// Ranks that one process can hold. A [`BatchRanks`] has a bit for each.
pub const MAX_RANKS: usize = 64;

/// Every field must be valid, and at its start, as zero bytes.
pub struct Thread {
    /// Inside a real NCCL call, which may call NCCL's public functions again.
    pub in_nccl: ReentryFlag,
    /// Inside a real driver call, which another tool's hook may route through us again, or inside a back end, whose
    /// calls to the driver are not the job's.
    pub in_driver: ReentryFlag,
    /// Inside a poll of our own; see `sync::nonblocking`.
    pub polling: ReentryFlag,
    /// Counted among the threads that are launching; see `sync::gate`.
    pub inside_gate: ReentryFlag,
    /// The ranks of the NCCL call that is launching, and whether it has yet to launch a kernel.
    pub launching: Cell<BatchRanks>,
    pub before_first_launch: Cell<bool>,
    /// Whether a back end or another source has been told of its waiting calls, and so must be told of their launch.
    pub has_followed_calls: Cell<bool>,
    /// Open `ncclGroupStart` calls. NCCL keeps this per thread too.
    pub group_depth: Cell<u32>,
    /// The outermost groups that it has ended, modulo 65,536.
    groups_ended: Cell<u16>,
    /// Whether `sources::exchanges` has sends or receives of its open group.
    pub has_transfers: Cell<bool>,
    /// See `sites::Stacks::sample`.
    pub stacks_sampled: Cell<u32>,
    pub next_stack_sample: Cell<u64>,
    /// The ranks for which it has made a communicator, as a bit for each.
    pub made_comms_for: Cell<u64>,
    /// A bit for each of the process's ranks with calls that NCCL has not launched yet.
    waiting_slots: Cell<u64>,
    calls: [Cell<u32>; MAX_RANKS],
}

/// Tells live threads apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadId(pub usize);

/// A thread, as far as the life of a range depends on it.
#[derive(Clone, Copy)]
pub struct Caller {
    pub thread: ThreadId,
    pub is_in_group: bool,
}

// In a shared library, `thread_local!` calls `__tls_get_addr` on x86_64, which may lock and allocate
// after any `dlopen`. A preloaded library's block has a fixed place, and stable Rust can only say so
// in assembly.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .tbss.rangeshim_thread, \"awT\", @nobits",
    ".globl rangeshim_thread",
    ".hidden rangeshim_thread",
    ".type rangeshim_thread, @tls_object",
    ".balign {align}",
    "rangeshim_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn address() -> *const Thread {
    let address;
    // SAFETY: this is the ABI's initial-exec sequence. It reads two words that never change for a thread.
    unsafe {
        std::arch::asm!(
            "mov {0}, fs:0",
            "add {0}, [rip + rangeshim_thread@GOTTPOFF]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
    }
    address
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn address() -> *const Thread {
    // SAFETY: zero bytes are a valid `Thread`.
    thread_local!(static THREAD: Thread = const { unsafe { std::mem::zeroed() } });
    THREAD.with(std::ptr::from_ref)
}

impl Thread {
    #[inline(always)]
    pub fn with<T>(work: impl FnOnce(&Thread) -> T) -> T {
        // SAFETY: the block is this thread's own, starts as zero bytes, and lasts as long as the thread.
        work(unsafe { &*address() })
    }

    #[inline]
    pub fn id(&self) -> ThreadId {
        ThreadId(std::ptr::from_ref(self) as usize)
    }

    /// What a trace calls the calling thread.
    pub fn short_id() -> u32 {
        // SAFETY: the function has no preconditions.
        unsafe { libc::pthread_self() as u32 }
    }

    /// The journal's number for its open group. It is never 0, and threads start from different ones.
    #[inline(always)]
    pub fn group_number(&self) -> u16 {
        self.groups_ended.get().wrapping_add((self.id().0 >> 11) as u16) | 1 << 15
    }

    #[inline(always)]
    pub fn next_group(&self) {
        self.groups_ended.set(self.groups_ended.get().wrapping_add(1));
    }

    pub fn as_caller(&self) -> Caller {
        Caller { thread: self.id(), is_in_group: self.group_depth.get() != 0 }
    }

    /// Notes calls of the rank in `slot` that the next launch will carry, and says whether they are its first.
    #[inline(always)]
    pub fn add_calls(&self, slot: usize, calls: u32) -> bool {
        let earlier = if self.waiting_slots.get() & (1 << slot) == 0 { 0 } else { self.calls[slot].get() };
        self.calls[slot].set(earlier.saturating_add(calls));
        self.waiting_slots.set(self.waiting_slots.get() | 1 << slot);
        earlier == 0
    }

    #[inline(always)]
    pub fn waiting_ranks(&self) -> BatchRanks {
        BatchRanks { slots: self.waiting_slots.get(), has_calls: true }
    }

    /// The ranks with calls waiting, which are now forgotten.
    #[inline]
    pub fn take_batch(&self) -> BatchRanks {
        BatchRanks { slots: self.waiting_slots.take(), has_calls: true }
    }

    /// How many calls the rank in `slot` had in the last batch that it was part of.
    pub fn calls_of(&self, slot: usize) -> u64 {
        self.calls[slot].get().into()
    }
}

/// The ranks whose work one call launches.
#[derive(Clone, Copy, Default)]
pub struct BatchRanks {
    slots: u64,
    has_calls: bool,
}

impl BatchRanks {
    /// A lone kernel of the rank in `slot`.
    pub fn kernel_of(slot: usize) -> BatchRanks {
        BatchRanks { slots: 1 << slot, has_calls: false }
    }

    #[inline]
    pub fn slots(self) -> impl Iterator<Item = usize> {
        let remaining = std::iter::successors(Some(self.slots), |slots| Some(slots & slots.wrapping_sub(1)));
        remaining.take_while(|slots| *slots != 0).map(|slots| slots.trailing_zeros() as usize)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.slots == 0
    }

    /// Whether it has the work of more than one rank.
    pub fn has_several(self) -> bool {
        self.slots.count_ones() > 1
    }

    pub fn contains(self, slot: usize) -> bool {
        self.slots & (1 << slot) != 0
    }

    /// How many NCCL calls the rank in `slot` has in this batch of `thread`.
    pub fn calls_of(self, slot: usize, thread: &Thread) -> u64 {
        if self.has_calls { thread.calls_of(slot) } else { 0 }
    }
}

/// Guards against re-entry.
pub struct ReentryFlag(Cell<bool>);

impl ReentryFlag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Sets the flag while `work` runs, also if a C++ exception or a cancellation ends it.
    #[inline]
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(&self.0, self.0.replace(true));
        work()
    }

    /// A cheaper [`ReentryFlag::during`], for a flag that is known not to be set.
    #[inline(always)]
    pub fn during_unset<T>(&self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(&self.0, false);
        self.0.set(true);
        work()
    }
}

struct Restore<'a>(&'a Cell<bool>, bool);

impl Drop for Restore<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}
