//! Decides which `Rank` a communicator or a kernel belongs to, and makes new ranks. A `Rank` is one participant in the
//! job, followed through all its communicators.
//!
//! Two members of one communicator are two ranks, even on one GPU. Otherwise a GPU has one rank. If the launcher gave
//! this process a rank number, that one rank serves all the process's GPUs, until two of those GPUs join the same
//! communicator.

use std::cmp::Reverse;
use std::ffi::c_int;

use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::vars;

use crate::base::hash::stable_id;
use crate::base::log::warn_once;
use crate::base::thread::{MAX_RANKS, Thread};
use crate::control::background;
use crate::cuda::driver::{DeviceStream, Driver};
use crate::cuda::nccl::Shape;
use crate::files::store::Store;
use crate::state::comm::Comm;
use crate::state::identity;
use crate::state::plan::Plan;
use crate::state::process::{Process, Registry};
use crate::state::rank::Rank;
use crate::state::refusal::EarlyEnd;
use crate::sync::milestones;
use crate::{backends, ranges};

/// One participant in a communicator that is being made (one `ncclComm_t`), for which a `Rank` must be found.
#[derive(Clone, Copy)]
struct NewMember {
    device: c_int,
    comm_id: u64,
    shape: Option<Shape>,
    may_share_gpu: bool,
}

/// Returns the rank that owns work which this thread puts on `stream` outside any NCCL call. If the stream's GPU has no
/// rank yet, one is made.
pub fn rank_on(process: &'static Process, thread: &Thread, stream: DeviceStream) -> Option<&'static Rank> {
    // This GPU work has no communicator, so 0 and `None` stand in for its id and its size.
    existing_rank_on(process, thread, stream).or_else(|| rank_for(process, stream.device, 0, None))
}

/// Like [`rank_on`], for a kernel that has told its `shape`: its number of ranks, and this one's place among them. If
/// the GPU has no rank yet, the kernel stands in for a communicator. So it numbers the ranks of a job that has no
/// launcher, and tells several ranks of one process apart.
pub fn rank_of_kernel(
    process: &'static Process,
    thread: &Thread,
    stream: DeviceStream,
    shape: Shape,
) -> Option<&'static Rank> {
    existing_rank_on(process, thread, stream)
        .or_else(|| rank_for(process, stream.device, stable_id(b"kernel", [shape.nranks.into()]), Some(shape)))
}

fn existing_rank_on(process: &Process, thread: &Thread, stream: DeviceStream) -> Option<&'static Rank> {
    let candidates = ranks_on(process, &process.registry.lock(), stream.device);
    if candidates.len() > 1 {
        // Several ranks share this GPU, so the owner of the GPU work must be guessed. The likeliest is the rank whose
        // NCCL calls this thread is launching, then one that uses the stream, then one for which this thread has made
        // communicators. The lowest rank number breaks a tie.
        let ownership_hints = |rank: &&Rank| {
            let is_launching = thread.launching.get().contains(rank.slot);
            (is_launching, rank.streams.has(stream), has_made_comms_for(thread, rank), Reverse(rank.identity().rank))
        };
        return candidates.into_iter().max_by_key(ownership_hints);
    }
    candidates.first().copied()
}

/// Returns the ranks whose own GPU is `device`. If there is none, returns the ranks that use it as a further GPU.
fn ranks_on(process: &Process, registry: &Registry, device: c_int) -> Vec<&'static Rank> {
    let own: Vec<_> = process.ranks().filter(|rank| rank.device == device).collect();
    let borrowers = registry.borrowed.iter().filter(|(borrowed, _)| *borrowed == device).map(|(_, rank)| *rank);
    if own.is_empty() { borrowers.collect() } else { own }
}

fn has_made_comms_for(thread: &Thread, rank: &Rank) -> bool {
    thread.made_comms_for.get() & (1 << rank.slot) != 0
}

/// Returns our id for a communicator from `ncclCommGrow`. Its old ranks may lack the `ncclUniqueId` and its new ranks
/// lack the parent communicator, so the id is made from the one thing that all know: the size.
pub fn grown_id(nranks: c_int) -> u64 {
    stable_id(b"grown", [nranks as u64])
}

