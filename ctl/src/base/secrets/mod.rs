//! Masks the tokens, keys and passwords on a job's command line, in whatever is stored or printed to be passed on.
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

use regex::bytes::Regex;

use self::names::is_secret;

pub const MASK: &str = "***";

/// A name with what stands between it and its value. The groups are the name of a setting, and that of a flag.
static NAME: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"([A-Za-z_][\w.-]*)(?:\\?["'] *)?(?:=|: *)|(?:^|\s)--([\w.-]+)(?:\s|\\\n)+"#));
/// Secrets that need no name. In each alternative, the group is the secret.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"\b(hf_[A-Za-z0-9]{30,}|(?:sk-|glpat-|nvapi-|xox[abps]-|gh[opsur]_|github_pat_|wandb_v1_|AIza)[\w-]{20,})",
        r"|\b(A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)",
        r"|://[^/\s:@]*:([^/\s$][^/\s]*)@",
        r"|(?:\bBearer|(?i:authorization): *Basic) +([\w.~+/=-]+)",
        r"|://([A-Za-z0-9]{32,})@|[?&]sig=([\w%+/=-]+)",
        r"|\blogin +(?:--[\w-]+ +)*([0-9a-f]{40})\b",
        r"|(?:^|\s)(?:-u|--user) +[\w.@-]*[A-Za-z][\w.@-]*:([^\s$'\x22/][^\s'\x22]*)",
    ))
});
/// The next setting in a list, such as that of Slurm's `--export`.
static NEXT_IN_LIST: LazyLock<Regex> = LazyLock::new(|| regex(r",[A-Za-z_]\w*="));

/// A flag or a script, which shows that a word is a command line.
static LATER_ARGUMENT: LazyLock<Regex> = LazyLock::new(|| regex(r" --?[A-Za-z]|\.(?:py|sh)\b"));

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?-u){pattern}")).expect("the patterns are constant, and the tests compile each")
}

/// Where a value ends that begins at `start` inside a longer text, such as a shell script, a URL or JSON.
fn value_inside(text: &[u8], start: usize) -> Range<usize> {
    let length_before = |from: usize, ends: &[u8]| text[from..].iter().take_while(|byte| !ends.contains(byte)).count();
    let (start, ends): (usize, &[u8]) = match text[start..] {
        [b'"', ..] => (start + 1, b"\""),
        [b'\'', ..] => (start + 1, b"'"),
        [b'\\', b'"', ..] => (start + 2, b"\\"),
        _ => (start, b" \t\n\"'&;|,)}"),
    };
    // A reference to a variable or a command gives nothing away.
    let is_reference = matches!(text.get(start), Some(b'$' | b'`')) && ends != b"'";
    start..start + if is_reference { 0 } else { length_before(start, ends) }
}

/// Where the value ends of a word that is one setting, such as `NAME=value`. That is at its end, whatever characters it has,
/// unless a list or a command line goes on there.
fn value_of_word(word: &[u8], start: usize) -> Range<usize> {
    match word[start..].contains(&b' ') && LATER_ARGUMENT.is_match(&word[start..]) {
        true => value_inside(word, start),
        false => start..NEXT_IN_LIST.find_at(word, start).map_or(word.len(), |next| next.start()),
    }
}

/// Whether all of `word` is a secret, going by the words `before` it.
fn is_value_of_secret_flag(word: &[u8], before: &[&[u8]]) -> bool {
    let is_flag = |word: &[u8]| word.starts_with(b"-") && !word.iter().any(|byte| b"= ".contains(byte));
    let Some(place) = before.iter().rposition(|word| is_flag(word)) else { return false };
    // A flag can take several keys, and can also be followed by a script or a model's name.
    let is_its_value =
        place + 1 == before.len() || before[place + 1..].iter().chain([&word]).all(|it| names::looks_like_a_key(it));
    is_its_value && !is_flag(word) && is_secret(before[place], word)
}

