//! What selectors match, whichever source it comes from.

use rangeshim_protocol::journal::Subject;
use rangeshim_protocol::{Call, KernelName, Reduction};

use crate::base::thread::ThreadId;
use crate::cuda::driver::{DeviceStream, Grid, Stream};
use crate::sites::Stack;
use crate::state::comm::Comm;
use crate::state::cursor::Cursor;
use crate::state::plan::Plan;

#[derive(Clone, Copy)]
pub enum Event {
    /// An NCCL call that enqueues work, or a group of sends and receives that makes an all-to-all. `first_use` says
    /// that the rank has made no equal call before.
    Call {
        call: Call,
        sequence: u64,
        first_use: bool,
        stack: Option<&'static Stack>,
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

    /// Returns what the journal records of the event: its subject, and for a call its sequence number.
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
    /// The stack from which the call was made, or `None` if the stack has not been read.
    pub stack: Option<&'static Stack>,
}

/// A send or receive in a group that is still open.
#[derive(Clone, Copy)]
pub struct GroupedTransfer {
    pub thread: ThreadId,
    pub comm: &'static Comm,
    pub call: Call,
    pub sequence: u64,
    pub stream: Stream,
    pub origin: CallOrigin,
}

/// An event that a selector has matched.
#[derive(Clone, Copy)]
pub struct Match {
    pub plan: &'static Plan,
    pub cursor: &'static Cursor,
    /// How many matches the selector had before this one.
    pub occurrence: u64,
    pub event: Event,
    /// Where the event's work will run.
    pub stream: DeviceStream,
    pub thread: ThreadId,
}
