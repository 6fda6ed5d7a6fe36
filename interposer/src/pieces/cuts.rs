//! Decides where a CUDA graph may be cut. This is pure code: nodes are numbers.
//!
//! The pieces of a graph run one after another, so a cut makes every node after it wait for every node before it. That
//! keeps all the graph's own dependencies, and so its results. The dependencies that it adds are harmless if they are
//! on nodes that end by themselves. But a node that waits for a peer may need a parallel node of ours to run first:
//!
//! ```text
//!       ┌─► recv ─┐        Cut between the two, the receive would wait for a peer,
//! gemm ─┤         ├─► add  which waits for our send, which waits for the receive.
//!       └─► send ─┘
//! ```
//!
//! So a cut is *safe* if the nodes before it include their own ancestors, and if each of them that may wait already has
//! all nodes after the cut as descendants. Parallel compute is therefore launched before a collective, and not after.
//!
//! Unions and intersections of safe cuts are safe, so cuts can be added to a graph in any order.

/// What a node does, as far as cutting is concerned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It does nothing that a profiler counts, and ends by itself.
    Bookkeeping,
    /// It is GPU work that ends by itself.
    Work,
    /// It may wait for a peer, or for another node.
    Waiter,
}

/// For each node of a graph, whether it is in the set.
pub type NodeSet = Vec<bool>;

/// A graph's nodes and edges.
pub struct Shape {
    roles: Vec<Role>,
    /// For each node, the nodes that must have begun before it can.
    parents: Vec<Vec<usize>>,
    /// For each node, those of its parents and of its children with which it cannot count on running at the same time.
    runs_after: Vec<Vec<usize>>,
    runs_before: Vec<Vec<usize>>,
}

/// The two cuts around some nodes, each given by the nodes that come before it.
#[derive(Debug, PartialEq)]
pub struct Cuts {
    pub opening: NodeSet,
    pub closing: NodeSet,
}

impl Shape {
    pub fn new(roles: Vec<Role>) -> Shape {
        let no_edges = vec![Vec::new(); roles.len()];
        Shape { roles, parents: no_edges.clone(), runs_after: no_edges.clone(), runs_before: no_edges }
    }

    /// Notes that `to` follows `from`. With programmatic dependent launch it may begin sooner, but CUDA does not
    /// promise that, so no job can depend on it.
    pub fn add_edge(&mut self, from: usize, to: usize) {
        self.parents[to].push(from);
        self.runs_after[to].push(from);
        self.runs_before[from].push(to);
    }

    /// Notes that `to` begins once `from` has begun. Such nodes are meant to run together.
    pub fn add_launch_order(&mut self, from: usize, to: usize) {
        self.parents[to].push(from);
    }

    pub fn no_nodes(&self) -> NodeSet {
        vec![false; self.roles.len()]
    }

    /// Returns the nodes that run after any of `nodes`, and those nodes themselves.
    pub fn with_descendants(&self, nodes: &[usize]) -> NodeSet {
        reached(&self.runs_before, nodes.iter().copied())
    }

    /// Returns the nodes that run before any of `nodes`, and those nodes themselves.
    pub fn with_ancestors(&self, nodes: &[usize]) -> NodeSet {
        reached(&self.runs_after, nodes.iter().copied())
    }

    /// Returns the earliest safe cut that has the nodes of `launched` and of `more` before it. There always is one, at
    /// the graph's end if nowhere else.
    pub fn cut_after(&self, launched: &NodeSet, more: impl Iterator<Item = usize>) -> NodeSet {
        let mut before = reached(&self.parents, members(launched).chain(more));
        loop {
            let waiters = Vec::from_iter(members(&before).filter(|node| self.roles[*node] == Role::Waiter));
            // Whatever runs after a waiter also runs after that waiter's ancestors, so only the last waiters matter.
            let has_later_waiter =
                reached(&self.runs_after, waiters.iter().flat_map(|it| &self.runs_after[*it]).copied());
            let mut parallel = Vec::new();
            for waiter in waiters.into_iter().filter(|waiter| !has_later_waiter[*waiter]) {
                let follows = self.with_descendants(&[waiter]);
                parallel.extend((0..before.len()).filter(|node| !before[*node] && !follows[*node]));
                if !parallel.is_empty() {
                    break;
                }
            }
            if parallel.is_empty() {
                return before;
            }
            before = reached(&self.parents, members(&before).chain(parallel));
        }
    }

