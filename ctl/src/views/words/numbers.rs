//! Formats percentages, sizes and metric values for a report.

use rangeshim_analysis::series::SizeRange;
use serde_json::Value;

use crate::base::output::significant;

/// `part_ns` as a percentage of `whole_ns`, as `68%`. A share under 1% keeps one decimal.
pub fn percent(part_ns: u64, whole_ns: u64) -> String {
    share(part_ns as f64 / whole_ns.max(1) as f64)
}

/// A share from 0 to 1 as a percentage, in the manner of [`percent`].
pub fn share(share: f64) -> String {
    let percent = 100.0 * share;
    let decimals = if 0.0 < percent && percent < 1.0 { 1 } else { 0 };
    format!("{percent:.decimals$}%")
}

/// The name of a site or a kernel on one line, and cut short if it is long.
pub fn shortened(text: &str) -> String {
    const LONGEST_NAME: usize = 70;
    let text = text.replace('\n', " ");
    text.char_indices().nth(LONGEST_NAME).map_or(text.clone(), |(at, _)| format!("{}…", &text[..at]))
}

/// A call's size in bytes as exact text. If the size varies, it is the least and the greatest, rounded, as
/// `1.50MiB..3.20MiB`.
pub fn sizes(sizes: SizeRange) -> Option<String> {
    let rounded = |bytes| indicatif::HumanBytes(bytes).to_string().replace(' ', "");
    match sizes.varies() {
        true => Some(format!("{}..{}", rounded(sizes.least?), rounded(sizes.greatest?))),
        false => sizes.median.map(rangeshim_protocol::size::format),
    }
}

/// A metric's value for CSV: with all its digits, and without quotes.
pub fn bare(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A metric's value for a table: with thousands separators, and with fewer decimals the larger it is.
pub fn readable(value: &Value) -> String {
    let Some(number) = value.as_f64() else { return if value.is_null() { "n/a".into() } else { bare(value) } };
    let mut text = match number.abs() {
        _ if !value.is_f64() => bare(value),
        1000.0.. => format!("{number:.0}"),
        1.0.. => format!("{number:.2}"),
        _ => significant(number),
    };
    // Put a comma before each third digit from the end of the whole part. Going from right to left keeps the remaining
    // positions valid.
    let whole_digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    for at in (1..whole_digits).rev().filter(|at| (whole_digits - at) % 3 == 0) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn numbers_are_grouped_and_text_is_not() {
        let values = json!([0, 999, 1000, 1234567.25, 0.020855479665947262, "12345", null]);
        let shown = Vec::from_iter(values.as_array().unwrap().iter().map(super::readable));
        assert_eq!(shown, ["0", "999", "1,000", "1,234,567", "0.0209", "12345", "n/a"]);
    }
}
