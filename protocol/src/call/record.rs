//! The record of one call.

use std::fmt;

use super::dtype::Dtype;
use super::op::Op;
use crate::text::size;

/// What a call did. It holds no pointer, so it reads the same in every replay pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct Call {
    pub op: Op,
    /// Bytes as nccl-tests counts them; `None` if the element type is unknown.
    pub size: Option<u64>,
    pub dtype: Option<Dtype>,
    /// The communicator's place in this rank's order of creation.
    pub comm: u32,
    pub nranks: u32,
    /// The peer or root.
    pub peer: Option<u32>,
}

impl Call {
    /// As it is displayed, with other words for its size.
    pub fn with_size_as(&self, size: Option<String>) -> String {
        let sized = size.zip(self.dtype).map(|(size, dtype)| format!(" {size} {}", dtype.name())).unwrap_or_default();
        let peer = self.peer.map(|peer| format!(" peer={peer}")).unwrap_or_default();
        format!("{}{sized}{peer} comm={}", self.op.name(), self.comm)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.with_size_as(self.size.map(size::format)))
    }
}
