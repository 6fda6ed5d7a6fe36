//! Handles kernel launches: records those that lie inside a profiler range, tries kernels against the `kernel=`
//! selectors, and finds those that communicate without being NCCL's.

use once_cell::race::OnceBox;
use rangeshim_protocol::KernelName;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::trace::Launched;

use crate::backends::tracing;
use crate::base::thread::{BatchRanks, Thread};
use crate::base::{guard, switches};
use crate::control::{membership, startup};
use crate::cuda::driver::{CudaResult, DeviceStream, Driver, Function, Grid, Stream};
use crate::cuda::kernel_arguments::LaunchArguments;
use crate::cuda::kernel_skip_cache;
use crate::loader::scope;
use crate::ranges;
use crate::sources::{graphs, probes, providers, streams};
use crate::state::backend::NcclWork;
use crate::state::comm;
use crate::state::event::Event;
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;
use crate::sync::{capture, gate, milestones, siblings};

const UNNAMED: &str = "(unnamed)";

const STATIC_NCCL: &str = "NCCL's kernels run here, but its calls cannot be seen: it is linked statically, or opened with \
    RTLD_DEEPBIND. So op= matches nothing, and NCCL's kernels get no range. kernel= still works for other kernels, and `app` \
    for the job's own markers. To profile collectives, use a build that loads libnccl.so.2, as PyTorch's wheels on PyPI do";

const NONBLOCKING_NCCL: &str =
    "NCCL's kernels on a non-blocking communicator do not match kernel=; select their calls by op=";

/// The arguments of a kernel launch, apart from the kernel itself.
#[derive(Clone, Copy)]
pub struct Launch {
    pub stream: Stream,
    pub grid: Grid,
    /// The address of the driver's `kernelParams`: an array with a pointer to each of the kernel's arguments, or null.
    pub parameters: usize,
}

/// Handles a call of any of the driver's kernel launch functions. A kernel that is known to match no selector is
/// forwarded at once, unless we have another reason than its name to look at the launch. `shape` gives the launch's
/// stream and grid. It is a closure, so that they are never read for such a kernel.
#[inline(always)]
pub fn launch(function: Function, shape: impl Fn() -> Launch, mut forward: impl FnMut() -> CudaResult) -> CudaResult {
    if switches::watching_names_only() && kernel_skip_cache::contains(function) {
        // Inside an NCCL call, a profiler range may open only at the call's first kernel launch. In case this launch is
        // inside one, note that a kernel has now been launched.
        Thread::with(|thread| thread.before_first_launch.set(false));
        return forward();
    }
    // Only a copy has its address taken. The fast path can then leave the job's arguments where they are, and jump to
    // the driver.
    observe(function, shape(), &mut { forward })
}

/// The slow path of a kernel launch. The kernel is always forwarded, but may also open a profiler range, be timed, be
/// listed in an open range, or be added to our record of a CUDA graph. It is only forwarded if the launch is our own or
/// the driver's, or if the kernel is not identified, as when nothing is selected.
#[cold]
fn observe(
    function: Function,
    Launch { stream, grid, parameters }: Launch,
    forward: &mut dyn FnMut() -> CudaResult,
) -> CudaResult {
    // Tell the background thread, which looks for hangs, that the job still launches kernels.
    switches::stop_awaiting_a_launch();
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        probes::answer(thread, stream);
        milestones::before_launch(thread, stream);
        if switches::watching_names_and_milestones_only() && kernel_skip_cache::contains(function) {
            thread.before_first_launch.set(false);
            return forward();
        }
        let Some(IdentifiedKernel { name, matched }) =
            guard::contain(|| identify(function, stream, grid, thread)).flatten()
        else {
            return thread.in_driver.during(forward);
        };
        let record_as_call = || {
            // SAFETY: `parameters` is what the job has passed to the launch of `function` that this hook is handling.
            let arguments = unsafe { LaunchArguments::new(Driver::get()?, function, parameters) };
            providers::record(name, &arguments, stream, thread)
        };
        let is_call = name.family.is_some() && guard::contain(record_as_call).flatten().is_some();
        // This closure forwards the kernel launch, with CUDA events around it if it is being timed, and logs it if
        // `rangeshim explain` is tracing. It then adds the kernel's name to our record of the CUDA graph if the stream
        // is being captured, or else to the record of each profiler range that is open in its context.
        let launch = || {
            // The kernel may be timed if it is a call itself, is launched inside an NCCL call, or has an NCCL kernel's
            // name. The job's other kernels are not, even while it has an NCCL group open.
            let work = (is_call || thread.in_nccl.is_set() || name.is_nccl()).then_some(NcclWork::Kernel(name));
            let launched = if name.communicates() { Launched::NcclKernel } else { Launched::Other };
            let forward = || tracing::around_launch(stream, launched, 1, || thread.in_driver.during(forward));
            let result = ranges::around_kernel(thread, stream, grid, work, forward);
            if result.is_success() {
                guard::contain(|| match capture::records(stream) {
                    true => graphs::add_kernel(stream, name, grid),
                    false => ranges::record_kernels([name], stream),
                });
            }
            result
        };
        let is_first_kernel_of_nccl_call = thread.before_first_launch.replace(false);
        // Launch the kernel. If one of the user's `kernel=` selectors matches it, `matched` holds the launching rank,
        // and a profiler range may open before the launch and close after it. If the kernel is launched from inside an
        // NCCL call, such a range does not close until that call returns.
        match matched {
            _ if is_call => ranges::around_batch(thread, thread.take_batch(), Flags::NONE, launch),
            Some(rank) if thread.in_nccl.is_set() => {
                open_inside_nccl(rank, thread, is_first_kernel_of_nccl_call);
                launch()
            }
            Some(rank) => ranges::around_batch(thread, BatchRanks::kernel_of(rank.slot), Flags::NONE, launch),
            None => launch(),
        }
    })
}

