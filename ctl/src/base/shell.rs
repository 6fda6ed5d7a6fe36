//! Writes words as a shell line that the user can paste.

use std::fmt::Write;

/// One word for a shell, with every byte kept and none that a terminal would act on.
pub fn quote(word: &[u8]) -> String {
    match str::from_utf8(word).ok().filter(|text| !text.contains(char::is_control)) {
        // Only a zero byte cannot be quoted, and that is a control character.
        Some(text) => shlex::try_quote(text).unwrap_or_default().into(),
        None => with_escapes(word),
    }
}

/// The `$'…'` form of bash, zsh and POSIX.1-2024.
fn with_escapes(word: &[u8]) -> String {
    let mut quoted = String::from("$'");
    for &byte in word {
        match byte {
            b'\t' => quoted += "\\t",
            b'\n' => quoted += "\\n",
            b'\r' => quoted += "\\r",
            // An interactive shell may take `!` for a reference to its history.
            b' '..=b'~' if !b"'\\!".contains(&byte) => quoted.push(byte.into()),
            // Always three digits, so that a digit after the byte is not taken for a part of it.
            _ => _ = write!(quoted, "\\{byte:03o}"),
        }
    }
    quoted + "'"
}

/// Several words. One like `op=send,skip=2` is left unquoted: that is as right, and easier to read.
pub fn line(words: &[impl AsRef<[u8]>]) -> String {
    let is_plain =
        |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_=,./:+@%".contains(c));
    let shown = |word: &[u8]| str::from_utf8(word).ok().filter(is_plain).map_or_else(|| quote(word), String::from);
    Vec::from_iter(words.iter().map(|word| shown(word.as_ref()))).join(" ")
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
