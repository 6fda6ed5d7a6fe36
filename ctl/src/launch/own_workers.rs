//! Advice for launchers whose workers do not inherit our environment, and so miss `LD_PRELOAD`: Ray, and DeepSpeed and
//! Open MPI on several nodes. Each has its own way to set environment variables in its workers, and those are all that
//! our library needs.

use std::path::Path;

use rangeshim_protocol::vars;

use super::command_line::{MaskedWords, base_name, masked_words, program_in, value_of};
use super::job::Job;
use super::open_mpi::{Mpirun, VARIABLE_LIST};
use crate::base::shell;

const LIBRARY: &str = "librangeshim.so";
/// The default name of the file whose variables DeepSpeed gives to its workers.
const DEEPSPEED_ENV: &str = ".deepspeed_env";
/// The hostfile that DeepSpeed reads if its command line names none.
const DEEPSPEED_HOSTFILE: &str = "/job/hostfile";
const SHARED_PATHS_NOTE: &str = "Every node must see both paths, the library's and the run directory's. \
     `rangeshim lib-path --dir DIR` puts the library in a shared folder.";

/// A message that tells the user how to preload our library into a job's worker processes.
pub struct Advice {
    pub text: String,
    /// Whether the job's workers are sure to run without our preloaded library unless the user follows the advice.
    pub is_certain: bool,
}

/// Returns advice for a job of Ray, DeepSpeed or Open MPI whose workers may run without our preloaded library. Returns
/// `None` if the workers inherit the job's environment, or if the user has already arranged for them to preload it.
pub fn advice(job: &Job) -> Option<Advice> {
    // The advice may repeat the command line, so its secrets are masked. `bytes` and `words` are the same words, as
    // exact bytes for printing and as text for searching.
    let MaskedWords { bytes, texts: words } = masked_words(&job.argv);
    // `program_in` skips wrappers such as `env` and `timeout`.
    let program_line = &words[program_in(&words)..];
    let program = base_name(&program_line[0]);
    if program == "ray"
        && let Some(job_submit_at) = words.windows(2).position(|pair| pair == ["job", "submit"])
    {
        // If the command line mentions `librangeshim.so`, we assume that the user has already arranged for Ray's
        // workers to preload it.
        let is_library_given = words.iter().any(|word| word.contains(LIBRARY));
        return (!is_library_given).then(|| for_ray_submit(job, &bytes, job_submit_at + 2));
    }
    if program == "deepspeed" || program == "ds" || value_of(program_line, &["--deepspeed_hostfile"]).is_some() {
        return for_deepspeed(job, program_line);
    }
    if let Some(mpirun) = Mpirun::of(program_line) {
        return for_open_mpi(job, &mpirun, &bytes, program_in(&words) + 1);
    }
    // Any other program may still connect to a running Ray cluster by itself, with `ray.init`.
    for_ray_cluster(job)
}

/// Returns advice on preloading our library into Ray's workers, if `RAY_ADDRESS` names a cluster that the job may join.
fn for_ray_cluster(job: &Job) -> Option<Advice> {
    let cluster = vars::get("RAY_ADDRESS").filter(|address| address != "local")?;
    let text = format!(
        "if the job joins the Ray cluster at {cluster}, its workers will not inherit the library. Give it to them with\n  \
         ray.init(runtime_env={})\n{SHARED_PATHS_NOTE}",
        runtime_env(job)
    );
    Some(Advice { text, is_certain: false })
}

/// The environment variables that `rangeshim` adds for `job`, as the JSON of a Ray runtime environment.
fn runtime_env(job: &Job) -> String {
    let variables: serde_json::Map<_, _> = job.variables().map(|(name, value)| (name.into(), value.into())).collect();
    serde_json::json!({ "env_vars": variables }).to_string()
}

/// Returns advice on preloading our library into the workers of a `ray job submit`. `words` is that command line, and
/// its options begin at index `options_at`.
fn for_ray_submit(job: &Job, words: &[Vec<u8>], options_at: usize) -> Advice {
    let (ray_job_submit, rest) = words.split_at(options_at);
    let env = runtime_env(job);
    let remedy = if rest.iter().any(|word| word.starts_with(b"--runtime-env")) {
        format!("Add these to its runtime environment:\n  {env}")
    } else {
        // In single quotes the JSON stays readable; shlex would escape each of its double quotes.
        let escaped_env = env.replace('\'', "'\\''");
        let before = shell::line(ray_job_submit);
        let after = shell::line(rest);
        format!("This line gives it to them:\n  {before} --runtime-env-json '{escaped_env}' {after}")
    };
    let text = format!(
        "`ray job submit` hands the job to Ray, whose workers do not inherit the library. {remedy}\n{SHARED_PATHS_NOTE}"
    );
    Advice { text, is_certain: true }
}

