//! What the journal keeps of a call besides its arguments.

use crate::call::Reduction;

/// The id of a text that a rank's journal stores: a call's site in the job's code, its layer, or the algorithm that
/// NCCL chose for it. It is valid only within that journal.
pub type TextId = std::num::NonZeroU16;

/// The circumstances of one NCCL call, such as its time, its CUDA stream and its NCCL group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Details {
    /// When the host made the call, in the unit of [`now`](super::now).
    pub time: u64,
    /// The handle of the call's CUDA stream.
    pub stream: u64,
    pub reduction: Option<Reduction>,
    /// Whether the call ran as part of a CUDA graph's replay.
    pub is_replayed: bool,
    /// Whether the call has launched nothing, because NCCL refused it or only simulated it. The next call on its
    /// communicator then has the same sequence number.
    pub is_withdrawn: bool,
    /// A number that the calls of one NCCL group share, and that differs in the next group. It is 0 outside a group.
    pub group: u16,
    /// A reusable number for the call's communicator: the lowest that none of the rank's other live communicators had
    /// when this one was made. So a communicator that the job makes anew for each step gets the same number each time.
    pub lane: u16,
    pub site: Option<TextId>,
    pub layer: Option<TextId>,
}
