//! The few words that decide whether a hook does more than forward its call. Thunks read them in assembly.
//!
//! `control::policy` derives them from the policy.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Not 0 while NCCL's calls are looked at. It starts at 1, so that the first call of any kind reads the environment.
pub static OBSERVING: AtomicUsize = AtomicUsize::new(1);

/// Not 0 while kernel launches are looked at: the sum of `BY_NAME`, `TRACING`, `AWAITED` and each [`WatchReason`] that holds. It starts at
/// `BY_NAME`, so that the first launch reads the environment.
pub static LAUNCH_WATCH: AtomicUsize = AtomicUsize::new(BY_NAME);

/// Every kernel's name is checked, for a `kernel=` selector, for signs of a static NCCL, or to find the kernels of a
/// non-blocking communicator.
const BY_NAME: usize = 1;

/// `explain` has CUPTI attached, or is about to attach it.
const TRACING: usize = 1 << 62;

/// The background thread wants to know whether any kernel is launched. The next launch clears this.
const AWAITED: usize = 1 << 63;

static GATE_IN_USE: AtomicBool = AtomicBool::new(false);

/// A passing reason to look at kernel launches. Each is counted in bits of its own.
#[derive(Clone, Copy)]
pub enum WatchReason {
    /// A range is open, or a timed call is launching.
    Measuring,
    /// A stream is being captured into a graph.
    Capturing,
}

impl WatchReason {
    /// What one of them adds to [`LAUNCH_WATCH`].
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

pub fn await_a_launch() {
    LAUNCH_WATCH.fetch_or(AWAITED, Relaxed);
}

/// Says whether a launch was still awaited.
pub fn stop_awaiting_a_launch() -> bool {
    LAUNCH_WATCH.load(Relaxed) & AWAITED != 0 && LAUNCH_WATCH.fetch_and(!AWAITED, Relaxed) & AWAITED != 0
}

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

/// In a forked child, nothing of the parent's is under way.
pub fn reset_after_fork() {
    turn_off();
    LAUNCH_WATCH.store(0, Relaxed);
}
