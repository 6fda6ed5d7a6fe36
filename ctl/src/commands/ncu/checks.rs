//! Refuses what ncu cannot do, and warns of what it costs, before anything is launched.

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::{Marker, Mode, Overrides, Policy, Ranks, StepCount, Target};

use super::metrics::Request;
use crate::base::output;
use crate::cli::{self, Replay};
use crate::launch::role::Role;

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
pub fn policy(cli::Ncu { launch, profiler, .. }: &cli::Ncu) -> Result<Policy> {
    // ncu and the library cannot both have the counters.
    let flags = Overrides { explain: Some(StepCount::NONE), ..Overrides::default() };
    let mut policy = Policy { mode: Mode::Markers, ..launch.policy_over(Policy::default(), flags)? };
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
        if let Some((_, advice)) = RESERVED.iter().find(|(options, _)| options.contains(&option)) {
            bail!("--ncu-arg cannot give {option}: {advice}");
        }
    }
    if profiler.replay == Replay::Kernel {
        policy = for_kernel_replay(policy)?;
    }
    Ok(policy)
}

pub const NO_RELAUNCH: &str = "This job is a rank of srun or mpirun, and cannot be launched again. `rangeshim counters` \
    needs one launch for any ranks and metrics; or put `rangeshim ncu` around mpirun on one node. If the job is a script that starts torchrun, say so with \
    --nodes N";

/// Refuses what the other nodes or tasks rule out, and returns the task that leads.
pub fn fits_role(role: Role, policy: &Policy) -> Result<u32> {
    match (role, &policy.ranks) {
        (Role::Node { .. }, Ranks::Local(_)) => {
            bail!(
                "--ranks {} is a rank on each node, and ncu can profile only one at a time; name global ranks",
                policy.ranks
            )
        }
        (Role::Rank { .. }, _) if policy.select.is_empty() => {
            bail!("--select is needed here; `rangeshim list` in the same place shows selectors. {NO_RELAUNCH}")
        }
        (Role::Rank { of, .. }, Ranks::Global(runs)) if policy.ranks == Ranks::only(*runs[0].start()) => {
            let rank = *runs[0].start();
            ensure!(
                rank < of,
                "there is no rank {rank} among {of} tasks. If each starts several, say so with --nodes {of}"
            );
            Ok(rank)
        }
        (Role::Rank { .. }, ranks) => bail!("--ranks {ranks} takes a launch for each rank. {NO_RELAUNCH}"),
        _ => Ok(0),
    }
}

pub fn passes(role: Role, profiler: &cli::Profiler, request: &Request) -> Result<()> {
    let is_rank = matches!(role, Role::Rank { .. });
    ensure!(
        !(is_rank && profiler.replay == Replay::AppRange && request.takes_several_passes()),
        "these metrics take several passes. {NO_RELAUNCH}"
    );
    if profiler.replay == Replay::Kernel && !request.takes_one_pass() {
        output::warn(
            "these metrics may take several passes. Between passes ncu restores GPU memory, which can undo what peers write \
             to it meanwhile, and a kernel that waits for a peer can hang. The presets default, dram and pcie each take one",
        );
    }
    if profiler.replay == Replay::AppRange && !request.takes_one_pass() && !is_rank {
        output::warn(
            "these metrics may take several passes. Each launches the job again, so it may write or resume checkpoints",
        );
    }
    Ok(())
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
