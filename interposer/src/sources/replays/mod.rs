//! Handles the replay of a CUDA graph. Captured NCCL calls and kernels are counted at each replay, and not at their
//! capture (rule 5).

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::trace::Launched;

use crate::backends::tracing;
use crate::base::thread::{BatchRanks, Thread};
use crate::base::{guard, switches};
use crate::control::membership;
use crate::cuda::driver::{CudaResult, DeviceStream, Driver, Grid, Stream};
use crate::ranges;
use crate::sources::{calls, exchanges, graphs, kernels, probes};
use crate::state::backend::NcclWork;
use crate::state::event::CallOrigin;
use crate::state::graphs::GraphNode;
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::sync::capture;

/// In limiting the size of a trace, a graph whose capture we did not see counts as this many kernels.
const KERNELS_OF_AN_UNKNOWN_GRAPH: usize = 100;

/// Handles `cuGraphLaunch`. A profiler range that starts or ends at an NCCL call in the graph holds the whole graph.
pub fn replay(graph: usize, stream: Stream, forward: impl FnOnce() -> CudaResult) -> CudaResult {
    // Tell the background thread, which looks for hangs, that the job still launches GPU work.
    switches::stop_awaiting_a_launch();
    // `nodes` are the NCCL calls and kernels that we saw being captured into this graph.
    let nodes = guard::contain(|| graphs::table()?.nodes(graph)).flatten();
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        probes::answer(thread, stream);
        // We do not know what a graph holds unless we saw it being captured, and the job may have built it node by
        // node. Such a graph is only forwarded, but like every launch it must wait while we attach or detach CUPTI.
        let Some(nodes) = nodes else {
            return tracing::around_launch(stream, Launched::Other, KERNELS_OF_AN_UNKNOWN_GRAPH, || {
                thread.in_driver.during(forward)
            });
        };
        // A launch on a stream that is being captured runs nothing, and makes this graph a part of the new one.
        if guard::contain(|| capture::records(stream)) == Some(true) {
            return graphs::on_success(forward, || graphs::add(stream, nodes.iter().copied()));
        }
        // Record the graph's NCCL calls, and try them and its kernels against the selectors. `batch` is then the set of
        // this process's ranks that have work in the graph. This is skipped inside an open NCCL group, since the
        // graph's calls would be mixed up with the group's, which launch only at `ncclGroupEnd`.
        let batch = if thread.group_depth.get() == 0 { guard::contain(|| count(&nodes, stream, thread)) } else { None };
        let names = nodes.iter().filter_map(|node| if let GraphNode::Kernel(name) = node { Some(*name) } else { None });
        let work = batch.map(|_| NcclWork::Graph { kernels: names.clone().count() as u32 });
        // Launch the graph. Profiler ranges that start at one of its NCCL calls or kernels open before the launch, and
        // those that end at one close after it.
        ranges::around_batch(thread, batch.unwrap_or_default(), Flags::GRAPH, || {
            let has_nccl = switches::tracing() && names.clone().any(|name| name.communicates());
            let forward = || {
                tracing::around_launch(
                    stream,
                    if has_nccl { Launched::NcclGraph } else { Launched::Other },
                    nodes.len(),
                    forward,
                )
            };
            let launch = || graphs::on_success(forward, || ranges::record_kernels(names, stream));
            ranges::around_kernel(thread, stream, Grid::default(), work, launch)
        })
    })
}

/// Counts the NCCL calls and kernels in `nodes`, a CUDA graph that is about to be launched, as if the job were making
/// them now: calls are journalled, and both are tried against the selectors. Returns the set of this process's ranks
/// that have an NCCL call in the graph, or a kernel that a selector matches.
fn count(nodes: &[GraphNode], stream: Stream, thread: &Thread) -> BatchRanks {
    // This is `None` if the user gave no `kernel=` selector, and the graph's kernels are then ignored.
    let owner_of_kernels = rank_for_kernels(stream, thread);
    // Our record of a graph does not mark where an NCCL group ends, but each call has the number that its group had at
    // capture, or 0 for no group. A change of that number between two calls is therefore a group's end.
    let mut group_of_previous_call = 0;
    for node in nodes {
        match (*node, owner_of_kernels) {
            (GraphNode::Call(comm, call, origin), _) => {
                if origin.group != group_of_previous_call {
                    group_of_previous_call = origin.group;
                    end_group(thread);
                }
                // The journal marks the calls of one NCCL group with a common number. Use a new number in place of the
                // one from capture, so that two replays of a group do not look like one group.
                let group = if origin.group == 0 { 0 } else { thread.group_number() };
                calls::count(comm, call, stream, CallOrigin { group, ..origin }, thread);
            }
            (GraphNode::Kernel(name), Some((rank, stream))) => {
                if kernels::count(rank, thread, name, Grid::default(), stream) {
                    // A selector matches the kernel, so its rank must be in the set that this function returns, or no
                    // profiler range could open for the graph. Adding 0 NCCL calls puts it there.
                    thread.add_calls(rank.slot, 0);
                }
            }
            (GraphNode::Kernel(_), None) => {}
        }
    }
    end_group(thread);
    thread.take_batch()
}

/// Marks the end of a captured NCCL group while a graph's replay is being counted. Each replay of that group gets a new
/// group number.
fn end_group(thread: &Thread) {
    exchanges::end_group(thread);
    thread.next_group();
}

/// Returns the rank to which kernels that this thread launches on `stream` are attributed, and the stream with its
/// device. Returns `None` if there is no `kernel=` selector.
fn rank_for_kernels(stream: Stream, thread: &Thread) -> Option<(&'static Rank, DeviceStream)> {
    let process = Process::existing().filter(|process| process.selects_kernels())?;
    let stream = DeviceStream { stream, device: Driver::get()?.current_device()? };
    Some((membership::rank_on(process, thread, stream)?, stream))
}
