//! `rangeshim doctor`, as far as it goes without a GPU. Its built-in job runs over the stand-ins here, which shows that
//! `doctor` draws the right conclusions from numbers, and nothing about the numbers that a GPU gives.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::counters::with_cupti;
use crate::support::{CUDA, Done, NCCL, REPOSITORY, Sandbox, eventually, fixture};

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
    symlink(crate::support::JOB, sandbox.path("nv-hostengine")).unwrap();
    let holder = sandbox.start(sandbox.command(sandbox.path("nv-hostengine")).args(["say:ready", "await:never"]));
    holder.wait_for("ready");
    let check = check(&sandbox, "", "counters");
    assert!(check["found"].to_string().contains("nv-hostengine (pid") && check["fix"].to_string().contains("dcgmi"));
}

/// A sandbox whose folder `lib64` has stand-ins for the driver, NCCL, CUPTI and NVML.
fn machine() -> Sandbox {
    let sandbox = with_cupti();
    let nvml = sandbox.compile("nvml.c", "libnvidia-ml.so.1", &[]);
    fs::rename(nvml, sandbox.path("lib64/libnvidia-ml.so.1")).unwrap();
    for (library, name) in [(CUDA, "libcuda.so.1"), (CUDA, "libcuda.so"), (NCCL, "libnccl.so.2")] {
        symlink(library, sandbox.path("lib64").join(name)).unwrap();
    }
    fs::create_dir(sandbox.path("tmp")).unwrap();
    sandbox
}

/// `doctor` on three free GPUs with NVLink, whose counters and clocks are right, unless `settings` say otherwise. It
/// has no ncu, so the check `range` is skipped.
fn doctor(sandbox: &Sandbox, flags: &str, settings: &str) -> Command {
    let mut command = sandbox.rangeshim_command(&format!("doctor --format json --cupti lib64 --binary JOB {flags}"));
    if !flags.contains("--ncu") {
        command.args(["--ncu", "missing"]);
    }
    let usual = "STANDIN_GPUS=3 NVML_LINKED=01234567 CUPTI_LINKS=100:100 STANDIN_TRANSFER_MS=25";
    command.envs(usual.split(' ').chain(settings.split_whitespace()).map(|setting| setting.split_once('=').unwrap()));
    command.env("LD_LIBRARY_PATH", sandbox.path("lib64")).env("TMPDIR", sandbox.path("tmp"));
    command
}

