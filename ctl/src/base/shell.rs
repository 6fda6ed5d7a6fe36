//! Formats a program's arguments as a shell command line that the user can paste.

use std::fmt::Write;
use std::path::Path;

/// Quotes one word for a shell, so that the shell reads back every byte. Control characters, which a terminal would act
/// on, and bytes that are not UTF-8 are written as escapes.
pub fn quote(word: &[u8]) -> String {
    match str::from_utf8(word).ok().filter(|text| !text.contains(char::is_control)) {
        // shlex fails only on a zero byte, which is a control character and so cannot be in `text`.
        Some(text) => shlex::try_quote(text).unwrap_or_default().into(),
        None => with_escapes(word),
    }
}

/// Quotes a word in the `$'…'` form of bash, zsh and POSIX.1-2024, in which any byte can be written as an escape.
fn with_escapes(word: &[u8]) -> String {
    let mut quoted = String::from("$'");
    for &byte in word {
        match byte {
            b'\t' => quoted += "\\t",
            b'\n' => quoted += "\\n",
            b'\r' => quoted += "\\r",
            // Printable ASCII is kept, except `'`, `\` and `!`. An interactive shell may take `!` for a history
            // expansion.
            b' '..=b'~' if !b"'\\!".contains(&byte) => quoted.push(byte.into()),
            // An octal escape always gets three digits, so that a digit that follows is not read as part of the escape.
            _ => _ = write!(quoted, "\\{byte:03o}"),
        }
    }
    quoted + "'"
}

/// Joins `words` into a shell line, and quotes those that need it.
pub fn line(words: &[impl AsRef<[u8]>]) -> String {
    Vec::from_iter(words.iter().map(|word| quote_if_needed(word.as_ref()))).join(" ")
}

/// A path as one word of a shell line, quoted if it needs that.
pub fn path(path: &Path) -> String {
    quote_if_needed(path.as_os_str().as_encoded_bytes())
}

/// Quotes a word for a shell, unless it is one like `op=send,skip=2`, which is correct without quotes and easier to
/// read.
fn quote_if_needed(word: &[u8]) -> String {
    let is_harmless = |c: char| c.is_alphanumeric() || "-_=,./:+@%".contains(c);
    match str::from_utf8(word) {
        Ok(text) if !text.is_empty() && text.chars().all(is_harmless) => text.into(),
        _ => quote(word),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn bash_reads_every_byte_back_and_the_line_has_no_control_character() {
        let with_a_digit_after = (1..=u8::MAX).map(|byte| vec![byte, b'7']);
        let others = ["", "é\t'\\\"$HOME!", "\u{9b}", "a b", "~", "*", "{a,b}"].map(|word| word.as_bytes().to_vec());
        let words = Vec::from_iter(with_a_digit_after.chain(others));
        let line = line(&words);
        assert!(!line.contains(char::is_control));
        let printed = Command::new("bash").args(["-c", &format!("printf '%s\\0' {line}")]).output().unwrap().stdout;
        assert_eq!(printed, [words.join(&0), vec![0]].concat());
    }
}
