//! What this process's job will start: all of a job, one node of several, or a single rank.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use rangeshim_protocol::vars;

use super::command_line::{base_name, value_of};
use crate::base::{launcher, output};
use crate::cli;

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
        let agent = words.iter().position(|word| AGENTS.contains(&base_name(word)));
        let role = match (nodes, launcher::task().filter(|(_, of)| *of > 1), agent) {
            (Some(of), ..) => Role::Node { of },
            (.., Some(agent)) if own_words(&start.job[agent..]).contains(&"--standalone") => Role::Alone,
            (_, Some((_, of)), Some(_)) => Role::Node { of },
            (_, Some((number, of)), None) => Role::Rank { number, of },
            (.., Some(agent)) => Role::Node { of: stated_nodes(&start.job[agent..])? },
            _ => Role::Alone,
        };
        let role = if role == (Role::Node { of: 1 }) { Role::Alone } else { role };
        if role != Role::Alone && start.out.is_none() && launcher::step().is_none() {
            let fault = "this job has other nodes or tasks, which must share a run directory: give each the same --out DIR, \
                         on a file system that they all see";
            ensure!(start.dry_run, fault);
            output::warn(fault);
        }
        Ok(role)
    }
}

/// The words of a launcher's line up to its script, whose own arguments may have the same names.
fn own_words(argv: &[OsString]) -> Vec<&str> {
    const NO_VALUE: [&str; 7] =
        ["-m", "--module", "--standalone", "--no-python", "--no_python", "--run-path", "--run_path"];
    let words: Vec<_> = argv.iter().map(|word| word.to_str().unwrap_or("")).collect();
    let is_script = |pair: &[&str]| {
        let is_value = pair[0].starts_with('-') && !pair[0].contains('=') && !NO_VALUE.contains(&pair[0]);
        !pair[1].starts_with('-') && pair[1] != "launch" && (!is_value || pair[1].ends_with(".py"))
    };
    words[..words.windows(2).position(is_script).map_or(words.len(), |at| at + 1)].to_vec()
}

/// The number of nodes that a launcher's arguments name.
fn stated_nodes(argv: &[OsString]) -> Result<u32> {
    let words = own_words(argv);
    let given = value_of(&words, &["--nnodes", "--num_machines", "--num-machines"]);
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
