//! Finds the path from a model down to a running module.
//!
//! A model is never read as a whole. If `model` is running `block`, the search reads the children of `model`, then
//! those of its `layers`, and stops there, having found `block` and all its siblings. When the backward pass recomputes
//! `block` with no `model` on the stack, the path is found by climbing from `block` through the remembered edges.

use std::collections::{HashMap, HashSet, VecDeque};

use super::edges::{self, Edge, Edges};
use super::links;
use crate::base::memory::Trail;
use crate::sites::python::{self, Layout};

/// A module that lies deeper in its model than this gets no name.
const DEEPEST_PATH: usize = 64;
/// The edges are forgotten when their size passes this. They then take about 40 MB.
const MOST_EDGES: usize = 1 << 18;
/// The tables of models and of failed searches are emptied when one has more entries than this.
const MOST_REMEMBERED: usize = 1 << 12;
/// In choosing among a module's remembered parents, at most this many are checked.
const MOST_PARENTS: usize = 64;
/// A call looks for a path at most this many times. It looks again after it has found that a model has changed.
const MOST_ATTEMPTS: usize = 6;

/// Work is counted in modules whose children are read. This many children of one module count as one module more.
const CHILDREN_PER_WORK: usize = 64;
/// A search gives up after this much work, and a call that has done this much begins no further search.
const MOST_WORK: usize = 512;
/// Each call pays off this much of [`Tree::debt`], and no search begins while that is [`LARGEST_DEBT`]. A job that
/// keeps making new modules is thus not searched at length in every call.
const WORK_PAID_BY_CALL: usize = 2;
const LARGEST_DEBT: usize = 1 << 14;

/// Why an attempt gave no name.
enum NoName {
    Unknown,
    /// Edges that no longer hold have been forgotten, so another attempt may succeed.
    ModelChanged,
}

#[derive(Default)]
pub struct Tree {
    edges: Edges,
    /// The modules that the job has called as whole models. Each has the trail of one of its links, which tells it from
    /// a later module at the same address.
    models: HashMap<usize, Trail>,
    /// For each outer and inner module whose search has failed, how often the search has been asked for.
    failed_searches: HashMap<(usize, usize), u64>,
    /// The work of searches that later calls have not yet paid off.
    debt: usize,
    /// The debt at which the present call begins no further search.
    debt_limit: usize,
    /// Set once the present call has met an edge that no longer holds. There may be many more, so the rest of the call
    /// searches afresh.
    distrusts_edges: bool,
}

impl Tree {
    /// Returns the dotted name of the last of the `running` modules, which are outermost first. `begins_at_model` says
    /// whether the first may be taken for a whole model, if it is in no known one.
    pub fn name(&mut self, layout: &Layout, running: &[usize], begins_at_model: bool) -> Option<String> {
        if self.edges.size > MOST_EDGES || self.models.len().max(self.failed_searches.len()) > MOST_REMEMBERED {
            *self = Tree { debt: self.debt, ..Tree::default() };
        }
        self.debt = self.debt.saturating_sub(WORK_PAID_BY_CALL);
        self.debt_limit = LARGEST_DEBT.min(self.debt + MOST_WORK);
        for attempt in 0..MOST_ATTEMPTS {
            self.distrusts_edges = attempt > 0;
            match self.attempt(layout, running, begins_at_model) {
                Ok(name) => return Some(name),
                Err(NoName::Unknown) => return None,
                Err(NoName::ModelChanged) => self.failed_searches.clear(),
            }
        }
        None
    }

    fn attempt(&mut self, layout: &Layout, running: &[usize], begins_at_model: bool) -> Result<String, NoName> {
        let mut path = self.path_from_model(layout, running[0], begins_at_model)?;
        // All edges that have been in the path are checked, and not only those that stay. A false edge could
        // otherwise make the path drop its true beginning.
        let mut relied_on = Vec::from_iter(edges::along(&path));
        for &module in &running[1..] {
            self.move_to(layout, &mut path, running, module)?;
            if path.len() > DEEPEST_PATH {
                return Err(NoName::Unknown);
            }
            relied_on.extend(edges::along(&path));
        }
        relied_on.sort_unstable();
        relied_on.dedup();
        if !self.edges.check_all(layout, &relied_on) {
            return Err(NoName::ModelChanged);
        }
        let links: Option<Vec<_>> = edges::along(&path).map(|edge| self.edges.link(edge)).collect();
        let links = links.ok_or(NoName::Unknown)?;
        if let Some(first) = links.first()
            && path[0] == running[0]
        {
            self.models.insert(path[0], first.trail.clone());
        }
        if path.last() != running.last() {
            return Err(NoName::Unknown);
        }
        links::dotted_name(&links).ok_or(NoName::Unknown)
    }

