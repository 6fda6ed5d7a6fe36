//! The settings of one `rangeshim ncu` command, and the command lines that they give for ncu and for the job.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use rangeshim_protocol::{Marker, Policy, Ranks, vars};

use super::metrics::MetricRequest;
use crate::cli::{self, Replay};
use crate::launch::job::Job;
use crate::nvidia::ncu::Ncu;
use crate::nvidia::programs;
use crate::rundir::ncu::Profile;

/// The environment variables that make PyTorch end a job whose ranks wait long in a collective. Ranks do wait long for
/// the rank that ncu profiles, so we set these to 0 unless the user has set them.
const PYTORCH_WATCHDOGS: [&str; 2] = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"];

/// Everything that is needed to run a job under ncu: the profiler, the metrics, the calls and ranks to profile, and the
/// job.
pub struct Session<'a> {
    pub ncu: Ncu,
    pub request: MetricRequest,
    pub policy: Policy,
    pub job: Job,
    pub options: &'a cli::Profiler,
    pub stall_timeout: Option<Duration>,
}

/// A copy of `job` in which only `profiled_rank` makes the profiler ranges that `policy` selects, and all ranks write
/// their journals in the folder of `profile`.
pub fn job_for(job: &Job, policy: &Policy, profiled_rank: &Ranks, profile: &Profile) -> Job {
    let mut job = job.clone();
    // The other ranks wait long for the profiled one, and PyTorch's watchdogs would then end the job. So those are
    // turned off, unless the user has set their variables.
    for watchdog in PYTORCH_WATCHDOGS {
        if vars::get(watchdog).is_none() {
            job.set(watchdog, "0");
        }
    }
    job.with_policy(&Policy { ranks: profiled_rank.clone(), ..policy.clone() }, &profile.folder)
}

impl Session<'_> {
    /// The job to profile, set so that only `profiled_rank` makes profiler ranges. ncu is not yet in its command line.
    pub fn job_for(&self, profiled_rank: &Ranks, profile: &Profile) -> Job {
        job_for(&self.job, &self.policy, profiled_rank, profile)
    }

    /// The ncu program and its flags, to put in front of the job's command line. ncu saves its results as `report`.
    ///
    /// ncu goes in front of the launcher, such as torchrun, and attaches to every rank, but only the profiled rank
    /// marks a profiler range.
    pub fn ncu_argv(&self, report: &Path) -> Vec<OsString> {
        let mut argv: Vec<OsString> = vec![self.ncu.path.clone().into()];
        argv.extend(self.replay_flags().into_iter().map(OsString::from));
        // Make ncu kill the job once it has profiled all selected ranges, if their number is known.
        if !self.options.to_end
            && let Some(range_count) = self.policy.select.total_ranges()
        {
            argv.extend(["--kill", "yes", "--launch-count", &range_count.to_string()].map(OsString::from));
        }
        if self.can_leave_out_sass() {
            argv.extend(["--import-sass", "no"].map(OsString::from));
        }
        argv.extend(self.request.ncu_flags().into_iter().map(OsString::from));
        argv.extend(self.options.ncu_arg.iter().map(OsString::from));
        // `without_macros` doubles each `%` in the path, which ncu would otherwise expand.
        argv.extend(["--export".into(), programs::without_macros(report)]);
        argv
    }

    /// The flags that tell ncu how to replay, whether to lock the GPU's clocks, and what to profile. `marker` is how
    /// our library marks a selected range: by `cuProfilerStart` and `cuProfilerStop`, by an NVTX range named
    /// `rangeshim`, or both. ncu goes by:
    ///
    /// ```text
    /// marker     app-range replay   kernel replay
    /// Profiler   start and stop     start and stop
    /// Nvtx       the NVTX range     the NVTX range
    /// Both       start and stop     kernels that are inside both
    /// ```
    fn replay_flags(&self) -> Vec<&'static str> {
        let marker = self.policy.marker;
        let is_kernel_replay = self.options.replay == Replay::Kernel;
        let mode = if is_kernel_replay { "kernel" } else { "app-range" };
        let clocks = if self.options.lock_clocks { "base" } else { "none" };
        let mut flags = vec!["--replay-mode", mode, "--target-processes", "all", "--clock-control", clocks];
        if marker.uses_nvtx() {
            flags.push("--nvtx");
        }
        if marker == Marker::Nvtx || (is_kernel_replay && marker == Marker::Both) {
            flags.extend(["--nvtx-include", "rangeshim/"]);
        }
        if is_kernel_replay {
            // With `off`, ncu profiles only the kernels between `cuProfilerStart` and `cuProfilerStop`.
            flags.extend(["--profile-from-start", if marker.uses_profiler() { "off" } else { "on" }]);
            // NCCL's kernels hang under kernel replay, so ncu is told to skip them. Our selectors exclude them already,
            // but a CUDA graph that a range holds whole may contain some.
            flags.extend(["--kernel-name", "regex:^(?!nccl)"]);
        }
        flags
    }

    /// Whether to tell ncu to keep the kernels' machine code (SASS) out of its report. NCCL's kernels would add
    /// megabytes.
    fn can_leave_out_sass(&self) -> bool {
        // We leave ncu's `--import-sass` alone if the user has passed it with `--ncu-arg`, or has passed
        // `--import-source`, which needs the kernels' machine code (SASS) in the report. This prefix matches both.
        let user_has_decided = self.options.ncu_arg.iter().any(|argument| argument.starts_with("--import-s"));
        !self.request.wants_source() && !user_has_decided && self.ncu.has_option("--import-sass")
    }
}
