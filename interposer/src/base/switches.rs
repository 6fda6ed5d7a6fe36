//! The global switches that decide whether a hook does more than forward its call to the real function. The hooks'
//! entry points (thunks) read `OBSERVING`, `FOLLOWING_LABELS` and `LAUNCH_WATCH` in assembly.
//!
//! `control::policy` sets the switches from the policy, which says what the user wants measured.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// While this is 0, the hooks of NCCL's calls only forward to the real functions. It starts at 1, so that the first
/// call of any kind reaches our start-up code, which reads the settings from the environment.
pub static OBSERVING: AtomicUsize = AtomicUsize::new(1);

/// While this is 0, the hooks of the job's labels only forward to PyTorch and NVTX. It starts at `LABELS_UNDECIDED`, so
/// that the first label reaches our code, which looks at the environment.
pub static FOLLOWING_LABELS: AtomicUsize = AtomicUsize::new(LABELS_UNDECIDED);
const LABELS_UNDECIDED: usize = 2;

/// While this is 0, the hooks of kernel launches only forward to the driver. All reasons to look at launches share this
/// one word, so that a hook's entry point needs only one comparison. It starts at `BY_NAME`, so that the first launch
/// reaches our start-up code, which reads the settings from the environment.
///
/// ```text
/// bit   63        62        61       60          59           58..32               31..1                0
///       AWAITED   TRACING   PROBED   ONLY_NCCL   MILESTONES   count of Capturing   count of Measuring   BY_NAME
/// ```
pub static LAUNCH_WATCH: AtomicUsize = AtomicUsize::new(BY_NAME);

/// The bit of [`LAUNCH_WATCH`] that has every kernel's name checked, for one of the reasons in [`WatchedNames`].
const BY_NAME: usize = 1;

static WATCHING_ALL_NAMES: AtomicBool = AtomicBool::new(true);
static WATCHING_PROVIDERS: AtomicBool = AtomicBool::new(false);

/// The kernels that the hooks must know by their names.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct WatchedNames {
    /// Any kernel may matter, NCCL's too: for a `kernel=` selector, for signs of a statically linked NCCL, or to find
    /// the kernels of a non-blocking communicator.
    pub all: bool,
    /// The kernels that communicate and are not NCCL's are to be counted as calls.
    pub of_providers: bool,
}

/// The bit of [`LAUNCH_WATCH`] that says that CUPTI is attached, or is about to be, to trace for `rangeshim explain`.
const TRACING: usize = 1 << 62;

/// The bit of [`LAUNCH_WATCH`] by which the background thread learns whether the job still launches kernels. That
/// thread sets the bit, and the next launch clears it.
const AWAITED: usize = 1 << 63;

/// The bit of [`LAUNCH_WATCH`] by which the sampler of `rangeshim explain` asks to hear of one launch, which clears it.
const PROBED: usize = 1 << 61;

/// The bit of [`LAUNCH_WATCH`] that the sampler sets as it starts, and that the first launch outside NCCL clears.
const ONLY_NCCL: usize = 1 << 60;

/// The bit of [`LAUNCH_WATCH`] that is set during a round of [milestones](crate::sync::milestones).
const MILESTONES: usize = 1 << 59;

static WINDOW_IS_OPEN: AtomicBool = AtomicBool::new(false);

static GATE_IN_USE: AtomicBool = AtomicBool::new(false);

/// A temporary reason to look at kernel launches. [`LAUNCH_WATCH`] holds a count for each reason.
#[derive(Clone, Copy)]
pub enum WatchReason {
    /// A profiler range is open, or an NCCL call that we time is launching its kernels.
    Measuring,
    /// A stream is being captured into a graph.
    Capturing,
}

