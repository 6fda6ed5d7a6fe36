//! Parses the sizes in bytes that users type, and formats sizes so that they can be typed again.

use crate::text::spelling;

/// Each unit of size that may follow a number, with its bytes. `K`, `M`, `G` and `T` alone are powers of two.
const UNITS: [(&str, u64); 13] = [
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("K", 1 << 10),
    ("M", 1 << 20),
    ("G", 1 << 30),
    ("T", 1 << 40),
    ("KB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

/// The entries of [`UNITS`] in which sizes are printed: `KiB` to `TiB`.
const PRINTED_UNITS: std::ops::Range<usize> = 1..5;

/// Parses a size such as `4096`, `64KiB` or `0.5MiB`. Returns its bytes rounded down, and then rounded up. The two
/// differ only if the size is no whole number of bytes: `0.1KiB` gives 102 and 103.
pub(crate) fn parse(text: &str) -> Result<(u64, u64), String> {
    let text = spelling::trim(text);
    let unit_start = text.find(|c: char| !matches!(c, '0'..='9' | '_' | '.')).unwrap_or(text.len());
    let number = text[..unit_start].replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let has_digits = !whole.is_empty() || !fraction.is_empty();
    if !has_digits || fraction.contains('.') {
        return Err(format!("`{text}` is not a size; write it like 4096, 64KiB or 0.5MiB"));
    }
    let unit_bytes = bytes_in_unit(text[unit_start..].trim())?;
    floor_and_ceiling(whole, fraction, unit_bytes).ok_or_else(|| format!("`{text}` is too large"))
}

/// Returns the bytes in a `unit` such as `KiB`, in upper or lower case. An empty unit means bytes, and the error for an
/// unknown one suggests a valid unit.
fn bytes_in_unit(unit: &str) -> Result<u64, String> {
    match UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)) {
        Some((_, bytes)) => Ok(*bytes),
        None if matches!(unit.to_lowercase().as_str(), "" | "byte" | "bytes") => Ok(1),
        None => {
            let hint = spelling::suggest(unit, &UNITS.map(|(name, _)| name));
            Err(format!("`{unit}` is not a unit of size; {hint}"))
        }
    }
}

/// Multiplies the decimal number with the digits `whole.fraction` by `unit_bytes`, and rounds the product down and up.
/// It uses integers, so that large sizes stay exact. Returns `None` on overflow.
fn floor_and_ceiling(whole: &str, fraction: &str, unit_bytes: u64) -> Option<(u64, u64)> {
    let without_point: u128 = format!("{whole}{fraction}").parse().ok()?;
    let numerator = without_point.checked_mul(unit_bytes.into())?;
    let denominator = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let floor = (numerator / denominator).try_into().ok()?;
    let ceiling = numerator.div_ceil(denominator).try_into().ok()?;
    Some((floor, ceiling))
}

/// Formats a size in the largest unit that gives it exactly, so that it can be pasted into a selector's `size=`. So
/// 2048 is `2KiB`, and 2049 is `2049B`.
pub fn format(bytes: u64) -> String {
    let mut largest_first = UNITS[PRINTED_UNITS].iter().rev();
    match largest_first.find(|(_, unit_bytes)| bytes != 0 && bytes.is_multiple_of(*unit_bytes)) {
        Some((unit, unit_bytes)) => format!("{}{unit}", bytes / unit_bytes),
        None => format!("{bytes}B"),
    }
}
