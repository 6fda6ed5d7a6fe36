//! Keeps the table of what each CUDA graph holds up to date, as graphs are captured, instantiated, changed and destroyed.

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::cuda::driver::{CudaResult, Driver, Stream};
use crate::state::graphs::{GraphNode, Graphs};
use crate::state::process::Process;

pub fn table() -> Option<&'static Graphs> {
    if switches::observing() { Some(&Process::existing()?.graphs) } else { None }
}

/// The table of graphs, and the graph that `stream` is being captured into.
fn captured_into(stream: Stream) -> Option<(&'static Graphs, usize)> {
    Some((table()?, Driver::get()?.capture_graph(stream)?))
}

/// Records nodes in the graph that `stream` is being captured into.
pub fn add(stream: Stream, nodes: impl IntoIterator<Item = GraphNode>) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.extend(graph, nodes);
    }
}

/// Forgets the nodes of the graph that a capture on `stream` has begun to fill. The graph may be one that is captured
/// again, or may have the address of one that a failed capture freed.
pub fn begin(stream: Stream) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.forget(graph);
    }
}

pub fn forget(graph: usize) {
    if let Some(graphs) = table() {
        graphs.forget(graph);
    }
}

/// Forwards a driver call that makes or changes a graph, and if it succeeds, runs `update` on the table.
pub fn edit(forward: impl FnOnce() -> CudaResult, update: impl FnOnce(&Graphs)) -> CudaResult {
    on_success(forward, || {
        if let Some(graphs) = table() {
            update(graphs);
        }
    })
}

/// Forwards a driver call, and if it succeeds, runs `then` once, however many tools route the call through us.
pub fn on_success(forward: impl FnOnce() -> CudaResult, then: impl FnOnce()) -> CudaResult {
    Thread::with(|thread| {
        let nested = thread.in_driver.is_set();
        let result = thread.in_driver.during(forward);
        if result.is_success() && !nested {
            guard::contain(then);
        }
        result
    })
}
