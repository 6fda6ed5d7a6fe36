//! Masks the tokens, keys and passwords of a job's command line in the files and messages that a user may share.
//!
//! A secret is known by its name, or by its shape:
//!
//! ```text
//! HF_TOKEN=abc    --api-key abc    wandb.password=abc    bash -c 'MY_SECRET="a b" run'    {"api_key": "abc"}
//! hf_… sk-… ghp_… AKIA…            https://user:abc@host            Bearer abc
//! ```
//!
//! Only the secret itself is replaced, so the rest of the line can still be read and pasted.

mod names;

use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use self::names::is_secret;

/// The text that is shown in the place of a secret.
pub const MASK: &str = "***";

/// Matches a name in a command line, and what separates the name from its value. Capture group 1 is the name of a
/// setting, as in `NAME=` or `"name": `. Group 2 is the name of a flag whose value follows after white space, as in
/// `--name `.
static NAME_BEFORE_VALUE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"([A-Za-z_][\w.-]*)(?:\\?["'] *)?(?:=|: *)|(?:^|\s)--([\w.-]+)(?:\s|\\\n)+"#));
/// Matches the secrets that are known by their shape, whatever their name. Each alternative has one capture group,
/// which is the secret.
static SECRET_SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        // Tokens with the prefix of their issuer, such as Hugging Face or GitHub.
        r"\b(hf_[A-Za-z0-9]{30,}|(?:sk-|glpat-|nvapi-|xox[abps]-|gh[opsur]_|github_pat_|wandb_v1_|AIza)[\w-]{20,})",
        // An AWS access key, or a JSON Web Token.
        r"|\b(A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)",
        // The password in `scheme://user:password@host`.
        r"|://[^/\s:@]*:([^/\s$][^/\s]*)@",
        // The credentials of an HTTP `Authorization` header.
        r"|(?:\bBearer|(?i:authorization): *Basic) +([\w.~+/=-]+)",
        // The token in `scheme://token@host`, or the signature of a signed URL.
        r"|://([A-Za-z0-9]{32,})@|[?&]sig=([\w%+/=-]+)",
        // The key in `wandb login KEY`.
        r"|\blogin +(?:--[\w-]+ +)*([0-9a-f]{40})\b",
        // The password in `curl -u user:password`.
        r"|(?:^|\s)(?:-u|--user) +[\w.@-]*[A-Za-z][\w.@-]*:([^\s$'\x22/][^\s'\x22]*)",
    ))
});
/// Matches the start of the next setting in a list like `A=1,B=2`, which Slurm's `--export` takes.
static NEXT_IN_LIST: LazyLock<Regex> = LazyLock::new(|| regex(r",[A-Za-z_]\w*="));

/// Matches a flag or a script's name inside one argument, which shows that this argument holds a whole command line.
static LATER_ARGUMENT: LazyLock<Regex> = LazyLock::new(|| regex(r" --?[A-Za-z]|\.(?:py|sh)\b"));

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?-u){pattern}")).expect("the patterns are constant, and the tests compile each")
}

/// Returns the byte range of the value that begins at `start` inside a longer text, such as a shell script, a URL or
/// JSON. A quoted value runs to its closing quote, and the range leaves the quotes out. An unquoted one ends at white
/// space or a delimiter like `&`. The range is empty for a value like `$TOKEN`, which a shell would expand and which so
/// reveals no secret, unless it is in single quotes.
fn value_inside_text(text: &[u8], start: usize) -> Range<usize> {
    let (start, terminators): (usize, &[u8]) = match text[start..] {
        [b'"', ..] => (start + 1, b"\""),
        [b'\'', ..] => (start + 1, b"'"),
        // A value in escaped quotes, as in JSON inside a quoted shell string, ends at the backslash of the closing
        // `\"`.
        [b'\\', b'"', ..] => (start + 2, b"\\"),
        _ => (start, b" \t\n\"'&;|,)}"),
    };
    let is_single_quoted = terminators == b"'";
    let is_expanded_by_shell = matches!(text.get(start), Some(b'$' | b'`')) && !is_single_quoted;
    if is_expanded_by_shell {
        return start..start;
    }
    let length = text[start..].iter().take_while(|byte| !terminators.contains(byte)).count();
    start..start + length
}

