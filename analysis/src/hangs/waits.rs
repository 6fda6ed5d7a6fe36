//! The wait-for graph. Ranks wait in *obstacles* (blocked operations, or communicators still being made), and an
//! obstacle waits for the ranks that have not reached it.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use rangeshim_protocol::journal::Joining;
use rangeshim_protocol::life::Life;

use super::component::Component;
use super::replay::Blocked;
use super::verdict::WaitedIn;
use crate::job::RankId;

/// A rank's journal that gives a larger world size than this is taken to be damaged.
const MOST_RANKS: u32 = 1 << 20;

/// An operation, or the making of a communicator, that cannot end.
pub enum Obstacle {
    Operation(Blocked),
    Making(Making),
}

/// A communicator that is being made: some ranks are inside the NCCL call that creates it.
pub struct Making {
    pub joining: Joining,
    pub present: Vec<usize>,
    pub absent: Vec<usize>,
    /// Ranks that must make this communicator too, and that have left no journal file.
    pub unseen: Vec<RankId>,
}

impl Obstacle {
    /// The ranks that wait in this blocked operation, or in the making of this communicator.
    pub fn waiting(&self) -> Vec<usize> {
        match self {
            Obstacle::Operation(blocked) => blocked.waiting.iter().map(|place| place.member).collect(),
            Obstacle::Making(making) => making.present.clone(),
        }
    }

    /// The ranks whose arrival would unblock this operation or communicator. Empty if the calls mismatch, since no
    /// arrival would help.
    pub fn awaited(&self) -> &[usize] {
        match self {
            Obstacle::Operation(blocked) if blocked.is_mismatch => &[],
            Obstacle::Operation(Blocked { absent, .. }) | Obstacle::Making(Making { absent, .. }) => absent,
        }
    }

    /// Describes for a hang's report where the rank `member` waits, with the call that it has made there.
    pub fn as_seen_by(&self, member: usize, component: &Component) -> WaitedIn {
        let group = |comm_id| component.job.group_by_id(component.ranks[member].id, comm_id).cloned();
        match self {
            Obstacle::Operation(Blocked { key, waiting, .. }) => {
                let own = waiting.iter().find(|place| place.member == member).unwrap_or(&waiting[0]);
                let made = Box::new(component.call_made(*own));
                WaitedIn::Operation { made, sequence: key.sequence, group: group(key.numbering.comm()) }
            }
            // During `ncclCommSplit`, `joining.id` is the id of the parent communicator.
            Obstacle::Making(Making { joining, .. }) if joining.is_split => WaitedIn::Split(group(joining.id)),
            Obstacle::Making(Making { joining, .. }) => WaitedIn::Making { nranks: joining.nranks },
        }
    }
}

/// Where chains of waits end: something that is waited for, and that waits for nothing outside itself.
pub enum Root {
    Rank(usize),
    /// An index into [`Waits::obstacles`].
    Obstacle(usize),
    Cycle {
        members: Vec<usize>,
        obstacles: Vec<usize>,
    },
}

pub struct Waits {
    pub obstacles: Vec<Obstacle>,
    pub have_all_ranks_ended: bool,
    /// An edge leads from what waits to what it waits for. The ranks are the first nodes, and the entries of
    /// `obstacles` follow.
    graph: DiGraph<(), ()>,
    member_count: usize,
}

