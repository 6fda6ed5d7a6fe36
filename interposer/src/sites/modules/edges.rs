//! Remembers which modules have been seen to hold which.
//!
//! An edge is only a guess, because modules are moved and freed, and their addresses are used again. So edges are
//! checked against Python's memory before a name is made from them, and forgotten if they no longer hold.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::links::Link;
use crate::base::memory::Trail;
use crate::sites::python::{self, Layout};

/// A link takes about as much memory as this many edges.
const LINK_SIZE: usize = 4;
/// A climb through remembered parents looks at no more edges than this.
const LONGEST_CLIMB: usize = 1024;

/// Says that one module was seen to hold another. The child comes first, so that a child's edges sort together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub child: usize,
    pub parent: usize,
}

/// Returns the edges between the modules of `path`, which leads downwards.
pub fn along(path: &[usize]) -> impl Iterator<Item = Edge> {
    path.windows(2).map(|pair| Edge { parent: pair[0], child: pair[1] })
}

#[derive(Default)]
pub struct Edges {
    /// Each edge's link is read when the edge is first checked.
    links: BTreeMap<Edge, Option<Box<Link>>>,
    /// How much has ever been added, in units of one edge's memory.
    pub size: usize,
}

impl Edges {
    pub fn add(&mut self, edge: Edge) {
        self.links.entry(edge).or_insert_with(|| {
            self.size += 1;
            None
        });
    }

    pub fn leading_to(&self, child: usize) -> impl Iterator<Item = Edge> {
        self.links.range(Edge { child, parent: 0 }..=Edge { child, parent: usize::MAX }).map(|(edge, _)| *edge)
    }

    /// Returns the link of an edge that has been checked.
    pub fn link(&self, edge: Edge) -> Option<&Link> {
        self.links.get(&edge)?.as_deref()
    }

    /// Returns the modules below `outer` down to `inner`, by the shortest path of remembered edges.
    pub fn descent(&self, outer: usize, inner: usize) -> Option<Vec<usize>> {
        // The climb begins at `inner`, since modules have many children and few parents.
        let mut next_down = HashMap::new();
        let mut queue = VecDeque::from([inner]);
        let mut edges_left = LONGEST_CLIMB;
        while let Some(child) = queue.pop_front() {
            if self.links.contains_key(&Edge { child, parent: outer }) {
                return Some(std::iter::successors(Some(child), |module| next_down.get(module).copied()).collect());
            }
            for Edge { parent, .. } in self.leading_to(child).take(edges_left) {
                edges_left -= 1;
                if parent != inner && !next_down.contains_key(&parent) {
                    next_down.insert(parent, child);
                    queue.push_back(parent);
                }
            }
        }
        None
    }

    /// Whether all of `edges` hold, and forgets those that do not. The edges must lead down from a module that is
    /// alive, which then keeps the others alive. If they hold and have been checked before, this is one system call.
    pub fn check_all(&mut self, layout: &Layout, edges: &[Edge]) -> bool {
        let mut trail = Trail::default();
        let all_read =
            edges.iter().all(|edge| self.read_link(layout, *edge).map(|it| trail.extend(&it.trail)).is_some());
        if all_read && trail.is_unchanged() {
            return true;
        }
        for edge in edges {
            self.check(layout, *edge);
        }
        false
    }

    /// Whether `edge` holds, and forgets it if not.
    pub fn check(&mut self, layout: &Layout, edge: Edge) -> bool {
        let holds =
            python::is_alive(edge.parent) && self.read_link(layout, edge).is_some_and(|link| link.trail.is_unchanged());
        if !holds {
            self.links.remove(&edge);
        }
        holds
    }

    /// Returns the link of `edge`, and reads it from Python's memory if that has not been done.
    fn read_link(&mut self, layout: &Layout, edge: Edge) -> Option<&Link> {
        let link = self.links.get_mut(&edge)?;
        if link.is_none() {
            *link = Some(Box::new(Link::read(layout, edge.parent, edge.child)?));
            self.size += LINK_SIZE;
        }
        link.as_deref()
    }
}
