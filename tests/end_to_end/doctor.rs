//! `rangeshim doctor`, as far as it goes without a GPU.

use serde_json::Value;

use crate::support::{CUDA, REPOSITORY, Sandbox};

/// The check `name`, on a machine whose GPUs are hidden.
fn check(sandbox: &Sandbox, flags: &str, name: &str) -> Value {
    let mut command = sandbox.rangeshim_command(&format!("doctor --format json {flags}"));
    let done = sandbox.finish(command.env("CUDA_VISIBLE_DEVICES", ""));
    let checks = done.json()["checks"].as_array().unwrap().clone();
    assert!(done.code == 1 && checks.iter().all(|check| check["status"] != "failed" || check["fix"].is_string()));
    checks.into_iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn each_check_says_what_it_found() {
    let sandbox = Sandbox::new();
    let nccl = format!("{REPOSITORY}/ctl/standin/nccl.c");
    sandbox.compile("../../ctl/standin/job.c", "static", &[&nccl, CUDA, "-lrt"]);
    for (flags, name, status, found) in [
        ("", "library", "ok", "librangeshim.so"),
        ("", "gpus", "failed", "CUDA driver"),
        ("--ncu FAKE", "ncu", "ok", "2025.3 at"),
        ("--ncu FAKE", "range", "skipped", "a GPU"),
        ("--ncu /bin/true", "ncu", "failed", "is not Nsight Compute"),
        ("--nsys /bin/true", "nsys", "failed", "is not Nsight Systems"),
        ("--binary JOB", "nccl", "ok", "2.99.0, shared, at"),
        ("--binary static", "nccl", "failed", "2.99.0 is linked statically"),
        ("--binary true", "nccl", "warning", "is not linked with NCCL"),
        ("--binary missing", "nccl", "failed", "there is no file missing"),
        ("--python missing", "nccl", "failed", "cannot run missing"),
    ] {
        let check = check(&sandbox, flags, name);
        assert!(check["status"] == status && check["found"].as_str().unwrap().contains(found), "{flags}: {check}");
    }
}

#[test]
fn a_program_that_may_hold_the_counters_is_named() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(crate::support::JOB, sandbox.path("nv-hostengine")).unwrap();
    let holder = sandbox.start(sandbox.command(sandbox.path("nv-hostengine")).args(["say:ready", "await:never"]));
    holder.wait_for("ready");
    let check = check(&sandbox, "", "counters");
    assert!(check["found"].to_string().contains("nv-hostengine (pid") && check["fix"].to_string().contains("dcgmi"));
}
