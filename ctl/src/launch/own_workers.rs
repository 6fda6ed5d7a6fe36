//! Launchers that give their workers an environment of their own, without `LD_PRELOAD`: Ray, and DeepSpeed on several
//! nodes. Each has a way to add variables to that, and the library needs nothing else.

use std::path::Path;

use rangeshim_protocol::vars;

use super::command_line::{base_name, masked_words, program_in, value_of};
use super::job::Job;
use crate::base::shell;

const LIBRARY: &str = "librangeshim.so";
const DEEPSPEED_ENV: &str = ".deepspeed_env";
const DEEPSPEED_HOSTFILE: &str = "/job/hostfile";
const SHARED: &str = "Every node must see both paths; `rangeshim lib-path --dir DIR` puts the library where they do.";

pub struct Advice {
    pub text: String,
    /// Whether the workers are sure to be out of reach.
    pub is_certain: bool,
}

/// `None` if the job's workers inherit its variables, or are given the library already.
pub fn advice(job: &Job) -> Option<Advice> {
    let (bytes, words) = masked_words(&job.argv);
    let own = &words[program_in(&words)..];
    let program = base_name(&own[0]);
    let submit = words.windows(2).position(|pair| pair == ["job", "submit"]).filter(|_| program == "ray");
    if let Some(at) = submit {
        return (!words.iter().any(|word| word.contains(LIBRARY))).then(|| for_ray_submit(job, &bytes, at + 2));
    }
    if program == "deepspeed" || program == "ds" || value_of(own, &["--deepspeed_hostfile"]).is_some() {
        return for_deepspeed(job, own);
    }
    let cluster = vars::get("RAY_ADDRESS").filter(|address| address != "local")?;
    let text = format!(
        "if the job joins the Ray cluster at {cluster}, its workers will not inherit the library. Give it to them with\n  \
         ray.init(runtime_env={})\n{SHARED}",
        runtime_env(job)
    );
    Some(Advice { text, is_certain: false })
}

fn runtime_env(job: &Job) -> String {
    let variables: serde_json::Map<_, _> = job.variables().map(|(name, value)| (name.into(), value.into())).collect();
    serde_json::json!({ "env_vars": variables }).to_string()
}

fn for_ray_submit(job: &Job, words: &[Vec<u8>], options_at: usize) -> Advice {
    let (before, after) = words.split_at(options_at);
    let env = runtime_env(job);
    let way = match after.iter().any(|word| word.starts_with(b"--runtime-env")) {
        true => format!("Add these to its runtime environment:\n  {env}"),
        false => {
            let [before, after] = [before, after].map(shell::line);
            // In single quotes the JSON stays readable; shlex would escape each of its double quotes.
            format!(
                "This line gives it to them:\n  {before} --runtime-env-json '{}' {after}",
                env.replace('\'', "'\\''")
            )
        }
    };
    let text =
        format!("`ray job submit` hands the job to Ray, whose workers do not inherit the library. {way}\n{SHARED}");
    Advice { text, is_certain: true }
}

fn for_deepspeed(job: &Job, words: &[String]) -> Option<Advice> {
    let own = &words[..words.iter().position(|word| word.ends_with(".py")).unwrap_or(words.len())];
    let has = |names: &[&str]| own.iter().any(|word| names.contains(&word.split('=').next().unwrap_or(word)));
    let hostfile = value_of(own, &["-H", "--hostfile", "--deepspeed_hostfile"]).unwrap_or(DEEPSPEED_HOSTFILE);
    let hosts = std::fs::read_to_string(hostfile)
        .unwrap_or_default()
        .lines()
        .filter(|line| line.contains("slots=") && !line.trim().starts_with('#'))
        .count();
    let has_several = hosts > 1 && value_of(own, &["--num_nodes"]) != Some("1");
    let file = vars::get("DS_ENV_FILE").unwrap_or(DEEPSPEED_ENV.into());
    let mut places = [Some(Path::new(".").into()), std::env::home_dir()].into_iter().flatten();
    let is_given =
        places.any(|place| std::fs::read_to_string(place.join(&file)).is_ok_and(|text| text.contains(LIBRARY)));
    if !(has_several || has(&["--force_multi"])) || has(&["--no_ssh"]) || is_given {
        return None;
    }
    let lines: String = job.variables().map(|(name, value)| format!("  {name}={value}\n")).collect();
    let text = format!(
        "with a hostfile, DeepSpeed starts its workers over ssh, and they do not inherit the library. Put these lines in \
         {file}, and start the job as usual:\n{lines}{SHARED}"
    );
    Some(Advice { text, is_certain: !has(&["-i", "--include", "-e", "--exclude", "--deepspeed_hostfile"]) })
}