/// Opens the profiler range of a selected kernel that NCCL is about to launch, if it is the first kernel of the
/// enclosing NCCL call; otherwise the range is left to a later match. Opening may wait for the GPU to be idle, which
/// could deadlock after the first kernel: that one may need network work or other GPUs' kernels that NCCL has yet to
/// post. The range closes when the enclosing NCCL call returns.
fn open_inside_nccl(rank: &Rank, thread: &Thread, is_first_launch: bool) {
    if !is_first_launch {
        guard::contain(|| ranges::pass_over(rank, thread, Refusal::NotFirstLaunch));
        return;
    }
    // Opening a profiler range may wait until no thread is inside a call that launches NCCL work. This thread is inside
    // one, and would wait for itself, so it is left out of the count of such threads while it opens the range.
    gate::outside_gate(thread, || {
        // Get how many of the rank's NCCL calls this thread is launching, which is several for an NCCL group. A
        // profiler range that opens here contains them all.
        let calls = thread.calls_of(rank.slot);
        // Not every match gets a range: this opens one only if the selector's `skip=`, `every=` and `count=` picked it.
        if ranges::open_if_picked(rank, thread, Flags::NONE, calls) {
            ranges::add_calls(rank, calls);
        }
        // If a profiled rank on another thread of the process opens its range at this kernel, wait until it has.
        siblings::hold_before(thread.launching.get());
    });
}

/// A kernel that the job is launching.
struct IdentifiedKernel {
    name: &'static KernelName,
    /// The rank that launches the kernel, if a `kernel=` selector matches the kernel.
    matched: Option<&'static Rank>,
}

