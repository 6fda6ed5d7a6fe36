//! Which rank a communicator or a kernel belongs to. Ranks are made here.
//!
//! Two members of one communicator are two ranks, even on one GPU. Otherwise a GPU has one rank; and if the launcher
//! gave this process a rank, that one serves all its GPUs until two of them meet in a communicator.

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
use crate::{backends, ranges};

/// One member of a new communicator.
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
    let candidates = ranks_on(process, &process.registry.lock(), stream.device);
    if candidates.len() > 1 {
        // Several ranks share this GPU. The signs are compared in order, and the lowest rank number breaks a tie.
        let signs = |rank: &&Rank| {
            let is_threads = thread.launching.get().contains(rank.slot);
            (is_threads, rank.streams.has(stream), has_made_comms_for(thread, rank), Reverse(rank.identity().rank))
        };
        return candidates.into_iter().max_by_key(signs);
    }
    candidates.first().copied().or_else(|| rank_for(process, stream.device, 0, None))
}

fn ranks_on(process: &Process, registry: &Registry, device: c_int) -> Vec<&'static Rank> {
    let own: Vec<_> = process.ranks().filter(|rank| rank.device == device).collect();
    let borrowers = registry.borrowed.iter().filter(|(borrowed, _)| *borrowed == device).map(|(_, rank)| *rank);
    if own.is_empty() { borrowers.collect() } else { own }
}

fn has_made_comms_for(thread: &Thread, rank: &Rank) -> bool {
    thread.made_comms_for.get() & (1 << rank.slot) != 0
}

/// Returns the id of a communicator from `ncclCommGrow`. Old members may lack the unique id and new members lack the
/// parent, so the id is made from the one thing that all know: the size.
pub fn grown_id(nranks: c_int) -> u64 {
    stable_id(b"grown", [nranks as u64])
}

/// The rank that owns a new communicator on `device`.
///
/// Opening a journal and starting a thread may take the dynamic loader's lock, so neither happens under the
/// registry's. If a new rank is needed, its journal is opened first, and the choice is then made again.
pub fn rank_for(process: &'static Process, device: c_int, comm_id: u64, shape: Option<Shape>) -> Option<&'static Rank> {
    // With `NCCL_COMM_ID` every communicator has the same id, and so have all that were grown to one size. Equal ids
    // then do not prove that two members of one communicator share a GPU.
    let is_unique =
        vars::get("NCCL_COMM_ID").is_none() && shape.is_none_or(|shape| comm_id != grown_id(shape.nranks as c_int));
    let member = NewMember { device, comm_id, shape, may_share_gpu: is_unique };
    let by_launcher = identity::identify(vars::get, shape, device as u32);
    let rank = assign(process, member, &by_launcher, &mut None).or_else(|| add_rank(process, member, &by_launcher));
    announce_identities(process);
    if let Some(rank) = rank
        && shape.is_some_and(|shape| shape.nranks > 1)
    {
        Thread::with(|thread| thread.made_comms_for.set(thread.made_comms_for.get() | 1 << rank.slot));
    }
    rank
}

/// Records that the rank of `parent` has joined the communicator that `ncclCommGrow` made from it, at the place
/// `shape`. This may give the rank a new number.
pub fn grow(parent: &Comm, shape: Shape) {
    let rank = parent.rank;
    let identity = if rank.process.has_several_ranks() {
        identity::from_communicator(Some(shape), parent.device as u32)
    } else {
        identity::identify(vars::get, Some(shape), parent.device as u32)
    };
    rank.join_grown(parent.id, grown_id(shape.nranks as c_int), shape, identity);
    announce_identities(rank.process);
}

/// Logs and publishes each rank's change of number. A rank that is no longer chosen counts no matches, so its open
/// range is ended now.
fn announce_identities(process: &Process) {
    for rank in process.ranks() {
        let is_renumbered = rank.announce_identity();
        if is_renumbered && !rank.is_chosen() && rank.range.is_engaged() {
            Thread::with(|thread| ranges::cut_short(rank, thread, EarlyEnd::Renumbered));
        }
    }
}

/// Opens a journal and makes a new rank for `member`, unless another thread has made a fitting rank meanwhile.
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
    let mut store = Some(store);
    let rank = assign(process, member, by_launcher, &mut store);
    if let Some(unused) = store {
        unused.discard();
    }
    let rank = rank?;
    for name in process.kernel_names.all() {
        rank.suggest_kernel(name);
    }
    background::start(process);
    Some(rank)
}

