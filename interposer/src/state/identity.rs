//! Works out a process's rank number, from its launcher's environment variables or else from its communicators. That is
//! done at the first communicator, because launchers set the variables late (rule 6).

use rangeshim_protocol::journal::Identity;
use rangeshim_protocol::vars;

use crate::base::log::warn_once;
use crate::cuda::nccl::Shape;

/// The names of the environment variables by which one launcher, such as torchrun or mpirun, tells a process its rank.
struct LauncherVariables {
    rank: &'static str,
    /// The first of these environment variables that is set gives the number of ranks in the job.
    world_size: &'static [&'static str],
    /// The environment variable that gives the rank's index on its node.
    local_rank: &'static str,
}

/// The launchers' variables, in the order in which they are tried. A launcher that can run inside another comes first:
/// under `srun torchrun`, Slurm's variables number torchrun's agents and not the ranks.
const LAUNCHERS: [LauncherVariables; 8] = [
    LauncherVariables { rank: vars::RANK, world_size: &[], local_rank: "LOCAL_RANK" },
    LauncherVariables { rank: "RANK", world_size: &["WORLD_SIZE"], local_rank: "LOCAL_RANK" },
    LauncherVariables {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    },
    LauncherVariables {
        rank: "MV2_COMM_WORLD_RANK",
        world_size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: "MV2_COMM_WORLD_LOCAL_RANK",
    },
    LauncherVariables { rank: "PMI_RANK", world_size: &["PMI_SIZE"], local_rank: "MPI_LOCALRANKID" },
    LauncherVariables { rank: "PALS_RANKID", world_size: &[], local_rank: "PALS_LOCAL_RANKID" },
    LauncherVariables { rank: "PMIX_RANK", world_size: &["SLURM_STEP_NUM_TASKS"], local_rank: "SLURM_LOCALID" },
    LauncherVariables {
        rank: "SLURM_PROCID",
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
    },
];

/// This constant and the next are the values of `Identity::source` for a rank number that no environment variable gave.
pub const COMMUNICATOR: &str = "communicator";
pub const DEFAULT: &str = "default";

/// Works out this process's rank number, its index on the node (`local_rank`) and the job's size. The first launcher in
/// `LAUNCHERS`, such as torchrun, mpirun or Slurm, whose environment variables are set and plausible decides. Without
/// one, the rank comes from `shape`, the size of the process's newest communicator and its rank number there.
/// `variable` looks a variable up. `device`, the process's GPU, is the local rank if no variable gives one.
pub fn identify(variable: impl Fn(&str) -> Option<String>, shape: Option<Shape>, device: u32) -> Identity {
    let number = |name: &str| {
        let text = variable(name)?;
        if text.parse::<u32>().is_err() && name == vars::RANK {
            warn_once!("{name}: `{text}` is not a rank; it is ignored");
        }
        text.parse::<u32>().ok()
    };
    let nranks = shape.map_or(1, |shape| shape.nranks);
    // Find out whether this process is in a Slurm job step, which is what `srun` starts. A batch script is outside any
    // step. Slurm gives such a script the task number 0, and every process that the script starts inherits that 0, so
    // it is not a rank number.
    let is_in_step = ["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"].into_iter().any(|name| variable(name).is_some());
    // Find out whether this process was started from an interactive `srun --pty` shell, and so has inherited that
    // shell's task number. `SLURM_PTY_PORT` shows such an `srun`. Its task is a shell unless the task's pid is our own.
    let is_in_terminal = variable("SLURM_PTY_PORT").is_some() && number("SLURM_TASK_PID") != Some(std::process::id());
    let is_inherited = |name: &str| match name {
        "SLURM_PROCID" => !is_in_step || is_in_terminal,
        // An interactive Slurm shell passes these variables on to all its processes. But an `mpirun` in that shell sets
        // them anew, to real rank numbers. We can tell that case, because `mpirun` also sets `MPI_LOCALRANKID`.
        "PMI_RANK" | "PMIX_RANK" => is_in_terminal && variable("MPI_LOCALRANKID").is_none(),
        _ => false,
    };
    for launcher in LAUNCHERS {
        let Some(rank) = number(launcher.rank) else { continue };
        let world_size = launcher.world_size.iter().find_map(|name| number(name));
        // If the launcher's world size is smaller than the communicator, its variables number something other than
        // ranks, such as nodes.
        let is_too_small = world_size.is_some_and(|size| size < nranks);
        if is_too_small || (rank == 0 && is_inherited(launcher.rank)) {
            continue;
        }
        let mut local_rank = number(launcher.local_rank);
        // Fall back on Slurm's index on the node, except under torchrun (`RANK`), where Slurm numbers torchrun's agents
        // and not the ranks.
        if local_rank.is_none() && launcher.rank != "RANK" {
            local_rank = number("SLURM_LOCALID");
        }
        return Identity { rank, local_rank: local_rank.unwrap_or(device), world_size, source: launcher.rank.into() };
    }
    Identity { local_rank: number("LOCAL_RANK").unwrap_or(device), ..from_communicator(shape, device) }
}

