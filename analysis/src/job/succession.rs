//! Puts a job's worlds (sets of ranks that were numbered together) in order, and tells those that a restart has
//! replaced from those that work side by side.
//!
//! Nodes may disagree on the time of day, so this goes by launchers' counts of restarts and by each machine's uptime.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::rank::RankRecord;

/// A set of ranks that were numbered together, before the job's sets have been put in order and given indices.
pub struct FoundWorld {
    /// The ranks, as indices into the job's list of [`RankRecord`]s.
    pub members: Vec<usize>,
    pub component: usize,
}

/// When the earliest of a set of ranks began on each machine, by that machine's clock. The key identifies the clock.
pub struct Starts(HashMap<u64, u64>);

impl Starts {
    /// When the earliest of `members`, which are indices into `records`, began on each machine. The times are
    /// nanoseconds since that machine booted, and `pulse.clock` identifies the machine.
    pub fn of(records: &[RankRecord], members: &[usize]) -> Starts {
        let mut starts = HashMap::new();
        for pulse in members.iter().map(|at| records[*at].journal.pulse) {
            let first = starts.entry(pulse.clock).or_insert(pulse.first_ns);
            *first = pulse.first_ns.min(*first);
        }
        Starts(starts)
    }

    /// Whether these ranks began after the last sign of life of `other`. `None` if none of them ran on its machine.
    pub fn are_after(&self, other: &RankRecord) -> Option<bool> {
        let pulse = other.journal.pulse;
        Some(*self.0.get(&pulse.clock)? > pulse.latest_ns)
    }
}

fn restarts(records: &[RankRecord], world: &FoundWorld) -> u32 {
    records[world.members[0]].journal.pulse.restarts
}

/// Sorts `worlds`, the sets of ranks that were numbered together, from the oldest to the latest.
///
/// The launcher's count of restarts decides first. Then comes the order of their starts on shared machines, since only
/// times from one machine's monotonic `clock` are comparable. Ties keep the order given, which is by time of day.
pub fn put_in_order(records: &[RankRecord], worlds: &mut Vec<FoundWorld>) {
    // For each machine, the sets of ranks in `worlds` that ran on it, as (start time on that machine, index in
    // `worlds`). The earliest comes first.
    let mut by_machine = HashMap::<u64, BTreeSet<(u64, usize)>>::new();
    for (place, world) in worlds.iter().enumerate() {
        for (clock, first_ns) in Starts::of(records, &world.members).0 {
            by_machine.entry(clock).or_default().insert((first_ns, place));
        }
    }
    // For each set of ranks in `worlds`, how many other sets started before it on one machine, taking the machine where
    // that count is greatest. This orders the sets without comparing different machines' clocks.
    let mut predecessors = vec![0; worlds.len()];
    for in_order in by_machine.into_values() {
        for (earlier, (_, place)) in in_order.into_iter().enumerate() {
            predecessors[place] = earlier.max(predecessors[place]);
        }
    }
    let mut ranked = Vec::from_iter(predecessors.into_iter().zip(std::mem::take(worlds)));
    ranked.sort_by_key(|(earlier, world)| (restarts(records, world), *earlier));
    worlds.extend(ranked.into_iter().map(|(_, world)| world));
}