impl NewMember {
    /// Returns the place of `rank` in the new communicator, if `rank` is known to be another of its members.
    fn place_of_other(self, rank: &Rank) -> Option<Shape> {
        let its = rank.shape_in(self.comm_id).filter(|its| Some(*its) != self.shape)?;
        let is_on_one_gpu = self.may_share_gpu && self.shape.is_some_and(|shape| shape.nranks == its.nranks);
        (rank.device != self.device || is_on_one_gpu).then_some(its)
    }
}

/// Finds the rank that `member` belongs to, and joins that rank to the communicator. If a new rank is needed, it takes
/// the journal in `store`, and without one the result is `None`.
fn assign(
    process: &'static Process,
    member: NewMember,
    by_launcher: &Identity,
    store: &mut Option<Store>,
) -> Option<&'static Rank> {
    let NewMember { device, comm_id, shape, .. } = member;
    let mut registry = process.registry.lock();
    // With two members of one communicator in this process, the launcher's number for the process is neither's.
    let sibling = process.ranks().find_map(|rank| Some((rank, member.place_of_other(rank)?)));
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
    // The rank that a launcher has given to the process serves all its GPUs.
    let is_launchers = ![identity::COMMUNICATOR, identity::DEFAULT].contains(&identity.source.as_str());
    let rank = match process.ranks().find(|rank| is_launchers && rank.identity().source == identity.source) {
        Some(shared) => shared,
        None => new_rank(process, &registry, device, store)?,
    };
    rank.join(comm_id, shape, identity);
    process.add_rank(rank);
    if rank.device != device {
        registry.borrowed.push((device, rank));
    }
    Some(rank)
}

/// Chooses among `candidates`, the ranks that use the member's GPU. `has_sibling` says that another member of the
/// communicator is in this process, which rules out a rank that has only borrowed the GPU.
fn likeliest_owner(candidates: &[&'static Rank], member: NewMember, has_sibling: bool) -> Option<&'static Rank> {
    // If this thread has made communicators for just one of the candidates, the new one is likely that rank's too.
    let of_thread =
        Thread::with(|thread| Vec::from_iter(candidates.iter().filter(|rank| has_made_comms_for(thread, rank))));
    let signs = |rank: &&Rank| {
        let number = rank.identity().rank;
        let has_joined = member.shape.is_some() && rank.shape_in(member.comm_id) == member.shape;
        let is_threads = matches!(of_thread[..], [only] if only.slot == rank.slot);
        let has_the_number = member.shape.is_some_and(|shape| shape.rank == number);
        // The signs are compared in this order.
        (has_joined, is_threads, has_the_number, Reverse(number))
    };
    let is_free =
        |rank: &&Rank| member.place_of_other(rank).is_none() && (rank.device == member.device || !has_sibling);
    candidates.iter().copied().filter(is_free).max_by_key(signs)
}

/// Makes a rank with a plan for the policy in force. Returns `None` if there is no `store` to take, or no free slot.
fn new_rank(
    process: &'static Process,
    registry: &Registry,
    device: c_int,
    store: &mut Option<Store>,
) -> Option<&'static Rank> {
    let slot = process.ranks().count();
    if slot == MAX_RANKS {
        return None;
    }
    let store = store.take()?;
    let backends = backends::for_new_rank();
    let chosen_backends = backends::choose(registry.policy);
    let recording = process.recording(registry, &store);
    let plan = Plan::new(registry.policy, registry.request, chosen_backends, Vec::new(), recording);
    Some(Rank::new(process, slot, device, store, backends, plan.start(registry.selection_serial)))
}
