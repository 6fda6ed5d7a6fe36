//! The job's communicators, and a lock-free table from handle to communicator.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use once_cell::race::{OnceBox, OnceRef};
use parking_lot::Mutex;
use rangeshim_protocol::fast_path::{rarely, slot_of};
use rangeshim_protocol::journal::CommSlot;
use rangeshim_protocol::{Call, Op};

use crate::base::hash::stable_id;
use crate::cuda::nccl::{self, EntryPoint, Shape};
use crate::loader::{self, scope};
use crate::state::rank::{CommNumbers, Rank};
use crate::state::shared_queue::QueueSharing;
use crate::torch::process_groups;

/// One communicator. It is never freed, because `ncclCommAbort` may come from another thread while
/// a hook is using it. Each has its own cache lines, so threads do not slow each other.
#[repr(align(128))]
pub struct Comm {
    /// NCCL's `ncclComm_t`. It is 0 until NCCL has written the handle, and again once the communicator has ended.
    handle: AtomicUsize,
    /// An address inside the copy of libnccl that made the communicator. A process may have loaded several copies.
    pub nccl_address: usize,
    /// The addresses at which the communicator's copy of libnccl is loaded.
    pub copy: Range<usize>,
    pub rank: &'static Rank,
    pub device: c_int,
    /// The communicator's index among its rank's communicators, in order of creation, from 0.
    pub index: u32,
    /// An id for the communicator that each of its ranks computes by itself, with the same result, within one run of
    /// the job.
    pub id: u64,
    /// A small number for the communicator that, unlike `index`, is reused: the lowest that no other live communicator
    /// of the rank had when this one was made.
    pub lane: u16,
    pub slot: CommSlot,
    /// The name that the job gave the communicator in its `ncclConfig_t`.
    pub given_name: Option<String>,
    /// PyTorch's description of the communicator's process group. It is set once PyTorch has answered, even with none.
    description: OnceBox<Option<String>>,
    /// Caches which selectors' `group=` terms match the communicator's name. `Plan::for_group` reads and writes it.
    pub group_matches: AtomicU64,
    shape: OnceBox<Shape>,
    /// How many threads are inside a fast-path call that launches work on this communicator (see
    /// `sync::gate::try_enter_fast`). A profiler's start or stop waits until there are none.
    pub inside_gate: AtomicUsize,
    /// Whether the job has polled for work on this non-blocking communicator, and that work has not been seen to end.
    pub is_polled_for: AtomicBool,
    children: AtomicU64,
    pub queue: QueueSharing,
    /// One entry for each `ncclCommShrink` of this communicator: a hash of the ranks that were left out.
    shrunk: Mutex<Vec<u64>>,
    collectives: AtomicU64,
    /// For each op, the counter in the rank's journal of that op's calls on this communicator. The fast path increments
    /// it when nothing but a call's op needs recording.
    pub by_op: [OnceRef<'static, AtomicU64>; Op::ALL.len()],
    /// How many sends and how many receives the rank has made with each peer. One-sided calls count as sends.
    transfers: OnceBox<Vec<[AtomicU64; 2]>>,
    targets: [AtomicUsize; EntryPoint::COUNT],
}

impl Comm {
    /// Makes the record of a new communicator, and adds the communicator to its rank's journal. [`register`] gives it
    /// its handle. `id` is the same on all members, `shape` is the size and this rank's number if they are known yet,
    /// and `nccl_address` is an address inside the copy of libnccl that made the communicator.
    pub fn new(
        rank: &'static Rank,
        device: c_int,
        id: u64,
        shape: Option<Shape>,
        name: Option<String>,
        nccl_address: usize,
    ) -> &'static Comm {
        let numbers = rank.add_comm(id, name.as_deref().unwrap_or_default());
        let copy = scope::object_extent(nccl_address);
        let comm = Box::leak(Box::new(Comm { nccl_address, copy, device, ..Comm::blank(rank, numbers, id, name) }));
        // A process may load several copies of libnccl. Once a second one has made a communicator, our hooks must look
        // up each call's communicator to know which copy to forward to.
        rank.process.nccl_copies.meet(comm.copy.start);
        if let Some(shape) = shape {
            comm.learn(shape);
        }
        comm
    }

