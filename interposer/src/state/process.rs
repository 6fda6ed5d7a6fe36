//! What the whole process shares: the policy, and a rank for each GPU.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::Duration;

use once_cell::race::OnceRef;
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rangeshim_protocol::{Overrides, Policy, Selection, duration, journal, policy_file, vars};

use crate::backends::{counters, markers, timing};
use crate::base::log::{self, warn_once};
use crate::base::thread::Thread;
use crate::base::{forks, guard};
use crate::control::background;
use crate::control::policy_watch::PolicyFile;
use crate::cuda::kernel_skip_cache;
use crate::ranges;
use crate::sources::communicators::PendingComm;
use crate::sources::graphs::Graphs;
use crate::sources::kernels::{self, KernelNames};
use crate::state::comm::{self, Comm, Shape};
use crate::state::identity;
use crate::state::nccl_copies::NcclCopies;
use crate::state::rank::Rank;
use crate::sync::{capture, gate};

/// GPUs that one process can drive with a rank each.
pub const MAX_RANKS: usize = 64;

/// Longer than the 4 s that a collective takes under ncu when its ranks share one GPU.
const DEFAULT_WAIT: Duration = Duration::from_secs(10);

/// Made at first use, never freed, and abandoned in a forked child, which could find
/// its locks held for good.
pub struct Process {
    /// Where journals go.
    pub directory: Option<PathBuf>,
    /// The policy file, if it is to be watched.
    pub policy_file: Option<PolicyFile>,
    pub has_thread: AtomicBool,
    ranks: [OnceRef<'static, Rank>; MAX_RANKS],
    registry: Mutex<Registry>,
    pub pending_comms: Mutex<Vec<PendingComm>>,
    /// Whether that has any, for hooks to read without the lock.
    pub has_pending_comms: AtomicBool,
    pub nccl_copies: NcclCopies,
    pub kernel_names: KernelNames,
    pub graphs: Graphs,
    /// How long a range waits for NCCL work before it opens or closes.
    pub timeout: Duration,
    /// Written while we ask about the job's communicators and streams, and read while the job polls
    /// or ends one. No other lock is held across a call to NCCL.
    pub query_lock: RwLock<()>,
    selects_kernels: AtomicBool,
}

struct Registry {
    policy: &'static Policy,
    devices: Vec<(c_int, &'static Rank)>,
}

impl Registry {
    fn rank_on(&self, device: c_int) -> Option<&'static Rank> {
        self.devices.iter().find(|(known, _)| *known == device).map(|(_, rank)| *rank)
    }
}

fn timeout() -> Duration {
    let given = vars::get(vars::WAIT).map(|text| duration::parse(&text)).transpose();
    given.inspect_err(|error| warn_once!("{}: {error}", vars::WAIT)).ok().flatten().unwrap_or(DEFAULT_WAIT)
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());

/// Not 0 until the environment has been read, so that the first call of any kind reads it.
pub static OBSERVING: AtomicUsize = AtomicUsize::new(1);

/// Whether NCCL's calls need more than forwarding.
#[inline]
pub fn observing() -> bool {
    OBSERVING.load(Relaxed) != 0
}

/// After a fault of ours: leaves no range open, and looks at no further call.
pub fn stand_down() {
    gate::set_guarding(false);
    kernels::watch_names(false);
    OBSERVING.store(0, Relaxed);
    for rank in Process::existing().into_iter().flat_map(Process::ranks) {
        Thread::with(|thread| ranges::cut_short(rank, thread, "of an internal fault"));
    }
}

impl Process {
    #[inline]
    pub fn existing() -> Option<&'static Process> {
        // SAFETY: the pointer is null or leads to a process that is never freed.
        unsafe { PROCESS.load(Acquire).as_ref() }
    }

