//! The examples at the end of each command's `--help`.

pub const OVERVIEW: &str = "\
Examples:
  # Find out why a job is slow
  rangeshim explain -- torchrun --nproc-per-node 2 train.py

  # List its collectives, and then profile the third reduce-scatter with Nsight Compute
  rangeshim list -- torchrun --nproc-per-node 2 train.py
  rangeshim ncu --select op=reduce_scatter,skip=2 -- torchrun --nproc-per-node 2 train.py

  # Show the options of a command, with more examples
  rangeshim explain --help";

pub const EXPLAIN: &str = "\
Examples:
  # Measure 20 s after start-up, print the result, and let the job run on
  rangeshim explain -- torchrun --nproc-per-node 2 train.py

  # Measure for a minute, and then end the job
  rangeshim explain --for 60s --stop-after -- torchrun --nproc-per-node 2 train.py";

pub const NCU: &str = "\
Examples:
  # Profile the third reduce-scatter on rank 0
  rangeshim ncu --select op=reduce_scatter,skip=2 -- torchrun --nproc-per-node 2 train.py

  # Measure the DRAM traffic of an all-gather on rank 1
  rangeshim ncu --select op=allgather,skip=2 --ranks 1 --metrics dram -- torchrun train.py";

pub const COUNTERS: &str = "\
Examples:
  # Measure the NVLink traffic of the third all-reduce
  rangeshim counters --select op=allreduce,skip=2 --metrics nvlink -- torchrun train.py

  # Measure every distinct collective of a training step, and then end the job
  rangeshim counters --each --stop-after -- torchrun --nproc-per-node 2 train.py";

pub const NSYS: &str = "\
Example:
  # Skip 100 NCCL calls, and trace the next 50. `rangeshim list` gives the values for a step
  rangeshim nsys --select skip=100,span=50 -- torchrun --nproc-per-node 2 train.py";

pub const RUN: &str = "\
Examples:
  # Time every collective on every rank, and then print the times
  rangeshim run --time -- torchrun --nproc-per-node 2 train.py
  rangeshim report

  # Measure nothing, but end the job if it hangs for 10 minutes, and say why it hung
  rangeshim run --stall-timeout 10m -- torchrun --nproc-per-node 2 train.py";

pub const LIST: &str = "\
Example:
  # Run the job until its NCCL calls repeat, end it, and list those calls
  rangeshim list -- torchrun --nproc-per-node 2 train.py";

pub const REPORT: &str = "\
Examples:
  # Print the results of the latest run
  rangeshim report

  # Save them as a web page
  rangeshim report --format html > report.html

  # Show what changed between two runs, made with `--out before` and `--out after`
  rangeshim report after --compare before";

pub const STATUS: &str = "\
Example:
  # Start a job under rangeshim. When it hangs, ask from another terminal which rank is at fault
  rangeshim run --out my-run -- torchrun --nproc-per-node 2 train.py
  rangeshim status my-run";

pub const POLICY: &str = "\
Examples:
  # Start a job that follows a policy file
  rangeshim run --policy job.policy --out my-run -- torchrun --nproc-per-node 2 train.py

  # Later, from another terminal, find out why it is slow. The report can take a minute
  rangeshim policy set job.policy --explain
  rangeshim report my-run";

pub const POLICY_SET: &str = "\
Examples:
  # Find out why the running job is slow
  rangeshim policy set job.policy --explain

  # Measure the DRAM traffic of one of its next all-reduces
  rangeshim policy set job.policy --select op=allreduce --metrics dram";

pub const POLICY_SHOW: &str = "\
Example:
  # Print what the job has been asked to measure
  rangeshim policy show job.policy";

pub const POLICY_CLEAR: &str = "\
Example:
  # Stop measuring, and let the job run on
  rangeshim policy clear job.policy";

pub const DOCTOR: &str = "\
Example:
  # Check this machine, and the NCCL that your job's Python uses
  rangeshim doctor --python .venv/bin/python";

pub const DEMO: &str = "\
Example:
  # Use a GPU if there is one, and otherwise CPU stand-ins for CUDA and NCCL
  rangeshim demo";

pub const DEMO_JOB: &str = "\
Example:
  # List the built-in job's collectives
  rangeshim list -- rangeshim demo-job";

pub const LIB_PATH: &str = "\
Example:
  # Preload the library by hand, so that `rangeshim status my-run` can read the job
  LD_PRELOAD=$(rangeshim lib-path) RANGESHIM_DIR=$PWD/my-run torchrun train.py";

pub const COMPLETIONS: &str = "\
Example:
  # Turn on tab completion in this bash session
  source <(rangeshim completions bash)";

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory, Parser};

    use crate::cli::Cli;

    /// Without a terminal, clap breaks longer lines, and a broken command cannot be pasted.
    const HELP_WIDTH: usize = 100;

    fn check_examples(command: &Command) {
        let name = command.get_name();
        let examples = command.get_after_help().unwrap_or_else(|| panic!("`{name}` has no example")).to_string();
        for line in examples.lines() {
            assert!(line.len() <= HELP_WIDTH, "{line}");
            if line.starts_with("  rangeshim ") && !line.ends_with("--help") {
                let words = line.split_whitespace().take_while(|word| *word != ">");
                Cli::try_parse_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
            }
        }
        command.get_subcommands().filter(|it| !it.is_hide_set()).for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_can_be_pasted() {
        check_examples(&Cli::command());
    }
}
