//! The state that the whole process shares: the policy (what the user has asked to measure), and the process's ranks.
//! The module `control` fills it in.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::Duration;

use once_cell::race::{OnceBox, OnceRef};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rangeshim_cupti::SearchPath;
use rangeshim_protocol::request::{Request, RequestKind};
use rangeshim_protocol::{Call, CommKernels, KernelName, Layer, Overrides, Policy};

use crate::base::thread::{BatchRanks, MAX_RANKS, Thread};
use crate::files::store::Store;
use crate::sites::{Label, Layers, Stacks};
use crate::state::choices::Choices;
use crate::state::comm;
use crate::state::deferred_calls::DeferredCalls;
use crate::state::graphs::Graphs;
use crate::state::kernel_names::KernelNames;
use crate::state::milestones::Milestones;
use crate::state::nccl_copies::NcclCopies;
use crate::state::pending_comms::PendingComm;
use crate::state::plan::CallRecording;
use crate::state::rank::Rank;
use crate::state::retired::Retired;

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());

/// All that the hooks of one process share. It is made at first use and never freed. A forked child abandons it,
/// because the child could find its locks held for good.
pub struct Process {
    pub settings: Settings,
    /// The process's ranks. The array is filled from the front, under the lock of `registry`.
    ranks: [OnceRef<'static, Rank>; MAX_RANKS],
    /// The policy in force. Code under this lock may only touch memory. A library's constructor may call one of our
    /// hooks while it holds the dynamic loader's lock, so anything here that takes the loader's lock, such as `dlopen`
    /// or starting a thread, could deadlock.
    pub registry: Mutex<Registry>,
    /// Whether the policy has a `kernel=` selector. Hooks read this flag to avoid the registry's lock.
    pub selects_kernels: AtomicBool,
    /// The communicators whose handles NCCL has yet to write. This lock also guards additions to the table of
    /// communicators.
    pub pending_comms: Mutex<Vec<PendingComm>>,
    /// Whether `pending_comms` is not empty. Hooks read this flag to avoid the lock.
    pub has_pending_comms: AtomicBool,
    pub deferred_calls: DeferredCalls,
    pub milestones: Milestones,
    /// Set by the one thread that goes on to start the background thread.
    pub is_background_thread_claimed: AtomicBool,
    pub background_thread: OnceBox<std::thread::Thread>,
    pub is_tick_wanted: AtomicBool,
    /// How many threads have gone on waiting for earlier NCCL work past the usual timeout, because that work is known
    /// to be slow and not stuck.
    pub slow_waits: AtomicUsize,
    /// How many threads are waiting for another rank of the process to open its profiler range, while NCCL calls of
    /// their own are journalled but not yet launched.
    pub held_before_launch: AtomicUsize,
    /// How many calls of the job that may end a CUDA context are under way. The background thread uses no CUDA event
    /// meanwhile.
    pub contexts_ending: AtomicUsize,
    pub nccl_copies: NcclCopies,
    pub kernel_names: KernelNames,
    pub graphs: Graphs,
    pub stacks: Stacks,
    pub layers: Layers,
    pub choices: Choices,
    /// Keeps this library's queries of the job's communicators and CUDA streams from overlapping the job's own use of
    /// them. We lock it for writing while we query. The job's threads lock it for reading while they call
    /// `ncclCommGetAsyncError`, or destroy a communicator or a stream.
    pub query_lock: RwLock<()>,
    /// The background thread locks this for writing while it queries the job's streams. The job's threads lock it for
    /// reading before they end a stream, a context or the process. In a hang the driver can block a query for good, so
    /// nobody waits for this lock without a limit.
    pub pause_lock: RwLock<()>,
    pub is_exiting: AtomicBool,
}

/// The settings that environment variables give, apart from the policy (the selectors, ranks and mode).
pub struct Settings {
    /// The directory that holds this job's results and each rank's journal of NCCL calls.
    pub directory: Option<PathBuf>,
    pub policy_file: Option<PolicyFile>,
    /// How long opening or closing a profiler range waits for earlier NCCL work to end.
    pub timeout: Duration,
    /// How many of a rank's latest NCCL calls its journal holds.
    pub calls: usize,
    /// Whether the journal records, for every call, the line that made it and the algorithm that NCCL chose.
    pub sites: bool,
    /// Whether the library is to act as NCCL's profiler plugin, or `None` if the user has not said.
    pub plugin: Option<bool>,
    /// The kernels that wait for peers on the user's word.
    pub comm_kernels: CommKernels,
    /// Where to look for CUPTI. The variables are read at start-up, because on the background thread `getenv` could
    /// race with the job's `setenv`.
    pub cupti_search: SearchPath,
}

/// A file that is watched while the job runs, because the user can change the policy (what to measure) by rewriting it.
pub struct PolicyFile {
    pub file: PathBuf,
    /// The directory of the job's journals and results. Through files there, ranks agree on the collective at which a
    /// new policy takes effect.
    pub directory: PathBuf,
    /// The policy that the file held at start-up, or the reason why it could not be read.
    pub first: Result<Policy, String>,
    /// The parts of the policy that environment variables give, which override whatever the policy file holds.
    pub variables: Overrides,
}

pub struct Registry {
    pub policy: &'static Policy,
    /// Identifies the user's latest request for measurements, which is the latest policy that asked for any. Neither
    /// clearing the policy nor a call of `rangeshim_arm` changes this.
    pub request: Request,
    /// The latest request for which `explain` has begun to watch.
    pub latest_watched: Option<Request>,
    /// A number that distinguishes the selectors in force from earlier ones: the policy's serial number, or the time at
    /// which the job called `rangeshim_arm`.
    pub selection_serial: u64,
    pub retired: Retired<Policy>,
    /// Each entry is a GPU, and a rank that uses that GPU in addition to its own. This happens when a process that the
    /// launcher has numbered as one rank drives several GPUs.
    pub borrowed: Vec<(c_int, &'static Rank)>,
}

impl Registry {
    /// Makes the process's record of which policy (what to measure) is in force, starting with `policy`. If `policy`
    /// asks for any measurement, it becomes the user's first request for results.
    fn new(policy: &'static Policy) -> Registry {
        let mut registry = Registry {
            policy,
            request: Request::default(),
            latest_watched: None,
            selection_serial: policy.serial,
            retired: Retired::default(),
            borrowed: Vec::new(),
        };
        registry.count_request(policy);
        registry
    }

