//! A job may end its CUDA context at any time, which destroys its streams, its events and CUPTI's session. The
//! stand-ins abort if one of those is used again.

use rangeshim_protocol::journal::{Flags, RangeState};

use crate::counters::with_cupti;
use crate::support::{CUDA, NCCL, Sandbox, timeline};

/// Steps of the stand-in job that end the context and make a new one.
const ENDINGS: [&str; 3] = ["reset", "destroycontext", "releaseall"];

#[test]
fn streams_that_ended_with_their_context_are_not_asked_about() {
    for ending in ENDINGS {
        assert_eq!(timeline("gather", &format!("reduce {ending} gather")), "Reduce [ Gather ]", "{ending}");
    }
}

#[test]
fn streams_of_a_static_nccl_end_with_their_context_too() {
    let script = "-n 1 bare kernel:ncclDevKernel_Static reset kernel:gemm";
    assert_eq!(timeline("kernel=gemm", script), "Static [ gemm ]");
}

#[test]
fn a_release_that_leaves_the_context_alive_leaves_a_posted_receive_known() {
    let sandbox = Sandbox::new();
    let script = "0/stream:1 0/recv:1:1 0/stream:0 borrow allreduce 1/sync 1/send:1:0 sync allreduce";
    sandbox.job("select=allreduce wait=1s", script).said_once("was skipped");
    assert_eq!(sandbox.timeline(0), "SendRecv AllReduce [ AllReduce ]");
}

#[test]
fn a_range_ends_with_its_context() {
    for ending in ENDINGS {
        let sandbox = Sandbox::new();
        let done = sandbox.job("select=reduce,span=2 dir=run", &format!("reduce {ending} reduce"));
        done.said_once("ends before its last selected call, because its CUDA context ended");
        let range = sandbox.journals("run")[0].ranges[0].clone();
        assert_eq!((range.state, range.launches, range.flags.has(Flags::CUT_SHORT)), (RangeState::Closed, 1, true));
    }
}

#[test]
fn passes_of_counters_from_two_contexts_are_not_combined() {
    for ending in ENDINGS {
        let sandbox = with_cupti();
        let settings = "select=reduce metrics=dram__bytes_read.sum,lts__t_bytes.sum cupti=lib64 dir=run";
        sandbox.job(settings, &format!("reduce {ending} reduce"));
        let report = sandbox.rangeshim("report run --format json").json();
        assert_eq!(report["ranges"][0]["counters"]["occurrences"], serde_json::json!([0]), "{ending}: {report}");
    }
}

#[test]
fn a_release_that_leaves_the_context_alive_costs_no_timed_call() {
    let sandbox = Sandbox::new();
    // Rank 0's first all-reduce is on the GPU at the first release, and its third is in an open group at the second.
    let script = "1/await:go allreduce borrow 0/say:released allreduce ( allreduce borrow )";
    let running = sandbox.start(&mut sandbox.rangeshim_command(&format!("run --time -- JOB {script}")));
    running.wait_for("released");
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().succeeded();
    let report = sandbox.rangeshim("report --format json").json();
    assert_eq!(
        (&report["timings"][0]["ranks"][0]["samples"], &report["warnings"]),
        (&2.into(), &serde_json::json!([]))
    );
}

#[test]
fn calls_are_timed_before_and_after_the_end_of_a_context() {
    for ending in ENDINGS {
        let sandbox = Sandbox::new();
        sandbox.rangeshim(&format!("run --time -- JOB allreduce*3 {ending} allreduce*3")).succeeded();
        let report = sandbox.rangeshim("report --format json").json();
        assert_eq!(report["timings"][0]["ranks"][0]["samples"], 5, "{ending}");
    }
}

#[test]
fn a_release_does_not_wait_for_the_file_of_times() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("releases_during_write.c", "program", &["-rdynamic", NCCL, CUDA]);
    sandbox.finish(&mut sandbox.preloaded(program, "select=count=all time=1 dir=run")).succeeded();
    assert_eq!(sandbox.rangeshim("report run --format json").json()["timings"][0]["calls"], 2);
}
