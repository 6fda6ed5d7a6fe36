//! Launchers whose processes a daemon starts, where neither a profiler nor we can reach them.

use anyhow::{Result, bail};

/// A launcher's options that take no value: the letters, and the long names.
struct NoValueOptions(&'static str, &'static [&'static str]);

const SRUN: NoValueOptions = NoValueOptions(
    "EHIKOQVXZhklsuv",
    &[
        "container-mount-home",
        "container-remap-root",
        "container-writable",
        "contiguous",
        "disable-status",
        "exact",
        "exclusive",
        "immediate",
        "kill-on-bad-exit",
        "label",
        "no-container-mount-home",
        "no-container-remap-root",
        "no-kill",
        "overcommit",
        "overlap",
        "oversubscribe",
        "preserve-env",
        "pty",
        "quiet",
        "spread-job",
        "unbuffered",
        "verbose",
    ],
);
const DOCKER: NoValueOptions = NoValueOptions(
    "Pdiqt",
    &["detach", "init", "interactive", "privileged", "publish-all", "quiet", "read-only", "rm", "tty"],
);
const SSH: NoValueOptions = NoValueOptions("46ACGKMNTVXYafgknqstvxy", &[]);

impl NoValueOptions {
    /// The place of the first word from `at` on that is neither an option nor an option's value.
    fn skip(&self, words: &[String], mut at: usize) -> usize {
        while let Some(option) = words.get(at).and_then(|word| word.strip_prefix('-')) {
            let takes_next = match option.strip_prefix('-') {
                Some("") => return at + 1,
                Some(long) => !long.contains('=') && !self.1.contains(&long),
                None => option.find(|letter| !self.0.contains(letter)).is_some_and(|first| first + 1 == option.len()),
            };
            at += 1 + usize::from(takes_next);
        }
        at
    }
}

/// Refuses such a job, with the line that would work.
pub fn check(job: &[std::ffi::OsString]) -> Result<()> {
    let ours: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
    let [ours, job] =
        [&ours[..], job].map(|words| words.iter().map(|word| word.to_string_lossy().into()).collect::<Vec<_>>());
    let Some(advice) = advice(&ours, &job) else { return Ok(()) };
    bail!("the processes of `{}` are not its children, so rangeshim cannot reach them; {advice}", job[0])
}

fn advice(ours: &[String], job: &[String]) -> Option<String> {
    let line = |before: &[String], after: &[String]| {
        let words = before.iter().chain(ours).map(String::as_str).chain(["--"]).chain(after.iter().map(String::as_str));
        // Quoting `op=send,skip=2` would be right, but harder to read.
        let plain =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_=,./:+@%".contains(c));
        let quoted =
            words.map(|word| if plain(word) { word.into() } else { shlex::try_quote(word).unwrap_or_default() });
        quoted.collect::<Vec<_>>().join(" ")
    };
    const FAR: &str = "run it on the far side, where it must be installed";
    let (how, command) = match job[0].rsplit('/').next()? {
        "srun" => ("put it inside each task", SRUN.skip(job, 1)),
        "docker" | "podman" => {
            let verb = job.iter().position(|word| word == "run" || word == "exec").unwrap_or(job.len());
            (FAR, DOCKER.skip(job, verb + 1) + 1)
        }
        "ssh" => (FAR, SSH.skip(job, 1) + 1),
        "kubectl" => (FAR, job.iter().position(|word| word == "--").map_or(job.len(), |at| at + 1)),
        "sbatch" => {
            let line = line(&["srun".into()], &["COMMAND".into()]);
            return Some(format!("inside the batch script, put it in front of the job's command:\n  {line}"));
        }
        _ => return None,
    };
    let (before, after) = job.split_at(command.min(job.len()));
    Some(format!(
        "{how}:\n  {}",
        if after.is_empty() { line(before, &["COMMAND".into()]) } else { line(before, after) }
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rangeshim_goes_between_the_launchers_options_and_its_command() {
        for expected in [
            "srun -N 2 -n8 -lu --gres gpu:8 --mpi=pmix --exclusive rangeshim list -- torchrun -m train",
            "srun -p gpu -- rangeshim list -- app",
            "docker run --rm -it --gpus all -v /a:/b image rangeshim list -- python train.py",
            "docker container exec -e A=1 box rangeshim list -- app",
            "ssh -t -p 22 node rangeshim list -- app",
            "kubectl exec pod -- rangeshim list -- app",
        ] {
            let job: Vec<_> = expected.replace("rangeshim list -- ", "").split(' ').map(String::from).collect();
            let advice = super::advice(&["rangeshim".into(), "list".into()], &job).unwrap();
            assert_eq!(advice.lines().last().unwrap().trim(), expected);
        }
    }
}