/// Returns the byte range of the value that begins at `start` in a command-line `word` of the form `NAME=value`. The
/// value runs to the word's end, whatever characters it has, unless the word goes on as a list (`A=1,B=2`) or as a
/// command line (`A=1 python train.py`).
fn value_of_setting(word: &[u8], start: usize) -> Range<usize> {
    let rest = &word[start..];
    // A word like `TOKEN=abc python train.py` is a whole command line, so its value must not run to the word's end. We
    // recognise one by a space and a flag or a script's name (`LATER_ARGUMENT`) after the `=`.
    if rest.contains(&b' ') && LATER_ARGUMENT.is_match(rest) {
        return value_inside_text(word, start);
    }
    let end = NEXT_IN_LIST.find_at(word, start).map_or(word.len(), |next_setting| next_setting.start());
    start..end
}

/// Whether `word` is the value of a flag that takes a secret, as `abc` is in `--api-key abc`. `earlier_words` are the
/// words before it on the command line.
fn is_value_of_secret_flag(word: &[u8], earlier_words: &[&[u8]]) -> bool {
    let is_flag = |word: &[u8]| word.starts_with(b"-") && !word.iter().any(|byte| b"= ".contains(byte));
    let Some(flag_at) = earlier_words.iter().rposition(|word| is_flag(word)) else { return false };
    // `--api-key` may be followed by several keys, or by one key and then a script or a model's name. So a word that is
    // not right after a flag is taken for its value only if that word and all those in between look like random keys.
    let words_between = &earlier_words[flag_at + 1..];
    let belongs_to_flag =
        words_between.is_empty() || words_between.iter().chain([&word]).all(|word| names::looks_like_a_key(word));
    belongs_to_flag && !is_flag(word) && is_secret(earlier_words[flag_at], word)
}

/// Returns the byte ranges of the secrets in one word of a command line, in order and without overlaps. `earlier_words`
/// are the words before it.
fn secrets_in(word: &[u8], earlier_words: &[&[u8]]) -> Vec<Range<usize>> {
    if is_value_of_secret_flag(word, earlier_words) {
        let whole_word = 0..word.len();
        return vec![whole_word];
    }
    let previous_word = earlier_words.last().copied().unwrap_or_default();
    let mut secrets = secrets_by_name(word, previous_word);
    secrets.extend(secrets_by_shape(word, previous_word));
    merge_overlapping(secrets)
}

/// Returns the byte ranges in `word`, one argument of a command line, of the values whose names mark them as secrets:
/// `abc` in `HF_TOKEN=abc`, or in `train --api-key abc`. `previous_word` is the argument before, and serves only to
/// tell whether `word` is a shell script.
fn secrets_by_name(word: &[u8], previous_word: &[u8]) -> Vec<Range<usize>> {
    // The word after short options that end in `c`, as in `bash -c` or `bash -lc`, is a shell script. A long option
    // like `--sync` does not count.
    let is_script = matches!(previous_word, [b'-', .., b'c'] if previous_word[1] != b'-');
    let secret_after = |found: Captures| {
        // `NAME_BEFORE_VALUE` captures the name of a setting (`NAME=` or `"name": `) as group 1, or that of a flag
        // (`--name `) as group 2. The whole match ends where the value begins.
        let setting_name = found.get(1);
        let name = setting_name.or(found.get(2))?;
        let value_start = found.get(0)?.end();
        // A flag's dashes, or the `+` of a Hydra override like `+wandb.key=abc`, may come before the name.
        let name_starts_the_word = word[..name.start()].iter().all(|byte| b"-+".contains(byte));
        // Find where the value after the name ends. In an argument that is a single setting, like `--token=a b`, the
        // value may hold spaces and punctuation. In a shell script or other longer text, those end an unquoted value.
        let range = match !is_script && setting_name.is_some() && name_starts_the_word {
            true => value_of_setting(word, value_start),
            false => value_inside_text(word, value_start),
        };
        let value = &word[range.clone()];
        // In `--token --verbose`, the first flag has no value.
        let is_next_flag = value.starts_with(b"--");
        (!is_next_flag && is_secret(name.as_bytes(), value)).then_some(range)
    };
    NAME_BEFORE_VALUE.captures_iter(word).filter_map(secret_after).collect()
}

