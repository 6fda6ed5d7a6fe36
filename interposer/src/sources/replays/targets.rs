//! Finds the cuts around one unit of a graph: a call, a group or a kernel, with the nodes that do its work.

use crate::pieces::copy::GraphCopy;
use crate::pieces::cuts::{Cuts, NodeSet};
use crate::pieces::obstacle::Obstacle;
use crate::pieces::units::Unit;
use crate::state::graphs::GraphNode;

/// A graph's copy, with what was captured into the graph.
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    pub copy: &'a GraphCopy,
    pub nodes: &'a [GraphNode],
    pub units: &'a [Unit],
}

impl Targets<'_> {
    /// Returns the numbers, in our copy, of the nodes of the kernels of `unit`. A kernel whose node is unknown gives
    /// `None`.
    fn numbers(&self, unit: &Unit) -> impl Iterator<Item = Option<usize>> {
        unit.kernels.iter().map(|at| self.copy.number_of(self.nodes[*at].kernel()?.node?))
    }

    /// Returns the cuts that have nothing between them but the unit with the index `at`. The nodes of `launched` have
    /// been launched in this replay.
    pub fn around(&self, at: usize, launched: &NodeSet) -> Result<Cuts, Obstacle> {
        let study = self.copy.study()?;
        let unit = &self.units[at];
        if unit.kernels.is_empty() {
            // NCCL launches nothing for one rank or no bytes, so such a call's range is empty, as without a graph.
            let needs_no_kernel = |at: &usize| matches!(self.nodes[*at], GraphNode::Call(_, call, _) if call.nranks == 1 || call.size == Some(0));
            if !unit.calls.iter().all(needs_no_kernel) {
                return Err(Obstacle::NoKernel);
            }
            let opening = self.after(at, launched)?;
            return Ok(Cuts { closing: opening.clone(), opening });
        }
        let target = self.numbers(unit).collect::<Option<Vec<_>>>().ok_or(Obstacle::NoKernel)?;
        if target.iter().any(|node| study.kernels[*node].is_none()) {
            return Err(Obstacle::KernelReplaced);
        }
        if target.iter().any(|node| launched[*node]) {
            return Err(Obstacle::AlreadyLaunched);
        }
        study.shape.isolate(launched, &target).ok_or(Obstacle::ParallelWaiter)
    }

    /// Returns the earliest cut that comes after all units up to the one with the index `at`.
    pub fn after(&self, at: usize, launched: &NodeSet) -> Result<NodeSet, Obstacle> {
        let so_far = self.units[..=at].iter().flat_map(|unit| self.numbers(unit)).flatten();
        Ok(self.copy.study()?.shape.cut_after(launched, so_far))
    }

    /// Whether the kernel of a call that comes after the unit with the index `at` lies before `cut`.
    pub fn has_later_calls(&self, at: usize, cut: &NodeSet) -> bool {
        let later = self.units[at + 1..].iter().filter(|unit| !unit.calls.is_empty());
        later.flat_map(|unit| self.numbers(unit)).flatten().any(|node| cut[node])
    }
}
