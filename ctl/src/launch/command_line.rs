//! Finds the program and the options in a job's command line.

use std::ffi::OsString;

use crate::base::secrets;

/// Programs that run the rest of their line.
const WRAPPERS: [&str; 11] =
    ["env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf", "sudo", "taskset", "time", "timeout"];

/// The place of the program that a job's line comes down to.
pub fn program_in(job: &[String]) -> usize {
    let mut at = 0;
    while job.get(at).is_some_and(|word| WRAPPERS.contains(&base_name(word))) {
        at += 1;
        let is_own = |at: usize| {
            let is_value =
                ["-u", "-C", "-s", "-n", "--signal", "--unset", "--chdir", "--user"].contains(&job[at - 1].as_str());
            is_value || job[at].contains('=') || job[at].starts_with(|c: char| c == '-' || c.is_ascii_digit())
        };
        at = (at..job.len()).find(|at| !is_own(*at)).unwrap_or(job.len());
    }
    at.min(job.len().saturating_sub(1))
}

pub fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The value of the first option with one of these names, in either spelling: `--name value` or `--name=value`.
pub fn value_of<'a>(words: &'a [impl AsRef<str>], names: &[&str]) -> Option<&'a str> {
    let mut parts = words.iter().flat_map(|word| word.as_ref().splitn(2, '='));
    parts.find(|part| names.contains(part)).and(parts.next())
}

/// A job's words with their secrets masked, for a line of advice, and the same as text, for finding its parts.
pub fn masked_words(job: &[OsString]) -> (Vec<Vec<u8>>, Vec<String>) {
    let masked = secrets::mask(&Vec::from_iter(job.iter().map(|word| word.as_encoded_bytes())));
    let texts = masked.iter().map(|word| String::from_utf8_lossy(word).into()).collect();
    (masked, texts)
}
