//! Replays a CUDA graph whole, by the job's own launch.

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::trace::Launched;

use crate::backends::tracing;
use crate::base::thread::{BatchRanks, Thread};
use crate::base::{profilers, switches};
use crate::cuda::driver::{CudaResult, Grid, Stream};
use crate::pieces::obstacle::Obstacle;
use crate::ranges;
use crate::sources::graphs;
use crate::state::backend::NcclWork;
use crate::state::graphs::GraphNode;
use crate::state::process;

/// The job's own launch of a graph whose calls and kernels we know.
#[derive(Clone, Copy)]
pub struct WholeGraph<'a> {
    pub thread: &'a Thread,
    pub nodes: &'a [GraphNode],
    pub stream: Stream,
    /// The handle of the job's executable graph.
    pub handle: usize,
}

impl WholeGraph<'_> {
    /// Launches the graph. Profiler ranges that start at one of its calls or kernels open before the launch, and those
    /// that end at one close after it. `batch` has the ranks with work in the graph, or is `None` if it was not
    /// counted.
    pub fn launch(self, batch: Option<BatchRanks>, forward: impl FnOnce() -> CudaResult) -> CudaResult {
        let WholeGraph { thread, nodes, stream, handle } = self;
        let names = nodes.iter().filter_map(GraphNode::kernel).map(|kernel| kernel.name);
        let work = batch.map(|_| NcclWork::Graph { kernels: names.clone().count() as u32, handle });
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
pub fn warn_of_whole_graph(thread: &Thread, batch: BatchRanks, obstacle: Obstacle) {
    let caller = thread.as_caller();
    for rank in process::ranks_in(batch).filter(|rank| rank.range.is_engaged() && !profilers::under_nsys()) {
        let Some(range) = rank.range.active() else { continue };
        let selector = range.start.cursor.selector;
        if !selector.whole_graph && (range.is_picked_by(caller) || range.has_last_match_from(caller)) {
            rank.warn(format!("a range of `{selector}` holds a whole CUDA graph, because {}", obstacle.explanation()));
        }
    }
}
