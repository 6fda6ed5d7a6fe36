//! Tells from the name of a variable, a flag or a setting whether its value is a secret.
//!
//! A name is split into words, so `--hubToken` and `HUB_TOKEN` are alike. Its last word says most. `token` and `key` also
//! have harmless meanings in machine learning, so for those the word before and the value count too.

/// A name whose last word ends in one of these is a secret's, as `PGPASSWORD` is.
const SECRET_ENDINGS: &str = "token secret password passwd passphrase apikey accesskey secretkey credential credentials \
                              auth authorization cookie signature";
/// Words that make a name a secret's wherever they stand in it, if its value looks like a key.
const SECRET_WORDS: &str = "token secret password apikey key keys pass pat pwd";
/// Words before `key` that make it a secret, whatever its value.
const SECRET_KEYS: &str = "api access secret private auth license account subscription master encryption signing wandb";
/// Words before `token` that make it a language model's.
const MODEL_TOKENS: &str = "audio bos cls end eod eos eot first image initializer last mask next pad per placeholder \
                            sep special start stop unk video";
/// First words of a switch, which has no value.
const SWITCHES: &str = "no disable enable skip";
/// Values that are a switch's, or that only say what kind of secret follows.
const NO_SECRETS: &str = "true false yes no on off none null 0 1 bearer basic";

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

/// Whether `value` is one run of letters and digits that is unlikely to be a word, a number or a file's name.
pub fn looks_like_a_key(value: &[u8]) -> bool {
    let count = |is_kind: fn(&u8) -> bool| value.iter().filter(|byte| is_kind(byte)).count();
    let has_only_key_characters = value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-+/=".contains(byte));
    let longest_run = value.split(|byte| !byte.is_ascii_alphanumeric()).map(<[u8]>::len).max().unwrap_or(0);
    has_only_key_characters
        && !value.starts_with(b"/")
        && longest_run >= 12
        && count(u8::is_ascii_digit) >= 3
        && count(u8::is_ascii_alphabetic) != 0
}

/// Whether `value` is a count of a model's tokens, the number of one, or one such as `<think>`.
fn is_about_a_models_token(value: &str) -> bool {
    (value.len() < 10 && value.parse::<f64>().is_ok()) || (value.starts_with(['<', '[']) && value.ends_with(['>', ']']))
}

/// In lower case.
fn words_of(name: &[u8]) -> Vec<String> {
    let words = name.chunk_by(|one, next| {
        one.is_ascii_alphabetic()
            && next.is_ascii_alphabetic()
            && !(one.is_ascii_lowercase() && next.is_ascii_uppercase())
    });
    let words = words.filter(|word| word[0].is_ascii_alphabetic());
    words.map(|word| String::from_utf8_lossy(word).to_ascii_lowercase()).collect()
}

pub fn is_secret(name: &[u8], value: &[u8]) -> bool {
    let (words, text) = (words_of(name), String::from_utf8_lossy(value));
    if value.is_empty() || is_among(&text, NO_SECRETS) || words.first().is_some_and(|first| is_among(first, SWITCHES)) {
        return false;
    }
    let from_end = |place: usize| words.iter().rev().nth(place).map_or("", String::as_str);
    let has_secret_ending = match (from_end(1), from_end(0)) {
        (before, "key" | "keys") => is_among(before, SECRET_KEYS),
        (before, "token") => !is_among(before, MODEL_TOKENS) && !is_about_a_models_token(&text),
        (before, "pass" | "pwd") => is_among(before, "db mysql redis smtp user admin"),
        (_, last) => SECRET_ENDINGS.split(' ').any(|ending| last.ends_with(ending)),
    };
    has_secret_ending || (looks_like_a_key(value) && words.iter().any(|word| is_among(word, SECRET_WORDS)))
}
