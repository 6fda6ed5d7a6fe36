//! Refuses jobs that go through a launcher such as `srun`, `docker` or `ssh`. Such a job's processes are started by a
//! daemon, so neither a profiler nor `rangeshim` can reach them. The error shows the command line that would work:
//!
//! ```text
//! typed:     rangeshim ncu -- srun -N 2 --exclusive python train.py
//! advised:   srun -N 2 --exclusive rangeshim ncu -- python train.py
//! ```

use std::ffi::OsString;

use anyhow::{Result, bail};

use super::command_line::{MaskedWords, base_name, masked_words, program_in};
use crate::base::shell;

/// The options that take no value, for one launcher such as `srun`. We need them to tell where the launcher's options
/// end and the command that it runs begins.
struct NoValueOptions {
    /// The letters of the launcher's short options that take no value.
    letters: &'static str,
    /// The names of the launcher's long options that take no value, separated by spaces.
    long_names: &'static str,
}

/// The options of `srun` that take no value, including those of the pyxis plugin for containers.
const SRUN: NoValueOptions = NoValueOptions {
    letters: "EHIKOQVXZhklsuv",
    long_names: "container-entrypoint container-entrypoint-log container-mount-home container-readonly container-remap-root \
     container-writable contiguous disable-status exact exclusive external-launcher immediate kill-on-bad-exit label \
     multi-prog nice overcommit overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports \
     spread-job test-only unbuffered use-min-nodes verbose x11",
};
const DOCKER: NoValueOptions = NoValueOptions {
    letters: "Pdiqt",
    long_names: "detach init interactive privileged publish-all quiet read-only rm tty",
};
const SSH: NoValueOptions = NoValueOptions { letters: "46ACGKMNTVXYafgknqstvxy", long_names: "" };

/// A long option whose name ends in one of these words takes a value, even if that value looks like a program, as in
/// `--job-name python`.
const VALUE_OPTION_ENDINGS: &str = "bbf bcast conf container dir entrypoint epilog error export file image input mounts name output prolog save volume";

/// Whether a word of a command line is likelier to begin a command than to be an option's value.
fn is_program(word: &str) -> bool {
    let name = base_name(word);
    ["bash", "sh", "torchrun", "deepspeed", "accelerate"].contains(&name)
        || name.strip_prefix("python").is_some_and(|version| version.chars().all(|c| c == '.' || c.is_ascii_digit()))
        || word.starts_with("./")
        || name.ends_with(".py")
}

impl NoValueOptions {
    /// Skips a launcher's options, which begin at index `at` of `words`. Returns the index of the first word that is
    /// neither an option nor an option's value. In `srun -N 2 -lu --mpi=pmix python a.py`, that is the index of
    /// `python`.
    fn skip_options(&self, words: &[String], mut at: usize) -> usize {
        while let Some(word) = words.get(at) {
            if word == "--" {
                return at + 1;
            }
            let takes_next_word = if let Some(name) = word.strip_prefix("--") {
                words.get(at + 1).is_some_and(|next| self.long_option_takes(name, next))
            } else if let Some(letters) = word.strip_prefix('-') {
                self.short_options_take_next_word(letters)
            } else {
                break;
            };
            at += if takes_next_word { 2 } else { 1 };
        }
        at
    }

    /// Whether `next_word` is the value of the long option `--name` before it. It is not if the option has its value
    /// after a `=`, if the option is known to take none (`--no-…`, or one of `self.long_names`), or if `next_word` is
    /// an option.
    fn long_option_takes(&self, name: &str, next_word: &str) -> bool {
        let is_known_switch = name.starts_with("no-") || self.long_names.split(' ').any(|known| known == name);
        if name.contains('=') || is_known_switch || next_word.starts_with('-') {
            return false;
        }
        // An option that we do not know usually takes a value, but a cluster's Slurm plugins can add switches. So if
        // the next word looks like a program, as in `--unknown python`, it is not taken for a value, unless the
        // option's name ends in a word like `name` or `file`.
        VALUE_OPTION_ENDINGS.split(' ').any(|ending| name.ends_with(ending)) || !is_program(next_word)
    }

    /// Whether a word of short options, given without its dash, takes the next word as a value. With `srun`, `-N` and
    /// `-lN` do. `-lu` has only switches, and `-n8` and `-K1` hold their own values.
    fn short_options_take_next_word(&self, letters: &str) -> bool {
        let after_switches = letters.trim_start_matches(|letter| self.letters.contains(letter));
        matches!(after_switches.as_bytes(), [letter] if letter.is_ascii_alphabetic())
    }
}

