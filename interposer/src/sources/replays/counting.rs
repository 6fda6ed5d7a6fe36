//! Counts the calls and kernels of a CUDA graph that is about to be launched, as if the job were making them now: calls
//! are journalled, and both are tried against the selectors.

use crate::base::thread::{BatchRanks, Thread};
use crate::control::membership;
use crate::cuda::driver::{DeviceStream, Driver, Stream};
use crate::sources::{calls, exchanges, kernels};
use crate::state::event::CallOrigin;
use crate::state::graphs::GraphNode;
use crate::state::process::Process;
use crate::state::rank::Rank;

pub struct Counter<'a> {
    thread: &'a Thread,
    stream: Stream,
    /// The rank to which the graph's kernels are attributed, and the stream with its device. This is `None` if the user
    /// gave no `kernel=` selector, and the kernels are then ignored.
    owner_of_kernels: Option<(&'static Rank, DeviceStream)>,
}

impl<'a> Counter<'a> {
    pub fn new(thread: &'a Thread, stream: Stream) -> Counter<'a> {
        Counter { thread, stream, owner_of_kernels: rank_for_kernels(stream, thread) }
    }

    /// Counts `nodes` as one batch. Returns the set of this process's ranks that have a call among them, or a kernel
    /// that a selector matches.
    pub fn count<'n>(&self, nodes: impl Iterator<Item = &'n GraphNode>) -> BatchRanks {
        let thread = self.thread;
        // Our record of a graph does not mark where an NCCL group ends, but each call has the number that its group had
        // at capture, or 0 for no group. A change of that number between two calls is therefore a group's end.
        let mut group_of_previous_call = 0;
        for node in nodes {
            match (*node, self.owner_of_kernels) {
                (GraphNode::Call(comm, call, origin), _) => {
                    if origin.group != group_of_previous_call {
                        group_of_previous_call = origin.group;
                        end_group(thread);
                    }
                    // The journal marks the calls of one NCCL group with a common number. Use a new number in place of
                    // the one from capture, so that two replays of a group do not look like one group.
                    let group = if origin.group == 0 { 0 } else { thread.group_number() };
                    calls::count(comm, call, self.stream, CallOrigin { group, ..origin }, thread);
                }
                (GraphNode::Kernel(kernel), Some((rank, stream))) => {
                    if kernels::count(rank, thread, kernel.name, kernel.grid, stream) {
                        // A selector matches the kernel, so its rank must be in the set that this function returns, or
                        // no profiler range could open for the graph. Adding 0 calls puts it there.
                        thread.add_calls(rank.slot, 0);
                    }
                }
                (GraphNode::Kernel(_), None) => {}
            }
        }
        end_group(thread);
        thread.take_batch()
    }
}

/// Marks the end of a captured NCCL group while a graph's replay is being counted. Each replay of that group gets a new
/// group number.
fn end_group(thread: &Thread) {
    exchanges::end_group(thread);
    thread.next_group();
}

fn rank_for_kernels(stream: Stream, thread: &Thread) -> Option<(&'static Rank, DeviceStream)> {
    let process = Process::existing().filter(|process| process.selects_kernels())?;
    let stream = DeviceStream { stream, device: Driver::get()?.current_device()? };
    Some((membership::rank_on(process, thread, stream)?, stream))
}
