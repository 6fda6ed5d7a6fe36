//! The library's thread-local state. Nothing here allocates or needs a destructor.

use std::cell::Cell;

/// The most ranks that one process can hold, because [`BatchRanks`] has one bit of a `u64` for each rank.
pub const MAX_RANKS: usize = 64;

/// What the library remembers for each of the job's threads. No constructor runs: the memory starts as zero bytes, so
/// zero must be a valid first value for every field.
pub struct Thread {
    /// Set while the thread is inside a real NCCL call, which may call NCCL's public functions again.
    pub in_nccl: ReentryFlag,
    /// Set while the thread's calls to the CUDA driver are not the job's own: inside a real driver call, which another
    /// tool's hook may route through us again, and inside one of our back ends.
    pub in_driver: ReentryFlag,
    /// Set while the thread calls `ncclCommGetAsyncError` for us and not for the job; see `sync::nonblocking`.
    pub polling: ReentryFlag,
    /// Set while `sync::gate` counts this thread among those that are launching NCCL work.
    pub inside_gate: ReentryFlag,
    /// The ranks whose work the thread's current NCCL call is launching.
    pub launching: Cell<BatchRanks>,
    /// Set from the start of an NCCL call that launches work until that call's first kernel launch.
    pub before_first_launch: Cell<bool>,
    /// Whether a back end or a source has been told of the thread's unlaunched NCCL calls, and so must be told of their
    /// launch.
    pub has_followed_calls: Cell<bool>,
    /// How many `ncclGroupStart` calls of the thread have had no `ncclGroupEnd` yet. NCCL keeps this count per thread
    /// too.
    pub group_depth: Cell<u32>,
    /// How many outermost NCCL groups the thread has ended, modulo 65,536.
    groups_ended: Cell<u16>,
    /// Whether `sources::exchanges` holds sends or receives of the thread's open NCCL group.
    pub has_transfers: Cell<bool>,
    /// How many times `sites::Stacks::sample` has read the thread's stack.
    pub stacks_sampled: Cell<u32>,
    /// The earliest time at which `sites::Stacks::sample` may read the thread's stack again, once its free samples are
    /// used up.
    pub next_stack_sample: Cell<u64>,
    /// A bit for each of the process's ranks for which the thread has made a communicator.
    pub made_comms_for: Cell<u64>,
    /// A bit for each of the process's ranks for which the thread has made calls that NCCL has not launched yet.
    waiting_slots: Cell<u64>,
    /// The number of calls that each rank has in the thread's unlaunched batch, or else had in its last batch.
    calls: [Cell<u32>; MAX_RANKS],
}

/// Identifies a live thread by the address of its [`Thread`]. A later thread may get the id of one that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadId(pub usize);

/// The facts about a launching thread that decide whether a range opens or closes at its launch.
#[derive(Clone, Copy)]
pub struct Caller {
    pub thread: ThreadId,
    pub is_in_group: bool,
}

// Reserves the thread-local memory for `Thread`. In a shared library on x86_64, `thread_local!` calls `__tls_get_addr`,
// which may lock and allocate after any `dlopen`. A preloaded library's thread-local memory lies at a fixed offset from
// the thread pointer (the initial-exec model), but stable Rust can use that model only from assembly.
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