    /// Returns the modules from a known model down to `module`, by remembered edges alone. If `module` is in no known
    /// model, `may_be_model` says whether to take it for one.
    fn path_from_model(&mut self, layout: &Layout, module: usize, may_be_model: bool) -> Result<Vec<usize>, NoName> {
        let mut path = vec![module];
        let has_one_top = loop {
            match self.parents(layout, path[0])[..] {
                [] => break true,
                [parent] if path.contains(&parent) => break true,
                [parent] if path.len() <= DEEPEST_PATH => path.insert(0, parent),
                // If a module has two parents, nothing tells which of them it is running for.
                _ => break false,
            }
        };
        if has_one_top && path.len() > 1 && self.is_known_model(path[0]) {
            return Ok(path);
        }
        let broken = edges::along(&path).filter(|edge| !self.edges.check(layout, *edge)).count();
        if broken > 0 {
            return Err(NoName::ModelChanged);
        }
        if has_one_top && may_be_model { Ok(vec![module]) } else { Err(NoName::Unknown) }
    }

    fn is_known_model(&self, module: usize) -> bool {
        self.models.get(&module).is_some_and(|trail| python::is_alive(module) && trail.is_unchanged())
    }

    /// Returns up to two remembered parents of `child`. A single edge is left for the caller to check with the rest of
    /// its path, which takes fewer system calls.
    fn parents(&mut self, layout: &Layout, child: usize) -> Vec<usize> {
        let edges = Vec::from_iter(self.edges.leading_to(child).take(MOST_PARENTS));
        if edges.len() > 1 {
            // Checking forgets the edges that no longer hold. It can stop at the second that does.
            edges.into_iter().filter(|edge| self.edges.check(layout, *edge)).nth(1);
        }
        self.edges.leading_to(child).take(2).map(|edge| edge.parent).collect()
    }

    /// Makes `path` end at `module`, or leaves it as it is if `module` is below none of the `running` modules in it.
    fn move_to(
        &mut self,
        layout: &Layout,
        path: &mut Vec<usize>,
        running: &[usize],
        module: usize,
    ) -> Result<(), NoName> {
        if let Some(at) = path.iter().position(|it| *it == module) {
            // A module has called a method of one that contains it.
            path.truncate(at + 1);
            return Ok(());
        }
        // A module is usually below its caller. One that was passed as an argument, or that is being prefetched, is
        // below a caller further out.
        for caller in (0..path.len()).rev() {
            if running.contains(&path[caller])
                && let Some(descent) = self.descent(layout, &path[..=caller], module)?
            {
                path.truncate(caller + 1);
                path.extend(descent);
                break;
            }
        }
        Ok(())
    }

    /// Returns the modules below the end of `path` down to `inner`, or `None` if `inner` is not found there. Fails if
    /// that needs a search which the call cannot afford.
    fn descent(&mut self, layout: &Layout, path: &[usize], inner: usize) -> Result<Option<Vec<usize>>, NoName> {
        let outer = path[path.len() - 1];
        if !self.distrusts_edges
            && let Some(descent) = self.edges.descent(outer, inner)
        {
            return Ok(Some(descent));
        }
        let can_afford = self.debt < self.debt_limit;
        match self.failed_searches.get_mut(&(outer, inner)) {
            // A failed search is repeated ever more seldom, because the model may have changed.
            Some(times) => {
                *times += 1;
                if !times.is_power_of_two() || !can_afford {
                    return Ok(None);
                }
            }
            None if !can_afford => return Err(NoName::Unknown),
            None => {}
        }
        let descent = self.search(layout, path, inner);
        if descent.is_none() {
            self.failed_searches.entry((outer, inner)).or_insert(1);
        }
        Ok(descent)
    }

    /// Reads the model below the end of `path` until it finds `inner`, and returns the modules from there down to it.
    /// The search is breadth first, because a module is seldom more than two levels below its caller.
    fn search(&mut self, layout: &Layout, path: &[usize], inner: usize) -> Option<Vec<usize>> {
        let give_up_at = self.debt + MOST_WORK;
        let mut queue = VecDeque::from([path.to_vec()]);
        let mut queued = HashSet::new();
        while let Some(longer) = queue.pop_front()
            && self.debt < give_up_at
        {
            let children = self.add_children(layout, &longer);
            if children.contains(&inner) {
                return Some([&longer[path.len()..], &[inner]].concat());
            }
            for child in children {
                if queued.len() < MOST_WORK && queued.insert(child) {
                    queue.push_back([&longer[..], &[child]].concat());
                }
            }
        }
        None
    }

    /// Reads the children of the module at the end of `path`, adds their edges, and returns them.
    fn add_children(&mut self, layout: &Layout, path: &[usize]) -> Vec<usize> {
        let parent = path[path.len() - 1];
        let mut children = links::children(layout, parent).unwrap_or_default();
        self.debt += 1 + children.len() / CHILDREN_PER_WORK;
        // As in `named_modules()`, a module that holds one of its own ancestors does not become that ancestor's parent.
        children.retain(|child| !path.contains(child));
        for &child in &children {
            self.edges.add(Edge { child, parent });
        }
        children
    }
}
