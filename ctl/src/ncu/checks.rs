//! Refuses what ncu cannot do, and warns of what it costs, before anything is launched.

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::{Marker, Policy, Target, vars};

use super::metrics::Request;
use crate::cli::{self, Replay};
use crate::output;

/// ncu's options that we write, and what to use in their place.
const RESERVED: [(&[&str], &str); 6] = [
    (&["--clock-control"], "clocks are left alone unless you give --lock-clocks"),
    (&["--replay-mode"], "use --replay"),
    (&["-o", "--export", "--log-file"], "the report and the log go to the run directory; use --out"),
    (&["--kill", "-c", "--launch-count"], "use count= in the selector, and --to-end"),
    (&["--metrics", "--set", "--section"], "use --metrics"),
    (&["--target-processes", "--nvtx"], "rangeshim sets it"),
];

/// The policy to profile with.
pub fn policy(cli::Ncu { launch, profiler }: &cli::Ncu) -> Result<Policy> {
    let mut policy = launch.policy()?;
    ensure!(
        !(policy.select.is_empty() && (launch.start.dry_run || profiler.replay == Replay::Kernel)),
        "nothing is selected, which --dry-run and --replay kernel need; `rangeshim list` shows selectors"
    );
    ensure!(
        policy.marker != Marker::None,
        "with the marker `none`, ncu would see no range; use profiler, nvtx or both"
    );
    for argument in &profiler.ncu_arg {
        let option = argument.split(['=', ' ']).next().unwrap_or(argument);
        if let Some((_, advice)) = RESERVED.iter().find(|(options, _)| options.contains(&option)) {
            bail!("--ncu-arg cannot give {option}: {advice}");
        }
    }
    if profiler.replay == Replay::Kernel {
        policy = for_kernel_replay(policy)?;
    }
    let tasks = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().find_map(vars::get);
    ensure!(
        tasks.as_ref().is_none_or(|tasks| tasks == "1"),
        "this is one of several tasks, which ncu cannot relaunch together; put it around the launcher on one node, as in \
         `rangeshim ncu … -- mpirun -np 2 app`"
    );
    Ok(policy)
}

pub fn warn_of_passes(profiler: &cli::Profiler, request: &Request) {
    if profiler.replay == Replay::Kernel && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Between passes ncu restores GPU memory, which can undo what peers write \
             to it meanwhile, and a kernel that waits for a peer can hang. The presets default, dram and pcie each take one",
        );
    }
    if profiler.replay == Replay::AppRange && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Each launches the job again, so it may write or resume checkpoints",
        );
    }
}

/// Kernel replay runs a kernel by itself, so one of NCCL's would wait for its peers for ever.
fn for_kernel_replay(policy: Policy) -> Result<Policy> {
    for selector in policy.select.selectors() {
        let Target::Kernels { any, .. } = &selector.target else {
            bail!("--replay kernel needs kernel= selectors, and `{selector}` is none; collectives hang in that mode");
        };
        ensure!(
            selector.span == 1,
            "--replay kernel profiles kernels one by one; in `{selector}`, use count= instead of span="
        );
        let is_nccl = |glob: &String| glob.to_lowercase().trim_start_matches('*').starts_with("nccl");
        ensure!(
            !any.iter().any(is_nccl),
            "NCCL's kernels hang under --replay kernel; profile `{selector}` without that flag"
        );
    }
    Ok(Policy { select: policy.select.except_kernels("nccl*"), ..policy })
}
