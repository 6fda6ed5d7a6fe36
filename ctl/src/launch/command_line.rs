//! Finds the program and the options in a job's command line.

use std::ffi::OsString;

use crate::base::secrets;

/// Programs that run the rest of their command line as another program.
const WRAPPERS: [&str; 11] =
    ["env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf", "sudo", "taskset", "time", "timeout"];

/// The options of `env`, `sudo`, `timeout` and the other [`WRAPPERS`] whose value is the next word.
const WRAPPER_OPTIONS_WITH_VALUE: [&str; 8] = ["-u", "-C", "-s", "-n", "--signal", "--unset", "--chdir", "--user"];

/// Returns the index of the program that a job really runs, past any wrappers and their arguments. In
/// `env A=1 timeout 60 srun app`, that is the index of `srun`. If there are only wrappers, the last index is returned.
pub fn program_in(job: &[String]) -> usize {
    // This tells whether the word at `at` is an argument of a wrapper program such as `env` or `timeout`, and not the
    // program that it runs. Such arguments are options and their values, settings like `A=1`, and numbers like the 60
    // of `timeout 60`.
    let is_wrapper_argument = |at: usize| {
        let word = &job[at];
        let is_option_value = WRAPPER_OPTIONS_WITH_VALUE.contains(&job[at - 1].as_str());
        let is_option_or_number = word.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        is_option_value || word.contains('=') || is_option_or_number
    };
    let mut at = 0;
    while job.get(at).is_some_and(|word| WRAPPERS.contains(&base_name(word))) {
        at += 1;
        while at < job.len() && is_wrapper_argument(at) {
            at += 1;
        }
    }
    at.min(job.len().saturating_sub(1))
}

/// The last component of a path: `srun` for `/usr/bin/srun`.
pub fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The value of the first option with one of these names, in either spelling: `--name value` or `--name=value`.
pub fn value_of<'a>(words: &'a [impl AsRef<str>], names: &[&str]) -> Option<&'a str> {
    let mut parts = words.iter().flat_map(|word| word.as_ref().splitn(2, '='));
    parts.find(|part| names.contains(part))?;
    parts.next()
}

/// A command line with its secrets masked, both as bytes and as text. A word has the same index in both forms.
pub struct MaskedWords {
    /// Each word's exact bytes, for printing a line that the user can paste.
    pub bytes: Vec<Vec<u8>>,
    /// Each word as text, for finding programs and options.
    pub texts: Vec<String>,
}

/// Masks the tokens, keys and passwords in the command line `job`, and returns its words as bytes and as text.
pub fn masked_words(job: &[OsString]) -> MaskedWords {
    let bytes = secrets::mask(&Vec::from_iter(job.iter().map(|word| word.as_encoded_bytes())));
    let texts = bytes.iter().map(|word| String::from_utf8_lossy(word).into()).collect();
    MaskedWords { bytes, texts }
}
