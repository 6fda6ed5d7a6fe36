//! What each CUDA graph holds, so that its calls and kernels count when it is replayed (rule 5).
//!
//! A replay never enters NCCL, and launches no kernel through the launch functions.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::{Call, KernelName};

use crate::backends::counters::recorder;
use crate::backends::timing;
use crate::base::guard;
use crate::base::thread::{Batch, Thread};
use crate::cuda::driver::{Driver, Grid, Stream};
use crate::ranges::{self, DeviceStream};
use crate::sources::{calls, kernels};
use crate::state::comm::Comm;
use crate::state::process::{self, Process};
use crate::sync::capture;

#[derive(Clone, Copy)]
pub enum Node {
    Call(&'static Comm, Call),
    Kernel(&'static KernelName),
}

/// Graphs and executable graphs, by handle. Those with nothing that we know of are left out.
#[derive(Default)]
pub struct Graphs(Mutex<HashMap<usize, Nodes>>);

type Nodes = Arc<Vec<Node>>;

fn graphs() -> Option<&'static Mutex<HashMap<usize, Nodes>>> {
    Process::existing().filter(|_| process::observing()).map(|process| &process.graphs.0)
}

fn nodes(graph: usize) -> Option<Nodes> {
    graphs()?.lock().get(&graph).cloned()
}

/// Records nodes in the graph that `stream` is being captured into.
pub fn add(stream: Stream, new: impl IntoIterator<Item = Node>) -> Option<()> {
    extend(Driver::get()?.capture_graph(stream)?, new)
}

fn extend(graph: usize, new: impl IntoIterator<Item = Node>) -> Option<()> {
    Arc::make_mut(graphs()?.lock().entry(graph).or_default()).extend(new);
    Some(())
}

/// A capture has begun. Its graph may have the address of one that a failed capture freed.
pub fn begin(stream: Stream) -> Option<()> {
    graphs()?;
    forget(Driver::get()?.capture_graph(stream)?)
}

pub fn forget(graph: usize) -> Option<()> {
    graphs()?.lock().remove(&graph).map(drop)
}

/// `to` was instantiated, cloned or updated from `from`.
pub fn copy(to: usize, from: usize) -> Option<()> {
    forget(to);
    let nodes = nodes(from)?;
    graphs()?.lock().insert(to, nodes).map(drop)
}

/// `child` has become a node of `parent`.
pub fn embed(parent: usize, child: usize) -> Option<()> {
    extend(parent, nodes(child)?.iter().copied())
}

/// Forwards a driver call, and if it succeeds, runs `update` once however many tools it passed.
pub fn after(forward: impl FnOnce() -> c_int, update: impl FnOnce() -> Option<()>) -> c_int {
    Thread::with(|thread| {
        let nested = thread.in_driver.is_set();
        let result = thread.in_driver.during(forward);
        if result == 0 && !nested {
            guard::contain(update);
        }
        result
    })
}

/// `cuGraphLaunch`. A range that starts or ends in a graph holds all of it.
pub fn replay(graph: usize, stream: Stream, forward: impl FnOnce() -> c_int) -> c_int {
    let Some(nodes) = guard::contain(|| nodes(graph)).flatten() else { return forward() };
    Thread::with(|thread| {
        if thread.in_driver.is_set() {
            return forward();
        }
        if guard::contain(|| capture::records(stream)) == Some(true) {
            return after(forward, || add(stream, nodes.iter().copied()));
        }
        let kernels = nodes.iter().filter_map(|node| if let Node::Kernel(name) = node { Some(*name) } else { None });
        let work = timing::Work::Graph(kernels.clone().count() as u32);
        let launch =
            || after(|| recorder::timed(stream, Grid::default(), forward), || kernels::record(kernels, stream));
        // Inside an open group, the calls that are waiting for its end are not ours to launch.
        let batch = (thread.group_depth.get() == 0).then(|| guard::contain(|| count(&nodes, stream, thread))).flatten();
        ranges::around(thread, batch.unwrap_or_default(), Flags::GRAPH, || match batch {
            Some(_) => timing::timed(thread, stream, work, launch),
            None => launch(),
        })
    })
}

fn count(nodes: &[Node], stream: Stream, thread: &Thread) -> Batch {
    let for_kernels = || {
        let (process, device) =
            (Process::existing().filter(|process| process.selects_kernels())?, Driver::get()?.current_device()?);
        Some((process.rank_on(device)?, DeviceStream { stream, device }))
    };
    let for_kernels = for_kernels();
    for node in nodes {
        match (*node, for_kernels) {
            (Node::Call(comm, call), _) => calls::count(comm, call, stream, thread),
            (Node::Kernel(name), Some((rank, place))) => {
                if kernels::count(rank, thread, name, Grid::default(), place) {
                    thread.add_calls(rank.slot, 0);
                }
            }
            (Node::Kernel(_), None) => {}
        }
    }
    thread.take_batch()
}
