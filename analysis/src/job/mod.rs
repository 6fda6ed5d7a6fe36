//! The one model of a job: its ranks, its worlds, its communicators, and who shares a GPU. Every subcommand reads this.
//!
//! A trainer of four ranks sends its weights to a server of two, and has been restarted once:
//!
//! ```text
//! world 0   ranks 0-3   the first trainer    component 0, replaced
//! world 1   ranks 0-3   the second trainer   component 1
//! world 2   ranks 1-2   the server           component 1, since it shares a communicator with world 1
//! ```
//!
//! A *world* is ranks that were numbered together. A *component* is the worlds that communicators join, so that their
//! ranks can wait for each other.

mod components;
mod groups;
mod implied;
mod rank;
mod rank_state;
mod succession;
#[cfg(test)]
pub(crate) mod tests;
mod unseen;
mod worlds;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::trace::Window;

use self::groups::Groups;
pub use self::groups::{Group, Membership};
pub use self::rank::{GpuUse, Rank, RankId, RankRecord};
pub use self::unseen::UnseenRanks;

#[derive(Clone, Default)]
pub struct Job {
    /// All ranks of the job, in the order of their ids.
    ranks: Vec<Rank>,
    worlds: Vec<World>,
    groups: Groups,
    /// Each rank's implied communicators as its journal has them, before they were given members.
    implied_as_recorded: Vec<Vec<Communicator>>,
    /// The ranks of each process, by its host and pid. A later process may get the same pid.
    by_process: HashMap<(String, u32), Vec<RankId>>,
    /// Whether a journal of the job could not be read, so that its rank is missing from `ranks`.
    pub has_unreadable_journals: bool,
}

#[derive(Clone, Debug)]
pub struct World {
    /// A number that is equal for worlds (sets of ranks numbered together) that communicators connect.
    pub component: usize,
    /// Whether a later attempt of the job has taken the place of these ranks.
    pub is_replaced: bool,
    /// The indices of this world's ranks in `Job::ranks`.
    places: Range<usize>,
}

/// How a file of timed launches or of counter values names the rank that wrote it.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub host: &'a str,
    pub pid: u32,
    /// When the rank's journal was started, if the file says.
    pub journal_started: Option<u64>,
    /// The rank number that the writer had when it wrote the file.
    pub number: u32,
}

impl Job {
    /// Builds the job from the ranks of one run directory, which it sorts into worlds: the sets that were numbered
    /// together.
    pub fn new(records: Vec<RankRecord>) -> Job {
        // First find the sets of ranks that communicators connect (components). Then sort their ranks into worlds: the
        // sets that one launcher numbered together, in which no rank number comes twice.
        let mut found = worlds::find(&records, components::find(&records));
        succession::put_in_order(&records, &mut found);
        let replaced = succession::find_replaced(&records, &found);

        // `found` refers to ranks by their indices in `records`. Each record is wrapped in an `Option`, so that it can
        // be moved out below while those indices stay valid.
        let mut records = Vec::from_iter(records.into_iter().map(Some));
        let mut job = Job::default();
        for (world, (found, is_replaced)) in found.into_iter().zip(replaced).enumerate() {
            let first = job.ranks.len();
            for RankRecord { journal, life, file } in found.members.iter().filter_map(|at| records[*at].take()) {
                let id = RankId { world, number: journal.identity.rank };
                let gpu = GpuUse { limits: journal.gpu_limits, ..GpuUse::default() };
                job.by_process.entry((journal.origin.host.clone(), journal.origin.pid)).or_default().push(id);
                job.ranks.push(Rank { id, journal, life, file, gpu });
            }
            job.ranks[first..].sort_by_key(|rank| rank.id);
            job.worlds.push(World { component: found.component, is_replaced, places: first..job.ranks.len() });
        }
        job.implied_as_recorded = job.ranks.iter().map(|rank| rank.journal.implied_comms.clone()).collect();
        job.find_groups(None);
        job.find_shared_gpus();
        job
    }

