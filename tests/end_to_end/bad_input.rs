//! Bad input gets a message that names the cause, before anything is launched.

use std::fs;

use crate::support::Sandbox;

#[track_caller]
fn refused(sandbox: &Sandbox, variables: &[(&str, &str)], arguments: &str, cause: &str) {
    let done = sandbox.finish(sandbox.rangeshim_command(arguments).envs(variables.iter().copied())).failed_with(cause);
    assert_eq!(done.out, "");
    assert!(
        ["trace", "ncu-launches.txt", "rangeshim-runs"].iter().all(|name| !sandbox.path(name).exists()),
        "{arguments}"
    );
}

#[test]
fn bad_flags() {
    let sandbox = Sandbox::new();
    for (flags, cause) in [
        ("--select op=allreduse", "did you mean `allreduce`?"),
        ("--select send --ranks 3-1", "runs backwards"),
        ("--select send --ranks -1", "`-1` is not a whole number"),
        ("--select send --marker none", "ncu would see no range"),
        ("--select send --metrics drma", "did you mean `dram`?"),
        ("--select send --metrics section:Ocupancy", "did you mean `Occupancy`?"),
        ("--select send --metrics dram__byte_read.sum", "did you mean `dram__bytes_read.sum`?"),
        ("--select send --metrics dram__bytes_read.summ", "suffix that ncu does not know"),
        ("--select send --metrics ,", "--metrics is empty"),
        ("--select send --ncu-arg --clock-control=base", "--lock-clocks"),
        ("--select send --out /dev/null/run", "cannot use the run directory"),
        ("--select send --replay kernel", "needs kernel= selectors"),
        ("--select kernel=ncclDev* --replay kernel", "NCCL's kernels hang"),
        ("--select kernel=gemm,span=2 --replay kernel", "use count="),
        ("--select op=send skip=3", "unexpected argument 'skip=3'"),
        ("--dry-run", "need a --select"),
    ] {
        refused(&sandbox, &[], &format!("ncu --ncu FAKE {flags} -- JOB"), cause);
    }
}

#[test]
fn bad_variables() {
    let sandbox = Sandbox::new();
    refused(&sandbox, &[("RANGESHIM_SELECT", "skpi=2")], "run -- JOB", "RANGESHIM_SELECT: bad selector term `skpi=2`");
    refused(&sandbox, &[("RANGESHIM_RANK", "one")], "run -- JOB", "`one` is not a rank");
    refused(&sandbox, &[("RANGESHIM_WAIT", "long")], "run -- JOB", "RANGESHIM_WAIT: `long` is not a length of time");
    refused(&sandbox, &[("PMI_RANK", "1"), ("PMI_SIZE", "8")], "ncu --ncu FAKE --select send -- JOB", "same --out DIR");
    refused(&sandbox, &[], "ncu --ncu FAKE --select send -- env torchrun --nnodes 2", "same --out DIR");
    refused(
        &sandbox,
        &[],
        "ncu --ncu FAKE --select send --out run --nodes 2 --ranks local:0 -- JOB",
        "name global ranks",
    );
}

#[test]
fn a_missing_or_old_ncu() {
    let sandbox = Sandbox::new();
    refused(&sandbox, &[], "ncu --select send --ncu /no/ncu -- JOB", "cannot run ncu at /no/ncu");
    refused(&sandbox, &[], "ncu --select send --ncu /bin/echo -- JOB", "is not Nsight Compute");
    refused(
        &sandbox,
        &[("FAKE_VERSION", "2022.4")],
        "ncu --select send --ncu FAKE -- JOB",
        "2022.4, and range profiling needs 2023.1",
    );
}

#[test]
fn a_job_that_cannot_be_started() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("train.py"), "").unwrap();
    fs::write(sandbox.path("go.sh"), "").unwrap();
    fs::write(sandbox.path("windows.sh"), "#!/bin/sh\r\n").unwrap();
    fs::set_permissions(sandbox.path("windows.sh"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    for (job, cause) in [
        ("", "<JOB>"),
        ("./windows.sh", "Windows line ends"),
        ("torchrunn", "not found on PATH"),
        ("./nothing", "no such file"),
        ("train.py", "-- python train.py"),
        ("go.sh", "write ./go.sh"),
        ("./go.sh", "not executable"),
        ("A=1 true", "-- env A=1"),
    ] {
        refused(&sandbox, &[], &format!("run -- {job}"), cause);
        refused(&sandbox, &[], &format!("ncu --ncu FAKE --select send -- {job}"), cause);
    }
}

#[test]
fn a_launcher_whose_processes_are_out_of_reach() {
    let sandbox = Sandbox::new();
    for (launcher, advice) in [
        ("srun", "--select op=send -- job\n"),
        ("sbatch", "--select op=send -- COMMAND\n"),
        ("docker", "install rangeshim where they run"),
    ] {
        std::os::unix::fs::symlink("/bin/true", sandbox.path(launcher)).unwrap();
        refused(&sandbox, &[], &format!("ncu --ncu FAKE --select op=send -- ./{launcher} job"), advice);
        refused(&sandbox, &[], &format!("list -- ./{launcher} job"), "cannot reach them");
    }
}

#[test]
fn a_cut_off_foreign_or_newer_policy_file() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("policy set good --select send").succeeded();
    let good = fs::read(sandbox.path("good")).unwrap();
    for (bytes, cause) in [
        (good[..good.len() - 1].to_vec(), "cut off"),
        (b"import torch\n".to_vec(), "not a rangeshim policy file"),
        ([&good[..8], &[9], &good[9..]].concat(), "format version 9, newer"),
    ] {
        fs::write(sandbox.path("bad"), &bytes).unwrap();
        refused(&sandbox, &[], "policy show bad", cause);
        refused(&sandbox, &[("RANGESHIM_POLICY", "bad")], "run -- JOB", cause);
        refused(&sandbox, &[], "ncu --ncu FAKE --policy bad -- JOB", cause);
        if cause != "cut off" {
            refused(&sandbox, &[], "policy set bad --select send", cause);
            refused(&sandbox, &[], "policy clear bad", cause);
            assert_eq!(fs::read(sandbox.path("bad")).unwrap(), bytes);
        }
    }
}

#[test]
fn a_report_of_what_is_no_run() {
    let sandbox = Sandbox::new();
    refused(&sandbox, &[], "report", "there is no run under ./rangeshim-runs");
    refused(&sandbox, &[], "report missing", "cannot read the run directory");
    refused(&sandbox, &[], "report .", "is not a run directory");
    fs::write(sandbox.path("run.json"), r#"{"format": 2}"#).unwrap();
    refused(&sandbox, &[], "report .", "format 2, newer");
}