/// Looks up the name of the kernel `function`, and counts this launch for the `kernel=` selectors that match it.
/// Returns `None` if nothing is being selected or recorded, or if the kernel's device or rank cannot be found.
///
/// The result's `matched` field is the launching rank if a selector matches. It is never set for a kernel that is only
/// being captured, or for one of NCCL's that is launched outside any NCCL call.
///
/// A kernel that does not communicate and matches no selector is marked as skippable, so that later launches need no
/// lookup.
fn identify(function: Function, stream: Stream, grid: Grid, thread: &Thread) -> Option<IdentifiedKernel> {
    let process = startup::process_for_launch(function)?;
    if !switches::observing() || function.0 == 0 {
        return None;
    }
    let driver = Driver::get()?;
    let cache_entry = kernel_skip_cache::CacheEntry::of(function);
    // Each thread caches the names of the communicating kernels that it launches; for any other the driver is asked.
    let (name, is_name_new_to_process) = match cache_entry.name() {
        Some(name) => (name, false),
        None => driver.with_kernel_name(function, |name| process.kernel_name(name.unwrap_or(UNNAMED))),
    };
    // A report warns of a `--comm-kernel` that matches none of the names in the journals. A rank that is made later
    // gets the names that were seen before it.
    if is_name_new_to_process && process.settings.comm_kernels.matches(name) {
        process.ranks().for_each(|rank| rank.suggest_kernel(name));
    }
    if name.family.is_some() || (thread.in_nccl.is_set() && name.is_nccl()) {
        cache_entry.keep_name(name);
    }
    // If nothing, such as a `kernel=` selector, needs kernels to be recognised by name, skip the matching. The caller
    // still needs the kernel's name, to record or time the launch.
    if !switches::watching_all_names() {
        if name.family.is_none() {
            cache_entry.mark_skippable();
        }
        return Some(IdentifiedKernel { name, matched: None });
    }
    // An NCCL kernel that is launched outside any NCCL call that we see comes from a statically linked NCCL, or from
    // the thread that NCCL runs for a non-blocking communicator.
    let is_unenclosed = name.is_nccl() && !thread.in_nccl.is_set();
    let mut matched = None;
    if is_unenclosed || process.selects_kernels() {
        let place = DeviceStream { stream, device: driver.current_device()? };
        let rank = membership::rank_on(process, thread, place)?;
        // Record a new kernel's name in the journal of every rank of the process, to suggest it to the user if a
        // `kernel=` selector matches nothing. This cannot wait until each rank launches the kernel: one that matches no
        // selector is forwarded unexamined from now on, on all GPUs.
        if is_name_new_to_process {
            process.ranks().for_each(|rank| rank.suggest_kernel(name));
        }
        // A kernel that is being captured does not run now. It is counted at each launch of its graph instead.
        if capture::records(stream) {
            return Some(IdentifiedKernel { name, matched: None });
        } else if is_unenclosed {
            note_unenclosed(rank, name, place);
        } else if count(rank, thread, name, grid, place) {
            matched = Some(rank);
        }
    }
    // What we must do at the launch of one of NCCL's kernels depends on the NCCL call that launches it, so those are
    // not skippable here.
    if matched.is_none() && !name.communicates() {
        cache_entry.mark_skippable();
    }
    Some(IdentifiedKernel { name, matched })
}

/// Notes an NCCL kernel that is launched outside any NCCL call that we see: by a statically linked NCCL, or by the
/// thread of a non-blocking communicator. Such a kernel gets no profiler range, because no call's return would tell
/// when the range can close.
fn note_unenclosed(rank: &Rank, name: &KernelName, stream: DeviceStream) {
    rank.journal().count_nccl_launch();
    // Add the kernel's CUDA stream to the streams of `rank`, unless some rank of the process has it already. If several
    // ranks share the GPU, `rank` is only a guess, and the kernel's real rank has recorded the stream if we saw its
    // NCCL call.
    if !rank.process.ranks().any(|known| known.streams.has(stream)) {
        streams::note(rank, stream);
    }
    // On the profiled ranks, warn that this NCCL kernel cannot get a profiler range. If we have seen no communicator
    // being made, the reason is that NCCL's calls bypass our hooks. Otherwise the kernel is a non-blocking
    // communicator's, which matters only if a `kernel=` selector asks for it.
    if rank.is_chosen() && !comm::any_made() {
        rank.warn(why_calls_are_unseen().into());
    } else if rank.is_chosen() && rank.plan().cursors.iter().any(|cursor| cursor.selector.matches_kernel(name)) {
        rank.warn(NONBLOCKING_NCCL.into());
    }
}

/// Returns the warning for a job whose NCCL kernels run although none of its NCCL calls reaches our hooks.
fn why_calls_are_unseen() -> &'static str {
    static WHY: OnceBox<String> = OnceBox::new();
    // NCCL's calls can bypass our hooks because a library that was loaded before ours exports NCCL's functions. If
    // there is such a library, the warning names it. Otherwise it says that NCCL is linked statically.
    WHY.get_or_init(|| {
        Box::new(scope::library_ahead_with(c"ncclAllReduce").map_or(STATIC_NCCL.into(), |nccl| {
            format!(
                "NCCL's calls cannot be seen, because another library is ahead of rangeshim's in LD_PRELOAD. Add yours at \
                 the end, as in LD_PRELOAD=$LD_PRELOAD:{}",
                nccl.display()
            )
        }))
    })
}

/// Tries a kernel against each selector, counts it for those that match its name, and returns whether any did.
pub fn count(rank: &Rank, thread: &Thread, name: &'static KernelName, grid: Grid, stream: DeviceStream) -> bool {
    let matches = rank.plan().selectors_where(|selector| selector.matches_kernel(name));
    ranges::count_matches(rank, thread, matches, Event::Kernel(name, grid), stream);
    !matches.is_empty()
}
