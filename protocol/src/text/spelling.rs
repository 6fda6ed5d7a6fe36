//! Normalises the names and numbers that users type, and suggests what they may have meant by a misspelt name.

/// The error for a user's input that could not be parsed. The message names the faulty part and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);

/// Returns `text` in lower case and without separators, so that `All_Reduce` and `all-reduce` compare equal.
pub fn squash(text: &str) -> String {
    trim(text).chars().filter(|c| !matches!(c, '_' | '-' | ' ')).flat_map(char::to_lowercase).collect()
}

/// Trims white space from both ends of `text`, and also the byte order mark that Windows editors put at a file's start.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Makes text from a job safe to print on a terminal, by replacing every control character except the line feed.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// Returns the candidate that is the fewest edits away from `word`. Returns `None` if even that needs more than half of
/// the word changed, and so is unlikely to be what was meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = squash(word);
    let most_edits = (word.chars().count() / 2).max(1);
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&word, &squash(candidate)), candidate))
        .filter(|(distance, _)| *distance <= most_edits)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// Returns a hint for the unknown name `word`: "did you mean …?" if one of `valid` is near it, and otherwise the whole
/// list.
pub fn suggest(word: &str, valid: &[&str]) -> String {
    match nearest(word, valid.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("expected one of {}", valid.join(", ")),
    }
}

/// Parses a whole number of 0 or more, with `_` allowed between its digits.
pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    let text = trim(text);
    let digits = text.replace('_', "");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("`{text}` is not a whole number of 0 or more"));
    }
    digits.parse().map_err(|_| format!("`{text}` is too large"))
}

/// Formats `count` with the singular or the plural noun, as in `1 channel` or `2 channels`.
pub fn counted(count: u64, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}
