//! The raw values that ncu and CUPTI give.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::thresholds::STEADY_CLOCK_RATIO;

#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    pub name: String,
    /// A number, text such as `PolicySpread`, or null where the profiler has no value.
    pub value: Value,
    pub unit: String,
}

/// Converts `value` to the JSON value that a [`Metric`] holds. Whole numbers stay integers, as in ncu's results.
pub(super) fn as_value(value: Option<f64>) -> Value {
    match value {
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => (value as i64).into(),
        other => other.into(),
    }
}

/// The least and the greatest of several samples of a GPU's SM clock. `rangeshim ncu` saves this in `ncu.json` for each
/// rank that it profiles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockRange {
    pub least_mhz: u32,
    pub greatest_mhz: u32,
}

impl ClockRange {
    /// Widens `range` to include one more clock sample, `mhz`.
    pub fn with(range: Option<ClockRange>, mhz: u32) -> ClockRange {
        let ClockRange { least_mhz, greatest_mhz } = range.unwrap_or(ClockRange { least_mhz: mhz, greatest_mhz: mhz });
        ClockRange { least_mhz: least_mhz.min(mhz), greatest_mhz: greatest_mhz.max(mhz) }
    }

    /// The clock in cycles a nanosecond, unless it has varied too much.
    pub fn steady_ghz(self) -> Option<f64> {
        let [least, greatest] = [self.least_mhz, self.greatest_mhz].map(|mhz| f64::from(mhz) / 1000.0);
        (least > 0.0 && greatest <= STEADY_CLOCK_RATIO * least).then_some((least + greatest) / 2.0)
    }
}
