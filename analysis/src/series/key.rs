//! The key that identifies a series, a call that recurs from step to step. It is equal on all ranks that do the same.

use rangeshim_protocol::times::LaunchKind;
use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::series::SizeClass;

/// Identifies a series, a call that recurs from step to step. Anything new that tells series apart belongs here, as one
/// more field. What only describes a series, such as its call sites, belongs in [`CallFacts`](super::CallFacts).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesKey {
    /// The call without its size. If an NCCL group or a CUDA graph launches several calls together, this is the first.
    pub call: Call,
    pub launch: LaunchShape,
    pub sizes: SizeClass,
}

/// What is handed to the GPU in one launch: a lone call, an NCCL group or a CUDA graph. A launch is timed as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaunchShape {
    /// How many operations the launch holds. An all-to-all made of grouped sends and receives counts as one.
    pub operations: u32,
    /// Whether the launch's operations differ in op or communicator.
    pub is_mixed: bool,
    /// If the launch is the replay of a CUDA graph, how many kernels that graph has.
    pub graph_kernels: Option<u32>,
}

impl LaunchShape {
    pub const ONE_OPERATION: LaunchShape = LaunchShape { operations: 1, is_mixed: false, graph_kernels: None };

    /// The shape of a timed launch: how many operations it holds, whether they differ, and whether it replays a CUDA
    /// graph.
    pub fn of(kind: &LaunchKind) -> LaunchShape {
        LaunchShape {
            // An all-to-all made of grouped sends and receives is many calls, but one operation.
            operations: if kind.call.op == Op::AllToAllV { 1 } else { kind.calls },
            is_mixed: kind.mixed,
            graph_kernels: kind.graph.then_some(kind.graph_kernels),
        }
    }

    pub fn is_graph(self) -> bool {
        self.graph_kernels.is_some()
    }
}

impl SeriesKey {
    pub fn new(call: Call, launch: LaunchShape, sizes: SizeClass) -> SeriesKey {
        SeriesKey { call: call.without_size(), launch, sizes }
    }

    /// This key with another number for its communicator. Each member numbers its communicators by itself.
    pub fn on_comm(self, comm: u32) -> SeriesKey {
        SeriesKey { call: Call { comm, ..self.call }, ..self }
    }

    /// The key under which the table of a step's communication merges this recurring call with the same call on other
    /// ranks. It drops the peer, since pipeline stages send to different peers. It also ignores whether a call of
    /// varying size was found to be part of the step, since one rank may have seen too few steps to tell.
    pub fn across_ranks(self) -> SeriesKey {
        let sizes = match self.sizes {
            // `Assorted` is for calls of varying size outside the training step, and `Varying` for those within it.
            // Ranks may disagree on which a call is, so the two are made equal.
            SizeClass::Assorted(band) => SizeClass::Varying(band),
            sizes => sizes,
        };
        SeriesKey { call: Call { peer: None, ..self.call }, sizes, ..self }
    }

    pub fn has_fixed_size(&self) -> bool {
        matches!(self.sizes, SizeClass::Fixed(_))
    }
}
