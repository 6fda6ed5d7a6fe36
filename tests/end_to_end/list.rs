//! `rangeshim list`, and `ncu` with no selector.

use serde_json::{Value, json};

use crate::support::Sandbox;

/// Start-up, five steps, and a barrier at the end. The start-up also has the step's all-reduce.
fn training() -> String {
    format!(
        "JOB allreduce:1 broadcast:4096*2 {} reduce",
        "allgather:256*4 kernel:gemm reducescatter:512 allreduce:1 ".repeat(5)
    )
}

fn rows(listing: &Value) -> &Vec<Value> {
    listing["collectives"].as_array().unwrap()
}

#[test]
fn a_rank_without_a_step_has_its_total_marked_as_such_beside_one_with_a_step() {
    let steps = "0/allgather:256 0/reducescatter:512 ".repeat(5);
    let table = Sandbox::new().rangeshim(&format!("list -- JOB split:2 use:1 {steps} 1/broadcast:7*2")).succeeded().out;
    assert!(table.lines().any(|row| row.contains("broadcast") && row.contains(" 2 in all ")), "{table}");
}

#[test]
fn the_step_and_the_start_up_are_shown_apart() {
    let table = Sandbox::new().rangeshim(&format!("list --kernels -- {}", training())).succeeded().said_nothing().out;
    let time = table.split_once("calls in ").unwrap().1.split_once(',').unwrap().0;
    insta::assert_snapshot!(table.replace(time, "TIME"), @r"
    In each step
     op             size  dtype    per_step  share  ranks  group      protocol  site       selector
     allgather      2KiB  float32  4         66.6%  0-1    ranks 0-1  TREE LL   operation  op=allgather,size=2KiB,dtype=float32,nranks=2,comm=0,skip=8
     reducescatter  4KiB  float32  1         33.3%  0-1    ranks 0-1  TREE LL   operation  op=reducescatter,size=4KiB,dtype=float32,nranks=2,comm=0,skip=2
     allreduce      4B    float32  1         0.0%   0-1    ranks 0-1  TREE LL   operation  op=allreduce,size=4B,dtype=float32,nranks=2,comm=0,skip=3

    Start-up and other calls
     op         size   dtype    calls  share  ranks  group      protocol     site       selector
     broadcast  16KiB  float32  2      0.0%   0-1    ranks 0-1  RING SIMPLE  operation  op=broadcast,size=16KiB,dtype=float32,nranks=2,peer=0,comm=0,skip=1
     reduce     4B     float32  1      0.0%   0-1    ranks 0-1  TREE LL      operation  op=reduce,size=4B,dtype=float32,nranks=2,peer=0,comm=0

    One whole step (6 calls in TIME, seen 5 times, on ranks 0-1): --select skip=15,span=6
    share is a row's part of the bytes moved, and site is the code that makes the call.
    To profile a row, paste its selector into `rangeshim counters --select SELECTOR -- JOB`, or into `rangeshim ncu`.

    Kernels
     kernel=gemm
     kernel=ncclDevKernel_AllGather_standin
     kernel=ncclDevKernel_AllReduce_standin
     kernel=ncclDevKernel_Broadcast_standin
     kernel=ncclDevKernel_ReduceScatter_standin
     kernel=ncclDevKernel_Reduce_standin
    ");
}

#[test]
fn each_selector_picks_exactly_its_row_and_the_steps_holds_one_step() {
    let sandbox = Sandbox::new();
    let listing = sandbox.rangeshim(&format!("list --format json -- {}", training())).succeeded().json();
    let range_of = |selector: &Value| {
        sandbox.rangeshim(&format!("run --select {} -- {}", selector.as_str().unwrap(), training())).succeeded();
        sandbox.rangeshim("report --format json").json()["ranges"][0].clone()
    };
    assert_eq!(rows(&listing).len(), 5);
    for row in rows(&listing) {
        let range = range_of(&row["selector"]);
        assert!(
            ["op", "size", "dtype", "nranks", "comm", "peer"].iter().all(|key| range[key] == row[key]),
            "{row} {range}"
        );
        assert_eq!(range["sequence"].as_u64().unwrap() >= 15 && row["op"] != "reduce", row["per_step"] != 0);
    }
    let step = range_of(&listing["steps"][0]["selector"]);
    assert_eq!((&step["sequence"], &step["calls"], &step["launches"]), (&json!(15), &json!(6), &json!(7)));
}

#[test]
fn an_endless_job_is_stopped_once_it_repeats_even_if_it_outruns_the_ring() {
    let sandbox = Sandbox::new();
    let listing = sandbox
        .rangeshim("list --out run --settle 300ms --format json -- JOB -n 1 gather reduce:8*2000000000")
        .succeeded()
        .json();
    let seen: Vec<_> =
        rows(&listing).iter().map(|row| (row["op"].as_str().unwrap(), row["per_step"].as_u64().unwrap())).collect();
    assert_eq!(seen, [("reduce", 1), ("gather", 0)]);
    assert!(!std::fs::exists(format!("/proc/{}", sandbox.journals("run")[0].origin.pid)).unwrap());
}

#[test]
fn ranks_that_differ_get_rows_of_their_own() {
    let script = "0/send:8:1 1/recv:8:0 reduce ".repeat(3);
    let listing = Sandbox::new().rangeshim(&format!("list --format json -- JOB {script}")).succeeded().json();
    let seen: Vec<_> = rows(&listing).iter().map(|row| json!([row["op"], row["ranks"]])).collect();
    assert_eq!(seen, [json!(["send", [0]]), json!(["recv", [1]]), json!(["reduce", [0, 1]])]);
}

#[test]
fn a_pipeline_stage_whose_own_calls_show_no_step_takes_its_neighbours() {
    let (first, last) =
        ("0/send:8:1*3 0/stream:1 0/recv:8:1*3 0/stream:0 ", "1/recv:8:0 1/stream:1 1/send:8:0 1/stream:0 ".repeat(3));
    let listing = Sandbox::new()
        .rangeshim(&format!("list --format json -- JOB {}", (first.to_owned() + &last).repeat(4)))
        .succeeded()
        .json();
    assert_eq!(json!([listing["steps"][0]["calls"], listing["steps"][0]["ranks"]]), json!([6, [0, 1]]));
    assert!(rows(&listing).iter().all(|row| row["per_step"] == 3));
}

#[test]
fn a_job_with_nothing_to_list_or_no_pattern_says_so() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("list -- true").failed_with("no process of the job made an NCCL communicator");
    sandbox.rangeshim("list -- JOB -n 1").failed_with("every communicator had one rank");
    sandbox.rangeshim("list -- JOB exit:3").failed_with("ended with status 3 before");
    sandbox.rangeshim("list -- JOB reduce sync exit:3").failed_with("the job ended with status 3");
    let done = sandbox.rangeshim("list --limit 2s --format json -- JOB reduce gather await:never").succeeded();
    assert_eq!(rows(&done.said_once("no pattern").said_once("at the time limit").json())[0]["per_step"], Value::Null);
}

#[test]
fn with_no_selector_ncu_takes_what_moves_most_bytes_in_a_step_or_else_the_largest() {
    let sandbox = Sandbox::new();
    let done = sandbox.rangeshim(&format!("ncu --ncu FAKE -- {}", training())).succeeded();
    assert!(
        done.said_once("chose --select op=allgather,size=2KiB")
            .out
            .starts_with("allgather 2KiB float32 comm=0 #8 rank=0")
    );
    let done = sandbox.rangeshim("ncu --ncu FAKE -- JOB alone reduce:8*2 gather:5 use:1 reduce:999").succeeded();
    assert!(done.said_once("no pattern").said_once("is the largest").out.starts_with("gather 40B"));
    // The step is on a communicator of one rank, so the only data that moves between ranks does so outside it.
    let line = format!("ncu --ncu FAKE -- JOB alone gather:5 use:1 {}", "allgather:256*4 allreduce:1 ".repeat(6));
    let done = sandbox.rangeshim(&line).succeeded();
    assert!(done.said_once("is the largest").out.starts_with("gather 40B"));
}
