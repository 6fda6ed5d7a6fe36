//! What the journal keeps of a call besides its arguments.

use crate::call::Reduction;

/// Names a call site, or NCCL's choice of algorithm, within one journal.
pub type TextId = std::num::NonZeroU16;

/// How a call was made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Details {
    /// When the host made the call, in the unit of [`now`](super::now).
    pub time: u64,
    /// The handle of the call's CUDA stream.
    pub stream: u64,
    pub reduction: Option<Reduction>,
    /// Whether the call ran as part of a CUDA graph's replay.
    pub is_replayed: bool,
    /// A number that the calls of one NCCL group share, and that differs in the next group. It is 0 outside a group.
    pub group: u16,
    /// The lane of the call's communicator: the lowest number that no other live communicator of the rank had when it
    /// was made. A job that makes a communicator anew for each step gets the same lane each time.
    pub lane: u16,
    pub site: Option<TextId>,
}