    /// Records `policy` as the user's latest request for results, unless it asks for no measurement. A process numbers
    /// its requests in order, from 1.
    pub fn count_request(&mut self, policy: &Policy) {
        if policy.asks_anything() {
            let kind = Some(RequestKind::of(&policy.mode));
            self.request = Request { serial: policy.serial, ordinal: self.request.ordinal + 1, kind };
        }
    }
}

impl Process {
    #[inline]
    pub fn existing() -> Option<&'static Process> {
        // SAFETY: `PROCESS` is null or points to a leaked `Process`, which is never freed.
        unsafe { PROCESS.load(Acquire).as_ref() }
    }

    /// Makes the one `Process`. If another thread has made it first, the error holds that thread's `Process`.
    pub fn create(settings: Settings, policy: Policy) -> Result<&'static Process, &'static Process> {
        let process: &'static Process = Box::leak(Box::new(Process {
            settings,
            ranks: [const { OnceRef::new() }; MAX_RANKS],
            // This flag is set here and not afterwards, since other threads act on it as soon as the `Process` is
            // published.
            selects_kernels: policy.select.has_kernels().into(),
            registry: Mutex::new(Registry::new(Box::leak(Box::new(policy)))),
            pending_comms: Mutex::default(),
            has_pending_comms: AtomicBool::new(false),
            deferred_calls: DeferredCalls::default(),
            milestones: Milestones::default(),
            is_background_thread_claimed: AtomicBool::new(false),
            background_thread: OnceBox::new(),
            is_tick_wanted: AtomicBool::new(false),
            slow_waits: AtomicUsize::new(0),
            held_before_launch: AtomicUsize::new(0),
            contexts_ending: AtomicUsize::new(0),
            nccl_copies: NcclCopies::default(),
            kernel_names: KernelNames::default(),
            graphs: Graphs::default(),
            stacks: Stacks::default(),
            layers: Layers::default(),
            choices: Choices::default(),
            query_lock: RwLock::default(),
            pause_lock: RwLock::default(),
            is_exiting: AtomicBool::new(false),
        }));
        match PROCESS.compare_exchange(std::ptr::null_mut(), std::ptr::from_ref(process).cast_mut(), AcqRel, Acquire) {
            Ok(_) => Ok(process),
            Err(_) => Err(Process::existing().unwrap_or(process)),
        }
    }

    /// Forgets the parent's `Process` in a forked child, and returns whether there was one.
    pub fn abandon() -> bool {
        !PROCESS.swap(std::ptr::null_mut(), AcqRel).is_null()
    }

    pub fn policy(&self) -> &'static Policy {
        self.registry.lock().policy
    }

    pub fn request(&self) -> Request {
        self.registry.lock().request
    }

    /// Returns the layer of the `call` that this thread is making, given the `labels` that are open around it. That may
    /// take as long as reading the thread's stack.
    pub fn layer_of(&self, call: &Call, labels: &[Label]) -> Option<&'static Layer> {
        self.layers.of(call, labels, || Layer::of_module(&self.stacks.running_module()?))
    }

    /// Returns how much a rank records of each NCCL call under the policy in `registry`. `store` holds that rank's
    /// journal.
    pub fn recording(&self, registry: &Registry, store: &Store) -> CallRecording {
        // A journal that is not a file (`shared`) keeps no list of single NCCL calls, so calls are only counted by op.
        if !store.shared {
            CallRecording::Ops
        } else if self.settings.sites {
            // The user has asked for every call's site: the source line that made the call.
            CallRecording::Sites
        } else if registry.policy.seeks_the_step() {
            // Record each NCCL call's source line, because the user's measurement must find the training step as a
            // repeating pattern of calls, and equal calls from different lines must not look alike.
            CallRecording::SitesForStep
        } else {
            CallRecording::Calls
        }
    }

    /// Returns a kernel's name in all its forms, and whether this is the first time that the name is seen.
    pub fn kernel_name(&self, mangled: &str) -> (&'static KernelName, bool) {
        self.kernel_names.get(mangled, &self.settings.comm_kernels)
    }

    pub fn selects_kernels(&self) -> bool {
        self.selects_kernels.load(Relaxed)
    }

    /// Takes the lock that lets us query the job's communicators and streams, or gives up after 5 ms. We must wait for
    /// it, because a job that calls `ncclCommGetAsyncError` in a loop nearly always holds it for reading. Those read
    /// locks are recursive, so while one such call is under way, the job's others do not queue behind us.
    pub fn lock_queries(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        self.query_lock.try_write_for(Duration::from_millis(5))
    }

    /// Waits until this library is not querying any of the job's CUDA streams, and keeps it from doing so while the
    /// result lives. The wait is bounded, because in a hang the driver can block a query, and the job may be aborting
    /// because of that very hang. Going on is then safe: a query that has been blocked for that long has already
    /// resolved its stream handle.
    pub fn pause_questions(&self) -> impl Sized {
        const TIMEOUT: Duration = Duration::from_secs(2);
        [&self.pause_lock, &self.query_lock].map(|lock| lock.try_read_recursive_for(TIMEOUT))
    }

    #[inline]
    pub fn rank(&self, slot: usize) -> Option<&'static Rank> {
        self.ranks[slot].get()
    }

    pub fn ranks(&self) -> impl Iterator<Item = &'static Rank> {
        self.ranks.iter().map_while(OnceRef::get)
    }

    #[inline]
    pub fn has_several_ranks(&self) -> bool {
        self.rank(1).is_some()
    }

    /// Calls `GpuMeter::tick` for each rank on this thread, so that the back ends do their periodic work, such as
    /// writing results.
    pub fn tick_backends(&self) {
        for rank in self.ranks() {
            for meter in rank.backends.meters {
                // `in_driver` tells our hooks that the CUDA calls which a back end makes are not the job's.
                Thread::with(|thread| thread.in_driver.during(|| meter.tick(rank)));
            }
        }
    }

    /// Returns the number of ranks in the job: the launcher's count, or else the size of the largest live communicator.
    pub fn world_size(&self) -> u32 {
        let largest = || comm::alive().filter_map(|(comm, _)| comm.known_shape()).map(|shape| shape.nranks).max();
        self.rank(0).and_then(|rank| rank.identity().world_size).or_else(largest).unwrap_or(1)
    }

    /// Wakes the library's background thread, if it runs, to do the back ends' periodic work (`GpuMeter::tick`) now.
    pub fn wake_background_thread(&self) {
        if let Some(thread) = self.background_thread.get() {
            self.is_tick_wanted.store(true, Relaxed);
            thread.unpark();
        }
    }

    /// Makes `rank` visible to every thread. The caller holds the lock of `registry`, and has set `rank.slot` to the
    /// first free index in `ranks`.
    pub fn add_rank(&self, rank: &'static Rank) {
        self.ranks[rank.slot].get_or_init(|| rank);
    }
}

/// Every rank of this process, if the library has started.
pub fn all_ranks() -> impl Iterator<Item = &'static Rank> {
    Process::existing().into_iter().flat_map(Process::ranks)
}

#[inline]
pub fn ranks_in(batch: BatchRanks) -> impl Iterator<Item = &'static Rank> {
    batch.slots().filter_map(|slot| Process::existing()?.rank(slot))
}