    fn find_groups(&mut self, assume_at_most: Option<u32>) {
        let component_of = |rank: &Rank| self.worlds[rank.id.world].component;
        let implied = implied::resolve(&mut self.ranks, component_of, assume_at_most);
        self.groups = Groups::of(self.ranks.iter().map(|rank| (component_of(rank), rank)), &implied);
    }

    /// The same job, but where a kernel's peers are only assumed, they are a set of no more than `most` ranks. If there
    /// is no such set, the kernel's launches are matched with no other rank's.
    pub(crate) fn assuming_at_most(&self, most: u32) -> Job {
        let mut job = self.clone();
        for (rank, recorded) in job.ranks.iter_mut().zip(&self.implied_as_recorded) {
            rank.journal.implied_comms.clone_from(recorded);
        }
        job.find_groups(Some(most));
        job
    }

    /// The same job without the calls that NCCL has refused or only simulated, or `None` if it has no such call.
    pub(crate) fn without_withdrawn_calls(&self) -> Option<Job> {
        let has_any = self.ranks.iter().flat_map(|rank| &rank.journal.recent).any(|recent| recent.details.is_withdrawn);
        has_any.then(|| {
            let mut job = self.clone();
            job.ranks.iter_mut().for_each(|rank| rank.journal.recent.retain(|recent| !recent.details.is_withdrawn));
            job
        })
    }

    /// The sizes that the sets of peers which are only assumed could have instead, or as well. It is empty if none is
    /// assumed.
    pub(crate) fn sizes_to_assume(&self) -> BTreeSet<u32> {
        let size = |group: &Arc<Group>| group.nranks.max(group.seen.len() as u32);
        let assumed = self.groups.all().filter(|group| group.membership == Membership::Assumed);
        let widest = assumed.map(size).max().unwrap_or(0);
        self.groups.all().map(size).filter(|size| (2..=widest).contains(size)).collect()
    }

    /// All ranks, in the order of their ids.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The job's worlds (sets of ranks that were numbered together), earliest first.
    pub fn worlds(&self) -> &[World] {
        &self.worlds
    }

    pub fn ranks_of_world(&self, world: usize) -> &[Rank] {
        &self.ranks[self.worlds[world].places.clone()]
    }

    pub fn rank(&self, id: RankId) -> Option<&Rank> {
        self.ranks.binary_search_by_key(&id, |rank| rank.id).ok().map(|at| &self.ranks[at])
    }

    /// Whether `rank` belongs to an attempt of the job that a restart has replaced.
    pub fn is_replaced(&self, rank: RankId) -> bool {
        self.worlds.get(rank.world).is_some_and(|world| world.is_replaced)
    }

    /// The world (set of ranks that were numbered together) that carries on the work of `world`. That is `world` itself
    /// unless a restart has replaced it. Otherwise it is the next world with as many ranks that is not replaced, or
    /// else the latest world, since an elastic job may change its size.
    pub fn successor_of(&self, world: usize) -> usize {
        if !self.is_replaced(RankId { world, number: 0 }) {
            return world;
        }
        let has_its_size = |later: &usize| self.worlds[*later].places.len() == self.worlds[world].places.len();
        let mut current = (world..self.worlds.len()).filter(|later| !self.worlds[*later].is_replaced);
        current.find(has_its_size).unwrap_or(self.worlds.len() - 1)
    }

    /// The ranks that no later attempt of the job has replaced.
    pub fn current_ranks(&self) -> impl Iterator<Item = &Rank> + Clone {
        self.ranks.iter().filter(|rank| !self.worlds[rank.id.world].is_replaced)
    }

    /// The ranks that no restart has replaced, in sets that can wait for each other. Each set is in the order of its
    /// ids.
    pub fn current_components(&self) -> Vec<Vec<&Rank>> {
        let mut by_component = BTreeMap::<usize, Vec<&Rank>>::new();
        for rank in self.current_ranks() {
            by_component.entry(self.worlds[rank.id.world].component).or_default().push(rank);
        }
        let mut components = Vec::from_iter(by_component.into_values());
        components.sort_by_key(|ranks| ranks[0].id);
        components
    }

