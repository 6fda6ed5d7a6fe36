//! Reads what `srun` or `mpirun` says of this process in its environment. In this file a *step* is Slurm's job step, or
//! one run of `mpirun`, and a *task* is one of the processes that a step starts.

use rangeshim_protocol::vars;

/// The names under which MPI's launcher is installed.
pub const MPI_LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "mpirun.openmpi", "mpiexec.openmpi"];

/// The names of the environment variables in which a launcher such as `srun` or `mpirun` gives each process its number,
/// and the count of the processes that it has started.
struct TaskVariables {
    number: &'static str,
    count: &'static str,
}

/// The environment variables in which each known launcher numbers its processes, in the order in which they are tried.
/// MPI's come first: when `mpirun` runs inside a Slurm allocation, Slurm's variables count `mpirun`'s daemons, and not
/// its ranks.
const TASK_VARIABLES: [TaskVariables; 4] = [
    TaskVariables { number: "OMPI_COMM_WORLD_RANK", count: "OMPI_COMM_WORLD_SIZE" },
    TaskVariables { number: "MV2_COMM_WORLD_RANK", count: "MV2_COMM_WORLD_SIZE" },
    TaskVariables { number: "PMI_RANK", count: "PMI_SIZE" },
    TaskVariables { number: "SLURM_PROCID", count: "SLURM_STEP_NUM_TASKS" },
];

/// This process's number among the processes (tasks) that one `srun` or `mpirun` has started, and their count.
#[derive(Clone, Copy)]
pub struct TaskPlace {
    /// This process's number, from 0, among those that `srun` or `mpirun` has started.
    pub number: u32,
    /// How many processes `srun` or `mpirun` has started.
    pub count: u32,
}

/// Returns this process's number among those that one `srun` or `mpirun` has started, and their count, from the first
/// pair of `TASK_VARIABLES` that is set. Returns `None` if no pair is, or if the variables are only inherited from the
/// interactive shell of `srun --pty bash`.
pub fn task() -> Option<TaskPlace> {
    let read_number = |name| vars::get(name)?.parse().ok();
    let place = TASK_VARIABLES
        .iter()
        .find_map(|names| Some(TaskPlace { number: read_number(names.number)?, count: read_number(names.count)? }))?;
    // An `mpirun` that was typed into the shell of `srun --pty bash` does start several processes, although they
    // inherit that shell's Slurm variables. Open MPI sets the first of these two variables, and MPICH's `mpirun` the
    // second.
    let is_by_mpirun = ["OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"].into_iter().any(|name| vars::get(name).is_some());
    (is_by_mpirun || !is_typed_in_srun_shell()).then_some(place)
}

/// Whether `rangeshim` was typed into the interactive shell of `srun --pty bash`. It then inherits the variables of
/// Slurm task 0, but is the only `rangeshim` process: the other tasks of that `srun` have no terminal, and run nothing.
fn is_typed_in_srun_shell() -> bool {
    let has_terminal = vars::get("SLURM_PTY_PORT").is_some() && vars::get("SLURM_PROCID").as_deref() == Some("0");
    let task_pid = vars::get("SLURM_TASK_PID").and_then(|pid| pid.parse::<i32>().ok());
    // `SLURM_TASK_PID` is the process that `srun` has started. If that is `rangeshim` itself, as in
    // `srun --pty rangeshim …`, then we were not typed into an interactive shell.
    let are_we_the_task = task_pid == Some(std::process::id() as i32);
    if !has_terminal || are_we_the_task {
        return false;
    }
    // `task_line` is the command line of the process that `srun` has started. It is taken for an interactive shell if
    // all its arguments are options: `bash -l` is one, and `bash job.sh` is not. A line that cannot be read counts as
    // empty, and so as a shell's.
    let task_line = task_pid.and_then(|pid| procfs::process::Process::new(pid).ok()?.cmdline().ok());
    task_line.unwrap_or_default().iter().skip(1).all(|word| word.starts_with('-'))
}

/// This process's number among those that one `srun` or `mpirun` has started, even if their count is not known.
pub fn task_number() -> Option<u32> {
    if let Some(task) = task() {
        return Some(task.number);
    }
    // Return `None` unless an `srun` or `mpirun` has started this process. Without this check, a `SLURM_PROCID`
    // inherited from a batch script or an interactive shell would be mistaken for this process's number.
    step()?;
    ["PMIX_RANK", "SLURM_PROCID"].into_iter().find_map(vars::get)?.parse().ok()
}

/// Returns a name that all processes of one `srun` or `mpirun` share, such as `slurm-1234.0`, and that is safe in a
/// file name.
pub fn step() -> Option<String> {
    let name = mpi_step().or_else(slurm_step)?;
    Some(name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_"))
}

/// Returns a name for the `mpirun` that has started us, made from its PMIx namespace. Returns `None` if there is no
/// namespace, or if Slurm has made it.
fn mpi_step() -> Option<String> {
    let namespace = vars::get("PMIX_NAMESPACE").filter(|name| !name.starts_with("slurm."))?;
    Some(format!("mpi-{namespace}"))
}

/// Returns a name for the Slurm job step that we run in, or `None` if there is none or it is only an interactive shell.
fn slurm_step() -> Option<String> {
    let job = vars::get("SLURM_JOB_ID")?;
    let step = vars::get("SLURM_STEP_ID")?;
    (!is_typed_in_srun_shell()).then(|| format!("slurm-{job}.{step}"))
}