fn named(done: &Done, name: &str) -> Value {
    done.json()["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

/// Asserts the status of the check `name` and a part of what it has found, and returns its details.
#[track_caller]
fn assert_check(done: &Done, name: &str, status: &str, found: &str) -> Value {
    let check = named(done, name);
    assert!(check["status"] == status && check["found"].as_str().unwrap().contains(found), "{check:#}");
    check["details"].clone()
}

/// The GPUs on which any process has made a context.
fn touched_gpus(sandbox: &Sandbox) -> Vec<u32> {
    let trace = sandbox.trace(0);
    let gpus = trace.iter().filter_map(|line| line.strip_prefix("context gpu=")?.parse().ok());
    std::collections::BTreeSet::from_iter(gpus).into_iter().collect()
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    let works_here =
        |process: &fs::DirEntry| fs::read_link(process.path().join("cwd")).is_ok_and(|it| it == sandbox.path(""));
    assert_eq!(fs::read_dir("/proc").unwrap().flatten().filter(works_here).count(), 0);
    assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 0);
}

#[test]
fn right_counters_and_clocks_pass_whatever_the_user_has_set_and_the_json_has_the_numbers() {
    let sandbox = machine();
    let settings = "NCCL_ALGO=NVLS NCCL_PROTO=LL RANGESHIM_RANKS=1 RANGESHIM_SELECT=send NCCL_P2P_LEVEL=NVL \
                    OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 HF_TOKEN=hunter2 NCCL_SOME_KEY=hunter2";
    let done = sandbox.finish(&mut doctor(&sandbox, "", settings));
    let nvlink = assert_check(&done, "nvlink", "ok", "on 3 GPUs, NVLink's user data in both directions is 100.0%");
    assert_eq!((&nvlink["gpus"], &nvlink["transports"]), (&json!([0, 1, 2]), &json!(["P2P/CUMEM"])));
    let comparisons = nvlink["comparisons"].as_array().unwrap();
    let moved = 2 * nvlink["bytes_per_rank"].as_u64().unwrap();
    assert!(comparisons.len() == 6 && comparisons.iter().all(|it| it["measured"] == moved && it["expected"] == moved));
    assert_eq!(assert_check(&done, "pcie", "ok", "100.0%")["transports"], json!(["NET/Socket"]));
    let time = assert_check(&done, "time", "ok", "of the job's own clock");
    assert!(time["comparisons"][2]["measured"].as_u64().unwrap() > 900_000_000, "{time:#}");

    let facts = &done.json()["machine"];
    assert_eq!((&facts["nccl"], &facts["cuda"]), (&json!("2.99.0"), &json!("12.8")));
    assert_eq!((&facts["gpus"][1]["nvlink_peers"], &facts["gpus"][1]["occupancy"]), (&json!([0, 2]), &json!("free")));
    assert_eq!(facts["variables"], json!({"NCCL_P2P_LEVEL": "NVL"}));
    assert!(!done.out.contains("hunter2") && !done.out.contains("01010101"));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn wrong_counters_and_clocks_fail() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=2 CUPTI_LINKS=100:50 STANDIN_EVENT_PERCENT=50"));
    assert_check(&done, "nvlink", "failed", "nvlrx__bytes_data_user.sum of rank 0 is 134217728");
    assert_check(&done, "pcie", "failed", "pcie__read_bytes.sum of rank 0 is 4194304");
    assert_check(&done, "time", "failed", "time_ns of rank 0");
    assert!(named(&done, "time")["fix"].to_string().contains("--format json") && done.code == 1);
}

#[test]
fn too_many_bytes_are_a_fault_only_on_nvlink_and_only_on_gpus_that_we_had_alone() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=2 CUPTI_LINKS=300:100"));
    assert_check(&done, "nvlink", "failed", "nvltx__bytes_data_user.sum");
    assert_check(&done, "pcie", "warning", "polls");
    let done =
        sandbox.finish(&mut doctor(&sandbox, "--use-busy-gpus", "STANDIN_GPUS=2 CUPTI_LINKS=300:100 NVML_BUSY=1"));
    assert_check(&done, "nvlink", "warning", "other processes may have used the GPUs");
}

#[test]
fn a_route_that_was_not_asked_for_or_refused_counters_give_no_verdict() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=2 NCCL_P2P_DISABLE=1"));
    assert_check(&done, "nvlink", "warning", "NCCL connected ranks through SHM/direct");
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=2 CUPTI_FAILS=RangeProfilerEnable:35"));
    assert_check(&done, "nvlink", "warning", "this user may not read the GPU's counters");
    assert_check(&done, "time", "ok", "2 GPUs");
}

#[test]
fn gpus_of_other_jobs_are_left_alone() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=5 NVML_BUSY=0 NVML_HIDDEN=2 NVML_LINKED=0234"));
    assert_eq!(assert_check(&done, "nvlink", "ok", "2 GPUs")["gpus"], json!([3, 4]));
    assert_eq!(assert_check(&done, "pcie", "ok", "3 GPUs")["gpus"], json!([1, 3, 4]));
    assert_eq!(touched_gpus(&sandbox), [1, 3, 4]);

    let done = sandbox.finish(&mut doctor(&sandbox, "--ncu FAKE", "NVML_BUSY=01 NVML_HIDDEN=2"));
    for name in ["range", "nvlink", "pcie", "time"] {
        assert_check(&done, name, "skipped", "other processes use every GPU");
    }
    assert!(touched_gpus(&sandbox).is_empty() && done.code == 0, "{}", done.out);
}

