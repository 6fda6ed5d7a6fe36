//! The reasons why a range holds a CUDA graph's whole replay, and not just the call or kernel that was selected.

use crate::cuda::driver::Failure;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// The graph was instantiated when no range could be asked for, so we did not copy it.
    NotCopied,
    OldDriver,
    SeveralRanks,
    /// Another selector that is due in the same replay has the term `whole_graph`.
    AskedByAnother,
    MemoryNodes,
    ConditionalNodes,
    ChildGraphs,
    DeviceUpdatableNodes,
    /// The job has made a graph that kernels can launch. What a kernel launches may wait for the end of that kernel's
    /// own graph, and would begin too soon after the end of a piece.
    DeviceLaunches,
    /// The graph has a kind of node, edge or flag that came after CUDA 13.0.
    UnknownFeature,
    UnorderedEvents,
    /// The job has changed the executable graph in a way that we could not repeat on our copy.
    UnmirroredUpdate,
    /// The job has got a function that changes executable graphs, and that we do not hook.
    UnhookedUpdates,
    NoKernel,
    KernelReplaced,
    ParallelWaiter,
    /// The selected kernel ran beside an earlier range's kernel in the same replay, and had to be launched before it.
    AlreadyLaunched,
    OtherContext,
    Driver(Failure),
}

impl From<Failure> for Obstacle {
    fn from(code: Failure) -> Obstacle {
        Obstacle::Driver(code)
    }
}

impl Obstacle {
    /// Returns the reason for the user, as a clause that follows "because".
    pub fn explanation(self) -> String {
        let clause = match self {
            Obstacle::NotCopied => {
                "the graph was made before this rank was asked for a range; start the job with a selector or a policy file"
            }
            Obstacle::OldDriver => "cutting a graph needs a driver for CUDA 12.3 or later",
            Obstacle::SeveralRanks => "the process has several ranks, whose graphs may wait for each other",
            Obstacle::AskedByAnother => "another selector asks for the whole of the same replay",
            Obstacle::MemoryNodes => "the graph allocates or frees memory, and so cannot be copied",
            Obstacle::ConditionalNodes => "the graph has conditional nodes, and so cannot be copied",
            Obstacle::ChildGraphs => "the graph holds other graphs",
            Obstacle::DeviceUpdatableNodes => "kernels may change the graph's nodes",
            Obstacle::DeviceLaunches => "the job's kernels may launch graphs",
            Obstacle::UnknownFeature => "the graph uses a feature of CUDA that is newer than this rangeshim",
            Obstacle::UnorderedEvents => "one branch of the graph waits for an event that another records",
            Obstacle::UnmirroredUpdate => "the job has updated the graph in a way that could not be followed",
            Obstacle::UnhookedUpdates => "the job's CUDA can update graphs in ways that are newer than this rangeshim",
            Obstacle::NoKernel => "no node of the graph is known to be the call's kernel, as when it uses copy engines",
            Obstacle::KernelReplaced => "the job has given its node another kernel since the capture",
            Obstacle::ParallelWaiter => {
                "a parallel branch of the graph has work that may wait for peers, and could do so for ever if it ran apart"
            }
            Obstacle::AlreadyLaunched => "it lies on a branch of the graph that had to run before an earlier range",
            Obstacle::OtherContext => "the graph is launched in another CUDA context than it was made in",
            Obstacle::Driver(code) => return format!("CUDA gave error {code} while the graph was copied or cut"),
        };
        clause.into()
    }
}