impl WatchReason {
    /// Returns what must be added to the word [`LAUNCH_WATCH`] to raise this reason's count by one, which is the value
    /// of that count's lowest bit. The word packs a count for each reason to look at kernel launches: `Measuring` in
    /// bits 1 to 31, and `Capturing` in bits 32 to 58. The other bits are flags.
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

pub fn following_labels() -> bool {
    FOLLOWING_LABELS.load(Relaxed) == 1
}

pub fn set_following_labels(is_following: bool) {
    FOLLOWING_LABELS.store(is_following.into(), Release);
}

/// Lets `decide` say whether labels are followed, unless that has been said already.
pub fn decide_on_labels(decide: impl FnOnce() -> bool) {
    if FOLLOWING_LABELS.load(Relaxed) == LABELS_UNDECIDED {
        _ = FOLLOWING_LABELS.compare_exchange(LABELS_UNDECIDED, decide().into(), Release, Relaxed);
    }
}

pub fn watch_launches(reason: WatchReason) {
    LAUNCH_WATCH.fetch_add(reason.unit(), Relaxed);
}

pub fn unwatch_launches(reason: WatchReason) {
    LAUNCH_WATCH.fetch_sub(reason.unit(), Relaxed);
}

/// Sets the `AWAITED` bit, which the job's next kernel launch clears. [`stop_awaiting_a_launch`] then tells whether a
/// launch has come.
pub fn await_a_launch() {
    LAUNCH_WATCH.fetch_or(AWAITED, Relaxed);
}

/// Clears the bit that [`await_a_launch`] sets. Returns true if the bit was still set, which means that no kernel was
/// launched meanwhile.
pub fn stop_awaiting_a_launch() -> bool {
    take_bit(AWAITED)
}

pub fn set_leaving_milestones(is_leaving: bool) {
    set_bit(MILESTONES, is_leaving);
}

#[inline]
pub fn leaving_milestones() -> bool {
    LAUNCH_WATCH.load(Relaxed) & MILESTONES != 0
}

/// Sets or clears the request that the job's next launch report itself to the sampler.
pub fn set_probed(is_probed: bool) {
    set_bit(PROBED, is_probed);
}

pub fn is_probed() -> bool {
    LAUNCH_WATCH.load(Relaxed) & PROBED != 0
}

/// Whether this launch is the one that the sampler has asked to hear of.
#[inline]
pub fn take_probe() -> bool {
    take_bit(PROBED)
}

/// Sets or clears the request that the job's next launch outside NCCL report itself to the sampler.
pub fn set_only_nccl_has_launched(is_so: bool) {
    set_bit(ONLY_NCCL, is_so);
}

/// Whether all kernels that the process has launched since the sampler started are NCCL's.
pub fn only_nccl_has_launched() -> bool {
    LAUNCH_WATCH.load(Relaxed) & ONLY_NCCL != 0
}

/// Whether this launch, which is made outside NCCL, is the first such launch since the sampler started.
#[inline]
pub fn take_first_own_launch() -> bool {
    take_bit(ONLY_NCCL)
}

/// Whether the process takes part in a window of `rangeshim explain`: from before its first try to attach CUPTI, until
/// its trace is saved. The job's times are not its usual ones meanwhile.
pub fn window_is_open() -> bool {
    WINDOW_IS_OPEN.load(Relaxed)
}

pub fn set_window_is_open(is_open: bool) {
    WINDOW_IS_OPEN.store(is_open, Relaxed);
}

/// Whether any profiler range is open, or any NCCL call that we time is launching its kernels.
pub fn measuring() -> bool {
    LAUNCH_WATCH.load(Relaxed) % WatchReason::Capturing.unit() >= WatchReason::Measuring.unit()
}

pub fn tracing() -> bool {
    LAUNCH_WATCH.load(Relaxed) & TRACING != 0
}

pub fn set_tracing(is_tracing: bool) {
    set_bit(TRACING, is_tracing);
}

/// Sets which kernels the hooks must know by their names, and returns whether that has changed.
pub fn set_watched_names(wanted: WatchedNames) -> bool {
    let before = WatchedNames {
        all: WATCHING_ALL_NAMES.swap(wanted.all, Relaxed),
        of_providers: WATCHING_PROVIDERS.swap(wanted.of_providers, Relaxed),
    };
    set_bit(BY_NAME, wanted.all || wanted.of_providers);
    before != wanted
}

/// Sets or clears one `bit` of [`LAUNCH_WATCH`], and leaves the other bits as they are. That word holds all the reasons
/// for which our hooks must look at kernel launches.
fn set_bit(bit: usize, is_set: bool) {
    if is_set {
        LAUNCH_WATCH.fetch_or(bit, Relaxed);
    } else {
        LAUNCH_WATCH.fetch_and(!bit, Relaxed);
    }
}

/// Clears one `bit` of [`LAUNCH_WATCH`], and returns whether it was set. Of several threads, only one finds it set.
#[inline]
fn take_bit(bit: usize) -> bool {
    LAUNCH_WATCH.load(Relaxed) & bit != 0 && LAUNCH_WATCH.fetch_and(!bit, Relaxed) & bit != 0
}

pub fn watching_all_names() -> bool {
    WATCHING_ALL_NAMES.load(Relaxed)
}

pub fn watching_providers() -> bool {
    WATCHING_PROVIDERS.load(Relaxed)
}

/// Whether checking kernels' names is the only reason to look at launches. A kernel whose name is known not to matter
/// can then be forwarded to the driver at once.
#[inline(always)]
pub fn watching_names_only() -> bool {
    LAUNCH_WATCH.load(Relaxed) == BY_NAME
}

/// Like [`watching_names_only`], during a round of milestones.
#[inline]
pub fn watching_names_and_milestones_only() -> bool {
    LAUNCH_WATCH.load(Relaxed) == BY_NAME | MILESTONES
}

/// Whether NCCL launches must go through `sync::gate`. They must if our measuring code may have to hold them back while
/// it waits for the GPU, as when it starts or stops a profiler.
#[inline]
pub fn gate_in_use() -> bool {
    GATE_IN_USE.load(Relaxed)
}

pub fn set_gate_in_use(in_use: bool) {
    GATE_IN_USE.store(in_use, Relaxed);
}

/// Makes the hooks only forward their calls. Kernel launches are still watched for the profiler ranges and stream
/// captures that are already under way.
pub fn turn_off() {
    set_gate_in_use(false);
    set_leaving_milestones(false);
    set_watched_names(WatchedNames::default());
    set_observing(false);
    set_following_labels(false);
}

/// Makes all hooks only forward their calls in a forked child, which has none of its parent's profiler ranges or stream
/// captures.
pub fn reset_after_fork() {
    turn_off();
    LAUNCH_WATCH.store(0, Relaxed);
}
