//! Reads the body of a policy file of version 1. This file is frozen, and is the only user of bincode, which is
//! unmaintained.
//!
//! Version 1 does not store the mode, but settings from which the mode follows. For `--explain` and `--each`, the body
//! ends in two little-endian `u32`: the number of steps, and 1 for `--each`.

use std::path::PathBuf;

use serde::Deserialize;

use super::mode::{Mode, StepCount, WatchTime};
use super::parts::Policy;
use super::selector::Selection;
use crate::text::spelling::InputError;

const MAX_BODY: usize = 64 << 10;

#[derive(Deserialize)]
struct Settings {
    select: String,
    ranks: String,
    marker: String,
    metrics: String,
    cupti: Option<PathBuf>,
    time: bool,
    serial: u64,
}

/// Decodes the body of a policy file of version 1. Returns `None` if `body` is not the encoding of any settings, and an
/// error if one of its texts does not parse.
pub fn decode(body: &[u8]) -> Option<Result<Policy, InputError>> {
    let config = bincode::config::standard().with_limit::<MAX_BODY>();
    let (settings, used) = bincode::serde::decode_from_slice(body, config).ok()?;
    // Two little-endian `u32` may follow the bincode-encoded settings. The first is how many training steps `--explain`
    // traces, and the second is 1 if `--each` was given. Either counts as 0 if it is missing.
    let (words, _) = body[used..].as_chunks();
    let [steps, each] = [0, 1].map(|at| words.get(at).copied().map_or(0, u32::from_le_bytes));
    Some(policy_of(settings, steps, each != 0))
}

/// Builds a policy from the settings in a policy file of version 1. Its mode is the first of these that applies:
/// `Explain` if `steps` is not 0, `Time` if timing is on, `Counters` if some metrics are named, and `Markers`.
fn policy_of(settings: Settings, steps: u32, each: bool) -> Result<Policy, InputError> {
    let mode = if steps != 0 {
        Mode::Explain { steps: steps.min(StepCount::MOST), watch: WatchTime::Usual, cupti: settings.cupti }
    } else if settings.time {
        Mode::Time
    } else if settings.metrics.is_empty() {
        Mode::Markers
    } else {
        Mode::Counters { metrics: settings.metrics.parse()?, each, cupti: settings.cupti }
    };
    Ok(Policy {
        // The selectors' parser rejects empty text, which here stands for a policy that selects nothing.
        select: if settings.select.is_empty() { Selection::default() } else { settings.select.parse()? },
        ranks: settings.ranks.parse()?,
        marker: settings.marker.parse()?,
        mode,
        serial: settings.serial,
    })
}
