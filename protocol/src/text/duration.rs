//! Parses the lengths of time that users type.

use std::time::Duration;

use crate::text::spelling::{self, InputError};

/// Each unit of time that may follow a number, with its length in seconds.
const SECONDS_IN_UNIT: [(&str, f64); 6] =
    [("", 1.0), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];

/// Longer times are cut to this many seconds, about a year. That is as good as for ever, and can still be added to a
/// clock's reading without overflow.
const LONGEST_SECONDS: f64 = 3.2e7;

/// Parses a length of time such as `90`, `2s`, `250ms` or `5m`. A bare number is seconds.
pub fn parse(text: &str) -> Result<Duration, InputError> {
    let text = spelling::trim(text).to_lowercase();
    let invalid = || InputError(format!("`{text}` is not a length of time; write it like 90, 2s, 250ms or 5m"));
    let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let number: f64 = number.trim().parse().map_err(|_| invalid())?;
    let (_, unit_seconds) = SECONDS_IN_UNIT.iter().find(|(name, _)| *name == unit).ok_or_else(invalid)?;
    // An overlong time is capped rather than refused. A negative one fails in the conversion below.
    let seconds = (number * unit_seconds).min(LONGEST_SECONDS);
    Duration::try_from_secs_f64(seconds).map_err(|_| invalid())
}

#[cfg(test)]
mod tests {
    #[test]
    fn units_are_read_and_nonsense_is_refused() {
        let millis = |text| super::parse(text).ok().map(|time| time.as_millis());
        assert_eq!(["90", "1.5 S", "250ms", "5m", "0"].map(millis), [90_000, 1_500, 250, 300_000, 0].map(Some));
        assert_eq!(["", "-1", "soon", "2x", "nan"].map(millis), [None; 5]);
    }
}
