//! How communicators come and go.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::journal;

use crate::backends::{counters, timing};
use crate::base::guard;
use crate::base::log::warn_once;
use crate::base::thread::Thread;
use crate::cuda::driver::Driver;
use crate::cuda::nccl;
use crate::ranges;
use crate::sources::kernels;
use crate::state::comm::{self, Comm, Shape};
use crate::state::process::Process;
use crate::state::schedule::fingerprint as hash;
use crate::sync::nonblocking;

/// `NCCL_SPLIT_NOCOLOR`: this rank takes part in a split, and gets no communicator.
const NO_COLOR: c_int = -1;

/// Where NCCL writes a new handle. Only hooks make one, from the job's own argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HandleSlot(usize);

impl HandleSlot {
    /// The handle there, or 0. NCCL may write it after the call has returned, and by then we cannot
    /// know that the memory is still the job's; so the kernel reads it, which cannot fault.
    fn peek(self) -> usize {
        let mut handle = 0usize;
        let local = libc::iovec { iov_base: (&raw mut handle).cast(), iov_len: size_of::<usize>() };
        let remote = libc::iovec { iov_base: self.0 as _, iov_len: size_of::<usize>() };
        // SAFETY: the kernel writes to `handle` alone, and checks the other address.
        unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        handle
    }

    /// The handle there, inside the hook that was given this address.
    fn read(self) -> usize {
        // SAFETY: during the call, NCCL itself needs the address to be null or valid.
        if self.0 == 0 { 0 } else { unsafe { (self.0 as *const usize).read_volatile() } }
    }
}

/// What a call says about the communicator that it makes.
pub enum CommOrigin {
    New { id: u64, shape: Option<Shape> },
    Child { parent: usize, color: c_int },
    Grown { parent: usize, nranks: c_int, rank: c_int },
}

impl CommOrigin {
    pub fn from_id(unique_id: &[u8], shape: Option<Shape>) -> CommOrigin {
        CommOrigin::New { id: hash(unique_id), shape }
    }
}

/// A communicator whose handle NCCL has yet to write: it was made in a group, or does not block.
pub struct PendingComm {
    out: HandleSlot,
    comm: &'static Comm,
}

/// An id for a communicator that no other process shares.
fn private_id() -> u64 {
    hash((std::process::id(), journal::now()))
}