/// Makes `./ncu`, which runs the shell's `script` in place of the job, since that needs more of CUDA than the stand-in
/// driver has.
fn ncu_that_runs(sandbox: &Sandbox, script: &str) {
    let in_place_of_the_job = format!("case $* in *'demo-job --plain') {script}; exit 1;; esac");
    let ncu = format!("#!/bin/sh\n{in_place_of_the_job}\nexec {} \"$@\"", fixture("ncu").display());
    fs::write(sandbox.path("ncu"), ncu).unwrap();
    fs::set_permissions(sandbox.path("ncu"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

#[test]
fn gpus_that_admit_one_process_are_left_for_other_jobs_unless_the_user_allows_them() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "--ncu FAKE", "STANDIN_COMPUTE_MODES=332"));
    for name in ["range", "nvlink", "pcie", "time"] {
        assert_check(&done, name, "skipped", "compute mode");
    }
    assert!(touched_gpus(&sandbox).is_empty() && done.code == 0, "{}", done.out);
    assert_eq!(done.json()["machine"]["gpus"][0]["compute_mode"], "exclusive_process");

    let run = |flags, settings| sandbox.finish(&mut doctor(&sandbox, flags, settings));
    assert_eq!(assert_check(&run("", "STANDIN_COMPUTE_MODES=030"), "pcie", "ok", "2 GPUs")["gpus"], json!([0, 2]));
    let done = run("--use-busy-gpus", "STANDIN_COMPUTE_MODES=332");
    assert_eq!(assert_check(&done, "pcie", "ok", "2 GPUs")["gpus"], json!([0, 1]));
    assert_check(&run("--use-busy-gpus", "STANDIN_COMPUTE_MODES=332 NVML_BUSY=0"), "pcie", "skipped", "to share a GPU");
}

#[test]
fn the_built_in_jobs_take_neither_the_network_nor_the_address_and_files_of_a_real_job() {
    let sandbox = machine();
    let of_a_real_job = "NCCL_NET=IB NCCL_NET_PLUGIN=theirs NCCL_COMM_ID=theirs NCCL_GRAPH_FILE=theirs \
                         NCCL_GRAPH_DUMP_FILE=theirs NCCL_TOPO_DUMP_FILE=theirs NCCL_ALGO=NVLS NCCL_PROTO=LL128 \
                         NCCL_P2P_DISABLE=1 STANDIN_GPUS=2 STANDIN_ONLY_SHOW_VARIABLES=1";
    for (job, algorithm, protocol) in [
        ("demo-job", "NVLS", "LL128"),
        ("demo-job --plain", "Ring", "LL,Simple"),
        ("gather-job --gpus=0,1 --bytes=8 --calls=1", "NVLS", "LL128"),
    ] {
        let mut command = sandbox.rangeshim_command(job);
        command.envs(of_a_real_job.split_whitespace().map(|setting| setting.split_once('=').unwrap()));
        let seen = sandbox.finish(command.env("LD_LIBRARY_PATH", sandbox.path("lib64"))).err;
        let expected = [("NET", "Socket"), ("P2P_DISABLE", "1"), ("ALGO", algorithm), ("PROTO", protocol)];
        let has = |(name, value): &(&str, &str)| seen.contains(&format!("NCCL sees NCCL_{name}={value}\n"));
        assert!(expected.iter().all(has) && !seen.contains("theirs"), "{job}: {seen}");
    }
}