/// Returns the address of the calling thread's [`Thread`]: the thread pointer, plus the offset that the loader has fixed.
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
    /// Runs `work` with the calling thread's state.
    #[inline(always)]
    pub fn with<T>(work: impl FnOnce(&Thread) -> T) -> T {
        // SAFETY: the block is this thread's own, starts as zero bytes, and lasts as long as the thread.
        work(unsafe { &*address() })
    }

    #[inline]
    pub fn id(&self) -> ThreadId {
        ThreadId(std::ptr::from_ref(self) as usize)
    }

    /// Returns the id that traces give the calling thread: the low 32 bits of its `pthread_t`.
    pub fn short_id() -> u32 {
        // SAFETY: the function has no preconditions.
        unsafe { libc::pthread_self() as u32 }
    }

    /// Returns the number under which the journal records the calls of the thread's open NCCL group. The number is
    /// never 0, which means "no group".
    #[inline(always)]
    pub fn group_number(&self) -> u16 {
        const NEVER_ZERO: u16 = 1 << 15;
        // Each thread counts from a start of its own, taken from the bits in which threads' addresses differ.
        let first_number = (self.id().0 >> 11) as u16;
        self.groups_ended.get().wrapping_add(first_number) | NEVER_ZERO
    }

    #[inline(always)]
    pub fn next_group(&self) {
        self.groups_ended.set(self.groups_ended.get().wrapping_add(1));
    }

    pub fn as_caller(&self) -> Caller {
        Caller { thread: self.id(), is_in_group: self.group_depth.get() != 0 }
    }

    /// Adds `calls` to the unlaunched NCCL calls of the rank in `slot`. Returns whether the rank had none on this
    /// thread before.
    #[inline(always)]
    pub fn add_calls(&self, slot: usize, calls: u32) -> bool {
        let earlier = if self.waiting_slots.get() & (1 << slot) == 0 { 0 } else { self.calls[slot].get() };
        self.calls[slot].set(earlier.saturating_add(calls));
        self.waiting_slots.set(self.waiting_slots.get() | 1 << slot);
        earlier == 0
    }

    /// Returns the ranks for which the thread has made calls that NCCL has not launched yet.
    #[inline(always)]
    pub fn waiting_ranks(&self) -> BatchRanks {
        BatchRanks { slots: self.waiting_slots.get(), has_calls: true }
    }

    /// Returns the ranks that have unlaunched calls on this thread, and starts a new, empty batch.
    #[inline]
    pub fn take_batch(&self) -> BatchRanks {
        BatchRanks { slots: self.waiting_slots.take(), has_calls: true }
    }

    /// Returns how many NCCL calls the rank in `slot` has in the thread's latest batch that includes that rank.
    pub fn calls_of(&self, slot: usize) -> u64 {
        self.calls[slot].get().into()
    }
}

/// The ranks that have work in one batch, which is what a thread hands to the GPU at once: an ungrouped NCCL call, a
/// whole group, a graph's replay, or a lone kernel.
#[derive(Clone, Copy, Default)]
pub struct BatchRanks {
    /// A bit for each rank, at the rank's place among the process's ranks.
    slots: u64,
    /// False if the batch is a lone kernel, and so holds no NCCL call.
    has_calls: bool,
}

impl BatchRanks {
    /// Returns the batch that consists of one kernel of the rank in `slot`, and of no NCCL call.
    pub fn kernel_of(slot: usize) -> BatchRanks {
        BatchRanks { slots: 1 << slot, has_calls: false }
    }

    /// Returns the slot of each rank in the batch, lowest first.
    #[inline]
    pub fn slots(self) -> impl Iterator<Item = usize> {
        // `bits & (bits - 1)` clears the lowest bit that is set.
        let remaining = std::iter::successors(Some(self.slots), |slots| Some(slots & slots.wrapping_sub(1)));
        remaining.take_while(|slots| *slots != 0).map(|slots| slots.trailing_zeros() as usize)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.slots == 0
    }

    /// Whether the batch has the work of more than one rank.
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

/// A thread's flag that is set for the length of a call, so that a hook can tell when it is entered from inside that
/// call.
pub struct ReentryFlag(Cell<bool>);

impl ReentryFlag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Sets the flag while `work` runs, also if a C++ exception or a cancellation ends it.
    #[inline]
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let _restore = RestoreOnDrop { flag: &self.0, value: self.0.replace(true) };
        work()
    }

    /// A cheaper [`ReentryFlag::during`], for a flag that is known not to be set.
    #[inline(always)]
    pub fn during_unset<T>(&self, work: impl FnOnce() -> T) -> T {
        let _restore = RestoreOnDrop { flag: &self.0, value: false };
        self.0.set(true);
        work()
    }
}

/// Sets `flag` to `value` when dropped.
struct RestoreOnDrop<'a> {
    flag: &'a Cell<bool>,
    value: bool,
}

impl Drop for RestoreOnDrop<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.set(self.value);
    }
}