/// Makes an identity from `shape`, a communicator's size and this rank's number in it. That is for when no environment
/// variable can give the rank, as with several GPUs in a process. A communicator of one rank or of unknown size says
/// nothing about the job, so the rank is then 0, with the source `DEFAULT`.
pub fn from_communicator(shape: Option<Shape>, device: u32) -> Identity {
    let (rank, source) = match shape {
        Some(shape) if shape.nranks > 1 => (shape.rank, COMMUNICATOR),
        _ => (0, DEFAULT),
    };
    Identity { rank, local_rank: device, world_size: None, source: source.into() }
}

/// Where a rank's number comes from, which decides whether a later communicator changes the number.
///
/// Without a launcher, the largest communicator numbers the ranks. Take the last of a job's four workers:
///
/// ```text
/// joins                                      as member   its number   why
/// a tensor-parallel pair                     1 of 2      1            the first with several ranks
/// all workers                                3 of 4      3            larger
/// all workers, in reverse order              0 of 4      3            the first among equals stays
/// the second one, shrunk by a dead worker    2 of 3      3            the survivors' numbers still differ
/// that one, grown by a new worker            2 of 4      2            the newcomer has the number 3
/// ```
///
/// A split is never larger than its parent, which the rank has joined before, so a split changes no number.
#[derive(Debug, Default, PartialEq)]
pub enum NumberSource {
    /// The rank has yet to join a communicator with several ranks, which may confirm or change its number.
    #[default]
    Guess,
    /// A launcher's environment variable gave the rank number, so a larger communicator does not change it.
    Launcher,
    Communicator {
        nranks: u32,
        /// The ids of the communicator that gave the rank its number, and of all that `ncclCommShrink` has derived from
        /// it.
        lineage: Vec<u64>,
    },
}

impl NumberSource {
    /// Returns where the rank number in `identity` came from. The rank was given `identity` on joining the communicator
    /// `id`.
    pub fn of(identity: &Identity, id: u64, shape: Option<Shape>) -> NumberSource {
        // A rank number is settled only by joining a communicator of two or more ranks. If the communicator has one
        // rank, or its size is unknown, the number stays a guess, which the next communicator may replace.
        match shape {
            Some(Shape { nranks: nranks @ 2.., .. }) if identity.source == COMMUNICATOR => {
                NumberSource::Communicator { nranks, lineage: vec![id] }
            }
            Some(Shape { nranks: 2.., .. }) => NumberSource::Launcher,
            _ => NumberSource::Guess,
        }
    }

    /// If the rank's number comes from a communicator, and the new communicator `id` is larger, notes that the number
    /// now comes from `id`. Returns whether it does.
    pub fn take_if_larger(&mut self, id: u64, shape: Shape) -> bool {
        let is_larger = matches!(self, NumberSource::Communicator { nranks, .. } if shape.nranks > *nranks);
        if is_larger {
            *self = NumberSource::Communicator { nranks: shape.nranks, lineage: vec![id] };
        }
        is_larger
    }

    /// Notes that the communicator `parent` has been shrunk to the communicator `id`. The rank keeps its number. If
    /// that number came from `parent`, or from a communicator that was shrunk to it, `id` is remembered: a communicator
    /// that is later grown from `id` will then renumber the rank.
    pub fn follow_shrink(&mut self, parent: u64, id: u64) {
        if let NumberSource::Communicator { lineage, .. } = self
            && lineage.contains(&parent)
        {
            lineage.push(id);
        }
    }

