//! What the journal keeps of a call besides its arguments.

use crate::call::Reduction;

/// Names a site or a choice within one journal.
pub type TextId = std::num::NonZeroU16;

/// How a call was made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Details {
    /// When the host made it, in the unit of [`now`](super::now).
    pub time: u64,
    /// The handle of its stream.
    pub stream: u64,
    pub reduction: Option<Reduction>,
    /// Whether a CUDA graph has replayed it.
    pub is_replayed: bool,
    /// Equal for the calls of one NCCL group, and different in the next; 0 outside any.
    pub group: u16,
    /// The least number that no other live communicator of the rank had when its own was made. A job that makes a
    /// communicator anew for each step has the same lane each time.
    pub lane: u16,
    pub site: Option<TextId>,
}
