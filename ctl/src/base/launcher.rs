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
    let read = |(number, of)| Some((vars::get(number)?.parse().ok()?, vars::get(of)?.parse().ok()?));
    let is_by_mpirun = ["OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"].into_iter().any(|name| vars::get(name).is_some());
    TASKS.into_iter().find_map(read).filter(|_| is_by_mpirun || !is_typed_in_a_step())
}

/// Whether this line was typed into the shell of `srun --pty bash`. That is task 0 of a step whose other tasks have no
/// terminal, and run nothing.
fn is_typed_in_a_step() -> bool {
    let task = vars::get("SLURM_TASK_PID").and_then(|pid| pid.parse::<i32>().ok());
    let words = || task.and_then(|pid| procfs::process::Process::new(pid).ok()?.cmdline().ok()).unwrap_or_default();
    vars::get("SLURM_PTY_PORT").is_some()
        && vars::get("SLURM_PROCID").as_deref() == Some("0")
        && task != Some(std::process::id() as i32)
        && words().iter().skip(1).all(|word| word.starts_with('-'))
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
    let slurm = slurm.filter(|_| !is_typed_in_a_step());
    let step = vars::get("PMIX_NAMESPACE")
        .filter(|name| !name.starts_with("slurm."))
        .map(|name| format!("mpi-{name}"))
        .or(slurm)?;
    Some(step.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_"))
}