    /// The environment is read here and not at load, because launchers set it late.
    pub fn get() -> &'static Process {
        Process::existing().unwrap_or_else(Process::start)
    }

    /// For the driver's hooks. A job can launch kernels long before it makes a communicator, or never
    /// make one; but if nothing is selected yet, the environment is left to be read later.
    pub fn wake() -> Option<&'static Process> {
        Process::existing().or_else(|| {
            if Policy::from_environment().is_ok_and(|policy| policy.select.is_empty()) {
                kernels::watch_names(false);
                // Unless another thread has started meanwhile, and wants them.
                Process::existing().inspect(|process| process.update_observing(process.registry.lock().policy));
                return None;
            }
            Some(Process::get())
        })
    }

    #[cold]
    fn start() -> &'static Process {
        forks::expect();
        let absolute = |name| vars::path(name).map(|path| std::path::absolute(&path).unwrap_or(path));
        let (directory, file) = (absolute(vars::DIR), absolute(vars::POLICY));
        let first = file.as_deref().map_or(Ok(Policy::default()), policy_file::read).map_err(|error| error.to_string());
        let variables = Overrides::default().or_variables().map_err(|error| error.to_string());
        let (policy, error) = match first.clone().and_then(|base| Ok(base.overridden(variables.clone()?))) {
            Ok(policy) => (policy, None),
            Err(error) => (Policy::default(), Some(error)),
        };
        let policy_file = file.zip(directory.clone()).zip(variables.ok());
        let process: &'static Process = Box::leak(Box::new(Process {
            // Other threads act on this as soon as they can see the process.
            selects_kernels: policy.select.has_kernels().into(),
            directory,
            policy_file: policy_file.map(|((file, directory), variables)| PolicyFile {
                file,
                directory,
                first,
                variables,
            }),
            has_thread: AtomicBool::new(false),
            ranks: [const { OnceRef::new() }; MAX_RANKS],
            registry: Mutex::new(Registry { policy: Box::leak(Box::new(policy)), devices: Vec::new() }),
            pending_comms: Mutex::default(),
            has_pending_comms: AtomicBool::new(false),
            nccl_copies: NcclCopies::default(),
            kernel_names: KernelNames::default(),
            graphs: Graphs::default(),
            timeout: timeout(),
            query_lock: RwLock::default(),
        }));
        if PROCESS
            .compare_exchange(std::ptr::null_mut(), std::ptr::from_ref(process).cast_mut(), AcqRel, Acquire)
            .is_ok()
        {
            process.announce(error);
        }
        Process::existing().unwrap_or(process)
    }

    fn announce(&self, error: Option<String>) {
        static HANDLERS: AtomicBool = AtomicBool::new(false);
        if !HANDLERS.swap(true, Relaxed) {
            guard::quieten_panics();
            // SAFETY: the handler is a function of this library, which is never unloaded.
            unsafe { libc::atexit(at_exit) };
        }
        if let Some(error) = error {
            let until = if self.policy_file.is_some() { ", until that file is written" } else { "" };
            log::warn(format_args!("{error}. The job runs on with no range{until}"));
        }
        let policy = self.registry.lock().policy;
        if policy.select.is_empty() && self.policy_file.is_none() && (policy.time || !policy.metrics.is_empty()) {
            let (asked, select) = (if policy.time { vars::TIME } else { vars::METRICS }, vars::SELECT);
            log::warn(format_args!("{asked} does nothing without {select}; `count=all` selects every call"));
        }
        self.refresh();
    }

    fn update_observing(&self, policy: &Policy) {
        let observing = (self.directory.is_some() || !policy.select.is_empty()) && !guard::faulted();
        OBSERVING.store(observing.into(), Release);
        self.selects_kernels.store(policy.select.has_kernels(), Relaxed);
        kernels::watch_names(policy.select.has_kernels() || !(policy.select.is_empty() || comm::any_made()));
        gate::set_guarding(markers::synchronise(policy) || self.ranks().any(|rank| rank.collector.holds_counters()));
    }

    /// Our turn at `query_lock`. A thread that polls in a loop would starve a mere try. The job's polls
    /// are recursive reads, so while one is under way the others do not queue behind us.
    pub fn lock_queries(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        self.query_lock.try_write_for(Duration::from_millis(5))
    }

    pub fn makes_ranges(&self) -> bool {
        let policy = self.registry.lock().policy;
        !policy.select.is_empty() && !policy.time
    }

    pub fn selects_kernels(&self) -> bool {
        self.selects_kernels.load(Relaxed)
    }

    /// The rank that drives `device`, which may have no communicator yet.
    pub fn rank_on(&'static self, device: c_int) -> Option<&'static Rank> {
        let known = self.registry.lock().rank_on(device);
        known.or_else(|| self.rank_for(device, 0, None))
    }

    #[inline]
    pub fn rank(&self, slot: usize) -> Option<&'static Rank> {
        self.ranks[slot].get()
    }

    pub fn ranks(&self) -> impl Iterator<Item = &'static Rank> {
        self.ranks.iter().map_while(OnceRef::get)
    }

    /// The rank that owns a new communicator on `device`.
    ///
    /// GPUs have a rank each, unless the launcher gave this process one rank: that stands until two
    /// of its GPUs meet in one communicator.
    pub fn rank_for(&'static self, device: c_int, id: u64, shape: Option<Shape>) -> Option<&'static Rank> {
        let mut registry = self.registry.lock();
        let known = registry.rank_on(device);
        let other_member = |rank: &'static Rank| Some((rank, rank.shape_in(id).filter(|its| Some(*its) != shape)?));
        let sibling = self.ranks().filter(|rank| rank.device != device).find_map(other_member);
        let identity = match sibling {
            Some((sibling, its_shape)) => {
                sibling.share_process(its_shape);
                identity::from_communicator(shape, device as u32)
            }
            None => identity::identify(vars::get, shape, device as u32),
        };
        let launchers_own = ![identity::COMMUNICATOR, identity::DEFAULT].contains(&identity.source.as_str());
        let rank = match known.filter(|rank| rank.device == device || sibling.is_none()) {
            Some(rank) => rank,
            None => {
                let shared = self.ranks().find(|rank| launchers_own && rank.identity().source == identity.source);
                let rank = shared.or_else(|| self.add_rank(device, registry.policy))?;
                registry.devices.insert(0, (device, rank));
                rank
            }
        };
        rank.join(id, shape, identity);
        Some(rank)
    }

    fn add_rank(&'static self, device: c_int, policy: &'static Policy) -> Option<&'static Rank> {
        let slot = self.ranks().count();
        let Some(cell) = self.ranks.get(slot) else {
            warn_once!("this process drives more than {MAX_RANKS} GPUs; the later ones are not seen");
            return None;
        };
        let rank = Rank::new(self, slot, device, policy)?;
        cell.get_or_init(|| rank);
        self.kernel_names.all().into_iter().for_each(|name| kernels::suggest(rank, name));
        background::start(self);
        Some(rank)
    }

    /// Replaces the selectors, and counts their matches from here.
    pub fn select(&self, select: Selection) {
        let policy = Policy { select, serial: journal::now(), ..self.registry.lock().policy.clone() };
        self.install(policy, &[]);
        for rank in self.ranks() {
            Thread::with(|thread| {
                ranges::cut_short(rank, thread, "the selection was replaced");
                counters::tidy(rank, thread);
            });
        }
    }

    /// Replaces the policy. Its matches count from a sequence number on the communicators in `starts`.
    pub fn install(&self, policy: Policy, starts: &[(&Comm, u64)]) {
        let mut registry = self.registry.lock();
        registry.policy = Box::leak(Box::new(policy));
        // First, so that launches are at the gate by the time that a range can open.
        self.update_observing(registry.policy);
        for rank in self.ranks() {
            let own = starts.iter().filter(|(comm, _)| comm.rank.slot == rank.slot);
            rank.follow(registry.policy, own.map(|(comm, start)| (comm.index, *start)).collect());
        }
        kernel_skip_cache::forget_all();
    }

    /// At the start, and after counters have been released.
    pub fn refresh(&self) {
        self.update_observing(self.registry.lock().policy);
    }
}

/// In a forked child. It only stores to atomics, as is fit for the child of a threaded process.
pub fn abandon() {
    if PROCESS.swap(std::ptr::null_mut(), AcqRel).is_null() {
        return;
    }
    OBSERVING.store(0, Relaxed);
    comm::forget_all();
    kernels::forget_all();
    kernel_skip_cache::forget_all();
    capture::forget_all();
    gate::forget_all();
}

extern "C" fn at_exit() {
    guard::contain(timing::let_go);
    guard::contain(|| Process::existing().into_iter().flat_map(Process::ranks).for_each(Rank::finish));
}
