//! What started this process, and what its job will start: one node, several, or a single rank.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use rangeshim_protocol::vars;

use crate::cli;

/// A launcher's variables for a task's number and for the number of tasks. MPI's come first: inside
/// an allocation, Slurm's number the daemons of `mpirun`.
const TASKS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// Programs and Python modules that start one node's ranks.
const AGENTS: [&str; 4] = ["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"];

/// This process's part in its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Alone,
    /// Its job is the launcher of one node, and can be launched again.
    Node {
        of: u32,
    },
    /// Its job is itself a rank of `srun` or `mpirun`.
    Rank {
        number: u32,
        of: u32,
    },
}

impl Role {
    pub fn of(start: &cli::Start, nodes: Option<u32>) -> Result<Role> {
        let words: Vec<_> = start.job.iter().map(|word| word.to_string_lossy()).collect();
        let agent = words.iter().position(|word| AGENTS.contains(&word.rsplit('/').next().unwrap_or(word)));
        let role = match (nodes, task().filter(|(_, of)| *of > 1), agent) {
            (Some(of), ..) | (_, Some((_, of)), Some(_)) => Role::Node { of },
            (_, Some((number, of)), None) => Role::Rank { number, of },
            (.., Some(agent)) => Role::Node { of: stated_nodes(&start.job[agent..])? },
            _ => Role::Alone,
        };
        let role = if role == (Role::Node { of: 1 }) { Role::Alone } else { role };
        if role != Role::Alone && start.out.is_none() && step().is_none() {
            let fault = "this job has other nodes or tasks, which must share a run directory: give each the same --out DIR, \
                         on a file system that they all see";
            ensure!(start.dry_run, fault);
            crate::base::output::warn(fault);
        }
        Ok(role)
    }
}

/// The number of nodes that a launcher's arguments name.
fn stated_nodes(argv: &[OsString]) -> Result<u32> {
    let mut words = argv.iter().flat_map(|word| word.to_str().unwrap_or("").splitn(2, '='));
    let given = words.find(|word| ["--nnodes", "--num_machines", "--num-machines"].contains(word)).and(words.next());
    let text = given.map(String::from).or_else(|| vars::get("PET_NNODES")).unwrap_or_default();
    let (fewest, most) = text.split_once(':').unwrap_or((&text, &text));
    ensure!(fewest == most, "this job may have {fewest} to {most} nodes; say how many it will have with --nodes N");
    Ok(most.parse().unwrap_or(1).max(1))
}

/// This task's number, and the number of tasks.
fn task() -> Option<(u32, u32)> {
    TASKS.into_iter().find_map(|(number, of)| Some((vars::get(number)?.parse().ok()?, vars::get(of)?.parse().ok()?)))
}

/// This process's number among those that one `srun` or `mpirun` started.
pub fn task_number() -> Option<u32> {
    let in_step = || step().and_then(|_| ["PMIX_RANK", "SLURM_PROCID"].into_iter().find_map(vars::get)?.parse().ok());
    task().map(|(number, _)| number).or_else(in_step)
}

/// Slurm's job and step, or MPI's name for the job, fit for a file name.
pub fn step() -> Option<String> {
    let slurm =
        vars::get("SLURM_JOB_ID").zip(vars::get("SLURM_STEP_ID")).map(|(job, step)| format!("slurm-{job}.{step}"));
    let step = vars::get("PMIX_NAMESPACE")
        .filter(|name| !name.starts_with("slurm."))
        .map(|name| format!("mpi-{name}"))
        .or(slurm)?;
    Some(step.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_of_nodes_is_read_in_each_spelling() {
        let nodes = |line: &str| stated_nodes(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).ok();
        assert_eq!(nodes("torchrun --nproc-per-node 8 train.py"), Some(1));
        assert_eq!(nodes("torchrun --nnodes 4 train.py --nnodes 9"), Some(4));
        assert_eq!(nodes("torchrun --nnodes=2:2 train.py"), Some(2));
        assert_eq!(nodes("accelerate launch --num_machines 3 train.py"), Some(3));
        assert_eq!(nodes("torchrun --nnodes=1:4 train.py"), None);
    }
}
