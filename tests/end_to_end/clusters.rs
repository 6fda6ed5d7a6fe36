//! Ordinary lines on a cluster: batch scripts, interactive shells, requeued jobs, and launchers with workers of their
//! own.

use std::fs;

use crate::support::{JOB, LIBRARY, NCCL, RANGESHIM, Sandbox};

#[test]
fn processes_of_a_batch_script_are_not_all_task_0() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=2", "-e reduce");
    assert_eq!([0, 1].map(|process| sandbox.timeline(process)), ["[ Reduce ]", "Reduce"]);
}

#[test]
fn a_line_typed_into_the_shell_of_a_step_waits_for_no_other_task() {
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=1";
    let sandbox = Sandbox::new();
    let line = format!(
        "{RANGESHIM} ncu --ncu {} --select reduce -- {JOB} -e reduce; exit",
        crate::support::fixture("ncu").display()
    );
    fs::write(sandbox.path("typed"), format!("export {step} SLURM_TASK_PID=$$\n{line}\n")).unwrap();
    let done = sandbox.finish(sandbox.command("sh").args(["-c", "exec bash <typed"])).succeeded();
    assert!(done.out.contains("#0 rank=0") && !done.err.contains("waiting until"), "{done:?}");
}

#[test]
fn run_starts_its_job_whatever_is_wrong_with_its_folders_and_keeps_an_earlier_attempt() {
    let sandbox = Sandbox::new();
    let again = || sandbox.rangeshim("run --select reduce --out run/ -- JOB reduce 0/say:ran").succeeded();
    again();
    assert!(again().said_once("this one is in").out.contains("ran"));
    assert_eq!(["run", "run-2"].map(|folder| sandbox.journals(folder).len()), [2, 2]);
    for command in ["report run", "status run"] {
        sandbox.rangeshim(command).succeeded().said_once("that later attempt is in run-2");
    }

    std::os::unix::fs::symlink("unmounted", sandbox.path("rangeshim-runs")).unwrap();
    assert_eq!(sandbox.rangeshim("run -- JOB 0/say:ran").succeeded().said_once("runs with no journal").out, "ran\n");
}

#[test]
fn run_leaves_sigpipe_as_it_got_it() {
    let sandbox = Sandbox::new();
    for trap in ["trap '' PIPE", "true"] {
        let ignored = |before: &str| {
            let script = format!("{trap}; {before} grep SigIgn /proc/self/status");
            let mask = sandbox.finish(sandbox.command("sh").args(["-c", &script])).succeeded().out;
            u64::from_str_radix(mask.split_whitespace().last().unwrap(), 16).unwrap() & 1 << 12
        };
        assert_eq!(ignored(&format!("{RANGESHIM} run --")), ignored(""), "{trap}");
    }
}

#[test]
fn variables_are_in_force_until_the_policy_file_is_written() {
    let sandbox = Sandbox::new();
    sandbox
        .rangeshim("run --time --policy later.policy -- JOB allreduce*5 sync")
        .succeeded()
        .said_once("the times are saved");
    fs::write(sandbox.path("touched.policy"), "").unwrap();
    sandbox
        .rangeshim("run --time --policy touched.policy -- JOB allreduce*5 sync")
        .succeeded()
        .said_once("the times are saved");
}

#[test]
fn an_nccl_that_is_preloaded_ahead_is_named() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(JOB, "select=reduce");
    let done = sandbox.finish(job.arg("reduce").env("LD_PRELOAD", format!("{NCCL}:{LIBRARY}"))).succeeded();
    assert!(done.err.contains(&format!("LD_PRELOAD=$LD_PRELOAD:{NCCL}")) && !done.err.contains("static"), "{done:?}");
}

#[test]
fn ray_and_a_hostfile_of_several_nodes_are_refused_with_what_works_and_under_run_warned_of() {
    let sandbox = Sandbox::new();
    for program in ["ray", "deepspeed"] {
        std::os::unix::fs::symlink("/bin/true", sandbox.path(program)).unwrap();
    }
    fs::write(sandbox.path("one"), "a slots=8\n# b slots=8\n").unwrap();
    fs::write(sandbox.path("two"), "a slots=8\nb slots=8\n").unwrap();
    for (job, advice) in [
        ("env A=1 ./ray job submit -- python a.py", "--runtime-env-json"),
        ("./deepspeed -H two a.py", ".deepspeed_env"),
    ] {
        sandbox.rangeshim(&format!("explain -- {job}")).failed_with(advice).said_once("RANGESHIM_EXPLAIN");
        sandbox.rangeshim(&format!("run --dry-run -- {job}")).succeeded().said_once(advice);
    }
    for job in [
        "./deepspeed -H one a.py",
        "./deepspeed --hostfile=two --no_ssh a.py",
        "./deepspeed a.py -H two",
        "./ray status",
    ] {
        sandbox.rangeshim(&format!("explain --dry-run -- {job}")).succeeded().said_nothing();
    }
}

#[test]
fn run_takes_a_count_of_nodes_and_warns_if_they_share_no_run_directory() {
    let sandbox = Sandbox::new();
    let one_of_four = "-- true --nnodes 4 --node-rank 1";
    for line in ["--nodes 4 -- true", one_of_four] {
        sandbox.rangeshim(&format!("run {line}")).succeeded().said_once("Give each the same --out DIR");
    }
    sandbox.rangeshim("run --nodes 4 --out shared -- true").succeeded().said_nothing();
    sandbox.rangeshim(&format!("run --nodes 1 {one_of_four}")).succeeded().said_nothing();
    // One command starts all nodes here, so they all get its run directory.
    sandbox.rangeshim("run -- true srun torchrun --nnodes 4 train.py").succeeded().said_nothing();

    let mut task = sandbox.rangeshim_command(&format!("run {one_of_four}"));
    task.envs([("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "1")]);
    sandbox.finish(&mut task).succeeded().said_nothing();
}
