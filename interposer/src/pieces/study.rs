//! Reads from the driver what each node of a graph does and how the nodes depend on each other, and puts that in the
//! terms of [`cuts`](super::cuts).

use std::collections::HashMap;

use rangeshim_protocol::KernelName;

use super::compute;
use super::cuts::{Role, Shape};
use super::obstacle::Obstacle;
use crate::cuda::driver::{CudaEvent, Grid};
use crate::cuda::graph_driver::{EdgeType, Graph, GraphDriver, Node, NodeCode, NodeType};

/// A kernel that we saw being captured into a graph.
#[derive(Clone, Copy)]
pub struct CapturedKernel {
    pub name: &'static KernelName,
    pub grid: Grid,
    /// Whether NCCL launched it.
    pub is_of_nccl: bool,
    /// Its node in the job's graph, if the driver told us and the kernel is not in a child graph.
    pub node: Option<Node>,
    /// What the node ran at the capture. It is read only if the graph may have to be cut.
    pub code: Option<NodeCode>,
}

/// What is known of a graph's nodes from their capture.
pub struct Hints<'a> {
    /// The kernel that was captured into each node.
    pub kernels: Vec<Option<&'a CapturedKernel>>,
    /// Tells whether an address lies in NCCL's code.
    pub is_in_nccl: &'a dyn Fn(usize) -> bool,
}

pub struct Study {
    pub shape: Shape,
    /// For each node that still runs the kernel that was captured into it, that kernel's name and its present grid.
    pub kernels: Vec<Option<(&'static KernelName, Grid)>>,
    /// The events for which the graph waits, such as the one by which NCCL orders its graphs and its other work.
    pub awaited: Vec<CudaEvent>,
}

impl Study {
    /// Studies `graph`. Its `nodes` are numbered by their place in that list.
    pub fn of(driver: &GraphDriver, graph: Graph, nodes: &[Node], hints: &Hints) -> Result<Study, Obstacle> {
        let may_gemms_wait = hints.kernels.iter().flatten().any(|kernel| compute::may_feed_a_gemm(kernel.name));
        let mut roles = Vec::new();
        let mut kernels = vec![None; nodes.len()];
        let mut waits = Vec::new();
        let mut records = Vec::new();
        for (at, &node) in nodes.iter().enumerate() {
            roles.push(match driver.type_of(node)? {
                NodeType::Kernel => {
                    let (code, grid) = driver.kernel_of(node)?;
                    let captured = hints.kernels[at].filter(|it| it.code.is_some_and(|then| then.is_same_as(code)));
                    kernels[at] = captured.map(|captured| (captured.name, grid));
                    let only_computes = captured.is_some_and(|captured| compute::only_computes(captured.name));
                    if only_computes && !may_gemms_wait { Role::Work } else { Role::Waiter }
                }
                NodeType::Transfer => Role::Work,
                // NCCL's host nodes hand work to its network thread. They form a chain that depends on no kernel.
                NodeType::Host if (hints.is_in_nccl)(driver.host_function_of(node)?) => Role::Bookkeeping,
                NodeType::Empty => Role::Bookkeeping,
                NodeType::EventRecord => {
                    records.push((at, driver.event_recorded_by(node)?));
                    Role::Bookkeeping
                }
                // No piece is launched until the `awaited` events have come, so that this node has nothing to wait for.
                NodeType::EventWait => {
                    waits.push((at, driver.event_awaited_by(node)?));
                    Role::Bookkeeping
                }
                _ => Role::Waiter,
            });
        }
        let shape = shape_of(driver, graph, nodes, roles)?;
        let mut awaited = Vec::new();
        for (wait, event) in waits {
            // If no edge orders a wait and a record of one event, a cut would decide which record is waited for.
            let earlier = shape.with_ancestors(&[wait]);
            let later = shape.with_descendants(&[wait]);
            if records.iter().any(|(record, its_event)| *its_event == event && !earlier[*record] && !later[*record]) {
                return Err(Obstacle::UnorderedEvents);
            }
            if !awaited.contains(&event) {
                awaited.push(event);
            }
        }
        Ok(Study { shape, kernels, awaited })
    }
}

fn shape_of(driver: &GraphDriver, graph: Graph, nodes: &[Node], roles: Vec<Role>) -> Result<Shape, Obstacle> {
    let numbers: HashMap<Node, usize> = nodes.iter().copied().zip(0..).collect();
    let mut shape = Shape::new(roles);
    for edge in driver.edges(graph)? {
        let (&from, &to) = numbers.get(&edge.from).zip(numbers.get(&edge.to)).ok_or(Obstacle::UnknownFeature)?;
        match edge.kind {
            // A cut through a programmatic edge makes it an ordinary one, which CUDA may do to any of them.
            EdgeType::Ordinary | EdgeType::Programmatic => shape.add_edge(from, to),
            EdgeType::LaunchOrder => shape.add_launch_order(from, to),
            EdgeType::Unknown => return Err(Obstacle::UnknownFeature),
        }
    }
    Ok(shape)
}
