//! How NCCL chose to run a collective. NCCL tells that only to its profiler plugin. A kernel's name is no guide,
//! because one kernel serves many algorithms and protocols.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The algorithm, the protocol and the number of channels that NCCL used for one collective.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Choice {
    /// NCCL's name for the algorithm, such as `RING`.
    pub algorithm: String,
    /// NCCL's name for the protocol, such as `SIMPLE` or `LL`.
    pub protocol: String,
    pub channels: u32,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let channels = crate::text::spelling::counted(self.channels.into(), "channel", "channels");
        write!(f, "{} {}, {channels}", self.algorithm, self.protocol)
    }
}
