//! Reads from a job's command line on how many nodes that line is started.
//!
//! ```text
//! torchrun --nnodes 4 train.py                       4, by the launcher's own options
//! python serve.py --nnodes 2 --node-rank 1           2, since the line says which of them it is
//! vllm serve MODEL --nnodes 2                        2, since vLLM takes a missing --node-rank for 0
//! python submit.py --nnodes 2                        not stated: this program may start the nodes itself
//! ```

use std::ffi::OsString;

use anyhow::{Result, ensure};
use rangeshim_protocol::vars;

use super::command_line::{base_name, program_in, value_of};
use crate::base::launcher::MPI_LAUNCHERS;

/// The programs and Python modules that start the ranks of one node, and take a script with arguments of its own.
const NODE_LAUNCHERS: [&str; 4] = ["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"];

/// The options of `torchrun` and its like that take no value. The word after such an option may be the training script.
const OPTIONS_WITHOUT_VALUE: [&str; 7] =
    ["-m", "--module", "--standalone", "--no-python", "--no_python", "--run-path", "--run_path"];

/// The options that give the number of a job's nodes, and those that say which of the nodes a line is for.
const COUNT_OPTIONS: [&str; 5] = ["--nnodes", "--num_nodes", "--num-nodes", "--num_machines", "--num-machines"];
const PLACE_OPTIONS: [&str; 4] = ["--node-rank", "--node_rank", "--machine_rank", "--machine-rank"];

/// These servers are always started once on each node, and their first node needs no `--node-rank`.
const SERVERS: [&str; 2] = ["vllm", "sglang"];
/// vLLM's short form of `--nnodes`.
const VLLM_COUNT_OPTION: &str = "-n";

/// Like MPI's launcher, these start all ranks on all nodes themselves, so the options that follow are those of a rank.
const WHOLE_JOB_LAUNCHERS: [&str; 2] = ["horovodrun", "srun"];

/// The options of a launcher such as `torchrun`, which starts the ranks of one node.
pub struct NodeLauncher<'a> {
    /// The launcher's own words: `torchrun --nnodes 4` from `torchrun --nnodes 4 train.py --nnodes 9`. The script's
    /// arguments are left out, because they may have the same names as the launcher's.
    words: Vec<&'a str>,
}

impl NodeLauncher<'_> {
    /// Finds such a launcher in the command line `job`.
    pub fn of(job: &[OsString]) -> Option<NodeLauncher<'_>> {
        let launcher_at = job.iter().position(|word| NODE_LAUNCHERS.contains(&base_name(&word.to_string_lossy())))?;
        let mut words = Vec::from_iter(job[launcher_at..].iter().map(|word| word.to_str().unwrap_or("")));
        if let Some(script_at) = (1..words.len()).find(|&at| is_script(words[at - 1], words[at])) {
            words.truncate(script_at);
        }
        Some(NodeLauncher { words })
    }

    pub fn is_standalone(&self) -> bool {
        self.words.contains(&"--standalone")
    }

    /// The number of nodes that the launcher's options or `PET_NNODES` name, or else 1. Fails for an elastic job's
    /// range, such as `--nnodes 1:4`.
    pub fn nodes(&self) -> Result<u32> {
        let given = value_of(&self.words, &COUNT_OPTIONS);
        // torchrun reads `PET_NNODES` as the default of its `--nnodes`.
        let text = given.map(String::from).or_else(|| vars::get("PET_NNODES")).unwrap_or_default();
        let (fewest, most) = text.split_once(':').unwrap_or((&text, &text));
        ensure!(fewest == most, "this job may have {fewest} to {most} nodes; say how many it will have with --nodes N");
        Ok(most.parse().unwrap_or(1).max(1))
    }
}

/// Whether `word` is a launcher's script, which is its first word that is neither an option nor an option's value. A
/// word that ends in `.py` is taken for the script even after an option, because that option may be an unknown one
/// that takes no value.
fn is_script(previous: &str, word: &str) -> bool {
    let is_option_value =
        previous.starts_with('-') && !previous.contains('=') && !OPTIONS_WITHOUT_VALUE.contains(&previous);
    // `launch` is the subcommand in `accelerate launch`, so it is not taken for the script.
    !word.starts_with('-') && word != "launch" && (!is_option_value || word.ends_with(".py"))
}

/// The number of nodes of a `job` that has no [`NodeLauncher`], if its own options show that it is one node of so many.
pub fn stated_by_program(job: &[OsString]) -> Option<u32> {
    let words = Vec::from_iter(job.iter().map(|word| word.to_string_lossy().into_owned()));
    let words = words.get(program_in(&words)..)?;
    let program = base_name(words.first()?);
    if MPI_LAUNCHERS.contains(&program) || WHOLE_JOB_LAUNCHERS.contains(&program) {
        return None;
    }
    let mut count = value_of(words, &COUNT_OPTIONS);
    let server = server_in(words);
    if let Some(("vllm", arguments)) = server {
        count = count.or_else(|| value_of(arguments, &[VLLM_COUNT_OPTION]));
    }
    let is_one_node = server.is_some() || value_of(words, &PLACE_OPTIONS).is_some();
    count?.parse().ok().filter(|count| is_one_node && *count != 0)
}

/// The one of the [`SERVERS`] that `words` start, with its arguments. It may be a program, as in `vllm serve`, or the
/// package of a module, as in `python -m sglang.launch_server`.
fn server_in(words: &[String]) -> Option<(&'static str, &[String])> {
    (0..words.len()).find_map(|at| {
        let is_module = at != 0 && words[at - 1] == "-m";
        let is_serving = words.get(at + 1).is_some_and(|next| next == "serve");
        let name = if is_module { words[at].split('.').next()? } else { base_name(&words[at]) };
        let server = SERVERS.into_iter().find(|server| *server == name && (is_module || is_serving))?;
        Some((server, &words[at + 1..]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn the_number_of_nodes_is_read_in_each_spelling() {
        let nodes = |line: &str| NodeLauncher::of(&words(line)).unwrap().nodes().ok();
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

    #[test]
    fn another_program_is_one_node_if_it_says_which_or_is_a_known_server() {
        for line in [
            "python3 -m sglang.launch_server --tp 16 --nnodes 2 --node-rank 1",
            "python3 -m sglang.launch_server --nnodes=2",
            "sglang serve --model-path m --nnodes 2",
            "uv run /opt/bin/vllm serve m --nnodes 2",
            "nice -n 5 vllm serve m -n 2 -r 1 --headless",
            "python -m vllm.entrypoints.openai.api_server --nnodes 2 --node_rank 1",
            "deepspeed --no_ssh --num_nodes 2 --node_rank 0 train.py",
            "python own.py --num-machines 2 --machine-rank 0",
        ] {
            assert_eq!(stated_by_program(&words(line)), Some(2), "{line}");
        }
        for line in [
            "nice -n 5 vllm serve m",
            "python submit.py --nnodes 2 --backend vllm",
            "python -m sglang.bench_serving -n 2",
            "python train.py --node-rank 0",
            "mpirun -np 16 python train.py --nnodes 2 --node-rank 0",
            "mpirun.openmpi -np 16 python train.py --nnodes 2 --node-rank 0",
            "vllm serve m --nnodes 0",
        ] {
            assert_eq!(stated_by_program(&words(line)), None, "{line}");
        }
    }
}
