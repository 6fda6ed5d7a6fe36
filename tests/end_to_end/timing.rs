//! `run --time`. The stand-ins' kernels wait for their peers, so a rank that sleeps is really late. A test that asserts
//! a time or a verdict runs its job on the virtual clock, where a transfer takes 0.1 ms.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Sandbox, eventually};

/// Puts the job of `command` on the clock that `ctl/standin/virtual_clock.h` describes.
pub fn on_virtual_clock(sandbox: &Sandbox, mut command: Command) -> Command {
    let clock = sandbox.path("virtual_clock.so");
    if !clock.exists() {
        sandbox.compile("virtual_clock.c", "virtual_clock.so", &[]);
    }
    command.env("LD_PRELOAD", clock);
    command
}

/// Times the job on the virtual clock, and returns its report.
pub fn timed_exactly(sandbox: &Sandbox, flags: &str, script: &str) -> Value {
    let run = sandbox.rangeshim_command(&format!("run --time {flags} -- JOB {script}"));
    sandbox.finish(&mut on_virtual_clock(sandbox, run)).succeeded();
    sandbox.rangeshim("report --format json").succeeded().json()
}

/// Gives a report's nanoseconds as milliseconds, to the nearest microsecond. CUDA's events tell their times as `f32`,
/// so the last digits are off even on the virtual clock.
#[track_caller]
pub fn millis(nanoseconds: &Value) -> f64 {
    (nanoseconds.as_f64().unwrap() / 1e3).round() / 1e3
}

/// Gives one of a timing's figures for each of its ranks, in milliseconds.
pub fn millis_by_rank(timing: &Value, key: &str) -> Vec<f64> {
    timing["ranks"].as_array().unwrap().iter().map(|rank| millis(&rank[key])).collect()
}

/// Gives the value of a key that must exist. Indexing would give null for a lost key too.
#[track_caller]
pub fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    object.get(key).unwrap_or_else(|| panic!("there is no {key} in {object}"))
}

fn timed(sandbox: &Sandbox, flags: &str, script: &str) -> Value {
    sandbox.rangeshim(&format!("run --time {flags} -- JOB {script}")).succeeded();
    sandbox.rangeshim("report --format json").succeeded().json()
}

fn row<'a>(report: &'a Value, label: &str) -> &'a Value {
    let mut rows = report["timings"].as_array().unwrap().iter();
    rows.find(|row| row["label"].as_str().unwrap().starts_with(label)).unwrap_or_else(|| panic!("{label} in {report}"))
}

#[test]
fn the_late_rank_is_named_and_waiting_is_split_from_transfer_but_not_where_durations_do_not_tell() {
    let step = "1/sleep:30 allreduce:1000 sync 1/sleep:5 broadcast ( 0/send:4:1 1/recv:4:0 ) sync ";
    for (job, ranks) in [("-n 3", 3), ("-n 1 -g 2 -t", 2)] {
        let sandbox = Sandbox::new();
        let report = timed_exactly(&sandbox, "", &format!("{job} {}", step.repeat(5)));
        let all = row(&report, "allreduce");
        let figure = |value: &Value| value.as_f64().unwrap();
        assert_eq!((&all["late_rank"], &all["ranks"][0]["samples"], &all["flags"]), (&json!(1), &json!(4), &json!([])));
        // The third rank has no part in the send, so it comes to the next all-reduce a transfer sooner.
        assert_eq!(millis_by_rank(all, "wait_ns"), [30.0, 0.0, 30.1][..ranks as usize], "{job}");
        assert_eq!((millis(&all["transfer_ns"]), &all["ranks"][1]["wait_ns"]), (0.1, &json!(0)), "{job}");
        assert!((figure(&all["algbw_gb_s"]) * figure(&all["transfer_ns"]) - 4000.0).abs() < 1e-6);
        assert!(
            (figure(&all["busbw_gb_s"]) / figure(&all["algbw_gb_s"]) - 2.0 * (1.0 - 1.0 / f64::from(ranks))).abs()
                < 1e-9
        );
        for rooted in ["broadcast", "send", "recv"].map(|op| row(&report, op)) {
            assert!(
                field(rooted, "late_rank").is_null()
                    && field(rooted, "transfer_ns").is_null()
                    && rooted["flags"] == json!(["includes_waiting"])
            );
        }
        assert_eq!(millis_by_rank(row(&report, "broadcast"), "time_ns"), [5.1, 0.1, 5.1][..ranks as usize], "{job}");
        assert!(sandbox.rangeshim("report").out.contains("late     rank 1, for 100% of the waiting"));
        assert!(sandbox.rangeshim("report --format csv").out.contains("late_rank,1,"));
    }
}