/// Fails if `job` goes through a launcher such as `srun` or `ssh`, whose processes we cannot reach. The error shows the
/// command line that would work.
pub fn check(job: &[OsString]) -> Result<()> {
    let rangeshim_words: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
    let Some(advice) = advice(&rangeshim_words, job) else { return Ok(()) };
    let words = masked_words(job).texts;
    let launcher = &words[program_in(&words)];
    bail!("`{launcher}` starts the job's processes elsewhere, so rangeshim cannot reach them from here; {advice}")
}

/// Returns advice with a corrected command line, if `job` begins with a launcher that starts its command elsewhere,
/// like `srun`, `docker` or `ssh`. `ours`, the `rangeshim …` part of what the user typed, is moved between the launcher
/// and that command: `rangeshim ncu -- srun -n 2 app` becomes `srun -n 2 rangeshim ncu -- app`. Returns `None` if the
/// job uses no such launcher.
fn advice(ours: &[OsString], job: &[OsString]) -> Option<String> {
    const ON_THE_FAR_SIDE: &str = "install rangeshim where they run, and start it there";
    let ours = masked_words(ours).bytes;
    let line_with_ours_between =
        |launcher: &[Vec<u8>], command: &[Vec<u8>]| shell::line(&[launcher, &ours, &["--".into()], command].concat());
    let placeholder = [b"COMMAND".to_vec()];

    // The advice repeats the job's command line, so tokens and passwords in that line are masked.
    let MaskedWords { bytes, texts: words } = masked_words(job);
    let launcher_at = program_in(&words);
    // Find where the arguments of a launcher such as `srun` or `ssh` end and the command that it runs begins, since
    // that is where the user must put `rangeshim`.
    let (instruction, command_at) = match base_name(&words[launcher_at]) {
        "srun" => ("put it inside each task", SRUN.skip_options(&words, launcher_at + 1)),
        "docker" | "podman" => {
            let verb_at = words.iter().position(|word| word == "run" || word == "exec").unwrap_or(words.len());
            let image_at = DOCKER.skip_options(&words, verb_at + 1);
            (ON_THE_FAR_SIDE, image_at + 1)
        }
        "ssh" => {
            let host_at = SSH.skip_options(&words, launcher_at + 1);
            (ON_THE_FAR_SIDE, host_at + 1)
        }
        "kubectl" => (ON_THE_FAR_SIDE, words.iter().position(|word| word == "--").map_or(words.len(), |at| at + 1)),
        "sbatch" => {
            // `sbatch` is given only a script, so we do not know the command that starts the ranks. The advice shows an
            // example `srun` line with the placeholder `COMMAND`.
            let line = line_with_ours_between(&["srun".into()], &placeholder);
            return Some(format!("inside the batch script, put it in front of the job's command:\n  {line}"));
        }
        _ => return None,
    };
    let (launcher, command) = bytes.split_at(command_at.min(words.len()));
    let command = if command.is_empty() { &placeholder } else { command };
    Some(format!("{instruction}:\n  {}", line_with_ours_between(launcher, command)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_launchers_name_among_another_programs_arguments_means_nothing() {
        for job in ["env A=1 python srun", "echo ssh node", "env"] {
            assert_eq!(super::advice(&[], &Vec::from_iter(job.split(' ').map(Into::into))), None);
        }
    }

    #[test]
    fn rangeshim_goes_between_the_launchers_options_and_its_command() {
        for expected in [
            "srun -N 2 -n8 -lu --gres gpu:8 --mpi=pmix --exclusive rangeshim list -- torchrun -m train",
            "srun -p gpu -- rangeshim list -- app",
            "env -u B A=1 timeout 60 /usr/bin/srun -n2 rangeshim list -- app",
            "srun --container-image=a.sqsh --no-container-entrypoint --container-readonly rangeshim list -- ./app",
            "srun --of-a-plugin --job-name python --another rangeshim list -- python train.py",
            "docker run --rm -it --gpus all -v /a:/b image rangeshim list -- python train.py",
            "srun --container ./bundle --export PY=/usr/bin/python rangeshim list -- app",
            "srun -K1 rangeshim list -- python train.py",
            "srun --container-image /images/python3.sqsh --output python --prolog ./a.py rangeshim list -- python3.12 a.py",
            "taskset -c 0 timeout --signal KILL 60 srun --of-a-plugin rangeshim list -- ./all_reduce_perf -b 8",
            "docker run --workdir /opt/deepspeed --volume ./a:/b image rangeshim list -- python train.py",
            "docker container exec -e A=1 box rangeshim list -- app",
            "ssh -t -p 22 node rangeshim list -- app",
            "kubectl exec pod -- rangeshim list -- app",
        ] {
            let job: Vec<_> = expected.replace("rangeshim list -- ", "").split(' ').map(Into::into).collect();
            let advice = super::advice(&["rangeshim".into(), "list".into()], &job).unwrap();
            assert_eq!(advice.lines().last().unwrap().trim(), expected);
        }
    }
}
