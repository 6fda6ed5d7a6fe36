//! ncu's numbers, in any locale and with any scaled unit, as plain numbers in base units.

use serde_json::{Number, Value};

/// What stands before a number's decimals in one file.
#[derive(Clone, Copy, PartialEq)]
pub struct DecimalMark(char);

const SPACES: [char; 4] = [' ', '\u{a0}', '\u{202f}', '\''];

impl DecimalMark {
    /// `1.744` alone could be either, so the whole file decides.
    pub fn of<'a>(mut cells: impl Iterator<Item = &'a str>) -> DecimalMark {
        let (point, comma) = (DecimalMark('.'), DecimalMark(','));
        if cells.any(|cell| comma.number(cell).is_some() && point.number(cell).is_none()) { comma } else { point }
    }

    /// A separator is dropped only where it can be nothing but one of thousands.
    fn number(self, text: &str) -> Option<Number> {
        let (whole, decimals) = text.split_once(self.0).map_or((text, None), |(whole, rest)| (whole, Some(rest)));
        let groups: Vec<_> = whole.split(|c| matches!(c, '.' | ',') || SPACES.contains(&c)).collect();
        let grouped = groups[1..].iter().all(|group| group.len() == 3)
            && (groups.len() == 1 || groups[0].trim_start_matches('-').len() <= 3);
        (groups.concat() + &decimals.map(|decimals| format!(".{decimals}")).unwrap_or_default())
            .parse()
            .ok()
            .filter(|_| grouped)
    }

    /// A cell and its unit. What is no number stays text, rather than become a wrong one.
    pub fn read(self, text: &str, unit: &str) -> (Value, String) {
        let (factor, base) = unscaled(unit);
        match (self.number(text), factor) {
            (Some(number), 1) => (number.into(), base),
            (Some(number), _) => (number.as_f64().map(|value| (value * factor as f64).round() as i64).into(), base),
            _ if matches!(text, "" | "n/a" | "nan" | "no data") => (Value::Null, base),
            _ => (text.into(), unit.into()),
        }
    }
}

/// ncu's prefixes are powers of 1000.
fn unscaled(unit: &str) -> (u64, String) {
    let times = [(["ns", "nsecond"], 0), (["us", "usecond"], 1), (["ms", "msecond"], 2), (["s", "second"], 3)];
    if let Some((_, power)) = times.iter().find(|(names, _)| names.contains(&unit)) {
        return (1000u64.pow(*power), "ns".into());
    }
    let scaled = "KMGT".chars().zip(1..).find_map(|(prefix, power)| {
        let base = unit.strip_prefix(prefix).filter(|base| base.starts_with("byte") || *base == "hz")?;
        Some((1000u64.pow(power), base.into()))
    });
    scaled.unwrap_or((1, unit.into()))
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
