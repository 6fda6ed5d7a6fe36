//! The arguments of one NCCL call that rangeshim keeps, and how they are displayed.

use std::fmt;

use super::dtype::Dtype;
use super::op::Op;
use super::provider::Provider;
use crate::text::size;

/// The arguments of one NCCL call. No pointer is kept, since addresses change between runs, and the same call must
/// compare equal when a profiler runs the job again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct Call {
    pub op: Op,
    /// The call's size in bytes, as nccl-tests counts it. It is `None` if the element type is unknown.
    pub size: Option<u64>,
    pub dtype: Option<Dtype>,
    /// The number of the call's communicator, in the order in which this rank has created its communicators.
    /// The launch of a kernel that is not NCCL's has the index of an [implied communicator](super::provider).
    pub comm: u32,
    pub nranks: u32,
    /// The rank that the call names within its communicator: the peer of a send or a receive, or a collective's root.
    pub peer: Option<u32>,
}

impl Call {
    /// What stands in place of a kernel's name for a call that has run on copy engines.
    pub const COPY_ENGINES: &str = "(copy engines)";

    #[inline(always)]
    pub fn provider(&self) -> Provider {
        Provider::of_comm(self.comm)
    }

    #[inline(always)]
    pub fn is_nccl(&self) -> bool {
        self.provider() == Provider::Nccl
    }

    /// The number by which `comm=` selects the call. A kernel that is not NCCL's has none.
    pub fn comm_number(&self) -> Option<u32> {
        self.is_nccl().then_some(self.comm)
    }

    /// Whether NCCL can run this call on copy engines, with no kernel.
    pub fn may_use_copy_engines(&self) -> bool {
        self.is_nccl() && matches!(self.op, Op::AllGather | Op::AllToAll | Op::Gather | Op::Scatter)
    }

    /// Returns the call with its size left out, to compare calls that may differ in size.
    #[inline]
    pub fn without_size(&self) -> Call {
        Call { size: None, ..*self }
    }

    /// Formats the call as `Display` does, but with the text `size` in place of its own size. With the text `varying`,
    /// it gives `allreduce varying float32 comm=0`.
    pub fn with_size_as(&self, size: Option<String>) -> String {
        let dtype = self.dtype.map(|dtype| format!(" {}", dtype.name())).unwrap_or_default();
        if !self.is_nccl() {
            let size = size.map(|size| format!(" {size}")).unwrap_or_default();
            return format!("{}{size}{dtype} provider={}", self.op.name(), self.provider().name());
        }
        let sized = size.filter(|_| self.dtype.is_some()).map(|size| format!(" {size}{dtype}")).unwrap_or_default();
        let peer = self.peer.map(|peer| format!(" peer={peer}")).unwrap_or_default();
        format!("{}{sized}{peer} comm={}", self.op.name(), self.comm)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.with_size_as(self.size.map(size::format)))
    }
}
