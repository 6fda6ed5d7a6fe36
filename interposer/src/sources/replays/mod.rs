//! Handles the replay of a CUDA graph. Captured calls and kernels are counted at each replay, and not at their capture
//! (rule 5). A replay in which a profiler range starts or ends is made [in pieces](in_pieces) if that is safe. Any other
//! is the job's own launch of the whole graph.

mod counting;
mod forecast;
mod in_pieces;
mod targets;

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::trace::Launched;

use self::counting::Counter;
use self::forecast::Manner;
use crate::backends::tracing;
use crate::base::thread::{BatchRanks, Thread};
use crate::base::{guard, profilers, switches};
use crate::cuda::driver::{CudaResult, Grid, Stream};
use crate::cuda::graph_driver::Executable;
use crate::pieces::obstacle::Obstacle;
use crate::ranges;
use crate::sources::{executables, graphs, probes};
use crate::state::backend::NcclWork;
use crate::state::graphs::GraphNode;
use crate::state::process::{self, Process};
use crate::sync::capture;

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
        let whole = WholeGraph { thread, nodes: &nodes, stream };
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

/// The job's own launch of a graph whose calls and kernels we know.
#[derive(Clone, Copy)]
struct WholeGraph<'a> {
    thread: &'a Thread,
    nodes: &'a [GraphNode],
    stream: Stream,
}

impl WholeGraph<'_> {
    /// Launches the graph. Profiler ranges that start at one of its calls or kernels open before the launch, and those
    /// that end at one close after it. `batch` has the ranks with work in the graph, or is `None` if it was not counted.
    fn launch(self, batch: Option<BatchRanks>, forward: impl FnOnce() -> CudaResult) -> CudaResult {
        let WholeGraph { thread, nodes, stream } = self;
        let names = nodes.iter().filter_map(GraphNode::kernel).map(|kernel| kernel.name);
        let work = batch.map(|_| NcclWork::Graph { kernels: names.clone().count() as u32 });
        ranges::around_batch(thread, batch.unwrap_or_default(), Flags::GRAPH, || {
            let has_nccl = switches::tracing() && names.clone().any(|name| name.communicates());
            let launched = if has_nccl { Launched::NcclGraph } else { Launched::Other };
            let forward = || tracing::around_launch(stream, launched, nodes.len(), forward);
            let launch = || graphs::on_success(forward, || ranges::record_kernels(names, stream));
            ranges::around_kernel(thread, stream, Grid::default(), work, launch)
        })
    }
}

/// Tells the user why each range that starts or ends in the graph which `thread` has just counted holds all of it.
fn warn_of_whole_graph(thread: &Thread, batch: BatchRanks, obstacle: Obstacle) {
    let caller = thread.as_caller();
    for rank in process::ranks_in(batch).filter(|rank| rank.range.is_engaged() && !profilers::under_nsys()) {
        let Some(range) = rank.range.active() else { continue };
        let selector = range.start.cursor.selector;
        if !selector.whole_graph && (range.is_picked_by(caller) || range.has_last_match_from(caller)) {
            rank.warn(format!("a range of `{selector}` holds a whole CUDA graph, because {}", obstacle.explanation()));
        }
    }
}
