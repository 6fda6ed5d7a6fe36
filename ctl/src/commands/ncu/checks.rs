//! Refuses what ncu cannot do, and warns of the side effects of its replay passes, before the job is launched.

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::{Marker, Mode, Overrides, Policy, Ranks, StepCount, Target};

use super::metrics::MetricRequest;
use crate::base::output;
use crate::cli::{self, Replay};
use crate::launch::role::Role;

/// The options of ncu that `--ncu-arg` refuses because rangeshim sets them, with the advice for a user who gives one.
const RESERVED_OPTIONS: [(&[&str], &str); 6] = [
    (&["--clock-control"], "clocks are left alone unless you give --lock-clocks"),
    (&["--replay-mode"], "use --replay"),
    (&["-o", "--export", "--log-file"], "the report and the log go to the run directory; use --out"),
    (&["--kill", "-c", "--launch-count"], "use count= in the selector, and --to-end"),
    (&["--metrics", "--set", "--section"], "use --metrics"),
    (&["--target-processes", "--nvtx"], "rangeshim sets it"),
];

/// The selectors, the ranks and the kind of range marker to profile with, from flags, environment variables and the
/// policy file. Fails if ncu could not work with them, or if `--ncu-arg` gives an option that rangeshim sets.
pub fn policy_to_profile(cli::Ncu { launch, profiler, .. }: &cli::Ncu) -> Result<Policy> {
    // Our preloaded library cannot use the GPU's counters while ncu does. So whatever the user's settings say, its own
    // measuring and tracing are turned off, and it only marks the ranges for ncu to profile.
    let flags = Overrides { explain: Some(StepCount::NONE), ..Overrides::default() };
    let policy = Policy { mode: Mode::Markers, ..launch.policy_over(Policy::default(), flags)? };
    ensure!(
        !(policy.select.is_empty() && (launch.start.dry_run || profiler.replay == Replay::Kernel)),
        "--dry-run and --replay kernel need a --select; `rangeshim list` shows selectors"
    );
    ensure!(
        policy.marker != Marker::None,
        "with the marker `none`, ncu would see no range; use profiler, nvtx or both"
    );
    for argument in &profiler.ncu_arg {
        let option = argument.split(['=', ' ']).next().unwrap_or(argument);
        if let Some((_, advice)) = RESERVED_OPTIONS.iter().find(|(options, _)| options.contains(&option)) {
            bail!("--ncu-arg cannot give {option}: {advice}");
        }
    }
    if profiler.replay == Replay::Kernel {
        return for_kernel_replay(policy);
    }
    Ok(policy)
}

/// The advice in each error that says that a rank of `srun` or `mpirun` would have to be launched a second time.
pub const NO_RELAUNCH: &str = "rangeshim runs here as one rank of srun or mpirun, so it cannot launch the job again. \
    Use `rangeshim counters`, which needs one launch for any ranks and metrics, or put `rangeshim ncu` around mpirun \
    on one node. If the job is a script that starts torchrun, say so with --nodes N";

/// Which of the job's `rangeshim` processes (tasks) acts for all, by its number. Fails if the ranks of `policy` cannot
/// be profiled one at a time in a job that is started as `role` says:
///
/// - `Role::Rank`: srun or mpirun has started a task for each rank, and the job cannot be started a second time. The
///   task of the rank to profile leads.
/// - `Role::Node` (a task starts a whole node's ranks) and `Role::Alone` (the only task): number 0 leads.
pub fn leading_task(role: Role, policy: &Policy) -> Result<u32> {
    match (role, &policy.ranks) {
        // `--ranks` names a rank by its number within its node. In a job on several nodes, that means one rank on each
        // node, and ncu can profile only one rank at a time.
        (Role::Node { .. }, Ranks::Local(_)) => {
            bail!(
                "--ranks {} is a rank on each node, and ncu can profile only one at a time; name global ranks",
                policy.ranks
            )
        }
        // Without a `--select`, we would run the job an extra time to choose a collective to profile. That is
        // impossible where srun or mpirun has started a `rangeshim` process for each rank.
        (Role::Rank { .. }, _) if policy.select.is_empty() => {
            bail!("--select is needed here; `rangeshim list` in the same place shows selectors. {NO_RELAUNCH}")
        }
        // Where srun or mpirun starts a `rangeshim` process for each rank, `--ranks` must name exactly one rank, as `3`
        // does and `3-4` does not. `spans` are the intervals of rank numbers in that flag.
        (Role::Rank { of: tasks, .. }, Ranks::Global(spans)) if policy.ranks == Ranks::only(*spans[0].start()) => {
            let rank = *spans[0].start();
            ensure!(
                rank < tasks,
                "there is no rank {rank} among {tasks} tasks. If each starts several, say so with --nodes {tasks}"
            );
            Ok(rank)
        }
        (Role::Rank { .. }, ranks) => bail!("--ranks {ranks} takes a launch for each rank. {NO_RELAUNCH}"),
        _ => Ok(0),
    }
}

/// Warns or fails if ncu may need several replay passes for the metrics of `request`, and that would cause trouble:
///
/// - Kernel replay repeats a kernel within one run of the job. It gets a warning unless one pass is sure to be enough.
/// - App-range replay restarts the job for each pass, and gets a warning likewise. But a job that is one rank of srun
///   or mpirun cannot be restarted: that fails if several passes are sure, and otherwise goes ahead silently.
pub fn check_passes(role: Role, profiler: &cli::Profiler, request: &MetricRequest) -> Result<()> {
    let job_is_one_rank = matches!(role, Role::Rank { .. });
    ensure!(
        !(job_is_one_rank && profiler.replay == Replay::AppRange && request.takes_several_passes()),
        "these metrics take several passes. {NO_RELAUNCH}"
    );
    if profiler.replay == Replay::Kernel && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Between passes ncu restores GPU memory, which can undo what peers write \
             to it meanwhile, and a kernel that waits for a peer can hang. The presets default, dram and pcie each take one",
        );
    }
    if profiler.replay == Replay::AppRange && !request.takes_one_pass() && !job_is_one_rank {
        output::warn(
            "these metrics may take several passes. Each launches the job again, so it may write or resume checkpoints",
        );
    }
    Ok(())
}

/// Returns `policy` with NCCL's kernels excluded, and fails if it selects anything but single compute kernels. ncu's
/// kernel replay runs a kernel again by itself, so an NCCL kernel would wait for its peers for ever.
fn for_kernel_replay(policy: Policy) -> Result<Policy> {
    for selector in policy.select.selectors() {
        let Target::Kernels { any: name_globs, .. } = &selector.target else {
            bail!(
                "--replay kernel needs kernel= selectors, and `{selector}` is not one. Collectives hang in that mode, \
                 so leave out --replay kernel to profile one"
            );
        };
        ensure!(
            selector.span == 1,
            "--replay kernel profiles kernels one by one; in `{selector}`, use count= instead of span="
        );
        let is_nccl = |glob: &String| glob.to_lowercase().trim_start_matches('*').starts_with("nccl");
        ensure!(
            !name_globs.iter().any(is_nccl),
            "NCCL's kernels hang under --replay kernel; profile `{selector}` without that flag"
        );
    }
    Ok(Policy { select: policy.select.compute_only(), ..policy })
}
