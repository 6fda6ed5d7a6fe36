//! Kernel launches: which are inside a range, and which a `kernel=` selector picks.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::KernelName;
use rangeshim_protocol::journal::Flags;

use crate::backends::counters::recorder;
use crate::backends::timing;
use crate::base::guard;
use crate::base::thread::{Batch, Thread};
use crate::cuda::driver::{Driver, Function, Grid, Stream};
use crate::cuda::kernel_skip_cache;
use crate::ranges::{self, DeviceStream, Event};
use crate::sources::graphs::{self, Node};
use crate::state::comm;
use crate::state::process::{self, Process};
use crate::state::rank::Rank;
use crate::sync::{capture, gate, siblings};

/// Why launches need a look: `BY_NAME`, plus `RANGE` for each open range and `CAPTURE` for each capture.
/// The first launch finds `BY_NAME` set, and reads the policy.
pub static WATCH: AtomicUsize = AtomicUsize::new(BY_NAME);
const BY_NAME: usize = 1;
pub const RANGE: usize = 2;
pub const CAPTURE: usize = 1 << 32;

const UNNAMED: &str = "(unnamed)";

const STATIC_NCCL: &str = "NCCL's kernels run here, but its calls cannot be seen: it is linked statically, or opened with \
    RTLD_DEEPBIND. So op= matches nothing, and NCCL's kernels get no range. kernel= still works for other kernels, and `app` \
    for the job's own markers. To profile collectives, use a build that loads libnccl.so.2, as PyTorch's wheels on PyPI do";

pub fn watch(reason: usize) {
    WATCH.fetch_add(reason, Relaxed);
}

pub fn unwatch(reason: usize) {
    WATCH.fetch_sub(reason, Relaxed);
}

/// Says whether every launch is to be looked at, for a `kernel=` selector or for a static NCCL.
pub fn watch_names(wanted: bool) {
    _ = if wanted { WATCH.fetch_or(BY_NAME, Relaxed) } else { WATCH.fetch_and(!BY_NAME, Relaxed) };
}

pub fn forget_all() {
    WATCH.store(0, Relaxed);
}

/// Each distinct kernel's name, demangled once. Handles are no key: they are reused after an unload.
#[derive(Default)]
pub struct KernelNames(Mutex<HashMap<&'static str, &'static KernelName>>);

impl KernelNames {
    /// The name, and whether it is new.
    fn get(&self, mangled: &str) -> (&'static KernelName, bool) {
        let mut names = self.0.lock();
        if let Some(name) = names.get(mangled) {
            return (name, false);
        }
        let name: &'static KernelName = Box::leak(Box::new(KernelName::new(mangled)));
        names.insert(&name.mangled, name);
        (name, true)
    }

    pub fn all(&self) -> Vec<&'static KernelName> {
        self.0.lock().values().copied().collect()
    }
}

/// Keeps a name to offer if a selector matches nothing. Each rank gets all that its process has seen,
/// since a kernel that is passed by on one GPU is not looked at on another.
pub fn suggest(rank: &Rank, name: &KernelName) {
    rank.bracket.with_names(None, |_| rank.journal().see_kernel(&name.base));
}

#[inline(always)]
pub fn launch(function: Function, shape: impl Fn() -> (Stream, Grid), mut forward: impl FnMut() -> c_int) -> c_int {
    if WATCH.load(Relaxed) == BY_NAME && kernel_skip_cache::contains(function) {
        Thread::with(|thread| thread.before_first_launch.set(false));
        return forward();
    }
    observe(function, shape(), &mut forward)
}

#[cold]
fn observe(function: Function, (stream, grid): (Stream, Grid), forward: &mut dyn FnMut() -> c_int) -> c_int {
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        let Some((name, matched)) = guard::contain(|| identify(function, stream, grid, thread)).flatten() else {
            return thread.in_driver.during(forward);
        };
        let launch = || {
            let forward = || recorder::timed(stream, grid, || thread.in_driver.during(forward));
            // A kernel that the job launches inside an open group is not that group's.
            let result = if thread.in_nccl.is_set() {
                timing::timed(thread, stream, timing::Work::Kernel(name), forward)
            } else {
                forward()
            };
            if result == 0 {
                guard::contain(|| match capture::records(stream) {
                    true => graphs::add(stream, [Node::Kernel(name)]),
                    false => record([name], stream),
                });
            }
            result
        };
        let first = thread.before_first_launch.replace(false);
        match matched {
            Some(rank) if !thread.in_nccl.is_set() => ranges::around(thread, Batch::of(rank), Flags::NONE, launch),
            Some(rank) => {
                open_inside_nccl(rank, thread, first);
                launch()
            }
            None => launch(),
        }
    })
}