/// Forwards a call that makes communicators, and then runs `record` if it has made them.
fn around(forward: impl FnOnce() -> c_int, record: impl FnOnce(&'static Process, &Thread)) -> c_int {
    Thread::with(|thread| {
        if thread.in_nccl.is_set() {
            return forward();
        }
        let process = guard::contain(Process::get);
        let result = nonblocking::note(thread.in_nccl.during(forward));
        if let Some(process) = process.filter(|_| nccl::accepted(result)) {
            guard::contain(|| record(process, thread));
        }
        result
    })
}

pub fn create(out: HandleSlot, nccl_address: usize, forward: impl FnOnce() -> c_int, origin: CommOrigin) -> c_int {
    // A sibling thread's call may return first, and it must know by then that this rank exists.
    // A hang inside the call then shows in the journal, too.
    let early = match origin {
        CommOrigin::New { id, shape: shape @ Some(_) } => {
            guard::contain(|| Process::get().rank_for(Driver::get()?.current_device()?, id, shape)).flatten()
        }
        _ => None,
    };
    let set_joining = |joining| early.iter().for_each(|rank| rank.journal().set_joining(joining));
    let forward = || {
        set_joining(true);
        let result = forward();
        set_joining(false);
        result
    };
    let before = out.read();
    around(forward, |process, thread| {
        let Some(comm) = new_comm(process, origin, nccl_address) else { return };
        // In a group, NCCL 2.12 leaves the old value in place until the group ends.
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

/// `ncclCommInitAll`: a communicator for each of `count` GPUs.
pub fn create_all(
    out: HandleSlot,
    count: c_int,
    nccl_address: usize,
    forward: impl FnOnce() -> c_int,
    device: impl Fn(usize) -> c_int,
) -> c_int {
    around(forward, |process, _| {
        let id = private_id();
        for rank in 0..count {
            let (shape, out) = (Shape::new(count, rank), HandleSlot(out.0 + rank as usize * size_of::<usize>()));
            if let Some(owner) = process.rank_for(device(rank as usize), id, shape) {
                register(process, Comm::new(owner, device(rank as usize), id, shape, nccl_address), out.read());
            }
        }
    })
}

fn new_comm(process: &'static Process, origin: CommOrigin, nccl_address: usize) -> Option<&'static Comm> {
    let (id, shape, parent) = match origin {
        CommOrigin::New { id, shape } => (id, shape, None),
        CommOrigin::Child { parent, color } => {
            let parent = find_or_adopt(parent, nccl_address)?;
            let id = hash((parent.id, parent.next_child(), color));
            if color == NO_COLOR {
                return None;
            }
            (id, None, Some(parent))
        }
        // Old members may lack the unique id, and new ones lack the parent. All know the size.
        CommOrigin::Grown { parent, nranks, rank } => {
            let parent = find_or_adopt(parent, nccl_address).inspect(|parent| _ = parent.next_child());
            let rank = parent.and_then(Comm::known_shape).map_or(rank, |shape| shape.rank as c_int);
            (hash(("grown", nranks)), Shape::new(nranks, rank), parent)
        }
    };
    let device =
        parent.map_or_else(|| Driver::get().and_then(Driver::current_device).unwrap_or(0), |parent| parent.device);
    let rank = parent.map(|parent| parent.rank).or_else(|| process.rank_for(device, id, shape))?;
    Some(Comm::new(rank, device, id, shape, nccl_address))
}

fn register(process: &Process, comm: &'static Comm, handle: usize) {
    let _turn = process.pending_comms.lock();
    if !comm::register(comm, handle) {
        warn_once!("too many communicators are alive; calls on the newest are not seen");
    }
    kernels::watch_names(process.selects_kernels());
}

/// Picks up the handles that NCCL has written since their calls returned.
pub fn register_pending() {
    let Some(process) = Process::existing() else { return };
    let mut waiting = process.pending_comms.lock();
    waiting.retain(|pending| match pending.out.peek() {
        0 => true,
        // Still the variable's old value, or no room.
        handle => comm::find(handle).is_some() || !comm::register(pending.comm, handle),
    });
    process.has_pending_comms.store(!waiting.is_empty(), Relaxed);
}

/// Whether there is anything to `register_pending`.
#[inline]
pub fn has_pending() -> bool {
    Process::existing().is_some_and(|process| process.has_pending_comms.load(Relaxed))
}

/// The communicator of a handle that the job is inside_gate to the NCCL function at `nccl_address`.
#[inline]
pub fn find_or_adopt(handle: usize, nccl_address: usize) -> Option<&'static Comm> {
    comm::find(handle).or_else(|| adopt(handle, nccl_address))
}

/// Meets a handle that we did not see being written, or being made at all.
#[cold]
fn adopt(handle: usize, nccl_address: usize) -> Option<&'static Comm> {
    if handle == 0 {
        return None;
    }
    register_pending();
    if let Some(comm) = comm::find(handle) {
        return Some(comm);
    }
    let (process, shape) = (Process::get(), nccl::shape(handle, nccl_address)?);
    let device = nccl::device(handle, nccl_address).unwrap_or(0);
    let oldest = {
        let mut pending = process.pending_comms.lock();
        let fits = |comm: &Comm| comm.device == device && comm.known_shape().is_none_or(|known| known == shape);
        pending.iter().position(|pending| fits(pending.comm)).map(|at| pending.remove(at).comm)
    };
    let comm = oldest.or_else(|| {
        let id = private_id();
        Some(Comm::new(process.rank_for(device, id, Some(shape))?, device, id, Some(shape), nccl_address))
    })?;
    register(process, comm, handle);
    Some(comm)
}

/// `ncclCommDestroy` or `ncclCommAbort`.
pub fn end(handle: usize, forward: impl FnOnce() -> c_int) -> c_int {
    Thread::with(|thread| {
        if thread.in_nccl.is_set() {
            return forward();
        }
        // First, because another thread may be given the same address as soon as it is free.
        let comm = guard::contain(|| {
            register_pending();
            let _no_query = Process::existing().map(|process| process.query_lock.read_recursive());
            comm::remove(handle)
        });
        let result = thread.in_nccl.during(forward);
        if let Some(rank) = comm.flatten().map(|comm| comm.rank).filter(|rank| !rank.has_comms()) {
            guard::contain(|| {
                ranges::cut_short(rank, thread, "its rank's last communicator ended");
                // The job may now reset the device, which destroys streams unseen.
                rank.streams.clear();
                counters::release(rank, thread);
                timing::read(rank);
                rank.explain_silence();
            });
        }
        result
    })
}
