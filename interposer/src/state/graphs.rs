//! The calls and kernels that were captured into each CUDA graph. A graph's replay never enters NCCL, and launches no
//! kernel through the driver's launch functions, so this record is the only way to know what the replay runs. Beside it
//! are our copies of the graphs that may have to be replayed in pieces.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rangeshim_protocol::Call;

use crate::cuda::driver::{Context, CudaEvent};
use crate::cuda::graph_driver::Node;
use crate::pieces::copy::GraphCopy;
use crate::pieces::obstacle::Obstacle;
use crate::pieces::study::CapturedKernel;
use crate::pieces::units::{self, Captured, Unit};
use crate::state::comm::Comm;
use crate::state::event::CallOrigin;

#[derive(Clone, Copy)]
pub enum GraphNode {
    Call(&'static Comm, Call, CallOrigin),
    Kernel(CapturedKernel),
}

impl GraphNode {
    pub fn kernel(&self) -> Option<&CapturedKernel> {
        if let GraphNode::Kernel(kernel) = self { Some(kernel) } else { None }
    }

    /// Returns this call or kernel as part of another graph. `twin` gives that graph's node for a node of this one.
    pub fn moved(self, twin: impl Fn(Node) -> Option<Node>) -> GraphNode {
        match self {
            GraphNode::Kernel(kernel) => {
                GraphNode::Kernel(CapturedKernel { node: kernel.node.and_then(twin), ..kernel })
            }
            call => call,
        }
    }
}

/// Sorts `nodes` into what the job would have launched at once, had it not captured them.
pub fn units_of(nodes: &[GraphNode]) -> Vec<Unit> {
    units::of(nodes.iter().map(|node| match node {
        GraphNode::Call(_, call, origin) => Captured::Call { group: origin.group, is_nccl: call.is_nccl() },
        GraphNode::Kernel(kernel) if kernel.is_of_nccl => Captured::NcclKernel,
        GraphNode::Kernel(kernel) if kernel.name.communicates() => Captured::ProvidersKernel,
        GraphNode::Kernel(_) => Captured::OtherKernel,
    }))
}

/// Returns `nodes` without the kernels whose node `is_gone`, and without the calls that have lost all their kernels.
fn without(nodes: &[GraphNode], is_gone: impl Fn(Node) -> bool) -> Vec<GraphNode> {
    let mut is_kept = Vec::from_iter(nodes.iter().map(|it| !it.kernel().and_then(|it| it.node).is_some_and(&is_gone)));
    for unit in units_of(nodes) {
        if !unit.kernels.is_empty() && unit.kernels.iter().all(|at| !is_kept[*at]) {
            unit.calls.iter().for_each(|at| is_kept[*at] = false);
        }
    }
    nodes.iter().zip(is_kept).filter(|(_, is_kept)| *is_kept).map(|(node, _)| *node).collect()
}

#[derive(Default)]
struct Record {
    captured: Arc<Vec<GraphNode>>,
    is_executable: bool,
    /// The nodes that the job has turned off in this executable graph.
    disabled: HashSet<Node>,
    /// What is left of `captured` without those, once that has been worked out.
    enabled: Option<Arc<Vec<GraphNode>>>,
}

/// What we hold for an executable graph that may have to be replayed in pieces.
pub struct Followed {
    pub context: Context,
    pub copy: Result<GraphCopy, Obstacle>,
    /// If the latest replay was in pieces, a CUDA event that follows the last of them.
    pub end_of_pieces: Option<CudaEvent>,
}

impl Followed {
    /// Puts `copy` in the place of the present copy, which is destroyed.
    pub fn replace_copy(&mut self, copy: Result<GraphCopy, Obstacle>) {
        if let Ok(earlier) = std::mem::replace(&mut self.copy, copy) {
            earlier.destroy();
        }
    }
}

/// The lock is held across calls to CUDA, and for the whole of a replay in pieces. Only a thread that uses this very
/// graph, or ends its context, ever waits for it.
pub type SharedFollowed = Arc<Mutex<Followed>>;

#[derive(Default)]
pub struct Graphs {
    /// The calls and kernels in each CUDA graph and executable graph, by handle. A graph in which we saw nothing is
    /// left out.
    records: Mutex<HashMap<usize, Record>>,
    followed: Mutex<HashMap<usize, SharedFollowed>>,
    /// Whether `followed` has ever had an entry. Hooks read this flag to avoid the lock.
    has_followed: AtomicBool,
    /// Whether the job has made an executable graph that its kernels can launch.
    pub has_device_launches: AtomicBool,
}

impl Graphs {
    /// Returns the calls and kernels that a launch of `graph` runs.
    pub fn nodes(&self, graph: usize) -> Option<Arc<Vec<GraphNode>>> {
        let mut records = self.records.lock();
        let Record { captured, disabled, enabled, .. } = records.get_mut(&graph)?;
        if disabled.is_empty() {
            return Some(Arc::clone(captured));
        }
        Some(Arc::clone(enabled.get_or_insert_with(|| without(captured, |node| disabled.contains(&node)).into())))
    }