#[test]
fn the_range_gives_way_too_and_to_a_newcomer_that_only_its_memory_shows() {
    let sandbox = machine();
    ncu_that_runs(&sandbox, "touch hidden-newcomer; sleep 1000");
    let done = sandbox.finish(&mut doctor(&sandbox, "--ncu ./ncu --limit 20s", ""));
    assert_check(&done, "range", "skipped", "another process began to use a GPU");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn ncu_is_shown_only_the_free_gpus() {
    let sandbox = machine();
    ncu_that_runs(&sandbox, "echo $CUDA_VISIBLE_DEVICES >visible");
    sandbox.finish(&mut doctor(&sandbox, "--ncu ./ncu", "STANDIN_GPUS=2 NVML_BUSY=0 STANDIN_MIG=1"));
    assert_eq!(fs::read_to_string(sandbox.path("visible")).unwrap().trim(), "MIG-02020202-0202-0202-0202-020202020202");
}

#[test]
fn with_one_gpu_two_ranks_share_it() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=1"));
    assert_check(&done, "nvlink", "skipped", "there is only one GPU");
    assert_eq!(assert_check(&done, "pcie", "ok", "two ranks on one GPU")["gpus"], json!([0, 0]));
    assert_check(&done, "time", "ok", "two ranks on one GPU");
}

#[test]
fn a_check_that_is_skipped_says_why() {
    let sandbox = machine();
    let run = |settings| sandbox.finish(&mut doctor(&sandbox, "", settings));
    assert_check(&run("STANDIN_MIG=1"), "pcie", "skipped", "MIG instances");
    let done = run("NVML_LINKED= STANDIN_COHERENT=1 STANDIN_TRANSFER_MS=0");
    assert_check(&done, "nvlink", "skipped", "no NVLink");
    assert_check(&done, "pcie", "skipped", "do not reach the host's memory over PCIe");
    // A file that is no library hides any real one that this machine has.
    fs::write(sandbox.path("lib64/libnvidia-ml.so.1"), "").unwrap();
    assert_check(&run(""), "time", "skipped", "NVML does not tell");
    fs::remove_file(sandbox.path("lib64/libnccl.so.2")).unwrap();
    fs::write(sandbox.path("lib64/libnccl.so.2"), "").unwrap();
    assert_check(&run("PATH=/nowhere"), "time", "skipped", "libnccl.so.2");
}

#[test]
fn a_job_that_fails_gives_its_reason_and_no_verdict() {
    let sandbox = machine();
    // The stand-in driver has contexts for only 8 GPUs.
    let done = sandbox.finish(&mut doctor(&sandbox, "", "STANDIN_GPUS=9 NVML_BUSY=012345"));
    assert_check(&done, "pcie", "warning", "no CUDA context could be made");
    assert_check(&done, "time", "warning", "no CUDA context could be made");
    assert_nothing_is_left(&sandbox);
}

const HANGING: &str = "STANDIN_GPUS=2 STANDIN_TRANSFER_MS=1000000";

#[test]
fn a_job_that_hangs_is_ended_at_the_limit() {
    let sandbox = machine();
    let done = sandbox.finish(&mut doctor(&sandbox, "--limit 1s", HANGING));
    for name in ["nvlink", "pcie", "time"] {
        assert_check(&done, name, "warning", "did not end in time");
    }
    assert_nothing_is_left(&sandbox);
}

#[test]
fn the_job_gives_way_to_a_newcomer_and_to_a_signal() {
    let sandbox = machine();
    let start = || {
        _ = fs::remove_file(sandbox.path("trace"));
        let running = sandbox.start(&mut doctor(&sandbox, "", HANGING));
        eventually(|| touched_gpus(&sandbox).len() == 2, || running.printed());
        running
    };
    let running = start();
    running.signal(Signal::TERM);
    assert_eq!(running.wait().code, 128 + 15);
    assert_nothing_is_left(&sandbox);

    let running = start();
    fs::write(sandbox.path("newcomer"), "").unwrap();
    let done = running.wait();
    assert_check(&done, "nvlink", "skipped", "another process began to use a GPU");
    assert_check(&done, "time", "skipped", "other processes use every GPU");
    assert_nothing_is_left(&sandbox);
}
