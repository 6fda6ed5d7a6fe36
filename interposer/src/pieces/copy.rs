//! Our copy of the graph from which one of the job's executable graphs was made, and the pieces that we have cut from
//! it.
//!
//! A copy holds the same resources as the job's executable does, such as NCCL's plans, and NCCL does not end a
//! communicator while any graph holds those. So it must be [destroyed](GraphCopy::destroy) with that executable.

use std::collections::{HashMap, HashSet};

use super::cuts::NodeSet;
use super::obstacle::Obstacle;
use super::study::{CapturedKernel, Hints, Study};
use crate::cuda::driver::Failure;
use crate::cuda::graph_driver::{Executable, Graph, GraphDriver, Node, NodeType, ParameterKind};

/// The flags of instantiation that mean the same for a piece: to free the graph's memory at each launch, of which a
/// graph that can be copied has none, and to use each node's own priority.
const FLAGS_FOR_PIECES: u64 = 1 | 8;

pub struct GraphCopy {
    driver: &'static GraphDriver,
    graph: Graph,
    flags: u64,
    /// The nodes of `graph`. A node's number is its place here.
    nodes: Vec<Node>,
    /// The number of each node, by its handle in the job's graph. That graph may be gone, so these are only keys.
    numbers: HashMap<Node, usize>,
    disabled: HashSet<usize>,
    /// This is made for the first replay that may be cut.
    study: Option<Result<Study, Obstacle>>,
    /// Each node is in one of these, which make a replay if they are launched in this order. The list is empty until
    /// the first cut. Later cuts divide its pieces further, so a replay that is cut as an earlier one was costs nothing
    /// more.
    pieces: Vec<Piece>,
}

#[derive(Clone)]
pub struct Piece {
    pub nodes: Vec<usize>,
    pub executable: Executable,
}

impl GraphCopy {
    /// Copies the job's `graph`, from which it has just made or updated an executable with these `flags`.
    pub fn of(driver: &'static GraphDriver, graph: Graph, flags: u64) -> Result<GraphCopy, Obstacle> {
        if flags & !FLAGS_FOR_PIECES != 0 {
            return Err(Obstacle::UnknownFeature);
        }
        let originals = driver.nodes(graph)?;
        for &node in &originals {
            match driver.type_of(node)? {
                NodeType::Memory => return Err(Obstacle::MemoryNodes),
                NodeType::Conditional => return Err(Obstacle::ConditionalNodes),
                NodeType::ChildGraph => return Err(Obstacle::ChildGraphs),
                NodeType::Unknown => return Err(Obstacle::UnknownFeature),
                NodeType::Kernel if driver.is_device_updatable(node) => return Err(Obstacle::DeviceUpdatableNodes),
                _ => {}
            }
        }
        let clone = driver.clone_of(graph)?;
        let twins: Result<_, _> = originals.iter().map(|node| driver.twin(*node, clone)).collect();
        Ok(GraphCopy {
            driver,
            graph: clone,
            flags,
            nodes: twins.inspect_err(|_| driver.destroy(clone))?,
            numbers: originals.into_iter().zip(0..).collect(),
            disabled: HashSet::new(),
            study: None,
            pieces: Vec::new(),
        })
    }

    pub fn destroy(mut self) {
        self.drop_pieces();
        self.driver.destroy(self.graph);
    }

    /// Frees the pieces, which take memory on the GPU. They are made again if they are needed.
    pub fn drop_pieces(&mut self) {
        for piece in self.pieces.drain(..) {
            self.driver.destroy_executable(piece.executable);
        }
    }

