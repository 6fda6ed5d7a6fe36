//! Updates our table of the NCCL calls and kernels in each CUDA graph, as graphs are captured, instantiated, changed
//! and destroyed.

use rangeshim_protocol::{Call, KernelName};

use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::cuda::driver::{CudaResult, Driver, Grid, Stream};
use crate::state::comm::Comm;
use crate::state::event::CallOrigin;
use crate::state::graphs::{GraphNode, Graphs};
use crate::state::process::Process;

pub fn table() -> Option<&'static Graphs> {
    if switches::observing() { Some(&Process::existing()?.graphs) } else { None }
}

/// Returns our table of the CUDA graphs' contents, and the handle of the graph that `stream` is being captured into.
fn captured_into(stream: Stream) -> Option<(&'static Graphs, usize)> {
    Some((table()?, Driver::get()?.capture_graph(stream)?))
}

/// Adds NCCL calls or kernels to our record of the CUDA graph that `stream` is being captured into.
pub fn add(stream: Stream, nodes: impl IntoIterator<Item = GraphNode>) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.extend(graph, nodes);
    }
}

/// Notes a call that is about to be captured on `stream`. Its kernel, if it has one, follows.
pub fn add_call(stream: Stream, comm: &'static Comm, call: Call, origin: CallOrigin) {
    add(stream, [GraphNode::Call(comm, call, origin)]);
}

/// Notes a kernel that has just been captured on `stream`.
pub fn add_kernel(stream: Stream, name: &'static KernelName, _grid: Grid) {
    add(stream, [GraphNode::Kernel(name)]);
}

/// Clears our record of the CUDA graph that a capture on `stream` has begun to fill. An old record may exist because
/// the graph is being captured again, or because it has the address of a graph that a failed capture freed.
pub fn begin(stream: Stream) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.forget(graph);
    }
}

/// Drops our record of the NCCL calls and kernels in the CUDA graph or executable graph with this handle.
pub fn forget(graph: usize) {
    if let Some(graphs) = table() {
        graphs.forget(graph);
    }
}

/// Forwards a driver call that makes or changes a CUDA graph, and if it succeeds, runs `update` on our table of the
/// graphs' contents.
pub fn edit(forward: impl FnOnce() -> CudaResult, update: impl FnOnce(&Graphs)) -> CudaResult {
    on_success(forward, || {
        if let Some(graphs) = table() {
            update(graphs);
        }
    })
}

/// Forwards a driver call, and runs `then` if it succeeds. If another interposed tool routes the same call through our
/// hook again, only the outermost hook runs `then`.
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
