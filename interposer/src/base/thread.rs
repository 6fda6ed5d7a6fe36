//! The library's thread-local state. Nothing here allocates or needs a destructor.

use std::cell::Cell;

/// The most ranks that one process can hold, because [`BatchRanks`] has one bit of a `u64` for each rank.
pub const MAX_RANKS: usize = 64;

/// What the library remembers for each of the job's threads. No constructor runs: the memory starts as zero bytes, so
/// zero must be a valid first value for every field.
pub struct Thread {
    /// Set while the thread is inside a real NCCL call, which may call NCCL's public functions again.
    pub in_nccl: ReentryFlag,
    /// Set while the thread's calls to the CUDA driver are not the job's own. That is so inside a real driver call,
    /// which another tool's hook may route through us again, and inside our own measuring code in `backends`.
    pub in_driver: ReentryFlag,
    /// Set while the thread calls `ncclCommGetAsyncError` for us and not for the job; see `sync::nonblocking`.
    pub polling: ReentryFlag,
    /// Set while this thread is counted as launching NCCL work by `sync::gate`, which holds such launches back while a
    /// profiler starts or stops.
    pub inside_gate: ReentryFlag,
    /// The ranks whose work the thread's current NCCL call is launching.
    pub launching: Cell<BatchRanks>,
    /// Set from the start of an NCCL call that launches work until that call's first kernel launch.
    pub before_first_launch: Cell<bool>,
    /// Whether some of our code, such as the timing of calls, is tracking NCCL calls that this thread has made and NCCL
    /// has not launched yet. That code must then be told when they launch.
    pub has_followed_calls: Cell<bool>,
    /// How many `ncclGroupStart` calls of the thread have had no `ncclGroupEnd` yet. NCCL keeps this count per thread
    /// too.
    pub group_depth: Cell<u32>,
    /// How many outermost NCCL groups the thread has ended, modulo 65,536.
    groups_ended: Cell<u16>,
    /// Whether the thread's open NCCL group has sends or receives that `sources::exchanges` has saved, to check at the
    /// group's end whether they form an all-to-all.
    pub has_transfers: Cell<bool>,
    /// Whether the thread's open NCCL group has calls that manage communicators, which NCCL carries out at its end.
    pub has_deferred_calls: Cell<bool>,
    /// The time of day by which the thread will have earned what `sites::Stacks::sample` has spent on reading its
    /// stack.
    pub stack_reads_paid_until: Cell<u64>,
    /// A bit for each of the process's ranks for which the thread has made a communicator.
    pub made_comms_for: Cell<u64>,
    /// A bit for each of the process's ranks for which the thread has made calls that NCCL has not launched yet.
    waiting_slots: Cell<u64>,
    /// For each of the process's ranks, how many NCCL calls of this thread await launch. If none does, the entry keeps
    /// the count from the thread's last launch for that rank.
    calls: [Cell<u32>; MAX_RANKS],
}

/// Identifies a live thread by the address of its [`Thread`]. A later thread may get the id of one that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadId(pub usize);

/// The facts about a thread that launches GPU work which decide whether a profiler range opens or closes at that
/// launch.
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

/// Returns the address of the calling thread's [`Thread`]: the thread pointer, plus an offset that the loader fixed.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn address() -> *const Thread {
    let address;
    // SAFETY: this is the ABI's initial-exec sequence for thread-local memory. It reads the thread pointer and our
    // variable's offset from it, and neither ever changes for a thread.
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

