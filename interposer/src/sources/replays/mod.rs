//! Handles the replay of a CUDA graph. Captured calls and kernels are counted at each replay, and not at their capture
//! (rule 5). A replay in which a profiler range starts or ends is made [in pieces](in_pieces) if that is safe. Any
//! other is the job's own launch of the whole graph.

mod counting;
mod forecast;
mod in_pieces;
mod targets;
mod whole;

use rangeshim_protocol::trace::Launched;

use self::counting::Counter;
use self::forecast::Manner;
use self::whole::{WholeGraph, warn_of_whole_graph};
use crate::backends::tracing;
use crate::base::thread::Thread;
use crate::base::{guard, switches};
use crate::cuda::driver::{CudaResult, Stream};
use crate::cuda::graph_driver::Executable;
use crate::sources::{executables, graphs, probes};
use crate::state::process::Process;
use crate::sync::{capture, milestones};

/// In limiting the size of a trace, a graph whose capture we did not see counts as this many kernels.
const KERNELS_OF_AN_UNKNOWN_GRAPH: usize = 100;

/// Handles `cuGraphLaunch`.
pub fn replay(executable: Executable, stream: Stream, forward: impl FnOnce() -> CudaResult) -> CudaResult {
    // Tell the background thread, which looks for hangs, that the job still launches GPU work.
    switches::stop_awaiting_a_launch();
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        probes::answer(thread, stream);
        milestones::before_launch(thread, stream);
        // `nodes` are the calls and kernels that we saw being captured into this graph.
        let nodes = guard::contain(|| graphs::table()?.nodes(executable.0)).flatten();
        let is_captured = guard::contain(|| capture::records(stream)) == Some(true);
        let shared = guard::contain(|| Process::existing()?.graphs.followed(executable.0)).flatten();
        let mut followed = shared.as_ref().map(|shared| shared.lock());
        if !is_captured && let Some(followed) = &mut followed {
            guard::contain(|| executables::wait_for_pieces(followed, stream));
        }
        // We do not know what a graph holds unless we saw it being captured, and the job may have built it node by
        // node. Such a graph is only forwarded, but like every launch it must wait while we attach or detach CUPTI.
        let Some(nodes) = nodes else {
            drop(followed);
            return tracing::around_launch(stream, Launched::Other, KERNELS_OF_AN_UNKNOWN_GRAPH, || {
                thread.in_driver.during(forward)
            });
        };
        // A launch on a stream that is being captured runs nothing, and makes this graph a child of the new one.
        if is_captured {
            return graphs::on_success(forward, || graphs::add(stream, nodes.iter().map(|node| node.moved(|_| None))));
        }
        let whole = WholeGraph { thread, nodes: &nodes, stream, handle: executable.0 };
        // Nothing is counted inside an open NCCL group, since the graph's calls would be mixed up with the group's,
        // which launch only at `ncclGroupEnd`.
        if thread.group_depth.get() != 0 {
            drop(followed);
            return whole.launch(None, forward);
        }
        let manner = guard::contain(|| forecast::choose(followed.as_deref_mut(), &nodes, stream));
        let obstacle = match (manner, followed) {
            (Some(Manner::InPieces(rank, units)), Some(mut followed)) => {
                return in_pieces::replay(whole, executable, &mut followed, rank, &units, forward);
            }
            (Some(Manner::Prevented(obstacle)), _) => Some(obstacle),
            _ => None,
        };
        let batch = guard::contain(|| Counter::new(thread, stream).count(nodes.iter()));
        if let Some((batch, obstacle)) = batch.zip(obstacle) {
            guard::contain(|| warn_of_whole_graph(thread, batch, obstacle));
        }
        whole.launch(batch, forward)
    })
}
