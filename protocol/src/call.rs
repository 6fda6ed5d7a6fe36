//! One NCCL call, reduced to what selectors and reports need.

use std::fmt;

use crate::{Dtype, Op, size};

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

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op.name())?;
        if let (Some(bytes), Some(dtype)) = (self.size, self.dtype) {
            write!(f, " {} {}", size::format(bytes), dtype.name())?;
        }
        if let Some(peer) = self.peer {
            write!(f, " peer={peer}")?;
        }
        write!(f, " comm={}", self.comm)
    }
}
