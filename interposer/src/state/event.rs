//! The things that a selector can match: an NCCL call, a kernel launch, or the job's own call to start the profiler.

use rangeshim_protocol::journal::Subject;
use rangeshim_protocol::{Call, KernelName, Layer, Reduction};

use crate::cuda::driver::Grid;
use crate::sites::{Label, Stack};

#[derive(Clone, Copy)]
pub enum Event {
    /// An NCCL call that enqueues work, or a group of sends and receives that makes an all-to-all. `first_use` says
    /// that the rank has made no equal call before.
    Call {
        call: Call,
        sequence: u64,
        first_use: bool,
        place: CallPlace,
    },
    Kernel(&'static KernelName, Grid),
    /// The job's own call to start the profiler.
    App,
}

impl Event {
    /// Whether `other` is another occurrence of the same call or kernel.
    pub fn is_like(&self, other: &Event) -> bool {
        match *self {
            Event::Call { call, .. } => matches!(other, Event::Call { call: other, .. } if call == *other),
            Event::Kernel(name, grid) => {
                matches!(other, Event::Kernel(other, its_grid) if name.mangled == other.mangled && grid == *its_grid)
            }
            Event::App => matches!(other, Event::App),
        }
    }

    /// Returns what the rank's journal records of this call, kernel or profiler start: a description, and for an NCCL
    /// call its sequence number.
    pub fn subject(&self) -> (Subject, u64) {
        match *self {
            Event::Call { call, sequence, .. } => (Subject::Call(call), sequence),
            Event::Kernel(name, _) => (Subject::Kernel(name.mangled.clone()), 0),
            Event::App => (Subject::App, 0),
        }
    }
}

/// How the job made a call. For a call in a CUDA graph, this tells how the call was captured.
#[derive(Clone, Copy)]
pub struct CallOrigin {
    pub reduction: Option<Reduction>,
    /// A number that the calls of one NCCL group share, or 0 outside a group.
    pub group: u16,
    pub is_replayed: bool,
    pub place: CallPlace,
    /// The labels that were open when the call was captured into a graph, innermost first.
    pub captured_labels: &'static [Label],
}

impl CallOrigin {
    /// The origin of a call that is being made now, whose place has not been looked up.
    #[inline(always)]
    pub fn new(reduction: Option<Reduction>, group: u16) -> CallOrigin {
        CallOrigin { reduction, group, is_replayed: false, place: CallPlace::default(), captured_labels: &[] }
    }
}

/// Where in the job's code and in its model a call was made. Each part is `None` if it is unknown, or was not needed.
#[derive(Clone, Copy, Default)]
pub struct CallPlace {
    pub stack: Option<&'static Stack>,
    pub layer: Option<&'static Layer>,
}

/// The outcome of counting one call or kernel for the selectors that match it.
#[derive(Clone, Copy, Default)]
pub struct Counted {
    /// Whether a selector that matches this call or kernel has already had the first matches that its `skip=` leaves
    /// out. If so, another rank may be measuring the call or kernel.
    pub is_past_a_skip: bool,
    /// Whether the call or kernel is to be timed with CUDA events. That happens only in the modes that make no profiler
    /// ranges.
    pub is_to_be_timed: bool,
}
