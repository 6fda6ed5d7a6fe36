//! `run`, `report`, `policy` and `demo`.

use std::fs;

use serde_json::json;

use crate::support::{JOB, LIBRARY, Sandbox};

#[test]
fn run_leaves_the_jobs_arguments_streams_and_exit_code_alone() {
    let sandbox = Sandbox::new();
    let script = "printf '%s|' \"$@\"; echo oops >&2; exit 7";
    let done =
        sandbox.finish(sandbox.rangeshim_command("run -- sh -c").args([script, "sh", "a b", "$HOME", "--select"]));
    assert_eq!((done.code, done.out.as_str(), done.err.as_str()), (7, "a b|$HOME|--select|", "oops\n"));
    assert_eq!(sandbox.rangeshim("run -- JOB kill").code, 137);
}

#[test]
fn the_library_goes_first_and_the_users_own_preloads_stay() {
    let sandbox = Sandbox::new();
    let ours = sandbox.rangeshim("lib-path").out;
    let mut run = sandbox.rangeshim_command("run -- printenv LD_PRELOAD");
    let done = sandbox.finish(run.env("LD_PRELOAD", format!("libm.so.6 {LIBRARY}:libdl.so.2")));
    assert_eq!(done.out, format!("{}:libm.so.6:libdl.so.2\n", ours.trim()));
}

#[test]
fn report_prints_the_latest_run_in_each_format() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --select gather -- JOB gather").succeeded();
    let script = "reduce:256 kernel:_Z4gemmIfEvPT_ kernel:a,\u{1b}[31m reduce:256 ( 0/send:2:1 1/recv:2:0 )";
    sandbox
        .rangeshim(&format!("run --select reduce,span=2 --select recv --ranks 1 -- JOB {script}"))
        .said_once("2 ranges");
    insta::assert_snapshot!(sandbox.rangeshim("report").succeeded().said_nothing().out, @r"
    reduce 1KiB float32 peer=0 comm=0 #0 rank=1
      calls    2 on 2 ranks
      kernel   2 x ncclDevKernel_Reduce_standin
      kernel   1 x gemm<float>
      kernel   1 x a,�[31m
      protocol TREE LL, 1 channel
      group    ranks 0-1
      site     operation

    recv 8B float32 peer=0 comm=0 #0 rank=1
      calls    1 on 2 ranks, launched by ncclGroupEnd
      kernel   1 x ncclDevKernel_SendRecv_standin
      group    ranks 0-1
      site     operation
    ");
    let report = sandbox.rangeshim("report --format json").json();
    let expected = json!({
        "label": "recv 8B float32 peer=0 comm=0 #0 rank=1", "rank": 1, "opened_by": "call", "op": "recv", "size": 8, "dtype": "float32",
        "nranks": 2, "comm": 0, "peer": 0, "sequence": 0, "occurrence": 0, "calls": 1, "grouped": true, "graph": false, "in_graph": false, "closed": true,
        "launches": 1, "kernels": [{"name": "ncclDevKernel_SendRecv_standin", "launches": 1}], "metrics": [],
        "passes": null, "ncu_report": null, "notes": [], "flags": ["first_use"], "range_ns": null,
        "kernel_ns": null, "size_min": 8, "size_max": 8, "figures": [], "findings": [], "rates": [], "link": null, "members": "0-1", "group": null, "world": null, "algorithm": null, "protocol": null,
        "provider": "nccl", "provider_kernel": null, "group_purpose": null, "layers": [], "members_are_known": true,
        "channels": null, "choices": [], "sites": [{"file": JOB, "line": null, "function": "operation", "via": null}],
    });
    assert_eq!(report["ranges"][1], expected);
    assert_eq!(
        (&report["command"], &report["ranks"][0]["calls"], &report["errors"]),
        (&json!("run"), &json!(3), &json!([]))
    );
    let csv = sandbox.rangeshim("report --format csv").out;
    assert!(csv.ends_with(
        "1,recv 8B float32 peer=0 comm=0 #0 rank=1,recv,8,float32,2,0,0,1 x ncclDevKernel_SendRecv_standin,,,,,,operation,,,,,\n"
    ));
}

#[test]
fn run_says_why_there_was_no_range_and_still_returns_the_jobs_code() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --select send -- JOB reduce").succeeded().said_once("matched nothing on rank 0");
    sandbox.rangeshim("run --select send -- JOB reduce kill").said_once("matched nothing on rank 0");
    sandbox
        .rangeshim("run --select send -- true")
        .succeeded()
        .said_once("no process of the job made an NCCL communicator");
}