    /// The ranks that have left no journal although communicators show them, in worlds that no restart has replaced.
    /// None is named beside an unreadable journal, which may be theirs.
    pub fn unseen_ranks(&self) -> Vec<UnseenRanks> {
        if self.has_unreadable_journals {
            return Vec::new();
        }
        let group_of = |member, comm_id| self.group_by_id(member, comm_id);
        self.current_components().iter().flat_map(|component| unseen::find(component, group_of)).collect()
    }

    /// Whether some rank's process is known to exist, so that it may still add to the run.
    pub fn is_running(&self) -> bool {
        self.ranks.iter().any(|rank| rank.life.is_running())
    }

    /// The members and the name of the communicator with the id `comm_id`, to which the rank `member` belongs.
    pub fn group_by_id(&self, member: RankId, comm_id: u64) -> Option<&Arc<Group>> {
        self.groups.get(self.worlds.get(member.world)?.component, comm_id)
    }

    /// The members and the name of the communicator that has the number `index` in the recorded calls of `rank`.
    pub fn group_of(&self, rank: &Rank, index: u32) -> Option<&Arc<Group>> {
        self.group_by_id(rank.id, rank.journal.comm(index)?.id)
    }

    /// The names of the kernels of which it is not sure whom they wait for, each with the worst of its doubts.
    pub fn kernels_with_doubtful_peers(&self) -> BTreeMap<&str, Membership> {
        let mut kernels = BTreeMap::new();
        for group in self.groups.all().filter(|group| group.membership != Membership::Known) {
            let worst: &mut Membership = kernels.entry(group.kernel.as_deref().unwrap_or_default()).or_default();
            *worst = group.membership.max(*worst);
        }
        kernels
    }

    /// The ranks of the processes that have had this pid on this host.
    fn ranks_in_process(&self, host: &str, pid: u32) -> impl Iterator<Item = &Rank> {
        let ids = self.by_process.get(&(host.to_owned(), pid));
        ids.into_iter().flatten().filter_map(|id| self.rank(*id))
    }

    /// The lowest rank of the process that has written `window`. It is `None` if a command has written it.
    pub fn writer_of(&self, window: &Window) -> Option<&Rank> {
        self.ranks_in_process(&window.host, window.pid).min_by_key(|rank| rank.id.number)
    }

    /// The rank that has written a file of results, unless that rank's journal is missing.
    fn writer(&self, writer: Writer) -> Option<&Rank> {
        let has_its_number = |rank: &&Rank| rank.id.number == writer.number;
        // Several ranks may have had this pid. The start time of the writer's journal tells them apart, but files of
        // older formats lack it, and have only the rank number.
        let mut in_its_process = self.ranks_in_process(writer.host, writer.pid);
        let Some(started) = writer.journal_started else { return in_its_process.find(has_its_number) };
        // A coarse clock can give two ranks of one process the same start time, and then the rank number decides.
        in_its_process.filter(|rank| rank.journal.origin.started == started).max_by_key(has_its_number)
    }

    /// The id of the rank that has written a file of results. If that rank's journal is missing, it is taken to be of
    /// the job's latest launch.
    pub fn id_of_writer(&self, writer: Writer) -> RankId {
        let guess = RankId { world: self.worlds.len().saturating_sub(1), number: writer.number };
        self.writer(writer).map_or(guess, |rank| rank.id)
    }

    /// Marks the ranks that have used one GPU at the same time. Ranks that a restart has replaced never shared a GPU
    /// with those of a later attempt.
    fn find_shared_gpus(&mut self) {
        let mut users = HashMap::<_, Vec<usize>>::new();
        for (place, rank) in self.ranks.iter().enumerate() {
            let earlier_attempt = self.worlds[rank.id.world].is_replaced.then_some(rank.id.world);
            if let Some(gpu) = rank.journal.gpu {
                users.entry((gpu, earlier_attempt)).or_default().push(place);
            }
        }
        for places in users.into_values().filter(|places| places.len() > 1) {
            let origins = places.iter().map(|place| &self.ranks[*place].journal.origin);
            let processes = BTreeSet::from_iter(origins.map(|origin| (&origin.host, origin.pid))).len();
            for place in places {
                let gpu = &mut self.ranks[place].gpu;
                gpu.is_shared = true;
                gpu.other_processes = processes - 1;
            }
        }
    }
}