impl Waits {
    /// Builds the wait-for graph from the `blocked` operations and the communicators that are still being made.
    pub fn new(component: &Component, blocked: Vec<Blocked>) -> Waits {
        let ranks = &component.ranks;
        let mut obstacles = Vec::from_iter(blocked.into_iter().map(Obstacle::Operation));
        let in_an_operation: BTreeSet<_> = obstacles.iter().flat_map(Obstacle::waiting).collect();
        obstacles.extend(communicators_being_made(component, &in_an_operation).into_iter().map(Obstacle::Making));

        // The first nodes are the ranks, and the obstacles (blocked operations and unfinished communicators) follow.
        // Edges lead from a rank to the obstacle that it waits in, and from an obstacle to the ranks that it lacks.
        let mut graph = DiGraph::new();
        for _ in 0..ranks.len() + obstacles.len() {
            graph.add_node(());
        }
        // A rank that has ended in mid-step while others live on is itself a cause, whatever calls it left unfinished.
        // So it counts as waiting for nothing.
        let have_all_ranks_ended = ranks.iter().all(|rank| rank.life.has_ended());
        let counts_as_waiting = |member: &usize| {
            have_all_ranks_ended || !ranks[*member].life.has_ended() || ranks[*member].ended_while_waiting()
        };
        for (node, obstacle) in (ranks.len()..).map(NodeIndex::new).zip(&obstacles) {
            let waiting = obstacle.waiting().into_iter().filter(counts_as_waiting);
            graph.extend_with_edges(waiting.map(|member| (NodeIndex::new(member), node)));
            graph.extend_with_edges(obstacle.awaited().iter().map(|member| (node, NodeIndex::new(*member))));
        }
        Waits { obstacles, have_all_ranks_ended, graph, member_count: ranks.len() }
    }

    /// The roots of all waits, in the order of their lowest ranks. A root is a strongly connected part of the graph
    /// that some edge enters and none leaves.
    pub fn roots(&self) -> Vec<Root> {
        let mut parts: Vec<BTreeSet<_>> = kosaraju_scc(&self.graph).into_iter().map(BTreeSet::from_iter).collect();
        parts.retain(|part| {
            let is_closed = part.iter().flat_map(|node| self.graph.neighbors(*node)).all(|next| part.contains(&next));
            is_closed && part.iter().any(|node| self.waiters(*node).next().is_some())
        });
        parts.sort();
        // The first `member_count` nodes are ranks. The rest are obstacles: blocked operations and unfinished
        // communicators.
        let root = |part: BTreeSet<NodeIndex>| {
            let nodes = part.iter().map(|node| node.index());
            let members = Vec::from_iter(nodes.clone().filter(|node| *node < self.member_count));
            let obstacles = Vec::from_iter(nodes.filter_map(|node| node.checked_sub(self.member_count)));
            match (members.as_slice(), obstacles.as_slice()) {
                ([member], []) => Root::Rank(*member),
                ([], [obstacle]) => Root::Obstacle(*obstacle),
                _ => Root::Cycle { members, obstacles },
            }
        };
        parts.into_iter().map(root).collect()
    }

    fn waiters(&self, node: NodeIndex) -> impl Iterator<Item = NodeIndex> {
        self.graph.neighbors_directed(node, petgraph::Incoming)
    }

    /// The blocked operations and unfinished communicators that wait for the rank `member`.
    pub fn awaiting(&self, member: usize) -> impl Iterator<Item = &Obstacle> {
        self.waiters(NodeIndex::new(member)).map(|node| &self.obstacles[node.index() - self.member_count])
    }

    /// Whether some blocked operation or unfinished communicator waits for the rank `member`.
    pub fn is_awaited(&self, member: usize) -> bool {
        self.awaiting(member).next().is_some()
    }

    /// The blocked operations and unfinished communicators in which the rank `member` waits.
    pub fn holding(&self, member: usize) -> impl Iterator<Item = &Obstacle> {
        self.graph.neighbors(NodeIndex::new(member)).map(|node| &self.obstacles[node.index() - self.member_count])
    }

    /// The ranks in `members`, and all ranks that wait for them or in the given blocked operations (`obstacles`),
    /// however indirectly.
    pub fn behind(&self, members: &[usize], obstacles: &[usize]) -> BTreeSet<usize> {
        // Edges lead from what waits to what it waits for, so the search goes against them. The graph's first
        // `member_count` nodes are the ranks, and the obstacles follow.
        let graph = Reversed(&self.graph);
        let starts = members.iter().copied().chain(obstacles.iter().map(|at| at + self.member_count));
        let mut search = Dfs::empty(graph);
        search.stack.extend(starts.map(NodeIndex::new));
        let reached = std::iter::from_fn(|| search.next(graph));
        reached.map(NodeIndex::index).filter(|node| *node < self.member_count).collect()
    }
}

