//! Works out what this `rangeshim` process starts: all of a job, one node of several, or a single rank.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use super::node_count::{self, NodeLauncher};
use crate::base::launcher::{self, TaskPlace};
use crate::base::output;
use crate::cli;

/// Which part of a distributed job this `rangeshim` process starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// This process starts the whole job.
    Alone,
    /// This process starts one node's launcher, such as `torchrun`, in a job of `of` nodes. Unlike a process that
    /// starts a single rank, it can run the job several times.
    Node { of: u32 },
    /// This process was started by `srun` or `mpirun`, and starts one rank: rank `number`, out of `of` ranks.
    Rank { number: u32, of: u32 },
}

impl Role {
    /// Works out whether this process starts a whole job, one node or one rank. `nodes` is the value of `--nodes`;
    /// without it, the role is inferred from the job's command line and our environment. The only node of a job counts
    /// as `Alone`. Fails if the job has other `rangeshim` processes, and there is no way to agree with them on a
    /// directory for the results.
    pub fn of(start: &cli::Start, nodes: Option<u32>) -> Result<Role> {
        let role = match nodes {
            Some(of) => Role::Node { of },
            None => Role::infer(&start.job)?,
        };
        let role = if role == (Role::Node { of: 1 }) { Role::Alone } else { role };
        // All of a job's `rangeshim` processes must write to one results directory. Without `--out`, that is named
        // after the id of the Slurm job step or MPI job (`launcher::step`). With neither, they cannot find each other.
        if role != Role::Alone && start.out.is_none() && launcher::step().is_none() {
            let fault = "this job has other nodes or tasks, which must share a run directory: give each the same --out DIR, \
                         on a file system that they all see. To profile this node alone, give --nodes 1";
            // A job whose nodes cannot agree on a results directory is refused. `--dry-run` starts no job, so it goes
            // on with a warning.
            ensure!(start.dry_run, fault);
            output::warn(fault);
        }
        Ok(role)
    }

    /// Infers which part of the job this process starts, from the `job`'s command line and from the environment
    /// variables of an `srun` or `mpirun` that started us.
    ///
    /// ```text
    /// rangeshim … -- python train.py                        Alone
    /// rangeshim … -- torchrun --nnodes 4 train.py           Node { of: 4 }
    /// rangeshim … -- vllm serve MODEL --nnodes 4            Node { of: 4 }
    /// srun -n 4 rangeshim … -- torchrun train.py            Node { of: 4 }
    /// srun -n 4 rangeshim … -- torchrun --standalone …      Alone
    /// srun -n 4 rangeshim … -- python train.py              Rank { number: 0 to 3, of: 4 }
    /// ```
    ///
    /// Two kinds of launcher matter. One like `torchrun` is in the job's command line, and starts a node's ranks. One
    /// like `srun` or `mpirun` is outside it, and may have started several `rangeshim` processes. If there is only the
    /// first kind, its options give the number of nodes. A server that starts its own node's ranks is of that kind too.
    fn infer(job: &[OsString]) -> Result<Role> {
        let task_among_several = launcher::task().filter(|task| task.count > 1);
        if let Some(node_launcher) = NodeLauncher::of(job) {
            return Ok(match task_among_several {
                _ if node_launcher.is_standalone() => Role::Alone,
                Some(task) => Role::Node { of: task.count },
                None => Role::Node { of: node_launcher.nodes()? },
            });
        }
        Ok(match (node_count::stated_by_program(job), task_among_several) {
            (Some(of), None) => Role::Node { of },
            // With more tasks than nodes, the program is told of its node although it is a single rank.
            (Some(of), Some(task)) if task.count == of => Role::Node { of },
            (_, Some(TaskPlace { number, count })) => Role::Rank { number, of: count },
            (None, None) => Role::Alone,
        })
    }

    /// The number of nodes that the `job`'s own options state, if that is several. Under `srun` or `mpirun` it is
    /// `None`, since the number then follows from their tasks.
    pub(super) fn several_nodes_in(job: &[OsString]) -> Option<u32> {
        match Role::infer(job) {
            Ok(Role::Node { of: of @ 2.. }) if launcher::step().is_none() => Some(of),
            _ => None,
        }
    }

    /// How many `rangeshim` processes the job has, this one included.
    pub(super) fn task_count(self) -> u32 {
        match self {
            Role::Alone => 1,
            Role::Node { of } | Role::Rank { of, .. } => of,
        }
    }
}
