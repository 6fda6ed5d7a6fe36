//! The one name of a series, which is equal on all ranks that do the same.

use rangeshim_protocol::times::LaunchKind;
use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::series::SizeClass;

/// Whatever else comes to tell series apart, such as a provider or a phase, is one more field here. What only describes
/// a series, such as its sites or its layers, belongs in [`CallFacts`](super::CallFacts).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesKey {
    /// The first call of each launch, without its size.
    pub call: Call,
    pub launch: LaunchShape,
    pub sizes: SizeClass,
}

/// What is handed to the GPU together with a series' first call. A launch is timed as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaunchShape {
    /// How many operations it holds. An exchange is one.
    pub operations: u32,
    /// Whether those differ in op or communicator.
    pub is_mixed: bool,
    /// If it is the replay of a CUDA graph, how many kernels that has.
    pub graph_kernels: Option<u32>,
}

impl LaunchShape {
    pub const ONE_OPERATION: LaunchShape = LaunchShape { operations: 1, is_mixed: false, graph_kernels: None };

    pub fn of(kind: &LaunchKind) -> LaunchShape {
        LaunchShape {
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
        SeriesKey { call: Call { size: None, ..call }, launch, sizes }
    }

    /// This key with another number for its communicator. Each member numbers its communicators by itself.
    pub fn on_comm(self, comm: u32) -> SeriesKey {
        SeriesKey { call: Call { comm, ..self.call }, ..self }
    }

    /// The key under which a step's table joins this series with those of other ranks. The stages of a pipeline send to
    /// different peers, and one rank may have seen too few steps to place its varying sizes in a step.
    pub fn across_ranks(self) -> SeriesKey {
        let sizes = match self.sizes {
            SizeClass::Assorted(band) => SizeClass::Varying(band),
            sizes => sizes,
        };
        SeriesKey { call: Call { peer: None, ..self.call }, sizes, ..self }
    }

    pub fn has_fixed_size(&self) -> bool {
        matches!(self.sizes, SizeClass::Fixed(_))
    }
}
