//! Byte sizes, as typed and as printed.

use crate::text::spelling;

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

/// The whole numbers of bytes at or below, and at or above, a size. They differ for `0.1KiB`.
pub(crate) fn parse(text: &str) -> Result<(u64, u64), String> {
    let text = spelling::trim(text);
    let split = text.find(|c: char| !matches!(c, '0'..='9' | '_' | '.')).unwrap_or(text.len());
    let (number, unit) = (text[..split].replace('_', ""), text[split..].trim());
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(format!("`{text}` is not a size; write it like 4096, 64KiB or 0.5MiB"));
    }
    let scale = match UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)) {
        Some((_, scale)) => *scale,
        None if matches!(unit.to_lowercase().as_str(), "" | "byte" | "bytes") => 1,
        None => {
            let hint = spelling::suggest(unit, &UNITS.map(|(name, _)| name));
            return Err(format!("`{unit}` is not a unit of size; {hint}"));
        }
    };
    let bounds = || {
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale.into())?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        Some(((scaled / divisor).try_into().ok()?, scaled.div_ceil(divisor).try_into().ok()?))
    };
    bounds().ok_or_else(|| format!("`{text}` is too large"))
}

/// The shortest form that is exact, so that a printed size can be pasted into `size=`.
pub fn format(bytes: u64) -> String {
    let exact = UNITS[1..5].iter().rev().find(|(_, scale)| bytes != 0 && bytes.is_multiple_of(*scale));
    match exact {
        Some((unit, scale)) => format!("{}{unit}", bytes / scale),
        None => format!("{bytes}B"),
    }
}