#[test]
fn with_one_hardware_queue_no_event_is_put_behind_a_send_or_a_receive() {
    let run = |script: &str| {
        let sandbox = Sandbox::new();
        sandbox.rangeshim(&format!("run --time -- env CUDA_DEVICE_MAX_CONNECTIONS=1 JOB {script}")).succeeded();
        let is_held = sandbox.trace(1).iter().any(|line| line.contains("queue held"));
        (is_held, sandbox.rangeshim("report --format json").json())
    };
    for script in ["0/send:4:1 1/recv:4:0 sync", "( allreduce 0/send:4:1 1/recv:4:0 ) sync"] {
        assert!(!run(script).0, "{script}");
    }
    assert!(run("( allreduce allgather ) sync").0);
    let (is_held, report) = run("0/send:4:1 1/recv:4:0 allreduce sync");
    let ops = Vec::from_iter(report["timings"].as_array().unwrap().iter().map(|row| &row["op"]));
    assert!(is_held && ops == ["allreduce"], "{report}");
    assert!(report["warnings"].to_string().contains("under CUDA_DEVICE_MAX_CONNECTIONS=1"), "{report}");
}

#[test]
fn a_group_is_timed_as_one_and_a_graph_or_a_mixed_group_has_no_bandwidth() {
    let step = "( allgather:10 kernel:gemm allgather:20 ) ( allreduce gather ) replay ".repeat(3);
    let report = timed(&Sandbox::new(), "", &format!("capture reducescatter kernel:gemm endcapture {step}"));
    let group = row(&report, "group of 2 calls: allgather 240B (total)");
    assert!(group["busbw_gb_s"].is_f64() && group["kernels"] == json!(["ncclDevKernel_AllGather_standin"]));
    for (label, flag) in [
        ("group of 2 different calls: 12B (total)", "mixed_group"),
        ("whole graph of 2 kernels with reducescatter 8B", "graph"),
    ] {
        let row = row(&report, label);
        assert!(row["flags"][0] == flag && row["ranks"][0]["samples"] == 2);
        assert!(field(&row["ranks"][0], "algbw_gb_s").is_null());
    }
}

#[test]
fn only_chosen_calls_are_timed_nothing_is_marked_and_a_missing_rank_rules_out_a_verdict() {
    let sandbox = Sandbox::new();
    let flags = "--select allreduce,skip=2,count=4,every=3 --ranks 0";
    let report = timed(&sandbox, flags, "start gather allreduce*30 stop");
    let only = row(&report, "allreduce");
    assert_eq!((report["timings"].as_array().unwrap().len(), &only["ranks"][0]["samples"]), (1, &json!(3)));
    assert_eq!(
        (&only["members"], field(only, "transfer_ns"), &report["warnings"]),
        (&json!("0"), &json!(null), &json!([]))
    );
    sandbox.rangeshim(&format!("run --time {flags} -- JOB start allreduce*30 stop")).succeeded();
    assert_eq!(sandbox.labelled_timeline(0), format!("[ {}]", "AllReduce ".repeat(30)));
    sandbox.rangeshim("run --time --select kernel=gemm -- JOB").failed_with("--time is for single NCCL calls");
}

#[test]
fn the_job_is_never_made_to_wait_and_neither_a_capture_nor_a_reset_is_harmed() {
    // Rank 1 sends only after a collective that rank 0 enqueues behind its timed receive.
    let posted = "0/stream:1 0/recv:1:1 0/stream:0 sleep:700 allreduce 1/sync 1/send:1:0 sync";
    let captured = "allreduce capture sleep:1200 allreduce endcapture";
    for script in [posted, captured, "allreduce*3 reset sleep:1200 allreduce"] {
        assert_eq!(timed(&Sandbox::new(), "", script)["warnings"], json!([]), "{script}");
    }
}