/// Returns the byte ranges in `word` of the secrets that are known by their shape, such as `hf_…`. `previous_word` is
/// searched together with `word`, because the text that marks a secret can begin there, as in `wandb login KEY`.
fn secrets_by_shape(word: &[u8], previous_word: &[u8]) -> Vec<Range<usize>> {
    let both_words = [previous_word, b" ", word].concat();
    let word_start = previous_word.len() + 1;
    let range_in_word = |found: Captures| {
        // Each alternative of the pattern has one capture group, which is the secret. Group 0 is the whole match.
        let secret = found.iter().skip(1).flatten().next()?;
        // Turn the secret's offset in `both_words` (the previous argument and this one) into an offset in this
        // argument. A secret that starts in the previous argument gives `None`, and is found when that one is searched.
        let start = secret.start().checked_sub(word_start)?;
        Some(start..secret.end() - word_start)
    };
    SECRET_SHAPE.captures_iter(&both_words).filter_map(range_in_word).collect()
}

/// Sorts `ranges`, and joins those that overlap: `[4..9, 0..6, 12..14]` becomes `[0..9, 12..14]`.
fn merge_overlapping(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start < last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

/// Yields each word of a command line, with the byte ranges of the secrets in that word.
fn words_with_secrets(words: &[impl AsRef<[u8]>]) -> impl Iterator<Item = (&[u8], Vec<Range<usize>>)> {
    /// How many earlier words of the command line are searched for the flag whose value a word may be.
    const LOOK_BACK: usize = 16;
    let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
    (0..words.len()).map(move |at| {
        let earlier_words = &words[at.saturating_sub(LOOK_BACK)..at];
        (words[at], secrets_in(words[at], earlier_words))
    })
}

/// Returns the `words` of a command line with [`MASK`] in the place of each secret.
pub fn mask(words: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    let masked = words_with_secrets(words).map(|(word, secrets)| {
        let mut word = word.to_vec();
        // A word's last secret is replaced first, so that the byte ranges of its earlier secrets stay right.
        for secret in secrets.into_iter().rev() {
            word.splice(secret, MASK.bytes());
        }
        word
    });
    masked.collect()
}

/// The secrets on the command line of this `rangeshim` process, which includes the job's command line.
static OWN_SECRETS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let words = Vec::from_iter(std::env::args_os().map(OsStringExt::into_vec));
    words_with_secrets(&words)
        .flat_map(|(word, secrets)| secrets.into_iter().map(|secret| word[secret].to_vec()))
        .collect()
});

/// Whether the command line of this `rangeshim` process, which includes the job's, holds a secret.
pub fn are_on_own_command_line() -> bool {
    !OWN_SECRETS.is_empty()
}

/// Returns `text` with [`MASK`] in the place of each of `OWN_SECRETS`, the secrets on this process's command line. This
/// is for a text that may repeat them, such as the job's output.
pub fn mask_own(text: &[u8]) -> Vec<u8> {
    /// A secret with fewer bytes than this is not masked, because it would be found inside ordinary words and numbers.
    const SHORTEST_SECRET: usize = 4;
    let mut text = text.to_vec();
    for secret in OWN_SECRETS.iter().filter(|secret| secret.len() >= SHORTEST_SECRET) {
        // The secret's occurrences are masked from last to first, so that replacing one does not move those that
        // remain.
        for start in Vec::from_iter(memchr::memmem::rfind_iter(&text, secret)) {
            text.splice(start..start + secret.len(), MASK.bytes());
        }
    }
    text
}

/// Returns how many bytes at the end of `text` may be the start of a secret from this process's command line. A caller
/// that masks output piece by piece holds those bytes back until the next piece has come.
pub fn unfinished_at_end(text: &[u8]) -> usize {
    let prefixes = OWN_SECRETS.iter().flat_map(|secret| (1..secret.len()).map(|length| &secret[..length]));
    prefixes.filter(|prefix| text.ends_with(prefix)).map(<[u8]>::len).max().unwrap_or(0)
}

