//! Builds the command line that runs a job under nsys.

use std::ffi::OsString;
use std::path::Path;

use rangeshim_protocol::Policy;

use crate::cli;
use crate::launch::job::Job;
use crate::nvidia::nsys::{self, Nsys};
use crate::rundir;

/// Our defaults, each with its other spelling.
const LEAN: [[&str; 3]; 3] =
    [["--trace", "-t", "cuda,nvtx"], ["--sample", "-s", "none"], ["--cpuctxsw", "--cpuctxsw", "none"]];

pub fn option_of(argument: &str) -> &str {
    argument.split(['=', ' ']).next().unwrap_or(argument)
}

/// Puts nsys in front of a job.
pub struct Tracer<'a> {
    pub nsys: Nsys,
    pub job: Job,
    pub arguments: &'a cli::Nsys,
    pub policy: Policy,
}

impl Tracer<'_> {
    /// The job under nsys, with `flags` in place of those defaults that they name.
    pub fn traced(&self, run: &Path, policy: &Policy, flags: &[&str]) -> Job {
        let is_given = |names: &[&str]| flags.iter().any(|flag| names.contains(&option_of(flag)));
        let defaults =
            LEAN.iter().filter(|option| !is_given(&option[..2])).map(|[name, _, value]| format!("{name}={value}"));
        // By default nsys also waits for processes that the job has detached.
        let wait = (!is_given(&["--wait"])).then(|| "--wait=primary".into());
        let words =
            ["profile".into()].into_iter().chain(defaults).chain(flags.iter().map(ToString::to_string)).chain(wait);
        let mut job = self.job.with_policy(policy, run);
        let words = words.map(OsString::from).chain([nsys::output_flag(&rundir::nsys::output(run))]);
        job.argv.splice(..0, [self.nsys.path.clone().into()].into_iter().chain(words));
        job
    }

    /// The job under an nsys that traces only inside a range.
    pub fn window(&self, run: &Path, policy: &Policy) -> Job {
        // By default the end of a capture range ends the job.
        let mut flags = vec!["--capture-range-end=stop", "--kill=none"];
        flags.extend(match self.policy.marker.uses_profiler() {
            true => &["--capture-range=cudaProfilerApi"][..],
            false => {
                &["--capture-range=nvtx", "--nvtx-capture=rangeshim", "--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0"]
            }
        });
        if self.arguments.gpu_metrics {
            flags.push(self.nsys.gpu_metrics_flag());
        }
        flags.extend(self.arguments.nsys_arg.iter().map(String::as_str));
        self.traced(run, policy, &flags)
    }
}
