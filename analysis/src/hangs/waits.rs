//! Who waits for whom. Ranks wait in obstacles, and an obstacle waits for the ranks that have not come to it.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use rangeshim_protocol::journal::Joining;

use super::member::{Life, Member};
use crate::analysis::model::replay::Blocked;

pub enum Obstacle {
    Operation(Blocked),
    Making {
        joining: Joining,
        present: Vec<usize>,
        absent: Vec<usize>,
        /// Ranks that must come too, and have no journal.
        unseen: Vec<u32>,
    },
}

impl Obstacle {
    pub fn waiting(&self) -> Vec<usize> {
        match self {
            Obstacle::Operation(blocked) => blocked.waiting.iter().map(|part| part.member).collect(),
            Obstacle::Making { present, .. } => present.clone(),
        }
    }

    /// Those whose coming would end it.
    pub fn awaited(&self) -> &[usize] {
        match self {
            Obstacle::Operation(blocked) if blocked.is_mismatch => &[],
            Obstacle::Operation(Blocked { absent, .. }) | Obstacle::Making { absent, .. } => absent,
        }
    }
}

/// Something that is waited for, and waits for nothing outside itself.
pub enum Root {
    Rank(usize),
    Obstacle(usize),
    Cycle { members: Vec<usize>, obstacles: Vec<usize> },
}

pub struct Waits {
    pub obstacles: Vec<Obstacle>,
    /// Whether every rank has ended.
    pub is_gone: bool,
    /// Its nodes are the members, and then the obstacles.
    graph: DiGraph<(), ()>,
    members: usize,
}

impl Waits {
    pub fn new(members: &[Member], blocked: Vec<Blocked>) -> Waits {
        let mut obstacles: Vec<_> = blocked.into_iter().map(Obstacle::Operation).collect();
        let held_up: BTreeSet<_> = obstacles.iter().flat_map(Obstacle::waiting).collect();
        obstacles.extend(communicators_being_made(members, &held_up));
        let mut graph = DiGraph::new();
        for _ in 0..members.len() + obstacles.len() {
            graph.add_node(());
        }
        // A rank that has left the others in mid-step is a cause, whatever it had left undone.
        let is_gone = members.iter().all(Member::has_ended);
        let waits = |member: &usize| is_gone || !members[*member].has_ended() || members[*member].had_been_waiting();
        for (node, obstacle) in (members.len()..).map(NodeIndex::new).zip(&obstacles) {
            graph.extend_with_edges(obstacle.waiting().into_iter().filter(waits).map(|it| (NodeIndex::new(it), node)));
            graph.extend_with_edges(obstacle.awaited().iter().map(|it| (node, NodeIndex::new(*it))));
        }
        Waits { obstacles, is_gone, graph, members: members.len() }
    }

    /// By their lowest rank.
    pub fn roots(&self) -> Vec<Root> {
        let mut parts: Vec<BTreeSet<_>> = kosaraju_scc(&self.graph).into_iter().map(BTreeSet::from_iter).collect();
        parts.retain(|part| {
            let is_closed = part.iter().flat_map(|node| self.graph.neighbors(*node)).all(|next| part.contains(&next));
            is_closed && part.iter().any(|node| self.waiters(*node).next().is_some())
        });
        parts.sort();
        let root = |part: BTreeSet<NodeIndex>| {
            let (members, obstacles): (Vec<_>, Vec<_>) =
                part.iter().map(|it| it.index()).partition(|it| *it < self.members);
            let obstacles: Vec<_> = obstacles.into_iter().map(|node| node - self.members).collect();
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

    /// The obstacles that wait for `member`.
    pub fn awaiting(&self, member: usize) -> impl Iterator<Item = &Obstacle> {
        self.waiters(NodeIndex::new(member)).map(|node| &self.obstacles[node.index() - self.members])
    }

    /// The obstacles that `member` waits in.
    pub fn holding(&self, member: usize) -> impl Iterator<Item = &Obstacle> {
        self.graph.neighbors(NodeIndex::new(member)).map(|node| &self.obstacles[node.index() - self.members])
    }

    /// The given members, and all that wait for them or in the given obstacles, however indirectly.
    pub fn behind(&self, members: &[usize], obstacles: &[usize]) -> BTreeSet<usize> {
        let (graph, mut found) = (Reversed(&self.graph), BTreeSet::new());
        let mut search = Dfs::empty(graph);
        search
            .stack
            .extend(members.iter().copied().chain(obstacles.iter().map(|it| it + self.members)).map(NodeIndex::new));
        while let Some(node) = search.next(graph) {
            found.extend(Some(node.index()).filter(|node| *node < self.members));
        }
        found
    }
}

/// `held_up` are the members that wait in an operation.
fn communicators_being_made(members: &[Member], held_up: &BTreeSet<usize>) -> Vec<Obstacle> {
    let mut parties = BTreeMap::<Joining, Vec<usize>>::new();
    for (member, joining) in members.iter().enumerate().filter_map(|(at, it)| Some((at, it.journal.joining?))) {
        parties.entry(joining).or_default().push(member);
    }
    let has = |member: &usize, id: u64| members[*member].journal.comms.iter().any(|comm| comm.id == id);
    let obstacle = |(joining, present): (Joining, Vec<usize>)| {
        let others = (0..members.len()).filter(|member| present.binary_search(member).is_err());
        let world = members[present[0]].journal.identity.world_size;
        let (mut absent, mut unseen) = (Vec::new(), Vec::new());
        if joining.is_split {
            absent.extend(others.filter(|member| has(member, joining.id)));
        } else if joining.nranks == 0 || Some(joining.nranks) == world {
            let is_seen = |rank: &u32| members.binary_search_by_key(rank, Member::rank).is_ok();
            unseen.extend((0..world.unwrap_or(0).min(MOST_RANKS)).filter(|rank| !is_seen(rank)));
            absent.extend(others.filter(|member| joining.nranks != 0 && !has(member, joining.id)));
        } else {
            // Nothing says who the members of a smaller one are to be, unless all other ranks are accounted for.
            let is_free = |member: &usize| {
                !held_up.contains(member)
                    && members[*member].journal.joining.is_none()
                    && members[*member].life != Life::Unknown
            };
            absent.extend(others.filter(|member| is_free(member) && !has(member, joining.id)));
            // A shrink leaves out the ranks that have died.
            if absent.len() + present.len() > joining.nranks as usize {
                absent.retain(|member| !members[*member].has_ended());
            }
            if absent.len() + present.len() > joining.nranks as usize
                || world.is_some_and(|size| size as usize > members.len())
            {
                absent.clear();
            }
        }
        Obstacle::Making { joining, present, absent, unseen }
    };
    parties.into_iter().map(obstacle).collect()
}

/// A journal that names a larger world is not believed.
const MOST_RANKS: u32 = 1 << 20;