/// Masks the secrets of this process's command line in a message.
pub fn mask_own_in(message: &str) -> String {
    String::from_utf8_lossy(&mask_own(message.as_bytes())).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Masks a command line that is written with `|` between its words.
    fn masked(line: &str) -> String {
        String::from_utf8(mask(&Vec::from_iter(line.split('|'))).join(&b'|')).unwrap()
    }

    #[test]
    fn a_secret_is_masked_wherever_its_name_stands() {
        for expected in [
            "env|HF_TOKEN=***|WANDB_API_KEY=***|AWS_SECRET_ACCESS_KEY=***|PGPASSWORD=***|A=1|train",
            "serve|--api-key|***|--hf_token=***|--hubToken|***|-password|***|--port|80",
            "train.py|wandb.api_key=***|+hub.token=***|lr=3",
            "srun|--export=ALL,HF_TOKEN=***,A=1|--export|HF_TOKEN=***,B=2",
            "bash|-lc|HF_TOKEN=*** python a.py --api-key *** --lr 3; export MY_SECRET=\"***\" && b --token='***'",
            r#"ray|--runtime-env-json|{"env_vars": {"HF_TOKEN": "***", "A": "1"}}"#,
            r#"sh|-c|ray --json "{\"api_key\": \"***\"}""#,
            "get|postgres://me:***@host/db|https://host/a?x=1&access_token=***&sig=***&y=2",
            "curl|-H|Authorization: ***|-H|X-Api-Key: ***",
            "sh|-c|curl -H 'Authorization: Bearer ***' host",
            "curl|-u|me:***|--privateKey|***|--credentials|***|--db-pass|***|MYSQL_PWD=***|HF_TOKEN_WRITE=***",
            r#"run|--config|{"api_key" : "***"}|CONNECTION=Name=a;AccountKey=***;Suffix=b|SECRET_KEY_BASE=***"#,
            "launch|--arguments|--api-key *** --lr 3|--entry|HF_TOKEN=*** python train.py|serve|--api-key|***|***|model",
        ] {
            assert_eq!(masked(&expected.replace(MASK, "s3cr3tV4lue9")), expected);
            assert_eq!(masked(expected), expected);
        }
        assert_eq!(masked("env|DB_PASSWORD=a b,c'd|--secret|$x y"), "env|DB_PASSWORD=***|--secret|***");
    }

    #[test]
    fn a_secret_is_masked_by_its_shape_under_any_name() {
        let random = "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7";
        for prefix in ["hf_", "sk-proj-", "ghp_", "nvapi-"] {
            assert_eq!(masked(&format!("login|{prefix}{random}|X={prefix}{random}")), "login|***|X=***");
        }
        assert_eq!(masked(&format!("MY_KEY={random}|--key|{random}")), "MY_KEY=***|--key|***");
        for expected in ["wandb|login|***", "sh|-c|wandb login --relogin *** && run", "git|clone|https://***@host/a"] {
            assert_eq!(masked(&expected.replace(MASK, &"0a".repeat(20))), expected);
        }
    }

    #[test]
    fn the_ordinary_settings_of_a_model_are_left_alone() {
        for line in [
            "--eos-token|</s>|--pad_token=<pad>|--max-tokens|512|--tokenizer|gpt2|--tokens-per-step=4096",
            "--json-key|text|--metric_key=eval_loss_at_step_1000|--key|name|--token-file|/run/token|--secret-dir=/a",
            "--use_auth_token|True|--add-token|--lr|3|--monkey|1|--author|me|HF_TOKEN=|hf_datasets_cache",
            "bash|-c|HF_TOKEN=$T run --api-key \"$(cat key)\" --add-token --lr 3",
            "--rdzv-endpoint|host:29500|https://host:80/a@b|--model|task-arithmetic-of-a-very-long-name",
            "--max_token|4096|--max-new-token|128|--ignore_token|-100|--think_token|<think>|--initializer_token|toy",
            "--no-auth|train.py|--use_auth_token|-m|--disable-token|run|--pass|forward|PWD=/home/me|-u|1000:1000",
            "--entry|HF_TOKEN=$T python train.py --lr 3|--token-dispatcher-type|alltoall|--token_file=token2024v1.txt",
        ] {
            assert_eq!(masked(line), line);
        }
    }

    proptest! {
        #[test]
        fn words_of_any_bytes_beside_a_secret_are_kept(other in proptest::collection::vec(128u8.., 0..20), secret in "[a-z]{8}") {
            let words = [other.clone(), [&other[..], b" A_TOKEN=", secret.as_bytes(), b" ", &other].concat()];
            prop_assert_eq!(mask(&words), [other.clone(), [&other[..], b" A_TOKEN=*** ", &other].concat()]);
        }
    }
}
