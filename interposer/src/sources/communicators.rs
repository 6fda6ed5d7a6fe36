//! Handles the NCCL calls that create and destroy communicators, and keeps our table of communicators up to date.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::journal::{self, CommCall, Joining};

use crate::base::guard;
use crate::base::hash::stable_id;
use crate::base::log::warn_once;
use crate::base::thread::Thread;
use crate::control::{membership, plugin_slot, policy, startup};
use crate::cuda::driver::Driver;
use crate::cuda::nccl::{self, NcclResult, Shape};
use crate::ranges;
use crate::sources::comm_calls;
use crate::state::backend::Release;
use crate::state::comm::{self, Comm};
use crate::state::pending_comms::{HandleSlot, PendingComm};
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::state::refusal::EarlyEnd;
use crate::state::shared_queue::Shares;
use crate::sync::nonblocking;

/// `NCCL_SPLIT_NOCOLOR`: this rank takes part in a split, and gets no communicator.
const NO_COLOR: c_int = -1;

/// What the arguments of an NCCL call that creates a communicator say about the new communicator.
#[derive(Clone, Copy)]
pub enum CommOrigin<'a> {
    New { id: u64, shape: Option<Shape> },
    Split { parent: usize, color: c_int },
    Shrunk { parent: usize, excluded: &'a [c_int], aborts_parent: bool },
    Grown { parent: usize, nranks: c_int, rank: c_int },
}

impl CommOrigin<'_> {
    pub fn from_id(unique_id: &[u8], shape: Option<Shape>) -> Self {
        CommOrigin::New { id: stable_id(unique_id, []), shape }
    }

    fn parent(&self) -> Option<&'static Comm> {
        match *self {
            CommOrigin::New { .. } => None,
            CommOrigin::Split { parent, .. } | CommOrigin::Shrunk { parent, .. } | CommOrigin::Grown { parent, .. } => {
                comm::find(parent)
            }
        }
    }
}

/// What we need of the job's `ncclConfig_t`. A communicator that is made from a parent, with no configuration given,
/// inherits the parent's configuration.
pub struct CommConfig {
    pub name: Option<String>,
    pub shares: Shares,
}

/// Returns a communicator id that no other process will compute.
fn private_id() -> u64 {
    stable_id(b"private", [std::process::id().into(), journal::now()])
}

