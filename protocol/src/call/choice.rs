//! How NCCL has run a collective, as its profiler plugin tells. A kernel's name does not: one kernel serves many choices.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Choice {
    /// In NCCL's words, as `RING` and `SIMPLE`.
    pub algorithm: String,
    pub protocol: String,
    pub channels: u32,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let channels = crate::text::spelling::counted(self.channels.into(), "channel", "channels");
        write!(f, "{} {}, {channels}", self.algorithm, self.protocol)
    }
}