    /// Makes the record of the [implied communicator](super::implied_comms) of the kernel with this name. NCCL knows
    /// nothing of it, so it never gets a handle.
    pub fn implied(rank: &'static Rank, numbers: CommNumbers, id: u64, kernel: String, shape: Shape) -> &'static Comm {
        let comm = Box::leak(Box::new(Comm::blank(rank, numbers, id, Some(kernel))));
        comm.shape.get_or_init(|| Box::new(shape));
        comm
    }

    fn blank(
        rank: &'static Rank,
        CommNumbers { index, lane, slot }: CommNumbers,
        id: u64,
        name: Option<String>,
    ) -> Comm {
        Comm {
            handle: AtomicUsize::new(0),
            nccl_address: 0,
            copy: 0..0,
            rank,
            device: rank.device,
            index,
            lane,
            slot,
            given_name: name,
            description: OnceBox::new(),
            group_matches: AtomicU64::new(0),
            shrunk: Mutex::default(),
            id,
            shape: OnceBox::new(),
            inside_gate: AtomicUsize::new(0),
            is_polled_for: AtomicBool::new(false),
            children: AtomicU64::new(0),
            queue: QueueSharing::default(),
            collectives: AtomicU64::new(0),
            by_op: Default::default(),
            transfers: OnceBox::new(),
            targets: [const { AtomicUsize::new(0) }; EntryPoint::COUNT],
        }
    }

    /// The name by which users know the communicator.
    pub fn name(&self) -> Option<&str> {
        self.given_name.as_deref().or_else(|| self.description.get()?.as_deref())
    }

    /// Names the communicator by its process group, if it has no name yet and PyTorch is making a collective on this
    /// thread. That collective must be on this communicator.
    pub fn learn_description(&self) {
        if self.given_name.is_some() || self.description.get().is_some() {
            return;
        }
        let Some(group) = process_groups::of_this_thread() else { return };
        if let Some(description) = self.description.get_or_init(|| Box::new(group.description)) {
            self.rank.journal().set_comm_name(self.slot, description);
            // Which selectors' `group=` terms match must be worked out anew.
            self.group_matches.store(0, Relaxed);
        }
    }

    /// Returns the communicator's size and this rank's number in it, if those are known without asking NCCL.
    #[inline]
    pub fn known_shape(&self) -> Option<Shape> {
        self.shape.get().copied()
    }

    /// Returns the communicator's size and this rank's number in it. The arguments of `ncclCommSplit` do not give
    /// those, and NCCL can tell them only once the communicator is ready, so NCCL is asked when the job first uses the
    /// communicator.
    #[inline]
    pub fn shape(&self) -> Option<Shape> {
        self.known_shape().or_else(|| Some(self.learn(nccl::shape(self.handle.load(Relaxed), self.nccl_address)?)))
    }

    #[cold]
    fn learn(&self, shape: Shape) -> Shape {
        self.rank.journal().set_comm_shape(self.slot, shape.nranks, shape.rank);
        *self.shape.get_or_init(|| Box::new(shape))
    }

    /// Whether the job has enqueued anything on the communicator, which shows that the communicator is past its set-up.
    pub fn is_used(&self) -> bool {
        self.collectives.load(Relaxed) != 0 || self.has_transfers()
    }

    /// Whether the job has made a send, a receive or a one-sided call on the communicator.
    pub fn has_transfers(&self) -> bool {
        self.transfers.get().is_some()
    }

    pub fn collectives(&self) -> u64 {
        self.collectives.load(Relaxed)
    }

    /// Counts an `ncclCommSplit` of this communicator, and returns the id of the child with this `color`. Every rank of
    /// the parent counts the same splits, so all ranks of the child get the same id.
    pub fn next_split_id(&self, color: c_int) -> u64 {
        stable_id(b"split", [self.id, self.children.fetch_add(1, Relaxed), color as u64])
    }

    /// Returns the id of a communicator that `ncclCommShrink` makes from this one. The `excluded` ranks make no call,
    /// so a plain count of shrinks could differ between ranks. The id is therefore a hash of the parent's id, the
    /// excluded ranks, and how many earlier shrinks left out the same ranks.
    pub fn next_shrink_id(&self, excluded: &[c_int]) -> u64 {
        let ranks: BTreeSet<_> = excluded.iter().map(|rank| *rank as u64).collect();
        let parent_and_excluded = stable_id(b"shrink", [self.id].into_iter().chain(ranks));
        let mut shrunk = self.shrunk.lock();
        let equal_shrinks_before = shrunk.iter().filter(|known| **known == parent_and_excluded).count();
        shrunk.push(parent_and_excluded);
        stable_id(b"", [parent_and_excluded, equal_shrinks_before as u64])
    }

    /// Whether [`Comm::next_sequence`] can number a call of `op` without allocating.
    #[inline(always)]
    pub fn can_number(&self, op: Op) -> bool {
        op.is_collective() || self.transfers.get().is_some()
    }

    /// Gives a call its sequence number, which equals that of the matching call on every other rank that takes part.
    #[inline(always)]
    pub fn next_sequence(&self, call: &Call) -> u64 {
        if call.op.is_collective() { self.next_collective() } else { self.next_transfer(call) }
    }

    #[inline(always)]
    pub fn next_collective(&self) -> u64 {
        self.collectives.fetch_add(1, Relaxed)
    }

    /// Undoes [`Comm::next_sequence`] for the communicator's latest call.
    pub fn take_back_sequence(&self, call: &Call) {
        if call.op.is_collective() {
            self.take_back_collective();
        } else if let Some(count) = self.transfers_like(call) {
            count.fetch_sub(1, Relaxed);
        }
    }

    pub fn take_back_collective(&self) {
        self.collectives.fetch_sub(1, Relaxed);
    }

    /// Returns the sequence number of a send or a receive.
    fn next_transfer(&self, call: &Call) -> u64 {
        self.transfers_like(call).map_or(0, |count| count.fetch_add(1, Relaxed))
    }

    /// Returns the count of sends or receives with the peer and the direction of `call`, if the communicator has that
    /// peer.
    #[inline(always)]
    fn transfers_like(&self, call: &Call) -> Option<&AtomicU64> {
        let peers = self.transfers.get_or_init(|| Box::new((0..call.nranks).map(|_| Default::default()).collect()));
        Some(&peers.get(call.peer? as usize)?[usize::from(call.op == Op::Recv)])
    }

    /// Returns the address of our stub (thunk) that forwards the NCCL function `entry_point` to this communicator's
    /// copy of libnccl. The address is cached, so `find` is called only the first time.
    #[inline]
    pub fn target(&self, entry_point: EntryPoint, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
        let target = &self.targets[entry_point as usize];
        match target.load(Acquire) {
            0 => {
                let thunk = find()?;
                target.store(thunk, Release);
                Some(thunk)
            }
            thunk => Some(thunk),
        }
    }
}

const SLOT_BITS: u32 = 12;
const PROBES: usize = 64;

/// The hash table from NCCL's handle to our communicator, with linear probing. An ended communicator stays as a
/// tombstone until its slot is taken again.
static TABLE: [AtomicPtr<Comm>; 1 << SLOT_BITS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 1 << SLOT_BITS];
static LIVE: AtomicUsize = AtomicUsize::new(0);
static ENDINGS: AtomicU64 = AtomicU64::new(0);

/// Returns the slots of the hash table in which the communicator with `handle` may lie, each with the communicator that
/// it holds.
#[inline]
fn probe(handle: usize) -> impl Iterator<Item = (&'static AtomicPtr<Comm>, Option<&'static Comm>)> {
    let first = slot_of(handle, SLOT_BITS);
    (0..PROBES).map(move |step| {
        let slot = &TABLE[(first + step) % TABLE.len()];
        (slot, occupant(slot))
    })
}

#[inline]
fn occupant(slot: &AtomicPtr<Comm>) -> Option<&'static Comm> {
    // SAFETY: a slot of `TABLE` is null or points to a `Comm`, and a `Comm` is never freed.
    unsafe { slot.load(Acquire).as_ref() }
}

