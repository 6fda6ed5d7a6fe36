//! Launchers whose processes a daemon starts, where neither a profiler nor we can reach them.

use std::ffi::OsString;

use anyhow::{Result, bail};

use super::command_line::{base_name, masked_words, program_in};
use crate::base::shell;

/// A launcher's options that take no value: the letters, and the long names.
struct NoValueOptions(&'static str, &'static str);

/// With those of the pyxis plugin.
const SRUN: NoValueOptions = NoValueOptions(
    "EHIKOQVXZhklsuv",
    "container-entrypoint container-entrypoint-log container-mount-home container-readonly container-remap-root \
     container-writable contiguous disable-status exact exclusive external-launcher immediate kill-on-bad-exit label \
     multi-prog nice overcommit overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports \
     spread-job test-only unbuffered use-min-nodes verbose x11",
);
const DOCKER: NoValueOptions =
    NoValueOptions("Pdiqt", "detach init interactive privileged publish-all quiet read-only rm tty");
const SSH: NoValueOptions = NoValueOptions("46ACGKMNTVXYafgknqstvxy", "");

/// How the long options end whose value can look like a program.
const NAMING_ENDS: &str = "bbf bcast conf container dir entrypoint epilog error export file image input mounts name output prolog save volume";

/// Whether a word is likelier to begin a command than to be an option's value.
fn is_program(word: &str) -> bool {
    let name = base_name(word);
    ["bash", "sh", "torchrun", "deepspeed", "accelerate"].contains(&name)
        || name.strip_prefix("python").is_some_and(|version| version.chars().all(|c| c == '.' || c.is_ascii_digit()))
        || word.starts_with("./")
        || name.ends_with(".py")
}

impl NoValueOptions {
    /// The place of the first word from `at` on that is neither an option nor an option's value.
    fn skip(&self, words: &[String], mut at: usize) -> usize {
        while let Some(option) = words.get(at).and_then(|word| word.strip_prefix('-')) {
            let takes_next = match option.strip_prefix('-') {
                Some("") => return at + 1,
                Some(long)
                    if long.contains('=') || long.starts_with("no-") || self.1.split(' ').any(|it| it == long) =>
                {
                    false
                }
                // A site's plugins add switches of their own.
                Some(long) => words.get(at + 1).is_some_and(|next| {
                    !next.starts_with('-')
                        && (NAMING_ENDS.split(' ').any(|end| long.ends_with(end)) || !is_program(next))
                }),
                // A digit is the value that some switches may have, as in `-K1`.
                None => {
                    let rest = option.trim_start_matches(|letter| self.0.contains(letter));
                    matches!(rest.as_bytes(), [letter] if letter.is_ascii_alphabetic())
                }
            };
            at += 1 + usize::from(takes_next);
        }
        at
    }
}

/// Refuses such a job, with the line that would work.
pub fn check(job: &[OsString]) -> Result<()> {
    let ours: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
    let Some(advice) = advice(&ours, job) else { return Ok(()) };
    let (_, job) = masked_words(job);
    bail!("the processes of `{}` are not its children, so rangeshim cannot reach them; {advice}", job[program_in(&job)])
}

fn advice(ours: &[OsString], job: &[OsString]) -> Option<String> {
    let (ours, _) = masked_words(ours);
    let (words, job) = &masked_words(job);
    let line = |before: &[Vec<u8>], after: &[Vec<u8>]| shell::line(&[before, &ours, &["--".into()], after].concat());
    const FAR: &str = "run it on the far side, where it must be installed";
    let launcher = program_in(job);
    let (how, command) = match base_name(&job[launcher]) {
        "srun" => ("put it inside each task", SRUN.skip(job, launcher + 1)),
        "docker" | "podman" => {
            let verb = job.iter().position(|word| word == "run" || word == "exec").unwrap_or(job.len());
            (FAR, DOCKER.skip(job, verb + 1) + 1)
        }
        "ssh" => (FAR, SSH.skip(job, launcher + 1) + 1),
        "kubectl" => (FAR, job.iter().position(|word| word == "--").map_or(job.len(), |at| at + 1)),
        "sbatch" => {
            let line = line(&["srun".into()], &["COMMAND".into()]);
            return Some(format!("inside the batch script, put it in front of the job's command:\n  {line}"));
        }
        _ => return None,
    };
    let (before, after) = words.split_at(command.min(job.len()));
    Some(format!(
        "{how}:\n  {}",
        if after.is_empty() { line(before, &["COMMAND".into()]) } else { line(before, after) }
    ))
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