    /// Decides whether the rank must take its number from the communicator `id`, which was grown from `parent`, and
    /// notes it if so. It must if `id` descends from the communicator that gave its present number, because the newly
    /// added ranks know no other numbering. Otherwise it must only if `id` is larger than that communicator.
    pub fn take_grown(&mut self, parent: u64, id: u64, shape: Shape) -> bool {
        if matches!(self, NumberSource::Communicator { lineage, .. } if lineage.contains(&parent)) {
            *self = NumberSource::Communicator { nranks: shape.nranks, lineage: vec![id] };
            return true;
        }
        self.take_if_larger(id, shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_larger_communicator_or_a_regrown_one_changes_a_number_and_none_changes_a_launchers() {
        let of_size = |nranks| Shape::new(nranks, 0).unwrap();
        let mut source = NumberSource::of(&from_communicator(Some(of_size(2)), 0), 1, Some(of_size(2)));
        assert!(source.take_if_larger(2, of_size(4)));
        assert!(!source.take_if_larger(3, of_size(4)));
        assert!(!source.take_grown(1, 4, of_size(3)));
        source.follow_shrink(2, 5);
        assert!(source.take_grown(5, 6, of_size(4)));
        assert!(!NumberSource::Launcher.take_if_larger(7, of_size(99)));
        assert!(!NumberSource::Launcher.take_grown(7, 8, of_size(99)));
    }

    /// Rank, local rank and source for member 3 of `nranks`, on GPU 7.
    fn identity(environment: &str, nranks: i32) -> (u32, u32, String) {
        let variable = |name: &str| {
            environment.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let found = identify(variable, Shape::new(nranks, 3.min(nranks - 1)), 7);
        (found.rank, found.local_rank, found.source)
    }

    #[test]
    fn sources_are_tried_in_order() {
        let slurm = "SLURM_PROCID=4 SLURM_NTASKS=8 SLURM_LOCALID=0";
        let mpi = format!("{slurm} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1");
        let torch = format!("{mpi} RANK=6 WORLD_SIZE=8 LOCAL_RANK=2");
        assert_eq!(identity("", 8), (3, 7, "communicator".into()));
        assert_eq!(identity(slurm, 8), (4, 0, "SLURM_PROCID".into()));
        assert_eq!(identity(&mpi, 8), (5, 1, "OMPI_COMM_WORLD_RANK".into()));
        assert_eq!(identity(&torch, 8), (6, 2, "RANK".into()));
        assert_eq!(identity(&format!("{torch} RANGESHIM_RANK=9"), 8), (9, 2, "RANGESHIM_RANK".into()));
    }

    #[test]
    fn a_source_that_is_too_small_or_no_number_is_skipped() {
        assert_eq!(identity("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_LOCALID=0", 8), (3, 7, "communicator".into()));
        assert_eq!(identity("RANK=0 WORLD_SIZE=1 PMI_RANK=2 PMI_SIZE=8", 8).2, "PMI_RANK");
        assert_eq!(identity("RANK=-1 LOCAL_RANK=1", 8), (3, 1, "communicator".into()));
    }

    #[test]
    fn slurms_task_0_is_believed_only_in_a_task_that_srun_started() {
        let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0";
        let by_communicator = (3, 7, "communicator".into());
        let step = format!("{batch} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8");
        let terminal = format!("{step} PMIX_RANK=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=");
        assert_eq!(
            [identity(batch, 8), identity("SLURM_PROCID=0", 8)],
            [by_communicator.clone(), by_communicator.clone()]
        );
        assert_eq!(
            [identity(&format!("{terminal}1"), 8), identity(&step, 8)],
            [by_communicator, (0, 0, "SLURM_PROCID".into())]
        );
        assert_eq!(identity(&format!("{terminal}{}", std::process::id()), 8).2, "PMIX_RANK");
    }

    #[test]
    fn a_communicator_of_one_tells_nothing() {
        assert_eq!(identity("", 1), (0, 7, "default".into()));
    }
}
