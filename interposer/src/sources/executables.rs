//! Keeps a copy of each executable graph that may have to be replayed in pieces: makes it when the job instantiates the
//! graph, repeats the job's updates on it, and destroys it with the job's executable or its context.
//!
//! A stale copy would compute wrong results. So a copy is given up at any update that cannot be repeated on it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::thread::Thread;
use crate::cuda::driver::{Context, Driver, Stream};
use crate::cuda::graph_driver::{Executable, Graph, GraphDriver, Node};
use crate::pieces::copy::GraphCopy;
use crate::pieces::obstacle::Obstacle;
use crate::sources::graphs;
use crate::state::graphs::{Followed, GraphNode, Graphs};
use crate::state::process::Process;

/// `CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH`.
const DEVICE_LAUNCH: u64 = 4;

/// Set once the job has looked up a function that may change an executable graph, and has got no hook of ours.
static MAY_MISS_UPDATES: AtomicBool = AtomicBool::new(false);

/// Notes that the driver has given the job the function with this `name`, and that we do not hook it.
pub fn note_unhooked(name: &[u8]) {
    let contains = |part: &[u8]| name.windows(part.len()).any(|window| window == part);
    let changes = contains(b"Set") || contains(b"Update");
    if (name.starts_with(b"cuGraphExec") && changes) || name.starts_with(b"cuGraphNodeSetEnabled") {
        MAY_MISS_UPDATES.store(true, Relaxed);
    }
}

/// Returns the reason, if there is one, why no graph of this process can be cut.
pub fn obstacle_for_all(process: &Process) -> Option<Obstacle> {
    if process.has_several_ranks() {
        Some(Obstacle::SeveralRanks)
    } else if process.graphs.has_device_launches.load(Relaxed) {
        Some(Obstacle::DeviceLaunches)
    } else {
        MAY_MISS_UPDATES.load(Relaxed).then_some(Obstacle::UnhookedUpdates)
    }
}

/// Runs `work`, which calls the driver for our own ends, so that our hooks ignore it and it breaks no other thread's
/// stream capture.
pub fn as_our_own<T>(driver: &Driver, work: impl FnOnce() -> T) -> T {
    Thread::with(|thread| thread.in_driver.during(|| driver.beside_captures(work)))
}

/// Notes that the job has made `executable` from `graph`.
pub fn instantiated(graphs: &Graphs, executable: Executable, graph: Graph) -> Option<()> {
    // An earlier executable may have had this handle, and have ended with its context. Its copy must never be launched
    // in place of this one.
    forget(executable);
    graphs.instantiate(executable.0, graph.0);
    let process = Process::existing()?;
    let graph_driver = GraphDriver::get()?;
    let flags = graph_driver.flags_of(executable);
    if flags.is_ok_and(|flags| flags & DEVICE_LAUNCH != 0) {
        graphs.has_device_launches.store(true, Relaxed);
    }
    let nodes = graphs.nodes(graph.0)?;
    let has_calls = || nodes.iter().any(|node| matches!(node, GraphNode::Call(..)));
    let may_match = process.settings.policy_file.is_some() || process.selects_kernels() || has_calls();
    if !may_match || !graphs::may_be_cut(process) || obstacle_for_all(process).is_some() {
        return None;
    }
    let driver = Driver::get()?;
    let context = driver.current_context()?;
    let copy = if !graph_driver.knows_edge_types() {
        Err(Obstacle::OldDriver)
    } else if nodes.iter().filter_map(GraphNode::kernel).any(|kernel| kernel.node.is_some() && kernel.code.is_none()) {
        Err(Obstacle::NotCopied)
    } else {
        as_our_own(driver, || GraphCopy::of(graph_driver, graph, flags?))
    };
    graphs.follow(executable.0, Followed { context, copy, end_of_pieces: None });
    Some(())
}

/// Notes that the job has given `executable` the parameters of all nodes of `graph`.
pub fn updated(graphs: &Graphs, executable: Executable, graph: Graph) {
    graphs.instantiate(executable.0, graph.0);
    // Some jobs update a graph at every step, so we stop copying as soon as no range can be asked for.
    let is_needed = Process::existing().is_some_and(graphs::may_be_cut);
    mirror(graphs, executable, |copy| if is_needed { copy.update(graph) } else { Err(Obstacle::NotCopied) });
}

/// Notes that the job has turned one `node` of `executable` on or off.
pub fn set_enabled(graphs: &Graphs, executable: Executable, node: Node, is_enabled: bool) {
    graphs.set_enabled(executable.0, node, is_enabled);
    mirror(graphs, executable, |copy| copy.set_enabled(node, is_enabled));
}

/// Repeats a change of the job's `executable` on our copy, if we have one. The copy is given up if `change` fails.
pub fn mirror(graphs: &Graphs, executable: Executable, change: impl FnOnce(&mut GraphCopy) -> Result<(), Obstacle>) {
    let Some((followed, driver)) = graphs.followed(executable.0).zip(Driver::get()) else { return };
    let mut followed = followed.lock();
    as_our_own(driver, || {
        if let Ok(copy) = &mut followed.copy
            && let Err(obstacle) = change(copy)
        {
            followed.replace_copy(Err(obstacle));
        }
    });
}

/// Makes a launch on `stream` wait for the pieces of its graph's previous replay, if that was in pieces. CUDA orders
/// the launches of one executable graph whatever their streams, but does not know that our pieces stood for one.
pub fn wait_for_pieces(followed: &mut Followed, stream: Stream) {
    if let Some((end, driver)) = followed.end_of_pieces.take().zip(Driver::get()) {
        as_our_own(driver, || {
            driver.make_wait(stream, end);
            driver.destroy_event(end);
        });
    }
}

/// Drops all that we hold for `executable`, which the job is about to destroy.
pub fn forget(executable: Executable) {
    graphs::forget(executable.0);
    if let Some(followed) = Process::existing().and_then(|process| process.graphs.unfollow(executable.0)) {
        release(&mut followed.lock());
    }
}

/// Destroys our copies in `context`, which the job is about to end.
pub fn release_in(process: &Process, context: Context) {
    each_in(process, context, release);
}

/// Drops our handles to graphs and events in `context`, which has ended, so that they are never used again.
pub fn abandon_in(process: &Process, context: Context) {
    each_in(process, context, |followed| {
        *followed = Followed { context, copy: Err(Obstacle::OtherContext), end_of_pieces: None };
    });
}

fn each_in(process: &Process, context: Context, work: impl Fn(&mut Followed)) {
    for followed in process.graphs.all_followed() {
        // A graph that is locked is in use by another thread, so it is of a context that lives on.
        if let Some(mut followed) = followed.try_lock()
            && followed.context == context
        {
            work(&mut followed);
        }
    }
}

fn release(followed: &mut Followed) {
    let Some(driver) = Driver::get() else { return };
    as_our_own(driver, || {
        followed.replace_copy(Err(Obstacle::OtherContext));
        if let Some(end) = followed.end_of_pieces.take() {
            driver.destroy_event(end);
        }
    });
}
