//! Works out what this `rangeshim` process starts: all of a job, one node of several, or a single rank.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use rangeshim_protocol::vars;

use super::command_line::{base_name, value_of};
use crate::base::launcher::{self, TaskPlace};
use crate::base::output;
use crate::cli;

/// The programs and Python modules that start the ranks of one node.
const NODE_LAUNCHERS: [&str; 4] = ["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"];

/// The options of `torchrun` and its like that take no value. The word after such an option may be the training script.
const OPTIONS_WITHOUT_VALUE: [&str; 7] =
    ["-m", "--module", "--standalone", "--no-python", "--no_python", "--run-path", "--run_path"];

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
                         on a file system that they all see";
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
    /// srun -n 4 rangeshim … -- torchrun train.py            Node { of: 4 }
    /// srun -n 4 rangeshim … -- torchrun --standalone …      Alone
    /// srun -n 4 rangeshim … -- python train.py              Rank { number: 0 to 3, of: 4 }
    /// ```
    ///
    /// Two kinds of launcher matter. One like `torchrun` is in the job's command line, and starts a node's ranks. One
    /// like `srun` or `mpirun` is outside it, and may have started several `rangeshim` processes. If there is only the
    /// first kind, its options give the number of nodes.
    fn infer(job: &[OsString]) -> Result<Role> {
        let node_launcher_at = job.iter().position(|word| NODE_LAUNCHERS.contains(&base_name(&word.to_string_lossy())));
        let node_launcher_line = node_launcher_at.map(|at| &job[at..]);
        let task_among_several = launcher::task().filter(|task| task.count > 1);
        Ok(match (node_launcher_line, task_among_several) {
            (Some(line), _) if words_before_script(line).contains(&"--standalone") => Role::Alone,
            (Some(_), Some(task)) => Role::Node { of: task.count },
            (Some(line), None) => Role::Node { of: stated_nodes(line)? },
            (None, Some(TaskPlace { number, count })) => Role::Rank { number, of: count },
            (None, None) => Role::Alone,
        })
    }

    /// How many `rangeshim` processes the job has, this one included.
    pub(super) fn task_count(self) -> u32 {
        match self {
            Role::Alone => 1,
            Role::Node { of } | Role::Rank { of, .. } => of,
        }
    }
}

/// Returns the launcher's own words: `torchrun --nnodes 4` from `torchrun --nnodes 4 train.py --nnodes 9`. The script's
/// arguments are left out, because they may have the same names as the launcher's.
fn words_before_script(argv: &[OsString]) -> Vec<&str> {
    let mut words: Vec<_> = argv.iter().map(|word| word.to_str().unwrap_or("")).collect();
    // The script is the first word that is neither an option nor an option's value. A word that ends in `.py` is taken
    // for the script even after an option, because that option may be an unknown one that takes no value.
    let is_script = |previous: &str, word: &str| {
        let is_option_value =
            previous.starts_with('-') && !previous.contains('=') && !OPTIONS_WITHOUT_VALUE.contains(&previous);
        // `launch` is the subcommand in `accelerate launch`, so it is not taken for the script.
        !word.starts_with('-') && word != "launch" && (!is_option_value || word.ends_with(".py"))
    };
    if let Some(script_at) = (1..words.len()).find(|&at| is_script(words[at - 1], words[at])) {
        words.truncate(script_at);
    }
    words
}

/// Returns the number of nodes that a launcher's options or `PET_NNODES` name, or else 1. Fails for an elastic job's
/// range, such as `--nnodes 1:4`.
fn stated_nodes(argv: &[OsString]) -> Result<u32> {
    let words = words_before_script(argv);
    let given = value_of(&words, &["--nnodes", "--num_machines", "--num-machines"]);
    // torchrun reads `PET_NNODES` as the default of its `--nnodes`.
    let text = given.map(String::from).or_else(|| vars::get("PET_NNODES")).unwrap_or_default();
    let (fewest, most) = text.split_once(':').unwrap_or((&text, &text));
    ensure!(fewest == most, "this job may have {fewest} to {most} nodes; say how many it will have with --nodes N");
    Ok(most.parse().unwrap_or(1).max(1))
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
        for script in [
            "--nproc-per-node 8 train.py",
            "--nproc-per-node=8 -m train",
            "--standalone train.sh",
            "--verbose train.py",
        ] {
            assert_eq!(nodes(&format!("torchrun {script} --nnodes 9")), Some(1), "{script}");
        }
        assert_eq!(nodes("torchrun --nnodes=1:4 train.py"), None);
    }
}