/// Returns the address of the calling thread's [`Thread`], which on this architecture is an ordinary `thread_local!`.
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
        // SAFETY: `address` gives this thread's own thread-local `Thread`, which starts as valid zero bytes and lasts
        // as long as the thread.
        work(unsafe { &*address() })
    }

    #[inline]
    pub fn id(&self) -> ThreadId {
        ThreadId(std::ptr::from_ref(self) as usize)
    }

    /// Returns the id that our traces of GPU work give the calling thread: the low 32 bits of its `pthread_t`.
    pub fn short_id() -> u32 {
        // SAFETY: the function has no preconditions.
        unsafe { libc::pthread_self() as u32 }
    }

    /// Returns the number that marks the calls of the thread's open NCCL group as one group in the rank's journal (its
    /// record of calls). The number is never 0, because the journal uses 0 for "no group".
    #[inline(always)]
    pub fn group_number(&self) -> u16 {
        self.number_of_group_after(self.groups_ended.get())
    }

    pub fn number_of_ended_group(&self) -> u16 {
        self.number_of_group_after(self.groups_ended.get().wrapping_sub(1))
    }

    /// Returns the number of the group that follows `groups_ended` outermost groups of this thread.
    #[inline(always)]
    fn number_of_group_after(&self, groups_ended: u16) -> u16 {
        const NEVER_ZERO: u16 = 1 << 15;
        // So that threads seldom use the same group number, each counts from a start of its own. The start is taken
        // from those bits of this struct's address that differ between threads.
        let first_number = (self.id().0 >> 11) as u16;
        groups_ended.wrapping_add(first_number) | NEVER_ZERO
    }

    #[inline(always)]
    pub fn next_group(&self) {
        self.groups_ended.set(self.groups_ended.get().wrapping_add(1));
    }

    /// Whether the thread has made a communicator, or has enqueued work on one.
    pub fn has_used_nccl(&self) -> bool {
        self.made_comms_for.get() != 0 || self.calls.iter().any(|calls| calls.get() != 0)
    }

    pub fn as_caller(&self) -> Caller {
        Caller { thread: self.id(), is_in_group: self.group_depth.get() != 0 }
    }

    /// Adds `calls` to the count of NCCL calls that this thread has made for one rank, and whose kernels NCCL has not
    /// launched yet. `slot` is that rank's index among the ranks of this process. Returns whether the count was 0
    /// before.
    #[inline(always)]
    pub fn add_calls(&self, slot: usize, calls: u32) -> bool {
        // When a rank's NCCL calls are launched, only its bit in `waiting_slots` is cleared, and its count in `calls`
        // is left stale. So with a clear bit, the rank has no unlaunched calls, whatever is stored.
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

    /// Returns the ranks that have unlaunched NCCL calls on this thread, and marks all those calls as launched.
    #[inline]
    pub fn take_batch(&self) -> BatchRanks {
        BatchRanks { slots: self.waiting_slots.take(), has_calls: true }
    }

    /// Returns how many NCCL calls a rank had in this thread's latest group, ungrouped call or graph replay for that
    /// rank. `slot` is the rank's index in this process.
    pub fn calls_of(&self, slot: usize) -> u64 {
        self.calls[slot].get().into()
    }
}

/// The ranks that have work in one batch, which is what a thread hands to the GPU at once: an ungrouped NCCL call, a
/// whole group, a graph's replay, or a lone kernel.
#[derive(Clone, Copy, Default)]
pub struct BatchRanks {
    /// A bit for each rank that has work in the batch. The bit's position is the rank's slot: its index in this
    /// process.
    slots: u64,
    /// False if the GPU work is a single kernel launch, and so holds no NCCL call.
    has_calls: bool,
}

impl BatchRanks {
    /// Describes GPU work that is a single kernel launch and no NCCL call, for the rank with index `slot` in this
    /// process.
    pub fn kernel_of(slot: usize) -> BatchRanks {
        BatchRanks { slots: 1 << slot, has_calls: false }
    }

    /// Returns the index in this process (the slot) of each rank in this set, lowest first.
    #[inline]
    pub fn slots(self) -> impl Iterator<Item = usize> {
        // `slots & (slots - 1)` clears the lowest bit that is set.
        let remaining = std::iter::successors(Some(self.slots), |slots| Some(slots & slots.wrapping_sub(1)));
        remaining.take_while(|slots| *slots != 0).map(|slots| slots.trailing_zeros() as usize)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.slots == 0
    }

    /// Whether this set has more than one rank, as when one NCCL group spans several GPUs of the process.
    pub fn has_several(self) -> bool {
        self.slots.count_ones() > 1
    }

    pub fn contains(self, slot: usize) -> bool {
        self.slots & (1 << slot) != 0
    }

    /// How many NCCL calls the rank with index `slot` has in this batch of GPU work, which `thread` launches at once.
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

    /// Sets this flag while `work` runs. The old value is restored even if a C++ exception or a thread cancellation
    /// ends `work`.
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
