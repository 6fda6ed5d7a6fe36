//! How NCCL chose to run a collective. NCCL tells that only to its profiler plugin. A kernel's name is no guide,
//! because one kernel serves many algorithms and protocols.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::spelling::counted;

/// The algorithm, the protocol and the number of channels that NCCL used for one collective.
///
/// From NCCL 2.31 on, a symmetric kernel has its variant for an algorithm, an empty protocol and 0 channels. The files
/// of a run hold those as NCCL gave them, and the methods here read them as unknown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Choice {
    algorithm: String,
    protocol: String,
    channels: u32,
}

impl Choice {
    /// Takes the three values as NCCL gives them to its profiler plugin.
    pub fn new(algorithm: &str, protocol: &str, channels: u32) -> Choice {
        Choice { algorithm: algorithm.into(), protocol: protocol.into(), channels }
    }

    /// NCCL's name for the algorithm, such as `RING`, or for the variant of a symmetric kernel, such as `AGxLL_R`.
    pub fn algorithm(&self) -> &str {
        &self.algorithm
    }

    /// NCCL's name for the protocol, such as `SIMPLE` or `LL`, if it has given one.
    pub fn protocol(&self) -> Option<&str> {
        (!self.protocol.is_empty()).then_some(&self.protocol)
    }

    pub fn channels(&self) -> Option<u32> {
        (self.channels != 0).then_some(self.channels)
    }

    /// The algorithm and any protocol, as `RING LL` or `AGxLL_R`.
    pub fn way(&self) -> String {
        match self.protocol() {
            Some(protocol) => format!("{} {protocol}", self.algorithm),
            None => self.algorithm.clone(),
        }
    }

    /// Whether half of the bytes that are sent are flags. That is so under the LL protocol, and in the symmetric
    /// kernels that have `LL` in their names (`ncclLLA2ASession` in NCCL's `ll_a2a__funcs.h`).
    pub fn has_ll_flags(&self) -> bool {
        match self.protocol() {
            Some(protocol) => protocol == "LL",
            None => self.algorithm.contains("LL") && !self.algorithm.contains("LL128"),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.way())?;
        match self.channels() {
            Some(channels) => write!(f, ", {}", counted(channels.into(), "channel", "channels")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_protocol_and_no_channels_in_a_file_are_unknown_and_are_written_back_as_they_were() {
        let in_a_file = r#"{"algorithm":"AGxLL_R","protocol":"","channels":0}"#;
        let choice: Choice = serde_json::from_str(in_a_file).unwrap();
        assert_eq!((choice.protocol(), choice.channels(), choice.to_string()), (None, None, "AGxLL_R".into()));
        assert_eq!(serde_json::to_string(&choice).unwrap(), in_a_file);
    }
}