/// Where the secrets of one word are, in order. `before` has the words before it.
fn secrets_in(word: &[u8], before: &[&[u8]]) -> Vec<Range<usize>> {
    if is_value_of_secret_flag(word, before) {
        return Vec::from_iter(Some(0..word.len()));
    }
    let previous = before.last().copied().unwrap_or_default();
    let is_script = matches!(previous, [b'-', .., b'c'] if previous[1] != b'-');
    let named = NAME.captures_iter(word).filter_map(|found| {
        let (name, start) = (found.get(1).or(found.get(2))?, found.get(0)?.end());
        let is_one_setting =
            !is_script && found.get(1).is_some() && word[..name.start()].iter().all(|byte| b"-+".contains(byte));
        let value = if is_one_setting { value_of_word(word, start) } else { value_inside(word, start) };
        (!word[value.clone()].starts_with(b"--") && is_secret(name.as_bytes(), &word[value.clone()])).then_some(value)
    });
    // A shape can begin in the word before, as in `wandb login KEY`.
    let (both, offset) = ([previous, b" ", word].concat(), previous.len() + 1);
    let shaped = SHAPE.captures_iter(&both).filter_map(|found| {
        let secret = found.iter().skip(1).flatten().next()?;
        Some(secret.start().checked_sub(offset)?..secret.end() - offset)
    });
    let mut all = Vec::from_iter(named.chain(shaped));
    all.sort_by_key(|secret| secret.start);
    all.dedup_by(|later, earlier| {
        let overlaps = later.start < earlier.end;
        if overlaps {
            earlier.end = earlier.end.max(later.end);
        }
        overlaps
    });
    all
}

/// Each word of a command line, with the places of its secrets.
fn with_secrets(words: &[impl AsRef<[u8]>]) -> impl Iterator<Item = (&[u8], Vec<Range<usize>>)> {
    /// A flag is not taken to have more values than this.
    const LOOK_BACK: usize = 16;
    let words = Vec::from_iter(words.iter().map(AsRef::as_ref));
    (0..words.len()).map(move |at| (words[at], secrets_in(words[at], &words[at.saturating_sub(LOOK_BACK)..at])))
}

/// A command line with [`MASK`] in the place of each secret.
pub fn mask(words: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    let masked = with_secrets(words).map(|(word, secrets)| {
        let mut word = word.to_vec();
        for secret in secrets.into_iter().rev() {
            word.splice(secret, MASK.bytes());
        }
        word
    });
    masked.collect()
}

/// The secrets on this process's own command line, which ends with the job's.
static OWN: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let words = Vec::from_iter(std::env::args_os().map(OsStringExt::into_vec));
    with_secrets(&words).flat_map(|(word, secrets)| secrets.into_iter().map(|secret| word[secret].to_vec())).collect()
});

pub fn are_on_own_command_line() -> bool {
    !OWN.is_empty()
}

/// Masks this command line's secrets in a text that may repeat them, such as what the job prints.
pub fn mask_own(text: &[u8]) -> Vec<u8> {
    /// A shorter secret would be found inside ordinary words and numbers.
    const SHORTEST: usize = 4;
    let mut text = text.to_vec();
    for secret in OWN.iter().filter(|secret| secret.len() >= SHORTEST) {
        for start in Vec::from_iter(memchr::memmem::rfind_iter(&text, secret)) {
            text.splice(start..start + secret.len(), MASK.bytes());
        }
    }
    text
}

/// How many bytes at the end of `text` may be the start of one of this command line's secrets.
pub fn unfinished_at_end(text: &[u8]) -> usize {
    let starts = OWN.iter().flat_map(|secret| (1..secret.len()).map(|length| &secret[..length]));
    starts.filter(|start| text.ends_with(start)).map(<[u8]>::len).max().unwrap_or(0)
}

/// [`mask_own`] for a message.
pub fn mask_own_in(message: &str) -> String {
    String::from_utf8_lossy(&mask_own(message.as_bytes())).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `line` has `|` between its words.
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