/// Returns advice if `mpirun` starts ranks on another host, and does not pass on our variables to them. `words` is its
/// command line, and its options begin at index `options_at`.
fn for_open_mpi(job: &Job, mpirun: &Mpirun, words: &[Vec<u8>], options_at: usize) -> Option<Advice> {
    let host = mpirun.host_over_ssh()?;
    if mpirun.passes_on("LD_PRELOAD") && mpirun.passes_on(vars::DIR) {
        return None;
    }
    let settings = job.variables().map(|(name, value)| format!("{name}={value}"));
    let remedy = if mpirun.has_variable_list {
        format!(
            "Add these to {VARIABLE_LIST}, and start the job as usual:\n  {}",
            Vec::from_iter(settings).join("\n  ")
        )
    } else {
        let (launcher, rest) = words.split_at(options_at);
        let options = Vec::from_iter(settings.flat_map(|setting| [b"-x".to_vec(), setting.into_bytes()]));
        format!("This line gives it to them:\n  {}", shell::line(&[launcher, &options, rest].concat()))
    };
    let text = format!(
        "Open MPI's ranks on other hosts, such as `{host}`, do not inherit LD_PRELOAD, and will run without the library. \
         {remedy}\n{SHARED_PATHS_NOTE}"
    );
    // The job is not refused. The ranks on this host do get the library, which may be all that the user wants, and
    // `host` may be another name of this one.
    Some(Advice { text, is_certain: false })
}

/// Returns advice for the user if DeepSpeed, with the command line `words`, will start its workers over ssh, where they
/// would not preload our library. Returns `None` if it will not use ssh, or if `env_file`, whose variables DeepSpeed
/// gives to its workers, names the library already.
fn for_deepspeed(job: &Job, words: &[String]) -> Option<Advice> {
    // Only the words before the training script are DeepSpeed's options. Those after it are the script's arguments.
    let script_at = words.iter().position(|word| word.ends_with(".py")).unwrap_or(words.len());
    let options = &words[..script_at];
    let has_option =
        |names: &[&str]| options.iter().any(|word| names.contains(&word.split('=').next().unwrap_or(word)));

    // DeepSpeed uses ssh if its hostfile has several hosts and the job is not limited to one, or if it is forced to.
    let hostfile = value_of(options, &["-H", "--hostfile", "--deepspeed_hostfile"]).unwrap_or(DEEPSPEED_HOSTFILE);
    let has_several_nodes = count_hosts(hostfile) > 1 && value_of(options, &["--num_nodes"]) != Some("1");
    let uses_ssh = (has_several_nodes || has_option(&["--force_multi"])) && !has_option(&["--no_ssh"]);
    let env_file = vars::get("DS_ENV_FILE").unwrap_or(DEEPSPEED_ENV.into());
    if !uses_ssh || env_file_names_the_library(&env_file) {
        return None;
    }

    let lines: String = job.variables().map(|(name, value)| format!("  {name}={value}\n")).collect();
    let text = format!(
        "with a hostfile, DeepSpeed starts its workers over ssh, and they do not inherit the library. Put these lines in \
         {env_file}, and start the job as usual:\n{lines}{SHARED_PATHS_NOTE}"
    );
    // With `--include`, `--exclude` or Accelerate's `--deepspeed_hostfile`, the job might run on this node alone,
    // whatever the hostfile lists. Its workers would then start without ssh, and inherit our `LD_PRELOAD` after all.
    let may_use_one_node = has_option(&["-i", "--include", "-e", "--exclude", "--deepspeed_hostfile"]);
    Some(Advice { text, is_certain: !may_use_one_node })
}

/// Counts the hosts in a DeepSpeed hostfile, which has lines like `node1 slots=8`. A missing file has none.
fn count_hosts(hostfile: &str) -> usize {
    let text = std::fs::read_to_string(hostfile).unwrap_or_default();
    text.lines().filter(|line| line.contains("slots=") && !line.trim().starts_with('#')).count()
}

/// Whether DeepSpeed's file of environment variables, in the current or the home directory, already names our library.
fn env_file_names_the_library(env_file: &str) -> bool {
    let mut folders = [Some(Path::new(".").into()), std::env::home_dir()].into_iter().flatten();
    folders.any(|folder| std::fs::read_to_string(folder.join(env_file)).is_ok_and(|text| text.contains(LIBRARY)))
}
