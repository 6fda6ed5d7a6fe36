//! Converts ncu's numbers, in any locale and with any scaled unit, to plain numbers in base units.
//!
//! ```text
//! cell        unit      the file's decimal mark   value     unit
//! 3,009,216   byte      .                         3009216   byte
//! 1,50        usecond   ,                         1500      ns
//! 127.0.0.1             either                    text
//! ```

use serde_json::{Number, Value};

/// The character that stands before the decimals of every number in one file of ncu's: a point or a comma.
#[derive(Clone, Copy, PartialEq)]
pub struct DecimalMark(char);

/// The characters with which some locale groups the digits of a number in thousands.
const THOUSANDS_SEPARATORS: [char; 6] = ['.', ',', ' ', '\u{a0}', '\u{202f}', '\''];

impl DecimalMark {
    /// Works out a file's decimal mark from all its `cells`. A cell like `1.744` could be read with either mark, so the
    /// mark is a comma only if some cell, like `81,64`, is a valid number with a decimal comma but not with a decimal
    /// point.
    pub fn of<'a>(mut cells: impl Iterator<Item = &'a str>) -> DecimalMark {
        let point = DecimalMark('.');
        let comma = DecimalMark(',');
        let needs_comma = |cell| comma.parse_number(cell).is_some() && point.parse_number(cell).is_none();
        if cells.any(needs_comma) { comma } else { point }
    }

    /// Parses a number such as `1,234.50` whose decimal mark is `self.0`. Returns `None` unless the whole part either
    /// has no separators or is grouped in thousands, so that text like `127.0.0.1` is not taken for a number.
    fn parse_number(self, text: &str) -> Option<Number> {
        let (whole_part, decimals) = match text.split_once(self.0) {
            Some((whole_part, decimals)) => (whole_part, format!(".{decimals}")),
            None => (text, String::new()),
        };
        let groups: Vec<_> = whole_part.split(THOUSANDS_SEPARATORS).collect();
        let (first_group, later_groups) = groups.split_first()?;
        let is_grouped_in_thousands =
            first_group.trim_start_matches('-').len() <= 3 && later_groups.iter().all(|group| group.len() == 3);
        if !later_groups.is_empty() && !is_grouped_in_thousands {
            return None;
        }
        (groups.concat() + &decimals).parse().ok()
    }

    /// Converts the `text` of one of ncu's cells, which is in `unit`, to a value and its base unit: `1.5` in `us`
    /// becomes 1500 in `ns`. A missing value becomes null. Other text that does not parse as a number is kept as text,
    /// with its `unit` unchanged, so that it cannot become a wrong number.
    pub fn read(self, text: &str, unit: &str) -> (Value, String) {
        let UnitScale { factor, base_unit } = UnitScale::of(unit);
        match self.parse_number(text) {
            Some(number) if factor == 1 => (number.into(), base_unit),
            Some(number) => {
                // Convert a value such as 3.25 Mbyte to whole nanoseconds, bytes or hertz. Those units are so small
                // that rounding to an integer loses nothing of use.
                let scaled = number.as_f64().map(|value| (value * factor as f64).round() as i64);
                (scaled.into(), base_unit)
            }
            None if matches!(text, "" | "n/a" | "nan" | "no data") => (Value::Null, base_unit),
            None => (text.into(), unit.into()),
        }
    }
}

/// One of ncu's units as a multiple of its base unit: `Mbyte` is 1,000,000 times `byte`.
struct UnitScale {
    factor: u64,
    base_unit: String,
}

impl UnitScale {
    /// Returns the scale of a unit of time, bytes or frequency. Any other unit is left unscaled. ncu's prefixes are
    /// powers of 1000, also for bytes.
    fn of(unit: &str) -> UnitScale {
        let scale = |power: u32, base_unit: &str| UnitScale { factor: 1000u64.pow(power), base_unit: base_unit.into() };
        match unit {
            "ns" | "nsecond" => return scale(0, "ns"),
            "us" | "usecond" => return scale(1, "ns"),
            "ms" | "msecond" => return scale(2, "ns"),
            "s" | "second" => return scale(3, "ns"),
            _ => {}
        }
        for (prefix, power) in [('K', 1), ('M', 2), ('G', 3), ('T', 4)] {
            if let Some(base_unit) = unit.strip_prefix(prefix)
                && (base_unit.starts_with("byte") || base_unit == "hz")
            {
                return scale(power, base_unit);
            }
        }
        scale(0, unit)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_number_is_never_guessed() {
        let read = |text: &str, others: &[&str]| DecimalMark::of(others.iter().copied().chain([text])).read(text, "").0;
        assert_eq!(read("3,009,216", &[]), json!(3_009_216));
        assert_eq!(read("1,234.50", &[]), json!(1234.5));
        assert_eq!(read("1.234,50", &[]), json!(1234.5));
        assert_eq!(read("3\u{202f}009\u{202f}216", &[]), json!(3_009_216));
        assert_eq!([read("1.744", &["81.64"]), read("1.744", &["81,64"])], [json!(1.744), json!(1744)]);
        assert_eq!([read("127.0.0.1", &[]), read("n/a", &[])], [json!("127.0.0.1"), Value::Null]);
    }

    #[test]
    fn scaled_units_become_base_units() {
        for (unit, value, base) in
            [("Mbyte", 1_500_000, "byte"), ("Gbyte/s", 1_500_000_000, "byte/s"), ("usecond", 1500, "ns")]
        {
            assert_eq!(DecimalMark('.').read("1.50", unit), (json!(value), base.into()));
        }
    }
}