/// Forwards an NCCL call that creates communicators, and then runs `record` if NCCL has accepted the call.
/// `nccl_address` is an address inside the copy of libnccl that is being called.
fn forward_and_record(
    nccl_address: usize,
    forward: impl FnOnce() -> NcclResult,
    record: impl FnOnce(&'static Process, &Thread, NcclResult),
) -> NcclResult {
    Thread::with(|thread| {
        // A call that NCCL makes from inside another of its calls is only forwarded.
        if thread.in_nccl.is_set() {
            return forward();
        }
        // The library starts up here if it has not yet. It then offers itself as NCCL's profiler plugin, which must
        // come first, because NCCL looks for a plugin while it makes its first communicator.
        let process = guard::contain(startup::process);
        if let Some(process) = process {
            guard::contain(|| plugin_slot::offer(process, nccl_address));
        }
        let result = nonblocking::note(thread.in_nccl.during(forward));
        if let Some(process) = process
            && result.is_accepted()
        {
            guard::contain(|| record(process, thread, result));
        }
        result
    })
}

/// Forwards an NCCL function that makes one communicator, and registers the handle that NCCL writes to the job's
/// variable `out`. If NCCL has yet to write it, as in a group, the communicator is kept as pending. `origin` says
/// whether it is new or made from a parent, and `nccl_address` lies in the copy of libnccl that is called.
pub fn create(
    out: HandleSlot,
    nccl_address: usize,
    forward: impl FnOnce() -> NcclResult,
    origin: CommOrigin,
    config: Option<CommConfig>,
) -> NcclResult {
    // Make our record of this thread's rank before calling NCCL. Another thread of the process may be creating its own
    // member of the same communicator. Its call may return first, and it must then know that the process has this rank
    // too.
    let joining = guard::contain(|| who_joins(&origin));
    if let CommOrigin::Split { parent, .. } = origin {
        guard::contain(|| comm::find(parent).map(|parent| parent.rank.journal().count_split(parent.slot)));
    }
    // While NCCL runs, the rank's journal shows which communicator the rank is joining, so that a hang there can be
    // explained.
    let forward = || {
        let Some((rank, joining)) = joining.flatten() else { return forward() };
        rank.journal().set_joining(Some(joining));
        scopeguard::defer!(rank.journal().set_joining(None));
        forward()
    };
    let before = out.read();
    forward_and_record(nccl_address, forward, |process, thread, result| {
        let comm = new_comm(process, origin, config, nccl_address);
        if comm_calls::is_deferred(thread, result) {
            match (origin, origin.parent(), comm) {
                (CommOrigin::Split { .. }, Some(parent), child) => {
                    comm_calls::defer_making(CommCall::Split, parent, child, thread)
                }
                (_, parent, Some(comm)) => comm_calls::defer_making(CommCall::Init, comm, parent, thread),
                (_, _, None) => {}
            }
        }
        let Some(comm) = comm else { return };
        // Read the new handle from the job's variable. Inside a group, NCCL 2.12 leaves the variable's old value there
        // until the group ends, so only a changed value is the new handle. Outside a group, any value but null is.
        match out.read() {
            handle if handle != 0 && (handle != before || thread.group_depth.get() == 0) => {
                register(process, comm, handle)
            }
            _ => {
                let mut pending = process.pending_comms.lock();
                pending.push(PendingComm { out, comm });
                process.has_pending_comms.store(true, Relaxed);
            }
        }
    })
}

/// Returns the rank that is about to create a communicator, and what its journal is to show during that call: an id
/// that all the calling ranks share, and how many ranks must make the call. If the communicator has no parent, our
/// record of the rank is found or made here.
///
/// Returns `None`, so that nothing is shown, for an unknown parent, or if we need a communicator's size and do not know
/// it.
fn who_joins(origin: &CommOrigin) -> Option<(&'static Rank, Joining)> {
    match *origin {
        CommOrigin::New { id, shape: Some(shape) } => {
            let rank = membership::rank_for(startup::process(), Driver::get()?.current_device()?, id, Some(shape))?;
            Some((rank, Joining { id, nranks: shape.nranks, is_split: false }))
        }
        // Every rank of the parent must call `ncclCommSplit`, so during the call the rank's journal shows the parent's
        // id and size. The size is 0 if it is not known.
        CommOrigin::Split { parent, .. } => {
            let parent = comm::find(parent)?;
            let nranks = parent.known_shape().map_or(0, |shape| shape.nranks);
            Some((parent.rank, Joining { id: parent.id, nranks, is_split: true }))
        }
        // Only the ranks that remain call `ncclCommShrink`. The new communicator has no id until the call returns, so
        // meanwhile their journals show a stand-in id, which they all derive from the parent's.
        CommOrigin::Shrunk { parent, excluded, .. } => {
            let parent = comm::find(parent)?;
            let nranks = parent.known_shape()?.without(excluded)?.nranks;
            Some((parent.rank, Joining { id: stable_id(b"shrinking", [parent.id]), nranks, is_split: false }))
        }
        // A rank that `ncclCommGrow` adds has no parent.
        CommOrigin::Grown { parent, nranks, rank } => {
            let id = membership::grown_id(nranks);
            let added_rank = || {
                let device = Driver::get()?.current_device()?;
                membership::rank_for(startup::process(), device, id, Some(Shape::new(nranks, rank)?))
            };
            let member = comm::find(parent).map(|parent| parent.rank).or_else(added_rank)?;
            Some((member, Joining { id, nranks: nranks.try_into().ok()?, is_split: false }))
        }
        CommOrigin::New { shape: None, .. } => None,
    }
}

/// Handles `ncclCommInitAll`, which makes a communicator for each of `count` GPUs. `device` maps a rank number to its
/// GPU.
pub fn create_all(
    out: HandleSlot,
    count: c_int,
    nccl_address: usize,
    forward: impl FnOnce() -> NcclResult,
    device: impl Fn(usize) -> c_int,
) -> NcclResult {
    forward_and_record(nccl_address, forward, |process, _, _| {
        // The call has no `ncclUniqueId`, and all members are in this process, so they share an id that we make up.
        let id = private_id();
        for rank in 0..count {
            let shape = Shape::new(count, rank);
            let out = out.nth(rank as usize);
            // Find or make our record of the rank that owns this GPU's communicator.
            if let Some(owner) = membership::rank_for(process, device(rank as usize), id, shape) {
                let comm = Comm::new(owner, device(rank as usize), id, shape, None, nccl_address);
                comm.queue.configure(None, None);
                register(process, comm, out.read());
            }
        }
    })
}

/// Makes our record of a communicator that NCCL has just made, by `ncclCommInitRank` or the like (`New`), or by
/// splitting, shrinking or growing a parent. Returns `None` if a split gives this rank no communicator (`NO_COLOR`), if
/// the parent of a split or shrink cannot be identified, or if we can make no record of the rank.
fn new_comm(
    process: &'static Process,
    origin: CommOrigin,
    config: Option<CommConfig>,
    nccl_address: usize,
) -> Option<&'static Comm> {
    // Work out the new communicator's id, which is the same on all its ranks, and its `shape`: its size and this rank's
    // number in it. If the call's arguments do not give the shape, NCCL is asked at the communicator's first use.
    let (id, shape, parent) = match origin {
        CommOrigin::New { id, shape } => (id, shape, None),
        CommOrigin::Split { parent, color } => {
            let parent = find_or_adopt(parent, nccl_address)?;
            // The split is counted even on a rank that gets no communicator, since the ids of later splits depend on
            // the count, and must be the same on all ranks.
            let id = parent.next_split_id(color);
            if color == NO_COLOR {
                return None;
            }
            (id, None, Some(parent))
        }
        CommOrigin::Shrunk { parent, excluded, .. } => {
            let parent = find_or_adopt(parent, nccl_address)?;
            let id = parent.next_shrink_id(excluded);
            // Remember that the shrunk communicator descends from `parent`. If we took this rank's number in the job
            // from its rank in `parent`, we must renumber it when the shrunk communicator is later grown.
            parent.rank.join_shrunk(parent.id, id);
            (id, parent.known_shape().and_then(|shape| shape.without(excluded)), Some(parent))
        }
        CommOrigin::Grown { parent, nranks, rank } => {
            let parent = find_or_adopt(parent, nccl_address);
            // In `ncclCommGrow`, a rank that was in the parent keeps the rank number that it had there. A newly added
            // rank has no parent, and passes its number as an argument.
            let rank = parent.and_then(Comm::known_shape).map_or(rank, |shape| shape.rank as c_int);
            let shape = Shape::new(nranks, rank);
            if let Some((parent, shape)) = parent.zip(shape) {
                // A rank that was in the parent may now be renumbered: the rank number by which we know it in the job
                // can become its rank in the grown communicator.
                membership::grow(parent, shape);
            }
            (membership::grown_id(nranks), shape, parent)
        }
    };
    // A communicator that is split, shrunk or grown from a parent is on the parent's GPU. Any other is on the calling
    // thread's current CUDA device.
    let device =
        parent.map_or_else(|| Driver::get().and_then(Driver::current_device).unwrap_or(0), |parent| parent.device);
    let rank = parent.map(|parent| parent.rank).or_else(|| membership::rank_for(process, device, id, shape))?;
    let shares = config.as_ref().map(|config| config.shares);
    // A communicator inherits its parent's name, unless the job passed an `ncclConfig_t`.
    let name = config.map_or_else(|| parent?.given_name.clone(), |config| config.name);
    let comm = Comm::new(rank, device, id, shape, name, nccl_address);
    comm.queue.configure(shares, parent.map(|parent| &parent.queue));
    let uses_queue_of = |parent: &&Comm| match origin {
        CommOrigin::Split { .. } => parent.queue.shares().with_splits,
        CommOrigin::Shrunk { aborts_parent, .. } => parent.queue.shares().with_shrinks && !aborts_parent,
        CommOrigin::New { .. } | CommOrigin::Grown { .. } => false,
    };
    if let Some(parent) = parent.filter(uses_queue_of) {
        let owner = parent.queue.share_with(&comm.queue, parent.index);
        rank.journal().set_queue_family(parent.slot, owner);
        rank.journal().set_queue_family(comm.slot, owner);
    }
    Some(comm)
}