/// Returns the live communicator that has this `ncclComm_t`. It takes no lock.
#[inline(always)]
pub fn find(handle: usize) -> Option<&'static Comm> {
    let first = slot_of(handle, SLOT_BITS);
    let is_it = |comm: &&Comm| comm.handle.load(Relaxed) == handle;
    // The table uses linear probing, and an ended communicator stays in its slot, so an empty slot ends the search. The
    // first slot nearly always decides, and is tried apart from the loop for speed.
    let comm = occupant(&TABLE[first])?;
    // An ended communicator has the handle 0, and must not be found.
    if handle == 0 {
        return None;
    }
    if is_it(&comm) {
        return Some(comm);
    }
    rarely();
    probe(handle).map_while(|(_, comm)| comm).find(is_it)
}

/// Adds `comm` to the table under `handle`, and returns whether there was room. Only one thread at a time may call
/// this.
pub fn register(comm: &'static Comm, handle: usize) -> bool {
    // If `handle` is already in the table, NCCL has reused the address of a communicator whose end we did not see.
    remove(handle);
    // A slot is free if it is empty, or holds a communicator that has ended, whose handle is 0.
    let free = probe(handle).find(|(_, comm)| comm.is_none_or(|comm| comm.handle.load(Relaxed) == 0));
    let Some((slot, _)) = free else { return false };
    comm.handle.store(handle, Relaxed);
    slot.store(std::ptr::from_ref(comm).cast_mut(), Release);
    LIVE.fetch_add(1, Relaxed);
    true
}