/// Finds or makes the `Rank` (our state for one participant in the job) that owns a new communicator on `device`.
/// `shape` has the communicator's size and the rank's number in it, if known. Returns `None` if a new rank is needed
/// and cannot be made.
///
/// Opening a rank's journal file and starting a thread may take the dynamic loader's lock, so neither happens under the
/// lock of the process's registry. If a new rank is needed, its journal is opened first, and the owner is then looked
/// for again.
pub fn rank_for(process: &'static Process, device: c_int, comm_id: u64, shape: Option<Shape>) -> Option<&'static Rank> {
    // Two communicators with one id on one GPU normally belong to two ranks that share the GPU. That cannot be inferred
    // if unrelated communicators have equal ids: all do under `NCCL_COMM_ID`, and so do all that `ncclCommGrow` grew to
    // the same size.
    let is_id_unique =
        vars::get("NCCL_COMM_ID").is_none() && shape.is_none_or(|shape| comm_id != grown_id(shape.nranks as c_int));
    let member = NewMember { device, comm_id, shape, may_share_gpu: is_id_unique };
    // Read the process's rank number from the environment variables of a launcher such as torchrun. Without those, the
    // rank number in the new communicator is used.
    let by_launcher = identity::identify(vars::get, shape, device as u32);
    // Look for an existing rank to own the communicator: with `None` for a journal, `assign` cannot make a new rank.
    // Only if there is none does `add_rank` open a journal file and make one.
    let rank = assign(process, member, &by_launcher, &mut None).or_else(|| add_rank(process, member, &by_launcher));
    // Joining a communicator may have changed ranks' numbers. That is logged only now, outside the registry's lock.
    announce_identities(process);
    // The thread remembers, in a bit for each rank, for whom it has made communicators. If ranks share a GPU, that is a
    // hint at which of them owns the thread's later communicators and kernels.
    if let Some(rank) = rank
        && shape.is_some_and(|shape| shape.nranks > 1)
    {
        Thread::with(|thread| thread.made_comms_for.set(thread.made_comms_for.get() | 1 << rank.slot));
    }
    rank
}

/// Records that the rank which owns the communicator `parent` has joined the one that `ncclCommGrow` made from it.
/// `shape` has its rank number there and the new size. This may give the rank a new number in the job.
pub fn grow(parent: &Comm, shape: Shape) {
    let rank = parent.rank;
    // Work out a rank number from the grown communicator, for use if the rank's present number is only a guess. A
    // launcher's environment variables number the whole process, so they are ignored if it has several ranks.
    let identity = if rank.process.has_several_ranks() {
        identity::from_communicator(Some(shape), parent.device as u32)
    } else {
        identity::identify(vars::get, Some(shape), parent.device as u32)
    };
    rank.join_grown(parent.id, grown_id(shape.nranks as c_int), shape, identity);
    announce_identities(rank.process);
}

/// Logs each rank's change of rank number, and writes it in the rank's journal. If the policy does not select the new
/// number, the rank will never act on the call that was to end its open profiler range, so that range is ended now.
fn announce_identities(process: &Process) {
    for rank in process.ranks() {
        let is_renumbered = rank.announce_identity();
        if is_renumbered && !rank.is_chosen() && rank.range.is_engaged() {
            Thread::with(|thread| ranges::cut_short(rank, thread, EarlyEnd::Renumbered));
        }
    }
}

/// Opens a journal file and makes a new rank to own the new communicator `member`, unless another thread has made a
/// fitting rank meanwhile.
#[cold]
fn add_rank(process: &'static Process, member: NewMember, by_launcher: &Identity) -> Option<&'static Rank> {
    if process.ranks().count() == MAX_RANKS {
        warn_once!("this process holds more than {MAX_RANKS} ranks; the later ones are not seen");
        return None;
    }
    let store = Store::open(process.settings.directory.as_deref(), process.settings.calls)?;
    if let Some(driver) = Driver::get() {
        store.journal.set_gpu(driver.uuid(member.device).unwrap_or(0));
        store.journal.set_gpu_limits(driver.limits(member.device));
    }
    // Another thread may have made a fitting rank while the journal was being opened. `assign` then leaves the journal
    // in `store`, and it is discarded.
    let mut store = Some(store);
    let rank = assign(process, member, by_launcher, &mut store);
    if let Some(unused) = store {
        unused.discard();
    }
    let rank = rank?;
    // The rank's journal gets the names of the kernels that were seen before, to suggest to the user if a `kernel=`
    // selector matches nothing.
    for name in process.kernel_names.all() {
        rank.suggest_kernel(name);
    }
    if rank.store.shared {
        milestones::begin_round(process);
    }
    background::start(process);
    Some(rank)
}

impl NewMember {
    /// Returns the rank number and size that `rank` has in the communicator being made, if `rank` is known to be
    /// another participant in it than `self`.
    fn place_of_other(self, rank: &Rank) -> Option<Shape> {
        let its = rank.shape_in(self.comm_id).filter(|its| Some(*its) != self.shape)?;
        let is_on_one_gpu = self.may_share_gpu && self.shape.is_some_and(|shape| shape.nranks == its.nranks);
        (rank.device != self.device || is_on_one_gpu).then_some(its)
    }
}

/// Finds the rank that owns the new communicator `member`, and records that the rank has joined it. The owner is a rank
/// that already uses the GPU, or else the rank that the job's launcher numbered, or else a new one. A new rank takes
/// the journal out of `store`; if `store` is empty, the result is `None`. `by_launcher` is the rank number that the
/// launcher's environment variables give, or a guess if there are none.
fn assign(
    process: &'static Process,
    member: NewMember,
    by_launcher: &Identity,
    store: &mut Option<Store>,
) -> Option<&'static Rank> {
    let NewMember { device, comm_id, shape, .. } = member;
    let mut registry = process.registry.lock();
    // A `sibling` is a rank of this process that is another member of the same communicator.
    let sibling = process.ranks().find_map(|rank| Some((rank, member.place_of_other(rank)?)));
    // The launcher gives the whole process one rank number, which cannot serve two ranks. So if the new member has a
    // sibling in this process, both take their numbers from the communicator.
    let identity = match sibling {
        Some((sibling, its_shape)) => {
            sibling.share_process(comm_id, its_shape);
            identity::from_communicator(shape, device as u32)
        }
        None => by_launcher.clone(),
    };
    if let Some(known) = likeliest_owner(&ranks_on(process, &registry, device), member, sibling.is_some()) {
        known.join(comm_id, shape, identity);
        return Some(known);
    }
    // A rank number from the environment of a launcher, such as torchrun, is the whole process's. So an existing rank
    // that has that number owns the communicator, although it is on another GPU.
    let is_numbered_by_launcher = ![identity::COMMUNICATOR, identity::DEFAULT].contains(&identity.source.as_str());
    let rank = match process.ranks().find(|rank| is_numbered_by_launcher && rank.identity().source == identity.source) {
        Some(shared) => shared,
        None => new_rank(process, &registry, device, store)?,
    };
    rank.join(comm_id, shape, identity);
    // Make a new rank visible to other threads; for an existing rank this does nothing.
    process.add_rank(rank);
    // A rank that uses a second GPU is listed for it in `borrowed`, so that later work on that GPU finds the rank.
    if rank.device != device {
        registry.borrowed.push((device, rank));
    }
    Some(rank)
}

/// Chooses the owner of the new communicator `member` among `candidates`, the ranks that use its GPU. `has_sibling`
/// says that another rank of the communicator is in this process, which rules out a candidate whose own GPU is another
/// one.
fn likeliest_owner(candidates: &[&'static Rank], member: NewMember, has_sibling: bool) -> Option<&'static Rank> {
    // If this thread has so far made communicators for just one of the GPU's ranks, the new communicator is probably
    // that rank's too.
    let served_by_thread =
        Thread::with(|thread| Vec::from_iter(candidates.iter().filter(|rank| has_made_comms_for(thread, rank))));
    let ownership_hints = |rank: &&Rank| {
        let number = rank.identity().rank;
        let has_joined = member.shape.is_some() && rank.shape_in(member.comm_id) == member.shape;
        let is_threads_only_rank = matches!(served_by_thread[..], [only] if only.slot == rank.slot);
        let has_same_number = member.shape.is_some_and(|shape| shape.rank == number);
        // The rank with the greatest tuple gets the new communicator. So a rank is preferred, in this order, if it has
        // already joined a communicator with this id, size and rank number, if it is the only one for which this thread
        // has made communicators, if its rank number in the job equals that in the new communicator, and if it has the
        // lowest number.
        (has_joined, is_threads_only_rank, has_same_number, Reverse(number))
    };
    // A rank cannot own the new communicator if it already has another rank number in it. Nor can a rank of another
    // GPU, if the communicator has several ranks in this process.
    let is_free =
        |rank: &&Rank| member.place_of_other(rank).is_none() && (rank.device == member.device || !has_sibling);
    candidates.iter().copied().filter(is_free).max_by_key(ownership_hints)
}

/// Makes a rank that follows the policy in force. Returns `None` if `store` has no journal for it to take, or if the
/// process already has `MAX_RANKS` ranks.
fn new_rank(
    process: &'static Process,
    registry: &Registry,
    device: c_int,
    store: &mut Option<Store>,
) -> Option<&'static Rank> {
    // `slot` is the rank's index in this process, and not its NCCL rank number.
    let slot = process.ranks().count();
    if slot == MAX_RANKS {
        return None;
    }
    let store = store.take()?;
    let backends = backends::for_new_rank();
    let chosen_backends = backends::choose(registry.policy);
    // `recording` says how much of each NCCL call the rank's journal keeps.
    let recording = process.recording(registry, &store);
    // The new rank's `Plan` tracks its progress through the policy. It gets an empty list of sequence numbers from
    // which to start, so the policy applies from the rank's first NCCL call.
    let plan = Plan::new(registry.policy, registry.request, chosen_backends, Vec::new(), recording);
    Some(Rank::new(process, slot, device, store, backends, plan.start(registry.selection_serial)))
}
