//! Reading what people type, and telling them what they may have meant.

/// Text that could not be read. The message names the faulty part and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

/// Lower case, without the separators that people put inside names.
pub fn squash(text: &str) -> String {
    trim(text).chars().filter(|c| !matches!(c, '_' | '-' | ' ')).flat_map(char::to_lowercase).collect()
}

/// Drops white space and the byte order mark that Windows editors put in front of a file.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Text that came from a job, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// The candidate that is fewest edits from `word`, unless all are too far to be what was meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = squash(word);
    let allowed = (word.chars().count() / 2).max(1);
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&word, &squash(candidate)), candidate))
        .filter(|(distance, _)| *distance <= allowed)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// "did you mean …?" if one of `valid` is near `word`, and otherwise the whole list.
pub fn suggest(word: &str, valid: &[&str]) -> String {
    match nearest(word, valid.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("expected one of {}", valid.join(", ")),
    }
}

/// A whole number, with `_` allowed between digits.
pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    let text = trim(text);
    let digits = text.replace('_', "");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("`{text}` is not a whole number of 0 or more"));
    }
    digits.parse().map_err(|_| format!("`{text}` is too large"))
}

/// `count` and the noun in the number that fits it.
pub fn counted(count: u64, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}
