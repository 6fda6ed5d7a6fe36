//! The wait-for graph. Ranks wait in *obstacles* (blocked operations, or rendezvous such as a split), and an
//! obstacle waits for the ranks that have not reached it.

use std::collections::BTreeSet;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use rangeshim_protocol::journal::CommCall;

use super::component::Component;
use super::rendezvous::{self, Rendezvous};
use super::replay::Blocked;
use super::verdict::WaitedIn;

/// An operation, or a call that manages a communicator, that cannot end.
pub enum Obstacle {
    Operation(Blocked),
    Rendezvous(Rendezvous),
}

impl Obstacle {
    /// The ranks that wait in this blocked operation or rendezvous.
    pub fn waiting(&self) -> Vec<usize> {
        match self {
            Obstacle::Operation(blocked) => blocked.waiting.iter().map(|place| place.member).collect(),
            Obstacle::Rendezvous(rendezvous) => rendezvous.waiting.clone(),
        }
    }

    /// The ranks whose arrival would unblock this operation or rendezvous. Empty if the calls mismatch, since no
    /// arrival would help.
    pub fn awaited(&self) -> &[usize] {
        match self {
            Obstacle::Operation(blocked) if blocked.is_mismatch => &[],
            Obstacle::Operation(Blocked { absent, .. }) | Obstacle::Rendezvous(Rendezvous { absent, .. }) => absent,
        }
    }

    /// The call that manages a communicator, if that is what ranks wait in here.
    pub fn comm_call(&self) -> Option<CommCall> {
        if let Obstacle::Rendezvous(rendezvous) = self { Some(rendezvous.key.call) } else { None }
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
            Obstacle::Rendezvous(Rendezvous { key, .. }) => match key.call {
                CommCall::Init => WaitedIn::Making { nranks: key.nranks },
                CommCall::Split => WaitedIn::Split(group(key.comm_id)),
                call => WaitedIn::CommCall { call, group: group(key.comm_id) },
            },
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
    /// Builds the wait-for graph from the `blocked` operations and the rendezvous in which ranks wait.
    pub fn new(component: &Component, blocked: Vec<Blocked>) -> Waits {
        let ranks = &component.ranks;
        let mut obstacles = Vec::from_iter(blocked.into_iter().map(Obstacle::Operation));
        let in_an_operation: BTreeSet<_> = obstacles.iter().flat_map(Obstacle::waiting).collect();
        obstacles.extend(rendezvous::find(component, &in_an_operation).into_iter().map(Obstacle::Rendezvous));

        // The first nodes are the ranks, and the obstacles (blocked operations and rendezvous) follow.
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
        // The first `member_count` nodes are ranks. The rest are obstacles: blocked operations and rendezvous.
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

    /// The blocked operations and rendezvous that wait for the rank `member`.
    pub fn awaiting(&self, member: usize) -> impl Iterator<Item = &Obstacle> {
        self.waiters(NodeIndex::new(member)).map(|node| &self.obstacles[node.index() - self.member_count])
    }

    /// Whether some blocked operation or rendezvous waits for the rank `member`.
    pub fn is_awaited(&self, member: usize) -> bool {
        self.awaiting(member).next().is_some()
    }

    /// The blocked operations and rendezvous in which the rank `member` waits.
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