/// The communicators that ranks are still making. `in_an_operation` are the ranks that wait in a blocked operation, and
/// so are not guessed to be the ones that a new communicator lacks.
fn communicators_being_made(component: &Component, in_an_operation: &BTreeSet<usize>) -> Vec<Making> {
    let mut parties = BTreeMap::<Joining, Vec<usize>>::new();
    for (member, rank) in component.ranks.iter().enumerate() {
        // Group the ranks that are inside a call that creates a communicator, such as `ncclCommInitRank`. Ranks that
        // are creating the same communicator have equal `joining` values.
        if let Some(joining) = rank.journal.joining {
            parties.entry(joining).or_default().push(member);
        }
    }
    parties.into_iter().map(|(joining, present)| Making::new(component, joining, present, in_an_operation)).collect()
}

impl Making {
    /// Works out whom the ranks `present` wait for inside the call that makes a communicator (`joining`). `absent` gets
    /// the awaited ranks that have a journal file, and `unseen` those that have none. Ranks `in_an_operation` wait in a
    /// blocked collective, send or receive.
    ///
    /// NCCL does not tell the members beforehand. They follow for a split and for a communicator of all ranks, and are
    /// guessed for any other.
    fn new(component: &Component, joining: Joining, present: Vec<usize>, in_an_operation: &BTreeSet<usize>) -> Making {
        let ranks = &component.ranks;
        let first = ranks[present[0]];
        let others = component.members().filter(|member| present.binary_search(member).is_err());
        let has_the_id = |member: &usize| ranks[*member].journal.comms.iter().any(|comm| comm.id == joining.id);

        // While a communicator is being split, `joining` has the parent's id. The split needs all members of the
        // parent.
        if joining.is_split {
            return Making { joining, absent: others.filter(has_the_id).collect(), present, unseen: Vec::new() };
        }
        let world = first.id.world;
        let world_size = first.journal.identity.world_size;
        let is_of_one_world = present.iter().all(|member| ranks[*member].id.world == world);
        // If the new communicator is as large as the launcher's world size, it waits for every launched rank that has
        // not created it yet. An old journal format gives the size as 0 (not recorded). Then only the launched ranks
        // that have left no journal are named as missing.
        if is_of_one_world && (joining.nranks == 0 || Some(joining.nranks) == world_size) {
            let launched = (0..world_size.unwrap_or(0).min(MOST_RANKS)).map(|number| RankId { world, number });
            let unseen = launched.filter(|id| component.job.rank(*id).is_none()).collect();
            let is_absent =
                |member: &usize| joining.nranks != 0 && ranks[*member].id.world == world && !has_the_id(member);
            return Making { joining, absent: others.filter(is_absent).collect(), present, unseen };
        }

        // The communicator being created is neither a split nor one of all ranks, so the ranks that it still waits for
        // must be guessed. A rank is a candidate if it is not blocked in an NCCL operation, is not itself creating a
        // communicator, and its process's state is known.
        let is_candidate = |member: &usize| {
            let rank = ranks[*member];
            !in_an_operation.contains(member) && rank.journal.joining.is_none() && rank.life != Life::Unknown
        };
        let mut absent = Vec::from_iter(others.filter(|member| is_candidate(member) && !has_the_id(member)));
        let missing_count = (joining.nranks as usize).saturating_sub(present.len());
        // If more ranks could be missing than the new communicator still needs, it may come from `ncclCommShrink`,
        // which leaves out the ranks that have died.
        if absent.len() > missing_count {
            absent.retain(|member| !ranks[*member].life.has_ended());
        }
        // Name no rank as missing from the new communicator if there are still more candidates than it lacks, or if
        // some launched rank has left no journal and could be the missing one.
        if absent.len() > missing_count || component.lacks_ranks_of_the_world_of(first) {
            absent.clear();
        }
        Making { joining, present, absent, unseen: Vec::new() }
    }
}
