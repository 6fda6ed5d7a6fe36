//! Updates our table of the calls and kernels in each CUDA graph, as graphs are captured, cloned, changed and
//! destroyed. [`executables`](super::executables) follows what is instantiated from them.

use rangeshim_protocol::{Call, KernelName};

use crate::base::thread::Thread;
use crate::base::{guard, profilers, switches};
use crate::cuda::driver::{CudaResult, Driver, Grid, Stream};
use crate::cuda::graph_driver::{Graph, GraphDriver};
use crate::pieces::study::CapturedKernel;
use crate::state::comm::Comm;
use crate::state::cursor::Cursor;
use crate::state::event::CallOrigin;
use crate::state::graphs::{GraphNode, Graphs};
use crate::state::process::Process;
use crate::state::rank::Rank;

/// Returns our table of the graphs' contents, if the job's calls are being recorded or selected.
pub fn table() -> Option<&'static Graphs> {
    if switches::observing() { Some(&Process::existing()?.graphs) } else { None }
}

/// Whether a graph that is made now may have to be replayed in pieces: the process's only rank has a selector that
/// still asks for that, or a policy file may give it one. Under Nsight Systems graphs stay whole, since a trace shows
/// each kernel anyway, and a cut would distort it.
pub fn may_be_cut(process: &Process) -> bool {
    let is_asked = |rank: &Rank| {
        let plan = rank.plan();
        let wants_cuts = |cursor: &Cursor| !cursor.selector.whole_graph && cursor.matches_before_due().is_some();
        rank.is_chosen() && plan.range_backend.is_some() && plan.cursors.iter().any(wants_cuts)
    };
    let may_be_asked = |rank| process.settings.policy_file.is_some() || is_asked(rank);
    process.rank(0).is_some_and(may_be_asked) && !process.has_several_ranks() && !profilers::under_nsys()
}

/// Returns our table of the CUDA graphs' contents, and the handle of the graph that `stream` is being captured into.
fn captured_into(stream: Stream) -> Option<(&'static Graphs, usize)> {
    Some((table()?, Driver::get()?.capture_graph(stream)?))
}

/// Adds calls or kernels to our record of the CUDA graph that `stream` is being captured into.
pub fn add(stream: Stream, nodes: impl IntoIterator<Item = GraphNode>) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.extend(graph, nodes);
    }
}

/// Notes a call that is about to be captured on `stream`. Its kernel, if it has one, follows.
pub fn add_call(stream: Stream, comm: &'static Comm, call: Call, origin: CallOrigin) {
    add(stream, [GraphNode::Call(comm, call, origin)]);
}

/// Undoes [`add_call`], for a call that NCCL has refused.
pub fn drop_call(stream: Stream) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.drop_latest_call(graph);
    }
}

/// Notes a kernel that has just been captured on `stream`.
pub fn add_kernel(stream: Stream, name: &'static KernelName, grid: Grid) {
    let driver = GraphDriver::get();
    let node = driver.and_then(|driver| driver.latest_node(stream));
    let mut code = None;
    if Process::existing().is_some_and(may_be_cut) {
        code = driver.zip(node).and_then(|(driver, node)| driver.kernel_of(node).ok()).map(|(code, _)| code);
    }
    // A non-blocking communicator launches its kernels on a thread of its own, where only their names give them away.
    let is_of_nccl = name.is_nccl() || Thread::with(|thread| thread.in_nccl.is_set());
    add(stream, [GraphNode::Kernel(CapturedKernel { name, grid, is_of_nccl, node, code })]);
}

/// Clears our record of the CUDA graph that a capture on `stream` has begun to fill. An old record may exist because
/// the graph is being captured again, or because it has the address of a graph that a failed capture freed.
pub fn begin(stream: Stream) {
    if let Some((graphs, graph)) = captured_into(stream) {
        graphs.forget(graph);
    }
}

/// Drops our record of the calls and kernels in the CUDA graph with this handle.
pub fn forget(graph: usize) {
    if let Some(process) = Process::existing() {
        process.graphs.forget(graph);
    }
}

/// Notes that the job has made `clone` from `graph`.
pub fn cloned(graphs: &Graphs, clone: Graph, graph: Graph) {
    graphs.forget(clone.0);
    graphs.add_all(clone.0, graph.0, |node| GraphDriver::get()?.twin(node, clone).ok());
}

/// Forwards a driver call that makes or changes a CUDA graph, and if it succeeds, runs `update` on our table of the
/// graphs' contents. That is done even while nothing is recorded, so that what we know of a graph is never stale.
pub fn edit(forward: impl FnOnce() -> CudaResult, update: impl FnOnce(&'static Graphs)) -> CudaResult {
    on_success(forward, || {
        if let Some(process) = Process::existing() {
            update(&process.graphs);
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