/// Rule 4. NCCL posts its network work and its other GPUs' kernels after a launch, so nothing may
/// wait here once it has begun launching. The enclosing call closes the range when it returns.
fn open_inside_nccl(rank: &Rank, thread: &Thread, first: bool) {
    if !first {
        guard::contain(|| {
            ranges::pass_over(
                rank,
                thread,
                Some("it was not the first launch of its NCCL call; select the call by op="),
            )
        });
        return;
    }
    gate::outside_gate(thread, || {
        if ranges::has_picked(rank, thread) {
            ranges::before_launch(rank, thread, Flags::NONE, thread.calls_of(rank.slot));
        }
        siblings::hold_before(thread.launching.get());
    });
}

/// The kernel's name, and its rank if a selector matches it.
fn identify(
    function: Function,
    stream: Stream,
    grid: Grid,
    thread: &Thread,
) -> Option<(&'static KernelName, Option<&'static Rank>)> {
    let process = Process::wake().filter(|_| process::observing() && function.0 != 0)?;
    let (driver, cache_entry) = (Driver::get()?, kernel_skip_cache::Entry::on(function));
    let (name, is_new) = driver.with_kernel_name(function, |name| process.kernel_names.get(name.unwrap_or(UNNAMED)));
    // From a static NCCL, or from a non-blocking communicator's thread: no call that we see ends it.
    let unenclosed = name.is_nccl() && !thread.in_nccl.is_set();
    // NCCL's own are never passed by: what they need depends on the call that launches them.
    let skip_later = || (!name.is_nccl()).then(|| cache_entry.keep());
    if WATCH.load(Relaxed) & BY_NAME == 0 {
        return Some((name, None));
    }
    if !(unenclosed || process.selects_kernels()) {
        skip_later();
        return Some((name, None));
    }
    let place = DeviceStream { stream, device: driver.current_device()? };
    let rank = process.rank_on(place.device)?;
    if is_new {
        process.ranks().for_each(|rank| suggest(rank, name));
    }
    if capture::records(stream) {
        return Some((name, None));
    }
    if unenclosed {
        rank.streams.note(place);
        if rank.is_chosen() && !comm::any_made() {
            rank.warn(STATIC_NCCL.into());
        } else if rank.is_chosen() && rank.plan().cursors.iter().any(|cursor| cursor.selector.matches_kernel(name)) {
            rank.warn(
                "NCCL's kernels on a non-blocking communicator do not match kernel=; select their calls by op=".into(),
            );
        }
        return Some((name, None));
    }
    let matched = count(rank, thread, name, grid, place);
    (!matched).then(skip_later);
    Some((name, matched.then_some(rank)))
}

/// Counts a kernel against each selector, and says whether any matched.
pub fn count(rank: &Rank, thread: &Thread, name: &'static KernelName, grid: Grid, place: DeviceStream) -> bool {
    let plan = rank.plan();
    let matching = plan.cursors.iter().filter(|cursor| cursor.selector.matches_kernel(name));
    matching.map(|cursor| ranges::count(rank, thread, plan, cursor, Event::Kernel(name, grid), place)).count() != 0
}

/// Writes kernels that were launched on `stream` into the range that is open on its context.
pub fn record(names: impl IntoIterator<Item = &'static KernelName> + Clone, stream: Stream) -> Option<()> {
    let context = Driver::get().filter(|_| WATCH.load(Relaxed) % CAPTURE >= RANGE)?.context_of(stream)?;
    for rank in Process::existing()?.ranks() {
        rank.bracket.with_names(Some(context), |range| {
            let Some(index) = range else { return };
            for name in names.clone() {
                rank.journal().add_range_kernel(index, &name.mangled);
                rank.collector.recorder.add_kernel(&name.mangled);
            }
        });
    }
    Some(())
}