#[test]
fn a_finished_run_is_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --out mine -- JOB reduce").succeeded();
    sandbox.job("dir=plain", "reduce");
    for folder in ["mine", "plain"] {
        let before = sandbox.journals(folder);
        sandbox.rangeshim(&format!("list --out {folder} -- JOB gather")).failed_with("already holds a run");
        sandbox.rangeshim(&format!("run --out {folder} -- JOB gather")).succeeded().said_once("already holds a run");
        assert_eq!(sandbox.journals(folder), before);
    }
}

#[test]
fn tasks_of_one_slurm_step_share_a_directory_and_a_later_command_does_not() {
    let sandbox = Sandbox::new();
    for task in ["0", "1", "0"] {
        let slurm = [("SLURM_JOB_ID", "77"), ("SLURM_STEP_ID", "2"), ("SLURM_PROCID", task)];
        sandbox.finish(sandbox.rangeshim_command("run -- JOB -n 1 -e").envs(slurm)).succeeded();
    }
    let journals = ["slurm-77.2", "slurm-77.2-2"].map(|name| sandbox.journals(&format!("rangeshim-runs/{name}")).len());
    assert_eq!(journals, [2, 1]);
}

#[test]
fn nodes_join_a_run_that_is_under_way() {
    let sandbox = Sandbox::new();
    let first = sandbox.start(&mut sandbox.rangeshim_command("run --out shared -- JOB -n 1 say:ready await:go"));
    first.wait_for("ready");
    sandbox.rangeshim("run --out shared -- JOB -n 1").succeeded();
    sandbox.rangeshim("run --out shared --select send -- JOB -n 1").succeeded().said_once("already holds a run");
    sandbox.rangeshim("run --out shared --ranks 1 -- JOB -n 1").succeeded().said_once("already holds a run");
    fs::write(sandbox.path("go"), "").unwrap();
    first.wait().succeeded();
    assert_eq!(sandbox.journals("shared").len(), 2);
}

#[test]
fn a_dry_run_launches_nothing_and_prints_a_line_that_works() {
    let sandbox = Sandbox::new();
    let line = sandbox.rangeshim("run --dry-run --select gather;reduce -- JOB ( reduce ) gather").succeeded().out;
    assert!(sandbox.trace(0).is_empty() && !sandbox.path("rangeshim-runs").exists());
    sandbox.finish(sandbox.command("sh").args(["-c", &line])).succeeded();
    assert_eq!(sandbox.timeline(0), "[ Reduce ] [ Gather ]");
}

#[test]
fn a_policy_file_is_set_obeyed_overridden_and_cleared() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("policy set new/file --select All-Reduce,skip=1 --ranks 1 --marker profiler").succeeded();
    assert_eq!(
        sandbox.rangeshim("policy show new/file").out,
        "select  op=allreduce,skip=1\nranks   1\nmarker  profiler\n"
    );
    sandbox.job("policy=new/file", "allreduce*2");
    assert_eq!(sandbox.labelled_timeline(1), "AllReduce [ AllReduce ]");
    sandbox.job("policy=new/file ranks=0", "allreduce*2");
    assert_eq!(sandbox.labelled_timeline(0), "AllReduce [ AllReduce ]");
    sandbox.rangeshim("run --policy new/file --select allreduce -- JOB allreduce*2").succeeded();
    assert_eq!(sandbox.labelled_timeline(1), "[ AllReduce ] AllReduce");

    sandbox.rangeshim("policy clear new/file").succeeded();
    assert_eq!(sandbox.rangeshim("policy show --format json new/file").json()["select"], "");
    sandbox.job("policy=new/file", "allreduce*2").said_nothing();
    assert_eq!(sandbox.timeline(1), "AllReduce AllReduce");
}

#[test]
fn the_demo_over_the_stand_ins_says_so_and_shows_which_call_got_the_range() {
    let sandbox = Sandbox::new();
    let shown = sandbox.rangeshim("demo --stand-ins --ranks 1").succeeded().out;
    let marked: Vec<_> = shown
        .lines()
        .filter(|line| line.starts_with(" reducescatter"))
        .map(|line| line.ends_with("-       RANGE"))
        .collect();
    assert_eq!(marked, [false, false, true, false]);
    assert!(shown.contains("reducescatter 32KiB float32 comm=0 #2 rank=1") && shown.contains("No GPU was used"));
    let report = sandbox.rangeshim("report --format json").json();
    assert_eq!((&report["stand_ins"], &report["ranges"][0]["metrics"]), (&json!(true), &json!([])));
}