/// Adds `comm` to the process's table of communicators under its `handle`, so that hooks can find it.
fn register(process: &Process, comm: &'static Comm, handle: usize) {
    // Only one thread at a time may add to the table of communicators. That table has no lock of its own, so the lock
    // of `pending_comms` is used.
    let sole_writer = process.pending_comms.lock();
    let has_room = comm::register(comm, handle);
    drop(sole_writer);
    if !has_room {
        warn_once!("too many communicators are alive; calls on the newest are not seen");
    }
    // Decide again which hooks have anything to do. Until the first communicator, our hooks of kernel launches may have
    // been checking kernels' names for signs of a statically linked NCCL, which is no longer needed.
    policy::refresh_switches(process);
}

/// Goes through the communicators whose creating call returned before NCCL had written their handle, and registers
/// those that have a handle by now. The others stay pending, as does one for which our table has no room.
pub fn register_pending() {
    let Some(process) = Process::existing() else { return };
    let mut waiting = process.pending_comms.lock();
    for pending in std::mem::take(&mut *waiting) {
        // Read the job's `ncclComm_t` variable, which NCCL may have filled in by now. This gives 0 if that memory can
        // no longer be read.
        let handle = pending.out.peek();
        // A handle that is already in our table of communicators is not the new one. It is the old value of the job's
        // `ncclComm_t` variable, which NCCL has yet to overwrite.
        let is_new = handle != 0 && comm::find(handle).is_none();
        if !(is_new && comm::register(pending.comm, handle)) {
            waiting.push(pending);
        }
    }
    process.has_pending_comms.store(!waiting.is_empty(), Relaxed);
}