#[test]
fn what_cannot_be_timed_is_said_and_a_shared_gpu_is_flagged() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --time -- JOB allreduce:0*3").succeeded();
    sandbox.rangeshim("report").failed_with("measured nothing").said_once("3 calls of rank 0 could not");
    sandbox.finish(sandbox.rangeshim_command("run --time -- JOB allreduce").env("STANDIN_ONE_GPU", "1")).succeeded();
    assert_eq!(
        sandbox.rangeshim("report --format json").json()["timings"][0]["flags"],
        json!(["first_use", "shared_gpu"])
    );
}

#[test]
fn a_running_job_is_timed_through_its_policy_file() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("policy set policy --select send").succeeded();
    let running =
        sandbox.start(&mut sandbox.rangeshim_command("run --out run --policy policy -- JOB say:ready paced:100000"));
    running.wait_for("ready");
    sandbox.rangeshim("policy set policy --time --select allreduce,count=5").succeeded();
    let report = || sandbox.rangeshim("report run --format json");
    let is_in = |timing: &Value| {
        timing["transfer_ns"].is_u64() && [0, 1].iter().all(|rank| timing["ranks"][rank]["samples"] == 4)
    };
    eventually(|| is_in(&report().json()["timings"][0]), || report().out);
}

#[test]
fn the_verdict_goes_by_the_waiting_that_ranks_cause_and_needs_several_occurrences() {
    let rare = "0/sleep:3 allreduce sync 0/sleep:3 allreduce sync 1/sleep:80 allreduce sync ".repeat(2);
    let node = "-n 4 ".to_owned() + &"2/sleep:40 3/sleep:40 allreduce sync ".repeat(5);
    for (script, late) in [(&rare[..], json!("1")), (&node, json!("2-3")), ("1/sleep:100 allreduce", json!(null))] {
        assert_eq!(field(&timed_exactly(&Sandbox::new(), "", script)["timings"][0], "late_ranks"), &late);
    }
}

#[test]
fn graphs_are_told_apart_and_a_group_claims_no_op_or_peer_that_its_calls_do_not_share() {
    let graphs = "capture allreduce endcapture replay capture kernel:gemm allreduce endcapture replay";
    let report =
        timed(&Sandbox::new(), "", &format!("-n 3 {graphs} ( gather reduce ) ( 0/send:1:1 0/send:1:2 1/recv 2/recv )"));
    assert!(
        ["1 kernel ", "2 kernels"].iter().all(|held| row(&report, &format!("whole graph of {held}"))["calls"] == 1)
    );
    assert!(
        field(row(&report, "group of 2 different"), "op").is_null()
            && field(row(&report, "group of 2 calls: send 8B"), "peer").is_null()
    );
}

#[test]
fn run_says_that_times_are_saved_only_if_there_are_some() {
    let sandbox = Sandbox::new();
    for (job, said) in
        [("JOB reduce", "the times are saved"), ("JOB reduce:0", "no call was timed"), ("true", "no call was timed")]
    {
        sandbox.rangeshim(&format!("run --time -- {job}")).succeeded().said_once(said);
    }
}

#[test]
fn times_are_read_while_a_job_runs_that_has_armed_itself() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(crate::support::JOB, "time=1 dir=run");
    let _running = sandbox.start(job.args(["arm:count=all", "allreduce", "await:never"]));
    crate::support::eventually(|| sandbox.path("run/times").exists(), || "a file of times".into());
}

#[test]
fn calls_on_a_non_blocking_communicator_are_timed() {
    let report =
        timed_exactly(&Sandbox::new(), "", &format!("-b {}", "1/busy:100 allreduce sync ( gather gather ) ".repeat(6)));
    let rows = report["timings"].as_array().unwrap().iter();
    let seen: Vec<_> =
        rows.map(|row| json!([row["op"], row["calls"], row["ranks"][0]["samples"], field(row, "late_rank")])).collect();
    assert_eq!(json!([seen, report["warnings"]]), json!([[["allreduce", 1, 5, 1], ["gather", 2, 5, null]], []]));
    // The all-reduce is launched 20 ms after its call. Rank 1's kernel of 100 ms has first waited for the last gathers.
    assert_eq!(millis_by_rank(row(&report, "allreduce"), "wait_ns"), [80.1, 0.0]);
}
