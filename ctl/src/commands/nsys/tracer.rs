//! Builds the command line that runs a job under nsys.

use std::ffi::OsString;
use std::path::Path;

use rangeshim_protocol::Policy;

use crate::cli;
use crate::launch::job::Job;
use crate::nvidia::nsys::{self, Nsys};
use crate::rundir;

/// Our default value for an option of nsys. It is passed unless the option is already given, by its long or short name.
struct DefaultOption {
    name: &'static str,
    short_name: Option<&'static str>,
    value: &'static str,
}

/// The settings that keep nsys cheap: it traces CUDA and NVTX only, and records neither CPU samples nor context
/// switches.
const LEAN_DEFAULTS: [DefaultOption; 3] = [
    DefaultOption { name: "--trace", short_name: Some("-t"), value: "cuda,nvtx" },
    DefaultOption { name: "--sample", short_name: Some("-s"), value: "none" },
    DefaultOption { name: "--cpuctxsw", short_name: None, value: "none" },
];

/// The option in a command-line argument, without its value: `--trace` for `--trace=cuda`.
pub fn option_name(argument: &str) -> &str {
    argument.split(['=', ' ']).next().unwrap_or(argument)
}

/// Makes copies of a job that have `nsys profile` in front of their command line.
pub struct Tracer<'a> {
    pub nsys: Nsys,
    pub job: Job,
    pub arguments: &'a cli::Nsys,
    pub policy: Policy,
}

impl Tracer<'_> {
    /// The job under `nsys profile` with `flags`, and with our defaults for the options that those do not set. The
    /// ranks' journals and nsys's report go to the folder `run`.
    pub fn job_under_nsys(&self, run: &Path, policy: &Policy, flags: &[&str]) -> Job {
        let is_given = |name: &str| flags.iter().any(|flag| option_name(flag) == name);
        let mut nsys_argv: Vec<OsString> = vec![self.nsys.path.clone().into(), "profile".into()];
        for DefaultOption { name, short_name, value } in LEAN_DEFAULTS {
            if !is_given(name) && !short_name.is_some_and(is_given) {
                nsys_argv.push(format!("{name}={value}").into());
            }
        }
        nsys_argv.extend(flags.iter().map(OsString::from));
        // Make nsys wait only for the job's main process. By default it also waits for processes that the job has
        // detached.
        if !is_given("--wait") {
            nsys_argv.push("--wait=primary".into());
        }
        nsys_argv.push(nsys::output_flag(&rundir::nsys::output(run)));

        let mut job = self.job.with_policy(policy, run);
        job.argv.splice(..0, nsys_argv);
        job
    }

    /// The job under an nsys that traces only inside the range that `policy` selects, and then lets the job run on.
    pub fn job_with_window(&self, run: &Path, policy: &Policy) -> Job {
        // By default nsys ends the job when its capture range ends. These flags let the job run on.
        let mut flags = vec!["--capture-range-end=stop", "--kill=none"];
        // Our library marks the range with `cuProfilerStart`, or else with an NVTX range named `rangeshim`.
        if self.policy.marker.uses_profiler() {
            flags.push("--capture-range=cudaProfilerApi");
        } else {
            flags.extend([
                "--capture-range=nvtx",
                "--nvtx-capture=rangeshim",
                // By default only an NVTX name that is a registered string starts a capture, and ours is not
                // registered.
                "--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0",
            ]);
        }
        if self.arguments.gpu_metrics {
            flags.push(self.nsys.gpu_metrics_flag());
        }
        flags.extend(self.arguments.nsys_arg.iter().map(String::as_str));
        self.job_under_nsys(run, policy, &flags)
    }
}
