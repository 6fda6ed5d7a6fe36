//! The NCCL calls and kernels that were captured into each CUDA graph. A graph's replay never enters NCCL, and launches
//! no kernel through the driver's launch functions, so this record is the only way to know what the replay runs.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rangeshim_protocol::{Call, KernelName};

use crate::state::comm::Comm;
use crate::state::event::CallOrigin;

#[derive(Clone, Copy)]
pub enum GraphNode {
    Call(&'static Comm, Call, CallOrigin),
    Kernel(&'static KernelName),
}

/// The calls and kernels in each CUDA graph and executable graph, by handle. A graph in which we saw nothing is left
/// out.
#[derive(Default)]
pub struct Graphs(Mutex<HashMap<usize, Arc<Vec<GraphNode>>>>);

impl Graphs {
    pub fn nodes(&self, graph: usize) -> Option<Arc<Vec<GraphNode>>> {
        self.0.lock().get(&graph).cloned()
    }

    pub fn extend(&self, graph: usize, nodes: impl IntoIterator<Item = GraphNode>) {
        Arc::make_mut(self.0.lock().entry(graph).or_default()).extend(nodes);
    }

    pub fn forget(&self, graph: usize) {
        self.0.lock().remove(&graph);
    }

    /// Gives the graph `to` the nodes of the graph `from`, from which it was instantiated, cloned or updated.
    pub fn copy(&self, to: usize, from: usize) {
        // Drop our old record of the graph `to` first. It must go even if `from` has no record to replace it, as when
        // we saw nothing captured into `from`.
        self.forget(to);
        if let Some(nodes) = self.nodes(from) {
            self.0.lock().insert(to, nodes);
        }
    }

    /// Adds the nodes of the graph `child` to the graph `parent`, in which `child` has been embedded.
    pub fn embed(&self, parent: usize, child: usize) {
        if let Some(nodes) = self.nodes(child) {
            self.extend(parent, nodes.iter().copied());
        }
    }
}