/// Returns whether a restart of the job has replaced each of `worlds` (sets of ranks that were numbered together). They
/// must be sorted from first to last.
///
/// ```text
/// first trainer    ended, and has joined the server    replaced by the second, which began after it and is as large
/// server           still running                       never replaced, whatever the trainer's count of restarts
/// second trainer   has joined the server too
/// ```
pub fn find_replaced(records: &[RankRecord], worlds: &[FoundWorld]) -> Vec<bool> {
    let Some(latest) = worlds.last() else { return Vec::new() };
    // Collect the ranks of each component (a set of ranks that communicators connect). One component may hold the ranks
    // of several launches, such as a trainer and a server.
    let mut components = HashMap::<usize, Vec<usize>>::new();
    for world in worlds {
        components.entry(world.component).or_default().extend(&world.members);
    }
    let latest_members = &components[&latest.component];
    let latest_starts = Starts::of(records, latest_members);
    let has_latest_ended = latest_members.iter().all(|at| !records[*at].life.is_running());
    let attempts = Vec::from_iter(worlds.iter().map(|world| Attempt::of(records, world)));

    let is_replaced = |(place, world): (usize, &FoundWorld)| {
        let has_partner_worlds = components[&world.component].len() > world.members.len();
        if has_partner_worlds && world.members.iter().all(|at| records[*at].life.is_running()) {
            // These ranks all still run, and are connected to the ranks of another launch, as a server is to a trainer.
            // They do not count as replaced, however often that other launch restarts.
            false
        } else if world.component == latest.component {
            // Communicators connect these ranks to the job's most recently launched ranks, so the two may be working
            // side by side. These ranks count as replaced only if one of the later launches is a restart of their own.
            let mut later = attempts[place + 1..].iter().filter(|later| later.world.component == world.component);
            later.any(|later| later.is_a_restart_of(&attempts[place], records))
        } else {
            // No communicator connects these ranks to the job's most recently launched ranks. They count as replaced if
            // the launcher had counted more restarts for those, or if `has_given_way` finds that those followed them in
            // time.
            restarts(records, latest) > restarts(records, world)
                || has_given_way(records, &components[&world.component], &latest_starts, has_latest_ended)
        }
    };
    worlds.iter().enumerate().map(is_replaced).collect()
}

/// One launch's ranks, with the facts that tell whether the launch is a restart of another.
struct Attempt<'a> {
    world: &'a FoundWorld,
    starts: Starts,
    comm_ids: HashSet<u64>,
}

impl<'a> Attempt<'a> {
    /// Notes when the ranks of `world` started on each machine, and the ids of their communicators of several ranks.
    fn of(records: &[RankRecord], world: &'a FoundWorld) -> Attempt<'a> {
        let comms = world.members.iter().flat_map(|at| &records[*at].journal.comms);
        let comm_ids = comms.filter(|comm| comm.nranks > 1).map(|comm| comm.id).collect();
        Attempt { world, starts: Starts::of(records, &world.members), comm_ids }
    }

    /// Whether this set of ranks is `earlier` started again. It must have the same world size, and no communicator in
    /// common, since sets that share one have run side by side. And either its launcher has counted more restarts, or
    /// all of `earlier` has ended and this set began after the last heartbeat of one of those ranks on the same
    /// machine.
    fn is_a_restart_of(&self, earlier: &Attempt, records: &[RankRecord]) -> bool {
        let world_size = |attempt: &Attempt| records[attempt.world.members[0]].journal.identity.world_size;
        let began_after_its_end = || {
            let mut ranks = earlier.world.members.iter().map(|at| &records[*at]);
            ranks.clone().all(|rank| !rank.life.is_running())
                && ranks.any(|rank| self.starts.are_after(rank) == Some(true))
        };
        world_size(self) == world_size(earlier)
            && self.comm_ids.is_disjoint(&earlier.comm_ids)
            && (restarts(records, self.world) > restarts(records, earlier.world) || began_after_its_end())
    }
}

/// Whether the job's latest ranks, which began at `latest_starts`, have replaced the connected ranks `members` rather
/// than run beside them. That is so if the latest ranks began after one of `members` had ended, unless another of
/// `members` has outlived the latest ranks. If no clock can tell who came first, it is so if all `members` have ended.
fn has_given_way(records: &[RankRecord], members: &[usize], latest_starts: &Starts, has_latest_ended: bool) -> bool {
    let ended = Vec::from_iter(members.iter().map(|at| &records[*at]).filter(|record| !record.life.is_running()));
    let has_ended_whole = ended.len() == members.len();
    // For each of the `ended` ranks, whether the job's most recently launched ranks started after its last heartbeat.
    // Only times from one machine can be compared, so an ended rank is left out if none of those ran on its machine.
    let comparisons = Vec::from_iter(ended.iter().filter_map(|record| latest_starts.are_after(record)));
    if comparisons.is_empty() {
        return has_ended_whole;
    }
    // If some of `members` are still running while the job's most recently launched ranks have all ended, then those
    // did not replace `members`.
    let has_outlived_the_latest = !has_ended_whole && has_latest_ended;
    comparisons.contains(&true) && !has_outlived_the_latest
}
