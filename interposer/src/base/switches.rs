//! The global switches that decide whether a hook does more than forward its call. Thunks read two of them in assembly.
//!
//! `control::policy` sets the switches from the policy.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The switch for NCCL's calls: while it is 0, their hooks only forward. It starts at 1, so that the first call of any
/// kind reads the environment.
pub static OBSERVING: AtomicUsize = AtomicUsize::new(1);

/// The switch for kernel launches: while it is 0, their hooks only forward. All reasons to look at launches share this
/// one word, so that a thunk needs only one comparison. It starts at `BY_NAME`, so that the first launch reads the
/// environment.
///
/// ```text
/// bit   63        62        61..32                31..1                 0
///       AWAITED   TRACING   count of Capturing    count of Measuring    BY_NAME
/// ```
pub static LAUNCH_WATCH: AtomicUsize = AtomicUsize::new(BY_NAME);

/// The bit of [`LAUNCH_WATCH`] that has every kernel's name checked: for a `kernel=` selector, for signs of a
/// statically linked NCCL, or to find the kernels of a non-blocking communicator.
const BY_NAME: usize = 1;

/// The bit of [`LAUNCH_WATCH`] that says that `explain` has CUPTI attached, or is about to attach it.
const TRACING: usize = 1 << 62;

/// The bit of [`LAUNCH_WATCH`] by which the background thread learns whether the job still launches kernels. That
/// thread sets the bit, and the next launch clears it.
const AWAITED: usize = 1 << 63;

static GATE_IN_USE: AtomicBool = AtomicBool::new(false);

/// A temporary reason to look at kernel launches. [`LAUNCH_WATCH`] holds a count for each reason.
#[derive(Clone, Copy)]
pub enum WatchReason {
    /// A range is open, or a timed call is launching.
    Measuring,
    /// A stream is being captured into a graph.
    Capturing,
}

impl WatchReason {
    /// Returns the amount by which [`LAUNCH_WATCH`] grows when this reason's count grows by one.
    const fn unit(self) -> usize {
        match self {
            WatchReason::Measuring => 2,
            WatchReason::Capturing => 1 << 32,
        }
    }
}

#[inline]
pub fn observing() -> bool {
    OBSERVING.load(Relaxed) != 0
}

pub fn set_observing(observing: bool) {
    OBSERVING.store(observing.into(), Release);
}

pub fn watch_launches(reason: WatchReason) {
    LAUNCH_WATCH.fetch_add(reason.unit(), Relaxed);
}

pub fn unwatch_launches(reason: WatchReason) {
    LAUNCH_WATCH.fetch_sub(reason.unit(), Relaxed);
}

/// Sets a flag that the job's next kernel launch clears. [`stop_awaiting_a_launch`] then tells whether a launch has
/// come.
pub fn await_a_launch() {
    LAUNCH_WATCH.fetch_or(AWAITED, Relaxed);
}

/// Clears the flag of [`await_a_launch`]. Returns true if the flag was still set, which means that no kernel was
/// launched meanwhile.
pub fn stop_awaiting_a_launch() -> bool {
    LAUNCH_WATCH.load(Relaxed) & AWAITED != 0 && LAUNCH_WATCH.fetch_and(!AWAITED, Relaxed) & AWAITED != 0
}

/// Whether any range is open, or any timed call is launching.
pub fn measuring() -> bool {
    LAUNCH_WATCH.load(Relaxed) % WatchReason::Capturing.unit() >= WatchReason::Measuring.unit()
}

pub fn tracing() -> bool {
    LAUNCH_WATCH.load(Relaxed) & TRACING != 0
}

pub fn set_tracing(is_tracing: bool) {
    set_bit(TRACING, is_tracing);
}

pub fn set_watching_names(wanted: bool) {
    set_bit(BY_NAME, wanted);
}

/// Sets or clears one `bit` of the switch for kernel launches, and leaves the other bits as they are.
fn set_bit(bit: usize, is_set: bool) {
    if is_set {
        LAUNCH_WATCH.fetch_or(bit, Relaxed);
    } else {
        LAUNCH_WATCH.fetch_and(!bit, Relaxed);
    }
}

pub fn watching_names() -> bool {
    LAUNCH_WATCH.load(Relaxed) & BY_NAME != 0
}

/// Whether kernels' names are the only reason to look at launches, so that a kernel which is known not to match can be
/// forwarded at once.
#[inline(always)]
pub fn watching_names_only() -> bool {
    LAUNCH_WATCH.load(Relaxed) == BY_NAME
}

/// Whether a back end may wait for the GPU, and close `sync::gate` for that.
#[inline]
pub fn gate_in_use() -> bool {
    GATE_IN_USE.load(Relaxed)
}

pub fn set_gate_in_use(in_use: bool) {
    GATE_IN_USE.store(in_use, Relaxed);
}

/// Makes the library a plain forwarder, apart from the ranges and captures that are under way.
pub fn turn_off() {
    set_gate_in_use(false);
    set_watching_names(false);
    set_observing(false);
}

/// Turns all switches off in a forked child, which has none of its parent's ranges or stream captures.
pub fn reset_after_fork() {
    turn_off();
    LAUNCH_WATCH.store(0, Relaxed);
}