    pub fn extend(&self, graph: usize, nodes: impl IntoIterator<Item = GraphNode>) {
        Arc::make_mut(&mut self.records.lock().entry(graph).or_default().captured).extend(nodes);
    }

    /// Drops the call that has just been captured into `graph`.
    pub fn drop_latest_call(&self, graph: usize) {
        if let Some(record) = self.records.lock().get_mut(&graph) {
            Arc::make_mut(&mut record.captured).pop_if(|node| matches!(node, GraphNode::Call(..)));
        }
    }

    /// Drops the calls of the NCCL group with the number `group`, which have just been captured, from their graphs.
    pub fn drop_latest_group(&self, group: u16) {
        let is_of_the_group = |node: &GraphNode| matches!(node, GraphNode::Call(_, _, origin) if origin.group == group);
        for record in self.records.lock().values_mut().filter(|record| !record.is_executable) {
            while record.captured.last().is_some_and(is_of_the_group) {
                Arc::make_mut(&mut record.captured).pop();
            }
        }
    }

    /// Whether any graph or executable graph that still exists has captured a call on `comm`.
    pub fn has_calls_on(&self, comm: &Comm) -> bool {
        let is_its_call = |node: &GraphNode| matches!(node, GraphNode::Call(other, ..) if std::ptr::eq(*other, comm));
        self.records.lock().values().any(|record| record.captured.iter().any(is_its_call))
    }

    pub fn forget(&self, graph: usize) {
        self.records.lock().remove(&graph);
    }

    /// Gives `executable` the nodes of the `graph` from which it was instantiated or updated.
    pub fn instantiate(&self, executable: usize, graph: usize) {
        // Our old record of `executable` must go even if `graph` has no record to replace it, as when we saw nothing
        // captured into `graph`.
        self.forget(executable);
        if let Some(captured) = self.nodes(graph) {
            self.records.lock().insert(executable, Record { captured, is_executable: true, ..Record::default() });
        }
    }

    /// Adds the calls and kernels of the graph `from` to the graph `to`, which is its clone or has it as a child.
    /// `twin` gives the node of `to` for a node of `from`.
    pub fn add_all(&self, to: usize, from: usize, twin: impl Fn(Node) -> Option<Node>) {
        if let Some(nodes) = self.nodes(from) {
            // `twin` calls the driver, so it must not run under the table's lock.
            self.extend(to, Vec::from_iter(nodes.iter().map(|node| node.moved(&twin))));
        }
    }

    /// Drops `node`, which the job has removed from its graph. Executable graphs that were made earlier keep it.
    pub fn remove_node(&self, node: Node) {
        let is_it = |other: &GraphNode| other.kernel().is_some_and(|kernel| kernel.node == Some(node));
        let mut records = self.records.lock();
        if let Some(record) = records.values_mut().find(|it| !it.is_executable && it.captured.iter().any(is_it)) {
            record.captured = without(&record.captured, |other| other == node).into();
        }
    }

    pub fn set_enabled(&self, executable: usize, node: Node, is_enabled: bool) {
        if let Some(record) = self.records.lock().get_mut(&executable) {
            let has_changed = if is_enabled { record.disabled.remove(&node) } else { record.disabled.insert(node) };
            if has_changed {
                record.enabled = None;
            }
        }
    }

    pub fn follow(&self, executable: usize, followed: Followed) {
        self.has_followed.store(true, Relaxed);
        self.followed.lock().insert(executable, Arc::new(Mutex::new(followed)));
    }

    pub fn followed(&self, executable: usize) -> Option<SharedFollowed> {
        if self.has_followed.load(Relaxed) { self.followed.lock().get(&executable).cloned() } else { None }
    }

    pub fn all_followed(&self) -> Vec<SharedFollowed> {
        self.followed.lock().values().cloned().collect()
    }

    pub fn unfollow(&self, executable: usize) -> Option<SharedFollowed> {
        self.followed.lock().remove(&executable)
    }
}
