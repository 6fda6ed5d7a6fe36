//! What `srun` or `mpirun` says of this process, in its environment.

use rangeshim_protocol::vars;

/// A launcher's variables for a task's number and for the number of tasks. MPI's come first: inside
/// an allocation, Slurm's number the daemons of `mpirun`.
const TASKS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// This task's number, and the number of tasks.
pub fn task() -> Option<(u32, u32)> {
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
