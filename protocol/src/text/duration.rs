//! Lengths of time, as typed.

use std::time::Duration;

use crate::text::spelling::{self, InputError};

/// Reads `90`, `2s`, `250ms` or `5m`. A bare number is seconds.
pub fn parse(text: &str) -> Result<Duration, InputError> {
    let text = spelling::trim(text).to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = [("", 1.0), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];
    let scale = scale.iter().find(|(name, _)| *name == unit).map(|(_, scale)| scale);
    let seconds = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    // A year is for ever, and anything up to that can be added to a clock's reading.
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds.min(3.2e7)).ok())
        .ok_or_else(|| InputError(format!("`{text}` is not a length of time; write it like 90, 2s, 250ms or 5m")))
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