    /// Returns the number of the node that has this handle in the job's graph.
    pub fn number_of(&self, node: Node) -> Option<usize> {
        self.numbers.get(&node).copied()
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Repeats the job's update of its executable from the whole of `graph`.
    pub fn update(&mut self, graph: Graph) -> Result<(), Obstacle> {
        // Nodes stay disabled through such an update, and we cannot tell which of the new graph's nodes those are.
        if !self.disabled.is_empty() {
            return Err(Obstacle::UnmirroredUpdate);
        }
        let updated = GraphCopy::of(self.driver, graph, self.flags)?;
        std::mem::replace(self, updated).destroy();
        Ok(())
    }

    /// Repeats the job's change of one `node` of its executable.
    ///
    /// # Safety
    /// `parameters` must be a valid struct, or event, of this `kind`.
    pub unsafe fn set_parameters(
        &mut self,
        node: Node,
        kind: ParameterKind,
        parameters: usize,
    ) -> Result<(), Obstacle> {
        let number = self.about_to_change(node)?;
        // SAFETY: the caller vouches for `parameters`.
        unsafe { self.driver.set_parameters(self.nodes[number], kind, parameters) }
            .map_err(|_| Obstacle::UnmirroredUpdate)
    }

    /// Notes that the job has turned one `node` of its executable on or off.
    pub fn set_enabled(&mut self, node: Node, is_enabled: bool) -> Result<(), Obstacle> {
        let number = self.about_to_change(node)?;
        if is_enabled {
            self.disabled.remove(&number);
        } else {
            self.disabled.insert(number);
        }
        Ok(())
    }

    /// Drops all that was made from the copy, and returns the number of the job's `node`. A job may go on naming the
    /// nodes of its first graph after it has updated the executable from a second one, and those we cannot find.
    fn about_to_change(&mut self, node: Node) -> Result<usize, Obstacle> {
        self.drop_pieces();
        self.study = None;
        self.number_of(node).ok_or(Obstacle::UnmirroredUpdate)
    }

    /// Studies the graph, unless that has been done. `kernels` are those that were captured into it, and `is_in_nccl`
    /// tells whether an address lies in NCCL's code.
    pub fn make_study<'a>(
        &mut self,
        kernels: impl Iterator<Item = &'a CapturedKernel>,
        is_in_nccl: &dyn Fn(usize) -> bool,
    ) {
        if self.study.is_some() {
            return;
        }
        let mut hints = Hints { kernels: vec![None; self.nodes.len()], is_in_nccl };
        for kernel in kernels {
            if let Some(number) = kernel.node.and_then(|node| self.number_of(node)) {
                hints.kernels[number] = Some(kernel);
            }
        }
        self.study = Some(Study::of(self.driver, self.graph, &self.nodes, &hints));
    }

    /// Returns what [`GraphCopy::make_study`] has found.
    pub fn study(&self) -> Result<&Study, Obstacle> {
        self.study.as_ref().ok_or(Obstacle::NotCopied)?.as_ref().map_err(|obstacle| *obstacle)
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Divides and orders the pieces so that each of the safe `cuts`, of which each includes the one before, lies
    /// between two pieces. Pieces that come before all the cuts already keep their places. After an error nothing has
    /// changed, so a replay that has begun can always be finished.
    pub fn cut(&mut self, cuts: &[&NodeSet]) -> Result<(), Failure> {
        let cuts_before = |node: &usize| cuts.iter().filter(|before| !before[*node]).count();
        let mut made = Vec::new();
        let mut replaced = Vec::new();
        let mut pieces = Vec::new();
        let whole = Vec::from_iter(0..self.nodes.len());
        let mut present = Vec::from_iter(self.pieces.iter().map(|piece| (&piece.nodes, Some(piece.executable))));
        if present.is_empty() {
            present.push((&whole, None));
        }
        for (nodes, executable) in present {
            let mut nodes = nodes.clone();
            nodes.sort_by_key(cuts_before);
            let parts = Vec::from_iter(nodes.chunk_by(|one, next| cuts_before(one) == cuts_before(next)));
            if let (Some(executable), 1) = (executable, parts.len()) {
                pieces.push(Piece { nodes, executable });
                continue;
            }
            replaced.extend(executable);
            for part in parts {
                let destroy_made = |_: &Failure| made.iter().for_each(|it| self.driver.destroy_executable(*it));
                let executable = self.instantiate(part).inspect_err(destroy_made)?;
                made.push(executable);
                pieces.push(Piece { nodes: part.into(), executable });
            }
        }
        pieces.sort_by_key(|piece| cuts_before(&piece.nodes[0]));
        self.pieces = pieces;
        replaced.into_iter().for_each(|executable| self.driver.destroy_executable(executable));
        Ok(())
    }

    /// Makes an executable graph of just the nodes with these numbers, and of the edges between them.
    fn instantiate(&self, kept: &[usize]) -> Result<Executable, Failure> {
        let driver = self.driver;
        let graph = driver.clone_of(self.graph)?;
        scopeguard::defer!(driver.destroy(graph));
        let kept: HashSet<usize> = kept.iter().copied().collect();
        let mut to_disable = Vec::new();
        for (number, node) in self.nodes.iter().enumerate() {
            if !kept.contains(&number) {
                driver.remove_node(driver.twin(*node, graph)?)?;
            } else if self.disabled.contains(&number) {
                to_disable.push(driver.twin(*node, graph)?);
            }
        }
        let executable = driver.instantiate(graph, self.flags)?;
        let disabled = to_disable.into_iter().try_for_each(|node| driver.disable(executable, node));
        disabled.inspect_err(|_| driver.destroy_executable(executable)).map(|()| executable)
    }
}