/// Marks the communicator with `handle` as ended, and returns it. Of two threads that race to do so, one gets `None`.
pub fn remove(handle: usize) -> Option<&'static Comm> {
    let comm = find(handle)?;
    // Set the communicator's handle to 0, which marks it as ended. It stays in the hash table as a tombstone, so that
    // linear probing goes on past its slot.
    if comm.handle.swap(0, Relaxed) != handle {
        return None;
    }
    LIVE.fetch_sub(1, Relaxed);
    // The communicator's copy of libnccl may now be unloaded, so drop the cached addresses of NCCL's functions.
    next_generation();
    // Record the communicator's end in the rank's journal. Its `lane`, a small number that tells a rank's live
    // communicators apart, becomes free for a later communicator.
    comm.rank.end_comm(comm.lane, comm.slot);
    Some(comm)
}

/// Each live communicator, with its handle.
pub fn alive() -> impl Iterator<Item = (&'static Comm, usize)> {
    TABLE.iter().filter_map(occupant).map(|comm| (comm, comm.handle.load(Relaxed))).filter(|(_, handle)| *handle != 0)
}

pub fn any_made() -> bool {
    LIVE.load(Relaxed) != 0 || ENDINGS.load(Relaxed) != 0
}

/// Returns a number that stays the same for as long as no communicator ends, or `None` if none is alive. While the
/// number is unchanged, libnccl cannot have been unloaded.
pub fn generation() -> Option<u64> {
    (LIVE.load(Relaxed) != 0).then(|| ENDINGS.load(SeqCst))
}

/// Notes that a communicator has ended. Its copy of NCCL may now be unloaded, so cached function addresses are dropped.
fn next_generation() {
    ENDINGS.fetch_add(1, SeqCst);
    loader::close_shortcuts();
}

/// Empties the table of communicators in a forked child, which cannot use its parent's.
pub fn reset_after_fork() {
    TABLE
        .iter()
        .filter(|slot| !slot.load(Relaxed).is_null())
        .for_each(|slot| slot.store(std::ptr::null_mut(), Relaxed));
    LIVE.store(0, Relaxed);
    // Drop the addresses of NCCL's functions that our hooks have cached. They are valid only while a communicator keeps
    // libnccl loaded, and the forked child has no communicator.
    next_generation();
}