    /// Returns two safe cuts that have no work between them but the nodes of `target`, if there are such cuts.
    /// `launched` is a safe cut, which both will include.
    pub fn isolate(&self, launched: &NodeSet, target: &[usize]) -> Option<Cuts> {
        let closing = self.cut_after(launched, target.iter().copied());
        let follows = self.with_descendants(target);
        let opening = NodeSet::from_iter(closing.iter().zip(&follows).map(|(before, follows)| *before && !follows));
        // Between two kernels of one NCCL group there may be a node that records NCCL's event.
        let may_lie_between = |node: usize| target.contains(&node) || self.roles[node] == Role::Bookkeeping;
        let is_alone = members(&closing).all(|node| opening[node] || may_lie_between(node));
        (is_alone && self.cut_after(launched, members(&opening)) == opening).then_some(Cuts { opening, closing })
    }
}

pub fn members(set: &NodeSet) -> impl Iterator<Item = usize> {
    (0..set.len()).filter(|node| set[*node])
}

/// Returns the nodes of `starts`, and all that can be reached from them. `next` lists each node's neighbours.
fn reached(next: &[Vec<usize>], starts: impl Iterator<Item = usize>) -> NodeSet {
    let mut found = vec![false; next.len()];
    let mut to_visit = Vec::from_iter(starts);
    while let Some(node) = to_visit.pop() {
        if !std::mem::replace(&mut found[node], true) {
            to_visit.extend(&next[node]);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each letter of `paths` is a node: `W` to `Z` may wait, `a` to `h` work, and any other keeps books. Letters that
    /// stand together have an edge. Returns the nodes before `target` and those in its piece.
    fn isolated(paths: &str, target: &str) -> Option<(String, String)> {
        let mut names = Vec::from_iter(paths.chars().filter(|name| *name != ' '));
        names.sort_unstable();
        names.dedup();
        let index = |name| names.binary_search(&name).unwrap();
        let role = |name: &char| match name {
            'W'..='Z' => Role::Waiter,
            'a'..='h' => Role::Work,
            _ => Role::Bookkeeping,
        };
        let mut shape = Shape::new(names.iter().map(role).collect());
        for (from, to) in paths.split(' ').flat_map(|path| path.chars().zip(path.chars().skip(1))) {
            shape.add_edge(index(from), index(to));
        }
        let Cuts { opening, closing } = shape.isolate(&shape.no_nodes(), &Vec::from_iter(target.chars().map(index)))?;
        let between = members(&closing).filter(|node| !opening[*node]);
        Some((members(&opening).map(|node| names[node]).collect(), between.map(|node| names[node]).collect()))
    }

    fn pieces(before: &str, alone: &str) -> Option<(String, String)> {
        Some((before.into(), alone.into()))
    }

    #[test]
    fn a_chain_can_be_cut_anywhere() {
        assert_eq!(isolated("aWbXc", "X"), pieces("Wab", "X"));
        assert_eq!(isolated("aWbXc", "a"), pieces("", "a"));
    }

    #[test]
    fn work_beside_a_waiter_runs_before_it() {
        assert_eq!(isolated("aWd abcd", "W"), pieces("abc", "W"));
        assert_eq!(isolated("aWd abcd", "b"), pieces("a", "b"));
    }

    #[test]
    fn parallel_waiters_are_never_parted() {
        assert_eq!(isolated("aWb aXb", "W"), None);
        assert_eq!(isolated("aWbY aXb", "Y"), pieces("WXab", "Y"));
        assert_eq!(isolated("Wab Xb", "a"), None);
    }

    #[test]
    fn the_host_nodes_and_events_of_nccl_are_in_nobodys_way() {
        // `p` and `q` post the network's work, `u` waits for the replay before, and `r` and `s` record its end.
        assert_eq!(isolated("aWbXc pq pW qX uW WrXs", "W"), pieces("apqu", "W"));
        assert_eq!(isolated("aWXc WrXs", "WX"), pieces("a", "WXr"));
        assert_eq!(isolated("aWbXc", "WX"), None);
    }

    #[test]
    fn a_waiter_is_not_parted_from_a_node_that_begins_with_it() {
        let mut shape = Shape::new(vec![Role::Waiter, Role::Work]);
        shape.add_launch_order(0, 1);
        assert_eq!([0, 1].map(|node| shape.isolate(&shape.no_nodes(), &[node])), [None, None]);
    }

    const NODES: usize = 7;

    /// The definition of a safe cut, word for word. `edges` has each edge, and whether it is only one of launch order.
    fn is_safe(roles: &[Role], edges: &[(usize, usize, bool)], before: &NodeSet) -> bool {
        fn precedes(edges: &[(usize, usize, bool)], one: usize, other: usize) -> bool {
            edges
                .iter()
                .any(|&(from, to, overlaps)| from == one && !overlaps && (to == other || precedes(edges, to, other)))
        }
        let mut waiters = members(before).filter(|node| roles[*node] == Role::Waiter);
        edges.iter().all(|(from, to, _)| before[*from] || !before[*to])
            && waiters.all(|waiter| (0..NODES).all(|node| before[node] || precedes(edges, waiter, node)))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        /// Isolates the nodes of a random graph in a random order, and tries all sets of nodes as cuts.
        #[test]
        fn a_node_is_isolated_exactly_if_safe_cuts_allow_it(
            roles in prop::array::uniform7(prop::sample::select(&[Role::Bookkeeping, Role::Work, Role::Waiter][..])),
            ends in prop::collection::vec((0..NODES, 0..NODES, prop::bool::weighted(0.1)), 0..20),
            targets in prop::collection::vec(0..NODES, 1..4),
        ) {
            let edges = ends.into_iter().filter(|(one, other, _)| one != other);
            let edges = Vec::from_iter(edges.map(|(one, other, overlaps)| (one.min(other), one.max(other), overlaps)));
            let mut shape = Shape::new(roles.into());
            for &(from, to, overlaps) in &edges {
                if overlaps { shape.add_launch_order(from, to) } else { shape.add_edge(from, to) }
            }
            let all_sets = (0..1 << NODES).map(|bits| NodeSet::from_iter((0..NODES).map(|node| bits >> node & 1 == 1)));
            let safe = Vec::from_iter(all_sets.filter(|set| is_safe(&roles, &edges, set)));
            let includes = |set: &NodeSet, part: &NodeSet| members(part).all(|node| set[node]);
            let mut launched = shape.no_nodes();
            for target in targets {
                let with_target = |set: &NodeSet| NodeSet::from_iter((0..NODES).map(|node| set[node] || node == target));
                let can_open = |set: &NodeSet| !set[target] && includes(set, &launched) && safe.contains(&with_target(set));
                let Some(Cuts { opening, closing }) = shape.isolate(&launched, &[target]) else {
                    prop_assert!(!safe.iter().any(can_open));
                    continue;
                };
                prop_assert!(safe.contains(&opening) && can_open(&opening) && closing == with_target(&opening));
                // The pieces of earlier replays are kept, and are cut again.
                for earlier in &safe {
                    let combined = |both: fn(bool, bool) -> bool| (0..NODES).map(|at| both(earlier[at], opening[at])).collect();
                    prop_assert!(safe.contains(&combined(|a, b| a && b)) && safe.contains(&combined(|a, b| a || b)));
                }
                launched = closing;
            }
        }
    }
}