/// Whether NCCL has yet to write the handle of any communicator whose creating call has returned.
#[inline]
pub fn has_pending() -> bool {
    Process::existing().is_some_and(|process| process.has_pending_comms.load(Relaxed))
}

/// Returns the communicator for a `handle` that the job is passing to the NCCL function at `nccl_address`.
#[inline]
pub fn find_or_adopt(handle: usize, nccl_address: usize) -> Option<&'static Comm> {
    comm::find(handle).or_else(|| adopt(handle, nccl_address))
}

/// Registers a communicator `handle` that the job uses and our table lacks, and returns its record. The first of these
/// that applies gives the record:
///
/// 1. A pending communicator (created, but with no handle yet) whose variable in the job now holds this handle.
/// 2. The oldest pending one on the same GPU whose size and rank number (`shape`) are the same, or not known.
/// 3. A new record, for a communicator whose creation we did not see.
///
/// Returns `None` for a null handle, if NCCL cannot tell its shape, or if we can make no record of the rank.
#[cold]
fn adopt(handle: usize, nccl_address: usize) -> Option<&'static Comm> {
    if handle == 0 {
        return None;
    }
    register_pending();
    if let Some(comm) = comm::find(handle) {
        return Some(comm);
    }
    let process = startup::process();
    let shape = nccl::shape(handle, nccl_address)?;
    let device = nccl::device(handle, nccl_address).unwrap_or(0);
    let oldest = {
        let mut pending = process.pending_comms.lock();
        let fits = |comm: &Comm| comm.device == device && comm.known_shape().is_none_or(|known| known == shape);
        pending.iter().position(|pending| fits(pending.comm)).map(|at| pending.remove(at).comm)
    };
    let comm = oldest.or_else(|| {
        // We did not see this communicator being created, and so lack the `ncclUniqueId` from which its members derive
        // a common id. It gets an id that no other process has.
        let id = private_id();
        Some(Comm::new(
            membership::rank_for(process, device, id, Some(shape))?,
            device,
            id,
            Some(shape),
            None,
            nccl_address,
        ))
    })?;
    register(process, comm, handle);
    Some(comm)
}

/// Handles `ncclCommDestroy` and `ncclCommAbort`. If that was a rank's last communicator, the rank also ends its
/// profiler range and saves its results.
pub fn end(call: CommCall, handle: usize, forward: impl FnOnce() -> NcclResult) -> NcclResult {
    Thread::with(|thread| {
        if thread.in_nccl.is_set() {
            return forward();
        }
        // The handle is removed from our table before NCCL's call, because another thread's new communicator may get
        // the same address as soon as NCCL frees this one.
        let comm = guard::contain(|| {
            // First add to our table any communicator whose handle NCCL wrote only after the creating call had
            // returned. The one that is being destroyed may be among them.
            register_pending();
            // Wait until no other thread is asking NCCL about the communicators in the table on our behalf.
            let _no_query = Process::existing().map(|process| process.query_lock.read_recursive());
            comm::remove(handle)
        });
        let result = comm_calls::follow(call, comm.flatten(), thread, forward);
        if let Some(rank) = comm.flatten().map(|comm| comm.rank).filter(|rank| !rank.has_comms()) {
            guard::contain(|| {
                ranges::cut_short(rank, thread, EarlyEnd::LastCommunicatorEnded);
                rank.streams.clear();
                // The rank has no communicator left, so have the measuring back ends save their timings, and give up
                // any unfinished collection of GPU counters.
                rank.release_backends(thread, Release::LastCommunicatorEnded);
                // Warn of each selector that got fewer profiler ranges than it asked for.
                rank.explain_silence();
            });
        }
        result
    })
}

/// Records that NCCL has reported a lost connection to another rank. Frameworks then end the whole process, so every
/// rank in it is marked.
#[cold]
pub fn note_lost_peer() {
    let Some(process) = Process::existing() else { return };
    guard::contain(|| process.ranks().for_each(|rank| rank.journal().note_lost_peer()));
}
