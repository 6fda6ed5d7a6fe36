//! The settings of one `rangeshim ncu` command, and the command lines that they give for ncu and for the job.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use rangeshim_protocol::{Marker, Policy, Ranks, vars};

use super::metrics::Request;
use crate::cli::{self, Replay};
use crate::launch::job::Job;
use crate::nvidia::ncu::Ncu;
use crate::nvidia::programs;
use crate::rundir::ncu::Profile;

/// PyTorch's switches for ending a job whose ranks wait long, as they do for the profiled one.
const WATCHDOGS: [&str; 2] = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"];

pub struct Session<'a> {
    pub ncu: Ncu,
    pub request: Request,
    pub policy: Policy,
    pub job: Job,
    pub options: &'a cli::Profiler,
    pub stall_timeout: Option<Duration>,
}

/// The job, set to make the ranges of one turn.
pub fn job_for(job: &Job, policy: &Policy, turn: &Ranks, profile: &Profile) -> Job {
    let mut job = job.clone();
    for watchdog in WATCHDOGS.into_iter().filter(|name| vars::get(name).is_none()) {
        job.set(watchdog, "0");
    }
    job.with_policy(&Policy { ranks: turn.clone(), ..policy.clone() }, &profile.folder)
}

impl Session<'_> {
    pub fn job_for(&self, turn: &Ranks, profile: &Profile) -> Job {
        job_for(&self.job, &self.policy, turn, profile)
    }

    /// ncu and its flags. It goes around the whole launcher, and only the chosen rank marks a range.
    pub fn ncu_words(&self, report: &Path) -> Vec<OsString> {
        let clocks = if self.options.lock_clocks { "base" } else { "none" };
        let (marker, by_kernel) = (self.policy.marker, self.options.replay == Replay::Kernel);
        let mode = if by_kernel { "kernel" } else { "app-range" };
        let mut flags = vec!["--replay-mode", mode, "--target-processes", "all", "--clock-control", clocks];
        if marker.uses_nvtx() {
            flags.push("--nvtx");
        }
        if marker == Marker::Nvtx || (by_kernel && marker == Marker::Both) {
            flags.extend(["--nvtx-include", "rangeshim/"]);
        }
        if by_kernel {
            flags.extend(["--profile-from-start", if marker.uses_profiler() { "off" } else { "on" }]);
            // The selectors leave NCCL's kernels out, but a graph may bring them in.
            flags.extend(["--kernel-name", "regex:^(?!nccl)"]);
        }
        let count = self.policy.select.total_ranges().filter(|_| !self.options.to_end).map(|count| count.to_string());
        flags.extend(count.iter().flat_map(|count| ["--kill", "yes", "--launch-count", count]));
        // NCCL's machine code adds megabytes to a report. `--import-source` needs it, though.
        let decided = self.options.ncu_arg.iter().any(|argument| argument.starts_with("--import-s"));
        if !self.request.wants_source() && !decided && self.ncu.has_option("--import-sass") {
            flags.extend(["--import-sass", "no"]);
        }

        let mut argv: Vec<OsString> = vec![self.ncu.path.clone().into()];
        argv.extend(flags.into_iter().map(OsString::from));
        argv.extend(self.request.flags().into_iter().chain(self.options.ncu_arg.iter().cloned()).map(OsString::from));
        argv.extend(["--export".into(), programs::without_macros(report)]);
        argv
    }
}
