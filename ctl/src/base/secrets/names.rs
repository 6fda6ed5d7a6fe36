//! Tells from the name of a variable, a flag or a setting whether its value is a secret.
//!
//! A name is split into words, so `--hubToken` and `HUB_TOKEN` are alike. The last word of a name matters most. `token`
//! and `key` also have harmless meanings in machine learning, so for a name that ends in either, the word before it and
//! the value count too.
//!
//! ```text
//! HF_TOKEN=abc              secret: the name ends in `token`
//! --eos-token=abc           no secret: `eos` makes it a language model's token
//! --api-key=abc             secret: `api` comes before `key`
//! --sort-key=abc            no secret
//! MY_KEY=a1B2c3D4e5F6g7     secret: the name has `key`, and the value looks random
//! ```

/// A setting holds a secret if the last word of its name ends in one of these, as `PGPASSWORD` does.
const SECRET_ENDINGS: &str = "token secret password passwd passphrase apikey accesskey secretkey credential credentials \
                              auth authorization cookie signature";
/// A setting holds a secret if its name has one of these words anywhere, and its value looks like a random key.
const SECRET_WORDS: &str = "token secret password apikey key keys pass pat pwd";
/// A setting whose name ends in one of these words and then `key`, like `API_KEY`, holds a secret whatever its value.
const SECRET_KEYS: &str = "api access secret private auth license account subscription master encryption signing wandb";
/// A setting whose name ends in one of these words and then `pass` or `pwd`, like `MYSQL_PWD`, holds a password.
const PASSWORD_OWNERS: &str = "db mysql redis smtp user admin";
/// A setting whose name ends in one of these words and then `token`, like `--eos-token`, holds a language model's
/// token, which is no secret.
const MODEL_TOKENS: &str = "audio bos cls end eod eos eot first image initializer last mask next pad per placeholder \
                            sep special start stop unk video";
/// A flag whose name starts with one of these words, like `--no-auth`, takes no value. So the next argument is not
/// masked.
const SWITCHES: &str = "no disable enable skip";
/// These values are never secrets: they turn something on or off, or only say what kind of secret follows.
const NO_SECRETS: &str = "true false yes no on off none null 0 1 bearer basic";

/// Whether `word` is in a `list` of words that are separated by spaces. Case is ignored.
fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

/// Whether `value` looks like a random key: it has a long run of letters and digits, and so is unlikely to be a word, a
/// number or a file's name.
pub fn looks_like_a_key(value: &[u8]) -> bool {
    const SHORTEST_RUN: usize = 12;
    const FEWEST_DIGITS: usize = 3;
    let has_only_key_characters = value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-+/=".contains(byte));
    let is_path = value.starts_with(b"/");
    let longest_run = value.split(|byte| !byte.is_ascii_alphanumeric()).map(<[u8]>::len).max().unwrap_or(0);
    let digits = value.iter().filter(|byte| byte.is_ascii_digit()).count();
    let has_letters = value.iter().any(u8::is_ascii_alphabetic);
    has_only_key_characters && !is_path && longest_run >= SHORTEST_RUN && digits >= FEWEST_DIGITS && has_letters
}

/// Whether `value` is about a language model's tokens: a count or an id like `4096`, or a special token like `<think>`.
fn is_about_a_models_token(value: &str) -> bool {
    /// A number with more characters than this is too large to be a language model's token count or token id, so it may
    /// be a secret.
    const LONGEST_NUMBER: usize = 9;
    let is_small_number = value.len() <= LONGEST_NUMBER && value.parse::<f64>().is_ok();
    let is_special_token = value.starts_with(['<', '[']) && value.ends_with(['>', ']']);
    is_small_number || is_special_token
}

/// Splits a name into its words, in lower case. Both `--hubToken` and `HUB_TOKEN` give `hub` and `token`.
fn words_of(name: &[u8]) -> Vec<String> {
    let are_in_one_word = |one: &u8, next: &u8| {
        let is_camel_case_boundary = one.is_ascii_lowercase() && next.is_ascii_uppercase();
        one.is_ascii_alphabetic() && next.is_ascii_alphabetic() && !is_camel_case_boundary
    };
    let words = name.chunk_by(are_in_one_word).filter(|word| word[0].is_ascii_alphabetic());
    words.map(|word| String::from_utf8_lossy(word).to_ascii_lowercase()).collect()
}

/// Whether `value` is a secret, given the `name` of the variable, flag or setting that holds it. It is one if the
/// name's last words say so, as in `--api-key`, or if the value looks random and any word of the name hints at a
/// secret.
pub fn is_secret(name: &[u8], value: &[u8]) -> bool {
    let words = words_of(name);
    let value_text = String::from_utf8_lossy(value);
    // These are never secrets: an empty value, one of `NO_SECRETS` like `true` and `none`, and whatever follows a
    // switch like `--no-auth`, which takes no value.
    let is_switch = words.first().is_some_and(|first| is_among(first, SWITCHES));
    if value.is_empty() || is_among(&value_text, NO_SECRETS) || is_switch {
        return false;
    }
    let mut from_the_end = words.iter().rev().map(String::as_str);
    let last_word = from_the_end.next().unwrap_or("");
    let word_before = from_the_end.next().unwrap_or("");
    // Some last words are ambiguous, so the word before decides: `api_key`, `hf_token` and `db_pass` hold secrets, but
    // `sort_key`, `eos_token` and `forward_pass` do not. Nor does a `token` whose value is like `4096` or `<think>`.
    // Any other last word must have one of the `SECRET_ENDINGS`.
    let has_secret_ending = match last_word {
        "key" | "keys" => is_among(word_before, SECRET_KEYS),
        "token" => !is_among(word_before, MODEL_TOKENS) && !is_about_a_models_token(&value_text),
        "pass" | "pwd" => is_among(word_before, PASSWORD_OWNERS),
        _ => SECRET_ENDINGS.split(' ').any(|ending| last_word.ends_with(ending)),
    };
    // If the value looks random, a word like `key` or `token` anywhere in the name is enough.
    has_secret_ending || (looks_like_a_key(value) && words.iter().any(|word| is_among(word, SECRET_WORDS)))
}
