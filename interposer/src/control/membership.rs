//! Which rank a GPU and its communicators belong to. Ranks are made here.
//!
//! GPUs have a rank each, unless the launcher gave this process one rank: that stands until two of its GPUs meet in
//! one communicator.

use std::ffi::c_int;

use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::vars;

use crate::backends;
use crate::base::log::warn_once;
use crate::base::thread::MAX_RANKS;
use crate::control::background;
use crate::cuda::driver::Driver;
use crate::cuda::nccl::Shape;
use crate::files::store::Store;
use crate::state::identity;
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::state::schedule::Plan;

/// A GPU's part in a new communicator.
#[derive(Clone, Copy)]
struct Member {
    device: c_int,
    comm_id: u64,
    shape: Option<Shape>,
}

/// The rank that drives `device`, which may have no communicator yet.
pub fn rank_on(process: &'static Process, device: c_int) -> Option<&'static Rank> {
    let known = process.registry.lock().rank_on(device);
    known.or_else(|| rank_for(process, device, 0, None))
}

/// The rank that owns a new communicator on `device`.
///
/// Opening a journal and starting a thread may take the dynamic loader's lock, so neither happens under the
/// registry's. If a new rank is needed, its journal is opened first, and the choice is then made again.
pub fn rank_for(process: &'static Process, device: c_int, comm_id: u64, shape: Option<Shape>) -> Option<&'static Rank> {
    let member = Member { device, comm_id, shape };
    let by_launcher = identity::identify(vars::get, shape, device as u32);
    let rank = assign(process, member, &by_launcher, &mut None).or_else(|| add_rank(process, member, &by_launcher));
    for rank in process.ranks() {
        rank.announce_identity();
    }
    rank
}

#[cold]
fn add_rank(process: &'static Process, member: Member, by_launcher: &Identity) -> Option<&'static Rank> {
    if process.ranks().count() == MAX_RANKS {
        warn_once!("this process drives more than {MAX_RANKS} GPUs; the later ones are not seen");
        return None;
    }
    let store = Store::open(process.settings.directory.as_deref())?;
    store.journal.set_gpu(Driver::get().and_then(|driver| driver.uuid(member.device)).unwrap_or(0));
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

/// Gives `member` to its rank. If that must be a new one, it takes `store`, and without a store nothing is done.
fn assign(
    process: &'static Process,
    Member { device, comm_id, shape }: Member,
    by_launcher: &Identity,
    store: &mut Option<Store>,
) -> Option<&'static Rank> {
    let mut registry = process.registry.lock();
    let other_member = |rank: &'static Rank| Some((rank, rank.shape_in(comm_id).filter(|its| Some(*its) != shape)?));
    let sibling = process.ranks().filter(|rank| rank.device != device).find_map(other_member);
    let identity = match sibling {
        Some((sibling, its_shape)) => {
            sibling.share_process(its_shape);
            identity::from_communicator(shape, device as u32)
        }
        None => by_launcher.clone(),
    };
    if let Some(known) = registry.rank_on(device).filter(|rank| rank.device == device || sibling.is_none()) {
        known.join(comm_id, shape, identity);
        return Some(known);
    }
    let is_launchers = ![identity::COMMUNICATOR, identity::DEFAULT].contains(&identity.source.as_str());
    let rank = match process.ranks().find(|rank| is_launchers && rank.identity().source == identity.source) {
        Some(shared) => shared,
        None => {
            let slot = Some(process.ranks().count()).filter(|slot| *slot < MAX_RANKS)?;
            let (store, backends) = (store.take()?, backends::for_new_rank());
            let plan =
                Plan::new(registry.policy, backends::choose(backends, registry.policy), Vec::new(), store.shared);
            Rank::new(process, slot, device, store, backends, plan)
        }
    };
    rank.join(comm_id, shape, identity);
    process.add_rank(rank);
    registry.devices.insert(0, (device, rank));
    Some(rank)
}
